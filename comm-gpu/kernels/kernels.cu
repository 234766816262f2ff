// The library's kernels, for both vendors. Every reduction folds the ranks pairwise, as the host does.
// After a change here or in the header, run `cargo xtask gpu-check --update` to renew kernels.ptx.

#if !defined(UNICOMM_ONE_FILE)
#include "unicomm.h"

#include "arguments.h"
#include "vector.h"
#endif

namespace unicomm::detail {

// A packet is one atomic word: 4 bytes of data below a flag, so the data needs no fence. The two packets
// of a word of data are this far apart, which makes each of a warp's accesses contiguous.
constexpr u64 SECOND_PACKET = ONE_SHOT_BYTES / 8;
constexpr u64 DATA_BITS = 0xffffffff;

UNICOMM_INLINE u64* packets(u64 work, const OneShot& call, u32 sender) {
    return reinterpret_cast<u64*>(work + slot_offset(call.team.size, call.epoch % 2, sender));
}

UNICOMM_INLINE u64 packet_flag(const OneShot& call) { return (call.epoch | u64(1) << 31) << 32; }

UNICOMM_INLINE u64 bytes_in_word(const OneShot& call, u64 at) {
    return call.bytes - at * 8 < 8 ? call.bytes - at * 8 : 8;
}

// Waits for every rank's packets of word `at`, and writes their fold to the output.
template <class Arithmetic>
UNICOMM_INLINE Fault receive_word(Arithmetic how, const OneShot& call, u64 at) {
    const Team& team = call.team;
    u64 flag = packet_flag(call);
    Lanes<Arithmetic, 8> lanes = {how};
    typename Lanes<Arithmetic, 8>::Partial total = {};
    Pairwise<decltype(total), ONE_SHOT_LEVELS> tree;
    UNICOMM_ROLLED
    for (u32 rank = 0; rank < team.size; rank++) {
        u64 *packet = packets(team.work, call, rank) + at, low, high;
        auto has_arrived = [&] {
            low = load_word(packet);
            high = load_word(packet + SECOND_PACKET);
            return ((low ^ flag) | (high ^ flag)) <= DATA_BITS;
        };
        auto name_missing = [&](Namer name) {
            // One thread speaks for its block.
            UNICOMM_ROLLED
            for (u32 other = rank; other < team.size && thread_in_block() == 0; other++) {
                if ((load_word(packets(team.work, call, other) + at) ^ flag) > DATA_BITS) name(other);
            }
        };
        Fault fault = spin(team, rank, has_arrived, name_missing);
        if (fault != Fault::None) return fault;
        store_word(packet, 0);
        store_word(packet + SECOND_PACKET, 0);
        total = lanes.widened({(low & DATA_BITS) | high << 32, 0});
        tree.add(rank, team.size - 1, total, lanes);
    }
    write_word(call.output + at * 8, bytes_in_word(call, at), lanes.narrowed(total).low);
    return Fault::None;
}

// A rank can be one call ahead of another but not two, since it needs that one's packets to finish. So
// two halves suffice. The receiver clears what it has read, so no old packet can pass for a new one,
// however often the flag wraps.
UNICOMM_KERNEL void unicomm_one_shot(const OneShot call) {
    const Team& team = call.team;
    u64 thread = block_in_grid() * threads_in_block() + thread_in_block();
    u64 threads = blocks_in_grid() * threads_in_block();
    u64 flag = packet_flag(call);
    if (has_failed(team)) {
        report(team, Fault::Aborted, team.rank);
        return;
    }

    for (u64 at = thread; at * 8 < call.bytes; at += threads) {
        u64 word = read_word(call.input + at * 8, bytes_in_word(call, at));
        UNICOMM_ROLLED
        for (u32 rank = 0; rank < team.size; rank++) {
            u64* packet = packets(peer(team, rank).work, call, team.rank) + at;
            store_word(packet, flag | (word & DATA_BITS));
            store_word(packet + SECOND_PACKET, flag | word >> 32);
        }
    }
    if (HAS_HOST_DATA_PATH && thread * 8 < call.bytes) {
        for (u32 rank = 0; rank < team.size; rank++) deliver(peer(team, rank).flush);
    }

    for (u64 at = thread; at * 8 < call.bytes; at += threads) {
        Fault fault = Accumulating::applies(call.element, call.op, team.size)
                          ? receive_word(Accumulating(call.element, call.op), call, at)
                          : receive_word(Direct{call.element, call.op}, call, at);
        if (fault != Fault::None) return;
    }
}

// A block waits only for the blocks of its own number. That any block of a peer has started shows that the
// peer's input is ready; and once all blocks here have waited for theirs again, all of every peer's are done.
UNICOMM_KERNEL void unicomm_two_shot(const TwoShot call) {
    const Team& team = call.team;
    if (sync_ranks(Block{}, team, block_in_grid(), 2 * call.epoch - 1) != Fault::None) return;

    u64 slice = (call.bytes / team.size + 512) / 512 * 512;
    u64 start = slice * team.rank, stop = start + slice < call.bytes ? start + slice : call.bytes;
    auto input = [&](u32 rank) { return reinterpret_cast<u64>(part_of(call.input, rank)); };
    auto output = [&](u32 step) {
        // Each rank starts with itself, which spreads the load over the links.
        u32 rank = team.rank + step;
        return reinterpret_cast<u64>(part_of(call.output, rank < team.size ? rank : rank - team.size));
    };
    fold(call.element, call.op, buffers(team.size, input), buffers(team.size, output), start, stop);

    sync_ranks(Block{}, team, block_in_grid(), 2 * call.epoch);
}

UNICOMM_KERNEL void unicomm_barrier(const Barrier call) { sync_ranks(Block{}, call.team, 0, 2 * call.epoch); }

UNICOMM_KERNEL void unicomm_fold(const Fold call) {
    auto input = [&](u32 index) {
        return call.count <= FOLD_INPUTS ? call.inputs[index]
                                         : reinterpret_cast<u64>(part_of(call.array, index));
    };
    auto output = [&](u32) { return call.output; };
    fold(call.element, call.op, buffers(u32(call.count), input), buffers(1, output), 0, call.bytes);
}

UNICOMM_KERNEL void unicomm_put_signal(const PutSignal call) {
    // Read first, so that its latency hides behind the data's.
    bool failed = has_failed(call.team);
    copy(Block{}, reinterpret_cast<void*>(call.to), reinterpret_cast<const void*>(call.from), call.bytes);
    join_stores(Block{});
    if (thread_in_block() != 0) return;
    if (call.flag != 0) {
        u64* flag = reinterpret_cast<u64*>(call.flag);
        raise(call.team, failed, call.team.rank, call.lock, call.flush, flag, call.add, call.value);
    } else if (call.flush != 0) {
        release(call.flush);
    }
}

// The flag may be in host memory, where a look is slow.
constexpr u32 LOOKS_PER_REQUEST = 32;

// Looks at the flag for a while. Gives true when the wait is over.
UNICOMM_INLINE bool watch_flag(const Wait& call, Timer& timer) {
    const Team& team = call.team;
    UNICOMM_ROLLED
    for (u32 looks = 0; looks < LOOKS_PER_REQUEST; looks++) {
        if (holds(load_acquire(reinterpret_cast<const u64*>(call.flag)), Cmp(call.cmp), call.value))
            return true;
        pause();
    }
    u64 orders = check_in(team, timer, [&](Namer name) { name(team.rank); });
    if (call.ignores_abort || !(orders & ORDER_ABORT)) return false;
    give_up(team, team.rank);
    return true;
}

UNICOMM_KERNEL void unicomm_wait(const Wait call) {
    Timer timer;
    while (!share(Block{}, thread_in_block() == 0 && watch_flag(call, timer)))
        serve(Block{}, call.team.requests);
}

UNICOMM_KERNEL void unicomm_serve(u64 requests) {
    const Requests* ring = reinterpret_cast<const Requests*>(requests);
    u64* servers = reinterpret_cast<u64*>(ring->lock) + 1;
    if (thread_in_block() == 0) add_word(servers, 1);
    while (share(Block{}, thread_in_block() == 0 && load_word(&ring->served) != load_word(&ring->posted))) {
        serve(Block{}, requests);
        pause();
    }
    if (thread_in_block() == 0) add_word(servers, ~u64(0));
}

UNICOMM_KERNEL void unicomm_empty(u64) {}

}  // namespace unicomm::detail

// The library's kernels, for both vendors. Every reduction folds the ranks pairwise, as the host does.
// After a change here or in the header, run `cargo xtask gpu-check --update` to renew kernels.ptx.

#if !defined(UNICOMM_ONE_FILE)
#include "unicomm.h"

#include "arguments.h"
#include "copy.h"
#include "fold.h"
#include "clique.h"
#include "collective.h"
#include "messages.h"
#endif

namespace unicomm::detail {

UNICOMM_KERNEL void unicomm_pack(const Pack call) {
    u32 own = call.member;
    copy_runs(whole_grid(), u32(call.count), [&](u32 block) {
        Place place = reinterpret_cast<const Place*>(call.places)[block];
        u64 bounce = reinterpret_cast<const Member*>(call.members)[call.unpacks ? place.member : own].bounce;
        u64 packed = bounce + call.offset + place.position * call.stride, at = block * call.pitch;
        u64 bytes = clipped(at, call.width, call.total);
        return call.unpacks ? Run{call.vector + at, packed, bytes} : Run{packed, call.vector + at, bytes};
    });
}

UNICOMM_KERNEL void unicomm_fold(const Fold call) {
    const u64* sources = reinterpret_cast<const u64*>(call.sources);
    fold(whole_grid(), call.how, {sources, call.offset, call.bytes, u32(call.count)}, call.output);
}

UNICOMM_KERNEL void unicomm_copy(const Copy call) {
    if (share(Block{}, thread_in_block() == 0 && is_too_late(call.team))) return;
    copy_run(whole_grid(), call.to, call.from, call.bytes);
}

UNICOMM_KERNEL void unicomm_put_signal(const PutSignal call) {
    if (share(Block{}, thread_in_block() == 0 && is_too_late(call.team))) return;
    copy(Block{}, reinterpret_cast<void*>(call.to), reinterpret_cast<const void*>(call.from), call.bytes);
    join_stores(Block{});
    if (thread_in_block() != 0) return;
    if (call.flag != 0) {
        u64* flag = reinterpret_cast<u64*>(call.flag);
        raise(call.team, false, call.team.rank, call.lock, call.flush, flag, call.add, call.value);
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
    if (share(Block{}, thread_in_block() == 0 && !call.ignores_abort && is_too_late(call.team))) return;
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

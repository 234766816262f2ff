// The kernel of every collective within a clique but `all_to_all_varying`.
//
// Each block of the input is cut into pieces, and each block of the grid takes its own part of every piece. A
// piece goes through three stages, with a round between them:
//
// 1. Its owner copies it to its bounce space, unless the others can read it where it is.
// 2. Each member reads or folds what it needs from the others.
// 3. In a call that relays, that was a share of the result for all, and each member now collects the shares.
//
// A step is the work between two rounds, on three successive pieces. What is written before a round lies in
// the half of the bounce space that the round's parity gives, and has been read by the next round.

namespace unicomm::detail {

// A block's part of a piece.
struct Part {
    // Its position in a block of the data, its position in the piece, and its length.
    u64 at, inset, bytes;
};

UNICOMM_INLINE Part part_of_piece(const Collective& call, u64 piece) {
    u64 width = (call.stride / sizeof(Vector) + blocks_in_grid() - 1) / blocks_in_grid() * sizeof(Vector);
    u64 inset = block_in_grid() * width, at = piece * call.stride + inset;
    return {at, inset, clipped(at, clipped(inset, width, call.stride), call.block)};
}

// Where a member has the part of a block before a round. The share that it relays follows its blocks.
UNICOMM_INLINE u64 bounced(const Collective& call, u32 member, u64 round, u32 block, Part part) {
    const Clique& clique = call.turn.clique;
    return member_of(clique, member).bounce + round % 2 * clique.half_bytes + block * call.stride +
           part.inset;
}

UNICOMM_INLINE void stage(const Collective& call, u64 first_round, u64 piece) {
    const Clique& clique = call.turn.clique;
    Part part = part_of_piece(call, piece);
    if (part.bytes == 0 || call.input == 0 || offered(call.offer, member_of(clique, clique.index)) != 0)
        return;
    copy_runs(whole_block(), call.splits ? clique.size : 1, [&](u32 block) {
        u64 at = block * call.block + part.at,
            to = bounced(call, clique.index, first_round + piece, block, part);
        return Run{to, call.input + at, clipped(at, part.bytes, call.total)};
    });
}

UNICOMM_INLINE void read(const Collective& call, u64 first_round, u64 piece) {
    const Clique& clique = call.turn.clique;
    Part part = part_of_piece(call, piece);
    u32 block = call.splits ? clique.index : 0;
    u64 at = block * call.block + part.at, bytes = clipped(at, part.bytes, call.total),
        round = first_round + piece;
    if (bytes == 0 || (call.output == 0 && !call.relays)) return;
    auto source = [&](u32 member) {
        u64 input = load_word(&record_in(own_flags(clique), clique, first_round, member)->input);
        return input != 0 ? input + at : bounced(call, member, round, block, part);
    };
    u64 target =
        call.relays ? bounced(call, clique.index, round + 1, clique.size, part) : call.output + part.at;
    if (call.folds) {
        u64* sources = state(clique)->sources[block_in_grid()];
        UNICOMM_ROLLED
        for (u32 member = thread_in_block(); member < clique.size; member += threads_in_block())
            sources[member] = source(member);
        sync_block();
        fold(whole_block(), call.how, {sources, 0, bytes, clique.size}, target);
    } else if (call.root != EVERY_MEMBER) {
        copy_run(whole_block(), target, source(call.root), bytes);
    } else {
        copy_runs(whole_block(), clique.size, [&](u32 step) {
            // Each member starts with itself, which spreads the load over the links.
            u32 member = (clique.index + step) % clique.size;
            return Run{target + member * call.block, source(member), bytes};
        });
    }
}

UNICOMM_INLINE void collect(const Collective& call, u64 first_round, u64 piece) {
    const Clique& clique = call.turn.clique;
    Part part = part_of_piece(call, piece);
    if (!call.relays || call.output == 0) return;
    copy_runs(whole_block(), clique.size, [&](u32 step) {
        u32 member = (clique.index + step) % clique.size;
        u64 at = member * call.block + part.at,
            from = bounced(call, member, first_round + piece + 1, clique.size, part);
        return Run{call.output + at, from, clipped(at, part.bytes, call.total)};
    });
}

UNICOMM_KERNEL void unicomm_collective(const Collective call) {
    const Turn& turn = call.turn;
    u64 first_round = enter(turn);
    if (first_round == 0) return;
    UNICOMM_ROLLED
    for (u32 step = call.first_step; step <= call.last_step; step++) {
        if (step == 0) announce(turn, first_round, call.offer);
        if (step >= 1 && !await_members(turn, first_round + step - 1)) return;
        if (step == 1 && !compare(turn, first_round)) return;
        if (step >= 2) collect(call, first_round, step - 2);
        if (step >= 1) read(call, first_round, step - 1);
        if (step == call.barriers) return leave(turn, first_round + step - 1);
        stage(call, first_round, step);
        arrive_in(turn.clique, first_round + step);
    }
}

}  // namespace unicomm::detail

// What the collectives and the messages of a clique share: its flags, its rounds, and the comparison of
// calls.
//
// In a round, a block raises its flag in every member, and waits for the flags of the blocks of its own
// number. Rounds are counted in device memory, so that a graph can launch a kernel again with the same
// arguments.

namespace unicomm::detail {

// Each member's flags begin with the number of its last call that has finished, on a cache line of its own.
constexpr u64 FINISHED_BYTES = 128;

// Then come a row of flags for each block, two rows of records for each that take turns, and the channels.
UNICOMM_DEVICE constexpr u64 flag_offset(u64 size, u64 block, u64 sender) {
    return FINISHED_BYTES + (block * size + sender) * sizeof(u64);
}
UNICOMM_DEVICE constexpr u64 record_offset(u64 size, u64 half, u64 block, u64 sender) {
    return flag_offset(size, MOST_BLOCKS, 0) +
           ((half * MOST_BLOCKS + block) * size + sender) * sizeof(Record);
}
UNICOMM_DEVICE constexpr u64 channel_offset(u64 size, u64 peer, u64 lane) {
    return record_offset(size, 2, 0, 0) + (peer * LANES + lane) * sizeof(Channel);
}

UNICOMM_INLINE const Member& member_of(const Clique& clique, u32 index) {
    return reinterpret_cast<const Member*>(clique.members)[index];
}
UNICOMM_INLINE u64 own_flags(const Clique& clique) { return member_of(clique, clique.index).flags; }
UNICOMM_INLINE State* state(const Clique& clique) { return reinterpret_cast<State*>(clique.state); }

// Reports if the team has failed or ended. Only `own` and `status` outlast a team, so a kernel that a graph
// may launch asks this before it touches anything else.
UNICOMM_INLINE bool is_too_late(const Team& team) {
    return has_failed(team) && report(team, Fault::Aborted, team.rank) != Fault::None;
}

UNICOMM_INLINE Fault fail(const Team& team, Fault fault, u32 rank) {
    store_word(&own(team)->failed, 1);
    return report(team, fault, rank);
}

// Gives the number of the call's first round, or 0 if it must not run.
UNICOMM_INLINE u64 enter(const Turn& turn) {
    u64 round = 0;
    if (thread_in_block() == 0 && !is_too_late(turn.team)) {
        round = load_word(&state(turn.clique)->rounds) + 1;
        u64 owner = compare_swap_word(&state(turn.clique)->owner, 0, turn.number);
        if (owner != 0 && owner != turn.number) round = 0, fail(turn.team, Fault::Overlap, turn.team.rank);
    }
    return share(Block{}, round);
}

// The last block to come here counts the call's rounds, and lets the next call begin.
UNICOMM_INLINE void leave(const Turn& turn, u64 last_round) {
    join_stores(Block{});
    if (thread_in_block() != 0) return;
    State* shared = state(turn.clique);
    // Pairs with the last block's fence below.
    if (blocks_in_grid() > 1) fence_system();
    if (add_word(&shared->tickets, 1) + 1 < blocks_in_grid()) return;
    store_word(&shared->tickets, 0);
    store_word(&shared->rounds, last_round);
    store_word(&shared->owner, 0);
    if (!turn.publishes) return;
    // Pairs with the acquire of the wait that holds a call on another stream back.
    fence_system();
    store_word(reinterpret_cast<u64*>(own_flags(turn.clique)), turn.number);
}

constexpr u32 SIGNATURE_WORDS = 3, COMPARED_WORDS = 4, INPUT_WORD = 5, RECORD_WORDS = sizeof(Record) / 8;

UNICOMM_INLINE const u64* words(const Record& record) { return reinterpret_cast<const u64*>(&record); }
UNICOMM_INLINE u64* words(Record* record) { return reinterpret_cast<u64*>(record); }

// Where a member has mapped the memory that this rank offers, or 0.
UNICOMM_INLINE u64 offered(Offer offer, const Member& to) {
    u64 base = offer.bases == 0 ? 0 : reinterpret_cast<const u64*>(offer.bases)[to.rank];
    return base == 0 ? 0 : base + offer.offset;
}

// Fails the team, and gives the host `count` records: `word(i, j)` is word `j` of record `i`.
template <class Word>
UNICOMM_INLINE void disagree(const Turn& turn, u32 count, bool is_message, Word word) {
    Evidence* evidence = reinterpret_cast<Evidence*>(turn.clique.evidence);
    if (share(Block{}, thread_in_block() == 0 && swap_word(&state(turn.clique)->has_evidence, 1) == 0)) {
        UNICOMM_ROLLED
        for (u32 at = thread_in_block(); at < count * RECORD_WORDS; at += threads_in_block())
            store_word(words(evidence->records) + at, word(at / RECORD_WORDS, at % RECORD_WORDS));
        join_stores(Block{});
        if (thread_in_block() != 0) return;
        store_word(&evidence->is_message, is_message);
        // Pairs with the host's acquire of `count`.
        fence_system();
        store_word(&evidence->count, count);
        fence_system();
        fail(turn.team, Fault::Mismatch, turn.team.rank);
    }
}

// What a member has told this block of the call that began in `round`. No member gets two rounds ahead.
UNICOMM_INLINE Record* record_in(u64 flags, const Clique& clique, u64 round, u32 sender) {
    return reinterpret_cast<Record*>(flags + record_offset(clique.size, round % 2, block_in_grid(), sender));
}

// Tells every member of this rank's call. The flag of the call's first round covers it.
UNICOMM_INLINE void announce(const Turn& turn, u64 round, Offer offer) {
    const Clique& clique = turn.clique;
    UNICOMM_ROLLED
    for (u32 at = thread_in_block(); at < clique.size * RECORD_WORDS; at += threads_in_block()) {
        const Member& to = member_of(clique, at / RECORD_WORDS);
        u32 index = at % RECORD_WORDS;
        u64 word = index == INPUT_WORD ? offered(offer, to) : words(turn.record)[index];
        store_word(words(record_in(to.flags, clique, round, clique.index)) + index, word);
    }
}

// Says whether all members have announced the same call. If any two differ, each differs from some other.
UNICOMM_INLINE bool compare(const Turn& turn, u64 round) {
    const Clique& clique = turn.clique;
    auto word = [&](u32 sender, u32 index) {
        return load_word(words(record_in(own_flags(clique), clique, round, sender)) + index);
    };
    Fault fault = Fault::None;
    UNICOMM_ROLLED
    for (u32 at = thread_in_block(); at < clique.size * COMPARED_WORDS; at += threads_in_block()) {
        u32 index = at % COMPARED_WORDS;
        if (word(at / COMPARED_WORDS, index) != words(turn.record)[index]) fault = Fault::Mismatch;
    }
    if (agree(Block{}, fault) == Fault::None) return true;
    disagree(turn, clique.size, false, word);
    return false;
}

UNICOMM_INLINE u64* flag_in(u64 flags, const Clique& clique, u32 sender) {
    return reinterpret_cast<u64*>(flags + flag_offset(clique.size, block_in_grid(), sender));
}

// Raises a flag of a member, after all that the block has read and written.
UNICOMM_INLINE void post(const Member& to, u64* flag, u64 value) {
    release(to.flush);
    store_word(flag, value);
    deliver(to.flush);
}

UNICOMM_INLINE void arrive_in(const Clique& clique, u64 round) {
    join_stores(Block{});
    UNICOMM_ROLLED
    for (u32 index = thread_in_block(); index < clique.size; index += threads_in_block()) {
        const Member& to = member_of(clique, index);
        post(to, flag_in(to.flags, clique, clique.index), round);
    }
}

// Gives false if the host has ended the wait.
UNICOMM_INLINE bool await_members(const Turn& turn, u64 round) {
    const Clique& clique = turn.clique;
    u64 flags = own_flags(clique);
    // Pairs with the release in `post`.
    auto has_arrived = [&](u32 index) { return load_acquire(flag_in(flags, clique, index)) >= round; };
    Fault fault = Fault::None;
    UNICOMM_ROLLED
    for (u32 index = thread_in_block(); index < clique.size && fault == Fault::None;
         index += threads_in_block()) {
        auto name_missing = [&](Namer name) {
            UNICOMM_ROLLED
            for (u32 other = index; other < clique.size; other += threads_in_block()) {
                if (!has_arrived(other)) name(u32(member_of(clique, other).rank));
            }
        };
        u32 rank = u32(member_of(clique, index).rank);
        fault = spin(turn.team, rank, [&] { return has_arrived(index); }, name_missing);
    }
    return agree(Block{}, fault) == Fault::None;
}

}  // namespace unicomm::detail

// The kernel of a group of sends and receives within a clique.
//
// Two members have a channel for each of `LANES` lanes, and a long message is spread over them. The sender
// posts chunks through two slots of its bounce space, or offers its buffer as one chunk. The receiver
// compares the sender's record with its own before it takes any. A send is over when all its chunks have been
// taken.
//
// An item is one lane in one direction, with its messages in order. A block visits its items in turn and
// never waits in one, so all of a group goes on together, however small the grid.

namespace unicomm::detail {

// In place of a count of chunks taken: the receiver disagrees, and has left its record as the `refusal`.
constexpr u64 REFUSED = ~u64(0);

// A block looks at the host's orders after so many visits to all its items in which none has moved.
constexpr u32 IDLE_VISITS_PER_CHECK = 32;

// The messages are sorted by their items.
UNICOMM_INLINE const Message& message_at(const Messages& call, u32 index) {
    return state(call.turn.clique)->messages[index];
}

// The parameter of a kernel holds only so many. Every block writes the same.
UNICOMM_INLINE void store_messages(Message* to, const Message* from, u32 count) {
    UNICOMM_ROLLED
    for (u32 at = thread_in_block(); at < count * sizeof(Message) / 8; at += threads_in_block())
        store_word(reinterpret_cast<u64*>(to) + at, reinterpret_cast<const u64*>(from)[at]);
    sync_block();
}

UNICOMM_INLINE u32 lanes_for(u64 bytes) { return u32(least(bytes / LANE_BYTES + 1, LANES)); }

// The first message from `index` on that an item carries, or `call.count`.
UNICOMM_INLINE u32 next_message(const Messages& call, u32 item, u32 index) {
    UNICOMM_ROLLED
    for (; index < call.count; index++) {
        const Message& message = message_at(call, index);
        if (message.first_item > item) break;
        if (item - message.first_item < lanes_for(message.bytes)) return index;
    }
    return call.count;
}

UNICOMM_INLINE Channel* channel_in(const Member& member, const Clique& clique, u32 peer, u32 lane) {
    return reinterpret_cast<Channel*>(member.flags + channel_offset(clique.size, peer, lane));
}

// A word of the record that stands for a message.
UNICOMM_INLINE u64 word_for(const Messages& call, const Message& message, u64 input, u32 index) {
    u64 of_call = words(call.turn.record)[index];
    return index < SIGNATURE_WORDS ? load_word(message.signature + index)
           : index == INPUT_WORD   ? input
                                   : of_call;
}

enum class Progress { Idle, Moved, Finished, Failed };

// Moves a chunk of an item's message, if the peer is ready for that.
UNICOMM_INLINE Progress advance(const Messages& call, const Message& message, u32 lane, u32 chunk) {
    // It is a copy, since a choice between a field of the parameter and one in memory would move the
    // parameter there.
    const Clique clique = call.turn.clique;
    const Member &self = member_of(clique, clique.index), &peer = member_of(clique, message.member);
    Channel *mine = channel_in(self, clique, message.member, lane),
            *theirs = channel_in(peer, clique, clique.index, lane);
    bool is_first = thread_in_block() == 0, is_send = message.is_send;
    u64 *own_count = is_send ? &mine->posted : &mine->taken, count = load_word(own_count);
    // Pairs with the release in the peer's `post`.
    u64 seen =
        share(Block{}, is_first ? load_acquire(is_send ? &mine->taken_by_peer : &mine->posted_by_peer) : 0);
    if (!is_send && seen == count) return Progress::Idle;

    u64 input = !is_send                         ? load_word(&mine->header.input)
                : message.member == clique.index ? message.address
                                                 : offered(message.offer, peer);
    auto own_word = [&](u32 index) { return word_for(call, message, input, index); };
    bool disagrees = is_send && seen == REFUSED;
    UNICOMM_ROLLED
    for (u32 index = 0; index < COMPARED_WORDS && !is_send && chunk == 0; index++)
        disagrees |= load_word(words(&mine->header) + index) != own_word(index);
    auto tell = [&](Record* record) {
        UNICOMM_ROLLED
        for (u32 index = thread_in_block(); index < RECORD_WORDS; index += threads_in_block())
            store_word(words(record) + index, own_word(index));
    };
    if (disagrees) {
        if (!is_send) tell(&theirs->refusal);
        join_stores(Block{});
        if (!is_send && is_first) post(peer, &theirs->taken_by_peer, REFUSED);
        disagree(call.turn, 2, true, [&](u32 record, u32 index) {
            Record* other = is_send ? &mine->refusal : &mine->header;
            return (record == 0) == is_send ? own_word(index) : load_word(words(other) + index);
        });
        return Progress::Failed;
    }

    u64 width = (message.bytes / lanes_for(message.bytes) / sizeof(Vector) + 1) * sizeof(Vector);
    u64 start = lane * width, end = start + clipped(start, width, message.bytes);
    u64 stride = input != 0 ? width : clique.slot_bytes, at = start + chunk * stride;
    if (is_send && chunk > 0 && at >= end) return seen == count ? Progress::Finished : Progress::Idle;
    if (is_send && count - seen == 2) return Progress::Idle;

    u32 receiver = is_send ? message.member : clique.index;
    u64 slot = (is_send ? self : peer).bounce + 2 * clique.half_bytes +
               ((receiver * LANES + lane) * 2 + count % 2) * clique.slot_bytes;
    if (is_send && chunk == 0) tell(&theirs->header);
    if (!is_send || input == 0) {
        u64 buffer = message.address + at, source = input != 0 ? input + at : slot;
        copy_run(whole_block(), is_send ? slot : buffer, is_send ? buffer : source, clipped(at, stride, end));
    }
    join_stores(Block{});
    if (is_first) {
        store_word(own_count, count + 1);
        post(peer, is_send ? &theirs->posted_by_peer : &theirs->taken_by_peer, count + 1);
    }
    return !is_send && at + stride >= end ? Progress::Finished : Progress::Moved;
}

// Tells the host whom the block is waiting for. Gives true if it must give up.
UNICOMM_INLINE bool must_give_up(const Messages& call, Timer& timer) {
    const Team& team = call.turn.team;
    auto name_missing = [&](Namer name) {
        UNICOMM_ROLLED
        for (u32 item = block_in_grid(); item < call.items; item += blocks_in_grid()) {
            u32 index = state(call.turn.clique)->cursors[item].message;
            if (index < call.count)
                name(u32(member_of(call.turn.clique, message_at(call, index).member).rank));
        }
    };
    return (check_in(team, timer, name_missing) & ORDER_ABORT) && give_up(team, team.rank) != Fault::None;
}

UNICOMM_KERNEL void unicomm_messages(const Messages call) {
    const Turn& turn = call.turn;
    u64 round = enter(turn);
    if (round == 0) return;
    // A collective has a round as well, so that it is compared with the calls of members that it has no
    // message for.
    if (call.is_collective && block_in_grid() == 0) {
        announce(turn, round, {});
        arrive_in(turn.clique, round);
        if (!await_members(turn, round) || !compare(turn, round)) return;
    }

    store_messages(state(turn.clique)->messages + call.spilled, call.last, call.count - call.spilled);
    Cursor* cursors = state(turn.clique)->cursors;
    UNICOMM_ROLLED
    for (u64 item = block_in_grid() + thread_in_block() * blocks_in_grid(); item < call.items;
         item += threads_in_block() * blocks_in_grid())
        cursors[item] = {next_message(call, u32(item), 0), 0};
    sync_block();

    Timer timer;
    UNICOMM_ROLLED
    for (u32 idle_visits = 0, is_over = false; !is_over;) {
        is_over = true, idle_visits++;
        UNICOMM_ROLLED
        for (u32 item = block_in_grid(); item < call.items; item += blocks_in_grid()) {
            Cursor cursor = cursors[item];
            if (cursor.message == call.count) continue;
            is_over = false;
            const Message& message = message_at(call, cursor.message);
            Progress progress = advance(call, message, item - message.first_item, cursor.chunk);
            if (progress == Progress::Failed) return;
            if (progress == Progress::Idle) continue;
            idle_visits = 0, timer = {};
            if (thread_in_block() == 0) {
                cursors[item] = progress == Progress::Moved
                                    ? Cursor{cursor.message, cursor.chunk + 1}
                                    : Cursor{next_message(call, item, cursor.message + 1), 0};
            }
            sync_block();
        }
        if (is_over || idle_visits == 0) continue;
        pause();
        if (idle_visits % IDLE_VISITS_PER_CHECK != 0) continue;
        if (share(Block{}, thread_in_block() == 0 && must_give_up(call, timer))) return;
        serve(Block{}, turn.team.requests);
    }
    leave(turn, call.is_collective ? round : round - 1);
}

UNICOMM_KERNEL void unicomm_spill(const Spill call) {
    if (share(Block{}, thread_in_block() == 0 && has_failed(call.team))) return;
    store_messages(reinterpret_cast<Message*>(call.to), call.messages, INLINE_MESSAGES);
}

}  // namespace unicomm::detail

//! The structures that the host shares with device code.
//!
//! Each has a twin of the same name in `include/unicomm/state.h` or `kernels/arguments.h`, and the tests
//! have a C++ compiler compare the two. Device addresses are `u64`.

use bytemuck::{Pod, Zeroable};

use super::numbers::*;

/// Defines structures without padding, and lists their layouts for the comparison.
macro_rules! mirrored {
    ($($(#[$about:meta])* struct $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$about])*
            #[derive(Clone, Copy, Debug, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$doc])* pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    Self::zeroed()
                }
            }
        )*

        /// C++ conditions that hold if the twins are laid out as these are.
        pub fn layouts() -> Vec<String> {
            let mut all = Vec::new();
            $(
                let name = stringify!($name).replace("Array", "Array<char>");
                all.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                all.push(format!("alignof({name}) == {}", align_of::<$name>()));
                $(
                    let (field, offset) = (stringify!($field), std::mem::offset_of!($name, $field));
                    all.push(format!("__builtin_offsetof({name}, {field}) == {offset}"));
                    all.push(format!("sizeof({name}::{field}) == {}", size_of::<$type>()));
                )*
            )*
            all
        }
    };
}

mirrored! {
    /// One rank's view of a team, passed by value to every kernel that communicates.
    struct Team {
        /// This rank.
        rank: u32,
        /// How many ranks there are.
        size: u32,
        /// This rank's number among the team's ranks on its node.
        local_rank: u32,
        /// How many those are.
        local_size: u32,
        /// Its [`Own`], zeroed, in device memory.
        own: u64,
        /// Its work space: [`work_bytes`] of zeroed memory that peers can map.
        work: u64,
        /// A [`Peer`] for each rank, this one included, in device memory.
        peers: u64,
        /// The [`Status`], in pinned host memory that the device has mapped.
        status: u64,
        /// The device's [`Requests`], or 0.
        requests: u64,
        /// The number by which the host knows the call that launched the kernel, or 0 in a user's kernel.
        call: u64,
    }

    /// How to reach one rank.
    struct Peer {
        /// Its work space as mapped here, or 0 if it is not mapped.
        work: u64,
        /// The register that flushes its host data path cache, or 0 if it needs no flush.
        flush: u64,
        /// Its [`lock_row`] as mapped here if some rank maps it without atomics, and otherwise 0.
        lock: u64,
        /// 1 if this rank's atomics work in its memory.
        has_atomics: u64,
    }

    /// What the host and its kernels tell each other while they run.
    ///
    /// A word for each rank follows it. A long wait for that rank stores its milliseconds in the upper half, and its
    /// [`Team::call`] in the lower. This rank's own word stands for any rank.
    struct Status {
        /// [`ORDER_ABORT`] and [`ORDER_SERVE`], and in the upper half the host's clock in milliseconds.
        orders: u64,
        /// 0, or a kernel's report for [`Fault::decode`].
        fault: u64,
        /// 1 if a word for some rank has been written.
        has_long_waits: u64,
        /// It grows whenever a kernel leaves work undone because the team has failed or ended.
        spoilt: u64,
    }

    /// What only a rank's own kernels touch.
    struct Own {
        /// Not 0 once a wait has given up or the team has ended. The rank then signals nothing.
        failed: u64,
        /// Held by the thread that speaks for this rank in a lock between ranks.
        updating: u64,
        /// How many barriers the collectives of users' kernels have had.
        rounds: u64,
        /// A bit for each context that is in use.
        taken: [u64; CONTEXTS / 64],
        /// For each context, the ranks modulo 64 that it has yet to flush.
        touched: [u64; CONTEXTS],
    }

    /// The head of a ring of [`REQUEST_SLOTS`] [`PutSignal`]s in pinned memory, which kernels carry out in order.
    struct Requests {
        /// How many the host has written.
        posted: u64,
        /// How many kernels have carried out.
        served: u64,
        /// Two zeroed words of device memory: the lock for serving one, and the count of kernels that only serve.
        lock: u64,
    }

    /// A symmetric array, passed by value.
    struct Array {
        /// For each rank of the team, the address here of its segment, or 0; and last, a number that
        /// names the segment on all ranks. The table is in device memory.
        bases: u64,
        /// The bytes from there to the first element.
        offset: u64,
        /// The elements that each rank has.
        len: u64,
    }

    /// How to fold.
    struct Arithmetic {
        /// The [`Element`] of the operands.
        operand: u32,
        /// That of the result. It is the same, except that sums and products go between halves and `f32`.
        result: u32,
        /// An [`operator`] other than `Avg`.
        op: u32,
        /// What a sum of floats is divided by.
        divisor: u32,
    }

    /// What a rank tells the others of a call.
    struct Record {
        /// The host's signature. The others' must be equal.
        signature: [u64; 3],
        /// The number of the collective in its team, or 0 for a message. The others' must be equal.
        sequence: u64,
        /// Who made the call.
        rank: u64,
        /// Where the reader has mapped the rank's input, or 0 if it comes through the bounce space. Kernels set it.
        input: u64,
        /// The call's place in the program, as text.
        site: [u64; 20],
    }

    /// The records of the first calls that a rank's kernels found to differ, in pinned memory.
    struct Evidence {
        /// How many there are. It is written last.
        count: u64,
        /// 1 for those of a send and its receive, and 0 for those of a collective.
        is_message: u64,
        /// For a collective, each member's.
        records: [Record; MOST_MEMBERS],
    }

    /// How to reach one member of a clique.
    struct Member {
        /// Its [`flag_bytes`] of zeroed memory, as mapped here.
        flags: u64,
        /// Its bounce space: two halves, and then two slots for each member and lane.
        bounce: u64,
        /// Its [`Peer::flush`].
        flush: u64,
        /// Its rank in the team.
        rank: u64,
    }

    /// Some ranks that have all mapped each other.
    struct Clique {
        /// A [`Member`] for each, in device memory.
        members: u64,
        /// This rank's [`State`], zeroed.
        state: u64,
        /// This rank's [`Evidence`].
        evidence: u64,
        /// The length of a half, a multiple of [`VECTOR`].
        half_bytes: u64,
        /// Likewise of a slot.
        slot_bytes: u64,
        /// This rank's number among the members.
        index: u32,
        /// How many those are, at most [`MOST_MEMBERS`].
        size: u32,
    }

    /// What every call of a clique has. A rank's calls must run one after another.
    struct Turn {
        /// Its `peers` and `work` are not read.
        team: Team,
        /// The ranks that take part.
        clique: Clique,
        /// It is not 0, and no other call of this rank has it.
        number: u64,
        /// 1 to store the number at the start of this rank's flags when the call is over.
        publishes: u64,
        /// What the others are told.
        record: Record,
    }

    /// Where other ranks have mapped a buffer.
    struct Offer {
        /// 0, or a table in device memory: for each rank, the address there of the buffer's allocation.
        bases: u64,
        /// The bytes from there to the buffer.
        offset: u64,
    }

    /// The arguments of [`Kernel::Collective`](super::Kernel::Collective).
    struct Collective {
        /// The call.
        turn: Turn,
        /// What this rank gives, or 0.
        input: u64,
        /// Where its result goes, or 0.
        output: u64,
        /// The input, if the others should read it there. To be folded, its blocks must begin at whole vectors.
        offer: Offer,
        /// The length of an input.
        total: u64,
        /// The length of a block. The input's last ones may be cut short.
        block: u64,
        /// The length of a piece of a block, a multiple of [`VECTOR`]. Those of all blocks fit a half.
        stride: u64,
        /// The first step of this launch, from 0.
        first_step: u32,
        /// Its last, up to `barriers`.
        last_step: u32,
        /// The call's rounds: one more than its pieces, or 1 for a single piece that is neither offered nor relayed.
        barriers: u32,
        /// The only member that gives, or [`EVERY_MEMBER`].
        root: u32,
        /// 1 if the input has a block for each member.
        splits: u32,
        /// 1 if each member passes what it makes of its block on to all.
        relays: u32,
        /// 1 if the members' blocks are folded.
        folds: u32,
        /// Padding.
        unused: u32,
        /// How they are.
        how: Arithmetic,
    }

    /// A send or a receive within a clique.
    struct Message {
        /// Its buffer.
        address: u64,
        /// The length of that.
        bytes: u64,
        /// Where the receiver may read a send's buffer.
        offer: Offer,
        /// It takes the place of the call's in the [`Record`].
        signature: [u64; 3],
        /// The other side.
        member: u32,
        /// 1 for a send.
        is_send: u32,
        /// The first of the items that carry the messages with this member and direction.
        first_item: u32,
        /// How many those are: the most [`lanes_for`] any of them.
        items: u32,
    }

    /// The arguments of [`Kernel::Messages`](super::Kernel::Messages).
    struct Messages {
        /// The call.
        turn: Turn,
        /// How many messages there are. They are sorted by their items.
        count: u32,
        /// How many of them are in the [`State`] already.
        spilled: u32,
        /// The items of all.
        items: u32,
        /// 1 if all members make the call, and compare it.
        is_collective: u32,
        /// The other messages.
        last: [Message; INLINE_MESSAGES],
    }

    /// The arguments of [`Kernel::Spill`](super::Kernel::Spill).
    struct Spill {
        /// Only its `own` is read.
        team: Team,
        /// A place among the [`State::messages`].
        to: u64,
        /// What goes there.
        messages: [Message; INLINE_MESSAGES],
    }

    /// Where a block is in the bounce space.
    struct Place {
        /// In strides.
        position: u32,
        /// The member from whom it is unpacked.
        member: u32,
    }

    /// The arguments of [`Kernel::Pack`](super::Kernel::Pack).
    struct Pack {
        /// The first block.
        vector: u64,
        /// The bytes from there past which nothing is copied.
        total: u64,
        /// The bytes from one block to the next.
        pitch: u64,
        /// The bytes that are copied of each.
        width: u64,
        /// A [`Place`] for each block, in device memory.
        places: u64,
        /// How many blocks there are.
        count: u64,
        /// The [`Clique::members`].
        members: u64,
        /// Where position 0 is in a bounce space.
        offset: u64,
        /// The bytes from one position to the next.
        stride: u64,
        /// This rank's number among the members.
        member: u32,
        /// 0 to copy the blocks to this rank's bounce space, and 1 to fill them from the members'.
        unpacks: u32,
    }

    /// The arguments of [`Kernel::Fold`](super::Kernel::Fold).
    struct Fold {
        /// An address for each operand, in device memory.
        sources: u64,
        /// The bytes from there to the operand, which begins at a whole vector and is read in whole ones.
        offset: u64,
        /// How many operands there are, from 1 to [`MOST_MEMBERS`].
        count: u64,
        /// It may equal an operand whose elements are as long.
        output: u64,
        /// The length of an operand.
        bytes: u64,
        /// How to fold them.
        how: Arithmetic,
    }

    /// The arguments of [`Kernel::Copy`](super::Kernel::Copy).
    struct Copy {
        /// Its `peers` is not read.
        team: Team,
        /// Where the data goes, with any alignment.
        to: u64,
        /// Where it comes from.
        from: u64,
        /// Its length.
        bytes: u64,
    }

    /// A rank's end of one lane to and from another member. It is among the rank's flags.
    struct Channel {
        /// The chunks that the other has sent.
        posted_by_peer: u64,
        /// The chunks that the other has received.
        taken_by_peer: u64,
        /// Those that this rank has sent.
        posted: u64,
        /// Those that this rank has received.
        taken: u64,
        /// The other's present send.
        header: Record,
        /// The other's receive, if that differs from this rank's send.
        refusal: Record,
    }

    /// How far an item of a group is.
    struct Cursor {
        /// Its present message.
        message: u32,
        /// The next chunk of that.
        chunk: u32,
    }

    /// What a rank's kernels in a clique keep for themselves.
    struct State {
        /// The rounds of the calls that are over.
        rounds: u64,
        /// The [`Turn::number`] of the call that is running, or 0.
        owner: u64,
        /// How many of its blocks are done.
        tickets: u64,
        /// 1 once a block has begun to write the [`Evidence`].
        has_evidence: u64,
        /// The operands of each block's fold.
        sources: [[u64; MOST_MEMBERS]; MOST_BLOCKS],
        /// One for each item of a group.
        cursors: [Cursor; 2 * MOST_MEMBERS * LANES],
        /// The group's messages.
        messages: [Message; MOST_MESSAGES],
    }

    /// The arguments of [`Kernel::PutSignal`](super::Kernel::PutSignal).
    struct PutSignal {
        /// Its `peers` is not read.
        team: Team,
        /// Where the data goes, with any alignment.
        to: u64,
        /// Where it comes from.
        from: u64,
        /// Its length. With 0, the call is a signal alone.
        bytes: u64,
        /// The 64-bit flag, or 0 for none.
        flag: u64,
        /// What to store or add.
        value: u64,
        /// 1 to add, 0 to store.
        add: u64,
        /// The target's [`Peer::flush`].
        flush: u64,
        /// The target's [`Peer::lock`].
        lock: u64,
    }

    /// The arguments of [`Kernel::Wait`](super::Kernel::Wait).
    struct Wait {
        /// Its `peers` is not read.
        team: Team,
        /// A 64-bit flag of this rank, on its GPU or in pinned memory.
        flag: u64,
        /// The right side of the comparison, which is unsigned.
        value: u64,
        /// A [`comparison`].
        cmp: u64,
        /// 1 if only the flag may end the wait.
        ignores_abort: u64,
    }
}

impl PutSignal {
    /// The same, followed by a signal.
    pub fn with_signal(self, flag: u64, signal: comm_core::Signal) -> Self {
        match signal {
            comm_core::Signal::Add(value) => Self { flag, value, add: 1, ..self },
            comm_core::Signal::Set(value) => Self { flag, value, add: 0, ..self },
            _ => self,
        }
    }
}

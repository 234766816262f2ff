// What the host hands to a kernel, the layout of a team's work space, and how a call reports a fault.
// src/kernels/abi.rs has the twins of these structures.

namespace unicomm {

// Why a call failed.
enum class Fault : u32 {
    None,
    Aborted,      // A wait gave up: a peer was lost, or the job's timeout passed. The team has failed.
    NoSuchRank,   // The rank is not in the team.
    Unmapped,     // The rank's memory is not mapped here.
    OutOfRange,   // The access goes past the end of the array.
    BadArgument,  // A bad operator, stride or pointer, an overlap, or a wait on another rank's flag.
    BadContext,   // The context was destroyed, or its creation failed.
    Mismatch,     // Another rank made a different collective call, or a bad one.
    NoContext,    // Every context is in use.
    NoAtomics,    // The link to the rank's GPU is not known to carry atomics.
    Overlap,      // Two of the host's collectives ran at once. Users' kernels never get it.
};

// True if the call succeeded.
struct Result {
    Fault fault;
    UNICOMM_DEVICE explicit operator bool() const { return fault == Fault::None; }
};

// The result of a call that gives a value, which means nothing after a fault.
template <class T>
struct Fetched : Result {
    T value;
};

// One rank's view of a team. Kernels read `rank` and `size`; the other fields may change.
struct Team {
    u32 rank;
    u32 size;
    u32 local_rank;
    u32 local_size;
    u64 own;
    u64 work;
    u64 peers;
    u64 status;
    u64 requests;
    u64 call;
};

template <class T>
struct Remote;

// A symmetric array. Kernels read `len`; the other fields may change.
template <class T>
struct Array {
    u64 bases;
    u64 offset;
    u64 len;

    // A place in one rank's part. It is checked on use.
    UNICOMM_DEVICE Remote<T> at(u32 rank, u64 index) const { return {*this, rank, index}; }

    // The elements from `index` on, which are none if that is past the end.
    UNICOMM_DEVICE Array from(u64 index) const {
        u64 skipped = index < len ? index : len;
        return {bases, offset + skipped * sizeof(T), len - skipped};
    }
};

template <class T>
struct Remote {
    Array<T> array;
    u32 rank;
    u64 index;
};

namespace detail {

struct Peer {
    u64 work;
    u64 flush;
    u64 lock;
    u64 has_atomics;
};

// A word for each rank follows it, in which waits say that they are waiting for that rank.
struct Status {
    u64 orders;
    u64 fault;
    u64 has_long_waits;
    u64 spoilt;
};

// The bits of `orders`. Its upper half is the host's clock, in milliseconds.
constexpr u64 ORDER_ABORT = 1;
constexpr u64 ORDER_SERVE = 2;

struct PutSignal {
    Team team;
    u64 to, from, bytes, flag, value, add, flush, lock;
};

constexpr u64 REQUEST_SLOTS = 64;

// The ring of `PutSignal`s follows it.
struct Requests {
    u64 posted, served, lock;
};

constexpr u64 CONTEXTS = 256;

// What only this rank's kernels touch.
struct Own {
    u64 failed;    // Set once a wait has given up, or the team has ended. The rank then signals nothing.
    u64 updating;  // Held by the thread that speaks for this rank in a lock between ranks.
    u64 rounds;    // How many barriers the collectives of users' kernels have had.
    u64 taken[CONTEXTS / 64];  // The free list of contexts, a bit for each.
    u64 touched[CONTEXTS];     // For each context, the ranks modulo 64 that it has yet to flush.
};

// A work space has rows with a word for each sender: the flags of the collectives of users' kernels, two that
// take turns to hold their signatures, and the rank's lock.
constexpr u64 USER_ROW = 0, SIGNATURE_ROW = 1, LOCK_ROW = 3, ROWS = 4;

UNICOMM_INLINE u64* word_in(u64 work, u32 size, u64 row, u32 sender) {
    return reinterpret_cast<u64*>(work) + row * size + sender;
}

UNICOMM_INLINE Own* own(const Team& team) { return reinterpret_cast<Own*>(team.own); }
UNICOMM_INLINE Status* status(const Team& team) { return reinterpret_cast<Status*>(team.status); }
UNICOMM_INLINE Peer peer(const Team& team, u32 rank) {
    return reinterpret_cast<const Peer*>(team.peers)[rank];
}
UNICOMM_INLINE bool has_failed(const Team& team) { return load_word(&own(team)->failed) != 0; }

template <class T>
UNICOMM_INLINE u64 base_of(const Array<T>& array, u32 rank) {
    return reinterpret_cast<const u64*>(array.bases)[rank];
}

// A mapped rank's part.
template <class T>
UNICOMM_INLINE T* part_of(const Array<T>& array, u32 rank) {
    return reinterpret_cast<T*>(base_of(array, rank) + array.offset);
}

UNICOMM_INLINE bool fails_the_team(Fault fault) {
    return fault == Fault::Aborted || fault == Fault::Mismatch || fault == Fault::Overlap;
}

// Tells the host, unless it has yet to read an earlier fault that is as grave. Not every bus carries atomic
// updates to host memory, so of two faults at one moment either may win.
UNICOMM_INLINE Fault report(const Team& team, Fault fault, u32 rank) {
    u64* word = &status(team)->fault;
    Fault earlier = Fault(load_word(word) >> 32);
    if (earlier == Fault::None || (fails_the_team(fault) && !fails_the_team(earlier))) {
        store_word(word, u64(fault) << 32 | rank);
    }
    if (fails_the_team(fault)) store_word(&status(team)->spoilt, load_word(&status(team)->spoilt) + 1);
    return fault;
}

// The address of `count` elements, if they are in reach.
template <class T>
UNICOMM_INLINE Fetched<T*> resolve(const Team& team, const Remote<T>& at, u64 count) {
    Fault fault = at.rank >= team.size                                         ? Fault::NoSuchRank
                  : at.index > at.array.len || count > at.array.len - at.index ? Fault::OutOfRange
                  : base_of(at.array, at.rank) == 0                            ? Fault::Unmapped
                                                                               : Fault::None;
    if (fault != Fault::None) return {{report(team, fault, at.rank)}, nullptr};
    return {{fault}, part_of(at.array, at.rank) + at.index};
}

// Keeps a parameter out of template deduction, so that a literal converts to the array's type.
template <class T>
struct Identity {
    using Type = T;
};
template <class T>
using Same = typename Identity<T>::Type;

}  // namespace detail

// Whether kernels here can reach this rank.
UNICOMM_INLINE bool is_mapped(const Team& team, u32 rank) {
    return rank < team.size && detail::peer(team, rank).work != 0;
}

// A rank's part of an array for plain loads and stores, or null if it is not mapped.
template <class T>
UNICOMM_INLINE T* peer_pointer(const Team& team, const Array<T>& array, u32 rank) {
    return rank < team.size && detail::base_of(array, rank) != 0 ? detail::part_of(array, rank) : nullptr;
}

// This rank's part of an array.
template <class T>
UNICOMM_INLINE T* local_pointer(const Team& team, const Array<T>& array) {
    return detail::part_of(array, team.rank);
}

}  // namespace unicomm

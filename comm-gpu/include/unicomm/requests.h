// Carries out the puts, gets and signals of ranks that have not mapped this one.
//
// The host posts them to a ring in its own memory, and launches a kernel that serves it. But the driver can
// hold that launch back until the device is idle, while a wait on the device needs the request. So waits
// serve too.

namespace unicomm::detail {

// Gives one more than the number of the request that the caller now holds the lock for, or 0.
UNICOMM_INLINE u64 take_request(Requests* ring, bool is_alone) {
    if (load_word(&ring->served) == load_word(&ring->posted)) return 0;
    u64* lock = reinterpret_cast<u64*>(ring->lock);
    // A thread copies slowly, so it gives way to a kernel that does nothing but serve.
    if ((is_alone && load_word(lock + 1) != 0) || swap_word(lock, 1) != 0) return 0;
    // Pairs with the last holder's fence in `finish_request`.
    fence_system();
    u64 served = load_word(&ring->served);
    // Pairs with the host's release of `posted`.
    if (served != load_acquire(&ring->posted)) return served + 1;
    store_word(lock, 0);
    return 0;
}

// A signal that finds its lock taken leaves the request in the ring, and its copy is made again.
UNICOMM_INLINE void finish_request(Requests* ring, const PutSignal& request, u64 count, bool is_void) {
    const Team& team = request.team;
    bool is_done =
        request.flag == 0 || is_void || has_failed(team) ||
        try_raise(team, request.lock, 0, reinterpret_cast<u64*>(request.flag), request.add, request.value);
    // Pairs with the host's acquire of `served`.
    fence_system();
    if (is_done) store_word(&ring->served, count);
    fence_system();
    store_word(reinterpret_cast<u64*>(ring->lock), 0);
}

// Serves the oldest request, unless there is none or another group is at it.
template <class Group>
UNICOMM_INLINE void serve(Group group, u64 requests, bool is_alone = false) {
    Requests* ring = reinterpret_cast<Requests*>(requests);
    u64 count = share(group, member(group) == 0 && ring ? take_request(ring, is_alone) : 0);
    if (count == 0) return;
    const PutSignal& request = reinterpret_cast<const PutSignal*>(ring + 1)[(count - 1) % REQUEST_SLOTS];
    // Once a team has failed, the program may free the memory that its requests name.
    bool is_void =
        share(group, member(group) == 0 && (load_word(&status(request.team)->orders) & ORDER_ABORT));
    // The host aligns its side like the other, so all but a head and a tail moves in the widest units.
    u64 to = request.to, from = request.from, bytes = is_void ? 0 : request.bytes;
    u64 head = (0 - to) % sizeof(Vector) < bytes ? (0 - to) % sizeof(Vector) : bytes;
    copy_units<u8>(group, to, from, head);
    copy(group, reinterpret_cast<void*>(to + head), reinterpret_cast<const void*>(from + head), bytes - head);
    join_stores(group);
    if (member(group) == 0) finish_request(ring, request, count, is_void);
}

UNICOMM_OUTLINED void serve_alone(u64 requests) { serve(Thread{}, requests, true); }

}  // namespace unicomm::detail

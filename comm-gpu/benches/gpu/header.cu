// Repeats one call of the device header, for `header.rs` to time. It is launched with one warp.

#include "unicomm.h"

struct Timed {
    unicomm::Team team;
    unicomm::Array<unicomm::u32> data;   // 2 * PIECES * PIECE elements
    unicomm::Array<unicomm::u64> flags;  // FLAGS, of which only the last is raised
    unicomm::u32 call;                   // a `Call`
    unicomm::u32 rounds;
};

namespace timed {

using namespace unicomm;

constexpr u32 PIECES = 16, PIECE = 64, FLAGS = 16;

enum Call : u32 {
    BLOCK_PUT, WARP_PUT, STRIDED_PUT, PUTS, STARTED_PUTS, WARP_GET, STRIDED_GET, GETS, STARTED_GETS, WAIT, WAIT_ANY
};

UNICOMM_OUTLINED void once(const Timed& t) {
    const Team& team = t.team;
    u32* mine = local_pointer(team, t.data);
    Remote<u32> theirs = t.data.at(1, 0);
    Warp warp;
    if (t.call == BLOCK_PUT) put(Block{}, team, theirs, mine, PIECES * PIECE);
    if (t.call == WARP_PUT) put(warp, team, theirs, mine, PIECES * PIECE);
    if (t.call == WARP_GET) get(warp, team, theirs, mine, PIECES * PIECE);
    if (t.call == STRIDED_PUT) put_strided(warp, team, theirs, 2 * PIECE, mine, PIECE, PIECES, PIECE);
    if (t.call == STRIDED_GET) get_strided(warp, team, theirs, 2 * PIECE, mine, PIECE, PIECES, PIECE);
    UNICOMM_ROLLED
    for (u32 at = 0; at < PIECES * PIECE; at += PIECE) {
        if (t.call == PUTS) put(warp, team, t.data.at(1, at), mine + at, PIECE);
        else if (t.call == GETS) get(warp, team, t.data.at(1, at), mine + at, PIECE);
        else if (t.call == STARTED_PUTS) start_put(warp, team, t.data.at(1, at), mine + at, PIECE);
        else if (t.call == STARTED_GETS) start_get(warp, team, t.data.at(1, at), mine + at, PIECE);
        else break;
    }
    WaitSet<u64> all = {t.flags.at(team.rank, 0), FLAGS};
    if (t.call == WAIT) wait_until(warp, team, t.flags.at(team.rank, FLAGS - 1), Cmp::Ge, 1);
    else if (t.call == WAIT_ANY) wait_until_any(warp, team, all, Cmp::Ge, 1);
    else quiet(warp, team);
}

}  // namespace timed

UNICOMM_KERNEL void header_timed(const Timed t) {
    UNICOMM_ROLLED
    for (unicomm::u32 round = 0; round < t.rounds; round++) timed::once(t);
}

// One step of the heat equation on a strip of rows, with the halos exchanged from inside the kernel.
// After a change, `cargo xtask gpu-check --update` renews relax.ptx.

#include "unicomm.h"

struct Step {
    unicomm::Team team;
    // Two plates that take turns. Each has this rank's rows, between a halo row above and one below.
    unicomm::Array<double> plates;
    // For how many steps the halo has come from above (0) and from below (1).
    unicomm::Array<unicomm::u64> arrived;
    unicomm::u64 rows, columns, step;
};

// Each block takes whole rows, and a strip has at least two. Only the blocks with the first and the last
// row wait for a neighbour, so the exchange overlaps the work on the others.
UNICOMM_KERNEL void relax(const Step now) {
    using namespace unicomm;
    const Team& team = now.team;
    u64 width = now.columns, plate = (now.rows + 2) * width;
    u64 from = now.step % 2 * plate, to = plate - from;
    double* cells = local_pointer(team, now.plates);

    for (u64 row = 1 + block_in_grid(); row <= now.rows; row += blocks_in_grid()) {
        bool sends_up = row == 1 && team.rank > 0, sends_down = row == now.rows && team.rank + 1 < team.size;
        // The neighbour sent this halo after reading the one that is overwritten below, so one wait does for
        // both.
        if (sends_up || sends_down) {
            if (!wait_until(Block{}, team, now.arrived.at(team.rank, sends_down), Cmp::Ge, now.step)) return;
        }

        const double* old = cells + from + row * width;
        double* fresh = cells + to + row * width;
        for (u64 at = 1 + thread_in_block(); at + 1 < width; at += threads_in_block()) {
            fresh[at] = ((old - width)[at] + old[at + width] + old[at - 1] + old[at + 1]) * 0.25;
        }

        if (sends_up || sends_down) {
            u32 neighbour = sends_up ? team.rank - 1 : team.rank + 1;
            u64 halo = to + (sends_up ? now.rows + 1 : 0) * width;
            put_signal(Block{}, team, now.plates.at(neighbour, halo), fresh, width,
                       now.arrived.at(neighbour, sends_up), Signal::Set, now.step + 1);
        }
    }
}

//! The device header's calls, each beside the plainer call that it replaces. Its tests check their results.

use bytemuck::{Pod, Zeroable};
use unicomm::gpu::{KernelArray, KernelTeam};
use unicomm::{Error, Result};

use crate::timing::{Rank, unless_quick};

const SOURCE: &str = include_str!("header.cu");
const BYTES: usize = 4096;
const FLAGS: usize = 16;

/// As in `header.cu`.
#[derive(Clone, Copy)]
enum Call {
    BlockPut,
    WarpPut,
    StridedPut,
    Puts,
    StartedPuts,
    WarpGet,
    StridedGet,
    Gets,
    StartedGets,
    Wait,
    WaitAny,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Timed {
    team: KernelTeam,
    data: KernelArray,
    flags: KernelArray,
    call: u32,
    rounds: u32,
}

/// Rank 0 makes the calls, while rank 1 leaves its GPU alone.
pub(crate) fn calls(rank: &Rank<'_>) -> Result<()> {
    let Rank { team, gpu, stream, .. } = *rank;
    let arrays = (gpu.alloc::<u32>(2 * BYTES / 4)?, gpu.alloc_flags(FLAGS)?);
    let (data, flags) = (arrays.0.kernel_array(), arrays.1.kernel_array());
    if team.rank() != 0 {
        return team.barrier();
    }
    let module = match gpu.load_module("", SOURCE) {
        Err(Error::Library { .. }) => return crate::skip("it needs NVRTC or hiprtc").and(team.barrier()),
        module => module?,
    };
    stream.upload(arrays.1.slice(FLAGS - 1..), &[1])?;
    let rounds = unless_quick(1000) as u32;
    let launch = |call: Call| {
        let timed = Timed { team: gpu.kernel_team(stream)?, data, flags, call: call as u32, rounds };
        // SAFETY: that is the kernel's parameter, and the arrays stay until the barrier.
        unsafe { gpu.launch(&module, c"header_timed", 1, 32, &timed, stream) }
    };
    for (what, bytes, call, other, plain) in [
        ("a warp's put", BYTES, Call::WarpPut, "a block's", Call::BlockPut),
        ("put_strided of 16 runs", BYTES, Call::StridedPut, "one put", Call::WarpPut),
        ("get_strided of 16 runs", BYTES, Call::StridedGet, "one get", Call::WarpGet),
        ("16 of start_put", BYTES, Call::StartedPuts, "16 of put", Call::Puts),
        ("16 of start_get", BYTES, Call::StartedGets, "16 of get", Call::Gets),
        ("wait_until_any on 16 flags", 0, Call::WaitAny, "wait_until", Call::Wait),
    ] {
        let [ours, plain] =
            rank.time(1, [&|| launch(call), &|| launch(plain)])?.map(|time| time / f64::from(rounds));
        rank.row(what, bytes, ours, Some((other, plain)));
    }
    team.barrier()
}

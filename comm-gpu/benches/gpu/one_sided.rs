//! Puts, gets and signals between two ranks, beside the driver's own copy and launch.

use std::cell::Cell;

use unicomm::gpu::{Array, Symmetric};
use unicomm::{Cmp, Result, Signal};

use crate::timing::{LONG, Rank, repeated};

/// The least share of a device copy's bandwidth that a long put is to reach.
const PUT_TARGET: f64 = 0.9;

struct Arrays {
    inbox: Symmetric<u8>,
    source: Array<u8>,
    spare: Array<u8>,
}

/// Rank 0 runs `body` while rank 1 leaves its GPU alone.
fn on_first<R: Default>(rank: &Rank<'_>, body: impl FnOnce(&Arrays) -> Result<R>) -> Result<R> {
    let Rank { team, gpu, stream, .. } = *rank;
    let arrays = Arrays {
        inbox: gpu.alloc(LONG)?,
        source: gpu.device().alloc(LONG)?,
        spare: gpu.device().alloc(LONG)?,
    };
    stream.upload(&arrays.source, &repeated(LONG, |at| ((at * 2654435761) >> 13) as u8))?;
    stream.synchronize()?;
    team.barrier()?;
    let result = if team.rank() == 0 { body(&arrays)? } else { R::default() };
    team.barrier().map(|()| result)
}

/// Prints the rows of a long put and get, and gives the put's share of the copy's bandwidth.
fn long(rank: &Rank<'_>, Arrays { inbox, source, spare }: &Arrays) -> Result<f64> {
    let Rank { gpu, stream, .. } = *rank;
    let put = || gpu.put(inbox.at(1, 0), source, stream).and_then(|()| gpu.quiet(stream));
    let get = || gpu.get(inbox.at(1, 0), spare, stream);
    let calls = if gpu.is_mapped(1) { 50 } else { 1 };
    let [put, get, copy] = rank.time(calls, [&put, &get, &|| stream.copy(source, spare)])?;
    rank.row("put", LONG, put, Some(("device copy", copy)));
    rank.row("get", LONG, get, Some(("device copy", copy)));
    Ok(copy / put)
}

/// Says by how much it was missed, if it was.
pub(crate) fn put_target(rank: &Rank<'_>) -> Result<Option<String>> {
    on_first(rank, |arrays| {
        let share = long(rank, arrays)?;
        Ok((share < PUT_TARGET)
            .then(|| format!("a long put reaches {share:.2} of a device copy, not {PUT_TARGET}")))
    })
}

pub(crate) fn alone(rank: &Rank<'_>) -> Result<()> {
    let (Rank { gpu, stream, .. }, flags) = (*rank, rank.gpu.alloc_flags(1)?);
    on_first(rank, |arrays| {
        long(rank, arrays)?;
        let (place, word) = (arrays.inbox.at(1, 0), arrays.source.slice(..8));
        let signal = || gpu.put_signal(place, word, flags.at(1, 0), Signal::Add(1), stream);
        for (calls, what) in [(500, "put_signal back to back"), (1, "put_signal and a wait")] {
            let [signal, empty] = rank.time(calls, [&signal, &|| gpu.launch_empty(stream)])?;
            rank.row(what, 8, signal, Some(("empty launch", empty)));
        }
        Ok(())
    })
}

pub(crate) fn round_trip(rank: &Rank<'_>) -> Result<()> {
    let Rank { gpu, stream, .. } = *rank;
    let (me, flags, data, turns) = (gpu.rank(), gpu.alloc_flags(1)?, gpu.alloc::<u64>(2)?, Cell::new(0));
    let ping =
        || gpu.put_signal(data.at(1 - me, 0), data.slice(1..), flags.at(1 - me, 0), Signal::Add(1), stream);
    let pong = || gpu.wait_until(flags.at(me, 0), Cmp::Ge, turns.get(), stream);
    let both = || {
        turns.update(|turns| turns + 1);
        if me == 0 { ping().and_then(|()| pong()) } else { pong().and_then(|()| ping()) }
    };
    rank.row("round trip", 8, rank.time(10, [&both])?[0], None);
    rank.row("barrier", 0, rank.time(10, [&|| gpu.barrier(stream)])?[0], None);
    Ok(())
}

//! Collectives and messages: beside NCCL, in graphs, on registered memory, and what queuing them costs.

use bytemuck::cast_slice;
use comm_test::gpu::capture;
use unicomm::gpu::Slice;
use unicomm::{Op, Result};

use crate::nccl::Reference;
use crate::timing::{LONG, Rank, Work, repeated, unless_quick};

/// The most that queuing a short collective is to cost, in empty launches.
const QUEUING_TARGET: f64 = 1.5;

/// The calls that both libraries have. Each works within one array of floats, and can be repeated.
#[derive(Clone, Copy)]
pub(crate) enum Call {
    /// Takes the greatest.
    AllReduce,
    /// From rank 0.
    Broadcast,
    /// Each rank's own block is in place.
    AllGather,
    /// The first half goes to the second half on the next rank.
    Shift,
}

impl Call {
    const ALL: [Self; 4] = [Self::Shift, Self::Broadcast, Self::AllGather, Self::AllReduce];

    fn name(self) -> &'static str {
        ["all_reduce", "broadcast", "all_gather", "send and recv in a ring"][self as usize]
    }

    /// The length of the array, if a rank's result has about `bytes`.
    fn len(self, bytes: usize, ranks: usize) -> usize {
        match self {
            Self::AllReduce | Self::Broadcast => bytes / 4,
            Self::AllGather => (bytes / 4 / ranks).max(1) * ranks,
            Self::Shift => 2 * (bytes / 4),
        }
    }

    fn queue(self, &Rank { gpu, stream, .. }: &Rank<'_>, data: Slice<'_, f32>) -> Result<()> {
        let (me, size, half) = (gpu.rank(), gpu.size(), data.len() / 2);
        match self {
            Self::AllReduce => gpu.all_reduce(data, Op::Max, stream),
            Self::Broadcast => gpu.broadcast(data, 0, stream),
            Self::AllGather => {
                let block = data.len() / size;
                gpu.all_gather(data.slice(me * block..(me + 1) * block), data, stream)
            }
            Self::Shift => gpu.group(stream, |group| {
                group.send(data.slice(..half), (me + 1) % size)?;
                group.recv(data.slice(half..), (me + size - 1) % size)
            }),
        }
    }

    /// Panics unless `work` gives this call's result. A time counts only then.
    fn verify(self, rank: &Rank<'_>, data: Slice<'_, f32>, whose: &str, work: Work<'_>) -> Result<()> {
        let (me, size, len) = (rank.gpu.rank(), rank.gpu.size(), data.len());
        let term = |rank: usize, at: usize| ((at + 331 * rank) % 1000) as f32;
        let of = |rank: usize| repeated(len, |at| term(rank, at));
        let mut found = of(me);
        rank.stream.upload(data, &found)?;
        let expected = match self {
            Self::AllReduce => repeated(len, |at| (0..size).map(|rank| term(rank, at)).fold(0.0, f32::max)),
            Self::Broadcast => of(0),
            Self::AllGather => {
                Vec::from_iter((0..size).map(|rank| of(rank)[rank * (len / size)..][..len / size].to_vec()))
                    .concat()
            }
            Self::Shift => [&found[..len / 2], &of((me + size - 1) % size)[..len / 2]].concat(),
        };
        work()?;
        rank.stream.download(data, &mut found)?;
        let is_right = cast_slice::<f32, u8>(&found) == cast_slice::<f32, u8>(&expected);
        assert!(is_right, "{whose} gives a wrong result in {} of {len} floats, {}", self.name(), rank.path);
        Ok(())
    }
}

/// On a symmetric array, beside NCCL if that is given.
pub(crate) fn common(rank: &Rank<'_>, nccl: Option<&Reference>) -> Result<()> {
    let (array, size) = (rank.gpu.alloc::<f32>(LONG / 4)?, rank.gpu.size());
    let path = format!("{size} ranks, {}", rank.path);
    let rank = &Rank { path: &path, ..*rank };
    for call in Call::ALL {
        let longest = if matches!(call, Call::AllReduce) { LONG } else { LONG / 4 };
        for (bytes, calls) in [(8, 20), (32 << 10, 20), (1 << 20, 10), (longest, 2)] {
            let data = array.slice(..call.len(bytes, size));
            let ours = || call.queue(rank, data);
            call.verify(rank, data, "unicomm", &ours)?;
            let Some(nccl) = nccl else {
                rank.row(call.name(), bytes, rank.time(calls, [&ours])?[0], None);
                continue;
            };
            // SAFETY: the array is on the communicator's device, and has that many elements.
            let theirs = || unsafe { nccl.queue(call, array.as_mut_ptr(), data.len(), rank.stream) };
            call.verify(rank, data, &nccl.name, &theirs)?;
            let [ours, theirs] = rank.time(calls, [&ours, &theirs])?;
            rank.row(call.name(), bytes, ours, Some((&nccl.name, theirs)));
        }
    }
    Ok(())
}

/// Says by how much it was missed, if it was. Messages have a row too, but no target.
pub(crate) fn queuing_target(rank: &Rank<'_>) -> Result<Option<String>> {
    let (array, mut worst) = (rank.gpu.device().alloc::<f32>(4)?, 0f64);
    for call in Call::ALL {
        let data = array.slice(..call.len(8, 2));
        let ours = || call.queue(rank, data);
        call.verify(rank, data, "unicomm", &ours)?;
        // A driver's queue holds far more launches than these.
        let [ours, empty] = rank.time_queuing(40, [&ours, &|| rank.gpu.launch_empty(rank.stream)])?;
        rank.row(&format!("queuing {}", call.name()), 8, ours, Some(("empty launch", empty)));
        worst = if matches!(call, Call::Shift) { worst } else { worst.max(ours / empty) };
    }
    Ok((worst > QUEUING_TARGET).then(|| {
        format!("queuing a collective takes {worst:.2} times an empty launch, not {QUEUING_TARGET}")
    }))
}

/// A graph of several calls, beside the same calls queued one by one.
pub(crate) fn graphs(rank: &Rank<'_>) -> Result<()> {
    let (array, count) = (rank.gpu.device().alloc::<f32>(LONG / 4)?, unless_quick(20));
    for (call, bytes) in Call::ALL.into_iter().flat_map(|call| [(call, 8), (call, 1 << 20)]) {
        let data = array.slice(..call.len(bytes, 2));
        let queued = || (0..count).try_for_each(|_| call.queue(rank, data));
        let graph = capture(rank.stream, queued)?;
        let replayed = || graph.replay(rank.stream);
        let [ours, queued] = rank.time(1, [&replayed, &queued])?.map(|time| time / count as f64);
        call.verify(rank, data, "a graph that has been replayed before", &replayed)?;
        rank.row(&format!("{} in a graph", call.name()), bytes, ours, Some(("queued", queued)));
    }
    Ok(())
}

/// A registered buffer, beside an ordinary one.
pub(crate) fn registered(rank: &Rank<'_>) -> Result<()> {
    let (registered, ordinary) = (rank.gpu.device().alloc(LONG / 4)?, rank.gpu.device().alloc(LONG / 4)?);
    let registration = rank.gpu.register(&registered)?;
    for (call, bytes) in Call::ALL.into_iter().flat_map(|call| [(call, 1 << 20), (call, LONG / 2)]) {
        let [registered, ordinary] = [&registered, &ordinary].map(|array| array.slice(..call.len(bytes, 2)));
        let (ours, theirs) = (|| call.queue(rank, registered), || call.queue(rank, ordinary));
        call.verify(rank, registered, "a registered buffer", &ours)?;
        call.verify(rank, ordinary, "an ordinary buffer", &theirs)?;
        let [ours, theirs] = rank.time(2, [&ours, &theirs])?;
        rank.row(&format!("{}, registered", call.name()), bytes, ours, Some(("ordinary buffer", theirs)));
    }
    rank.gpu.deregister(registration)
}

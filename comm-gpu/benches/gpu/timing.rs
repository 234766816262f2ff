//! Takes the times, and prints the rows of the table.

use std::time::Instant;

use unicomm::gpu::{Gpu, Stream};
use unicomm::{Error, Result, Team};

pub(crate) const LONG: usize = 64 << 20;
const SAMPLES: usize = 15;

pub(crate) type Work<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone, Copy)]
pub(crate) struct Rank<'a> {
    pub(crate) team: &'a Team,
    pub(crate) gpu: &'a Gpu,
    pub(crate) stream: &'a Stream,
    /// How the ranks reach each other, for the names of rows.
    pub(crate) path: &'a str,
}

fn is_quick() -> bool {
    std::env::args_os().any(|argument| argument == "--quick")
}

/// `count`, or at most two in a quick run.
pub(crate) fn unless_quick(count: usize) -> usize {
    if is_quick() { count.min(2) } else { count }
}

impl Rank<'_> {
    /// The median seconds for each call of each work, in batches of `calls` that end with a wait. The works
    /// take turns, so that a change of clock speed touches all alike.
    pub(crate) fn time<const N: usize>(&self, calls: usize, works: [Work<'_>; N]) -> Result<[f64; N]> {
        self.sample(calls, works, true)
    }

    /// Likewise, but without the wait: what the calls cost the host.
    pub(crate) fn time_queuing<const N: usize>(
        &self,
        calls: usize,
        works: [Work<'_>; N],
    ) -> Result<[f64; N]> {
        self.sample(calls, works, false)
    }

    fn sample<const N: usize>(
        &self,
        calls: usize,
        works: [Work<'_>; N],
        with_wait: bool,
    ) -> Result<[f64; N]> {
        let (count, calls) = (if is_quick() { 1 } else { SAMPLES }, unless_quick(calls));
        let mut samples = [(); N].map(|()| Vec::new());
        for _ in 0..=count {
            for (work, samples) in works.iter().zip(&mut samples) {
                let began = Instant::now();
                (0..calls).try_for_each(|_| work())?;
                let queued = began.elapsed();
                // The vendor's own wait, the same for every work.
                // SAFETY: the stream is alive, and of this device.
                unsafe { self.gpu.device().enter()?.synchronize_stream(self.stream.raw()) }?;
                samples.push(if with_wait { began.elapsed() } else { queued }.as_secs_f64() / calls as f64);
            }
        }
        self.stream.synchronize()?;
        Ok(samples.map(|mut samples| {
            samples[1..].sort_by(f64::total_cmp);
            samples[1 + count / 2]
        }))
    }

    /// A row with our time, and the peer's if there is one. Rank 0 prints it.
    pub(crate) fn row(&self, what: &str, bytes: usize, ours: f64, peer: Option<(&str, f64)>) {
        let show = |time: f64| match bytes {
            ..1048576 => format!("{:.2} us", time * 1e6),
            _ => format!("{:.1} GB/s", bytes as f64 / time / 1e9),
        };
        let peer = peer.map_or(" | |".to_owned(), |(name, time)| {
            format!("{name} | {} | {:.2}", show(time), ours / time)
        });
        let size = match bytes {
            0 => String::new(),
            1..1024 => format!(", {bytes} B"),
            1024..1048576 => format!(", {} KiB", bytes >> 10),
            _ => format!(", {} MiB", bytes >> 20),
        };
        if self.team.rank() == 0 {
            println!("| {what}{size}, {} | {} | {peer} |", self.path, show(ours));
        }
    }

    /// Fails rank 0 if it has missed a target.
    pub(crate) fn judge(&self, missed: impl Iterator<Item = String>) -> Result<()> {
        let missed = Vec::from_iter(missed);
        match missed.is_empty() || is_quick() || self.team.rank() != 0 {
            true => Ok(()),
            false => Err(Error::other(format!("a target was missed: {}", missed.join("; ")))),
        }
    }
}

/// Elements whose period is no power of two.
pub(crate) fn repeated<T: Copy>(len: usize, element: impl Fn(usize) -> T) -> Vec<T> {
    const PERIOD: usize = 100_003;
    let mut all = (0..len.min(PERIOD)).map(element).collect::<Vec<_>>().repeat(len.div_ceil(PERIOD));
    all.truncate(len);
    all
}

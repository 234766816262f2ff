//! A [`Link`] over a communicator of its own.

mod channel;
mod ending;
mod layout;
mod pending;

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use comm_backend::Heartbeat;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::internal::{Addresses, Closing, Head, LONGEST_BODY, Link, Settings, Sink};
use comm_core::{Error, LinkChoice, Op, Result};

use self::channel::Channel;
use self::ending::{Shared, Stage, describe, is_halted};
pub(crate) use self::ending::{end_all, halt_all, hangs_in_finalize, part_all, pause_before_finalizing};
use self::layout::Layout;
use self::pending::Purpose;
use crate::runtime::Runtime;
use crate::transfer::give_up;
use crate::watchdog::{STARTING, bounded};
use crate::{Communicator, ThreadLevel};

/// The library moves a long message only while it is polled, and shows no sign of that until the end.
/// So a link with one under way does not rest for this long.
const HURRY: Duration = Duration::from_millis(10);

/// How long a link that is dropped with memory lent tries to avoid aborting the job.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// How often a dropped link attends to its peers. Seldom, because `MPI_Finalize` often comes next, and
/// MPICH 4.0 aborts if that begins while another thread is in a call.
const AFTERMATH: Duration = Duration::from_millis(50);

struct MpiLink {
    shared: Arc<Shared>,
    runtime: &'static Runtime,
    rank: usize,
    closing: Closing,
    /// Whether anything has moved since `rest` last read the clock, which polls never do.
    has_moved: bool,
    quiet_since: Instant,
}

/// Says whether a team of `communicator` uses the MPI link between nodes. Collective: if a rank has bad
/// settings, or forces the link where it cannot be had, that is an error on every rank.
pub fn admit(communicator: &Communicator, settings: Result<&Settings, &Error>) -> Result<bool> {
    let level = communicator.thread_level();
    let verdict = settings.map_err(Error::clone).and_then(|settings| match settings.link {
        LinkChoice::Mpi if level < ThreadLevel::Multiple => Err(Error::setting(
            "UNICOMM_LINK",
            format!(
                "the MPI link calls MPI from a thread of its own, but MPI has the thread level {level:?}; \
                 initialize it with MPI_THREAD_MULTIPLE, or unset this to have MPI only start the job"
            ),
        )),
        link => Ok(matches!(link, LinkChoice::Mpi | LinkChoice::Auto) && level == ThreadLevel::Multiple),
    });
    let mut is_chosen = [i32::from(matches!(verdict, Ok(true)))];
    bounded(STARTING, settings.unwrap_or(&Settings::default()), || {
        drop(communicator.agree(Signature::new(Call::Init), verdict.map(drop))?);
        communicator.all_reduce(&mut is_chosen, Op::Min)
    })?;
    Ok(is_chosen == [1])
}

/// Opens a link between the ranks of `communicator`, on a duplicate of it. Collective.
///
/// `open_heartbeat` opens a link that notices dead peers and a silent network, unless `UNICOMM_LINK_TIMEOUT` is off.
pub fn open(
    communicator: &Communicator,
    settings: &Settings,
    open_heartbeat: impl FnOnce() -> Result<Box<dyn Link>>,
) -> Result<Box<dyn Link>> {
    if communicator.thread_level() < ThreadLevel::Multiple {
        return Err(Error::invalid("init", "the MPI link needs MPI_THREAD_MULTIPLE"));
    }
    // The link makes no claim on MPI: if that is finalized first, it ends the link.
    let own = bounded(STARTING, settings, || communicator.duplicate())?;
    let (runtime, rank) = (own.user.runtime(), own.rank());
    let running = own.enter("init")?;
    // SAFETY: the duplicate is new, and dropping `own` leaves its handle alive.
    let channel = unsafe { Channel::new(&runtime.api, own.handle, rank, own.size()) };
    let link = MpiLink {
        shared: Shared::register(channel),
        runtime,
        rank,
        closing: Closing::new(settings),
        has_moved: false,
        quiet_since: Instant::now(),
    };
    // Dropping the link takes its lock, and may call MPI.
    drop(running);
    keep_long_buffers_mapped();
    // This comes last, so that a rank on which it fails has made the same collective calls as the others.
    if let Some(timeout) = settings.link_timeout {
        let heartbeat = Heartbeat::new(open_heartbeat()?, rank, timeout);
        link.shared.lock().heartbeat = Some(heartbeat);
    }
    Ok(Box::new(link))
}

/// The rest of a long frame often arrives before its receive, and libfabric's TCP provider then keeps it in a block from
/// `malloc`. glibc gives such blocks back to the kernel, and faulting each in again more than doubles the frame's time.
/// It stops that for blocks up to the size of the largest that it has seen freed, unless the program has set its limits.
fn keep_long_buffers_mapped() {
    // SAFETY: the block is freed once, and is never touched.
    unsafe { libc::free(std::hint::black_box(libc::malloc(LONGEST_BODY))) }
}

/// How long to sleep when nothing has moved for `quiet`. MPI has nothing to sleep on, so this trades a
/// sixteenth more waiting for few wakes.
fn nap(quiet: Duration) -> Duration {
    (quiet / 16).clamp(Duration::from_micros(20), Duration::from_millis(2))
}

impl MpiLink {
    /// What a poll gives once the link is no longer open.
    #[cold]
    fn refuse(&self) -> Result<bool> {
        let state = self.shared.lock();
        let (is_lent, is_over, error) = (state.holds_lent_memory(), state.is_over(), state.failure());
        drop(state);
        match (is_lent, is_over) {
            _ if is_halted() => Ok(false),
            // `MPI_Finalize` is completing the requests on another thread.
            (true, false) => Ok(false),
            (true, true) => give_up(self.runtime, self.rank, &error.to_string()),
            (false, _) => Err(error),
        }
    }
}

impl Link for MpiLink {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn address(&self) -> Vec<u8> {
        let heartbeat = self.shared.lock().heartbeat.as_ref().map(Heartbeat::address).unwrap_or_default();
        [Layout::of(&self.runtime.api).signature(), heartbeat].concat()
    }

    fn variant(&self) -> String {
        format!(
            "{} {}",
            String::from_utf8_lossy(&Layout::of(&self.runtime.api).signature()),
            self.shared.lock().heartbeat.is_some()
        )
    }

    fn start(&mut self, Addresses { samples, fetch }: Addresses) -> Result<()> {
        let (rank, layout) = (self.rank, Layout::of(&self.runtime.api).signature());
        let rest = move |other: usize| {
            fetch(other)?.strip_prefix(&*layout).map(Vec::from).ok_or_else(|| {
                Error::mismatch(format!(
                    "ranks {rank} and {other} lay out the MPI link's messages differently; build every rank \
                     with the same version of unicomm"
                ))
            })
        };
        let sampled = samples.iter().map(|&other| Ok((other, rest(other)?))).collect::<Result<Vec<_>>>()?;
        let heartbeat = &mut self.shared.lock().heartbeat;
        if let Some((other, _)) =
            sampled.iter().find(|(_, address)| address.is_empty() != heartbeat.is_none())
        {
            let detail =
                format!("it is off on only one of ranks {rank} and {other}; give every rank one value");
            return Err(Error::setting("UNICOMM_LINK_TIMEOUT", detail));
        }
        heartbeat
            .as_mut()
            .map_or(Ok(()), |heartbeat| heartbeat.start(Addresses { samples, fetch: Arc::new(rest) }))
    }

    fn introduce(&mut self, peer: usize) {
        let mut state = self.shared.lock();
        if state.heartbeat.is_some() && matches!(state.stage, Stage::Open) && !is_halted() {
            state.channel.knock(peer);
        }
    }

    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        let mut state = self.shared.lock();
        if !matches!(state.stage, Stage::Open) || is_halted() {
            return false;
        }
        self.has_moved = true;
        // SAFETY: the contract is the same.
        let outcome = unsafe { state.channel.send(to, head, body, token) };
        state.settle(outcome)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut state = self.shared.lock();
        if matches!(state.stage, Stage::Open) && !is_halted() {
            let polled = match state.poll_heartbeat() {
                None => state.channel.poll(sink),
                Some((peer, loss)) if state.channel.pending.borrowers().any(|message| message.0 == peer) => {
                    drop(state);
                    give_up(self.runtime, self.rank, &describe(peer, &loss));
                }
                Some((peer, loss)) => {
                    state.channel.abandon(peer, loss, sink);
                    Ok(true)
                }
            };
            match polled {
                Ok(has_moved) => {
                    self.has_moved |= has_moved;
                    return Ok(has_moved);
                }
                failure => _ = state.settle(failure),
            }
        }
        drop(state);
        self.refuse()
    }

    fn recall(&mut self, to: usize, token: u64) -> bool {
        !self.shared.lock().channel.pending.borrows(to, Purpose::Send { token })
    }

    fn divert(&mut self, from: usize) -> bool {
        !self.shared.lock().channel.pending.borrows(from, Purpose::Land)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn rest(&mut self) -> Duration {
        if std::mem::take(&mut self.has_moved) {
            self.quiet_since = Instant::now();
        }
        let mut state = self.shared.lock();
        state.heartbeat.iter_mut().for_each(|heartbeat| _ = heartbeat.rest());
        let channel = &mut state.channel;
        channel.sweep_next();
        match self.quiet_since.elapsed() {
            quiet if !channel.pending.any(|purpose| purpose != Purpose::Listen) => nap(quiet),
            quiet if quiet < HURRY => Duration::ZERO,
            quiet => nap(quiet / 4),
        }
    }

    fn close(self: Box<Self>) -> Result<()> {
        let (start, mut closing, mut waited) = (Instant::now(), self.closing, Ok(()));
        self.shared.wind_down(|state| {
            waited = match state.channel.abandoned.first() {
                Some((peer, loss)) => {
                    Err(Error::peer_lost(*peer, format!("finalize cannot finish: {}", describe(*peer, loss))))
                }
                None => closing.check(start.elapsed(), &[]),
            };
            waited.is_err()
        });
        match &self.shared.lock().stage {
            Stage::Over(outcome) => outcome.clone(),
            _ => waited,
        }
    }
}

impl Drop for MpiLink {
    fn drop(&mut self) {
        let start = Instant::now();
        self.shared.wind_down(|state| !state.holds_lent_memory() || start.elapsed() > LAST_CHANCE);
        let state = self.shared.lock();
        let (is_lent, is_over) = (state.holds_lent_memory(), state.is_over());
        drop(state);
        if is_lent {
            give_up(self.runtime, self.rank, "the link between nodes ended while a message was under way");
        }
        if !is_over {
            // Without the thread, peers wait until `MPI_Finalize` does the same.
            let shared = self.shared.clone();
            _ = comm_core::internal::spawn("unicomm mpi", move || {
                while !is_halted() && !shared.lock().is_over() {
                    std::thread::sleep(AFTERMATH);
                    let start = Instant::now();
                    shared.wind_down(|state| {
                        !state.channel.pending.any(|purpose| purpose == Purpose::Discard)
                            || start.elapsed() > AFTERMATH
                    });
                }
            });
        }
    }
}

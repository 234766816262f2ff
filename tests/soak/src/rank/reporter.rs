//! A rank's line to the driver, and the timer that kills it.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;
use std::{io, mem, panic, process, ptr, thread};

use anyhow::{Context, ensure};
use unicomm::Error;

use crate::event::{self, Event, Failure, Order, Phase};
use crate::plan::{Kill, Moment, Plan};

pub(super) struct Reporter {
    socket: UnixStream,
    /// Only in the rank that it is for.
    kill: Option<Kill>,
    round: AtomicUsize,
    is_doomed: AtomicBool,
    has_failed: AtomicBool,
    is_told_to_stop: AtomicBool,
    place: Mutex<String>,
}

impl Reporter {
    /// Returns when every rank has connected, so that all call `init` at about the same time.
    pub(super) fn connect(path: &Path, rank: usize, plan: &Plan) -> anyhow::Result<&'static Self> {
        let socket = UnixStream::connect(path).context("could not reach the driver")?;
        let mut orders = event::receive::<Order>(socket.try_clone()?);
        let reporter: &Self = Box::leak(Box::new(Self {
            socket,
            kill: plan.kills.iter().copied().find(|kill| kill.rank == rank),
            round: 0.into(),
            is_doomed: false.into(),
            has_failed: false.into(),
            is_told_to_stop: false.into(),
            place: Mutex::default(),
        }));
        panic::set_hook(Box::new(|panic| {
            reporter.tell(&Event::Wrong(format!("{}: {panic}", reporter.place())));
        }));
        reporter.tell(&Event::Hello(rank));
        ensure!(matches!(orders.next(), Some(Order::Go)), "the driver has gone");
        thread::spawn(move || {
            for order in orders {
                match order {
                    Order::Where => reporter.tell(&Event::At(reporter.place())),
                    _ => reporter.is_told_to_stop.store(true, Relaxed),
                }
            }
            process::exit(1)
        });
        Ok(reporter)
    }

    pub(super) fn tell(&self, event: &Event) {
        // Without a driver, the thread that takes its orders ends the process.
        let _ = event::send(&self.socket, event);
    }

    pub(super) fn is_told_to_stop(&self) -> bool {
        self.is_told_to_stop.load(Relaxed)
    }

    fn place(&self) -> String {
        self.place.lock().unwrap().clone()
    }

    /// Notes what the rank is doing, for the report of a failure.
    pub(super) fn set_place(&self, place: String) {
        *self.place.lock().unwrap() = place;
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.set_place(format!("{phase:?}"));
        self.tell(&Event::Entered(phase));
    }

    pub(super) fn begin_round(&self, round: usize) {
        self.round.store(round, Relaxed);
    }

    /// Reports the rank's first error, which came from the team of `members`.
    pub(super) fn fail(&self, error: &Error, members: &[usize]) {
        if !self.has_failed.swap(true, Relaxed) {
            let lost = match error {
                Error::PeerLost { rank, .. } => members.get(*rank).copied(),
                _ => None,
            };
            let text = format!("{}: {error:?}", self.place());
            self.tell(&Event::Failed(Failure { time: event::now(), lost, members: members.into(), text }));
        }
    }

    /// Starts the timer if this is the moment. A timer can hit a call that takes microseconds, which
    /// another process that has to be scheduled first cannot.
    pub(super) fn reach(&self, moment: Moment) {
        if let Some(kill) =
            self.kill.filter(|kill| kill.from == moment && kill.round <= self.round.load(Relaxed))
            && !self.is_doomed.swap(true, Relaxed)
        {
            self.tell(&Event::Doomed(event::now() + kill.delay));
            if kill.takes_node {
                // On a host, the ranks are in the process group of their agent, and nothing else is.
                thread::spawn(move || {
                    thread::sleep(kill.delay);
                    rustix::process::kill_current_process_group(rustix::process::Signal::KILL)
                });
            } else {
                kill_after(kill.delay).expect("the kernel has a timer to spare");
            }
        }
    }

    /// Keeps a rank whose timer is running from exiting first.
    pub(super) fn await_kill(&self) {
        while self.is_doomed.load(Relaxed) {
            thread::park();
        }
    }
}

/// Has the kernel send SIGKILL to this process.
fn kill_after(delay: Duration) -> io::Result<()> {
    // SAFETY: both are C structures that are valid as zeros.
    let (mut event, mut time): (libc::sigevent, libc::itimerspec) = unsafe { mem::zeroed() };
    (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
    (time.it_value.tv_sec, time.it_value.tv_nsec) = (delay.as_secs() as _, delay.subsec_nanos().into());
    let mut timer = ptr::null_mut();
    // SAFETY: the pointers are to live values, and the timer is used only if it has been made.
    let is_set = unsafe {
        libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) == 0
            && libc::timer_settime(timer, 0, &raw const time, ptr::null_mut()) == 0
    };
    if is_set { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! The communicator between nodes, and the rules of the stand-in for NCCL.

use std::time::Duration;

use comm_core::internal::Watch;
use comm_gpu::internal::nccl::{Communicator, Transfer};
use comm_gpu::internal::{Address, choose};
use unicomm::gpu::{Device, Stream};
use unicomm::{BackendErrorKind, Choice, Config, Error, Result, Team};

use crate::support::*;

/// A rank with a GPU of its own, and no `Gpu`.
struct Rank {
    team: Team,
    watch: Watch,
    device: Device,
    stream: Stream,
}

impl Rank {
    fn connect(&self, obstacle: Option<&str>) -> Result<Option<Communicator>> {
        Communicator::connect(&self.team, &self.device, self.watch.settings(), obstacle)
    }

    /// Connects with other settings than the job's.
    fn connect_with(&self, nccl: Choice, obstacle: Option<&str>) -> Result<Option<Communicator>> {
        let mut settings = self.watch.settings().clone();
        (settings.gpu_nccl, settings.libnccl) = (nccl, None);
        Communicator::connect(&self.team, &self.device, &settings, obstacle)
    }

    fn check(&self) -> Result<()> {
        self.watch.has_anyone_left("a test").map(drop)
    }

    fn exchange(&self, communicator: &Communicator, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: each test keeps its arrays until it has synchronized the stream.
        unsafe { communicator.exchange(transfers, self.stream.raw(), &|| self.check()) }
    }

    /// Makes the connections between two ranks.
    fn greet(&self, communicator: &Communicator, at: Address) -> Result<()> {
        let other = 1 - self.team.rank();
        self.exchange(communicator, &[send(other, at, 1), recv(other, at + 1, 1)])?;
        self.stream.synchronize()
    }

    fn await_no_communicator(&self) -> Result<()> {
        while !is_real() && ask_stand_in(&self.device, c"stand_in_nccl_communicators")? > 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }
}

fn send(peer: usize, address: Address, bytes: usize) -> Transfer {
    Transfer { peer, address, bytes, is_send: true }
}

fn recv(peer: usize, address: Address, bytes: usize) -> Transfer {
    Transfer { peer, address, bytes, is_send: false }
}

#[track_caller]
fn on(config: Option<Config>, ranks: usize, body: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
    let Some(config) = config else { return Ok(()) };
    config.processes(ranks, |team| {
        let watch = Watch::new(&team);
        let driver = choose(watch.settings())?;
        let device = Device::on(driver, team.rank() % driver.devices().len())?;
        body(&Rank { stream: device.stream()?, team, watch, device })
    })
}

#[track_caller]
fn on_stand_in(ranks: usize, body: impl FnOnce(&Rank) -> Result<()>) -> Result<()> {
    match is_real() {
        true => leave_out("it needs the stand-in for NCCL"),
        false => on(config(Way::Spinning, ranks), ranks, body),
    }
}

/// For a test that the real NCCL passes too.
#[track_caller]
fn connected(ranks: usize, body: impl FnOnce(&Rank, Communicator) -> Result<()>) -> Result<()> {
    on(config(Way::Spinning, ranks), ranks, |rank| match rank.connect(None)? {
        Some(communicator) => body(rank, communicator),
        None => skip("it needs NCCL, and two GPUs unless that is of release 2.30"),
    })
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(words)), "{words:?}: {outcome:?}");
}

#[test]
fn a_group_moves_bytes_in_order_and_can_be_replayed() -> Result<()> {
    const LONG: usize = (2 << 20) + 3;
    let ranks = if is_real() { 2 } else { 3 };
    connected(ranks, |rank, communicator| {
        let (me, stream) = (rank.team.rank(), &rank.stream);
        let (left, right) = ((me + ranks - 1) % ranks, (me + 1) % ranks);
        let (mine, theirs) = (rank.device.alloc::<u8>(LONG)?, rank.device.alloc::<u8>(LONG)?);
        let (from, to) = (mine.as_mut_ptr() as Address, theirs.as_mut_ptr() as Address);
        // Every rank sends first, which would deadlock outside a group.
        let shift = [
            send(right, from, 5),
            send(right, from + 5, LONG - 5),
            send(left, 0, 0),
            recv(left, to, 5),
            recv(left, to + 5, LONG - 5),
        ];
        let graph = capture(stream, || rank.exchange(&communicator, &shift))?;
        for round in 0..3 {
            stream.upload(&mine, &pattern(3 * round + me, LONG))?;
            if round == 1 { rank.exchange(&communicator, &shift) } else { graph.replay(stream) }?;
            assert_same(&read(stream, &theirs)?, &pattern(3 * round + left, LONG), round);
        }
        if !is_real() {
            assert_eq!([left, right].map(|peer| nccl_bytes_sent(&rank.device, peer)), [0, 3 * LONG as u64]);
        }
        // NCCL's own finalizing would wait for the end of the graph.
        let monitor = communicator.monitor();
        rank.team.barrier().and(communicator.finalize(&|| rank.check())).and(monitor.check())?;
        drop(graph);
        rank.await_no_communicator()
    })
}

#[test]
fn a_monitor_can_be_used_beside_exchanges_and_after_the_end() -> Result<()> {
    connected(2, |rank, communicator| {
        let data = rank.device.alloc::<u8>(2)?;
        let monitor = communicator.monitor();
        std::thread::scope(|scope| {
            let (_running, stop) = std::sync::mpsc::channel::<()>();
            let monitor = &monitor;
            scope.spawn(move || {
                while stop.try_recv() != Err(std::sync::mpsc::TryRecvError::Disconnected) {
                    monitor.check().unwrap();
                    std::thread::sleep(Duration::from_micros(20));
                }
            });
            (0..20).try_for_each(|_| rank.greet(&communicator, data.as_mut_ptr() as Address))?;
            rank.team.barrier().and(communicator.finalize(&|| rank.check()))
        })?;
        assert!(is_real() || ask_stand_in(&rank.device, c"stand_in_nccl_communicators")? == 0);
        monitor.abort();
        monitor.check()
    })
}

#[test]
fn an_abort_or_a_drop_ends_a_receive_that_nobody_matches() -> Result<()> {
    connected(2, |rank, communicator| {
        let data = rank.device.alloc::<u8>(2)?;
        let at = data.as_mut_ptr() as Address;
        let unmatched = [recv(1 - rank.team.rank(), at, 1)];
        rank.greet(&communicator, at).and(rank.exchange(&communicator, &unmatched))?;
        if rank.team.rank() == 0 {
            communicator.monitor().abort();
            rank.stream.synchronize()?;
            assert_says(rank.exchange(&communicator, &unmatched), "has been aborted");
        }
        drop(communicator);
        rank.stream.synchronize().and(rank.await_no_communicator())
    })
}

#[test]
fn the_monitor_gives_the_errors_of_the_network_and_of_unequal_sizes() -> Result<()> {
    on_stand_in(2, |rank| {
        let (me, data) = (rank.team.rank(), rank.device.alloc::<u8>(2)?);
        let at = data.as_mut_ptr() as Address;
        for (fault, expected) in
            [("none", BackendErrorKind::Other), ("network", BackendErrorKind::PeerFailed)]
        {
            set_variable("STAND_IN_NCCL_FAULT", fault);
            let communicator = rank.connect(None)?.unwrap();
            let mut outcome = rank.exchange(&communicator, &[[send(1, at, 2), recv(0, at, 1)][me]]);
            while me == 1 && outcome.is_ok() {
                std::thread::sleep(Duration::from_millis(1));
                outcome = communicator.monitor().check();
            }
            assert!(
                me == 0 || matches!(outcome, Err(Error::Backend { kind, .. }) if kind == expected),
                "{outcome:?}"
            );
            rank.team.barrier()?;
            drop(communicator);
            rank.stream.synchronize().and(rank.await_no_communicator())?;
        }
        Ok(())
    })
}

#[test]
fn a_rank_that_is_lost_in_the_start_or_before_its_connection_is_an_error() -> Result<()> {
    for is_in_start in [true, false] {
        on_stand_in(2, |rank| {
            let lose = || rank.watch.fail(Error::unusable("a test fails this rank"));
            let outcome = match (rank.team.rank(), is_in_start) {
                (0, true) => rank.connect(None).map(drop),
                (0, false) => {
                    let (communicator, data) = (rank.connect(None), rank.device.alloc::<u8>(2)?);
                    communicator.and_then(|it| rank.greet(&it.unwrap(), data.as_mut_ptr() as Address))
                }
                (_, true) => std::thread::scope(|scope| {
                    set_variable("STAND_IN_NCCL_FAULT", "stall");
                    let (device, watch) = (&rank.device, &rank.watch);
                    scope.spawn(move || {
                        while ask_stand_in(device, c"stand_in_nccl_communicators").unwrap() == 0 {
                            std::thread::sleep(Duration::from_millis(1));
                        }
                        watch.fail(Error::unusable("a test fails this rank"));
                    });
                    rank.connect(None).map(drop)
                }),
                (_, false) => rank.connect(None).map(|_| lose()).and(rank.check()),
            };
            match rank.team.rank() {
                0 => assert_lost(outcome, 1),
                _ => assert_says(outcome, "a test fails"),
            }
            rank.await_no_communicator()
        })?;
    }
    Ok(())
}

#[test]
fn a_start_that_never_ends_times_out() -> Result<()> {
    if is_real() {
        return leave_out("it needs the stand-in for NCCL");
    }
    on(config(Way::Spinning, 1).map(|config| config.timeout(short_timeout())), 1, |rank| {
        set_variable("STAND_IN_NCCL_FAULT", "stall");
        let outcome = rank.connect(None);
        assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
        assert_says(outcome, "the start of NCCL");
        rank.await_no_communicator()
    })
}

#[test]
fn what_keeps_one_rank_from_nccl_keeps_all_and_is_an_error_if_it_was_asked_for() -> Result<()> {
    on_stand_in(2, |rank| {
        let (me, named) = (rank.team.rank(), rank.watch.settings().libnccl.clone());
        let obstacle = (me == 1).then_some("its GPU is shared");
        assert!(rank.connect(obstacle)?.is_none());
        assert!(rank.connect_with([Choice::Off, Choice::Auto][me], None)?.is_none());
        assert_says(rank.connect_with([Choice::On, Choice::Auto][me], obstacle), "but its GPU is shared");
        assert_says(rank.connect_with([Choice::On, Choice::Off][me], None), "but it is off");

        let mut settings = rank.watch.settings().clone();
        settings.libnccl = if me == 1 { Some("/nowhere/libnccl.so.2".into()) } else { named };
        assert_says(
            Communicator::connect(&rank.team, &rank.device, &settings, None),
            "/nowhere/libnccl.so.2",
        );
        for (variable, value, usual, words) in [
            ("STAND_IN_NCCL_VERSION", "21701", "23007", "CCL 2.17.1, and unicomm needs 2.19.0 or later"),
            ("STAND_IN_NCCL_VERSION", "2804", "23007", "CCL 2.8.4, and unicomm needs"),
            ("STAND_IN_NCCL_VERSION", "22105", "23007", "CCL 2.21.5, and rank 0 another"),
            ("STAND_IN_NCCL_FAULT", "start", "none", "unhandled system error"),
            ("NCCL_COMM_BLOCKING", "1", "0", "NCCL_COMM_BLOCKING=1"),
        ] {
            set_variable(variable, [usual, value][me]);
            assert_says(rank.connect(None), words);
            rank.await_no_communicator()?;
            set_variable(variable, usual);
        }
        let shared = Device::on(choose(&settings)?, 0)?;
        assert_says(Communicator::connect(&rank.team, &shared, rank.watch.settings(), None), "invalid usage");
        // The team has come to no harm.
        rank.connect(None)?.unwrap().finalize(&|| rank.check())
    })
}

#[test]
fn a_library_that_nobody_asked_for_and_that_fails_gives_one_warning() -> Result<()> {
    if own_case().is_none() {
        let Some(library) = (!is_real()).then(comm_test::gpu::stand_in::library).flatten() else {
            return leave_out("it needs the stand-in for NCCL");
        };
        let folder = tempfile::tempdir().unwrap();
        for name in ["libnccl.so.2", "librccl.so.1"] {
            std::os::unix::fs::symlink(library, folder.path().join(name)).unwrap();
        }
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        let output = again.env("TEST_CASE", "").env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.success() && text.contains("unhandled system error"), "{text}");
        assert_eq!(text.matches("goes between nodes through the hosts").count(), 1, "{text}");
        return Ok(());
    }
    on_stand_in(2, |rank| {
        rank.connect_with(Choice::Auto, None)?.unwrap().finalize(&|| rank.check())?;
        set_variable("STAND_IN_NCCL_FAULT", ["none", "start"][rank.team.rank()]);
        for _ in 0..2 {
            assert!(rank.connect_with(Choice::Auto, None)?.is_none());
        }
        assert_says(rank.connect_with(Choice::On, None), "unhandled system error");
        rank.await_no_communicator()
    })
}

#[test]
fn the_stand_in_aborts_on_what_nccl_forbids() -> Result<()> {
    use comm_gpu::internal::nccl::Nccl;
    use comm_gpu::internal::nccl::raw::*;

    for misuse in ["nothing", "early", "aborted", "stray end", "two threads", "lone send", "host memory"] {
        // SAFETY: the calls have their types, and the stand-in ends the process before it follows a bad handle.
        let outcome = on_stand_in(1, |rank| unsafe {
            let (driver, data) = (rank.device.enter()?, rank.device.alloc::<u8>(2)?);
            let (calls, stream) = (Nccl::find(&*driver, rank.watch.settings())?.calls, rank.stream.raw());
            let (mut id, mut handle, mut host) = (ncclUniqueId([0; 128]), ncclComm_t::default(), [0u8; 2]);
            let at = if misuse == "host memory" { host.as_mut_ptr() } else { data.as_mut_ptr() };
            (calls.ncclGetUniqueId)(&mut id);
            (calls.ncclCommInitRankConfig)(&mut handle, 1, id, 0, &mut ncclConfig_t::new(false));
            let settle = || {
                let mut state = ncclInProgress;
                while state == ncclInProgress {
                    (calls.ncclCommGetAsyncError)(handle, &mut state);
                    std::thread::yield_now();
                }
            };
            match misuse {
                "early" => {}
                "aborted" => _ = (calls.ncclCommAbort)(handle),
                "stray end" => _ = (calls.ncclGroupEnd)(),
                _ => settle(),
            }
            (calls.ncclGroupStart)();
            (calls.ncclSend)(at.cast(), 1, ncclUint8, 0, handle, stream);
            match misuse {
                "two threads" => std::thread::scope(|scope| _ = scope.spawn(settle)),
                "lone send" => {}
                _ => _ = (calls.ncclRecv)(at.add(1).cast(), 1, ncclUint8, 0, handle, stream),
            }
            assert_eq!((calls.ncclGroupEnd)(), ncclInProgress);
            settle();
            (calls.ncclCommDestroy)(handle);
            rank.stream.synchronize()
        });
        let is_forbidden = misuse != "nothing" && !is_real() && comm_test::gpu::stand_in::library().is_some();
        assert_eq!(
            outcome.err().map(|error| error.to_string().contains("SIGABRT")),
            is_forbidden.then_some(true),
            "{misuse}"
        );
    }
    Ok(())
}

//! A failure on one rank is an error on all that take part, and leaves none waiting.

use std::fs::{self, File};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use unicomm::bytes::{self, Bytes};
use unicomm::{Error, Result, Team};

use crate::{config, file_of, pattern, window_of};

type Collective = fn(&Team, &Bytes, usize) -> Result<Bytes>;

const COLLECTIVES: [Collective; 3] = [Team::broadcast_bytes, Team::broadcast_shared, scatter_evenly];

fn scatter_evenly(team: &Team, data: &Bytes, root: usize) -> Result<Bytes> {
    let parts = (0..team.size()).map(|rank| data.shard(rank, team.size(), 1));
    team.scatter_bytes(&parts.collect::<Result<Vec<_>, _>>()?, root)
}

/// A window of `len` bytes whose file has only `left` by now.
fn shrunk(len: usize, left: u64) -> Bytes {
    let file = file_of(&pattern(len));
    let window = Bytes::open(&file).unwrap();
    file.as_file().set_len(left).unwrap();
    window
}

fn assert_usable(team: &Team) -> Result<()> {
    let contents = pattern(70_000);
    assert!(team.broadcast_bytes(&window_of(&contents), 0)? == contents);
    Ok(())
}

/// Runs `body` with a lower limit on one of this process's resources.
fn limited<R>(resource: Resource, limit: u64, body: impl FnOnce() -> R) -> R {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
    let outcome = body();
    setrlimit(resource, before).unwrap();
    outcome
}

#[test]
fn when_the_root_cannot_read_every_rank_learns_why() {
    for ranks in [1, 3, 17] {
        let outcome = config().threads(ranks, |team| {
            let root = ranks - 1;
            // In the first round, in the middle, within the root's lead of the end, and in the last round.
            for left in [0, 100_000, 190_000, 199_999] {
                for collective in COLLECTIVES {
                    let data = if team.rank() == root { shrunk(200_000, left) } else { Bytes::new() };
                    let error = collective(&team, &data, root).unwrap_err();
                    assert!(error.to_string().contains(&format!("shrunk from 200000 to {left}")), "{error}");
                    match error {
                        Error::Bytes(bytes::Error::Shrunk { .. }) => assert_eq!(team.rank(), root),
                        Error::Bytes(other) => {
                            assert!(other.to_string().contains(&format!("on rank {root}")))
                        }
                        other => panic!("{other:?}"),
                    }
                }
            }
            assert_usable(&team)
        });
        outcome.unwrap();
    }
}

#[test]
fn a_root_that_cannot_open_its_file_and_returns_is_missed_by_all() {
    for collective in COLLECTIVES {
        let folder = tempfile::tempdir().unwrap();
        let outcome = config().threads(3, |team| {
            if team.rank() == 0 {
                Bytes::open(folder.path().join("absent"))?;
            }
            assert!(matches!(collective(&team, &Bytes::new(), 0), Err(Error::PeerLost { rank: 0, .. })));
            Ok(())
        });
        assert!(matches!(outcome, Err(Error::Bytes(bytes::Error::File { .. }))), "{outcome:?}");
    }
}

#[test]
fn a_send_that_cannot_read_fails_its_receive_and_a_put_fails_alone() {
    let outcome = config().threads(2, |team| {
        let array = team.alloc::<u8>(400_000)?;
        for (len, left) in [(100, 50), (400_000, 0), (400_000, 399_999)] {
            let data = shrunk(len, left);
            let moved =
                if team.rank() == 0 { team.send_bytes(&data, 1, 0) } else { team.recv_bytes(0, 0).map(drop) };
            assert!(matches!(moved, Err(Error::Bytes(_))), "{moved:?}");
            for alone in [team.send_bytes(&data, team.rank(), 0), team.put_bytes(array.at(0, 0), &data)] {
                assert!(matches!(alone, Err(Error::Bytes(bytes::Error::Shrunk { .. }))), "{alone:?}");
            }
        }
        assert_usable(&team)
    });
    outcome.unwrap();
}

#[test]
fn a_file_that_was_rewritten_reaches_no_rank() {
    let outcome = config().threads(2, |team| {
        let array = team.alloc::<u8>(400_000)?;
        for len in [100, 400_000] {
            let file = file_of(&pattern(len));
            let data = Bytes::open(&file)?;
            fs::write(&file, vec![7; len]).unwrap();
            let mut outcomes = Vec::from(COLLECTIVES.map(|collective| collective(&team, &data, 1).map(drop)));
            outcomes.push(team.put_bytes(array.at(0, 0), &data));
            for error in outcomes.into_iter().map(Result::unwrap_err) {
                assert!(error.to_string().contains("changed since it was opened"), "{error}");
            }
            let moved =
                if team.rank() == 0 { team.send_bytes(&data, 1, 0) } else { team.recv_bytes(0, 0).map(drop) };
            assert!(matches!(moved, Err(Error::Bytes(_))), "{moved:?}");
        }
        assert_usable(&team)
    });
    outcome.unwrap();
}

#[test]
fn a_file_larger_than_memory_is_refused_on_every_rank() {
    let file = file_of(b"");
    file.as_file().set_len(15 << 40).unwrap();
    let outcome = config().threads(3, |team| {
        for collective in COLLECTIVES {
            let refused = collective(&team, &Bytes::open(&file)?, 1);
            assert!(matches!(refused, Err(Error::OutOfMemory { .. })), "{refused:?}");
        }
        assert_usable(&team)
    });
    outcome.unwrap();
}

#[test]
fn when_one_rank_lacks_memory_or_descriptors_every_rank_gets_an_error() {
    let outcome = config().processes(3, |team| {
        let file = file_of(b"");
        file.as_file().set_len(240 << 20).unwrap();
        let large = Bytes::open(&file)?;
        let on = |rank, resource, limit, call: &dyn Fn() -> Result<Bytes>| {
            let error =
                if team.rank() == rank { limited(resource, limit, call) } else { call() }.unwrap_err();
            assert!(team.rank() == rank || error.to_string().contains(&format!("on rank {rank}")), "{error}");
            error
        };

        for collective in [Team::broadcast_bytes, scatter_evenly] {
            let sizes = fs::read_to_string("/proc/self/statm").unwrap();
            let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
            let limit = pages * rustix::param::page_size() as u64 + (8 << 20);
            let error = on(2, Resource::As, limit, &|| collective(&team, &large, 0));
            assert!(matches!(error, Error::OutOfMemory { .. }), "{error:?}");
        }

        // With each spare descriptor, the handover fails one step later.
        let small = Bytes::from_static(b"small");
        for (rank, spare) in [(1, 0), (1, 1), (0, 0), (0, 1), (0, 2)] {
            let free: Vec<_> = (0..=spare).map(|_| File::open("/dev/null").unwrap()).collect();
            let limit = std::os::fd::AsRawFd::as_raw_fd(&free[spare]) as u64;
            drop(free);
            on(rank, Resource::Nofile, limit, &|| team.broadcast_shared(&small, 0));
        }
        assert_eq!(team.broadcast_shared(&small, 0)?, b"small");
        assert_usable(&team)?;
        team.finalize()
    });
    outcome.unwrap();
}

#[test]
fn ranks_that_disagree_are_told_who_called_what() {
    for (index, name) in ["broadcast_bytes", "broadcast_shared", "scatter_bytes"].into_iter().enumerate() {
        for (other, other_root) in [(index, 1), ((index + 1) % 3, 0)] {
            let outcome = config().threads(2, |team| {
                let (call, root) = if team.rank() == 0 { (index, 0) } else { (other, other_root) };
                Ok(COLLECTIVES[call](&team, &Bytes::from_static(b"data"), root).unwrap_err())
            });
            for error in outcome.unwrap() {
                assert!(matches!(error, Error::Mismatch { .. }), "{error:?}");
                assert!(error.to_string().contains(&format!("rank 0 called {name} from root 0")), "{error}");
            }
        }
    }
}

#[test]
fn bad_arguments_are_refused() {
    let outcome = config().threads(2, |team| {
        let data = window_of(b"data");
        for collective in COLLECTIVES {
            assert!(matches!(collective(&team, &data, 2), Err(Error::InvalidArgument { .. })));
        }
        assert!(matches!(team.send_bytes(&data, 2, 0), Err(Error::InvalidArgument { .. })));
        assert!(matches!(team.recv_bytes(2, 0), Err(Error::InvalidArgument { .. })));
        assert_usable(&team)?;
        Ok(team.scatter_bytes(&[data], 0).unwrap_err())
    });
    assert!(matches!(outcome.unwrap()[..], [Error::InvalidArgument { .. }, Error::Mismatch { .. }]));
}

//! What arrives, and what it costs the sender.

use std::fs;

use unicomm::bytes::{Backing, Bytes};
use unicomm::{Error, Operation};

use crate::{config, pattern, window_of};

/// Both sides of a note, a round, an eager message and a sender's piece.
const LENGTHS: [usize; 10] = [0, 1, 33, 4095, 4096, 4097, 16 << 10, (16 << 10) + 1, 128 << 10, 300_001];

fn sources(contents: &[u8]) -> [Bytes; 2] {
    [window_of(contents), Bytes::from_vec(contents.to_vec())]
}

#[test]
fn a_message_arrives_whole_in_order_and_leaves_its_window_unloaded() {
    let outcome = config().threads(2, |team| {
        for contents in LENGTHS.map(pattern) {
            for data in sources(&contents) {
                if team.rank() == 0 {
                    team.send_bytes(&data, 1, 7)?;
                    team.send_bytes(&data, 1, 8)?;
                    team.send(&contents, 1, 9)?;
                } else {
                    let (first, status) = team.recv_bytes(None, None)?;
                    assert_eq!((status.source, status.tag, status.len), (0, 7, contents.len()));
                    assert!(first == contents && first.is_loaded() && first.alignment() >= 64);
                    assert!(team.recv_vec::<u8>(0, None)?.0 == contents);
                    assert!(team.recv_bytes(0, 9)?.0 == contents);
                }
                team.send_bytes(&data, team.rank(), 1)?;
                assert!(team.recv_bytes(team.rank(), 1)?.0 == contents);
                assert_eq!(data.is_loaded(), data.backing() != Backing::File);
            }
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_window_that_is_too_long_for_its_receive_is_used_up() {
    let outcome = config().threads(2, |team| {
        match team.rank() {
            0 => team.send_bytes(&window_of(&pattern(300_000)), 1, 0)?,
            _ => assert!(matches!(team.recv(&mut [0u8; 9], 0, 0), Err(Error::Truncated { .. }))),
        }
        team.barrier()
    });
    outcome.unwrap();
}

#[test]
fn both_broadcasts_reach_every_rank_from_every_root() {
    // From 17 ranks on, rounds go through a leader.
    for ranks in [1, 2, 3, 17] {
        let outcome = config().threads(ranks, |team| {
            for (index, contents) in LENGTHS.map(pattern).into_iter().enumerate() {
                let root = index % ranks;
                let ignored = || [Bytes::new(), Bytes::from_static(b"ignored")];
                for data in if team.rank() == root { sources(&contents) } else { ignored() } {
                    let (private, shared) =
                        (team.broadcast_bytes(&data, root)?, team.broadcast_shared(&data, root)?);
                    assert!(private.is_loaded() && private == contents);
                    assert!(shared.backing() == Backing::Shared && shared == contents);
                    assert_eq!(data.is_loaded(), data.backing() != Backing::File);
                }
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn a_scatter_deals_out_uneven_parts_of_mixed_backings() {
    for ranks in [1, 2, 5] {
        let outcome = config().threads(ranks, |team| {
            for turn in 0..LENGTHS.len() {
                let root = turn % ranks;
                let contents =
                    |rank| pattern(LENGTHS[(turn + 3 * rank) % LENGTHS.len()] + rank)[rank..].to_vec();
                let part = |rank| sources(&contents(rank))[(rank + turn / 3) % 2].clone();
                let parts: Vec<_> = (0..ranks).filter(|_| team.rank() == root).map(part).collect();
                let mine = team.scatter_bytes(&parts, root)?;
                assert!(mine.is_loaded() && mine == contents(team.rank()));
                assert!(parts.iter().all(|part| part.is_loaded() == (part.backing() != Backing::File)));
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn processes_map_one_copy_which_outlives_the_team_and_none_can_change() {
    let outcome = config().processes(3, |world| {
        let contents = pattern(100_000);
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        // In reverse, so that the root's number in the team is not its number in the job.
        let team = world.split(0, world.size() - world.rank())?;
        let before = descriptors();
        let shared = team.broadcast_shared(&window_of(&contents), 0)?;
        assert_eq!(descriptors(), before);

        let (maps, start) = (fs::read_to_string("/proc/self/maps").unwrap(), shared.read()?.as_ptr().addr());
        let line = maps.lines().find(|line| line.starts_with(&format!("{start:x}-"))).unwrap();
        let mut inodes = [0u64; 3];
        team.all_gather(&[line.split_whitespace().nth(4).unwrap().parse().unwrap()], &mut inodes)?;
        assert!(inodes[0] != 0 && inodes == [inodes[0]; 3], "{inodes:?}");

        shared.clone().modify()?.fill(0);
        team.finalize()?;
        world.finalize()?;
        assert!(shared == contents);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_put_fills_its_range_and_nothing_else() {
    let outcome = config().threads(2, |team| {
        let values: Vec<u32> = (1..=50_000).collect();
        let contents: Vec<u8> = values.iter().flat_map(|value| value.to_ne_bytes()).collect();
        let misaligned = Bytes::from_vec([&[0], &contents[..]].concat()).slice(1..)?;
        let (window, other) = (window_of(&contents), 1 - team.rank());
        let mut array = team.alloc::<u32>(100_003)?;

        team.put_bytes(array.at(other, 1), &window)?;
        team.context()?.put_bytes(array.at(other, 50_002), &misaligned)?;
        team.put_bytes(array.at(other, 100_003), &window_of(b""))?;
        assert!(matches!(
            team.put_bytes(array.at(other, 50_004), &window),
            Err(Error::InvalidArgument { .. })
        ));
        assert!(matches!(team.put_bytes(array.at(2, 0), &window), Err(Error::InvalidArgument { .. })));
        assert!(matches!(team.put_bytes(array.at(other, 0), &window.slice(..7)?), Err(Error::Bytes(_))));
        assert!(!window.is_loaded());

        let expected = [&[0], &values[..], &[0], &values[..], &[0]].concat();
        team.with_local(&mut array, |mine| assert!(mine == expected))
    });
    outcome.unwrap();
}

#[test]
fn each_call_counts_once_in_the_statistics() {
    let outcome = config().statistics(true).threads(2, |team| {
        let data = window_of(&pattern(50_000));
        team.broadcast_bytes(&data, 0)?;
        team.broadcast_shared(&data, 0)?;
        team.scatter_bytes(&[data.slice(..10)?, data.slice(10..20)?], 1)?;
        let counted = |operation| (team.statistics().calls(operation), team.statistics().bytes(operation));
        assert_eq!([Operation::Broadcast, Operation::Scatter].map(counted), [(2, 100_000), (1, 10)]);
        Ok(())
    });
    outcome.unwrap();
}

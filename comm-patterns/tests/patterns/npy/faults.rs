//! A write that fails or is killed leaves the old file.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use comm_test::{process, seccomp};
use rustix::process::{Resource, Rlimit, setrlimit};
use unicomm::patterns::npy::{self, Reader};
use unicomm::{Error, Result, Team};

use super::{columns, config, names_in, run, scratch};

fn write(team: &Team, path: &Path, value: u8) -> Result<()> {
    let block = columns(team, &[50, 6]);
    npy::write(team, path, &block, &vec![value; block.local_len()])
}

#[track_caller]
fn assert_holds_only(path: &Path, value: u8) {
    assert_eq!(fs::read(path).unwrap()[128..], [value; 300]);
    assert_eq!(names_in(path.parent().unwrap()), ["a.npy"]);
}

/// Runs the test again in a child, so that all its processes can be given the same path in a new directory.
fn with_shared_path(test: impl FnOnce(&Path)) {
    if let Some(path) = std::env::var_os("ARRAY_FILE") {
        return test(path.as_ref());
    }
    let (directory, mut again) = (scratch(), process::this_test());
    let ended =
        process::run(again.env("ARRAY_FILE", directory.path().join("a.npy")), Duration::from_secs(100))
            .unwrap();
    assert!(ended.code() == Some(0) && ended.stdout.contains("1 passed"), "{}", ended.output());
}

#[test]
fn a_full_disk_on_one_rank_is_an_error_on_all() {
    let directory = scratch();
    let path = directory.path().join("a.npy");
    run(&[0], |team| write(team, &path, 1));
    for (nodes, victim, call) in [
        ([0, 0, 0], 0, libc::SYS_pwrite64),
        ([0, 0, 0], 2, libc::SYS_pwrite64),
        ([0, 0, 0], 0, libc::SYS_fsync),
        ([0, 0, 0], 0, libc::SYS_linkat),
        ([0, 1, 1], 2, libc::SYS_pwrite64),
        ([0, 1, 1], 1, libc::SYS_fsync),
    ] {
        let errors = run(&nodes, |team| {
            if team.rank() == victim {
                seccomp::refuse(call, libc::ENOSPC);
            }
            Ok(write(team, &path, 2).unwrap_err())
        });
        for error in errors {
            assert!(
                matches!(&error, Error::System { cause, .. } if cause.raw_os_error() == Some(libc::ENOSPC)),
                "{error}"
            );
        }
        assert_holds_only(&path, 1);
    }
}

fn kill_one_of_two(victim: usize, call: libc::c_long) {
    with_shared_path(|path| {
        let job = config().processes(2, |team| {
            write(&team, path, 1)?;
            if team.rank() == victim {
                seccomp::kill_at(call);
            }
            let outcome = write(&team, path, 2);
            assert!(matches!(outcome, Err(Error::PeerLost { rank, .. }) if rank == victim), "{outcome:?}");
            fs::write(path.with_file_name("survived"), "").map_err(Error::other)
        });
        assert!(matches!(job, Err(Error::PeerLost { rank, .. }) if rank == victim), "{job:?}");
        fs::remove_file(path.with_file_name("survived")).unwrap();
        assert_holds_only(path, 1);
    });
}

#[test]
fn a_rank_that_is_killed_as_it_writes_is_an_error_on_the_other() {
    kill_one_of_two(1, libc::SYS_pwrite64);
}

#[test]
fn so_is_the_rank_that_made_the_temporary() {
    kill_one_of_two(0, libc::SYS_fsync);
}

fn kill_whole_job(nodes: &[usize], path: &Path) {
    let job = config().processes(1, |_| {
        run(nodes, |team| {
            write(team, path, 1)?;
            seccomp::kill_at(libc::SYS_fsync);
            write(team, path, 2)
        });
        Ok(())
    });
    assert!(matches!(job, Err(Error::PeerLost { .. })), "{job:?}");
}

#[test]
fn a_job_that_is_killed_on_one_node_leaves_no_temporary() {
    with_shared_path(|path| {
        kill_whole_job(&[0, 0], path);
        assert_holds_only(path, 1);
    });
}

#[test]
fn the_next_write_removes_what_a_killed_job_on_two_nodes_has_left() {
    with_shared_path(|path| {
        kill_whole_job(&[0, 1], path);
        assert_eq!(fs::read(path).unwrap()[128..], [1; 300]);
        let names = names_in(path.parent().unwrap());
        assert_eq!(names.len(), 2);

        let in_use = File::open(path.with_file_name(&names[0])).unwrap();
        in_use.lock().unwrap();
        run(&[0], |team| write(team, path, 3));
        assert_eq!(names_in(path.parent().unwrap()), names, "a temporary that another job has locked stays");
        in_use.unlock().unwrap();
        run(&[0], |team| write(team, path, 4));
        assert_holds_only(path, 4);
    });
}

#[test]
fn a_limit_on_the_size_of_files_is_an_error_and_no_signal() -> Result<()> {
    config().processes(1, |team| {
        let directory = scratch();
        setrlimit(Resource::Fsize, Rlimit { current: Some(400), maximum: None }).unwrap();
        let outcome = write(&team, &directory.path().join("a.npy"), 1);
        setrlimit(Resource::Fsize, Rlimit { current: None, maximum: None }).unwrap();
        assert!(outcome.unwrap_err().to_string().contains("ulimit -f"));
        Ok(())
    })
}

#[test]
fn readers_get_one_whole_file_while_two_teams_replace_it() {
    let directory = scratch();
    let path = directory.path().join("a.npy");
    run(&[0, 1, 0, 1, 0, 0], |world| {
        write(world, &path, 0)?;
        let team = world.split(world.rank() / 2, 0)?;
        for step in 0..30 {
            if world.rank() < 4 {
                write(&team, &path, 2 * step + world.rank() as u8 / 2)?;
            } else {
                let (mut local, mut all) = ([0_u8; 150], [0; 300]);
                npy::read(&team, &path, &columns(&team, &[50, 6]), &mut local)?;
                team.all_gather(&local, &mut all)?;
                assert_eq!(all, [all[0]; 300]);
            }
        }
        team.finalize()
    });
    assert_eq!(names_in(directory.path()), ["a.npy"]);
}

#[test]
fn a_file_that_is_cut_while_it_is_open_is_an_error_on_all() {
    let directory = scratch();
    let path = directory.path().join("a.npy");
    run(&[0, 0], |team| {
        write(team, &path, 1)?;
        let reader = Reader::open(team, &path)?;
        File::options().write(true).open(&path).unwrap().set_len(400).unwrap();
        let error = reader.read(team, &columns(team, &[50, 6]), &mut [0_u8; 150]).unwrap_err();
        assert!(error.to_string().contains("too short"), "{error}");
        Ok(())
    });
}

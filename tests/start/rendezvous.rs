//! Jobs of separate processes that meet over TCP, on loopback.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{env, process, thread};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use unicomm::Config;

use crate::again::{Ended, is_again, print_sum, start};

/// A port, and a socket that keeps it from everybody else but lets rank 0 listen on it.
fn reserve_port() -> (String, OwnedFd) {
    let holder =
        rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)
            .unwrap();
    rustix::net::sockopt::set_socket_reuseaddr(&holder, true).unwrap();
    rustix::net::bind(&holder, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let port = SocketAddr::try_from(rustix::net::getsockname(&holder).unwrap()).unwrap().port();
    (port.to_string(), holder)
}

/// Runs the calling test as three ranks, with the variables of torchrun, of srun and of Flux in turn.
fn under_each_launcher(check: impl Fn(usize, Ended)) {
    let (port, _holder) = reserve_port();
    let torchrun = [("WORLD_SIZE", "3"), ("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port)];
    let flux = [("FLUX_JOB_SIZE", "3"), ("FLUX_JOB_NNODES", "1"), ("UNICOMM_RENDEZVOUS_PORT", &port)];
    let srun = [
        ("SLURM_STEP_NUM_TASKS", "3"),
        ("SLURM_STEP_NODELIST", "127.0.0.[1-2]"),
        ("SLURM_JOB_ID", "12"),
        ("UNICOMM_RENDEZVOUS_PORT", &port),
    ];
    for (rank_name, shared) in [("RANK", &torchrun[..]), ("SLURM_PROCID", &srun), ("FLUX_TASK_RANK", &flux)] {
        let ranks =
            [2, 0, 1].map(|rank| (rank, start(&[shared, &[(rank_name, &rank.to_string())]].concat())));
        ranks.into_iter().for_each(|(rank, running)| check(rank, running.finish()));
    }
}

#[test]
fn a_launchers_variables_make_one_job() {
    if is_again() {
        return unicomm::init().and_then(print_sum).unwrap();
    }
    under_each_launcher(|_, ended| ended.check(0, &[("sum=6;", 1)]));
}

#[test]
fn a_rank_of_a_launcher_that_cannot_be_joined_is_refused() {
    if is_again() {
        return unicomm::init().and_then(print_sum).unwrap();
    }
    for name in ["PALS_RANKID", "FLUX_JOB_SIZE", "ALPS_APP_PE", "JSM_NAMESPACE_SIZE", "PET_NNODES"] {
        start(&[(name, "2")]).finish().check(101, &[(&format!("{name}=2"), 1), ("sum=", 0), ("=local", 0)]);
    }
}

#[test]
fn a_launchers_job_of_one_says_that_it_overrules_the_number_of_ranks() {
    if is_again() {
        return unicomm::init().and_then(print_sum).unwrap();
    }
    let (port, _holder) = reserve_port();
    let outer = [("TORCHELASTIC_RUN_ID", "a"), ("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_PORT", &port)];
    let with = |more: &[(&str, &str)]| start(&[&outer, more].concat()).finish();
    with(&[]).check(0, &[("sum=1;", 1), ("unicomm:", 0)]);
    with(&[("UNICOMM_RANKS", "2")]).check(0, &[("sum=1;", 1), ("UNICOMM_RANKS=2 is ignored", 1)]);
    with(&[("UNICOMM_RANKS", "2"), ("UNICOMM_BOOTSTRAP", "local")])
        .check(0, &[("sum=3;", 2), ("unicomm:", 0)]);
}

#[test]
fn abort_ends_ranks_that_are_busy_elsewhere() {
    if is_again() {
        let world = unicomm::init().unwrap();
        if world.rank() == 1 {
            world.abort(23);
        }
        return thread::sleep(Duration::from_secs(600));
    }
    under_each_launcher(|rank, ended| ended.check(23, &[("rank 1 aborted", usize::from(rank == 1))]));
}

#[test]
fn abort_ends_them_after_the_host_has_gone_too() {
    if is_again() {
        let world = unicomm::init().unwrap();
        match world.rank() {
            0 => process::exit(0),
            1 => world.recv::<u8>(&mut [], 0, 0).map(drop).unwrap_or_else(|_| world.abort(23)),
            _ => thread::sleep(Duration::from_secs(600)),
        }
    }
    under_each_launcher(|rank, ended| match rank {
        2 => assert_ne!(ended.status, Some(0), "{ended:?}"),
        _ => ended.check([0, 23][rank], &[]),
    });
}

#[test]
fn a_rank_that_fails_makes_the_others_fail() {
    if is_again() {
        let world = unicomm::init().unwrap();
        if world.rank() == 0 {
            process::exit(5);
        }
        return world.barrier().unwrap();
    }
    under_each_launcher(|rank, ended| match rank {
        0 => ended.check(5, &[]),
        _ => ended.check(101, &[("PeerLost", 1)]),
    });
}

#[test]
fn ranks_meet_by_an_id_that_one_of_them_or_their_parent_made() {
    let config = Config::new().set("rendezvous_host", "127.0.0.1").unwrap();
    if is_again() {
        let (id, rank) =
            (env::var("ID").unwrap().parse().unwrap(), env::var("NUMBER").unwrap().parse().unwrap());
        return config.init_with_id(&id, rank, 3).and_then(print_sum).unwrap();
    }
    for numbers in [&["0", "2"][..], &["2", "1", "0"]] {
        let id = config.unique_id().unwrap();
        let start = |number: &&str| start(&[("ID", &id.to_string()), ("NUMBER", number)]);
        let ranks = Vec::from_iter(numbers.iter().map(start));
        if ranks.len() < 3 {
            config
                .clone()
                .timeout(Duration::from_secs(60))
                .init_with_id(&id, 1, 3)
                .and_then(print_sum)
                .unwrap();
        }
        ranks.into_iter().for_each(|rank| rank.finish().check(0, &[("sum=6;", 1)]));
    }
}

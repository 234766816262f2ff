//! What every bootstrap must do, run by each rank of whatever job started this process.

use std::collections::BTreeSet;
use std::{env, fs, process, thread};

use comm_pmi::{Error, Job, Result, UniqueId};

const MIB: usize = 1 << 20;

/// `CLUSTER_TEST_CASE` picks the case. An error ends the process with status 1, as it would from `main`.
#[test]
fn launched() {
    let case = env::var("CLUSTER_TEST_CASE").unwrap_or_else(|_| "values".to_owned());
    if let Err(error) = run(&case) {
        eprintln!("{error:?}");
        if let Error::Backend { kind, code, .. } = error {
            eprintln!("kind {kind:?}, code {code}");
        }
        process::exit(1);
    }
}

#[test]
fn ranks_that_share_a_unique_id_conform() {
    crate::rank::run("unique-id", "UNICOMM_RENDEZVOUS_HOST=127.0.0.1").assert_passed();
}

#[test]
fn ranks_of_the_local_launcher_conform() {
    let outcome = crate::rank::run("values", "UNICOMM_RANKS=3 UNICOMM_TIMEOTU=9s");
    assert_eq!(outcome.output.matches("UNICOMM_TIMEOTU is ignored").count(), 1, "{outcome:?}");
    outcome.assert_passed();
    assert_eq!(outcome.output.matches(" of 3 on 1 nodes").count(), 3, "{outcome:?}");
}

/// Three ranks that are threads of this process.
fn with_unique_id() -> Result<()> {
    let id = UniqueId::new()?;
    let rank = |rank| {
        let mut job = Job::join_with_id(&id, rank, 3)?;
        values(&mut job)?;
        layout(&mut job)?;
        job.finalize().inspect(|()| println!("passed: rank {rank}"))
    };
    thread::scope(|scope| {
        let ranks = [2, 0, 1].map(|number| scope.spawn(move || rank(number)));
        ranks.into_iter().try_for_each(|rank| rank.join().unwrap())
    })
}

fn run(case: &str) -> Result<()> {
    if case == "unique-id" {
        return with_unique_id();
    }
    let before = (inheritable_descriptors(), caught_signals());
    let mut job = Job::join()?;
    let is_last = job.rank() + 1 == job.size();
    match case {
        "join" | "drop" => {}
        "values" => {
            values(&mut job)?;
            layout(&mut job)?;
            let leaked: Vec<_> = inheritable_descriptors().difference(&before.0).cloned().collect();
            assert!(leaked.is_empty(), "children would inherit {leaked:?}");
            assert_eq!(caught_signals(), before.1, "a signal handler was installed");
        }
        "large" => exchange(&mut job, "large", &[9 * MIB], 1)?,
        "claim" => claim(&mut job)?,
        "abort" if is_last => job.abort(7, "the last rank aborts"),
        "error" if is_last => {
            eprintln!("the last rank fails");
            process::exit(3);
        }
        // The others ignore the outcome, so that the job's status comes from the last rank alone.
        "abort" | "error" => {
            _ = job.fence(false);
            return Ok(());
        }
        _ => panic!("there is no case {case:?}"),
    }
    let line = format!("passed: rank {} of {} on {} nodes", job.rank(), job.size(), job.node_count());
    if case != "drop" {
        job.finalize()?;
    }
    println!("\n{line}");
    Ok(())
}

/// Every byte value, in an order that depends on the rank, the length and `CLUSTER_TEST_SEED`.
fn pattern(rank: usize, length: usize) -> Vec<u8> {
    let seed: usize = env::var("CLUSTER_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    (0..length).map(|index| (index + index / 251 + 31 * rank + length + seed % 256) as u8).collect()
}

/// The first `writers` ranks put a value of each length, and every rank reads those of one writer.
fn exchange(job: &mut Job, round: &str, lengths: &[usize], writers: usize) -> Result<()> {
    for &length in lengths.iter().filter(|_| job.rank() < writers).collect::<Vec<_>>() {
        job.put(&format!("{round} {length}"), &pattern(job.rank(), length))?;
    }
    // Values must outlast a fence that does not collect them.
    job.fence(false)?;
    job.fence(true)?;
    let writer = (job.rank() + 1) % writers;
    for &length in lengths {
        let value = job.get(writer, &format!("{round} {length}"))?;
        assert!(value == pattern(writer, length), "rank {writer}'s {length} bytes came back changed");
    }
    Ok(())
}

fn values(job: &mut Job) -> Result<()> {
    let (rank, size) = (job.rank(), job.size());
    // Around the ends of the first and second chunks of the wire protocol, then of PMIx's first.
    exchange(job, "short", &[0, 1, 375, 376, 377, 760, 761, 1023, 1024], size)?;
    exchange(job, "long", &[MIB / 4 - 8, MIB / 4 - 7, MIB], size.min(2))?;

    let long_key = "k".repeat(2000);
    let keys = ["", "a=b c\nd\0e", "a=b c\nd\0f", "pmix.job.size", "layout/table", "ключ", &long_key];
    let value = |rank: usize, key: &str| format!("\0 rc=1 value= ;\n{rank}\r\n{key} ").into_bytes();
    for key in keys {
        job.put(key, &value(rank, key))?;
    }
    assert!(matches!(job.put(keys[1], b"again"), Err(Error::InvalidArgument { .. })));
    assert!(matches!(job.get((rank + 1) % size, "late"), Err(Error::KeyNotFound { .. })));
    job.fence(true)?;
    job.put("late", job.id().to_owned().as_bytes())?;
    job.fence(true)?;

    for owner in 0..size {
        for key in keys {
            assert_eq!(job.get(owner, key)?, value(owner, key));
        }
        assert_eq!(job.get(owner, "late")?, job.id().as_bytes());
        let absent = job.get(owner, "absent").unwrap_err();
        assert!(matches!(&absent, Error::KeyNotFound { rank, key, .. } if *rank == owner && key == "absent"));
    }
    assert!(matches!(job.get(size, keys[0]), Err(Error::InvalidArgument { .. })));
    Ok(())
}

/// Compares the layout with one made from every rank's kernel and network namespace.
fn layout(job: &mut Job) -> Result<()> {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    job.put("place", format!("{kernel} {:?}", fs::read_link("/proc/self/ns/net").unwrap()).as_bytes())?;
    job.fence(true)?;
    let mut nodes: Vec<(Vec<u8>, Vec<usize>)> = Vec::new();
    for rank in 0..job.size() {
        let place = job.get(rank, "place")?;
        match nodes.iter_mut().find(|node| node.0 == place) {
            Some(node) => node.1.push(rank),
            None => nodes.push((place, vec![rank])),
        }
    }
    assert_eq!(job.node_count(), nodes.len());
    for (node, (_, ranks)) in nodes.iter().enumerate() {
        assert_eq!(job.ranks_on(node), ranks);
    }
    assert!(job.ranks_on(job.node()).contains(&job.rank()) && job.ranks_on(nodes.len()).is_empty());
    let host_name = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(job.host_name(job.node()), Some(host_name.trim_end()));
    Ok(())
}

/// Neither this process nor a child with its variables can join a second time.
fn claim(job: &mut Job) -> Result<()> {
    if job.rank() + 1 == job.size() {
        let again = Job::join().unwrap_err();
        assert!(again.to_string().contains("already"), "{again}");
        let child = crate::rank::finish(crate::rank::start(&mut crate::rank::with_own_variables("join")));
        child.assert_failed_with(if env::var_os("PMI_FD").is_some() {
            "PMI_FD"
        } else {
            "two processes claim"
        });
    }
    exchange(job, "afterwards", &[8], job.size())
}

/// Each descriptor without close-on-exec, and what it refers to.
fn inheritable_descriptors() -> BTreeSet<String> {
    let describe = |number: String| {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{number}")).ok()?;
        let flags = i32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8);
        let target = fs::read_link(format!("/proc/self/fd/{number}")).ok()?;
        (flags.unwrap() & libc::O_CLOEXEC == 0).then(|| format!("{number} {}", target.display()))
    };
    let numbers = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    numbers.filter_map(|number| describe(number.into_string().unwrap())).collect()
}

/// Leaves out signals 32 and 33, which the C library takes when a process starts its first thread.
fn caught_signals() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap() & !(0b11 << 31)
}

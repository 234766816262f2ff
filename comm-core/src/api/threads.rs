//! Jobs whose ranks are threads of this process.

use std::collections::btree_map::{BTreeMap, Entry};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::api::team::Team;
use crate::base::background::RANK_THREADS;
use crate::base::exit_state::ExitState;
use crate::base::settings::Settings;
use crate::group::job::Job;
use crate::net::Network;
use crate::seam::link::{Addresses, Link, Links, WireUp};
use crate::seam::roster::Roster;
use crate::seam::runs::runs_of;
use crate::shm::{MOST_RANKS, Node};
use crate::{Error, Result};

/// Runs a job whose ranks are threads of this process, and returns their results in rank order.
///
/// If a rank panics, so does this call, once all have ended. Of several errors it returns the one
/// that led to the others.
pub fn threads<R: Send>(
    ranks: usize,
    settings: Settings,
    body: impl Fn(Team) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    check_size(ranks)?;
    let node = Arc::new(Node::create(ranks)?);
    run((0..ranks).map(|_| (node.clone(), None)).collect(), &settings, body)
}

/// [`threads`] for tests of links and of jobs on several nodes. Ranks share memory only if they have
/// the same number in `node_of`, and otherwise use the links that `open` makes.
pub fn threads_on_nodes<R: Send>(
    node_of: &[u32],
    settings: Settings,
    mut open: impl FnMut(&WireUp<'_>) -> Result<Box<dyn Link>>,
    body: impl Fn(Team) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let size = node_of.len();
    check_size(size)?;
    let secret =
        crate::base::system::random().map_err(|cause| Error::system("make the job's secret", cause))?;
    let mut open_all = || {
        let open = |rank| open(&WireUp { rank, size, secret: &secret, settings: &settings });
        let mut links = (0..size).map(open).collect::<Result<Vec<_>>>()?;
        let all = Addresses::from(Vec::from_iter(links.iter().map(|link| link.address())));
        links.iter_mut().try_for_each(|link| link.start(Addresses { samples: vec![0], ..all.clone() }))?;
        Ok::<_, Error>(links)
    };
    let links = open_all()?;
    let mut lifelines = if settings.keep_going { open_all()? } else { Vec::new() }.into_iter();
    let mut nodes = BTreeMap::new();
    for &number in node_of {
        if let Entry::Vacant(new) = nodes.entry(number) {
            new.insert(Arc::new(Node::create(size)?));
        }
    }
    let runs =
        Vec::from_iter(nodes.keys().map(|&node| runs_of((0..size).filter(|&rank| node_of[rank] == node))));
    let mut places = Vec::new();
    for (rank, link) in links.into_iter().enumerate() {
        let node = &nodes[&node_of[rank]];
        let links = Links { link, lifelines: lifelines.next(), nodes: runs.clone() };
        let network = Network::new(links, node.clone(), rank, size)?;
        places.push((node.clone(), Some(network)));
    }
    // The nodes have one machine's cores between them.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let spin =
        if settings.spin == crate::Choice::Auto && size > cores { crate::Choice::Off } else { settings.spin };
    run(places, &Settings { spin, ..settings }, body)
}

fn check_size(ranks: usize) -> Result<()> {
    if !(1..=MOST_RANKS).contains(&ranks) {
        return Err(Error::invalid("threads", format!("a job has 1 to {MOST_RANKS} ranks, not {ranks}")));
    }
    Ok(())
}

fn run<R: Send>(
    places: Vec<(Arc<Node>, Option<Network>)>,
    settings: &Settings,
    body: impl Fn(Team) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let size = places.len();
    places.iter().enumerate().try_for_each(|(rank, (node, _))| node.register(rank, settings))?;
    let running = Arc::new(AtomicUsize::new(1));
    let run = |rank: usize, node: Arc<Node>, network| {
        RANK_THREADS.with(|count| count.get_or_init(|| running.clone()).fetch_add(1, SeqCst));
        scopeguard::defer!(running.fetch_sub(1, SeqCst););
        let mut job = None;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let job = job.insert(Job::new((node.clone(), network), rank, settings.clone(), Arc::default())?);
            let output = body(super::start::start(job, size)?)?;
            job.close_teams();
            job.closing.join().map(|()| output)
        }));
        let exit_state = match outcome {
            Ok(Ok(_)) => ExitState::Left,
            Ok(Err(_)) => ExitState::Failed,
            Err(_) => ExitState::Panicked,
        };
        node.depart(rank, exit_state);
        // Teams that the body has returned or leaked end with it.
        if let Some(job) = job {
            job.end_teams(exit_state);
            let _ = job.closing.join();
        }
        outcome
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let spawn = |(rank, (node, network)): (usize, (Arc<Node>, _))| {
            // Ranks run what would be `main`, so they get a stack as large as its usual one.
            let thread = std::thread::Builder::new().name(format!("rank {rank}")).stack_size(8 << 20);
            let (own, run) = (node.clone(), &run);
            thread
                .spawn_scoped(scope, move || run(rank, own, network))
                .inspect_err(|_| node.depart(rank, ExitState::Failed))
        };
        let spawned: Vec<_> = places.into_iter().enumerate().map(spawn).collect();
        let finish = |thread: std::io::Result<std::thread::ScopedJoinHandle<'_, _>>| match thread {
            Ok(thread) => thread.join().and_then(|outcome| outcome),
            Err(cause) => Ok(Err(Error::system("start a thread for each rank", cause))),
        };
        spawned.into_iter().map(finish).collect()
    });
    let results: Vec<Result<R>> =
        outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic))).collect();
    let mut errors = results.iter().filter_map(|result| result.as_ref().err());
    match errors.find(|error| !matches!(error, Error::PeerLost { .. })) {
        Some(cause) => Err(cause.clone()),
        None => results.into_iter().collect(),
    }
}

//! One rank of a job: it runs rounds of random steps, and tells the driver what becomes of it.
//!
//! All ranks draw the same steps without talking, so each can work out serially what every call must give.
//! A result that differs is a panic, which the driver hears of.

mod arrays;
mod atomics;
mod collectives;
mod gauges;
mod messages;
mod recovery;
mod reporter;
mod round;
mod step;
mod teams;

use std::path::Path;

use anyhow::Context;
use comm_test::data::switch_points;
use unicomm::{Op, Result, Team};

use self::reporter::Reporter;
use crate::event::{Event, Phase};
use crate::plan::{Moment, Plan, STEPS};

pub(crate) fn run(plan: &Plan, socket: &Path) -> anyhow::Result<()> {
    let rank = std::env::var("UNICOMM_JOB_RANK").context("no launcher started this rank")?.parse()?;
    let reporter = Reporter::connect(socket, rank, plan)?;
    let outcome = take_part(plan, reporter);
    reporter.await_kill();
    Ok(outcome?)
}

fn take_part(plan: &Plan, reporter: &Reporter) -> Result<()> {
    let everyone = Vec::from_iter(0..plan.ranks);
    let report = |error: &_| reporter.fail(error, &everyone);

    reporter.enter(Phase::Init);
    reporter.reach(Moment::Init);
    let mut world = unicomm::init().inspect_err(report)?;
    assert_eq!(world.topology().node_count(), plan.node_count(), "the number of nodes");

    reporter.enter(Phase::Work);
    let last_step = plan.kills.first().and_then(|kill| match kill.from {
        Moment::Finalize(steps) => Some(steps),
        _ => None,
    });
    let points = common_switch_points(&world).inspect_err(report)?;
    if plan.recovers {
        world = recovery::run(world, plan, reporter, &points).expect("the survivors carry on");
    } else {
        work(&world, plan, reporter, &points, last_step).inspect_err(report)?;
    }

    reporter.enter(Phase::Finalize);
    last_step.into_iter().for_each(|steps| reporter.reach(Moment::Finalize(steps)));
    world.finalize().inspect_err(report)?;
    reporter.enter(Phase::Done);
    Ok(())
}

/// Nodes with different numbers of ranks may switch algorithm at different lengths.
fn common_switch_points(world: &Team) -> Result<Vec<usize>> {
    let mut points = switch_points(world);
    points.resize(64, 0);
    world.broadcast(&mut points, 0)?;
    points.retain(|&point| point != 0);
    Ok(points)
}

/// Runs that many steps, or else rounds until the driver says to stop or a call fails.
fn work(
    world: &Team,
    plan: &Plan,
    reporter: &Reporter,
    points: &[usize],
    steps: Option<usize>,
) -> Result<()> {
    if let Some(steps) = steps {
        return round::run(world, plan, reporter, points, (plan.first_round, steps));
    }
    if plan.kills.is_empty() {
        warm_up(world)?;
    }
    for number in plan.first_round.. {
        round::run(world, plan, reporter, points, (number, STEPS))?;
        // Memory that another node could reach goes back in the team's next collective.
        world.barrier()?;
        world.barrier()?;
        reporter.tell(&Event::Sample(gauges::read()));
        let mut stops = [u8::from(reporter.is_told_to_stop())];
        world.all_reduce(&mut stops, Op::Max)?;
        if stops == [1] {
            break;
        }
    }
    Ok(())
}

/// Has the world take what it takes on first use and then keeps: its connections, the pages of its rings,
/// room in its queues and work space for reductions. That could otherwise come late and look like a leak.
fn warm_up(world: &Team) -> Result<()> {
    const RING: usize = 4 << 20;
    const MESSAGE: usize = 4 << 10;
    const FLOOD: usize = messages::GREATEST_FLOOD + RING / MESSAGE;
    let (me, size) = (world.rank(), world.size());
    let (outgoing, mut incoming) = (vec![0_u8; MESSAGE], vec![0; MESSAGE * FLOOD]);
    for (shift, receives_first) in (0..size).flat_map(|shift| [(shift, true), (shift, false)]) {
        world.scope(|scope| {
            let send =
                || (0..FLOOD).try_for_each(|_| scope.send(&outgoing, (me + shift) % size, 0).map(drop));
            if !receives_first {
                send().and_then(|()| world.barrier())?;
            }
            incoming.chunks_mut(MESSAGE).try_for_each(|into| scope.recv(into, None, 0).map(drop))?;
            if receives_first { world.barrier().and_then(|()| send()) } else { Ok(()) }
        })?;
        world.barrier()?;
    }
    world.reduce_scatter(&vec![0_u64; size << 20], &mut vec![0; 1 << 20], Op::Sum)?;
    world.scan(&mut vec![0_u64; size << 17], Op::Sum)?;
    world.all_to_all(&vec![0_u8; size * RING], &mut vec![0; size * RING])?;
    (0..size).try_for_each(|root| world.broadcast(&mut incoming, root))?;
    (0..RING / MESSAGE).try_for_each(|_| world.all_gather(&outgoing, &mut incoming[..size * MESSAGE]))
}

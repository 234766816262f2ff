//! Times 8-byte requests between two ranks: owned beside scoped, whose ratio has a target, and as futures.
//!
//! Run it as `cargo bench -p benches --bench request_targets`.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use unicomm::{Config, Op, Result, Team};

const MOST_OWNED_TO_SCOPED: f64 = 1.5;

/// The two sides take turns for so many rounds, and the figures are medians.
const ROUNDS: usize = 101;
const STEPS: usize = 1000;

/// One step of both ranks. The buffers go round, as in a program's loop.
type Step = fn(&Team, [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]>;

fn scoped_exchange(team: &Team, [mine, mut theirs]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    team.scope(|scope| {
        let receive = scope.recv(&mut theirs, 1 - team.rank(), 0)?;
        scope.send(&mine, 1 - team.rank(), 0)?.wait()?;
        receive.wait().map(drop)
    })?;
    Ok([mine, theirs])
}

fn owned_exchange(team: &Team, [mine, theirs]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    let receive = team.start_recv_into(theirs, 1 - team.rank(), 0)?;
    Ok([team.start_send(mine, 1 - team.rank(), 0)?.wait()?, receive.wait()?.0])
}

fn allocating_exchange(team: &Team, [mine, _]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    let receive = team.start_recv(1 - team.rank(), 0)?;
    Ok([team.start_send(mine, 1 - team.rank(), 0)?.wait()?, receive.wait()?.0])
}

fn awaited_exchange(team: &Team, [mine, theirs]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    let receive = team.start_recv_into(theirs, 1 - team.rank(), 0)?;
    block_on(async { Ok([team.start_send(mine, 1 - team.rank(), 0)?.await?, receive.await?.0]) })
}

/// With no peer to wait for, all the time is the requests' own.
fn scoped_loop(team: &Team, [mine, mut theirs]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    team.scope(|scope| {
        let receive = scope.recv(&mut theirs, team.rank(), 0)?;
        scope.send(&mine, team.rank(), 0)?.wait()?;
        receive.wait().map(drop)
    })?;
    Ok([mine, theirs])
}

fn owned_loop(team: &Team, [mine, theirs]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    let receive = team.start_recv_into(theirs, team.rank(), 0)?;
    Ok([team.start_send(mine, team.rank(), 0)?.wait()?, receive.wait()?.0])
}

fn scoped_sum(team: &Team, [mut data, other]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    team.scope(|scope| scope.all_reduce(&mut data, Op::Sum)?.wait().map(drop))?;
    Ok([data, other])
}

fn owned_sum(team: &Team, [data, other]: [Vec<u64>; 2]) -> Result<[Vec<u64>; 2]> {
    Ok([team.start_all_reduce(data, Op::Sum)?.wait()?, other])
}

fn block_on<O>(future: impl Future<Output = O>) -> O {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// In nanoseconds for a step.
fn time(team: &Team, step: Step) -> Result<f64> {
    let run = |steps| (0..steps).try_fold([vec![1], vec![0]], |buffers, _| step(team, buffers));
    // After owned requests, a team's calls take a lock for a while.
    run(STEPS / 2)?;
    let began = Instant::now();
    run(STEPS).map(|_| began.elapsed().as_nanos() as f64 / STEPS as f64)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let world = Config::new().ranks(2).init()?;
    if world.size() != 2 {
        return Err(unicomm::Error::other("this measures two ranks"));
    }
    let cases: [(&str, Step, Step); 5] = [
        ("exchange, into a given buffer", scoped_exchange, owned_exchange),
        ("exchange, into a new vector", scoped_exchange, allocating_exchange),
        ("all-reduce", scoped_sum, owned_sum),
        ("message to the same rank", scoped_loop, owned_loop),
        ("exchange, awaited (no target)", scoped_exchange, awaited_exchange),
    ];
    let mut table = format!(
        "| 8 bytes | scoped, ns | owned, ns | ratio, at most {MOST_OWNED_TO_SCOPED} |\n|---|---|---|---|"
    );
    for (name, scoped, owned) in cases {
        let round = |_| Ok([time(&world, scoped)?, time(&world, owned)?]);
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let [scoped, owned] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side])));
        let ratio = median(rounds.iter().map(|[scoped, owned]| owned / scoped));
        table += &format!("\n| {name} | {scoped:.0} | {owned:.0} | {ratio:.2} |");
    }
    if world.rank() == 0 {
        println!("{table}");
    }
    world.finalize()
}

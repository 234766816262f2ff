//! A breadth-first search of a graph whose vertices are spread over the ranks, with a mailbox.
//!
//!     UNICOMM_RANKS=4 cargo run --release --example bfs -- [VERTICES]

use std::collections::VecDeque;
use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, mem};

use unicomm::patterns::Mailbox;
use unicomm::{Op, Team};

const UNREACHED: u32 = u32::MAX;
/// A vertex has fewer edges than this.
const DEGREE_LIMIT: u64 = 16;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("bfs: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let vertices = vertices_from_arguments()?;
    let world = unicomm::init()?;
    let (me, ranks) = (world.rank(), world.size());

    let start = Instant::now();
    let mine = search(&world, vertices)?;
    let elapsed = start.elapsed();
    let mut all = vec![0; if me == 0 { ranks * mine.len() } else { 0 }];
    world.gather(&mine, &mut all, 0)?;
    world.finalize()?;

    if me == 0 {
        let depths =
            Vec::from_iter((0..vertices).map(|vertex| all[vertex % ranks * mine.len() + vertex / ranks]));
        let reached = depths.iter().filter(|&&depth| depth != UNREACHED);
        let (count, deepest) = (reached.clone().count(), reached.max().unwrap_or(&0));
        let plural = if ranks == 1 { "" } else { "s" };
        println!(
            "Reached {count} of {vertices} vertices in {deepest} steps, on {ranks} rank{plural} in {elapsed:.2?}"
        );
        if depths != search_serially(vertices) {
            return Err("the depths differ from a serial run".into());
        }
        println!("Every depth matches a serial run");
    }
    Ok(())
}

/// Returns how far each of this rank's vertices is from vertex 0. Vertices are dealt out like cards.
fn search(world: &Team, vertices: usize) -> unicomm::Result<Vec<u32>> {
    let ranks = world.size();
    let mut mailbox = Mailbox::<usize>::new(world)?;
    let (mut depths, mut next) = (vec![UNREACHED; vertices.div_ceil(ranks)], Vec::new());
    if world.rank() == 0 {
        depths[0] = 0;
        next.push(0);
    }
    for depth in 1.. {
        let frontier = mem::take(&mut next);
        // The owner of a vertex hears of every edge that leads to it, and keeps the first.
        let mut phase = mailbox.phase(|vertex, _, _| {
            if depths[vertex / ranks] == UNREACHED {
                depths[vertex / ranks] = depth;
                next.push(vertex);
            }
            Ok(())
        });
        for neighbour in frontier.into_iter().flat_map(|vertex| neighbours(vertex, vertices)) {
            phase.send(neighbour, neighbour % ranks)?;
        }
        phase.finish()?;

        let mut found = [next.len()];
        world.all_reduce(&mut found, Op::Sum)?;
        if found == [0] {
            break;
        }
    }
    Ok(depths)
}

fn search_serially(vertices: usize) -> Vec<u32> {
    let (mut depths, mut queue) = (vec![UNREACHED; vertices], VecDeque::from([0]));
    depths[0] = 0;
    while let Some(vertex) = queue.pop_front() {
        for neighbour in neighbours(vertex, vertices) {
            if depths[neighbour] == UNREACHED {
                depths[neighbour] = depths[vertex] + 1;
                queue.push_back(neighbour);
            }
        }
    }
    depths
}

/// The edges come from a hash of the vertex, so no rank stores the graph.
fn neighbours(vertex: usize, vertices: usize) -> impl Iterator<Item = usize> {
    let hash = move |edge: u64| {
        let bits = (vertex as u64 * DEGREE_LIMIT + edge + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (bits ^ (bits >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 24
    };
    (1..=hash(0) % DEGREE_LIMIT).map(move |edge| hash(edge) as usize % vertices)
}

fn vertices_from_arguments() -> Result<usize, String> {
    match &env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [] => Ok(1_000_000),
        [text] => (text.to_string_lossy().parse().ok())
            .filter(|vertices| (1..=1 << 30).contains(vertices))
            .ok_or_else(|| format!("VERTICES must be a whole number from 1 to 2^30, not {text:?}")),
        _ => Err("too many arguments; usage: bfs [VERTICES]".into()),
    }
}

//! Bad input to a job on two nodes. `cargo xtask cluster-test across` runs each case, and judges the errors.

use std::env;
use std::io::Write;

use unicomm::{Op, Result};

fn rank_from_launcher() -> usize {
    let rank = ["PMIX_RANK", "PMI_RANK", "RANK"].iter().find_map(|name| env::var(name).ok());
    rank.expect("a launcher numbers its ranks").parse().unwrap()
}

fn run(last_rank_sets: &str, ranks: usize) -> Result<()> {
    let mut config = unicomm::Config::new();
    if let Some((name, value)) = last_rank_sets.split_once('=')
        && rank_from_launcher() + 1 == ranks
    {
        config = config.set(name, value)?;
    }
    let world = config.init()?;
    world.all_reduce(&mut [1], Op::Sum)?;
    world.finalize()
}

/// Every rank has to get an error of its own. None fails the job, so that no launcher kills another early.
#[test]
fn launched() {
    let Ok(ranks) = env::var("CLUSTER_TEST_RANKS") else {
        _ = writeln!(std::io::stderr(), "skipped: it needs two nodes; run `cargo xtask cluster-test across`");
        return;
    };
    let setting = env::var("CLUSTER_TEST_LAST_RANK_SETS").unwrap_or_default();
    let error = run(&setting, ranks.parse().unwrap()).expect_err("the job ran");
    println!("\nrefused: rank {}: {}", rank_from_launcher(), error.to_string().replace('\n', " "));
}

//! Starts the jobs, pauses their ranks, judges what they report, and prints the outcome.

mod job;
mod kills;
mod lasting;
mod recoveries;
mod remains;

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, ensure};

use crate::Options;
use crate::plan::{LASTING_JOBS, Plan};

const PROGRESS_EVERY: Duration = Duration::from_secs(30);

pub(crate) fn run(options: &Options) -> Result<()> {
    ensure!(remains::is_in_cluster(), "this must run inside xtask/cluster/nodes; use `cargo xtask soak`");
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let seed = options.seed.unwrap_or(clock.subsec_micros() as usize);
    println!("The seed is {seed}.");

    let only_kills =
        options.job.map_or(options.kills.is_some() && options.minutes.is_none(), |job| job >= LASTING_JOBS);
    let length = if only_kills { Duration::ZERO } else { options.minutes.unwrap_or(Duration::from_secs(60)) };
    let (began, has_failed) = (Instant::now(), AtomicBool::new(false));
    let is_over = || has_failed.load(Relaxed) || began.elapsed() >= length;
    let explain = |plan: &Plan, error: anyhow::Error, more: &str| {
        has_failed.store(true, Relaxed);
        let profile = if cfg!(debug_assertions) { " --debug" } else { "" };
        let mode = if options.shrink { " --shrink" } else { "" };
        let command = format!(
            "cargo xtask soak{profile}{mode} --link {} --seed {seed} --job {}",
            options.link, plan.job
        );
        anyhow!("{plan}, with {:?}, FAILED: {error:#}\nTo replay it: {command} {more}", plan.settings)
    };

    let last = |job| {
        let (plan, mut round) = (Plan::new(seed, job, options.round), options.round);
        lasting::run(&plan, options, &is_over, &mut round).map_err(|error| {
            let minutes = began.elapsed().as_secs() / 60 + 1;
            explain(
                &plan,
                error,
                &format!("--minutes {minutes}\nTo begin with its last round, add --round {round}"),
            )
        })
    };
    let shown = Cell::new(began);
    let show_progress = |kills| {
        if shown.get().elapsed() >= PROGRESS_EVERY {
            shown.set(Instant::now());
            eprintln!("soak: {kills} kills in {} s", began.elapsed().as_secs());
        }
    };
    let kill = |tally: &mut kills::Tally| -> Result<()> {
        let wanted = options.kills.unwrap_or(1);
        while !has_failed.load(Relaxed) && (tally.kills() < wanted || !is_over()) {
            let plan = Plan::new(seed, options.job.unwrap_or(LASTING_JOBS + tally.kills()), 0);
            // The seed fixes every choice, but not how the kernel schedules the ranks.
            kills::run(&plan, options, tally).map_err(|error| explain(&plan, error, "--kills 100"))?;
            show_progress(tally.kills());
        }
        Ok(())
    };

    let recover = || {
        let mut tally = recoveries::Tally::default();
        while tally.kills() < options.kills.unwrap_or(100) {
            let plan = Plan::recovering(seed, options.job.unwrap_or(tally.jobs));
            recoveries::run(&plan, options, &mut tally)
                .map_err(|error| explain(&plan, error, "--kills 500"))?;
            show_progress(tally.kills());
        }
        Ok(tally.to_string())
    };

    let mut tally = kills::Tally::default();
    let mut outcomes = thread::scope(|threads| {
        if options.shrink {
            return vec![recover()];
        }
        let lasting =
            (0..LASTING_JOBS).filter(|&job| !only_kills && options.job.is_none_or(|only| only == job));
        let lasting = Vec::from_iter(lasting.map(|job| threads.spawn(move || last(job))));
        let killed = if options.job.is_none() || only_kills { kill(&mut tally) } else { Ok(()) };
        let joined = lasting.into_iter().map(|thread| thread.join().expect("the driver does not panic"));
        Vec::from_iter(joined.chain([killed.map(|()| tally.to_string())]))
    });
    if !has_failed.load(Relaxed) {
        outcomes
            .push(remains::check_sockets().map(|()| "No process, file or socket was left behind.\n".into()));
    }
    outcomes.iter().flatten().filter(|text| !text.is_empty()).for_each(|text| print!("\n{text}"));
    let failures =
        Vec::from_iter(outcomes.iter().filter_map(|outcome| Some(format!("{:#}", outcome.as_ref().err()?))));
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    println!("The soak passed in {} s.", began.elapsed().as_secs());
    Ok(())
}

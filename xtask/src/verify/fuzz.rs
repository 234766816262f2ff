//! Runs the fuzz targets under libFuzzer and AddressSanitizer.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{TINY, UNSTABLE_FLAGS, VISIBLE, cargo_test};
use crate::process::{self, stdout};
use crate::{setup, workspace};

/// Each target's name, its crate, and its test there.
const TARGETS: [(&str, &str, &str); 5] = [
    ("frames", "comm_core", "api::fuzz::frames"),
    ("links", "comm_net", "fuzz::links"),
    ("rendezvous", "comm_pmi", "fuzz::rendezvous"),
    ("launchers", "comm_pmi", "fuzz::launchers"),
    ("settings", "comm_backend", "settings::fuzz::settings"),
];

const COVERAGE: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Run only these targets.
    #[arg(value_parser = TARGETS.map(|target| target.0))]
    targets: Vec<String>,
    /// How long each target runs.
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run the one target that is named on this input alone, such as one that made it fail.
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Install libFuzzer from Debian first.
    #[arg(long)]
    install: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    ensure!(arguments.replay.is_none() || arguments.targets.len() == 1, "--replay needs one target");
    if arguments.install {
        setup::debian(&["clang-19", "libclang-rt-19-dev", "llvm-19"])?;
    }
    let programs = build()?;
    let mut failed = Vec::new();
    let is_chosen =
        |name: &str| arguments.targets.is_empty() || arguments.targets.iter().any(|one| one == name);
    for (name, package, test) in TARGETS.into_iter().filter(|target| is_chosen(target.0)) {
        let directory = workspace::root().join("target/fuzz").join(name);
        let (corpus, log) = (directory.join("corpus"), directory.join("log"));
        fs::create_dir_all(&corpus)?;
        let inputs = arguments.replay.as_ref().map_or(Ok(corpus.clone()), std::path::absolute)?;
        let (_, program) =
            programs.iter().find(|built| built.0 == package).context("a test was not built")?;
        let words = [
            "env".into(),
            format!("FUZZ_CORPUS={}", corpus.display()),
            format!(
                "FUZZ_ARGUMENTS=-max_total_time={}\n-timeout=60\n-max_len=4096\n-print_final_stats=1\n\
                 -artifact_prefix={}/\n{}",
                arguments.seconds,
                directory.display(),
                inputs.display()
            ),
            program.clone(),
            "--exact".into(),
            "--nocapture".into(),
            test.into(),
        ];
        let deadline = Duration::from_secs(u64::from(arguments.seconds) + 120);
        let status = process::run_with_deadline(&words, deadline, File::create(&log)?)?;
        let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let replayed = || text.contains("\nExecuted ").then(|| "passed".into());
        match summary(&text).or_else(replayed).filter(|_| status.is_some_and(|status| status.success())) {
            Some(summary) => println!("{name:<12}{summary}"),
            None => {
                println!("{name:<12}FAILED: see {}, and the input beside it", log.display());
                failed.push(name);
            }
        }
    }
    ensure!(failed.is_empty(), "these targets failed: {}", failed.join(", "));
    Ok(())
}

/// From libFuzzer's lines `#9 INITED cov: 5 ...` and `#99 DONE cov: 7 ft: 8 corp: 3/12b ...`.
fn summary(log: &str) -> Option<String> {
    let line = |event: &str| log.lines().find(|line| line.starts_with('#') && line.contains(event));
    let after =
        |line: &str, label: &str| Some(line.split_once(label)?.1.split([' ', '\t', '/']).next()?.to_owned());
    let (first, last) = (line("\tINITED")?, line("\tDONE")?);
    Some(format!(
        "{:>9} inputs, {} edges covered ({} at the start), {} inputs kept",
        after(last, "#")?,
        after(last, "cov: ")?,
        after(first, "cov: ")?,
        after(last, "corp: ")?
    ))
}

/// Each crate's test program. Tiny frames let short inputs reach the paths of long transfers.
fn build() -> Result<Vec<(String, String)>> {
    let link = format!("-Clink-arg={}", library()?.display());
    let own = ["--cfg=fuzzing", TINY, "-Zsanitizer=address", &link, "-Clink-arg=-lstdc++"];
    let mut command = cargo_test(
        "fuzz",
        &[&own[..], &VISIBLE, &COVERAGE, &["-Copt-level=1", "-Cdebug-assertions"]].concat(),
    );
    command.args([
        "--package=comm-backend",
        "--package=comm-core",
        "--package=comm-net",
        "--package=comm-pmi",
        "--features=comm-net/ucx",
    ]);
    command.args(["--lib", "--no-run", "--message-format=json-render-diagnostics"]);
    let messages = stdout(command.envs([UNSTABLE_FLAGS]).stderr(Stdio::inherit()))?;
    let program = |line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    };
    Ok(messages.lines().filter_map(program).collect())
}

/// The libFuzzer that comes with clang.
fn library() -> Result<PathBuf> {
    let name = format!("libclang_rt.fuzzer_no_main-{}.a", std::env::consts::ARCH);
    for clang in ["clang-19", "clang"].into_iter().filter_map(process::find) {
        for name in [&name, "libclang_rt.fuzzer_no_main.a"] {
            let path =
                PathBuf::from(stdout(Command::new(&clang).arg(format!("-print-file-name={name}")))?.trim());
            if path.is_absolute() {
                return Ok(path);
            }
        }
    }
    bail!("found no clang with {name}; on Debian, pass --install")
}

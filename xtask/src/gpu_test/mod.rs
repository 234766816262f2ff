//! Runs the GPU tests, examples and benchmarks on real GPUs, here or from a packed folder.

pub(crate) mod pack;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::process;

/// What the table says if the devices are those of the tests' own driver.
pub(crate) const STAND_IN_NOTICE: &str = "The driver was a stand-in: this shows nothing about a real GPU.";

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Run nothing, but put all that a machine with no cargo or network needs in this folder.
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["packed", "words"])]
    pack: Option<PathBuf>,
    /// Run the programs in a folder that --pack has made.
    #[arg(long, value_name = "FOLDER", hide = true)]
    packed: Option<PathBuf>,
    /// Compare with NCCL even on one GPU.
    #[arg(long)]
    nccl: bool,
    /// Build without optimization and take few samples. That shows that all runs, but not how fast.
    #[arg(long)]
    quick: bool,
    /// The seconds that each row may take.
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..))]
    deadline: u64,
    /// Run only the rows with one of these words in their names.
    words: Vec<String>,
}

/// A target of cargo's, and how to run it.
struct Program {
    row: &'static str,
    package: &'static str,
    kind: &'static str,
    name: &'static str,
    arguments: &'static [&'static str],
    variables: &'static [&'static str],
}

const EXAMPLE: Program = Program {
    row: "",
    package: "unicomm",
    kind: "example",
    name: "",
    arguments: &[],
    variables: &["UNICOMM_RANKS=2", "UNICOMM_GPU_MAP=on"],
};

const PROGRAMS: &[Program] = &[
    Program {
        row: "tests",
        package: "comm-gpu",
        kind: "test",
        name: "gpu",
        // Each rank takes some hundred megabytes of a GPU for its context.
        arguments: &["--test-threads=3"],
        variables: &["UNICOMM_TEST_GPU=real"],
    },
    Program {
        row: "tests that fill the GPU",
        package: "comm-gpu",
        kind: "test",
        name: "gpu",
        arguments: &["--test-threads=1", "--exact", "memory::memory_that_one_rank_lacks_is_an_error_on_all"],
        variables: &["UNICOMM_TEST_GPU=real", "UNICOMM_TEST_GPU_ALONE=1"],
    },
    Program {
        row: "BLAS tests",
        package: "comm-blas",
        kind: "test",
        name: "blas",
        arguments: &["--test-threads=3", "on_gpu"],
        variables: &["UNICOMM_TEST_GPU=real"],
    },
    Program { row: "gpu_all_reduce", name: "gpu_all_reduce", ..EXAMPLE },
    Program { row: "gpu_heat", name: "gpu_heat", arguments: &["256", "100"], ..EXAMPLE },
    Program {
        row: "benchmarks",
        package: "comm-gpu",
        kind: "bench",
        name: "gpu_bench",
        arguments: &[],
        variables: &[],
    },
];

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if let Some(folder) = &arguments.pack {
        return pack::into(folder, arguments.quick);
    }
    let words = &arguments.words;
    let is_chosen =
        |program: &&Program| words.is_empty() || words.iter().any(|word| program.row.contains(word));
    let chosen: Vec<_> = PROGRAMS.iter().filter(is_chosen).collect();
    let rows = PROGRAMS.iter().map(|program| program.row).collect::<Vec<_>>().join(", ");
    ensure!(!chosen.is_empty(), "no row has such a word; the rows are {rows}");

    let scratch = tempfile::tempdir()?;
    if arguments.packed.is_none() {
        pack::programs(scratch.path(), arguments.quick)?;
    }
    let folder = std::path::absolute(arguments.packed.as_deref().unwrap_or(scratch.path()))?;
    // Without a GPU every row would fail in the same way.
    let mut describe = Command::new(folder.join("gpu_bench"));
    let machine = process::stdout(describe.arg("--describe").current_dir(&folder))
        .context("there is no GPU to test")?;

    let notices = [
        (machine.contains(" x stand-in "), STAND_IN_NOTICE),
        (arguments.quick, "With --quick, the figures mean nothing."),
    ];
    let notices: String =
        notices.iter().filter(|notice| notice.0).flat_map(|notice| [notice.1, "\n"]).collect();

    let (mut table, mut figures, mut all_passed) = (String::new(), String::new(), true);
    for program in chosen {
        eprintln!("running {}", program.row);
        let start = Instant::now();
        let (failure, output) = program.run(&folder, &scratch.path().join("log"), arguments)?;
        all_passed &= failure.is_none();
        if failure.is_some() {
            eprintln!("{output}");
        }
        let result = failure.map_or_else(|| "passed".to_owned(), |failure| format!("FAILED: {failure}"));
        table +=
            &format!("| {} | {result}{} | {} s |\n", program.row, notes(&output), start.elapsed().as_secs());
        // The launcher begins each line with its rank.
        let lines =
            output.lines().filter_map(|line| line.strip_prefix("[0] ").filter(|line| line.starts_with('|')));
        figures.extend(lines.flat_map(|line| [line, "\n"]));
    }
    println!(
        "\nunicomm {} on {machine}{notices}\n| Row | Result | Time |\n|---|---|---|\n{table}",
        env!("CARGO_PKG_VERSION")
    );
    if !figures.is_empty() {
        print!(
            "| Operation | unicomm | Peer | Its figure | Our time over its |\n|---|---|---|---|---|\n{figures}"
        );
    }
    ensure!(all_passed, "a row failed");
    Ok(())
}

impl Program {
    /// Gives why it failed, if it did, and all that it printed.
    fn run(&self, folder: &Path, log: &Path, arguments: &Arguments) -> Result<(Option<String>, String)> {
        let mut words = vec!["env".to_owned()];
        words.extend(self.variables.iter().map(|&variable| variable.to_owned()));
        words.push(format!("./{}", self.name));
        words.extend(self.arguments.iter().map(|&argument| argument.to_owned()));
        for (is_given, option) in [(arguments.nccl, "--nccl"), (arguments.quick, "--quick")] {
            words.extend((is_given && self.kind == "bench").then(|| option.to_owned()));
        }
        let deadline = Duration::from_secs(arguments.deadline);
        let status = process::run_in_with_deadline(folder, &words, deadline, File::create(log)?)?;
        let output = String::from_utf8_lossy(&fs::read(log)?).into_owned();
        let failure = match status {
            None => Some(format!("not done after {} s", arguments.deadline)),
            Some(status) if !status.success() => Some(status.to_string()),
            Some(_) => notes(&output).starts_with(", 0 ran").then(|| "it tested nothing".to_owned()),
        };
        Ok((failure, output))
    }
}

/// How many tests ran, and why any were skipped. The harness counts those as passed.
fn notes(output: &str) -> String {
    let mut skips: Vec<_> = output.lines().filter_map(|line| Some(line.split_once("skipped: ")?.1)).collect();
    let passed = output.lines().rev().find_map(|line| {
        line.strip_prefix("test result: ")?.split_once(" passed")?.0.rsplit(' ').next()?.parse::<usize>().ok()
    });
    let mut notes =
        passed.map_or(String::new(), |passed| format!(", {} ran", passed.saturating_sub(skips.len())));
    if !skips.is_empty() {
        notes += &format!(", {} skipped", skips.len());
        skips.sort_unstable();
        skips.dedup();
        notes += &format!(" ({})", skips.join("; "));
    }
    notes
}

#[cfg(test)]
mod tests {
    #[test]
    fn skipped_tests_do_not_count_as_run() {
        let output =
            "skipped: no b\ntest x ... skipped: no a\nskipped: no b\ntest result: ok. 12 passed; 0 failed";
        assert_eq!(super::notes(output), ", 9 ran, 3 skipped (no a; no b)");
        assert_eq!(super::notes("Every cell matches"), "");
    }
}

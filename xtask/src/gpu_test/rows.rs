//! The rows, most important first. Those of tests come from the test programs' own lists.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, iter};

use anyhow::{Result, ensure};

use super::step::Step;
use super::{calls, host};
use crate::process;

#[derive(Debug)]
pub(super) struct Row {
    pub(super) name: String,
    pub(super) about: String,
    pub(super) steps: Vec<Step>,
    /// How many of the steps run side by side.
    pub(super) at_once: usize,
    /// The seconds that earlier rows must leave for it.
    pub(super) reserve: u64,
    /// The ranks of a row that times the host.
    pub(super) host_ranks: Option<usize>,
}

/// The programs whose tests are run.
pub(crate) const TEST_PROGRAMS: [&str; 2] = ["gpu", "blas"];

/// Each rank takes some hundred megabytes of a GPU for its context, and they all share its time.
const TESTS_AT_ONCE: usize = 3;
const TESTS_IN_A_ROW: usize = 12;

/// It leaves no memory for any other test, and runs only if it is told that it is alone.
const FILLS_THE_GPU: &str = "memory::memory_that_one_rank_lacks_is_an_error_on_all";

/// It makes every call of the device header.
const FOR_SANITIZER: &str = "header::every_call_works_for_a_thread_a_warp_and_a_block";

/// The last line of the benchmark's tables of collectives.
const LONGEST: &str = "| all_reduce, 64 MiB";

/// They keep NCCL's sockets on this machine, and from release 2.30 on let it run two ranks on one GPU.
const FOR_NCCL: &[(&str, &str)] = &[("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_MULTI_RANK_GPU_ENABLE", "1")];

impl Row {
    pub(super) fn new(name: &str, about: &str, reserve: u64, steps: Vec<Step>) -> Self {
        Self { name: name.to_owned(), about: about.to_owned(), steps, at_once: 1, reserve, host_ranks: None }
    }

    pub(super) fn needs_gpu(&self) -> bool {
        self.host_ranks.is_none()
    }
}

/// The names of a program's tests, but for the forms of a BLAS test that use no GPU.
pub(crate) fn tests_of(program: &Path) -> Result<Vec<String>> {
    let listing = process::stdout(Command::new(program).args(["--list", "--format=terse"]).current_dir("/"))?;
    let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let is_for_host = |name: &&str| name.ends_with("::on_rust") || name.ends_with("::on_library");
    let names: Vec<_> = names.filter(|name| !is_for_host(name)).map(str::to_owned).collect();
    ensure!(!names.is_empty(), "{} lists no tests", program.display());
    Ok(names)
}

pub(super) fn all(programs: &Path, is_quick: bool) -> Result<Vec<Row>> {
    let [gpu, blas] = TEST_PROGRAMS.map(|name| programs.join(name));
    let (mut gpu_tests, blas_tests) = (tests_of(&gpu)?, tests_of(&blas)?);
    for name in [FILLS_THE_GPU, FOR_SANITIZER] {
        ensure!(gpu_tests.iter().any(|test| test == name), "the test {name} is gone; correct its row");
    }
    gpu_tests.retain(|test| test != FILLS_THE_GPU);
    let mut take_module = |module: &str| {
        test_rows(module, &gpu, &Vec::from_iter(gpu_tests.extract_if(.., |test| module_of(test) == module)))
    };
    let run = |program: &str, words: &[&str]| Step::new(program, programs.join(program)).with(words);
    let two_ranks = [("UNICOMM_RANKS", "2")];
    let examples =
        [run("gpu_all_reduce", &[]), run("gpu_heat", &["256", "100"])].map(|it| it.setting(&two_ranks));
    let bench = |part: &str, proof: &'static str, about: &str| {
        let step = Step { proofs: vec![proof], ..run("gpu_bench", &[part]).setting(FOR_NCCL) };
        Row::new(&format!("bench-{part}"), about, 15, vec![step.with(is_quick.then_some("--quick"))])
    };

    let info = vec![run("unicomm", &["info"]), run("gpu_bench", &["libraries"])];
    let mut rows = vec![Row::new("info", "the machine, and where each library was found", 5, info)];
    rows.extend(
        examples.iter().map(|it| Row::new(&it.name, "the example, on two ranks", 5, vec![it.clone()])),
    );
    rows.extend(["collectives", "one_sided"].into_iter().flat_map(&mut take_module));
    rows.push(bench(
        "targets",
        "| queuing all_reduce",
        "the cost of queuing a collective, and a long put's speed",
    ));
    rows.push(bench("mapped", LONGEST, "the speed of two ranks that map each other's memory"));
    rows.push(bench("nccl", LONGEST, "the speed of collectives and messages, beside NCCL"));
    rows.extend(
        ["messages", "capture", "registration", "header", "deadlocks"].into_iter().flat_map(&mut take_module),
    );
    rows.extend(host::rows(programs, is_quick));
    rows.extend(take_module("memory"));
    rows.extend(test_rows("blas", &blas, &blas_tests));
    rows.push(calls::row(programs, is_quick));
    rows.push(bench("graphs", "| all_reduce in a graph", "the speed of calls in a graph"));
    rows.push(bench("registered", "| all_reduce, registered", "the speed of registered buffers"));
    rows.push(bench("header", "| wait_until_any", "the speed of the device header's calls"));
    rows.push(bench("staged", LONGEST, "the speed of two ranks through pinned memory"));
    rows.push(bench("nodes", LONGEST, "the speed of two made-up nodes, through the hosts and through NCCL"));
    // The rest includes the tests that kill ranks and abandon waits, which are the likeliest to upset a driver.
    for tests in gpu_tests.chunk_by(|left, right| module_of(left) == module_of(right)) {
        rows.extend(test_rows(module_of(&tests[0]), &gpu, tests));
    }
    rows.extend(["arrays", "torch"].map(|part| python(programs, part)));
    let alone = test(&gpu, FILLS_THE_GPU).setting(&[("UNICOMM_TEST_GPU_ALONE", "1")]);
    rows.push(Row::new("tests-full-gpu", "the test that takes all of a GPU's memory", 10, vec![alone]));
    let checked = examples.into_iter().chain([test(&gpu, FOR_SANITIZER)]).map(under_sanitizer).collect();
    rows.push(Row::new(
        "sanitizer",
        "the examples and the device header under compute-sanitizer",
        20,
        checked,
    ));
    Ok(rows)
}

/// A word that is a row's whole name chooses that row alone.
pub(super) fn choose(rows: Vec<Row>, words: &[String]) -> Result<Vec<Row>> {
    let mut is_chosen = vec![words.is_empty(); rows.len()];
    for word in words.iter().map(|word| word.to_lowercase()) {
        let is_name = rows.iter().any(|row| row.name == word);
        let matches = |row: &Row| if is_name { row.name == word } else { row.name.contains(&word) };
        ensure!(rows.iter().any(matches), "no row has {word:?} in its name; --list shows the rows");
        iter::zip(&mut is_chosen, &rows).for_each(|(is_chosen, row)| *is_chosen |= matches(row));
    }
    Ok(iter::zip(rows, is_chosen).filter_map(|(row, is_chosen)| is_chosen.then_some(row)).collect())
}

fn module_of(test: &str) -> &str {
    test.split_once("::").map_or(test, |(module, _)| module)
}

/// Each test has a process of its own, so that one which hangs is known by name and has its output kept.
fn test(program: &Path, name: &str) -> Step {
    let step = Step::new(name, program).with(["--exact", name, "--nocapture", "--include-ignored"]);
    Step {
        proofs: vec!["test result: ok. 1 passed"],
        ..step.setting(&[("UNICOMM_TEST_GPU", "real")]).setting(FOR_NCCL)
    }
}

fn test_rows(group: &str, program: &Path, tests: &[String]) -> Vec<Row> {
    let count = tests.len().div_ceil(TESTS_IN_A_ROW);
    let row = |number| {
        let tests = &tests[number * tests.len() / count..(number + 1) * tests.len() / count];
        let name =
            if count == 1 { format!("tests-{group}") } else { format!("tests-{group}-{}", number + 1) };
        let about = format!("{} from {} on", counted(tests.len()), tests[0]);
        let steps = tests.iter().map(|name| test(program, name)).collect();
        Row { at_once: TESTS_AT_ONCE, ..Row::new(&name, &about, 3 + tests.len() as u64, steps) }
    };
    (0..count).map(row).collect()
}

/// The script says that it is skipped where the package is not installed.
fn python(programs: &Path, part: &str) -> Row {
    let name = format!("python-{part}");
    let step = Step {
        proofs: vec!["the GPU checks have passed"],
        obstacle: process::find("python3").is_none().then_some("python3 was not found"),
        ..Step::new(&name, "python3").with([programs.join("gpu_checks.py"), part.into()])
    };
    Row::new(
        &name,
        "the Python package's calls, on two ranks",
        5,
        vec![step.setting(&[("UNICOMM_RANKS", "2")])],
    )
}

fn counted(tests: usize) -> String {
    format!("{tests} test{}", if tests == 1 { "" } else { "s" })
}

fn under_sanitizer(mut step: Step) -> Step {
    let roots = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let mut in_toolkits =
        roots.chain(["/usr/local/cuda".into()]).map(|root| root.join("bin/compute-sanitizer"));
    let Some(tool) = process::find("compute-sanitizer").or_else(|| in_toolkits.find(|it| it.is_file()))
    else {
        return Step { obstacle: Some("compute-sanitizer was not found"), ..step };
    };
    // unicomm probes the driver with calls that may fail, and handles their errors.
    let options =
        ["--tool=memcheck", "--target-processes=all", "--report-api-errors=no", "--error-exitcode=99"];
    step.words.splice(..0, iter::once(tool.into()).chain(options.map(OsString::from)));
    step.proofs.push("ERROR SUMMARY: 0 errors");
    step
}

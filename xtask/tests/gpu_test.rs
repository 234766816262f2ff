//! `gpu-test` itself, on a packed folder whose programs are a script that passes, fails or hangs on demand.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

struct Machine(tempfile::TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/program");
        fs::create_dir_all(machine.path("mpi/bin")).unwrap();
        let tools = ["mpi/bin/mpiexec", "python3", "compute-sanitizer"];
        for name in ["gpu", "gpu_bench", "blas", "unicomm", "gpu_all_reduce", "gpu_heat"].iter().chain(&tools)
        {
            symlink(&script, machine.path(name)).unwrap();
        }
        machine
    }

    fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join(inside)
    }

    fn read(&self, inside: &str) -> String {
        fs::read_to_string(self.path(inside)).unwrap_or_default()
    }

    /// The script explains its variables.
    fn command(&self, arguments: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
        command.args(["gpu-test", "--packed", ".", "--out", "out"]).args(arguments.split_whitespace());
        let path = format!("{}:{}", self.0.path().display(), std::env::var("PATH").unwrap());
        command.current_dir(&self.0).env("PATH", path).env("PIDS", self.path("pids"));
        command.envs(variables.iter().copied());
        command
    }

    /// Whether it passed, and all that it printed.
    fn run(&self, arguments: &str, variables: &[(&str, &str)]) -> (bool, String) {
        let output = self.command(arguments, variables).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    fn listed(&self, words: &str) -> Vec<String> {
        let listing = self.run(&format!("--list {words}"), &[]).1;
        listing.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
    }

    /// The name and result of each row that has ended.
    fn results(&self) -> Vec<(String, String)> {
        let row = |line: &str| {
            let mut cells = line.strip_prefix("| ")?.split(" | ").map(str::to_owned);
            cells.next().filter(|name| name != "Row").zip(cells.next())
        };
        self.read("out/results.md").lines().filter_map(row).collect()
    }
}

#[test]
fn every_row_and_every_test_runs_in_the_order_of_the_list() {
    let machine = Machine::new();
    let (has_passed, printed) = machine.run("", &[]);
    assert!(has_passed, "{printed}");
    let (names, results): (Vec<_>, Vec<_>) = machine.results().into_iter().unzip();
    assert_eq!(names, machine.listed(""));
    assert!(results.iter().all(|result| result.starts_with("passed")), "{results:?}");
    for test in ["collectives::n1", "collectives::n13", "added_later::one", "products::gemm::on_gpu"] {
        assert_eq!(machine.read("out/log.txt").matches(&format!("--exact {test} ")).count(), 1, "{test}");
    }
    assert!(
        machine
            .read("out/figures.md")
            .contains("| allreduce | 8 | 2.00 | 2.00 | 3.00 (1.50) | 200 (100.00) |")
    );
}

#[test]
fn a_name_chooses_one_row_and_later_runs_add_to_the_files() {
    let machine = Machine::new();
    for name in machine.listed("") {
        assert_eq!(machine.listed(&name), [name]);
    }
    assert_eq!(machine.listed("HOST"), ["host-16", "host-8", "host-4", "host-2"]);
    let (has_passed, printed) = machine.run("info nonsense", &[]);
    assert!(!has_passed && printed.contains("no row has \"nonsense\""), "{printed}");
    assert!(machine.run("host-2", &[("FAIL", "hold-driver")]).0 && machine.run("gpu_heat", &[]).0);
    assert_eq!(machine.results().iter().map(|row| &*row.0).collect::<Vec<_>>(), ["host-2", "gpu_heat"]);
}

#[test]
fn rows_that_all_hang_are_each_ended_with_all_their_processes() {
    let machine = Machine::new();
    assert!(!machine.run("--deadline 1", &[("HANG", "*")]).0);
    let results = machine.results();
    assert_eq!(results.len(), machine.listed("").len());
    assert!(results.iter().all(|(_, result)| result.starts_with("FAILED")), "{results:?}");
    let pids = machine.read("pids");
    assert!(!pids.is_empty() && pids.lines().all(|pid| !Path::new("/proc").join(pid).exists()), "{pids}");
}

#[test]
fn a_step_that_hangs_is_named_and_the_others_go_on() {
    let machine = Machine::new();
    machine.run("--deadline 5 tests-collectives-1", &[("HANG", "collectives::n2 ")]);
    machine.run("--deadline 6 host-4", &[("HANG", "--against mpi")]);
    let results: Vec<_> = machine.results().into_iter().map(|row| row.1).collect();
    assert_eq!(results, ["FAILED; hung: collectives::n2; 5 ran", "FAILED; hung: beside MPI; 2 ran"]);
    assert!(machine.read("out/log.txt").contains("the last words"));
    assert!(machine.read("out/figures.md").contains("| 2.00 | - | - | 200 (100.00) |"));
}

#[test]
fn mpich_is_run_again_only_for_what_the_kernel_refuses() {
    for (says, tries) in [("process_vm_readv failed", 2), ("a wrong result", 1)] {
        let machine = Machine::new();
        assert!(!machine.run("host-2", &[("SAY", says), ("FAIL", "--against mpi")]).0);
        assert_eq!(machine.read("out/log.txt").matches("--against mpi").count(), tries, "{says}");
    }
}

#[test]
fn a_run_that_is_killed_leaves_the_rows_that_had_ended() {
    let machine = Machine::new();
    let mut command = machine.command("info gpu_heat", &[("PAUSE", "256 100")]);
    let (mut child, start) = (command.stderr(Stdio::null()).spawn().unwrap(), Instant::now());
    while machine.results().is_empty() && start.elapsed() < Duration::from_secs(50) {
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!(machine.results(), [("info".to_owned(), "passed; 2 ran".to_owned())]);
    assert!(machine.read("out/log.txt").contains("gpu_bench libraries"));
}

#[test]
#[ignore = "it sleeps for longer than a row may take"]
fn the_drivers_start_is_not_charged_to_a_row() {
    let (has_passed, printed) = Machine::new().run("--deadline 6 gpu_heat", &[("DRIVER_TAKES", "6.5")]);
    assert!(has_passed, "{printed}");
}

#[test]
fn without_a_driver_only_the_host_rows_run() {
    for (variable, reason) in
        [(("FAIL", "hold-driver"), "the last words"), (("DRIVER_TAKES", "100"), "within")]
    {
        let machine = Machine::new();
        let (has_passed, printed) = machine.run("--deadline 2 info host-2", &[variable]);
        assert!(!has_passed && printed.contains("there is no GPU to test"), "{printed}");
        assert!(machine.read("out/results.md").contains(reason));
        assert_eq!(machine.results().iter().map(|row| &*row.0).collect::<Vec<_>>(), ["host-2"]);
    }
}

#[test]
fn a_step_passes_only_if_it_has_shown_something() {
    let unsupported = "========= Error: Device not supported. Please refer to the documentation";
    let crashed = "test result: ok. 1 passed\n========= Error: it crashed\n========= ERROR SUMMARY: 0 errors";
    for (row, says, fails, expected) in [
        ("tests-added_later", "test result: ok. 0 passed", "nothing", "FAILED"),
        ("tests-added_later", "[1] skipped: no way", "nothing", "skipped; 1 skipped (no way)"),
        ("tests-added_later", "skipped: no way", "--exact", "FAILED"),
        ("bench-mapped", "nothing", "nothing", "FAILED"),
        ("sanitizer", unsupported, "--tool", "skipped; 3 skipped (compute-sanitizer does not support"),
        ("sanitizer", crashed, "nothing", "FAILED"),
        ("sanitizer", "========= ERROR SUMMARY: 2 errors", "nothing", "FAILED"),
    ] {
        let machine = Machine::new();
        let (has_passed, printed) = machine.run(row, &[("SAY", says), ("FAIL", fails)]);
        assert!(machine.results()[0].1.starts_with(expected), "{printed}");
        assert_eq!(has_passed, expected != "FAILED");
    }
}

//! `unicomm bench`, as a user runs it. `cargo xtask cluster-test bench` adds real launchers, MPI and two nodes.

mod runs;
mod stored;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

const UNICOMM: &str = env!("CARGO_BIN_EXE_unicomm");

#[derive(Debug)]
struct Outcome {
    status: Option<i32>,
    out: String,
    errors: String,
}

/// Runs a command line of `sh` in `folder`, under a deadline. `$U` is the command.
fn shell(folder: &Path, line: &str) -> Outcome {
    let mut command = Command::new("sh");
    command.args(["-c", line]).current_dir(folder).env_clear().env("U", UNICOMM);
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let ended = comm_test::process::run(&mut command, Duration::from_secs(100)).unwrap();
    Outcome { status: ended.code(), out: ended.stdout, errors: ended.stderr }
}

impl Outcome {
    #[track_caller]
    fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self
    }

    /// It must fail before it times anything.
    #[track_caller]
    fn assert_refused(&self, words: &str) {
        assert!(
            matches!(self.status, Some(1 | 2)) && self.errors.contains(words),
            "no {words:?} in {self:#?}"
        );
        assert!(self.out.is_empty() && !self.errors.contains("for about"), "{self:#?}");
    }
}

fn files_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

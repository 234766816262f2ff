//! The table of faults. Each row is a job of four ranks of tests/faults, in a private cluster of its own.

mod judge;
mod rows;

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::rows::{Expected, Row, SILENCE, Transport};
use super::launcher::Placement::{self, Halves, LastApart, OneNode};
use super::launcher::{self, Launcher};
use super::programs::Built;
use super::table::{Label, Table, Verdict};
use super::{Arguments, Logs};
use crate::setup::Source::Conda;
use crate::workspace;

const DEADLINE: Duration = Duration::from_secs(100);

/// The wrapper that the manual gives for outside launchers.
const HIDE_KILL: &str = r#"trap '' USR1; "$@" || [ $? -gt 128 ]"#;

struct Runner<'a> {
    logs: Logs<'a>,
    faults: PathBuf,
    unicomm: PathBuf,
}

/// Rows run side by side: one for each core, and more of those that mostly sleep.
pub(super) fn run(arguments: &Arguments, built: &Built, table: &mut Table) -> Result<()> {
    let logs = Logs { arguments, directory: built.scratch()? };
    let runner =
        Runner { logs, faults: built.find("test", "faults")?, unicomm: built.find("bin", "unicomm")? };
    let chosen = rows::plan(arguments.full).into_iter().filter(|row| arguments.selects(&row.label()));
    let (drowsy, busy): (Vec<_>, Vec<_>) = chosen.partition(Row::is_drowsy);
    let cores = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let table = Mutex::new(table);
    for (rows, workers) in [(busy, cores), (drowsy, 2 * cores)] {
        let rows = Mutex::new(rows.into_iter());
        let work = || {
            while let Some(row) = rows.lock().ok().and_then(|mut rows| rows.next()) {
                let start = Instant::now();
                let verdict = runner.run(&row).unwrap_or_else(|error| Verdict::Failed(format!("{error:#}")));
                table.lock().expect("printing does not panic").add(&row.label(), start.elapsed(), verdict);
            }
        };
        std::thread::scope(|scope| (0..workers).for_each(|_| drop(scope.spawn(work))));
    }
    Ok(())
}

impl Row {
    fn placement(&self) -> Placement {
        match self.fault {
            _ if self.transport == Transport::SharedMemory => OneNode(4),
            "cut-off" | "comes-back" => LastApart(4),
            _ => Halves(4),
        }
    }

    fn label(&self) -> Label {
        let case = format!("fault {} {} {}", self.transport.name(), self.fault, self.operation);
        [self.launcher.name(), self.placement().label(), case]
    }

    fn settings(&self) -> Vec<String> {
        let silence = format!("{}s", SILENCE.as_secs());
        let times_out = matches!(self.expected, Expected::TimedOut | Expected::Aborted);
        // A rank that first calls the victim after its death waits for a tenth of this timeout.
        let is_mpi_alone = self.transport.kind() == "mpi" && matches!(self.launcher, Launcher::Slurm(_));
        let settings = [
            ("LINK", self.transport.kind(), self.transport != Transport::SharedMemory),
            (
                "LINK_TIMEOUT",
                &silence,
                matches!(self.fault, "stopped" | "partition" | "rejected" | "cut-off" | "comes-back")
                    || is_mpi_alone,
            ),
            ("KEEP_GOING", "on", self.recovers()),
            ("STARTUP_TIMEOUT", &silence, times_out && self.operation == "init"),
            ("SINGLE_COPY", "on", self.fault == "no-process-vm"),
        ];
        settings.iter().filter(|it| it.2).map(|(name, value, _)| format!("UNICOMM_{name}={value}")).collect()
    }
}

impl Runner<'_> {
    fn run(&self, row: &Row) -> Result<Verdict> {
        // The cluster is what shows all that a job leaves, so a job on one node needs it too.
        if let Some(skip) = row.launcher.obstacle(Halves(4))? {
            return Ok(Verdict::Skipped(skip));
        }
        let role =
            |role: &str| [&self.faults.to_string_lossy(), role, row.fault, row.operation].map(str::to_owned);
        let mut words = row.launcher.surroundings(Halves(4));
        words.extend(role("stage"));
        // Rows that run side by side would bind their ranks to the same cores.
        words.extend(
            (row.launcher == Launcher::Run)
                .then_some(["env", "UNICOMM_BIND=off"])
                .into_iter()
                .flatten()
                .map(str::to_owned),
        );
        words.extend(row.launcher.words(row.placement(), &self.unicomm, &mut Vec::new())?);
        if row.recovers() && row.launcher != Launcher::Run {
            words.extend(
                matches!(row.launcher, Launcher::Hydra(_)).then(|| "-disable-auto-cleanup".to_owned()),
            );
            words.extend(["sh", "-c", HIDE_KILL, "sh"].map(str::to_owned));
        }
        words.extend(["env", "RUST_BACKTRACE=0", launcher::UCX_OVER_TCP].map(str::to_owned));
        words.extend(row.settings());
        if row.transport == Transport::Ucx(Conda) {
            let file = workspace::environment("ompi5")?.join("lib/libucp.so.0");
            if !file.is_file() {
                return Ok(Verdict::Skipped(launcher::absent(&file, Conda)));
            }
            words.push(format!("UNICOMM_LIBUCP={}", file.display()));
        }
        words.extend(role("rank"));
        let mut note = String::new();
        let verdict = self.logs.observe(&words, DEADLINE, &row.label(), |_, output| {
            judge::judge(row, output).map(|happened| note = happened)
        })?;
        Ok(if matches!(verdict, Verdict::Passed) { Verdict::PassedWith(note) } else { verdict })
    }
}

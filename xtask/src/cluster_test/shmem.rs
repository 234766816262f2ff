//! The rows that run C programs against an installed OpenSHMEM library, in a tree that has been moved.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::case::Case;
use super::launcher::Placement::{self, Halves, Interleaved, LastApart, OneNode};
use super::launcher::{self, Launcher, Skip};
use super::programs::Built;
use super::table::{Label, Table, Verdict};
use super::{Arguments, Logs};
use crate::dist::{SHARED, STATIC};
use crate::process::{self, stdout};
use crate::setup::Source::{Conda, Debian};
use crate::workspace;

/// A program of comm-shmem/tests/c: its name, its sources and its flags.
type Program = (&'static str, &'static [&'static str], &'static [&'static str]);

const BODY_SOURCES: &[&str] = &["body.c", "one_sided.c", "collectives.c", "restarts.c"];
const BODY: Program = ("body", BODY_SOURCES, &["-fPIE", "-pie"]);
const STATIC_BODY: Program =
    ("body-static-no-pie", BODY_SOURCES, &["-static-libshmem", "-fno-PIE", "-no-pie"]);
const THREADS: Program = ("threads", &["threads.c", "writer.c"], &[]);
const STATIC_THREADS: Program = ("threads-static", &["threads.c", "writer.c"], &["-static-libshmem"]);
const NON_BLOCKING: Program = ("non-blocking", &["non_blocking.c"], &[]);
const PROFILER: Program = ("profiler", &["profiler.c"], &[]);
const STATIC_PROFILER: Program = ("profiler-static", &["profiler.c"], &["-static-libshmem"]);
const ENDER: Program = ("endings", &["endings.c"], &[]);

/// A case of endings.c, the job's status, and what it must print. `LAST` stands for the last PE.
type Ending = (&'static str, i32, &'static [&'static str]);

const ENDINGS: [Ending; 43] = [
    ("global-exit-0", 0, &["the last words"]),
    ("not-symmetric", 1, &["shmem_long_p on PE LAST: dest", "is not symmetric", "the last words"]),
    ("mismatch", 1, &["disagree", "all_reduce of 2 x i64", "barrier"]),
    ("global-exit-7", 7, &["the last words", "PE 0 has begun"]),
    ("implicit-finalize", 0, &["PE 0 ends", "PE LAST ends"]),
    ("no-finalize", 0, &["PE 0 ends", "PE LAST ends"]),
    ("returns-early", 1, &["shmem_long_wait_until on PE ", "rank LAST has left"]),
    ("fails-after-finalize", 3, &["PE LAST ends"]),
    ("killed", 137, &["shmem_barrier_all on PE 0", "rank LAST has died"]),
    ("before-init", 1, &["shmem_barrier_all on PE LAST: it was called before shmem_init"]),
    ("after-finalize", 1, &["shmem_quiet on PE LAST: it was called after shmem_finalize"]),
    ("older-handler", 0, &["the handler returned"]),
    ("in-child", 1, &["shmem_barrier_all on PE LAST: it was called in the child of a fork"]),
    ("freed", 1, &["shmem_long_g on PE LAST: source", "is not symmetric"]),
    ("past-the-end", 1, &["shmem_long_put on PE LAST: 16 bytes from dest", "has 8 more"]),
    ("huge-count", 1, &["shmem_long_get on PE LAST", "past the end"]),
    ("no-such-pe", 1, &["shmem_long_atomic_inc on PE LAST: PE -1 is out of range"]),
    ("misaligned", 1, &["shmem_int_atomic_inc on PE LAST", "not aligned to 4"]),
    ("bad-stride", 1, &["shmem_long_iput on PE LAST: a stride is 0"]),
    ("bad-comparison", 1, &["shmem_long_wait_until on PE LAST: cmp is 0"]),
    ("bad-free", 1, &["shmem_free on PE LAST", "did not come from shmem_malloc"]),
    ("other-block", 1, &["shmem_free on PE ", "the PEs name different blocks"]),
    ("other-operator", 1, &["disagree", "with Max", "with Sum"]),
    ("other-sync", 1, &["shmem_long_sum_to_all on PE ", "the PEs name different pSync arrays"]),
    ("beside-a-reader", 1, &["shmem_long_p on PE LAST: dest", "the last words"]),
    ("bad-set", 1, &["shmem_barrier on PE LAST: this PE is not in the active set"]),
    ("stale-team", 1, &["shmem_team_sync on PE LAST: the team has been destroyed"]),
    ("stale-context", 1, &["shmem_ctx_long_p on PE LAST: the context has been destroyed"]),
    ("lock-not-held", 1, &["shmem_clear_lock on PE LAST", "nobody holds the lock"]),
    ("earlier-team", 1, &["shmem_team_sync on PE LAST: the team has been destroyed"]),
    ("does-not-restart", 1, &["shmem_init on PE 0", "rank LAST"]),
    ("other-size", 1, &["shmem_malloc on PE ", "disagree"]),
    ("other-scan", 1, &["disagree", "exclusive_scan of 2 x i64"]),
    ("short-stride", 1, &["shmem_long_ibput on PE LAST: a stride is 2, but must be at least 3"]),
    ("huge-block", 1, &["shmem_long_ibget on PE LAST", "past the end"]),
    ("huge-stride", 1, &["shmem_long_ibput on PE LAST", "past the end"]),
    ("scan-overlaps", 1, &["shmem_long_sum_inscan on PE LAST: source and dest overlap"]),
    ("quiet-no-such-pe", 1, &["shmem_pe_quiet on PE LAST: PE 2 is out of range"]),
    ("quiet-null", 1, &["shmem_pe_quiet on PE LAST: target_pes is a null pointer"]),
    ("fetch-null", 1, &["shmem_long_atomic_fetch_nbi on PE LAST: fetch is a null pointer"]),
    ("signal-on-stack", 1, &["shmem_signal_set on PE LAST", "is not symmetric"]),
    ("session-null", 1, &["shmem_ctx_session_start on PE LAST: config is a null pointer"]),
    ("stale-session", 1, &["shmem_ctx_session_stop on PE LAST: the context has been destroyed"]),
];

/// How many of those depend on the launcher and the link.
const ENDINGS_EVERYWHERE: usize = 8;

/// On a node, a PE's memory can still be read after it has left.
const GET_FROM_THE_GONE: Ending = ("get-from-the-gone", 1, &["shmem_quiet on PE 0", "rank LAST has left"]);

/// A script of comm-shmem/tests/c, which builds and runs programs: its name, the tools that it needs, and
/// the words that go before it.
type Script = (&'static str, &'static [&'static str], &'static [&'static str]);

const SCRIPTS: [Script; 3] = [
    ("tools", &["c++", "pkg-config"], &[]),
    ("globals", &[], &[]),
    ("heap", &["unshare"], &["unshare", "--map-root-user", "--mount"]),
];

#[derive(Clone, Copy, Debug)]
enum Check {
    /// The headers against the symbols of both libraries.
    Exports,
    Script(Script),
    Passes(Program),
    Ends(Ending),
}

#[derive(Debug)]
struct Row {
    launcher: Launcher,
    placement: Placement,
    link: &'static str,
    check: Check,
}

fn plan(full: bool) -> Vec<Row> {
    use Check::{Ends, Passes};
    let mut rows = Vec::new();
    let mut add = |is_quick: bool, launcher: &Launcher, placement, link, checks: &[Check]| {
        let row = |&check| Row { launcher: launcher.clone(), placement, link, check };
        rows.extend(checks.iter().filter(|_| full || is_quick).map(row));
    };
    let (run, open_mpi, hydra) = (&Launcher::Run, &Launcher::OpenMpi(Debian), &Launcher::Hydra(Debian));
    let (body, endings) = ([Passes(BODY)], ENDINGS.map(Ends));
    add(true, run, OneNode(2), "", &[Check::Exports]);
    add(true, run, OneNode(2), "", &SCRIPTS.map(Check::Script));
    add(true, run, OneNode(2), "", &[STATIC_BODY, THREADS, PROFILER, STATIC_PROFILER].map(Passes));
    add(true, run, OneNode(2), "", &endings);
    for ranks in [1, 4, 5, 18] {
        add(ranks <= 4, run, OneNode(ranks), "", &body);
    }
    add(true, open_mpi, Interleaved(4), "tcp", &body);
    add(true, hydra, LastApart(4), "ucx", &body);
    add(true, open_mpi, Halves(4), "mpi", &body);
    add(true, run, Halves(3), "tcp", &[Passes(STATIC_THREADS)]);
    add(true, run, Halves(3), "tcp", &endings[..ENDINGS_EVERYWHERE]);
    add(true, run, Halves(2), "tcp", &[Ends(GET_FROM_THE_GONE)]);
    add(true, run, Halves(4), "tcp", &[Passes(NON_BLOCKING)]);
    add(false, run, LastApart(3), "ucx", &[Passes(NON_BLOCKING)]);
    add(false, open_mpi, LastApart(3), "mpi", &[Passes(NON_BLOCKING)]);
    add(false, hydra, Halves(3), "ucx", &[Passes(THREADS)]);
    add(false, open_mpi, Halves(3), "mpi", &[Passes(THREADS)]);
    let slurm = ["pmix", "pmi2", "none"].map(Launcher::Slurm);
    for launcher in [open_mpi, hydra, &slurm[0]] {
        // `mpirun` 4 and `srun` fail every job that is ended early, whatever the status.
        add(false, launcher, Halves(3), "tcp", &endings[usize::from(launcher != hydra)..ENDINGS_EVERYWHERE]);
    }
    add(false, &Launcher::Variable, OneNode(3), "", &body);
    let others = [Launcher::OpenMpi(Conda), Launcher::Hydra(Conda), Launcher::TorchrunVariables];
    slurm.iter().chain(&others).for_each(|launcher| add(false, launcher, Halves(3), "tcp", &body));
    rows
}

impl Row {
    fn label(&self) -> Label {
        let check = match self.check {
            Check::Exports => "exports",
            Check::Script((name, ..)) | Check::Passes((name, ..)) | Check::Ends((name, ..)) => name,
        };
        let words = ["shmem", self.link, check].into_iter().filter(|word| !word.is_empty());
        [self.launcher.name(), self.placement.label(), Vec::from_iter(words).join("-")]
    }

    fn judge_ending(&self, (_, code, texts): Ending, status: ExitStatus, output: &str) -> Result<(), String> {
        // Other launchers pass on only whether the job failed.
        let is_exact = self.launcher == Launcher::Run;
        if status.success() != (code == 0) || is_exact && status.code() != Some(code) {
            return Err(format!("it ended with {status}"));
        } else if output.contains("went on") {
            return Err("a PE went on".to_owned());
        }
        let last = (self.placement.counts().unwrap_or_default().0 - 1).to_string();
        let missing =
            texts.iter().map(|text| text.replace("LAST", &last)).find(|text| !output.contains(text));
        missing.map_or(Ok(()), |text| Err(format!("{text:?} was not printed")))
    }
}

pub(super) fn run(arguments: &Arguments, built: &Built, table: &mut Table) -> Result<()> {
    let rows = Vec::from_iter(plan(arguments.full).into_iter().filter(|row| arguments.selects(&row.label())));
    let logs = Logs { arguments, directory: built.scratch()? };
    let [first, prefix] = ["shmem-first", "shmem moved"].map(|name| logs.directory.join(name));
    if !rows.is_empty() {
        let _ = fs::remove_dir_all(&prefix);
        built.shmem()?.install(&first)?;
        fs::rename(first, &prefix)?;
    }
    for row in rows {
        let start = Instant::now();
        let verdict = row.run(&logs, &prefix).unwrap_or_else(|error| Verdict::Failed(format!("{error:#}")));
        table.add(&row.label(), start.elapsed(), verdict);
    }
    Ok(())
}

fn source_directory() -> PathBuf {
    workspace::root().join("comm-shmem/tests/c")
}

fn compile(prefix: &Path, (name, sources, flags): Program) -> Result<String> {
    let program = prefix.join(name);
    if !program.exists() {
        let mut command = Command::new(prefix.join("bin/oshcc"));
        command.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror"]).args(flags).args(sources);
        stdout(command.arg("-o").arg(&program).current_dir(source_directory()))?;
    }
    Ok(program.to_string_lossy().into_owned())
}

/// The libraries must define the functions of the headers, and nothing else.
fn check_exports(prefix: &Path) -> Result<()> {
    let text = stdout(Command::new("cc").args(["-E", "-P"]).arg(prefix.join("include/pshmem.h")))?;
    let prototypes =
        text.lines().filter(|line| line.ends_with(");") && !line.trim_start().starts_with("typedef"));
    let names = prototypes.filter_map(|line| line.rsplit_once('(')?.0.rsplit([' ', '*']).next());
    let declared = BTreeSet::from_iter(names.filter(|name| !name.is_empty() && !name.starts_with("__")));
    ensure!(declared.len() > 3000, "the headers declare only {} functions", declared.len());
    for (library, table) in [(SHARED, "--dynamic"), (STATIC, "--extern-only")] {
        let listing =
            stdout(Command::new("nm").args(["--defined-only", table]).arg(prefix.join("lib").join(library)))?;
        let defined = BTreeSet::from_iter(listing.lines().filter_map(|line| line.split(' ').nth(2)));
        let odd = Vec::from_iter(declared.symmetric_difference(&defined).take(10));
        ensure!(odd.is_empty(), "these are in only one of the headers and {library}: {odd:?}");
    }
    Ok(())
}

impl Row {
    fn run(&self, logs: &Logs<'_>, prefix: &Path) -> Result<Verdict> {
        if let Some(skip) = self.launcher.obstacle(self.placement)? {
            return Ok(Verdict::Skipped(skip));
        }
        let (label, deadline) = (&self.label(), Case::Heat.deadline());
        let program = match self.check {
            Check::Exports => return check_exports(prefix).map(|()| Verdict::Passed),
            Check::Script((name, tools, before)) => {
                let absent = tools.iter().find(|tool| process::find(tool).is_none());
                let refused =
                    |tool: &&&str| stdout(Command::new(tool).args(&before[1..]).arg("true")).is_err();
                let reason = (absent.map(|tool| format!("{tool} is absent")))
                    .or_else(|| before.first().filter(refused).map(|tool| format!("{tool} is refused")));
                if let Some(reason) = reason {
                    return Ok(Verdict::Skipped(Skip { reason, source: Some(Debian) }));
                }
                let enter = r#"PREFIX=$1 SOURCES=$2 PATH="$1/bin:$PATH"; cd "$1" && . "$2/$3.sh""#;
                let [prefix, sources] = [prefix, &source_directory()].map(|path| path.display().to_string());
                let words = [before, &["sh", "-c", enter, "sh", &prefix, &sources, name]].concat();
                let words = Vec::from_iter(words.into_iter().map(str::to_owned));
                return logs.observe(&words, deadline, label, |status, _| {
                    status.success().then_some(()).ok_or(format!("it ended with {status}"))
                });
            }
            Check::Passes(program) => vec![compile(prefix, program)?],
            Check::Ends((name, ..)) => vec![compile(prefix, ENDER)?, name.to_owned()],
        };
        let (mut words, mut agents) = (self.launcher.surroundings(self.placement), Vec::new());
        words.extend(self.launcher.words(self.placement, &prefix.join("bin/unicomm"), &mut agents)?);
        words.extend([
            "env".to_owned(),
            launcher::UCX_OVER_TCP.to_owned(),
            format!("UNICOMM_LINK={}", self.link),
        ]);
        words.extend(program);
        let (ranks, nodes) = self.placement.counts().context("a row has a placement")?;
        logs.observe(&words, deadline, label, |status, output| match self.check {
            Check::Ends(ending) => self.judge_ending(ending, status, output),
            _ => Case::Ending("drop").judge(status, output, ranks, nodes),
        })
    }
}

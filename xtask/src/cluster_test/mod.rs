//! Runs one body of tests over threads, processes and every real launcher.

mod across;
mod bench;
mod case;
mod faults;
mod launcher;
mod mpi;
mod plan;
mod programs;
mod shmem;
mod start;
mod table;
mod ucx;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::case::Case;
use self::launcher::Skip;
use self::plan::Run;
use self::programs::{Built, Programs};
use self::table::{Label, Table, Verdict};
use crate::setup::Source;
use crate::{process, workspace};

#[derive(Debug, Default, clap::Args)]
pub(crate) struct Arguments {
    /// Run only the rows that contain each of these words, such as `slurm abort`.
    pub(crate) filters: Vec<String>,
    /// Run every case under every launcher, and not only a covering subset.
    #[arg(long)]
    pub(crate) full: bool,
    /// Run only the table of faults.
    #[arg(long, conflicts_with = "launcher")]
    pub(crate) faults: bool,
    /// Run only the C programs of OpenSHMEM, and build nothing else.
    #[arg(long, conflicts_with_all = ["launcher", "faults"])]
    pub(crate) shmem: bool,
    /// Run the tests under this command alone, such as "srun -N4". Every node must see the checkout.
    #[arg(long, value_name = "COMMAND")]
    pub(crate) launcher: Option<String>,
    /// Count a skip as a failure if what is missing comes from this source.
    #[arg(long, value_enum, value_name = "SOURCE")]
    pub(crate) require: Vec<Source>,
    /// The seconds that each run may take [default: 120, and 600 for the long cases]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub(crate) deadline: Option<u64>,
    /// Test optimized builds.
    #[arg(long)]
    pub(crate) release: bool,
}

impl Arguments {
    fn selects(&self, label: &Label) -> bool {
        self.filters.iter().all(|word| label.join(" ").contains(word))
    }
}

/// Where runs write their output.
struct Logs<'a> {
    arguments: &'a Arguments,
    directory: PathBuf,
}

struct Tester<'a> {
    arguments: &'a Arguments,
    programs: Programs,
    /// The numbers of ranks and nodes under `--launcher`, once a run has shown them.
    discovered: Option<(usize, usize)>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let runs = match &arguments.launcher {
        None => plan::built_in(arguments.full),
        Some(command) => {
            let words = shell_words::split(command).context("could not read the command of --launcher")?;
            ensure!(!words.is_empty(), "--launcher needs a command, such as \"srun -N4\"");
            plan::custom(words, arguments.full)
        }
    };
    let built = Built::new(arguments)?;
    let mut table = Table::new(&arguments.require);
    if arguments.faults {
        return faults::run(arguments, &built, &mut table).and_then(|()| table.finish());
    } else if arguments.shmem {
        return shmem::run(arguments, &built, &mut table).and_then(|()| table.finish());
    }
    let mut tester = Tester { arguments, programs: Programs::new(&built)?, discovered: None };
    let mut row = |label: Label, always: bool, test: &mut dyn FnMut(&Label) -> Result<Verdict>| {
        if always || arguments.selects(&label) {
            let start = Instant::now();
            let verdict = test(&label).unwrap_or_else(|error| Verdict::Failed(format!("{error:#}")));
            table.add(&label, start.elapsed(), verdict);
        }
    };

    row(["none", "", "heat-links-no-launcher"].map(str::to_owned), false, &mut |_| tester.links());
    for way in ["threads", "processes"].into_iter().filter(|_| arguments.launcher.is_none()) {
        let ranks = if arguments.full { "1, 2, 3, 5, 8" } else { "some of 1 to 8" };
        row([way, ranks, "body"].map(str::to_owned), false, &mut |label| tester.in_place(way, label));
    }
    for (index, run) in runs.iter().enumerate() {
        let case = run.case.name() + if run.pmix5 { "-pmix5" } else { "" };
        let label = [run.launcher.name(), run.placement.label(), case];
        row(label, index == 0 && arguments.launcher.is_some(), &mut |label| tester.launched(run, label));
    }
    for run in start::plan(arguments.full).iter().filter(|_| arguments.launcher.is_none()) {
        row(run.label(), false, &mut |label| tester.start(run, label));
    }
    for run in mpi::plan(arguments.full).iter().filter(|_| arguments.launcher.is_none()) {
        row(run.label(), false, &mut |label| tester.with_mpi(run, label));
    }
    for run in ucx::plan(arguments.full).into_iter().filter(|_| arguments.launcher.is_none()) {
        row(run.label(), false, &mut |label| tester.with_ucx(run, label));
    }
    for run in across::plan(arguments.full).iter().filter(|_| arguments.launcher.is_none()) {
        row(run.label(), false, &mut |label| tester.across(run, label));
    }
    for run in bench::plan(arguments.full).iter().filter(|_| arguments.launcher.is_none()) {
        row(run.label(), false, &mut |label| tester.bench(run, label));
    }
    if arguments.launcher.is_none() {
        shmem::run(arguments, &built, &mut table)?;
        faults::run(arguments, &built, &mut table)?;
    }
    table.finish()
}

impl Tester<'_> {
    fn links(&self) -> Result<Verdict> {
        let output = Command::new("ldd").arg(&self.programs.heat).output().context("could not start ldd")?;
        let listing = String::from_utf8_lossy(&output.stdout);
        ensure!(listing.contains("libc."), "ldd does not list the C library: {listing}");
        let is_outside =
            |name: &&str| ["mpi", "pmi", "slurm", "torch", "libuc"].iter().any(|part| name.contains(part));
        let outside = listing.lines().filter_map(|line| line.split_whitespace().next()).find(is_outside);
        Ok(outside.map_or(Verdict::Passed, |name| Verdict::Failed(format!("it links {name}"))))
    }

    /// The body starts its own threads or processes.
    fn in_place(&self, way: &str, label: &Label) -> Result<Verdict> {
        let mut words = vec!["env".to_owned()];
        words.extend(self.arguments.full.then(|| "CLUSTER_TEST_FULL=1".to_owned()));
        words.extend([self.programs.body.to_string_lossy().into_owned(), format!("::{way}")]);
        self.run_tests(&words, Case::Body.deadline(), label)
    }

    /// Runs a test program, whose filter must match something.
    fn run_tests(&self, words: &[String], deadline: Duration, label: &Label) -> Result<Verdict> {
        self.observe(words, deadline, label, |status, output| match status.success() {
            true if output.contains("running 0 tests") => Err("no test has that name".to_owned()),
            true => Ok(()),
            false => Err(format!("it ended with {status}")),
        })
    }

    fn launched(&mut self, run: &Run, label: &Label) -> Result<Verdict> {
        let Run { launcher, placement, case, pmix5 } = run;
        if let Some(skip) = launcher.obstacle(*placement)? {
            return Ok(Verdict::Skipped(skip));
        }
        let counts = placement.counts().or(self.discovered);
        if counts.is_none() && *case != Case::Bootstrap("values") {
            let reason = "the first run did not start a job".to_owned();
            return Ok(Verdict::Skipped(Skip { reason, source: None }));
        }
        let mut rank = vec!["env".to_owned()];
        if *pmix5 {
            let library = workspace::environment("ompi5")?.join("lib/libpmix.so.2");
            if !library.is_file() {
                return Ok(Verdict::Skipped(launcher::absent(&library, Source::Conda)));
            }
            rank.push(format!("UNICOMM_LIBPMIX={}", library.display()));
        }

        let mut agents = Vec::new();
        let mut job = |number| {
            let program = case.words(&self.programs, counts.unwrap_or_default().0, number);
            anyhow::Ok(
                [launcher.words(*placement, &self.programs.unicomm, &mut agents)?, rank.clone(), program]
                    .concat(),
            )
        };
        let mut words = launcher.surroundings(*placement);
        if *case == Case::TwoJobs {
            let (first, second) = (shell_words::join(job(1)?), shell_words::join(job(2)?));
            words.extend(["sh".to_owned(), "-c".to_owned(), format!("{first} & {second} && wait $!")]);
        } else {
            words.extend(job(0)?);
        }

        let mut found = counts;
        let verdict = self.observe(&words, case.deadline(), label, |status, output| {
            found = counts.or_else(|| case::reported_counts(output));
            let (ranks, nodes) =
                found.ok_or_else(|| format!("no job started, and it ended with {status}"))?;
            case.judge(status, output, ranks, nodes)
        });
        if counts.is_none() {
            self.discovered = found;
        }
        verdict
    }

    fn observe(
        &self,
        words: &[String],
        deadline: Duration,
        label: &Label,
        judge: impl FnOnce(ExitStatus, &str) -> Result<(), String>,
    ) -> Result<Verdict> {
        Logs { arguments: self.arguments, directory: self.programs.scratch.clone() }
            .observe(words, deadline, label, judge)
    }
}

impl Logs<'_> {
    /// Runs a command with its output in a log, and shows the end of that if the run fails.
    fn observe(
        &self,
        words: &[String],
        deadline: Duration,
        label: &Label,
        judge: impl FnOnce(ExitStatus, &str) -> Result<(), String>,
    ) -> Result<Verdict> {
        let path = self.directory.join(label.join("-").replace([' ', ','], "_") + ".log");
        // Ranks and launchers write at once, and only appending keeps all that they write.
        let log = File::create(&path).and_then(|_| File::options().append(true).open(&path));
        let mut log = log.with_context(|| format!("could not write {}", path.display()))?;
        let heading = format!("$ {}\n", shell_words::join(words));
        log.write_all(heading.as_bytes())?;

        let deadline = self.arguments.deadline.map_or(deadline, Duration::from_secs);
        let status = process::run_with_deadline(words, deadline, log)?;
        let text = String::from_utf8_lossy(&fs::read(&path)?).into_owned();
        let output = text.strip_prefix(&heading).unwrap_or(&text);
        let outcome = status.ok_or_else(|| format!("it was still running after {deadline:?}"));
        let Err(reason) = outcome.and_then(|status| judge(status, output)) else {
            return Ok(Verdict::Passed);
        };
        let lines: Vec<_> = output.lines().filter(|line| !line.is_empty()).collect();
        eprint!("{heading}");
        lines[lines.len().saturating_sub(30)..].iter().for_each(|line| eprintln!("  | {line}"));
        Ok(Verdict::Failed(format!("{reason}; see {}", path.display())))
    }
}

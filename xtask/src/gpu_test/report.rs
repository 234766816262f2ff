//! Writes each row's result, figures and log as the row ends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::iter::zip;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::STAND_IN_NOTICE;
use super::rows::Row;
use super::step::{Outcome, Verdict};

/// Of a step that has failed, this many lines from the start and from the end go to the terminal.
const SHOWN_LINES: usize = 12;

#[derive(Default)]
pub(super) struct Figures {
    pub(super) title: String,
    pub(super) columns: &'static [&'static str],
    pub(super) lines: Vec<String>,
}

/// A file that grows from run to run, and what this run has added to it.
struct Text {
    file: File,
    added: String,
}

pub(super) struct Report {
    folder: PathBuf,
    results: Text,
    figures: Text,
    log: Text,
}

impl Text {
    fn add(&mut self, text: &str) -> Result<()> {
        self.added += text;
        self.file.write_all(text.as_bytes()).context("could not write the results")
    }
}

impl Report {
    pub(super) fn open(folder: &Path) -> Result<Self> {
        let open = |name| {
            let file = fs::create_dir_all(folder)
                .and_then(|()| File::options().append(true).create(true).open(folder.join(name)));
            let file = file.with_context(|| {
                format!("could not write to {}; name another folder with --out", folder.display())
            })?;
            anyhow::Ok(Text { file, added: String::new() })
        };
        Ok(Self {
            folder: folder.to_owned(),
            results: open("results.md")?,
            figures: open("figures.md")?,
            log: open("log.txt")?,
        })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// `machine` is the driver's description, or `None` if no row needs a GPU.
    pub(super) fn begin(&mut self, machine: &Result<Option<String>>, is_quick: bool) -> Result<()> {
        let mut heading = format!("\nunicomm {}", env!("CARGO_PKG_VERSION"));
        heading += &match machine {
            Ok(Some(machine)) if machine.contains(" x stand-in ") => {
                format!(" on {machine}\n{STAND_IN_NOTICE}\n")
            }
            Ok(Some(machine)) => format!(" on {machine}\n"),
            Ok(None) => "\n".to_owned(),
            Err(error) => {
                format!(": FAILED. Only the host rows can run, since {}\n", format!("{error:#}").trim_end())
            }
        };
        heading.extend(is_quick.then_some("With --quick, the figures mean nothing.\n"));
        eprint!("{heading}");
        self.figures.file.write_all(heading.as_bytes())?;
        self.log.add(&heading)?;
        self.results.add(&(heading + &table_head(&["Row", "Result", "Time"])))
    }

    /// Gives whether nothing in the row has failed.
    pub(super) fn add_row(
        &mut self,
        row: &Row,
        outcomes: &[Outcome],
        took: Duration,
        limit: Duration,
    ) -> Result<bool> {
        let mut names = BTreeMap::<_, Vec<_>>::new();
        let (mut passed, mut skipped) = (0, Vec::new());
        for (step, Outcome { verdict, output }) in zip(&row.steps, outcomes) {
            let title = format!("==== {}: {}: {verdict:?}", row.name, step.name);
            self.log.add(&format!("\n{title}\n$ {}\n{output}", step.command()))?;
            let trouble = match verdict {
                Verdict::Passed => {
                    passed += 1;
                    continue;
                }
                Verdict::Skipped(reason) => {
                    skipped.push(reason.as_str());
                    continue;
                }
                Verdict::Failed(_) => "failed",
                Verdict::Hung => "hung",
                Verdict::NotStarted => "not started",
            };
            names.entry(trouble).or_default().push(step.name.as_str());
            if *verdict != Verdict::NotStarted {
                eprintln!("{title}\n{}", abridged(output));
            }
        }
        let mut parts: Vec<_> =
            names.iter().map(|(trouble, names)| format!("{trouble}: {}", names.join(", "))).collect();
        parts.extend((passed > 0).then(|| format!("{passed} ran")));
        if let count @ 1.. = skipped.len() {
            skipped.sort_unstable();
            skipped.dedup();
            parts.push(format!("{count} skipped ({})", skipped.join("; ")));
        }
        let result = match (names.is_empty(), passed) {
            (false, _) => "FAILED",
            (true, 0) => "skipped",
            (true, _) => "passed",
        };
        let [took, limit] = [took, limit].map(|time| time.as_secs_f64());
        let line = format!("| {} | {result}; {} | {took:.0} of {limit:.0} s |\n", row.name, parts.join("; "));
        eprint!("{line}");
        self.results.add(&line).map(|()| names.is_empty())
    }

    pub(super) fn add_figures(&mut self, Figures { title, columns, lines }: &Figures) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        self.figures.add(&format!("\n{title}\n{}{}\n", table_head(columns), lines.join("\n")))
    }

    /// The results come last, where a terminal or a log that is cut short still has them.
    pub(super) fn finish(self) {
        println!(
            "{}{}\nThese and the logs are in {}.",
            self.figures.added,
            self.results.added,
            self.folder.display()
        );
    }
}

/// The lines of a table that the GPU's benchmark has printed, even if it then failed.
pub(super) fn gpu_figures(row: &Row, outcomes: &[Outcome]) -> Figures {
    // The launcher begins each line with its rank.
    let lines = outcomes.iter().flat_map(|it| it.output.lines()).filter_map(|line| line.strip_prefix("[0] "));
    Figures {
        title: format!("{}: {}.", row.name, row.about),
        columns: &["Operation", "unicomm", "Peer", "Its figure", "Our time over its"],
        lines: lines.filter(|line| line.starts_with("| ")).map(str::to_owned).collect(),
    }
}

fn table_head(columns: &[&str]) -> String {
    format!("\n| {} |\n|{}\n", columns.join(" | "), "---|".repeat(columns.len()))
}

fn abridged(output: &str) -> String {
    let mut lines: Vec<_> = output.lines().filter(|line| !line.is_empty()).collect();
    if lines.len() > 2 * SHOWN_LINES {
        lines.splice(SHOWN_LINES..lines.len() - SHOWN_LINES, ["[log.txt has the rest]"]);
    }
    lines.join("\n")
}

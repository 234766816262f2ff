//! The rows in which a team spans two nodes, over each link.

use std::fs;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};

use super::Tester;
use super::case::Case::{self, Bfs, Body, Cg, Ending, Farm, Heat};
use super::launcher::Placement::{self, Halves, Interleaved, LastApart};
use super::launcher::{self, Launcher};
use super::mpi::{LIBRARIES, Library};
use super::table::{Label, Verdict};
use crate::setup::Source::{self, Conda, Debian};

/// Leaves each node its way to the launcher, and none to the other node.
const ISOLATE: &str =
    r#"for port in v1 v2; do bridge link set dev $port isolated on || exit; done; exec "$@""#;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Tcp,
    Ucx(Source),
    Mpi(Library),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Check {
    /// The body also has to report this layout and link, and heat has to draw what it does on one node.
    Run(Case),
    /// A case of `across` in tests/mpi.rs, where the program initializes MPI and the link is not forced.
    Beside(&'static str),
    /// tests/across.rs with these variables, in which each rank's error must have these words.
    Refused { name: &'static str, variables: &'static [&'static str], words: &'static [&'static str] },
}

const DIFFERENT_LINKS: Check = Check::Refused {
    name: "different-settings",
    variables: &["CLUSTER_TEST_LAST_RANK_SETS=link=ucx"],
    words: &["UNICOMM_LINK", "tcp", "ucx"],
};
const UCX_ABSENT: Check = Check::Refused {
    name: "absent",
    variables: &["CLUSTER_TEST_LAST_RANK_SETS=libucp=/nowhere/libucp.so"],
    words: &["/nowhere/libucp.so"],
};
const MPI_ABSENT: Check = Check::Refused {
    name: "absent",
    variables: &["UNICOMM_LIBMPI=/nowhere/libmpi.so"],
    words: &["/nowhere/libmpi.so", "UNICOMM_LIBMPI"],
};
const UNREACHABLE: Check = Check::Refused { name: "unreachable", variables: &[], words: &["10.77.0."] };

#[derive(Debug)]
pub(super) struct Row {
    launcher: Launcher,
    placement: Placement,
    link: Link,
    check: Check,
}

/// The subset has the body on every layout, and heat over every link and ABI.
pub(super) fn plan(full: bool) -> Vec<Row> {
    let [open_mpi4, open_mpi5, mpich4, mpich5, standard] = LIBRARIES.map(Link::Mpi);
    let ucx = Link::Ucx(Debian);
    let (hydra, slurm) = (Launcher::Hydra(Debian), Launcher::Slurm("pmix"));
    let mut rows = Vec::new();
    let mut add = |is_quick: bool, launcher: &Launcher, placement, link, checks: &[Check]| {
        let row = |&check| Row { launcher: launcher.clone(), placement, link, check };
        rows.extend(checks.iter().filter(|_| full || is_quick).map(row));
    };
    let endings = ["drop", "error", "abort"].map(|ending| Check::Run(Ending(ending)));
    for link in [Link::Tcp, ucx, Link::Ucx(Conda), open_mpi4, open_mpi5, mpich4, mpich5, standard] {
        let launcher = &match link {
            Link::Tcp => Launcher::OpenMpi(Debian),
            Link::Ucx(_) => hydra.clone(),
            Link::Mpi(library) => library.launcher(),
        };
        for (placement, quick) in [(Interleaved(4), Link::Tcp), (LastApart(4), ucx), (Halves(4), open_mpi4)] {
            add(link == quick, launcher, placement, link, &[Check::Run(Body)]);
        }
        add(link != mpich4, launcher, Interleaved(3), link, &[Check::Run(Heat)]);
        add(
            [Link::Tcp, ucx, open_mpi4].contains(&link),
            launcher,
            Interleaved(4),
            link,
            &[Cg, Bfs, Farm].map(Check::Run),
        );
        add(link == Link::Tcp, launcher, Halves(4), link, &endings);
        if matches!(link, Link::Mpi(_)) {
            add(link == open_mpi4, launcher, Halves(3), link, &["single", "threads"].map(Check::Beside));
            // MPICH 4.0 stops locking before it tells anybody that it is being finalized.
            let cases = ["exit-first", "finalize-first"].map(Check::Beside);
            add(link == mpich5, launcher, Halves(3), link, &cases[..if link == mpich4 { 1 } else { 2 }]);
        }
    }
    add(true, &slurm, Halves(4), Link::Tcp, &[Check::Run(Heat)]);
    add(false, &slurm, Halves(4), Link::Tcp, &[Check::Run(Body)]);
    // Other launchers end the job as soon as one rank exits without finalizing MPI.
    add(true, &slurm, Halves(2), open_mpi4, &[Check::Beside("last-words")]);
    add(false, &slurm, LastApart(4), open_mpi4, &[Check::Run(Body)]);
    add(false, &Launcher::Slurm("pmi2"), Interleaved(4), ucx, &[Check::Run(Body)]);
    for launcher in [Launcher::OpenMpi(Conda), Launcher::Slurm("none"), Launcher::TorchrunVariables] {
        add(launcher == Launcher::OpenMpi(Conda), &launcher, Interleaved(3), Link::Tcp, &[Check::Run(Heat)]);
    }
    for launcher in [&Launcher::OpenMpi(Conda), &Launcher::TorchrunVariables, &hydra, &slurm] {
        add(true, launcher, Halves(6), Link::Tcp, &[Check::Run(Ending("late"))]);
    }
    for link in [Link::Tcp, ucx, mpich4] {
        add(true, &hydra, Halves(4), link, &[Check::Run(Ending("unsent"))]);
    }
    add(true, &hydra, Halves(4), Link::Tcp, &[DIFFERENT_LINKS]);
    add(true, &hydra, Halves(2), Link::Tcp, &[UNREACHABLE]);
    add(true, &hydra, Halves(4), ucx, &[UCX_ABSENT]);
    add(true, &hydra, Halves(2), mpich4, &[MPI_ABSENT]);
    rows
}

impl Link {
    fn setting(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Ucx(_) => "ucx",
            Self::Mpi(_) => "mpi",
        }
    }
}

impl Row {
    pub(super) fn label(&self) -> Label {
        let link = match self.link {
            Link::Mpi(library) => library.name(),
            Link::Ucx(Conda) => "ucx-conda",
            link => link.setting(),
        };
        let check = match self.check {
            Check::Run(case) => case.name(),
            Check::Beside(name) | Check::Refused { name, .. } => name.to_owned(),
        };
        [self.launcher.name(), self.placement.label(), format!("across-{link}-{check}")]
    }

    fn judge(&self, status: ExitStatus, output: &str) -> Result<(), String> {
        let (ranks, nodes) = self.placement.counts().unwrap_or_default();
        let printed =
            |text: &str| output.contains(text).then_some(()).ok_or(format!("{text:?} was not printed"));
        match self.check {
            Check::Run(Body) => {
                Body.judge(status, output, ranks, nodes)?;
                let hosts = self.placement.hosts();
                let first: Vec<_> = (0..ranks).filter(|&rank| hosts[rank] == hosts[0]).collect();
                printed(&format!(
                    "2 nodes, the first with the ranks {first:?}, over {}",
                    self.link.setting()
                ))?;
                let Link::Mpi(library) = self.link else { return Ok(()) };
                printed(&format!("with the {} ABI", library.abi()))
            }
            Check::Run(case) => case.judge(status, output, ranks, nodes),
            // Launchers fail a job whose ranks do not finalize MPI, each in its own way.
            Check::Beside("exit-first" | "last-words") => {
                printed("passed: rank")?;
                let crash = ["Segmentation", "Aborted", "signal 6", "signal 11", "panicked", "Assertion"];
                crash
                    .iter()
                    .find(|sign| output.contains(**sign))
                    .map_or(Ok(()), |sign| Err(format!("{sign:?} was printed")))
            }
            Check::Beside(_) => Ending("drop").judge(status, output, ranks, nodes),
            Check::Refused { words, .. } => (0..ranks).try_for_each(|rank| {
                let start = format!("refused: rank {rank}: ");
                let error = output.lines().find_map(|line| Some(line.split_once(&start)?.1));
                let error = error.ok_or(format!("rank {rank} reported no error"))?;
                let missing = words.iter().find(|word| !error.contains(**word));
                missing.map_or(Ok(()), |word| Err(format!("the error of rank {rank} lacks {word:?}")))
            }),
        }
    }
}

impl Tester<'_> {
    pub(super) fn across(&self, row: &Row, label: &Label) -> Result<Verdict> {
        if let Some(skip) = row.launcher.obstacle(row.placement)? {
            return Ok(Verdict::Skipped(skip));
        }
        let (mut words, mut agents) = (row.launcher.surroundings(row.placement), Vec::new());
        if row.check == UNREACHABLE {
            words.extend(["sh", "-c", ISOLATE, "isolate"].map(str::to_owned));
        }
        words.extend(row.launcher.words(row.placement, &self.programs.unicomm, &mut agents)?);
        words.extend(["env", launcher::UCX_OVER_TCP].map(str::to_owned));
        if !matches!(row.check, Check::Beside(_)) {
            words.push(format!("UNICOMM_LINK={}", row.link.setting()));
        }
        if row.link == Link::Ucx(Conda) {
            let file = crate::workspace::environment("ompi5")?.join("lib/libucp.so.0");
            if !file.is_file() {
                return Ok(Verdict::Skipped(launcher::absent(&file, Conda)));
            }
            words.push(format!("UNICOMM_LIBUCP={}", file.display()));
        }
        if let Link::Mpi(library) = row.link {
            let (file, _, source) = library.files()?;
            if !file.is_file() {
                return Ok(Verdict::Skipped(launcher::absent(&file, source)));
            }
            words.push(format!("CLUSTER_TEST_LIBMPI={}", file.display()));
            words
                .extend((library == Library::Standard).then(|| format!("UNICOMM_LIBMPI={}", file.display())));
        }

        let ranks = row.placement.counts().unwrap_or_default().0;
        words.extend(match row.check {
            Check::Run(case) => case.words(&self.programs, ranks, 0),
            Check::Beside(case) => {
                super::case::test(format!("CLUSTER_TEST_CASE={case}"), &self.programs.beside_mpi, "across")
            }
            Check::Refused { variables, .. } => {
                let test = super::case::test(
                    format!("CLUSTER_TEST_RANKS={ranks}"),
                    &self.programs.across,
                    "launched",
                );
                variables.iter().map(|&variable| variable.to_owned()).chain(test).collect()
            }
        });
        let expected =
            (row.check == Check::Run(Heat)).then(|| self.picture_on_one_node(ranks)).transpose()?;
        let deadline = if let Check::Run(case) = row.check { case } else { Heat }.deadline();
        self.observe(&words, deadline, label, |status, output| {
            row.judge(status, output)?;
            let is_alike = expected.is_none() || fs::read(self.programs.picture()).ok() == expected;
            is_alike.then_some(()).ok_or("the picture is not the one from one node".to_owned())
        })
    }

    /// It leaves no file behind, so that the next run has to draw its own.
    fn picture_on_one_node(&self, ranks: usize) -> Result<Vec<u8>> {
        let mut command = Command::new("env");
        command.args(["UNICOMM_BOOTSTRAP=local", &format!("UNICOMM_RANKS={ranks}")]);
        crate::process::stdout_within(command.args(Heat.words(&self.programs, ranks, 0)), Heat.deadline())?;
        let picture = fs::read(self.programs.picture()).context("heat drew nothing on one node")?;
        fs::remove_file(self.programs.picture())?;
        Ok(picture)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn the_body_passes_only_on_the_layout_and_link_of_its_row() {
        let row = Row {
            launcher: Launcher::Run,
            placement: LastApart(4),
            link: Link::Ucx(Debian),
            check: Check::Run(Body),
        };
        let passes = |layout: &str| {
            let output =
                format!("2 nodes, the first with the ranks {layout}\nevery case passed on 4 ranks\n");
            row.judge(ExitStatus::from_raw(0), &output).is_ok()
        };
        assert!(passes("[0, 1, 2], over ucx"));
        assert!(!passes("[0, 1], over ucx") && !passes("[0, 1, 2], over tcp"));
    }
}

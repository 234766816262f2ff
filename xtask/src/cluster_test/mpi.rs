//! The rows that use a real libmpi, in each of its ABIs.

use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;

use super::Tester;
use super::case::Case;
use super::launcher::Placement::{self, Halves, Interleaved, OneNode};
use super::launcher::{self, Launcher};
use super::table::{Label, Verdict};
use crate::setup::Source::{self, Conda, Debian};
use crate::{process, workspace};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Library {
    OpenMpi(Source),
    Mpich(Source),
    /// MPICH 5 with the standard ABI.
    Standard,
}

#[derive(Clone, Copy, Debug)]
enum Check {
    /// The tables against mpi.h.
    Header,
    /// A case of comm-mpi's tests/libraries/launched.rs.
    Typed(&'static str),
    /// tests/mpi.rs, in which the program initializes MPI.
    Beside,
    /// An ordinary case with `UNICOMM_BOOTSTRAP=mpi`.
    Through(Case),
    /// The library is not the launcher's, and the error must have these words for the launcher.
    Foreign(&'static str),
}

#[derive(Debug)]
pub(super) struct Row {
    launcher: Launcher,
    placement: Placement,
    library: Library,
    check: Check,
}

pub(super) const LIBRARIES: [Library; 5] = [
    Library::OpenMpi(Debian),
    Library::OpenMpi(Conda),
    Library::Mpich(Debian),
    Library::Mpich(Conda),
    Library::Standard,
];

pub(super) fn plan(full: bool) -> Vec<Row> {
    let mut rows = Vec::new();
    for library in LIBRARIES {
        let mut add = |placement, checks: &[Check]| {
            rows.extend(checks.iter().map(|&check| Row {
                launcher: library.launcher(),
                placement,
                library,
                check,
            }));
        };
        add(OneNode(1), &[Check::Header]);
        if full || library == Library::OpenMpi(Debian) {
            add(OneNode(3), &[Check::Beside]);
        }
        if full || library == Library::Standard {
            add(OneNode(2), &[Check::Typed("api")]);
        }
        if full || library == Library::Mpich(Conda) {
            add(Interleaved(3), &[Check::Typed("link")]);
        }
        if full {
            add(OneNode(2), &["funneled", "stuck", "large"].map(Check::Typed));
            add(OneNode(3), &[Check::Typed("api")]);
            let cases =
                [Case::Heat, Case::Info, Case::Ending("drop"), Case::Ending("error"), Case::Ending("abort")];
            add(OneNode(3), &cases.map(Check::Through));
        }
    }
    let [open_mpi4, open_mpi5, mpich4, mpich5, standard] = LIBRARIES;
    let pairings = [
        (Launcher::OpenMpi(Conda), OneNode(2), open_mpi4, Check::Foreign("mpirun of Open MPI 5")),
        (Launcher::OpenMpi(Debian), OneNode(2), open_mpi5, Check::Foreign("mpirun of Open MPI 4")),
        (Launcher::OpenMpi(Debian), OneNode(2), mpich5, Check::Foreign("mpirun of Open MPI 4")),
        (Launcher::OpenMpi(Conda), OneNode(2), standard, Check::Foreign("mpirun of Open MPI 5")),
        (Launcher::Hydra(Debian), OneNode(2), open_mpi4, Check::Foreign("hydra")),
        (Launcher::Run, OneNode(2), mpich4, Check::Foreign("unicomm's own launcher")),
        (Launcher::TorchrunVariables, OneNode(2), open_mpi4, Check::Foreign("torchrun")),
        (Launcher::Slurm("none"), OneNode(2), mpich4, Check::Foreign("srun with neither")),
        (Launcher::Slurm("pmi2"), OneNode(2), mpich4, Check::Through(Case::Heat)),
        (Launcher::Slurm("pmix"), OneNode(2), open_mpi4, Check::Through(Case::Heat)),
        (Launcher::OpenMpi(Debian), OneNode(2), open_mpi4, Check::Through(Case::Body)),
        (Launcher::OpenMpi(Conda), Halves(2), open_mpi5, Check::Typed("api")),
        (Launcher::Hydra(Conda), Halves(2), mpich5, Check::Through(Case::Info)),
    ];
    let pairings = pairings.into_iter().filter(|_| full);
    rows.extend(pairings.map(|(launcher, placement, library, check)| Row {
        launcher,
        placement,
        library,
        check,
    }));
    rows
}

impl Library {
    pub(super) fn name(self) -> &'static str {
        let index = LIBRARIES.iter().position(|&library| library == self).unwrap_or_default();
        ["openmpi4", "openmpi5", "mpich4", "mpich5", "standard"][index]
    }

    pub(super) fn abi(self) -> &'static str {
        match self {
            Self::OpenMpi(_) => "Open MPI",
            Self::Mpich(_) => "MPICH",
            Self::Standard => "standard",
        }
    }

    pub(super) fn launcher(self) -> Launcher {
        match self {
            Self::OpenMpi(source) => Launcher::OpenMpi(source),
            Self::Mpich(source) => Launcher::Hydra(source),
            Self::Standard => Launcher::Hydra(Conda),
        }
    }

    /// The library, its compiler wrapper, and where they come from.
    pub(super) fn files(self) -> Result<(PathBuf, PathBuf, Source)> {
        let debian = |library: &str, wrapper: &str| {
            let directory = PathBuf::from(format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
            (directory.join(library), process::find(wrapper).unwrap_or_else(|| wrapper.into()), Debian)
        };
        let conda = |name, library: &str, wrapper: &str| {
            let prefix = workspace::environment(name)?;
            anyhow::Ok((prefix.join("lib").join(library), prefix.join("bin").join(wrapper), Conda))
        };
        match self {
            Self::OpenMpi(Debian) => Ok(debian("libmpi.so.40", "mpicc.openmpi")),
            Self::Mpich(Debian) => Ok(debian("libmpich.so.12", "mpicc.mpich")),
            Self::OpenMpi(Conda) => conda("ompi5", "libmpi.so.40", "mpicc"),
            Self::Mpich(Conda) => conda("mpich5", "libmpi.so.12", "mpicc"),
            Self::Standard => conda("mpich5", "libmpi_abi.so.1", "mpicc_abi"),
        }
    }
}

impl Row {
    pub(super) fn label(&self) -> Label {
        let check = match self.check {
            Check::Header => {
                return ["none", "", &format!("libmpi-{}-header", self.library.name())].map(str::to_owned);
            }
            Check::Typed(case) => case.to_owned(),
            Check::Beside => "beside".to_owned(),
            Check::Through(case) => case.name(),
            Check::Foreign(_) => "refused".to_owned(),
        };
        [self.launcher.name(), self.placement.label(), format!("libmpi-{}-{check}", self.library.name())]
    }

    fn judge(&self, status: ExitStatus, output: &str, library: &Path) -> Result<(), String> {
        let ((ranks, nodes), abi) = (self.placement.counts().unwrap_or_default(), self.library.abi());
        let path = library.canonicalize().unwrap_or_default().display().to_string();
        let (succeeds, expected) = match self.check {
            Check::Through(Case::Info) => {
                Case::Info.judge(status, output, ranks, nodes)?;
                (true, vec![format!("MPI: {path}"), format!("with the {abi} ABI"), "Job mpi-".to_owned()])
            }
            Check::Through(case) => return case.judge(status, output, ranks, nodes),
            Check::Header => (true, vec![format!("the header has the {abi} ABI")]),
            Check::Typed("stuck") => (false, vec!["MPI still holds a message's buffer".to_owned()]),
            Check::Typed(_) | Check::Beside => (
                true,
                (0..ranks).map(|rank| format!("passed: rank {rank} of {ranks} with the {abi} ABI")).collect(),
            ),
            Check::Foreign(launcher) => {
                (false, vec![format!("does not belong to the launcher: {launcher}"), path])
            }
        };
        if status.success() != succeeds {
            return Err(format!("it ended with {status}"));
        }
        expected
            .iter()
            .find(|text| !output.contains(*text))
            .map_or(Ok(()), |text| Err(format!("{text:?} was not printed")))
    }
}

impl Tester<'_> {
    pub(super) fn with_mpi(&self, row: &Row, label: &Label) -> Result<Verdict> {
        let (library, wrapper, source) = row.library.files()?;
        let is_header = matches!(row.check, Check::Header);
        let needed = if is_header { &wrapper } else { &library };
        if !needed.is_file() {
            return Ok(Verdict::Skipped(launcher::absent(needed, source)));
        }
        let (mut words, mut agents) = (Vec::new(), Vec::new());
        if !is_header {
            if let Some(skip) = row.launcher.obstacle(row.placement)? {
                return Ok(Verdict::Skipped(skip));
            }
            words.extend(row.launcher.surroundings(row.placement));
            words.extend(row.launcher.words(row.placement, &self.programs.unicomm, &mut agents)?);
        }

        let set = |name: &str, path: &Path| format!("{name}={}", path.display());
        let test = |program: &Path, name: &str| {
            [&program.to_string_lossy(), "--exact", name, "--nocapture"].map(str::to_owned)
        };
        let through = |case: Case| {
            let ranks = row.placement.counts().unwrap_or_default().0;
            [vec!["UNICOMM_BOOTSTRAP=mpi".to_owned()], case.words(&self.programs, ranks, 0)].concat()
        };
        words.push("env".to_owned());
        words.extend(
            row.placement.counts().filter(|counts| counts.1 > 1).map(|_| launcher::UCX_OVER_TCP.to_owned()),
        );
        // Elsewhere the ranks have to find the launcher's library for themselves.
        if matches!(row.check, Check::Foreign(_))
            || row.library == Library::Standard && !matches!(row.check, Check::Beside)
        {
            words.push(set("UNICOMM_LIBMPI", &library));
        }
        match row.check {
            Check::Header => {
                words.extend([
                    "OMPI_CC=cc".to_owned(),
                    "MPICH_CC=cc".to_owned(),
                    set("CLUSTER_TEST_MPICC", &wrapper),
                ]);
                words.push(set("LD_LIBRARY_PATH", library.parent().unwrap_or(&library)));
                words.extend(test(&self.programs.typed_mpi, "headers::agree_with_the_tables"));
            }
            Check::Typed(case) => {
                words.extend((case == "stuck").then(|| "UNICOMM_TIMEOUT=1s".to_owned()));
                words.push(format!("CLUSTER_TEST_CASE={case}"));
                words.extend(test(&self.programs.typed_mpi, "launched::rank"));
            }
            Check::Beside => {
                words.push(set("CLUSTER_TEST_LIBMPI", &library));
                words.extend(test(&self.programs.beside_mpi, "launched"));
            }
            Check::Through(case) => words.extend(through(case)),
            Check::Foreign(_) => words.extend(through(Case::Heat)),
        }
        let is_long = matches!(row.check, Check::Typed("large" | "api") | Check::Through(Case::Body));
        let deadline = Duration::from_secs(if is_long { 600 } else { 120 });
        self.observe(&words, deadline, label, |status, output| row.judge(status, output, &library))
    }
}

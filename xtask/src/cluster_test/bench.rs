//! The rows that run `unicomm bench`, and read the JSON that it writes.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Tester;
use super::launcher::Placement::{self, Halves, Interleaved, OneNode};
use super::launcher::{self, Launcher};
use super::mpi::{LIBRARIES, Library};
use super::table::{Label, Verdict};
use crate::process;
use crate::setup::Source::Debian;

/// How many operations there are, and how many of them MPI has.
const OPERATIONS: (usize, usize) = (29, 18);

/// A libmpi that is the real one, except that rank 1 gets one wrong bit from an all-to-all.
const FAULTY_LIBRARY: &str = "#include <mpi.h>
int MPI_Alltoall(const void *from, int count, MPI_Datatype type, void *into, int each, MPI_Datatype each_type,
                 MPI_Comm comm) {
    int rank, code = PMPI_Alltoall(from, count, type, into, each, each_type, comm);
    PMPI_Comm_rank(comm, &rank);
    if (rank == 1) ((char *)into)[each - 1] ^= 1;
    return code;
}
";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Check {
    Alone,
    Against(Library),
    /// Every rank must fail, and no file appear.
    WrongResult(Library),
}

#[derive(Debug)]
pub(super) struct Row {
    launcher: Launcher,
    placement: Placement,
    link: Option<&'static str>,
    check: Check,
}

/// MPICH spins when ranks outnumber cores, so it gets only two.
pub(super) fn plan(full: bool) -> Vec<Row> {
    let [open_mpi4, open_mpi5, mpich4, mpich5, standard] = LIBRARIES;
    let against =
        |library: Library, placement, link| (library.launcher(), placement, link, Check::Against(library));
    let quick = [
        against(open_mpi4, Halves(3), Some("tcp")),
        against(mpich4, OneNode(2), None),
        (open_mpi4.launcher(), OneNode(2), None, Check::WrongResult(open_mpi4)),
        (Launcher::Slurm("pmi2"), Halves(3), Some("tcp"), Check::Alone),
    ];
    let rest = [
        against(open_mpi5, OneNode(3), None),
        against(mpich4, Halves(2), Some("tcp")),
        against(mpich5, Halves(2), Some("tcp")),
        against(standard, OneNode(2), None),
        against(open_mpi4, Halves(2), Some("mpi")),
        (Launcher::Slurm("pmix"), Halves(2), Some("tcp"), Check::Against(open_mpi4)),
        (Launcher::Hydra(Debian), Interleaved(4), Some("ucx"), Check::Alone),
        (Launcher::Run, Halves(4), Some("tcp"), Check::Alone),
        (Launcher::TorchrunVariables, OneNode(3), None, Check::Alone),
    ];
    let rows = quick.into_iter().chain(rest.into_iter().filter(|_| full));
    rows.map(|(launcher, placement, link, check)| Row { launcher, placement, link, check }).collect()
}

impl Row {
    pub(super) fn label(&self) -> Label {
        let link = self.link.map(|link| format!("-{link}")).unwrap_or_default();
        let check = match self.check {
            Check::Alone => String::new(),
            Check::Against(library) => format!("-against-{}", library.name()),
            Check::WrongResult(_) => "-wrong-result".to_owned(),
        };
        [self.launcher.name(), self.placement.label(), format!("bench{link}{check}")]
    }

    fn judge(&self, status: ExitStatus, output: &str, file: &Path, library: Option<&Path>) -> Result<()> {
        let hosts = self.placement.hosts();
        if let Check::WrongResult(_) = self.check {
            let complaint = "MPI gave a wrong result in alltoall 1001 B on rank 1: byte 1000 from rank 0";
            ensure!(output.contains(complaint), "{complaint:?} was not printed");
            ensure!(output.matches("ended with status 1").count() == hosts.len(), "not every rank failed");
            ensure!(!file.exists(), "it wrote results");
            return Ok(());
        }
        ensure!(status.success(), "it ended with {status}");
        ensure!(output.matches("bandwidth").count() == 1, "the table was not printed once");
        let record: Value = serde_json::from_slice(&fs::read(file).context("it wrote no results")?)?;
        let count = |name: &str| {
            let results = record["results"].as_array().into_iter().flatten();
            let mut operations: Vec<_> =
                results.filter(|it| it["library"] == name).map(|it| &it["operation"]).collect();
            operations.dedup();
            operations.len()
        };
        let first_node: Vec<_> = (0..hosts.len()).filter(|&rank| hosts[rank] == hosts[0]).collect();
        let partner = hosts.iter().position(|host| *host != hosts[0]).unwrap_or(1);
        let found = json!([
            record["nodes"][0]["ranks"],
            record["pair"],
            record["link"]["name"],
            record["libraries"][1]["path"],
            count("unicomm"),
            count("mpi")
        ]);
        let path = library.map(Path::canonicalize).transpose()?;
        let expected = json!([
            first_node,
            [0, partner],
            self.link,
            path,
            OPERATIONS.0,
            library.map_or(0, |_| OPERATIONS.1)
        ]);
        ensure!(
            found == expected,
            "the layout, pair, link, library and operations are {found}, not {expected}"
        );
        Ok(())
    }
}

impl Tester<'_> {
    pub(super) fn bench(&self, row: &Row, label: &Label) -> Result<Verdict> {
        if let Some(skip) = row.launcher.obstacle(row.placement)? {
            return Ok(Verdict::Skipped(skip));
        }
        let (mut words, mut agents) = (row.launcher.surroundings(row.placement), Vec::new());
        words.extend(row.launcher.words(row.placement, &self.programs.unicomm, &mut agents)?);
        words.push("env".to_owned());
        words.extend(
            row.link
                .into_iter()
                .flat_map(|link| [launcher::UCX_OVER_TCP.to_owned(), format!("UNICOMM_LINK={link}")]),
        );

        let mut expected_library = None;
        if let Check::Against(library) | Check::WrongResult(library) = row.check {
            let (file, wrapper, source) = library.files()?;
            let is_faulty = row.check == Check::WrongResult(library);
            let needed = if is_faulty { &wrapper } else { &file };
            if !needed.is_file() {
                return Ok(Verdict::Skipped(launcher::absent(needed, source)));
            }
            if is_faulty {
                let [code, faulty] = ["faulty.c", "faulty.so"].map(|name| self.programs.scratch.join(name));
                fs::write(&code, FAULTY_LIBRARY)?;
                process::stdout(
                    Command::new(wrapper).args(["-shared", "-fPIC", "-o"]).args([&faulty, &code]),
                )?;
                words.push(format!("UNICOMM_LIBMPI={}", faulty.display()));
                // The launcher would kill the others once one rank has failed.
                words.extend(["sh", "-c", r#""$@"; echo ended with status $?"#, "rank"].map(str::to_owned));
            } else if library == Library::Standard {
                words.push(format!("UNICOMM_LIBMPI={}", file.display()));
            }
            expected_library = Some(file);
        }

        let file = self.programs.scratch.join("bench.json");
        _ = fs::remove_file(&file);
        let [program, path] = [&self.programs.unicomm, &file].map(|path| path.to_string_lossy());
        words.extend(
            [&program, "bench", "--sizes", "1001", "--time", "0", "--json", &path].map(str::to_owned),
        );
        words.extend(expected_library.as_ref().map(|_| "--against=mpi".to_owned()));
        self.observe(&words, Duration::from_secs(120), label, |status, output| {
            row.judge(status, output, &file, expected_library.as_deref())
                .map_err(|error| format!("{error:#}"))
        })
    }
}

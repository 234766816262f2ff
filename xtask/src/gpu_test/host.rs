//! The rows that time the host's collectives with `unicomm bench`, beside an MPI and beside Gloo.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::report::Figures;
use super::rows::Row;
use super::step::Step;
use crate::process;

/// The most come first, since a machine with that many cores is the hardest to come by.
const RANKS: [usize; 4] = [16, 8, 4, 2];

/// Those that all three libraries have.
const OPERATIONS: &str = "barrier,broadcast,allreduce,allgather,alltoall";

/// They let Open MPI 4 and 5 run as root and with more ranks than cores. Other launchers ignore them.
const FOR_OPEN_MPI: &[(&str, &str)] = &[
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
];

/// The run beside an MPI that may not read other processes' memory.
const WITHOUT_CMA: &str = "mpi-without-cma";

/// The file, in the steps' directory, to which one of a row's runs writes its results.
fn file_of(run: &str, ranks: usize) -> String {
    format!("{run}-{ranks}.json")
}

pub(super) fn rows(programs: &Path, is_quick: bool) -> impl Iterator<Item = Row> {
    let packed = Some(programs.join("mpi/bin/mpiexec")).filter(|launcher| launcher.is_file());
    let (mpiexec, python) = (packed.or_else(|| process::find("mpiexec")), process::find("python3"));
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let (unicomm, seconds) = (programs.join("unicomm"), if is_quick { "0.2" } else { "4" });
    let row = move |ranks: usize| {
        let (count, ours) = (ranks.to_string(), file_of("alone", ranks));
        let bench = |launcher: Step, json: &str| {
            let step = launcher.with([OsStr::new("-n"), count.as_ref(), unicomm.as_ref()]);
            step.with(["bench", OPERATIONS, "--time", seconds, "--json", json])
                .with(is_quick.then_some("--sizes=8,4k"))
        };
        let alone = bench(Step::new("unicomm", &unicomm).with(["run"]), &ours);

        let mut mpi = Step::new("beside MPI", mpiexec.clone().unwrap_or_default()).setting(FOR_OPEN_MPI);
        mpi.obstacle = mpiexec.is_none().then_some("no mpiexec was found or packed");
        // Open MPI counts cores and not their threads, and would yield in its waits although each rank has a CPU.
        mpi.variables.extend((ranks <= cpus).then_some(("OMPI_MCA_mpi_yield_when_idle", "0")));
        let against = |run| bench(mpi.clone(), &file_of(run, ranks)).with(["--against", "mpi"]);
        // MPICH aborts where the kernel refuses that call, and is slower without it where that is allowed.
        let retry = against(WITHOUT_CMA).setting(&[("MPIR_CVAR_CH4_CMA_ENABLE", "0")]);
        let mpi = Step { retry: Some(("process_vm_readv", retry.into())), ..against("mpi") };

        let mut gloo = Step::new("Gloo", python.clone().unwrap_or_default()).with([programs.join("gloo.py")]);
        gloo.obstacle = python.is_none().then_some("python3 was not found");
        let gloo = gloo.with([&*count, seconds, &ours, &file_of("gloo", ranks)]);

        let about = format!("the speed of the host's collectives on {ranks} ranks, beside MPI and Gloo");
        Row {
            host_ranks: Some(ranks),
            ..Row::new(&format!("host-{ranks}"), &about, 25, vec![alone, mpi, gloo])
        }
    };
    RANKS.into_iter().map(row)
}

/// A table of all that the runs have written. The fullest record of `unicomm bench` is copied to `out`.
pub(super) fn figures(ranks: usize, directory: &Path, out: &Path) -> Result<Figures> {
    let path_of = |run: &str| directory.join(file_of(run, ranks));
    let has_cma = !path_of(WITHOUT_CMA).exists();
    let paths = ["alone", if has_cma { "mpi" } else { WITHOUT_CMA }, "gloo"].map(path_of);
    let read = |path| fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let [alone, mpi, gloo]: [Value; 3] = paths.each_ref().map(|path| read(path).unwrap_or_default());
    let (record, path) = if mpi.is_null() { (&alone, &paths[0]) } else { (&mpi, &paths[1]) };
    if record.is_null() {
        return Ok(Figures::default());
    }
    fs::copy(path, out.join(format!("host-{ranks}.json")))?;

    let mut cases: Vec<_> = results(record).map(|it| (&it["operation"], &it["bytes"])).collect();
    cases.dedup();
    let line = |case: (&Value, &Value)| {
        // Of two placements, the one that the run saw most of.
        let seconds = |record: &Value, library: &str| {
            let all = results(record)
                .filter(|it| (&it["operation"], &it["bytes"]) == case && it["library"] == library);
            all.max_by_key(|it| it["batches"].as_u64())?["median_seconds"].as_f64()
        };
        let (ours, beside_mpi) = (seconds(&alone, "unicomm"), seconds(&mpi, "unicomm"));
        let cells = [
            (ours, None),
            (beside_mpi, None),
            (seconds(&mpi, "mpi"), beside_mpi),
            (seconds(&gloo, "gloo"), ours),
        ];
        format!("| {} | {} | {} |", case.0.as_str().unwrap_or_default(), case.1, cells.map(cell).join(" | "))
    };
    let version = |record: &Value, at: usize| Some(record["libraries"][at]["version"].as_str()?.to_owned());
    let of_mpi = version(&mpi, 1).map(|name| if has_cma { name } else { name + " without process_vm_readv" });
    let peers = [of_mpi, version(&gloo, 0)].into_iter().flatten().map(|name| format!("; {name}"));
    let node = &record["nodes"][0];
    Ok(Figures {
        title: format!(
            "host-{ranks}: {ranks} ranks on {} CPUs of {}{}. Microseconds, and in brackets the time over unicomm's.",
            node["allowed_cpus"],
            node["cpu"].as_str().unwrap_or("an unknown processor"),
            peers.collect::<String>(),
        ),
        columns: &["Operation", "Bytes", "unicomm", "unicomm under mpiexec", "MPI", "Gloo"],
        lines: cases.into_iter().map(line).collect(),
    })
}

pub(super) fn results(record: &Value) -> impl Iterator<Item = &Value> {
    record["results"].as_array().into_iter().flatten()
}

pub(super) fn cell((seconds, ours): (Option<f64>, Option<f64>)) -> String {
    let Some(seconds) = seconds else { return "-".to_owned() };
    let ratio = ours.map(|ours| format!(" ({:.2})", seconds / ours)).unwrap_or_default();
    format!("{:.*}{ratio}", if seconds < 1e-4 { 2 } else { 0 }, seconds * 1e6)
}

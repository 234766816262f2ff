//! Finds out what a run is made on: its machines, its libraries and its settings.

use std::collections::BTreeSet;
use std::time::UNIX_EPOCH;

use comm_backend::ReadSettings;
use comm_cli::timing::allowed_cores;
use comm_core::internal::{Origin, Settings};
use unicomm::Result;

use super::arguments::Device;
use super::job::Job;
use super::plan::Plan;
use super::record::{FORMAT, Gpu, Library, MPI, Node, Record, UNICOMM, VERSION};
use crate::machine;

/// A record with no results yet. Only rank 0's has the nodes. Collective.
pub(super) fn describe(job: &Job, plan: &Plan) -> Result<Record> {
    let settings = Settings::from_env()?;
    let unicomm =
        Library { name: UNICOMM.to_owned(), version: Some(env!("CARGO_PKG_VERSION").to_owned()), path: None };
    let mpi = job.world.mpi().map(|mpi| Library {
        name: MPI.to_owned(),
        version: Some(mpi.communicator().library_version().to_owned()),
        path: Some(mpi.path().display().to_string()),
    });
    let changed = settings.entries().filter(|entry| entry.origin != Origin::Default);
    Ok(Record {
        format: FORMAT.to_owned(),
        version: VERSION,
        start_unix_seconds: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        device: if plan.device == Device::Gpu { "gpu" } else { "host" }.to_owned(),
        optimized: !cfg!(debug_assertions),
        libraries: [unicomm].into_iter().chain(mpi).collect(),
        nodes: nodes(job, &settings)?,
        link: job.world.team.topology().link().map(|name| link(name, &settings)),
        pair: plan.pair,
        settings: changed.map(|entry| (entry.name.to_owned(), entry.value)).collect(),
        results: Vec::new(),
    })
}

/// A survey finds the library that the link has loaded.
fn link(name: &str, settings: &Settings) -> Library {
    let (version, path) = match name {
        "ucx" => {
            let survey = comm_net::internal::survey_ucx(settings);
            (survey.version, survey.path)
        }
        "mpi" => {
            let survey = comm_mpi::internal::survey(settings);
            (survey.version, survey.path)
        }
        _ => (None, None),
    };
    Library { name: name.to_owned(), version, path: path.map(|path| path.display().to_string()) }
}

fn nodes(job: &Job, settings: &Settings) -> Result<Vec<Node>> {
    let world = &job.world.team;
    let gpu = job.world.gpu.as_ref().map(|on| on.gpu().device()).map(|device| -> Result<_> {
        let driver = comm_gpu::internal::driver(device.vendor(), settings)?;
        Ok(Gpu {
            rank: world.rank(),
            name: device.info().name.clone(),
            uuid: format!("{:032x}", u128::from_be_bytes(device.info().uuid)),
            driver: format!("{} {}", device.vendor(), driver.version()),
        })
    });
    let own = Node {
        host: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        system: machine::system(),
        cpu: machine::cpu_model(),
        allowed_cpus: 0,
        ranks: vec![world.rank()],
        gpus: gpu.transpose()?.into_iter().collect(),
    };
    let own = (own, BTreeSet::from_iter(allowed_cores()?));
    if world.rank() != 0 {
        return job.tell_first(&own).map(|()| Vec::new());
    }

    let mut own = Some(own);
    let mut of = |rank| own.take_if(|_| rank == 0).map_or_else(|| job.hear(rank), Ok);
    let node = |number| {
        let ranks = world.topology().ranks_on(number);
        let (mut node, mut cpus) = of(ranks[0])?;
        for &rank in &ranks[1..] {
            let (other, other_cpus) = of(rank)?;
            node.gpus.extend(other.gpus);
            cpus.extend(other_cpus);
        }
        Ok(Node { allowed_cpus: cpus.len(), ranks: ranks.to_vec(), ..node })
    };
    (0..world.topology().node_count()).map(node).collect()
}

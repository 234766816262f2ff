//! Starts the job and its pair, and lets the ranks agree on whether a step has failed.

use comm_backend::ReadSettings;
use comm_cli::timing::{OnGpu, Timer};
use comm_core::internal::Settings;
use comm_mpi::internal::Direct;
use comm_mpi::{Communicator, ThreadLevel};
use serde::Serialize;
use serde::de::DeserializeOwned;
use unicomm::{Config, Error, LinkChoice, Op, Result, Team};

use super::arguments::{Arguments, Device};
use super::plan::Plan;

const HOW_TO_LAUNCH: &str = "start the ranks with the MPI library's own launcher, as in `mpiexec -n 2 unicomm \
                             bench --against mpi` or `srun --mpi=pmix -n 2 unicomm bench --against mpi`; \
                             UNICOMM_LIBMPI names the library if it is not found";

pub(super) enum Failure {
    /// Every rank knows of it, and the job can still end in good order.
    Everywhere(String),
    /// The others learn of it by losing this rank.
    Here(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Here(error)
    }
}

/// The ranks that run a case, as each library knows them.
pub(super) struct Group {
    pub(super) team: Team,
    mpi: Option<Communicator>,
    pub(super) gpu: Option<OnGpu>,
}

pub(super) struct Job {
    pub(super) world: Group,
    /// The pair, or on other ranks the rest. Absent if the world serves as the pair.
    part: Option<Group>,
}

impl Group {
    pub(super) fn mpi(&self) -> Option<Direct<'_>> {
        // SAFETY: the main thread has initialized MPI and makes every call, and MPI is finalized with the last
        // group. `require_same` has shown that the ranks time the same cases.
        self.mpi.as_ref().map(|communicator| unsafe { Direct::new(communicator) })
    }

    fn finalize(self) -> Result<()> {
        self.gpu.map_or(Ok(()), OnGpu::finalize)?;
        self.team.finalize()?;
        self.mpi.map_or(Ok(()), Communicator::finalize)
    }
}

impl Job {
    pub(super) fn start(arguments: &Arguments) -> Result<Self, String> {
        let settings = Settings::from_env().map_err(|error| error.to_string())?;
        let mpi = arguments.against.map(|_| start_mpi(&settings)).transpose();
        let mpi = mpi.map_err(|reason| {
            format!("--against mpi cannot start MPI: {reason}\nTo compare, {HOW_TO_LAUNCH}")
        })?;
        let team = mpi.as_ref().map_or_else(unicomm::init, |mpi| Config::new().init_with_mpi(mpi));
        Ok(Self {
            world: Group { team: team.map_err(|error| error.to_string())?, mpi, gpu: None },
            part: None,
        })
    }

    pub(super) fn require_same(&self, arguments: &Arguments) -> Result<(), Failure> {
        let (mine, me) = (arguments.shared(), self.world.team.rank());
        let is_same = self.text_of(0, &mine)? == mine;
        self.agree(is_same.then_some(()).ok_or(format!("rank {me} was given other arguments than rank 0")))
    }

    /// Makes the pair, and opens the GPUs.
    pub(super) fn arrange(&mut self, plan: &Plan) -> Result<(), Failure> {
        let Group { team, mpi, .. } = &self.world;
        let position = plan.pair.and_then(|pair| pair.iter().position(|&rank| rank == team.rank()));
        if plan.pair.is_some() && team.size() > 2 {
            let (color, key) = position.map_or((1, 0), |position| (0, position));
            let mpi = mpi.as_ref().map(|mpi| mpi.split(color, key)).transpose()?;
            self.part = Some(Group { team: team.split(color, key)?, mpi, gpu: None });
        }
        if plan.device == Device::Gpu {
            let open =
                |group: &Group| OnGpu::open(&group.team).map_err(|error| format!("--device gpu: {error}"));
            self.world.gpu = Some(self.agree(open(&self.world))?);
            let gpu = self.agree(self.part.as_ref().filter(|_| position.is_some()).map(open).transpose())?;
            if let Some(part) = &mut self.part {
                part.gpu = gpu;
            }
        }
        Ok(())
    }

    /// The pair's group on its two ranks, unless that is the world.
    pub(super) fn pair(&self, plan: &Plan) -> Option<&Group> {
        self.part.as_ref().filter(|_| plan.pair.is_some_and(|pair| pair.contains(&self.world.team.rank())))
    }

    /// Fails on every rank if the outcome of any is an error, with that of the lowest. Collective.
    pub(super) fn agree<T>(&self, outcome: Result<T, String>) -> Result<T, Failure> {
        let team = &self.world.team;
        let mut first = [if outcome.is_err() { team.rank() } else { team.size() }];
        team.all_reduce(&mut first, Op::Min)?;
        match outcome {
            Ok(value) if first == [team.size()] => Ok(value),
            outcome => Err(Failure::Everywhere(self.text_of(first[0], &outcome.err().unwrap_or_default())?)),
        }
    }

    /// Sends rank 0 a value, which it takes with [`hear`](Self::hear).
    pub(super) fn tell_first(&self, value: &impl Serialize) -> Result<()> {
        self.world.team.send(&serde_json::to_vec(value).expect("it holds only text, numbers and lists"), 0, 0)
    }

    pub(super) fn hear<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        let unreadable =
            |error| Error::mismatch(format!("rank {from} runs another version of unicomm: {error}"));
        serde_json::from_slice(&self.world.team.recv_vec(from, 0)?.0).map_err(unreadable)
    }

    pub(super) fn finalize(self) -> Result<()> {
        self.part.map_or(Ok(()), Group::finalize)?;
        if let Some(mpi) = self.world.mpi().filter(|_| self.world.team.topology().node_count() > 1) {
            mpi.part()?;
            Timer::new(&self.world.team, Some(mpi)).settle()?;
        }
        self.world.finalize()
    }

    /// What `root` passes. Collective.
    fn text_of(&self, root: usize, mine: &str) -> Result<String> {
        let (mut len, mut text) = ([mine.len()], mine.as_bytes().to_vec());
        self.world.team.broadcast(&mut len, root)?;
        text.resize(len[0], 0);
        self.world.team.broadcast(&mut text, root)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }
}

/// MPI runs at the level that `MPI_Init` gives, since it takes locks above that. Only the MPI link needs more.
fn start_mpi(settings: &Settings) -> Result<Communicator, String> {
    let level = if settings.link == LinkChoice::Mpi { ThreadLevel::Multiple } else { ThreadLevel::Single };
    let world = Communicator::world_with_level(level).map_err(|error| error.to_string())?;
    match settings.ranks {
        Some(ranks @ 2..) if world.size() == 1 => {
            Err(format!("UNICOMM_RANKS asks for {ranks} ranks, and MPI has one"))
        }
        _ => Ok(world),
    }
}

//! Teams, and active sets, each of which becomes a team when it is first used.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;

use comm_core::internal::untyped;
use unicomm::{Error, Result, Team};

use crate::failure::Call;
use crate::library::{self, Guarded, Library, Stage};
use crate::setup::THREAD_MULTIPLE;
use crate::thread_state::ThreadState;

/// A `shmem_team_t`. No number is used twice, so a stale one is noticed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct TeamHandle(usize);

pub(crate) const INVALID: TeamHandle = TeamHandle(0);
pub(crate) const WORLD: TeamHandle = TeamHandle(1);
const SHARED: TeamHandle = TeamHandle(2);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct TeamConfig {
    num_contexts: c_int,
}

const NUM_CONTEXTS: i64 = 1;

/// Who takes part in a collective.
#[derive(Clone, Copy)]
pub(crate) enum Members {
    Team(TeamHandle),
    /// `PE_start`, `logPE_stride` and `PE_size`, and the address of `pSync`.
    Set([c_int; 3], usize),
}

/// A team of the core, and what can be asked about it while another thread is in its collective.
pub(crate) struct TeamState {
    /// It is taken only to be finalized.
    team: Guarded<Option<Team>>,
    /// The PE in the world of each member.
    pub(crate) members: Arc<[usize]>,
    rank: usize,
    config: TeamConfig,
}

#[derive(Default)]
pub(crate) struct Teams {
    live: BTreeMap<TeamHandle, Arc<TeamState>>,
    sets: BTreeMap<[c_int; 3], Arc<TeamState>>,
}

impl TeamState {
    pub(crate) fn new(team: Team, config: TeamConfig, thread_level: c_int) -> Self {
        let (members, rank) = (untyped::members_of(&team), team.rank());
        Self { team: Guarded::new(Some(team), thread_level == THREAD_MULTIPLE), members, rank, config }
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, body: impl FnOnce(&Team) -> R) -> R {
        self.team.read(|team| body(team.as_ref().expect("the library is running")))
    }

    pub(crate) fn take(&self) -> Option<Team> {
        self.team.change(Option::take)
    }
}

impl Teams {
    pub(crate) fn new(shared: TeamState) -> Self {
        Self { live: [(SHARED, Arc::new(shared))].into(), sets: BTreeMap::new() }
    }
}

/// Runs `body` on a team, unless it is `SHMEM_TEAM_INVALID`.
#[inline(always)]
pub(crate) fn with<R>(call: Call, team: TeamHandle, body: impl FnOnce(&TeamState) -> R) -> Option<R> {
    with_members(call, Members::Team(team), body)
}

#[inline(always)]
pub(crate) fn with_members<R>(call: Call, members: Members, body: impl FnOnce(&TeamState) -> R) -> Option<R> {
    let found;
    let library = library::running(call);
    Some(body(match members {
        Members::Team(WORLD) => &library.world,
        Members::Set([0, 0, size], _) if size as usize == library.world.members.len() => &library.world,
        Members::Team(INVALID) => return None,
        _ => {
            found = find(call, library, members);
            &found
        }
    }))
}

fn find(call: Call, library: &Library, members: Members) -> Arc<TeamState> {
    match members {
        Members::Team(team) => (library.teams.read(|teams| teams.live.get(&team).cloned()))
            .unwrap_or_else(|| call.fail("the team has been destroyed, or was never made")),
        Members::Set([start, log_stride, size], _) => {
            let set = [start, if size == 1 { 0 } else { log_stride }, size];
            (library.teams.read(|teams| teams.sets.get(&set).cloned()))
                .unwrap_or_else(|| form(call, library, set))
        }
    }
}

#[cold]
fn form(call: Call, library: &Library, set @ [start, log_stride, size]: [c_int; 3]) -> Arc<TeamState> {
    let described =
        format!("the active set with PE_start {start}, logPE_stride {log_stride} and PE_size {size}");
    let (count, pe) = (library.world.members.len(), library.pe as i64);
    let stride = if (0..31).contains(&log_stride) { 1i64 << log_stride } else { 0 };
    let last = i64::from(start) + (i64::from(size) - 1) * stride;
    if start < 0 || size < 1 || stride == 0 || last >= count as i64 {
        call.fail(format_args!("{described} is out of range: the PEs are 0 to {}", count - 1));
    } else if !(start.into()..=last).contains(&pe) || (pe - i64::from(start)) % stride != 0 {
        call.fail(format_args!("this PE is not in {described}"));
    }
    let shape = (start as usize, stride as usize, size as usize);
    let set_parent = library.set_parent.as_ref().unwrap_or(&library.world);
    let team = call.check(set_parent.with(|world| untyped::subset(world, shape, 0)));
    let state = Arc::new(TeamState::new(team, TeamConfig::default(), library.thread_level));
    library.teams.change(|teams| teams.sets.insert(set, state.clone()));
    state
}

pub(crate) fn my_pe(call: Call, team: TeamHandle) -> c_int {
    with(call, team, |state| state.rank as c_int).unwrap_or(-1)
}

pub(crate) fn n_pes(call: Call, team: TeamHandle) -> c_int {
    with(call, team, |state| state.members.len() as c_int).unwrap_or(-1)
}

pub(crate) unsafe fn get_config(call: Call, team: TeamHandle, mask: i64, into: *mut TeamConfig) -> c_int {
    let config = with(call, team, |state| state.config).filter(|_| mask & !NUM_CONTEXTS == 0);
    if let Some(config) = config.filter(|_| mask != 0) {
        // SAFETY: the caller's promise.
        unsafe { call.give(into, config) };
    }
    config.is_none().into()
}

pub(crate) fn translate(call: Call, from: TeamHandle, pe: c_int, to: TeamHandle) -> c_int {
    let in_world = with(call, from, |state| state.members.get(pe as usize).copied()).flatten();
    // The members of every team but the shared one are evenly spaced, so a guess is usually right.
    let position = |members: &[usize], pe: usize| {
        let step = members.get(1).map_or(1, |second| second.abs_diff(members[0]));
        Some(pe.abs_diff(members[0]) / step)
            .filter(|&guess| members.get(guess) == Some(&pe))
            .or_else(|| members.iter().position(|&member| member == pe))
    };
    with(call, to, |state| position(&state.members, in_world?)).flatten().map_or(-1, |rank| rank as c_int)
}

/// A new team's configuration, its mask, and where its handle goes.
type NewTeam = (*const TeamConfig, i64, *mut TeamHandle);

/// Gives out the handle of a new team, or `SHMEM_TEAM_INVALID`.
unsafe fn register(call: Call, team: Option<Team>, (config, mask, into): NewTeam) {
    let library = library::running(call);
    let handle = team.map_or(INVALID, |team| {
        let config = if mask & NUM_CONTEXTS == 0 {
            TeamConfig::default()
        } else {
            call.require("config", config.cast());
            // SAFETY: the caller's promise.
            unsafe { config.read() }
        };
        let (handle, state) =
            (TeamHandle(library::new_handle()), TeamState::new(team, config, library.thread_level));
        library.teams.change(|teams| teams.live.insert(handle, Arc::new(state)));
        handle
    });
    // SAFETY: the caller's promise.
    unsafe { call.give(into, handle) };
}

/// Runs a split, and returns `None` if the parent is invalid or the core has refused on all its members.
fn split<R>(call: Call, parent: TeamHandle, body: impl FnOnce(&Team) -> Result<R>) -> Option<R> {
    let _call = call.enter();
    match with(call, parent, |state| state.with(body))? {
        Err(error @ (Error::OutOfMemory { .. } | Error::InvalidArgument { .. })) => {
            crate::environment::debug(call, &error);
            None
        }
        outcome => Some(call.check(outcome)),
    }
}

pub(crate) unsafe fn split_strided(
    call: Call,
    parent: TeamHandle,
    triplet: [c_int; 3],
    new: NewTeam,
) -> c_int {
    let [start, stride, size] = triplet.map(i64::from);
    let made = split(call, parent, |parent| {
        // What is negative becomes too large, which the core refuses.
        let first = start.min(start + (size - 1) * stride) as usize;
        match parent.split_strided(first, stride.unsigned_abs() as usize, size as usize)? {
            Some(team) if stride < 0 => team.split(0, team.size() - team.rank()).map(Some),
            team => Ok(team),
        }
    });
    let status = made.is_none().into();
    // SAFETY: the caller's promise.
    unsafe { register(call, made.flatten(), new) };
    status
}

pub(crate) unsafe fn split_2d(
    call: Call,
    parent: TeamHandle,
    columns: c_int,
    x: NewTeam,
    y: NewTeam,
) -> c_int {
    let (row, column) = split(call, parent, |parent| parent.split_2d(columns.max(0) as usize)).unzip();
    let status = row.is_none().into();
    // SAFETY: the caller's promise.
    unsafe {
        register(call, row, x);
        register(call, column, y);
    }
    status
}

pub(crate) fn destroy(call: Call, team: TeamHandle) {
    if team == INVALID || !matches!(library::stage(), Stage::Uninitialized | Stage::Running) {
        return;
    } else if team == WORLD || team == SHARED {
        call.fail("a predefined team cannot be destroyed");
    }
    let (thread, _call) = (ThreadState::get(call), call.enter());
    let state = find(call, thread.library, Members::Team(team));
    thread.quiet(call);
    thread.library.teams.change(|teams| teams.live.remove(&team));
    thread.library.contexts.change(|contexts| contexts.remove_those_of(team));
    thread.note_removal();
    call.check(state.take().map_or(Ok(()), Team::finalize));
}

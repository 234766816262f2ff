//! The class `Team`: who may use it when, and the calls that take no array.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};

use comm_core::internal::agreement::Call;
use comm_core::internal::lock;
use comm_core::internal::untyped::{self, TeamRef};
use pyo3::prelude::*;
use unicomm::{Error, Result};

use crate::arguments::natural;
use crate::array::Array;
use crate::error::{Failure, Outcome, Refusal};
use crate::interpreter;

/// Every team of the process. Only a thread with the GIL takes the lock.
static TEAMS: Mutex<Vec<Weak<TeamRef>>> = Mutex::new(Vec::new());

/// In `user`, beside a thread: it is in a function of the program that may use the team.
const LENT: usize = 1;

/// What all teams that come from one start have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub(crate) has_link: bool,
    /// Whether it is a process group of torch, which allows an input that lies in the output, and an output of any shape.
    pub(crate) is_torchs: bool,
}

/// A set of ranks that exchange messages, run collectives and share symmetric memory.
///
/// One thread at a time may use a team; for a second, make a `duplicate`. All ranks must call its collectives in the
/// same order. In a `with` statement it is finalized at the end, or failed by an exception.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Team {
    /// The thread that is in a call, or 0.
    user: AtomicUsize,
    inner: UnsafeCell<Option<(unicomm::Team, Arc<TeamRef>)>>,
    shared: Weak<TeamRef>,
    pub(crate) job: Job,
    /// This rank's number in the team, from 0.
    #[pyo3(get)]
    pub(crate) rank: usize,
    /// The number of ranks in the team.
    #[pyo3(get)]
    pub(crate) size: usize,
}

// SAFETY: only the thread in `user` reaches `inner`, whose team may move between threads.
unsafe impl Sync for Team {}

/// Gives the team back to its earlier user.
struct Claim<'a>(&'a AtomicUsize, usize);

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        // Pairs with the acquire in `claim`.
        self.0.store(self.1, Release);
    }
}

#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u16 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

#[cold]
fn finalized() -> Error {
    Error::unusable("the team has been finalized; make all calls on it before that")
}

impl Team {
    pub(crate) fn new(team: unicomm::Team, job: Job) -> Self {
        let (shared, mut teams) = (Arc::new(TeamRef::of(&team)), lock(&TEAMS));
        teams.retain(|team| team.strong_count() > 0);
        teams.push(Arc::downgrade(&shared));
        let (user, rank, size) = (AtomicUsize::new(0), team.rank(), team.size());
        Self { user, shared: Arc::downgrade(&shared), inner: Some((team, shared)).into(), job, rank, size }
    }

    #[inline]
    fn claim(&self, operation: &'static str) -> Result<Claim<'_>> {
        let me = this_thread();
        // Pairs with the release in `Claim`: this thread sees the team as the last one left it.
        match self.user.compare_exchange(0, me, Acquire, Relaxed) {
            Ok(_) => Ok(Claim(&self.user, 0)),
            Err(user) if user == me | LENT => Ok(Claim(&self.user, self.user.swap(me, Relaxed))),
            Err(user) => Err(Error::invalid(
                operation,
                if user == me {
                    "this thread is inside another call of the team; a signal handler or an operator cannot use it"
                } else {
                    "another thread is using the team; give each thread its own with duplicate(), or hold a lock"
                },
            )),
        }
    }

    /// Runs `body` as [`interpreter::enter`] does, with the team to itself.
    #[inline(always)]
    pub(crate) fn enter<R>(
        &self,
        operation: &'static str,
        (arrays, is_long): (&[Option<Array>], bool),
        body: impl FnOnce(&unicomm::Team) -> Result<R>,
    ) -> Outcome<R> {
        let _claim = self.claim(operation)?;
        // SAFETY: the claim keeps other threads out, and `finalize` takes the team only from an outermost call.
        let (team, _) = unsafe { &*self.inner.get() }.as_ref().ok_or_else(finalized)?;
        interpreter::enter(arrays, is_long || self.job.has_link, || body(team))
    }

    /// [`enter`](Self::enter) for a call whose speed does not matter.
    pub(crate) fn slowly<R>(
        &self,
        operation: &'static str,
        body: impl FnOnce(&unicomm::Team) -> Result<R>,
    ) -> Outcome<R> {
        self.enter(operation, (&[], true), body)
    }

    /// Inside [`enter`](Self::enter): lets `body` use the team on this thread.
    pub(crate) fn lend<R>(&self, body: impl FnOnce() -> R) -> R {
        let _back = Claim(&self.user, self.user.fetch_or(LENT, Relaxed));
        body()
    }

    /// Refuses a collective, so that the other ranks get a mismatch unless they do so too.
    #[cold]
    pub(crate) fn refuse(&self, call: Call, refusal: Refusal) -> Failure {
        self.slowly(call.name(), |team| Ok(untyped::refuse(team, call, refusal.0)))
            .map_or_else(|it| it, Failure::from)
    }

    /// Likewise, for a call that is made of the core's collectives.
    #[cold]
    pub(crate) fn refuse_steps(&self, operation: &str, refusal: Refusal) -> Failure {
        match self.refuse(Call::Broadcast, refusal) {
            Failure::Core(error) => match *error {
                Error::InvalidArgument { detail, .. } => {
                    Error::invalid(crate::interpreter::kept(operation), detail).into()
                }
                error => error.into(),
            },
            failure => failure,
        }
    }

    pub(crate) fn child(&self, team: unicomm::Team) -> Self {
        Self::new(team, self.job)
    }

    fn naturals<const N: usize>(
        &self,
        call: Call,
        values: [(&str, &Bound<'_, PyAny>); N],
    ) -> Outcome<[usize; N]> {
        let mut numbers = [0; N];
        for (number, (name, value)) in numbers.iter_mut().zip(values) {
            *number = natural(value, name).map_err(|refusal| self.refuse(call, refusal))?;
        }
        Ok(numbers)
    }
}

/// Drops something of the core's without the GIL, since that may take a link's lock or join a thread.
pub(crate) fn drop_detached<T: Send>(value: T) {
    Python::attach(|py| py.detach(|| drop(value)));
}

impl Drop for Team {
    fn drop(&mut self) {
        drop_detached(self.inner.get_mut().take());
    }
}

#[pymethods]
impl Team {
    /// How the team's ranks are spread over nodes.
    #[getter]
    fn topology(&self) -> Outcome<Topology> {
        self.slowly("topology", |team| {
            let it = team.topology();
            let ranks = Vec::from_iter((0..it.node_count()).map(|node| it.ranks_on(node).to_vec()));
            Ok(Topology { node: it.node(), node_count: ranks.len(), link: it.link(), ranks })
        })
    }

    /// Makes one team for each `color`, its ranks ordered by `key` and then by their rank here. Collective.
    #[pyo3(signature = (color, key = None), text_signature = "($self, color, key=0)")]
    fn split(&self, color: &Bound<'_, PyAny>, key: Option<&Bound<'_, PyAny>>) -> Outcome<Self> {
        let [color] = self.naturals(Call::Split, [("color", color)])?;
        let key = key.map_or(Ok(0), |key| key.extract::<isize>());
        let key =
            key.map_err(|_| self.refuse(Call::Split, "`key` must be a whole number of 64 bits".into()))?;
        self.slowly("split", |team| team.split(color, key.abs_diff(isize::MIN))).map(|team| self.child(team))
    }

    /// Makes a second team of the same ranks in the same order. Collective.
    fn duplicate(&self) -> Outcome<Self> {
        self.slowly("duplicate", unicomm::Team::duplicate).map(|team| self.child(team))
    }

    /// Makes the team of the ranks on this rank's node. Collective.
    fn split_node(&self) -> Outcome<Self> {
        self.slowly("split_node", unicomm::Team::split_node).map(|team| self.child(team))
    }

    /// Makes the team of the `count` ranks `start`, `start + stride`, and so on. Collective; the others get `None`.
    fn split_strided(
        &self,
        start: &Bound<'_, PyAny>,
        stride: &Bound<'_, PyAny>,
        count: &Bound<'_, PyAny>,
    ) -> Outcome<Option<Self>> {
        let [start, stride, count] =
            self.naturals(Call::SplitStrided, [("start", start), ("stride", stride), ("count", count)])?;
        Ok(self
            .slowly("split_strided", |team| team.split_strided(start, stride, count))?
            .map(|team| self.child(team)))
    }

    /// Lays the ranks out in rows of `columns`, and returns the teams of this rank's row and column. Collective.
    fn split_2d(&self, columns: &Bound<'_, PyAny>) -> Outcome<(Self, Self)> {
        let [columns] = self.naturals(Call::Split2d, [("columns", columns)])?;
        self.slowly("split_2d", |team| team.split_2d(columns))
            .map(|(row, column)| (self.child(row), self.child(column)))
    }

    /// The number that this team's `rank` has in `other`, or `None` if it is not in both.
    fn translate(&self, rank: usize, other: &Self) -> Outcome<Option<usize>> {
        if std::ptr::eq(self, other) {
            return Ok((rank < self.size).then_some(rank));
        }
        let _claim = other.claim("translate")?;
        // SAFETY: as in `enter`.
        let (there, _) = unsafe { &*other.inner.get() }.as_ref().ok_or_else(finalized)?;
        self.slowly("translate", |here| Ok(here.translate(rank, there)))
    }

    /// Makes a team of the members that are left, in their old order. Collective among those, on a failed team too.
    fn shrink(&self) -> Outcome<Self> {
        self.slowly("shrink", unicomm::Team::shrink).map(|team| self.child(team))
    }

    /// Whether all members that are left have given a true `flag`. Collective among those, on a failed team too.
    fn agree(&self, flag: &Bound<'_, PyAny>) -> Outcome<bool> {
        let flag = flag.is_truthy()?;
        self.slowly("agree", |team| team.agree(flag))
    }

    /// The members that this rank knows to be lost. After `shrink`, those that the new team lacks.
    fn lost(&self) -> Outcome<Vec<usize>> {
        self.slowly("lost", |team| Ok(team.lost()))
    }

    /// Fails the team on all its members, so that those who wait in it get `Revoked` and can `shrink`. Not collective.
    fn revoke(&self) -> Outcome<()> {
        self.slowly("revoke", |team| {
            team.revoke();
            Ok(())
        })
    }

    /// Lets receives from any source go on without the members that have failed so far, and returns those.
    fn acknowledge_lost(&self) -> Outcome<Vec<usize>> {
        self.slowly("acknowledge_lost", unicomm::Team::acknowledge_lost)
    }

    /// The table of this rank's calls, bytes and waits. All are zero unless the setting `statistics` is on.
    fn statistics(&self) -> Outcome<String> {
        self.slowly("statistics", |team| Ok(team.statistics().to_string()))
    }

    /// Sets this rank's `statistics` to zero.
    fn reset_statistics(&self) -> Outcome<()> {
        self.slowly("reset_statistics", |team| {
            team.reset_statistics();
            Ok(())
        })
    }

    /// The table of `statistics`, summed over the team's ranks. Collective.
    fn total_statistics(&self) -> Outcome<String> {
        self.slowly("total_statistics", |team| Ok(team.total_statistics()?.to_string()))
    }

    /// Ends the team once all its ranks have called this. For the team of all ranks, that leaves the job.
    fn finalize(&self) -> Outcome<()> {
        let claim = self.claim("finalize")?;
        if claim.1 != 0 {
            return Err(
                Refusal::from("the team holds a lock; call this after with_lock has returned").of("finalize")
            );
        }
        // SAFETY: no other call has the team.
        let (team, shared) = unsafe { &mut *self.inner.get() }.take().ok_or_else(finalized)?;
        interpreter::enter(&[], true, move || team.finalize().map(|()| drop(shared)))
    }

    /// Ends the whole job at once, with `status` as its exit status, or 1 in place of 0.
    #[pyo3(signature = (status = 1))]
    fn abort(&self, py: Python<'_>, status: i32) -> Outcome<()> {
        py.import("unicomm._start")?.call_method0("flush")?;
        py.detach(|| self.shared.upgrade().ok_or_else(finalized)?.abort(if status == 0 { 1 } else { status }))
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> Outcome<()> {
        if !error.is_none() {
            self._fail(error.py(), error.repr()?.to_string());
        } else if self.shared.strong_count() > 0 {
            self.finalize()?;
        }
        Ok(())
    }

    fn __repr__(&self) -> String {
        format!("<unicomm.Team: rank {} of {}>", self.rank, self.size)
    }

    /// Fails the team, from any thread. The other ranks' `PeerLost` quotes `reason`.
    fn _fail(&self, py: Python<'_>, reason: String) {
        py.detach(|| fail(&self.shared, &reason));
    }

    /// Where Numba's code finds the team.
    #[getter]
    fn _address(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }
}

fn fail(team: &Weak<TeamRef>, reason: &str) {
    team.upgrade().inspect(|team| team.fail(Error::unusable(reason)));
}

/// Fails every team of this process.
#[pyfunction]
pub(crate) fn fail_teams(py: Python<'_>, reason: String) {
    let teams = lock(&TEAMS).clone();
    py.detach(|| teams.iter().for_each(|team| fail(team, &reason)));
}

/// How a team's ranks are spread over nodes.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Topology {
    /// The number of this rank's node, from 0.
    #[pyo3(get)]
    node: usize,
    /// How many nodes the team is on.
    #[pyo3(get)]
    node_count: usize,
    /// The name of what carries data between them, or `None` on one node.
    #[pyo3(get)]
    link: Option<&'static str>,
    ranks: Vec<Vec<usize>>,
}

#[pymethods]
impl Topology {
    /// The team's ranks on `node`, in ascending order.
    fn ranks_on(&self, node: usize) -> Vec<usize> {
        self.ranks.get(node).cloned().unwrap_or_default()
    }
}

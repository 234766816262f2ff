//! Takes new processes into a team, by starting a job of its members and the newcomers.

use comm_core::internal::{OuterCall, Settings};
use comm_pmi::internal::{from_unique_id, open_rendezvous_here, withdraw_unique_id};

use crate::config::join;
use crate::{Config, Error, Result, Team, UniqueId};

impl Config {
    /// Makes a new team of the members of `team` and some new processes. Collective over `team`.
    ///
    /// `places` are the newcomers' ranks in the new team. The members take the other ranks, in their old order. So if
    /// `team` came from `old.shrink()`, then `old.lost()` as the places gives every survivor its old rank.
    ///
    /// Rank 0 of `team` calls `start` with a new id. It starts the newcomers, or gets the id to processes that wait
    /// for it, and returns without waiting for them. Each newcomer then calls [`init_with_id`](Self::init_with_id)
    /// with the id, its place and the new team's size.
    ///
    /// The new team is the world of a job of its own, with the settings of this `Config`. `team` stays usable;
    /// drop it, with its arrays, to free what it holds.
    ///
    /// ```
    /// let config = unicomm::Config::new().rendezvous_host("localhost");
    /// config.threads(2, |team| {
    ///     let mut newcomer = None;
    ///     let grown = config.grow(&team, &[1], |id| {
    ///         // A real program starts a process, and gives it `id.to_string()`.
    ///         let (config, id) = (config.clone(), id.clone());
    ///         newcomer = Some(std::thread::spawn(move || config.init_with_id(&id, 1, 3)?.finalize()));
    ///         Ok(())
    ///     })?;
    ///     assert_eq!((grown.rank(), grown.size()), (2 * team.rank(), 3));
    ///     grown.finalize()?;
    ///     newcomer.map_or(Ok(()), |thread| thread.join().unwrap())
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Every member that survives gets the new team, or every one gets an error and may call this again. The error of
    /// `start` goes to rank 0, and the others get [`Error::Startup`]. After `UNICOMM_STARTUP_TIMEOUT`,
    /// [`Error::Timeout`] has the places that nobody took. If `team` has lost a member, shrink it first.
    #[track_caller]
    pub fn grow(
        &self,
        team: &Team,
        places: &[usize],
        start: impl FnOnce(&UniqueId) -> Result<()>,
    ) -> Result<Team> {
        let _call = OuterCall::here();
        let prepared = new_rank(team, places).and_then(|rank| Ok((rank, self.resolve()?)));
        let (rank, settings) = on_all(team, prepared, "refused its arguments or settings")?;
        let opened = (team.rank() == 0).then(|| open_rendezvous_here(&settings)).transpose();
        let started = opened.clone().and_then(|id| id.as_ref().map_or(Ok(()), start).map(|()| id));
        let grown = meet(team, started, (rank, team.size() + places.len()), settings);
        opened.iter().flatten().for_each(withdraw_unique_id);
        grown
    }
}

/// Collective.
fn new_rank(team: &Team, places: &[usize]) -> Result<usize> {
    let mut sorted = places.to_vec();
    sorted.sort_unstable();
    let mut of_rank_0 = sorted.clone();
    team.broadcast(&mut of_rank_0, 0)?;
    let size = team.size() + places.len();
    if sorted != of_rank_0 {
        let found = format!("rank {} has the places {sorted:?} and rank 0 has {of_rank_0:?}", team.rank());
        return Err(Error::invalid("grow", found + "; give all members the same"));
    }
    if !sorted.is_sorted_by(|left, right| left < right) || sorted.last() >= Some(&size) {
        let need = format!("they must differ, and be below the new team's size, which is {size}");
        return Err(Error::invalid("grow", format!("the places are {places:?}, but {need}")));
    }
    Ok(sorted.into_iter().fold(team.rank(), |rank, place| rank + usize::from(place <= rank)))
}

/// Hands rank 0's id round, and joins the job that it names.
fn meet(
    team: &Team,
    started: Result<Option<UniqueId>>,
    (rank, size): (usize, usize),
    settings: Settings,
) -> Result<Team> {
    let mut bytes = started.iter().flatten().next().map_or([0; UniqueId::LEN], UniqueId::to_bytes);
    let shared = team.broadcast(&mut bytes, 0);
    // A member that went on alone from here would wait for the others until the timeout.
    on_all(team, started.and(shared), "could not start the newcomers")?;
    let bootstrap = UniqueId::from_bytes(&bytes).and_then(|id| from_unique_id(&id, rank, size, &settings));
    on_all(team, bootstrap.and_then(|bootstrap| join(Box::new(bootstrap), settings)), "could not join them")
}

/// Makes an error on one member, or a loss that one knows of, an error on all that survive. Collective.
fn on_all<T>(team: &Team, outcome: Result<T>, failure: &str) -> Result<T> {
    if team.agree(outcome.is_ok() && team.lost().is_empty())? {
        return outcome;
    }
    if let Some(&lost) = team.lost().first() {
        let detail = format!("grow cannot finish: rank {lost} is lost; shrink the team, and call it again");
        return Err(Error::peer_lost(lost, detail));
    }
    outcome.and(Err(Error::startup(format!("grow cannot finish: another member {failure}; see its error"))))
}

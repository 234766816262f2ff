//! Settings given in code, and the ways to start a job with them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use comm_backend::{Census, ReadSettings};
use comm_core::internal::{self, Bootstrap, Link, Origin, Settings, WireUp, warn};
use comm_pmi::internal::{Launcher, from_unique_id, relaunch};

use crate::{
    BlasChoice, BootstrapChoice, Choice, Error, GpuChoice, LinkChoice, Result, Simd, Team, UniqueId,
};

/// Settings given in code, which override the `UNICOMM_*` variables.
///
/// Values are checked when a job starts, and a bad one gives [`Error::Setting`]. Where a setting can be
/// `auto` or `off`, `None` says that for a number or a time, and [`set`](Self::set) for text or a path.
///
/// ```
/// use std::time::Duration;
///
/// let world = unicomm::Config::new().timeout(Duration::from_secs(30)).statistics(true).init()?;
/// world.finalize()?;
/// # Ok::<(), unicomm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    code: Settings,
}

/// A setter takes what lets its caller write a literal: `4` or `None`, `"lo"`, `true` for a [`Choice`].
macro_rules! define_setter {
    ($docs:tt $field:ident: Option<String>) => { define_setter!($docs $field takes impl Into<String>, |text| Some(text.into())); };
    ($docs:tt $field:ident: Option<PathBuf>) => { define_setter!($docs $field takes impl Into<PathBuf>, |path| Some(path.into())); };
    ($docs:tt $field:ident: Option<$type:ty>) => { define_setter!($docs $field takes impl Into<Option<$type>>, |value| value.into()); };
    ($docs:tt $field:ident: Choice) => { define_setter!($docs $field takes impl Into<Choice>, |choice| choice.into()); };
    ($docs:tt $field:ident: $type:ty) => { define_setter!($docs $field takes $type, |value| value); };
    ({ $(#[$doc:meta])* } $field:ident takes $type:ty, |$value:ident| $stored:expr) => {
        $(#[$doc])*
        pub fn $field(mut self, $value: $type) -> Self {
            (self.code.$field, self.code.origins.$field) = ($stored, Origin::Code);
            self
        }
    };
}

macro_rules! define_setters {
    ($(
        #[doc = $help:literal]
        $field:ident: $type:ident $(<$inner:ident>)?, $name:literal, $default:expr, $syntax:ident;
    )*) => {
        impl Config {
            $(define_setter!(
                { #[doc = $help] #[doc = concat!("\n Overrides `", $name, "`.")] }
                $field: $type $(<$inner>)?
            );)*
        }
    };
}

impl Config {
    /// No settings in code: each comes from its variable, or is its default.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a setting as text, written as its variable would be. `name` is that of the variable or of
    /// the method, so `set("ring_size", "1 MiB")` and `set("UNICOMM_RING_SIZE", "1m")` are the same.
    pub fn set(mut self, name: &str, value: &str) -> Result<Self> {
        let name = name.to_ascii_uppercase();
        let name = format!("UNICOMM_{}", name.strip_prefix("UNICOMM_").unwrap_or(&name));
        self.code.set(&name, value, Origin::Code)?;
        Ok(self)
    }

    /// [`init`](crate::init) with these settings.
    #[track_caller]
    pub fn init(&self) -> Result<Team> {
        let _call = internal::OuterCall::here();
        match self.connect(|bootstrap| bootstrap)? {
            (Connection::Launcher(bootstrap), settings) => join(bootstrap, settings),
            #[cfg(feature = "mpi")]
            (Connection::Mpi(world), settings) => {
                let team = crate::mpi::start(&world, Ok(settings))?;
                comm_mpi::internal::release(world).map(|()| team)
            }
        }
    }

    /// Makes this process's one connection to whatever started it. `hold` wraps a launcher's bootstrap.
    pub(crate) fn connect<B>(
        &self,
        hold: impl FnOnce(Box<dyn Bootstrap>) -> B,
    ) -> Result<(Connection<B>, Settings)> {
        #[cfg(not(feature = "mpi"))]
        let settings = self.resolve()?;
        #[cfg(feature = "mpi")]
        let settings = match crate::mpi::world_if_chosen(self.resolve())? {
            (Some(world), settings) => return Ok((Connection::Mpi(world), settings)),
            (None, settings) => settings,
        };
        let launcher = Launcher::detect(&settings)?;
        begin_once()?;
        if let (Launcher::None, Some(ranks @ 2..)) = (launcher, settings.ranks) {
            return Err(relaunch(ranks, &settings));
        }
        #[cfg(feature = "mpi")]
        if matches!(launcher, Launcher::Pmix | Launcher::Pmi) {
            comm_mpi::internal::note_launcher_is_taken();
        }
        let bootstrap = launcher.connect(&settings)?;
        // A shell under `srun --pty` can be such a job without its user knowing.
        if let (1, Some(ranks @ 2..), Origin::Variable) =
            (bootstrap.size(), settings.ranks, settings.origins.ranks)
        {
            warn(format!(
                "UNICOMM_RANKS={ranks} is ignored: a launcher ({launcher}) started this process as a job of one \
                 rank; to start the ranks here instead, use `unicomm run -n {ranks}`"
            ));
        }
        Ok((Connection::Launcher(hold(bootstrap)), settings))
    }

    /// [`threads`](crate::threads) with these settings.
    pub fn threads<R: Send>(&self, ranks: usize, body: impl Fn(Team) -> Result<R> + Sync) -> Result<Vec<R>> {
        let settings = self.resolve()?;
        warn_once();
        crate::link::require(&settings)?;
        internal::threads(ranks, settings, body)
    }

    /// [`threads`](Self::threads) as if on several nodes, for tests: rank `r` is on the node `node_of[r]`.
    ///
    /// So `[0, 0, 1, 1]` is two nodes of two ranks each, and `[2, 2]` is one node.
    /// Only ranks with the same number share memory. The others talk over TCP on the loopback interface,
    /// whatever the settings `link` and `interface` say.
    ///
    /// ```
    /// let nodes = unicomm::Config::new().threads_on_nodes(&[0, 0, 1], |team| Ok(team.topology().node()))?;
    /// assert_eq!(nodes, [0, 0, 1]);
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    pub fn threads_on_nodes<R: Send>(
        &self,
        node_of: &[usize],
        body: impl Fn(Team) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let settings = self.clone().interface("lo").resolve()?;
        warn_once();
        // Any numbers will do, so a node goes by its lowest rank.
        let mut lowest = BTreeMap::new();
        let nodes =
            Vec::from_iter(node_of.iter().zip(0..).map(|(node, rank)| *lowest.entry(node).or_insert(rank)));
        internal::threads_on_nodes(&nodes, settings, comm_net::internal::open_tcp, body)
    }

    /// [`processes`](crate::processes()) with these settings.
    #[track_caller]
    pub fn processes(&self, ranks: usize, body: impl FnOnce(Team) -> Result<()>) -> Result<()> {
        crate::processes::run(ranks, |_| 0, self.resolve(), body)
    }

    /// [`processes`](Self::processes) on made-up nodes, as in [`threads_on_nodes`](Self::threads_on_nodes). Not
    /// covered by any promise of stability.
    #[doc(hidden)]
    #[track_caller]
    pub fn processes_on_nodes(&self, node_of: &[usize], body: impl FnOnce(Team) -> Result<()>) -> Result<()> {
        let settings = self.clone().link(LinkChoice::Tcp).interface("lo").resolve();
        crate::processes::run(node_of.len(), |rank| node_of[rank] as u64, settings, body)
    }

    /// Opens a rendezvous in this process, for ranks that no launcher connects. The program hands the id
    /// to each of them in its own way, and each calls [`init_with_id`](Self::init_with_id).
    ///
    /// ```
    /// let config = unicomm::Config::new().rendezvous_host("localhost");
    /// let text = config.unique_id()?.to_string();
    /// // Each rank, once it has been sent the text:
    /// let (rank, size) = (0, 1);
    /// let world = config.init_with_id(&text.parse()?, rank, size)?;
    /// world.finalize()?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    pub fn unique_id(&self) -> Result<UniqueId> {
        UniqueId::with_settings(&self.resolve()?)
    }

    /// Joins the job that `id` names, as `rank` of `size`, and returns the team of all its ranks.
    ///
    /// Ranks may come in any order. After `UNICOMM_STARTUP_TIMEOUT`, [`Error::Timeout`] names those that
    /// have not. An id serves one job. A process may join any number of such jobs, besides that of `init`.
    #[track_caller]
    pub fn init_with_id(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Team> {
        let _call = internal::OuterCall::here();
        let settings = self.resolve()?;
        join(Box::new(from_unique_id(id, rank, size, &settings)?), settings)
    }

    /// Joins a job through a bootstrap of a binding's own. Not covered by any promise of stability.
    #[doc(hidden)]
    pub fn init_with_bootstrap(&self, bootstrap: Box<dyn Bootstrap>) -> Result<Team> {
        join(bootstrap, self.resolve()?)
    }

    pub(crate) fn resolve(&self) -> Result<Settings> {
        Settings::from_env()?.overridden_by(&self.code)
    }
}

comm_core::with_settings_table!(define_setters);

/// What a job starts through.
pub(crate) enum Connection<B> {
    Launcher(B),
    #[cfg(feature = "mpi")]
    Mpi(crate::mpi::Communicator),
}

/// A launcher admits each rank once, so even an attempt that failed cannot be repeated.
pub(crate) fn begin_once() -> Result<()> {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    if HAS_BEGUN.swap(true, Ordering::Relaxed) {
        let detail = "this process has already called it; pass the first call's team around, or make another \
                      from it with duplicate (in tests, use unicomm::threads or unicomm::processes)";
        return Err(Error::invalid("init", detail));
    }
    Ok(())
}

pub(crate) fn join(bootstrap: Box<dyn Bootstrap>, settings: Settings) -> Result<Team> {
    join_with(bootstrap, 0, settings, crate::link::open)
}

pub(crate) fn join_with(
    bootstrap: Box<dyn Bootstrap>,
    made_up_node: u64,
    settings: Settings,
    open: impl FnMut(&WireUp<'_>, &mut Census<'_>) -> Result<Box<dyn Link>>,
) -> Result<Team> {
    if bootstrap.rank() == 0 {
        warn_once();
    }
    // On several nodes `open` fails first, which the core makes a failure on every rank.
    let present = crate::link::require(&settings);
    comm_backend::join(bootstrap, made_up_node, settings, open).and_then(|world| present.map(|()| world))
}

fn warn_once() {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| Settings::warnings().iter().for_each(warn));
}

//! The settings of a job: their values, and where each came from.

#[cfg(test)]
mod fuzz;
mod interface;
mod syntax;
mod table;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

pub use self::interface::InterfacePattern;
pub use self::syntax::{MOST_LOCAL_RANKS, read_size, read_time};
use crate::base::reduce::Simd;
use crate::{Error, Result};

const PREFIX: &str = "UNICOMM_";

/// Variables that are not settings: what the launcher tells its ranks, and the switches of tests.
const RESERVED_PREFIXES: [&str; 2] = ["UNICOMM_JOB_", "UNICOMM_TEST_"];

/// A switch that unicomm can also set for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Choice {
    /// Whichever suits this machine and job.
    Auto,
    /// Always.
    On,
    /// Never.
    Off,
}

impl From<bool> for Choice {
    fn from(is_on: bool) -> Self {
        if is_on { Self::On } else { Self::Off }
    }
}

/// How the ranks of a job find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BootstrapChoice {
    /// Through whichever launcher started this process.
    Auto,
    /// Through unicomm's own launcher, or not at all in a job of one rank.
    Local,
    /// Through the PMIx library.
    Pmix,
    /// Through the PMI wire protocol.
    Pmi,
    /// By TCP rendezvous.
    Tcp,
    /// Through the MPI library.
    Mpi,
}

/// What carries data between the nodes of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// UCX where every node has a fast device for it, and otherwise TCP.
    Auto,
    /// unicomm's own TCP connections.
    Tcp,
    /// The MPI library, through which the job then also starts.
    Mpi,
    /// The UCX library.
    Ucx,
}

/// Whose GPUs a job uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuChoice {
    /// Those of the first driver that has a device: CUDA, then HIP.
    Auto,
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Hip,
}

/// Whose BLAS multiplies on the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlasChoice {
    /// The first of the following that is there.
    Auto,
    /// OpenBLAS.
    OpenBlas,
    /// Intel's MKL.
    Mkl,
    /// BLIS.
    Blis,
    /// The one that is built in, which needs no library.
    Rust,
}

/// Where a setting's value came from. Each overrides the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The table.
    Default,
    /// The environment.
    Variable,
    /// The program, or its command line.
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&syntax::show_variant(self))
    }
}

/// One setting, as people read it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The name of its variable.
    pub name: &'static str,
    /// Its value, with a secret hidden.
    pub value: String,
    /// Where that came from.
    pub origin: Origin,
    /// The values that it takes.
    pub accepts: &'static str,
    /// What it does, in one line.
    pub help: &'static str,
}

macro_rules! define_settings {
    ($(#[doc = $help:literal] $field:ident: $type:ty, $name:literal, $default:literal, $syntax:ident;)*) => {
        /// The value of every setting.
        #[derive(Clone)]
        pub struct Settings {
            $(#[doc = $help] pub $field: $type,)*
            /// Where each value came from.
            pub origins: Origins,
        }

        /// Where each field of [`Settings`] came from.
        #[derive(Clone, Debug)]
        pub struct Origins {
            $(#[doc = $help] pub $field: Origin,)*
        }

        const NAMES: &[&str] = &[$($name),*];

        impl Default for Settings {
            fn default() -> Self {
                Self {
                    $($field: (syntax::$syntax.read)($default).expect("the table's defaults are valid"),)*
                    origins: Origins { $($field: Origin::Default),* },
                }
            }
        }

        impl Settings {
            /// Reads `text` into the setting whose variable is `name`. Empty text changes nothing.
            pub fn set(&mut self, name: &str, text: &str, origin: Origin) -> Result<()> {
                match (name, text.trim()) {
                    ($($name)|*, "") => {}
                    $(($name, text) => {
                        self.$field = syntax::$syntax.parse($name, text)?;
                        self.origins.$field = origin;
                    })*
                    _ => return Err(Error::setting(name, not_a_setting(name))),
                }
                Ok(())
            }

            /// Takes over the values of `code` whose origin is [`Origin::Code`], held to the same limits
            /// as those of variables.
            pub fn overridden_by(mut self, code: &Self) -> Result<Self> {
                $(if code.origins.$field == Origin::Code {
                    self.$field = syntax::$syntax.check($name, &code.$field)?;
                    self.origins.$field = Origin::Code;
                })*
                Ok(self)
            }

            /// Every setting, in the order of the table.
            pub fn entries(&self) -> impl Iterator<Item = Entry> + use<> {
                [$(Entry {
                    name: $name,
                    value: (syntax::$syntax.show)(&self.$field),
                    origin: self.origins.$field,
                    accepts: syntax::$syntax.accepts,
                    help: $help.trim(),
                }),*]
                .into_iter()
            }
        }
    };
}

crate::with_settings_table!(define_settings);

impl Settings {
    /// Reads the `UNICOMM_*` variables. It prints nothing: see [`warnings`](Self::warnings).
    pub fn from_env() -> Result<Self> {
        Self::from_variables(env::vars_os())
    }

    /// Reads the settings among `variables`, and ignores the rest.
    pub fn from_variables(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self> {
        let (settings, errors) = Self::survey(variables);
        errors.into_iter().next().map_or(Ok(settings), Err)
    }

    /// Reads every good value among `variables`, and gives an error for each bad one.
    pub fn survey(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> (Self, Vec<Error>) {
        let (mut settings, mut errors) = (Self::default(), Vec::new());
        for (name, value) in variables {
            let Some(&name) = NAMES.iter().find(|&&known| name.as_ref() == known) else { continue };
            errors.extend(match value.as_ref().to_str() {
                Some(text) => settings.set(name, text, Origin::Variable).err(),
                None => Some(Error::setting(name, "its value is not UTF-8 text; retype it")),
            });
        }
        (settings, errors)
    }

    /// A line for each `UNICOMM_*` variable that is not a setting. One rank of the job prints them.
    pub fn warnings() -> Vec<String> {
        warnings_about(env::vars_os().map(|(name, _)| name))
    }

    /// The longest wait while the job starts: `timeout` bounds that wait like any other.
    pub fn startup_limit(&self) -> Duration {
        self.timeout.map_or(self.startup_timeout, |timeout| timeout.min(self.startup_timeout))
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.entries().map(|entry| (entry.name, entry.value))).finish()
    }
}

fn warnings_about(names: impl IntoIterator<Item = OsString>) -> Vec<String> {
    let mut warnings: Vec<String> = names
        .into_iter()
        .map(|name| name.to_string_lossy().into_owned())
        .filter(|name| name.starts_with(PREFIX) && !NAMES.contains(&name.as_str()))
        .filter(|name| !RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        .map(|name| format!("{} is ignored: {}", name.escape_debug(), not_a_setting(&name)))
        .collect();
    warnings.sort();
    warnings
}

fn not_a_setting(name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let typed = name.strip_prefix(PREFIX).unwrap_or(&name);
    // A name with a whole word left out, such as PORT, is nearer than the count of its edits says.
    let distance = |known: &&&str| {
        let known = &known[PREFIX.len()..];
        let edits = strsim::osa_distance(typed, known);
        if edits > 2 && known.split('_').any(|word| word == typed) { 2 } else { edits }
    };
    format!("there is no such setting; the nearest is {}", NAMES.iter().min_by_key(distance).unwrap_or(&""))
}

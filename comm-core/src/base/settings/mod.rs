//! The settings of a job: their values, and where each came from. `comm-backend` reads them from text.

mod table;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::base::reduce::Simd;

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
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

macro_rules! define_settings {
    ($(#[doc = $help:literal] $field:ident: $type:ty, $name:literal, $default:expr, $syntax:ident;)*) => {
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

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: $default,)* origins: Origins { $($field: Origin::Default),* } }
            }
        }

        impl fmt::Debug for Settings {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let fields = [$(($name, &self.$field as &dyn fmt::Debug)),*];
                f.debug_map().entries(fields.into_iter().filter(|field| field.0 != "UNICOMM_SECRET")).finish()
            }
        }
    };
}

crate::with_settings_table!(define_settings);

impl Settings {
    /// The longest wait while the job starts: `timeout` bounds that wait like any other.
    pub fn startup_limit(&self) -> Duration {
        self.timeout.map_or(self.startup_timeout, |timeout| timeout.min(self.startup_timeout))
    }
}

//! A context: one library's handle, on the host or on one GPU.

mod cache;
mod modes;
mod registry;

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use comm_backend::ReadSettings;
use comm_core::internal::{Allotment, Settings};
use comm_core::{Result, Team};
use comm_gpu::internal::{Tracked, retire};
use comm_gpu::{Device, Gpu};

pub use self::modes::{AtomicsMode, MathMode, PointerMode};
pub use self::registry::shutdown;
pub(crate) use self::registry::{Live, Slot};
use crate::backend::gpu::{self, GpuBlas, Mode};
use crate::backend::{self, HostBlas, Library};

/// Where a context computes. What takes one also takes a reference to a team, a `Gpu` or a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Place<'a> {
    /// The host, for a thread or a program that has no team. The settings are the variables.
    Host,
    /// The host, with the job's settings and this rank's share of the node's cores.
    Team(&'a Team),
    /// This rank's GPU, with the job's settings.
    Gpu(&'a Gpu),
    /// A GPU. The settings are the variables.
    Device(&'a Device),
}

macro_rules! places {
    ($($name:ident),*) => {$(
        impl<'a> From<&'a $name> for Place<'a> {
            fn from(place: &'a $name) -> Self {
                Self::$name(place)
            }
        }
    )*};
}

places!(Team, Gpu, Device);

impl<'a> Place<'a> {
    fn device(self) -> Option<&'a Device> {
        match self {
            Self::Host | Self::Team(_) => None,
            Self::Gpu(gpu) => Some(gpu.device()),
            Self::Device(device) => Some(device),
        }
    }
}

/// The routines of BLAS, on the host or on one GPU.
///
/// On the host a routine is done when it returns. On a GPU it is queued on the context's [stream](Self::stream),
/// unless it returns a value. Each call makes the context's device current, and puts back the program's own.
///
/// It can move to another thread but not be shared, and it keeps its device open. Dropping it never waits: a
/// GPU's handle is destroyed once the device is idle. After [`shutdown`] its calls give
/// [`Error::Unusable`](comm_core::Error::Unusable).
///
/// ```compile_fail,E0277
/// fn share<T: Sync>() {}
/// share::<comm_blas::Context>();
/// ```
pub struct Context {
    pub(crate) engine: Engine,
    pub(crate) slot: Arc<Slot>,
    not_sync: PhantomData<Cell<()>>,
}

pub(crate) enum Engine {
    Host(&'static dyn HostBlas),
    Gpu(&'static GpuBlas, Device),
}

impl Context {
    /// Makes a context, and loads the library if it is the first. Not collective.
    ///
    /// On a GPU it has a stream of its own. Every mode starts as its default.
    #[track_caller]
    pub fn new<'a>(place: impl Into<Place<'a>>) -> Result<Self> {
        let (place, variables) = (place.into(), Settings::from_env);
        match place {
            Place::Host => Self::on_host(&variables()?, None),
            Place::Team(team) => {
                let Allotment { settings, threads } = Allotment::of(team);
                Self::on_host(settings, Some(threads))
            }
            Place::Gpu(gpu) => Self::on_device(gpu.settings(), gpu.device()),
            Place::Device(device) => Self::on_device(&variables()?, device),
        }
    }

    #[track_caller]
    fn on_host(settings: &Settings, share: Option<usize>) -> Result<Self> {
        let blas = backend::on_host(settings, &mut Vec::new())?;
        if let Some(threads) = settings.blas_threads.or(share) {
            blas.set_threads(threads, settings.blas_threads.is_none());
        }
        let handle = Tracked::on_host("host BLAS context", 0, |_| Ok(()));
        Ok(Self::register(Engine::Host(blas), Live::new(handle, None), settings))
    }

    #[track_caller]
    fn on_device(settings: &Settings, device: &Device) -> Result<Self> {
        let current = device.enter()?;
        let blas = gpu::find(&*current, settings, &mut Vec::new())?;
        let (stream, raw) = (device.stream()?, blas.create()?);
        // SAFETY: the tracker calls this once, with the device current, when nothing can use the handle.
        let handle = Tracked::new(device, blas.dialect.handle, raw, |_, raw| unsafe { blas.destroy(raw) });
        // SAFETY: the handle is new, and `Live` keeps the stream until it is destroyed.
        unsafe {
            blas.set_stream(raw, &stream)?;
            // Some versions of hipBLAS start with atomics allowed.
            [Mode::Pointer, Mode::Atomics].into_iter().try_for_each(|mode| blas.set_mode(raw, mode, 0))?;
        }
        Ok(Self::register(Engine::Gpu(blas, device.clone()), Live::new(handle, Some(stream)), settings))
    }

    #[track_caller]
    fn register(engine: Engine, live: Live, settings: &Settings) -> Self {
        let slot = Slot::register(live, settings.blas_log.then(|| engine.to_string()));
        Self { engine, slot, not_sync: PhantomData }
    }

    /// The library that it uses, and its version.
    pub fn library(&self) -> &'static Library {
        self.engine.library()
    }

    /// The GPU that it computes on, or `None` on the host.
    pub fn device(&self) -> Option<&Device> {
        match &self.engine {
            Engine::Host(_) => None,
            Engine::Gpu(_, device) => Some(device),
        }
    }

    /// How many threads of the host a routine may use. `None` on a GPU, and if the library does not tell.
    pub fn threads(&self) -> Option<usize> {
        match self.engine {
            Engine::Host(blas) => blas.threads(),
            Engine::Gpu(..) => None,
        }
    }

    /// Destroys the handle now, and says whether that worked. On a GPU the library first waits for the whole
    /// device. After [`shutdown`] it does nothing.
    pub fn destroy(self) -> Result<()> {
        self.slot.destroy("destroy").map(drop)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        struct Dropped(Arc<Slot>);

        impl Drop for Dropped {
            fn drop(&mut self) {
                _ = self.0.destroy("drop");
            }
        }

        let dropped = Dropped(self.slot.clone());
        if let Some(device) = self.device() {
            // The library would wait for the device, whose streams may be waiting for other ranks.
            retire(device, dropped);
        }
    }
}

impl Engine {
    fn library(&self) -> &'static Library {
        match *self {
            Self::Host(blas) => blas.library(),
            Self::Gpu(blas, _) => &blas.library,
        }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(_) => write!(f, "{} on the host", self.library()),
            Self::Gpu(_, device) => write!(f, "{} on {device}", self.library()),
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({})", self.engine)
    }
}

//! Launching kernels: this crate's, and the program's that use the device header.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use comm_core::{Error, Result, Signal};

use super::Gpu;
use crate::Stream;
use crate::driver::{Address, Launch, Memory, RawFunction};
use crate::kernels::{self, Kernel, Own, PutSignal};
use crate::local::{Allocation, Loaded, Span, hold_frees};

/// This crate's kernels on one device, and the team that they serve.
#[derive(Debug)]
pub(crate) struct Kernels {
    pub(crate) team: kernels::Team,
    /// Whether streams can store to and sleep on a word by themselves.
    pub(super) has_stream_values: bool,
    functions: Vec<RawFunction>,
    module: Loaded,
    own: Allocation,
}

impl Kernels {
    /// It leaves all of the team but `own` to be filled in.
    pub(super) fn load(control: &Stream) -> Result<Self> {
        let device = control.device();
        let own = Allocation::new(device, size_of::<Own>(), Memory::FineGrained)?;
        control.zero(Span { start: own.start(), bytes: own.bytes() })?;
        let module = Loaded::new(device, kernels::PTX, kernels::SOURCE)?;
        let functions =
            Kernel::ALL.iter().map(|kernel| module.function(kernel.name())).collect::<Result<_>>()?;
        let has_stream_values = device.driver().has_stream_values(device.number())?;
        let team = kernels::Team { own: own.start(), ..Default::default() };
        Ok(Self { team, has_stream_values, functions, module, own })
    }

    /// Notes that they are kept on purpose until the process ends.
    pub(super) fn unlist(&self) {
        self.module.unlist();
        self.own.unlist();
    }

    /// # Safety
    ///
    /// `arguments` is the kernel's structure, filled in as its fields say, and `stream` is on its device.
    #[inline]
    pub(crate) unsafe fn run<A: Pod>(
        &self,
        kernel: Kernel,
        bytes: usize,
        arguments: &A,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the arguments.
        unsafe { launch(self.functions[kernel as usize], kernel.shape(bytes), arguments, stream) }
    }

    /// Queues a copy and then a signal, in one kernel. With no signal, it only writes the `flush` register.
    ///
    /// # Safety
    ///
    /// All of the addresses are mapped on the stream's device, and the data does not overlap its target.
    #[inline]
    pub(crate) unsafe fn put_signal(&self, arguments: PutSignal, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            self.run(
                Kernel::PutSignal,
                arguments.bytes as usize,
                &PutSignal { team: self.team, ..arguments },
                stream,
            )
        }
    }

    /// Queues a store that the host sees only after the stream's earlier writes.
    ///
    /// # Safety
    ///
    /// The word is pinned, and outlasts the stream's work.
    pub(super) unsafe fn store(&self, word: Address, value: u64, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for the word.
        unsafe {
            match self.has_stream_values {
                true => stream.device().enter()?.write_value(word, value, stream.raw()),
                false => self.put_signal(PutSignal::default().with_signal(word, Signal::Set(value)), stream),
            }
        }
    }
}

/// # Safety
///
/// The kernel is alive on the stream's device, has one parameter of type `A`, and is sound with it.
#[inline]
unsafe fn launch<A>(
    function: RawFunction,
    (blocks, threads): (u32, u32),
    arguments: &A,
    stream: &Stream,
) -> Result<()> {
    let shape = Launch { grid: [blocks, 1, 1], block: [threads, 1, 1], shared_bytes: 0 };
    // SAFETY: the caller vouches for the kernel.
    unsafe {
        stream.device().enter()?.launch(
            function,
            shape,
            &[std::ptr::from_ref(arguments).cast()],
            stream.raw(),
        )
    }
}

/// The program's own kernels on one GPU. Made by [`Gpu::load_module`].
#[derive(Debug)]
pub struct Module(Loaded);

/// The device header's `unicomm::Team`, to pass to a kernel by value. It is valid while its [`Gpu`] lives.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(transparent)]
pub struct KernelTeam(kernels::Team);

impl Gpu {
    /// This team, for kernels on `stream` that include the device header. From here on that stream reports
    /// the team's failures and those kernels' faults.
    pub fn kernel_team(&self, stream: &Stream) -> Result<KernelTeam> {
        self.health.check()?;
        self.attach("kernel_team", stream).map(|_| KernelTeam(self.kernels.team))
    }

    /// Loads kernels. On HIP it compiles `source`, which can include `unicomm.h`. On CUDA it takes `ptx`, or
    /// compiles `source` with NVRTC if that is empty. Not collective.
    ///
    /// It may wait for the whole device, so that no [`launch`](Self::launch) has to.
    #[track_caller]
    pub fn load_module(&self, ptx: &str, source: &str) -> Result<Module> {
        // The driver would take it for machine code, and follow its offsets.
        if ptx.starts_with("\x7fELF") {
            return Err(Error::invalid("load_module", "that is a compiled module, not PTX"));
        }
        Ok(Module(Loaded::new(&self.device, ptx, source)?))
    }

    /// Queues the `extern "C"` kernel `name`, in `blocks` blocks of `threads` threads.
    ///
    /// A kernel can as well be launched through the vendor's own interface, on [`Stream::as_raw`].
    ///
    /// # Safety
    ///
    /// The kernel has exactly one parameter, which is laid out as `A`, and touches only memory that it may.
    pub unsafe fn launch<A: Pod>(
        &self,
        module: &Module,
        name: &CStr,
        blocks: u32,
        threads: u32,
        arguments: &A,
        stream: &Stream,
    ) -> Result<()> {
        self.health.check()?;
        self.attach("launch", stream)?;
        if *module.0.device() != self.device {
            let detail = format!("the module is on {}, not on {}", module.0.device(), self.device);
            return Err(Error::invalid("launch", detail));
        }
        let (function, _frees) = (module.0.function(name)?, hold_frees());
        // SAFETY: the caller vouches for the kernel, and its module is not unloaded while the stream is busy.
        stream.heed(unsafe { launch(function, (blocks, threads), arguments, stream) })
    }

    /// Queues a kernel that does nothing, for benchmarks to compare with.
    #[doc(hidden)]
    pub fn launch_empty(&self, stream: &Stream) -> Result<()> {
        stream.check_device("launch", &self.device)?;
        // SAFETY: that is its parameter.
        unsafe { self.kernels.run(Kernel::Empty, 0, &0u64, stream) }
    }
}

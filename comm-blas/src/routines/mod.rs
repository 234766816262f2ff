//! The routines, whose arguments are checked here, above the back ends.

mod lines;
mod products;
mod transfer;
mod vectors;

use std::cell::Cell;
use std::sync::MutexGuard;

use bytemuck::Pod;
use comm_core::{Error, Result};
use comm_gpu::internal::Address;
use comm_gpu::{Slice, Stream};

pub(crate) use self::lines::{copy_on_host, copy_on_stream};
pub use self::transfer::Download;
pub(crate) use self::transfer::Staging;
use crate::backend::Routine;
use crate::backend::gpu::Mode;
use crate::context::{Engine, Live};
use crate::element::Kind;
use crate::view::{Lines, Operand};
use crate::{Context, PointerMode, Scalar, Vector};

/// Room on the host for any scalar or result, aligned as the GPUs' libraries expect complex numbers to be.
#[derive(Default)]
#[repr(C, align(16))]
pub(crate) struct Cell16(Cell<[u8; 16]>);

impl Cell16 {
    pub(crate) fn of<T: Pod>(value: T) -> Self {
        let mut bytes = [0; 16];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self(bytes.into())
    }

    pub(crate) fn address(&self) -> Address {
        self.0.as_ptr() as Address
    }

    fn get<T: Pod>(&self) -> T {
        bytemuck::pod_read_unaligned(&self.0.get()[..size_of::<T>()])
    }
}

/// A scalar in the place that the pointer mode names.
enum Factor {
    Host(Cell16),
    Device(Operand),
}

impl Factor {
    fn address(&self) -> Address {
        match self {
            Self::Host(cell) => cell.address(),
            Self::Device(element) => element.start,
        }
    }

    fn operand(&self) -> Option<&Operand> {
        if let Self::Device(element) = self { Some(element) } else { None }
    }
}

/// One call of a context that is alive, and stays so until this is dropped.
pub(crate) struct Call<'a> {
    name: &'static str,
    context: &'a Context,
    live: MutexGuard<'a, Option<Live>>,
}

impl Context {
    /// Begins a call that may queue work. That must not be captured, since a replay could use freed scratch memory.
    #[inline]
    pub(crate) fn begin(&self, name: &'static str) -> Result<Call<'_>> {
        let call = self.hold(name)?;
        call.stream().map_or(Ok(()), |stream| stream.refuse_capture(name)).map(|()| call)
    }

    /// Begins a call that queues nothing.
    #[inline]
    pub(crate) fn hold(&self, name: &'static str) -> Result<Call<'_>> {
        Ok(Call { name, context: self, live: self.slot.hold(name)? })
    }
}

impl Call<'_> {
    pub(crate) fn live(&self) -> &Live {
        self.live.as_ref().expect("a call begins only on a live context")
    }

    pub(crate) fn live_mut(&mut self) -> &mut Live {
        self.live.as_mut().expect("a call begins only on a live context")
    }

    pub(crate) fn stream(&self) -> Option<&Stream> {
        self.live().stream.as_ref()
    }

    #[cold]
    fn refuse<T>(&self, detail: String) -> Result<T> {
        Err(Error::invalid(self.name, detail))
    }

    fn check_size(&self, what: &str, role: &str, size: usize) -> Result<()> {
        let library = self.context.library();
        let bits = library.integer_bits;
        if size >> (bits - 1) == 0 {
            return Ok(());
        }
        self.refuse(format!(
            "{what} of {role} is {size}, which is beyond the {bits}-bit integers of {library}"
        ))
    }

    /// A view in the context's memory, whose sizes the library can take.
    fn operand<T: Pod>(&self, role: &str, view: &Lines<'_, T>) -> Result<Operand> {
        let operand = view.locate(self.name, role, self.context.device())?;
        if !operand.is_empty() {
            self.check_size("a dimension", role, operand.inner.max(operand.lines))?;
            self.check_size("the stride", role, operand.leading)?;
        }
        Ok(operand)
    }

    pub(crate) fn expect_mode(&self, role: &str, place: PointerMode) -> Result<()> {
        if self.live().modes[Mode::Pointer as usize] == place as usize {
            return Ok(());
        }
        self.refuse(match (place, self.context.device()) {
            (PointerMode::Device, None) => format!("{role} is on a GPU, but the context is on the host"),
            (PointerMode::Device, _) => {
                format!("{role} is on a GPU, but the pointer mode is Host; see set_pointer_mode")
            }
            _ => format!("{role} is on the host, but the pointer mode is Device; see set_pointer_mode"),
        })
    }

    /// A scalar or a result on the GPU.
    fn element<T: Pod>(&self, role: &str, element: Slice<'_, T>) -> Result<Operand> {
        self.expect_mode(role, PointerMode::Device)?;
        let operand = self.operand(role, &Vector::from(element).0)?;
        if element.len() != 1 {
            return self.refuse(format!("{role} has {} elements, but must have 1", element.len()));
        }
        Ok(operand)
    }

    fn factor<T: Pod>(&self, role: &str, scalar: Scalar<'_, T>) -> Result<Factor> {
        match scalar {
            Scalar::Host(value) => {
                self.expect_mode(role, PointerMode::Host).map(|()| Factor::Host(Cell16::of(value)))
            }
            Scalar::Device(element) => self.element(role, element).map(Factor::Device),
        }
    }

    /// On the host, the borrow checker has seen to this.
    pub(crate) fn check_apart(
        &self,
        role: &str,
        output: &Operand,
        inputs: &[(&str, Option<&Operand>)],
    ) -> Result<()> {
        match inputs.iter().find(|(_, input)| input.is_some_and(|input| output.overlaps(input))) {
            Some((input, _)) => self.refuse(format!("{role} is written, and overlaps {input}")),
            None => Ok(()),
        }
    }

    /// # Safety
    ///
    /// The operands and factors come from this call's checks, of views of that kind that are still borrowed, and
    /// the output from a mutable one. The routine keeps the rules that its type states.
    unsafe fn run(&self, kind: Kind, routine: Routine) -> Result<()> {
        // SAFETY: the caller vouches for the routine. Device memory is not freed while a stream is busy.
        unsafe {
            match &self.context.engine {
                Engine::Host(blas) => blas.run(kind, routine),
                Engine::Gpu(blas, device) => {
                    let _current = device.enter()?;
                    blas.run(self.live().handle.raw(), device, kind, routine)
                }
            }
        }
    }
}

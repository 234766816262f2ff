//! Vectors and matrices on their way between the host and a context's memory.
//!
//! The program's own memory never goes to the driver. So nothing that is queued refers to it, and a lost rank
//! ends a wait. The vendors' own set and get calls allow neither.

use std::marker::PhantomData;

use bytemuck::Pod;
use comm_core::{Error, Result};
use comm_gpu::Stream;
use comm_gpu::internal::{Address, Allocation, Event, Memory};

use super::{Call, copy_on_host, copy_on_stream};
use crate::view::Operand;
use crate::{Context, Element, Matrix, MatrixMut, Order, Vector, VectorMut, zeroed};

/// Pinning is slow, so a context keeps the memory of its last transfer, up to this many bytes.
const LARGEST_SPARE: usize = 64 << 20;

/// The most bytes that a transfer which waits has on their way at once.
const PIECE: usize = 4 << 20;

/// Pinned memory, and the last copy that used it.
#[derive(Debug)]
pub(crate) struct Staging {
    memory: Allocation,
    used: Event,
}

#[derive(Debug)]
enum Held {
    /// Words, so that any element is aligned.
    Host(Vec<u64>),
    Pinned(Staging, Stream),
    Nothing,
}

/// A vector or a matrix that is on its way to the host. It has the values that the stream found there.
#[derive(Debug)]
#[must_use = "the values reach the program only through `into_vector` or `into_matrix`"]
pub struct Download<'a, T> {
    context: &'a Context,
    name: &'static str,
    held: Held,
    /// The copy, which has no gaps.
    packed: Operand,
    shape: (usize, usize),
    order: Order,
    element: PhantomData<T>,
}

impl Context {
    /// Copies a vector of the host to one in the context's memory, and waits. The strides may differ.
    pub fn set_vector<'a, T: Element>(
        &self,
        from: impl Into<Vector<'a, T>>,
        to: impl Into<VectorMut<'a, T>>,
    ) -> Result<()> {
        self.set_and_wait("set_vector", Matrix::row(from.into()), MatrixMut::row(to.into()))
    }

    /// Queues that copy on the context's stream. `from` has been read when it returns.
    pub fn set_vector_async<'a, T: Element>(
        &self,
        from: impl Into<Vector<'a, T>>,
        to: impl Into<VectorMut<'a, T>>,
    ) -> Result<()> {
        self.set("set_vector_async", Matrix::row(from.into()), MatrixMut::row(to.into()))
    }

    /// Copies a vector in the context's memory to one of the host, after all earlier work on the stream.
    pub fn get_vector<'a, T: Element>(
        &self,
        from: impl Into<Vector<'a, T>>,
        to: impl Into<VectorMut<'a, T>>,
    ) -> Result<()> {
        self.get_and_wait("get_vector", Matrix::row(from.into()), MatrixMut::row(to.into()))
    }

    /// Queues that copy on the context's stream.
    pub fn get_vector_async<'a, T: Element>(
        &self,
        from: impl Into<Vector<'a, T>>,
    ) -> Result<Download<'_, T>> {
        self.get("get_vector_async", Matrix::row(from.into()))
    }

    /// Copies a matrix of the host to one in the context's memory, and waits. The orders and leading dimensions may
    /// differ.
    pub fn set_matrix<'a, T: Element>(
        &self,
        from: impl Into<Matrix<'a, T>>,
        to: impl Into<MatrixMut<'a, T>>,
    ) -> Result<()> {
        self.set_and_wait("set_matrix", from.into(), to.into())
    }

    /// Queues that copy on the context's stream. `from` has been read when it returns.
    pub fn set_matrix_async<'a, T: Element>(
        &self,
        from: impl Into<Matrix<'a, T>>,
        to: impl Into<MatrixMut<'a, T>>,
    ) -> Result<()> {
        self.set("set_matrix_async", from.into(), to.into())
    }

    /// Copies a matrix in the context's memory to one of the host, after all earlier work on the stream.
    pub fn get_matrix<'a, T: Element>(
        &self,
        from: impl Into<Matrix<'a, T>>,
        to: impl Into<MatrixMut<'a, T>>,
    ) -> Result<()> {
        self.get_and_wait("get_matrix", from.into(), to.into())
    }

    /// Queues that copy on the context's stream.
    pub fn get_matrix_async<'a, T: Element>(
        &self,
        from: impl Into<Matrix<'a, T>>,
    ) -> Result<Download<'_, T>> {
        self.get("get_matrix_async", from.into())
    }

    fn set_and_wait<T: Pod>(
        &self,
        name: &'static str,
        from: Matrix<'_, T>,
        to: MatrixMut<'_, T>,
    ) -> Result<()> {
        in_pieces(name, from, to, |from, to| self.set(name, from, to).and_then(|()| self.wait(name)))
    }

    fn get_and_wait<T: Element>(
        &self,
        name: &'static str,
        from: Matrix<'_, T>,
        to: MatrixMut<'_, T>,
    ) -> Result<()> {
        in_pieces(name, from, to, |from, to| self.get(name, from)?.into_matrix(to))
    }

    fn set<T: Pod>(
        &self,
        name: &'static str,
        from: Matrix<'_, T>,
        MatrixMut(to): MatrixMut<'_, T>,
    ) -> Result<()> {
        let mut call = self.begin(name)?;
        let source = source(name, &from, None)?;
        let target = to.lines.locate(name, "the destination", self.device())?;
        check_shapes(name, from.shape(), to.shape())?;
        let turns = from.order() != to.order();
        // SAFETY: the views are checked and of one shape, the destination is a mutable one, and the staging has room.
        unsafe {
            match call.stream().cloned() {
                _ if target.is_empty() => {}
                None => copy_on_host::<T>(target, source, turns),
                Some(stream) => {
                    let staging = call.staging(&stream, &target)?;
                    let packed = target.dense_at(staging.memory.start());
                    copy_on_host::<T>(packed, source, turns);
                    copy_on_stream(&stream, target, packed)?;
                    staging.used.record(&stream)?;
                    call.keep(staging);
                }
            }
        }
        Ok(())
    }

    fn get<T: Pod>(&self, name: &'static str, from: Matrix<'_, T>) -> Result<Download<'_, T>> {
        let mut call = self.begin(name)?;
        let source = source(name, &from, self.device())?;
        // SAFETY: the view is checked, and the copy has room.
        let (start, held) = unsafe {
            match call.stream().cloned() {
                _ if source.is_empty() => (0, Held::Nothing),
                None => {
                    let mut words = zeroed::<u64>((source.inner * source.lines * source.size).div_ceil(8))?;
                    let start = words.as_mut_ptr() as Address;
                    copy_on_host::<T>(source.dense_at(start), source, false);
                    (start, Held::Host(words))
                }
                Some(stream) => {
                    let staging = call.staging(&stream, &source)?;
                    copy_on_stream(&stream, source.dense_at(staging.memory.start()), source)?;
                    staging.used.record(&stream)?;
                    (staging.memory.start(), Held::Pinned(staging, stream))
                }
            }
        };
        let (packed, shape, order) = (source.dense_at(start), from.shape(), from.order());
        Ok(Download { context: self, name, held, packed, shape, order, element: PhantomData })
    }
}

impl<T: Element> Download<'_, T> {
    /// Whether the copy is done, so that taking it would not wait.
    pub fn is_done(&self) -> Result<bool> {
        if let Held::Pinned(staging, _) = &self.held { staging.used.is_done() } else { Ok(true) }
    }

    /// Waits for a vector, but not for later work on the stream, and writes it to one of the host.
    pub fn into_vector<'a>(self, to: impl Into<VectorMut<'a, T>>) -> Result<()> {
        self.into_matrix(MatrixMut::row(to.into()))
    }

    /// Likewise for a matrix. It reports errors as `Stream::synchronize` does.
    pub fn into_matrix<'a>(self, to: impl Into<MatrixMut<'a, T>>) -> Result<()> {
        let to = to.into().0;
        let target = to.lines.locate(self.name, "the destination", None)?;
        check_shapes(self.name, self.shape, to.shape())?;
        if let Held::Pinned(staging, stream) = &self.held {
            stream.wait_for(|| staging.used.is_done())?;
        }
        // SAFETY: the copy is done and still held, and the destination is a mutable view of its shape.
        unsafe { copy_on_host::<T>(target, self.packed, self.order != to.order()) };
        match (self.held, self.context.hold(self.name)) {
            (Held::Pinned(staging, _), Ok(mut call)) => call.keep(staging),
            (Held::Host(words), _) => drop(words),
            _ => {}
        }
        Ok(())
    }
}

impl Call<'_> {
    /// Pinned memory for a copy of `matrix`, which no queued work uses.
    fn staging(&mut self, stream: &Stream, matrix: &Operand) -> Result<Staging> {
        let (device, bytes) = (stream.device(), matrix.inner * matrix.lines * matrix.size);
        let serves =
            |spare: &mut Staging| spare.memory.bytes() >= bytes && spare.used.is_done().unwrap_or(false);
        match self.live_mut().spare.take_if(serves) {
            Some(spare) => Ok(spare),
            None => Ok(Staging {
                memory: Allocation::new(device, bytes, Memory::Pinned)?,
                used: Event::new(device)?,
            }),
        }
    }

    /// What is not kept lasts until the device is idle.
    fn keep(&mut self, staging: Staging) {
        let (bytes, spare) = (staging.memory.bytes(), &mut self.live_mut().spare);
        if bytes <= LARGEST_SPARE && spare.as_ref().is_none_or(|spare| spare.memory.bytes() < bytes) {
            *spare = Some(staging);
        }
    }
}

/// Hands over blocks of at most [`PIECE`] bytes, and at least one.
fn in_pieces<T: Pod>(
    name: &'static str,
    from: Matrix<'_, T>,
    mut to: MatrixMut<'_, T>,
    mut copy: impl FnMut(Matrix<'_, T>, MatrixMut<'_, T>) -> Result<()>,
) -> Result<()> {
    check_shapes(name, from.shape(), to.0.shape())?;
    let ((rows, columns), room) = (from.shape(), PIECE / size_of::<T>());
    if rows * columns <= room {
        return copy(from, to);
    }
    let inner = from.lines.inner.min(room);
    let (height, width) = from.order().arrange(inner, room / inner);
    let cuts = |len: usize, step: usize| (0..len).step_by(step).map(move |at| at..len.min(at + step));
    for (rows, columns) in
        cuts(rows, height).flat_map(|rows| cuts(columns, width).map(move |it| (rows.clone(), it)))
    {
        copy(from.block(rows.clone(), columns.clone())?, to.block(rows, columns)?)?;
    }
    Ok(())
}

fn source<T: Pod>(
    name: &'static str,
    from: &Matrix<'_, T>,
    device: Option<&comm_gpu::Device>,
) -> Result<Operand> {
    if from.is_conjugated {
        return Err(Error::invalid(
            name,
            "the source is an adjoint; copy the matrix, and take the adjoint of that",
        ));
    }
    from.lines.locate(name, "the source", device)
}

fn check_shapes(name: &'static str, from: (usize, usize), to: (usize, usize)) -> Result<()> {
    if from == to {
        return Ok(());
    }
    let detail = format!(
        "the source is {} x {} and the destination {} x {}; they must be equal",
        from.0, from.1, to.0, to.1
    );
    Err(Error::invalid(name, detail))
}

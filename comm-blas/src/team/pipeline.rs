//! Broadcasts the panels of one step while those of the step before are multiplied.
//!
//! There are two buffers for each factor, used in turn. A second thread fills them on the host, since a broadcast
//! advances only while some thread is in it and the library's product cannot be interrupted. On a GPU a second
//! stream does.

use std::sync::mpsc::channel;
use std::thread;

use comm_core::internal::without_signals;
use comm_core::{Error, Result, Team};
use comm_gpu::internal::Event;
use comm_gpu::{Array, Device, Gpu, Stream};

use super::grid::Axes;
use super::plan::{CALL, Panel, Step};
use crate::routines::{copy_on_host, copy_on_stream};
use crate::view::Operand;
use crate::{Context, Element, Matrix, Vector, VectorMut, zeroed};

/// One rank's part in a product. Side 0 is `a` and the rank's row, and side 1 is `b` and its column.
pub(super) struct Pipeline<'a, T> {
    pub(super) context: &'a Context,
    pub(super) blocks: [Matrix<'a, T>; 2],
    pub(super) steps: &'a [Step],
    /// Whether the side has other ranks. If not, its panels are multiplied where they lie.
    pub(super) travels: [bool; 2],
}

/// Takes a step, and the buffers that hold its panels.
type Arrived<'a, T> = &'a mut dyn FnMut(&Step, [Vector<'_, T>; 2]) -> Result<()>;

/// For each turn, a buffer for each side.
#[expect(clippy::large_enum_variant, reason = "a product has one")]
pub(super) enum Buffers<T> {
    Host([[Vec<T>; 2]; 2]),
    Device([[Array<T>; 2]; 2]),
}

impl<T: Element> Buffers<T> {
    pub(super) fn new(pipeline: &Pipeline<'_, T>) -> Result<Self> {
        fn each<B>(make: impl Fn(usize) -> Result<B>) -> Result<[[B; 2]; 2]> {
            Ok([[make(0)?, make(1)?], [make(0)?, make(1)?]])
        }
        let widest = pipeline.steps.iter().map(|step| step.width).max().unwrap_or(0);
        let len = |side: usize| {
            let (rows, columns) = panel_shape(&pipeline.blocks, side, widest);
            if pipeline.travels[side] { rows.saturating_mul(columns) } else { 0 }
        };
        match pipeline.context.device() {
            None => each(|side| zeroed(len(side))).map(Self::Host),
            Some(device) => each(|side| device.alloc(len(side))).map(Self::Device),
        }
    }
}

fn panel_shape<T: Element>(blocks: &[Matrix<'_, T>; 2], side: usize, width: usize) -> (usize, usize) {
    if side == 0 { (blocks[0].rows(), width) } else { (width, blocks[1].columns()) }
}

/// The panel where it lies in its owner's block.
fn own_panel<'a, T: Element>(blocks: &[Matrix<'a, T>; 2], side: usize, step: &Step) -> Result<Matrix<'a, T>> {
    let (block, first) = (blocks[side], step.panels[side].offset);
    let terms = first..first + step.width;
    if side == 0 { block.block(0..block.rows(), terms) } else { block.block(terms, 0..block.columns()) }
}

/// Where the root copies its panel to in `buffer`, and from. `None` if it is empty.
fn packing<T: Element>(
    panel: Matrix<'_, T>,
    buffer: VectorMut<'_, T>,
    device: Option<&Device>,
) -> Result<Option<(Operand, Operand)>> {
    let to = Matrix::new(buffer.0, panel.rows(), panel.columns(), panel.order())?;
    let (to, from) =
        (to.lines.locate(CALL, "a buffer", device)?, panel.lines.locate(CALL, "a panel", device)?);
    Ok((!to.is_empty()).then_some((to, from)))
}

impl<T: Element> Pipeline<'_, T> {
    /// Gives each step's panels to `multiply`, and returns when all is done.
    pub(super) fn run(
        &self,
        axes: &mut Axes,
        buffers: &mut Buffers<T>,
        mut multiply: impl FnMut(Matrix<'_, T>, Matrix<'_, T>),
    ) -> Result<()> {
        let mut arrived = |step: &Step, buffers: [Vector<'_, T>; 2]| {
            multiply(self.panel(0, step, buffers[0])?, self.panel(1, step, buffers[1])?);
            Ok(())
        };
        match buffers {
            Buffers::Host(buffers) => self.on_host(&mut axes.teams, buffers, &mut arrived),
            Buffers::Device(buffers) => self.on_device(axes, buffers, &mut arrived),
        }
    }

    fn panel<'b>(&'b self, side: usize, step: &Step, buffer: Vector<'b, T>) -> Result<Matrix<'b, T>> {
        if !self.travels[side] {
            return own_panel(&self.blocks, side, step);
        }
        let (Panel { order, is_conjugated, .. }, (rows, columns)) =
            (step.panels[side], panel_shape(&self.blocks, side, step.width));
        let mut panel = Matrix::new(buffer, rows, columns, order)?;
        panel.is_conjugated = is_conjugated;
        Ok(panel)
    }

    fn on_host(
        &self,
        teams: &mut [Team; 2],
        buffers: &mut [[Vec<T>; 2]; 2],
        arrived: Arrived<'_, T>,
    ) -> Result<()> {
        let Self { blocks, steps, travels, .. } = self;
        thread::scope(|scope| {
            let ((give_back, free), (deliver, filled)) = (channel::<&mut [Vec<T>; 2]>(), channel());
            let broadcasts = move || {
                // Only a mutable reference to teams may go to another thread.
                let teams: &mut [Team; 2] = teams;
                for (step, buffers) in steps.iter().zip(free) {
                    for side in (0..2).filter(|&side| travels[side]) {
                        let ((rows, columns), root) =
                            (panel_shape(blocks, side, step.width), step.panels[side].root);
                        let buffer = &mut buffers[side][..rows * columns];
                        if teams[side].rank() == root
                            && let Some((to, from)) =
                                packing(own_panel(blocks, side, step)?, (&mut *buffer).into(), None)?
                        {
                            // SAFETY: both are checked views of one shape and order, and the buffer is borrowed.
                            unsafe { copy_on_host::<T>(to, from, false) };
                        }
                        teams[side].broadcast(buffer, root)?;
                    }
                    _ = deliver.send(buffers);
                }
                Ok(())
            };
            let builder = thread::Builder::new().name("unicomm-summa".into());
            let helper = without_signals(|| builder.spawn_scoped(scope, broadcasts))
                .map_err(|error| Error::system("start the thread that broadcasts panels", error))?;
            buffers.iter_mut().for_each(|turn| _ = give_back.send(turn));
            for (step, buffers) in steps.iter().zip(filled) {
                arrived(step, buffers.each_ref().map(Vector::from))?;
                _ = give_back.send(buffers);
            }
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn on_device(
        &self,
        axes: &mut Axes,
        buffers: &[[Array<T>; 2]; 2],
        arrived: Arrived<'_, T>,
    ) -> Result<()> {
        let compute = self.context.stream()?;
        let device = compute.device();
        for side in (0..2).filter(|&side| self.travels[side]) {
            if axes.gpus[side].is_none() {
                axes.gpus[side] = Some(Gpu::with_device(&axes.teams[side], device.number())?);
            }
        }
        let (transfer, filled) = (device.stream()?, Event::new(device)?);
        // For each turn, the last product that read its buffers; at first, the work that wrote the blocks.
        let read = [Event::new(device)?, Event::new(device)?];
        read.iter().try_for_each(|event| event.record(&compute))?;
        for (step, (buffers, read)) in self.steps.iter().zip(buffers.iter().zip(&read).cycle()) {
            read.hold(&transfer)?;
            for (side, gpu) in axes.gpus.iter().enumerate() {
                gpu.as_ref()
                    .map_or(Ok(()), |gpu| self.broadcast(gpu, side, step, &buffers[side], &transfer))?;
            }
            filled.record(&transfer).and_then(|()| filled.hold(&compute))?;
            arrived(step, buffers.each_ref().map(Vector::from))?;
            read.record(&compute)?;
        }
        transfer.synchronize().and_then(|()| compute.synchronize())
    }

    fn broadcast(
        &self,
        gpu: &Gpu,
        side: usize,
        step: &Step,
        buffer: &Array<T>,
        stream: &Stream,
    ) -> Result<()> {
        let ((rows, columns), root) = (panel_shape(&self.blocks, side, step.width), step.panels[side].root);
        if gpu.rank() == root
            && let Some((to, from)) =
                packing(own_panel(&self.blocks, side, step)?, buffer.into(), Some(stream.device()))?
        {
            // SAFETY: both are checked views of one shape and order on that device, and the buffer is this call's own.
            unsafe { copy_on_stream(stream, to, from) }?;
        }
        gpu.broadcast(buffer.slice(..rows * columns), root, stream)
    }
}

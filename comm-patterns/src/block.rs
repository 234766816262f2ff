//! One rank's box of a global array, and where its cells lie in memory.

use std::ops::Range;

use comm_core::{Error, Result};

/// One rank's box of a global array of any dimension.
///
/// The rank keeps it in a *local array*: the box with [`ghosts`](Self::ghosts) more cells at both ends of each
/// dimension. Both arrays are in row-major order, so the last index runs fastest. A block may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    global_shape: Vec<usize>,
    start: Vec<usize>,
    shape: Vec<usize>,
    ghosts: Vec<usize>,
    local_shape: Vec<usize>,
}

impl Block {
    /// The box of `shape` cells from `start`, in an array of `global_shape`. It has no ghost cells.
    pub fn new(global_shape: &[usize], start: &[usize], shape: &[usize]) -> Result<Self> {
        let inside = |d: usize| start[d].checked_add(shape[d]).is_some_and(|end| end <= global_shape[d]);
        let dimensions = global_shape.len();
        if start.len() != dimensions || shape.len() != dimensions || !(0..dimensions).all(inside) {
            let detail = format!("a box of {shape:?} from {start:?} is not in an array of {global_shape:?}");
            return Err(Error::invalid("making a block", detail));
        }
        require_countable(global_shape)?;
        Ok(Self {
            global_shape: global_shape.into(),
            start: start.into(),
            shape: shape.into(),
            ghosts: vec![0; dimensions],
            local_shape: shape.into(),
        })
    }

    /// The same box, in a local array with `widths[d]` ghost cells at both ends of dimension `d`.
    pub fn with_ghosts(&self, widths: &[usize]) -> Result<Self> {
        if widths.len() != self.shape.len() {
            let detail = format!("{} dimensions need as many widths, not {widths:?}", self.shape.len());
            return Err(Error::invalid("making a block", detail));
        }
        let pad = |(len, width): (&usize, &usize)| len.saturating_add(width.saturating_mul(2));
        let local_shape = Vec::from_iter(self.shape.iter().zip(widths).map(pad));
        require_countable(&local_shape)?;
        Ok(Self { ghosts: widths.into(), local_shape, ..self.clone() })
    }

    /// The cells of the global array along each dimension.
    pub fn global_shape(&self) -> &[usize] {
        &self.global_shape
    }

    /// The global index of the box's first cell.
    pub fn start(&self) -> &[usize] {
        &self.start
    }

    /// The cells of the box along each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The ghost cells at each end of each dimension.
    pub fn ghosts(&self) -> &[usize] {
        &self.ghosts
    }

    /// The cells of the local array along each dimension, ghost cells included.
    pub fn local_shape(&self) -> &[usize] {
        &self.local_shape
    }

    /// The length of the local array, ghost cells included.
    pub fn local_len(&self) -> usize {
        self.local_shape.iter().product()
    }

    /// The rows of the box, in order. Each is the position of its first cell in the flat global array, and
    /// its cells in the local array. An empty block has none.
    pub fn rows(&self) -> impl Iterator<Item = (usize, Range<usize>)> + '_ {
        let (&len, outer) = self.shape.split_last().unwrap_or((&1, &[]));
        let count = if len == 0 { 0 } else { outer.iter().product() };
        (0..count).map(move |row| {
            let (mut rest, mut global, mut local) = (row * len, 0, 0);
            let (mut global_stride, mut local_stride) = (1, 1);
            for d in (0..self.shape.len()).rev() {
                global += (self.start[d] + rest % self.shape[d]) * global_stride;
                local += (self.ghosts[d] + rest % self.shape[d]) * local_stride;
                rest /= self.shape[d];
                global_stride *= self.global_shape[d];
                local_stride *= self.local_shape[d];
            }
            (global, local..local + len)
        })
    }
}

/// Refuses a shape for which any product of lengths could overflow.
fn require_countable(shape: &[usize]) -> Result<()> {
    let cells = shape.iter().try_fold(1_isize, |cells, &len| cells.checked_mul(len.max(1).try_into().ok()?));
    cells.map(drop).ok_or_else(|| {
        Error::invalid("making a block", format!("an array of {shape:?} has too many cells to count"))
    })
}

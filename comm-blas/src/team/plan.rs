//! Checks that the ranks' blocks fit together, and cuts their product into steps.

use bytemuck::{Pod, Zeroable};
use comm_core::internal::agreement::Signature;
use comm_core::{Error, Result};

use crate::{Element, Matrix, Order};

pub(super) const CALL: &str = "summa";

/// The terms that one step adds. Libraries cut sums into pieces of about this length themselves, so a step runs
/// at their full speed, and the first broadcast, which nothing hides, stays short.
const WIDEST: usize = 512;

/// What a rank tells the others about its call.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct CallRecord {
    pub(super) signature: Signature,
    /// The rows and columns of `a`, `b` and `c`.
    shapes: [[usize; 2]; 3],
    /// For `a` and `b`, whether it is in row order, and whether it is conjugated.
    forms: [[usize; 2]; 2],
}

impl CallRecord {
    pub(super) fn new<T: Element>(signature: Signature, matrices: [&Matrix<'_, T>; 3]) -> Self {
        let form = |of: &Matrix<'_, T>| [of.order() == Order::RowMajor, of.is_conjugated].map(usize::from);
        Self {
            signature,
            shapes: matrices.map(|matrix| matrix.shape().into()),
            forms: [form(matrices[0]), form(matrices[1])],
        }
    }
}

/// Some columns of `a`, or the same rows of `b`, as this rank's row or column of the grid has them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Panel {
    /// Its owner, within that row or column.
    pub(super) root: usize,
    /// Where it begins in the owner's block.
    pub(super) offset: usize,
    pub(super) order: Order,
    pub(super) is_conjugated: bool,
}

/// `c += a's panel * b's panel`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub(super) panels: [Panel; 2],
    pub(super) width: usize,
}

/// The steps of the rank at `(row, column)`, once the records have been checked.
pub(super) fn steps(all: &[CallRecord], columns: usize, (row, column): (usize, usize)) -> Vec<Step> {
    // The owners along the sum: this rank's row for a, and its column for b.
    let owners = |side: usize| -> Vec<&CallRecord> {
        match side {
            0 => all[row * columns..][..columns].iter().collect(),
            _ => all[column..].iter().step_by(columns).collect(),
        }
    };
    let (owners, mut places, mut steps) = ([owners(0), owners(1)], [(0, 0); 2], Vec::new());
    loop {
        let mut width = WIDEST;
        for (side, (root, offset)) in places.iter_mut().enumerate() {
            let depth = |root: usize| owners[side].get(root).map(|owner| owner.shapes[side][1 - side]);
            while depth(*root) == Some(*offset) {
                (*root, *offset) = (*root + 1, 0);
            }
            let Some(depth) = depth(*root) else { return steps };
            width = width.min(depth - *offset);
        }
        let panel = |side: usize| {
            let (root, offset) = places[side];
            let [is_by_rows, is_conjugated] = owners[side][root].forms[side].map(|flag| flag == 1);
            Panel {
                root,
                offset,
                order: if is_by_rows { Order::RowMajor } else { Order::ColumnMajor },
                is_conjugated,
            }
        };
        steps.push(Step { panels: [panel(0), panel(1)], width });
        places.iter_mut().for_each(|(_, offset)| *offset += width);
    }
}

/// All ranks come to the same verdict.
pub(super) fn check(all: &[CallRecord], columns: usize) -> Result<()> {
    let refuse = |detail: String| Err(Error::invalid(CALL, detail));
    for (rank, record) in all.iter().enumerate() {
        let [[a_rows, a_columns], [b_rows, b_columns], [c_rows, c_columns]] = record.shapes;
        if (a_rows, b_columns) != (c_rows, c_columns) {
            return refuse(format!(
                "on rank {rank}, a is {a_rows} x {a_columns}, b is {b_rows} x {b_columns} and c is {c_rows} x \
                 {c_columns}; c must have the rows of a and the columns of b"
            ));
        }
        let neighbours = [(rank - rank % columns, "row"), (rank % columns, "column")];
        for (matrix, name) in ["a", "b"].into_iter().enumerate() {
            for (axis, (first, line)) in neighbours.into_iter().enumerate() {
                let (theirs, ours) = (all[first].shapes[matrix][axis], record.shapes[matrix][axis]);
                if theirs != ours {
                    return refuse(format!(
                        "ranks {first} and {rank} share a {line} of the grid, but have {theirs} and \
                         {ours} {line}s of {name}"
                    ));
                }
            }
        }
    }
    let a_columns: u128 = all[..columns].iter().map(|record| record.shapes[0][1] as u128).sum();
    let b_rows: u128 = all.iter().step_by(columns).map(|record| record.shapes[1][0] as u128).sum();
    if a_columns != b_rows {
        return refuse(format!(
            "a has {a_columns} columns in all and b has {b_rows} rows; they must be equal"
        ));
    }
    Ok(())
}

/// Whether the whole of `c` is empty, so that there is nothing to do however long the sums are.
pub(super) fn is_empty(all: &[CallRecord]) -> bool {
    all.iter().all(|record| record.shapes[2].contains(&0))
}

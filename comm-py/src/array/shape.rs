//! What a collective compares of an array's shape, besides its length.

use crate::error::Refusal;

/// Dimensions of one index are left out, since they do not change the order of elements. A flat array has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shape {
    /// As `untyped::with_shape` takes it.
    pub(crate) code: u32,
    /// The elements in a row, in a plane and in a box, as far as the array has several of those. Then zeros.
    rows: [u32; 3],
}

impl Shape {
    #[inline]
    pub(crate) fn of(extents: &[isize]) -> Self {
        if extents.len() < 2 { Self::default() } else { Self::of_several(extents) }
    }

    fn of_several(extents: &[isize]) -> Self {
        let outermost = extents.iter().position(|&extent| extent > 1).filter(|_| !extents.contains(&0));
        let inner = outermost.map_or(&[][..], |at| &extents[at + 1..]);
        let (mut rows, mut row, mut hash) = ([0; 3], 1u64, 0u64);
        for (at, &extent) in inner.iter().rev().filter(|&&extent| extent > 1).enumerate() {
            row = row.wrapping_mul(extent as u64);
            hash = (hash.rotate_left(29) ^ row).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            rows.get_mut(at).into_iter().for_each(|it| *it = row.try_into().unwrap_or(0));
        }
        let is_matrix = rows[1] == 0 && row < 1 << 29;
        Self { code: if is_matrix { rows[0] << 1 } else { (hash >> 34) as u32 | 1 }, rows }
    }

    /// Checks that `whole` can be read as blocks of `block` elements with this array's indices. Either may merge dimensions
    /// that the other keeps apart. `is_block` says that this array is one such block, and not a whole too.
    #[cold]
    pub(crate) fn check_blocks(self, is_block: bool, whole: Self, block: usize) -> Result<(), Refusal> {
        let covers = |this: Self, that: Self| {
            that.rows.iter().all(|row| *row == 0 || *row as usize >= block || this.rows.contains(row))
        };
        let splits_a_block = |&row: &u32| row as usize > block && !(row as usize).is_multiple_of(block);
        if (covers(self, whole) || covers(whole, self))
            && !(is_block && whole.rows.iter().any(splits_a_block))
        {
            return Ok(());
        }
        Err("the shapes of the input and the output disagree; the ranks' blocks lie along the first dimension, so give \
             both the same later ones, or pass one flat"
            .into())
    }
}

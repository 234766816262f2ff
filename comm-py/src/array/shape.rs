//! What ranks compare of an array's shape, besides its length.

use unicomm::{Error, Result, Status};

use crate::element::{Dtype, ELEMENTS, Element};
use crate::error::Refusal;

/// Dimensions of one index are left out, since they do not change the order of elements. A flat array has the default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Shape {
    /// As `untyped::with_shape` takes it.
    pub(crate) code: u32,
    /// The elements in a row, in a plane and in a box, as far as the array has several of those. Then zeros.
    rows: [u32; 3],
    /// The code of a matrix whose rows are this array's last dimension, however few of them it has.
    pub(crate) row_code: u32,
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
        let row_code = extents.last().filter(|&&last| last > 1).map_or(0, |&last| (last as u32) << 3 >> 2);
        Self { code: if is_matrix { rows[0] << 1 } else { (hash >> 34) as u32 | 1 }, rows, row_code }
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

/// What a message says of its array: 12 bits for the shape, and 4 for the type. Each is 0 if it fits any.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Contents(pub(crate) u16);

impl Contents {
    #[inline]
    pub(crate) fn of(dtype: Dtype, shape: Shape) -> Self {
        let element = match dtype.element {
            Element::U8 | Element::Other => 0,
            element => element as u16 + 1,
        };
        // The lowest bit still tells a matrix from other shapes.
        let shape = if shape.code == 0 { 0 } else { ((shape.code >> 1) % 2047 + 1) << 1 | shape.code & 1 };
        Self((shape as u16) << 4 | element)
    }

    /// Checks a message that was received into such an array, of `room` elements.
    #[inline]
    pub(crate) fn check(self, status: Status, room: usize) -> Result<Status> {
        if status.contents == self.0 { Ok(status) } else { self.check_other(status, room) }
    }

    #[cold]
    fn check_other(self, status: Status, room: usize) -> Result<Status> {
        let [sent, own] = [status.contents, self.0].map(|it| (usize::from(it & 15), it >> 4));
        // A shorter message may have fewer dimensions than the array, of which the codes say too little.
        let are_comparable = sent.1 != 0 && own.1 != 0 && (status.len == room || (sent.1 | own.1) & 1 == 0);
        let problem = if sent.0 != own.0 && sent.0 != 0 && own.0 != 0 {
            format!(
                "holds {}, but the array {}; give both one type",
                ELEMENTS[sent.0 - 1].1,
                ELEMENTS[own.0 - 1].1
            )
        } else if sent.0 == own.0 && are_comparable {
            "has another shape than the array; give both the same dimensions after the first, or pass one flat".into()
        } else {
            return Ok(status);
        };
        let Status { source, tag, .. } = status;
        Err(Error::invalid(
            "recv",
            format!("the message from rank {source} with tag {tag}, now used up, {problem}"),
        ))
    }
}

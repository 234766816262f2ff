//! One pass over a local array, which copies some of its cells.
//!
//! The time goes into cache and TLB misses. So a pass takes its cells in the order of memory, and both ends of a row
//! together. Unpacking runs backwards, since the end of the array is what packing has left in the caches.

use super::cells::{Cells, prefetch};

/// While a piece is unpacked, the start of a later one is fetched from the core that packed it.
const PIECES_AHEAD: usize = 2;
const BYTES_AHEAD: usize = 2048;

/// `P` says where a piece's cells are copied to or from.
pub(super) struct Pass<P> {
    pieces: Vec<Piece<P>>,
    /// The bytes of a cell.
    cell: usize,
}

struct Piece<P> {
    cells: Cells,
    place: P,
    /// Cells of the same shape in the same rows: how many bytes further on they lie, and their place.
    twin: Option<(usize, P)>,
}

impl<P: Copy> Pass<P> {
    pub(super) fn new(mut all: Vec<(Cells, P)>, cell: usize) -> Self {
        all.sort_by_key(|(cells, _)| cells.first());
        let mut pieces = Vec::<Piece<P>>::new();
        for (cells, place) in all {
            match pieces.last_mut() {
                Some(last) if last.twin.is_none() && last.cells.shares_rows_with(&cells, cell) => {
                    last.twin = Some(((cells.first() - last.cells.first()) * cell, place));
                }
                _ => pieces.push(Piece { cells, place, twin: None }),
            }
        }
        Self { pieces, cell }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Copies each piece's cells to consecutive bytes, from `address` of its place on.
    ///
    /// # Safety
    /// The cells of `array` are readable, those bytes are writable, and the two do not overlap.
    #[inline]
    pub(super) unsafe fn pack(&self, array: *const u8, address: impl Fn(P) -> *mut u8) {
        for Piece { cells, place, twin } in &self.pieces {
            let first = address(*place);
            // SAFETY: the caller's promise.
            unsafe {
                match twin.map(|(shift, place)| (array.add(shift), address(place))) {
                    None => cells.copy(self.cell, move |start, at| [(first.add(at), array.add(start))]),
                    Some((shifted, second)) => cells.copy(self.cell, move |start, at| {
                        [(first.add(at), array.add(start)), (second.add(at), shifted.add(start))]
                    }),
                }
            }
        }
    }

    /// The reverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// The cells of `array` are writable, the packed bytes are readable, and the two do not overlap.
    #[inline]
    pub(super) unsafe fn unpack(&self, array: *mut u8, address: impl Fn(P) -> *const u8) {
        let fetch = |Piece { cells, place, twin }: &Piece<P>| {
            let len = BYTES_AHEAD.min(cells.len() * self.cell);
            prefetch(address(*place), len);
            twin.inspect(|&(_, place)| prefetch(address(place), len));
        };
        let mut ahead = self.pieces.iter().rev();
        ahead.by_ref().take(PIECES_AHEAD).for_each(fetch);
        for Piece { cells, place, twin } in self.pieces.iter().rev() {
            ahead.next().into_iter().for_each(fetch);
            let first = address(*place);
            // SAFETY: the caller's promise.
            unsafe {
                match twin.map(|(shift, place)| (array.add(shift), address(place))) {
                    None => cells.copy(self.cell, move |start, at| [(array.add(start), first.add(at))]),
                    Some((shifted, second)) => cells.copy(self.cell, move |start, at| {
                        [(array.add(start), first.add(at)), (shifted.add(start), second.add(at))]
                    }),
                }
            }
        }
    }
}

impl Pass<usize> {
    /// Copies each piece's cells within `array`, keeping their shape. Its place is the byte to which the first goes.
    ///
    /// # Safety
    /// The sources are readable, the targets are writable, and no source is a target.
    pub(super) unsafe fn copy_within(&self, array: *mut u8) {
        for Piece { cells, place, twin } in &self.pieces {
            let origin_for = |place: usize| array.wrapping_add(place).wrapping_sub(cells.first() * self.cell);
            let (first, array) = (origin_for(*place), array.cast_const());
            // SAFETY: the caller's promise.
            unsafe {
                match twin.map(|(shift, place)| (array.add(shift), origin_for(place))) {
                    None => {
                        cells.copy(self.cell, move |start, _| [(first.wrapping_add(start), array.add(start))])
                    }
                    Some((shifted, second)) => cells.copy(self.cell, move |start, _| {
                        [
                            (first.wrapping_add(start), array.add(start)),
                            (second.wrapping_add(start), shifted.add(start)),
                        ]
                    }),
                }
            }
        }
    }
}

//! A view as addresses, once it has been checked, and whether two have a byte in common.

use comm_gpu::internal::Address;

/// What a routine does to a matrix that is stored in column order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    Plain,
    Transpose,
    Adjoint,
    /// No library has this, so it takes a copy. It arises only where orders are mixed.
    Conjugate,
}

/// `count` matrices, `step` apart, of `lines` columns, `leading` apart, of `inner` elements of `size` bytes.
/// A vector is a matrix of one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operand {
    pub(crate) start: Address,
    pub(crate) size: usize,
    pub(crate) inner: usize,
    pub(crate) lines: usize,
    pub(crate) leading: usize,
    pub(crate) count: usize,
    pub(crate) step: usize,
    pub(crate) op: Op,
}

impl Operand {
    pub(crate) fn is_empty(&self) -> bool {
        self.inner == 0 || self.lines == 0 || self.count == 0
    }

    /// The bytes in a copy with no gaps, or more than any memory has. Its own buffer does not bound
    /// that, since the matrices of a batch may overlap.
    pub(crate) fn dense_bytes(&self) -> usize {
        [self.inner, self.lines, self.size].into_iter().fold(self.distinct(), usize::saturating_mul)
    }

    /// Whether there is no gap between its lines.
    pub(crate) fn is_dense(&self) -> bool {
        self.leading == self.inner
    }

    /// The same shape with no gaps, at another place.
    pub(crate) fn dense_at(self, start: Address) -> Self {
        Self { start, leading: self.inner.max(1), step: self.inner * self.lines, ..self }
    }

    /// One matrix of a batch.
    pub(crate) fn nth(self, index: usize) -> Self {
        Self { start: self.start + (index * self.step * self.size) as Address, count: 1, ..self }
    }

    /// How many different matrices it has.
    pub(crate) fn distinct(&self) -> usize {
        if self.step == 0 { 1 } else { self.count }
    }

    pub(crate) fn pointer<T>(&self) -> *mut T {
        self.start as *mut T
    }

    /// Each way to move within it: the bytes of a move, and the most moves.
    fn moves(&self) -> [(u64, u64); 3] {
        let batch = (self.step * self.size, self.count - 1);
        [(1, self.inner * self.size - 1), (self.leading * self.size, self.lines - 1), batch]
            .map(|(bytes, most)| (bytes as u64, most as u64))
    }

    /// Exact, since blocks of one matrix interleave without touching.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        if self.is_empty() || other.is_empty() {
            return false;
        }
        // A common byte is some moves on from this one's first, and some moves back from the other's last.
        let (ours, theirs) = (self.moves(), other.moves());
        let Some(distance) = (other.start + reach(&theirs)).checked_sub(self.start) else { return false };
        if distance > reach(&ours) + reach(&theirs) {
            return false;
        }
        let mut moves = [ours, theirs].concat();
        moves.retain(|&(bytes, most)| bytes > 0 && most > 0);
        moves.sort_unstable_by(|one, other| other.cmp(one));
        moves.dedup_by(|one, kept| {
            kept.1 += if one.0 == kept.0 { one.1 } else { 0 };
            one.0 == kept.0
        });
        covers(&moves, distance)
    }

    /// Whether two matrices of its batch overlap.
    pub(crate) fn overlaps_itself(&self) -> bool {
        self.count > 1 && self.nth(0).overlaps(&Self { count: self.count - 1, ..self.nth(1) })
    }
}

fn reach(moves: &[(u64, u64)]) -> u64 {
    moves.iter().map(|(bytes, most)| bytes * most).sum()
}

/// Whether some of the moves, which come longest first, add up to `distance`.
fn covers(moves: &[(u64, u64)], distance: u64) -> bool {
    let Some((&(bytes, most), rest)) = moves.split_first() else { return distance == 0 };
    let fewest = distance.saturating_sub(reach(rest)).div_ceil(bytes);
    (fewest..=most.min(distance / bytes)).any(|taken| covers(rest, distance - taken * bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A bit for each element, as often as it occurs.
    fn elements(operand: &Operand) -> Vec<u128> {
        let line = |matrix, line| operand.start as usize / 4 + matrix * operand.step + line * operand.leading;
        let lines = (0..operand.count).flat_map(|matrix| (0..operand.lines).map(move |at| line(matrix, at)));
        lines.flat_map(|first| (first..first + operand.inner).map(|at| 1 << at)).collect()
    }

    #[test]
    fn overlap_is_that_of_the_sets_of_elements() {
        let mut state = 1u64;
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            ((state >> 33) % limit) as usize
        };
        let mut interleaved = 0;
        for _ in 0..20_000 {
            let [one, other] = [(); 2].map(|()| {
                let (start, inner, lines) = (4 * below(12) as Address, below(4), below(5));
                let (leading, count, step) = (inner + below(8), below(4), below(20));
                Operand { start, size: 4, inner, lines, leading, count, step, op: Op::Plain }
            });
            let [ours, theirs] = [one, other].map(|of| elements(&of).iter().fold(0, |all, bit| all | bit));
            assert_eq!(one.overlaps(&other), ours & theirs != 0, "{one:?} {other:?}");
            assert_eq!(one.overlaps_itself(), ours.count_ones() as usize != elements(&one).len(), "{one:?}");
            let ends_after = |one: u128, other: u128| 128 - one.leading_zeros() > other.trailing_zeros();
            interleaved +=
                usize::from(ours & theirs == 0 && ends_after(ours, theirs) && ends_after(theirs, ours));
        }
        assert!(interleaved > 100, "only {interleaved} cases interleave without touching");
    }
}

//! Moves with a count for each rank. As on one node, a checksum tells all ranks whether the counts agree.

use super::Task;
use crate::Result;
use crate::api::team::Team;
use crate::base::site::SiteText;
use crate::collective::moving::{Pattern, Window};
use crate::collective::varying::{Outgoing, checksum, counts_differ};
use crate::collective::{Call, Signature};
use crate::group::with_sites;

impl Team {
    /// # Safety
    /// The counts that are used add up to the lengths of their buffers.
    pub(in crate::collective) unsafe fn move_varying_across(
        &self,
        (call, signature): (Call, Signature),
        element: usize,
        (outgoing, division): (&[u8], Outgoing<'_>),
        (incoming, expected): (*mut u8, &dyn Fn(usize) -> usize),
    ) -> Result<()> {
        let (me, mut windows, mut from, mut to) = (self.rank(), Vec::with_capacity(self.size()), 0, 0);
        for rank in 0..self.size() {
            let (len, is_own_part) = match division {
                Outgoing::Counts(counts) => (counts[rank] * element, true),
                Outgoing::To(root) if root == rank => (outgoing.len(), false),
                Outgoing::ToAll => (outgoing.len(), false),
                Outgoing::To(_) | Outgoing::Nothing => (0, false),
            };
            let expects = expected(rank) * element;
            windows.push((Window { from, to: 0, len }, Window { from: 0, to, len: expects }));
            (from, to) = (from + if is_own_part { len } else { 0 }, to + expects);
        }
        let mut sum = [checksum(me, windows.iter().map(|(sends, expects)| (sends.len, expects.len)))];
        self.sum_all(signature, &mut sum)?;
        self.all_or_fail(call.name(), || {
            if sum != [0] {
                self.find_disagreement((call, signature), element, &windows)?;
            }
            let (outgoing, len) = (outgoing.as_ptr(), outgoing.len());
            // SAFETY: the caller's promise. This rank's own counts were checked against each other, and
            // no receive takes more than its window.
            unsafe {
                if !matches!(division, Outgoing::ToAll) {
                    return self
                        .run_across(signature, &Task::Exchange { outgoing, incoming, windows: &windows });
                }
                let windows = Vec::from_iter(windows.iter().map(|&(_, expects)| expects));
                self.context.copier.copy(incoming.add(windows[me].to), outgoing, len);
                self.run_across(signature, &Task::Share { buffer: incoming, windows: &windows })
            }
        })
    }

    /// Fails the team with the first pair of ranks whose counts differ.
    #[cold]
    fn find_disagreement(
        &self,
        (call, signature): (Call, Signature),
        element: usize,
        windows: &[(Window, Window)],
    ) -> Result<()> {
        let sends = Vec::from_iter(windows.iter().map(|(sends, _)| sends.len));
        let mut sent = vec![0usize; self.size()];
        let (outgoing, incoming, block) =
            (sends.as_ptr().cast(), sent.as_mut_ptr().cast(), size_of::<usize>());
        // SAFETY: both have a block for each rank.
        unsafe {
            self.run_across(signature, &Task::Move { pattern: Pattern::AllToAll, block, outgoing, incoming })?
        };
        let pair = |sender: usize| [sender, self.rank(), sent[sender], windows[sender].1.len];
        let differs = |[.., sent, expected]: &[usize; 4]| sent != expected;
        let reports =
            self.tell_all(signature, (0..self.size()).map(pair).find(differs).unwrap_or_default())?;
        let sites = self.tell_all(signature, SiteText::new(self.context.site()))?;
        reports.into_iter().filter(differs).min().map_or(Ok(()), |[sender, receiver, sent, expected]| {
            let error = counts_differ(call, (sender, sent / element), (receiver, expected / element));
            Err(self.group().fail(with_sites(error, sites.into_iter().enumerate())))
        })
    }
}

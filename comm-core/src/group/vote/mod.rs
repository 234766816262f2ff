//! One rank's part in an agreement that survives the loss of any others. It sends nothing itself.
//!
//! Each rank has a *view* of who is gone, which only grows, and the members that are left form a tree. A rank tells its
//! neighbours in the tree its whole state, its *vote*, and acts on the last vote of each. Flags go up the tree, the root's
//! proposal comes down, its acknowledgements go up, and then the root decides. When a view grows, that starts again.
//!
//! No rank decides before all that are left hold the proposal, and a root that holds one proposes it again. So all ranks
//! that decide, decide the same.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub(crate) gone: BTreeSet<usize>,
    /// Those of them that are sure to take no further part. The rest cannot be reached, and may be going on by themselves.
    pub(crate) ended: BTreeSet<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Decision {
    /// The bits that all members that were left had set.
    pub(crate) flags: u64,
    /// What one of them gave.
    pub(crate) name: u64,
    pub(crate) view: View,
}

/// How far a rank has come in its view.
const ABSENT: u64 = 0;
const ENTERED: u64 = 1;
const GATHERED: u64 = 2;
const PROPOSED: u64 = 3;
const ACKNOWLEDGED: u64 = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Vote {
    /// How many agreements the rank has finished in this team.
    pub(super) number: u64,
    stage: u64,
    /// Those of the rank and all below it, once it has gathered them.
    flags: u64,
    pub(super) view: View,
    proposal: Option<Decision>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Outcome {
    Decided(Decision),
    /// Another rank counts this one as gone.
    GivenUp,
    /// Those that cannot be reached, of which this is the first, may be the side that goes on.
    Outnumbered(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Voter {
    rank: usize,
    size: usize,
    /// A parent's place among those that are left is its child's, with the lowest digit in this base that is not 0 cleared.
    radix: usize,
    /// This rank's flags and name.
    input: [u64; 2],
    pub(super) vote: Vote,
}

impl Voter {
    pub(super) fn new(rank: usize, size: usize, radix: usize) -> Self {
        Self { rank, size, radix, input: [0; 2], vote: Vote::default() }
    }

    pub(super) fn enter(&mut self, flags: u64, name: u64) {
        (self.input, self.vote.stage) = ([flags, name], ENTERED);
    }

    pub(super) fn note_gone(&mut self, rank: usize, has_ended: bool) {
        let view = &mut self.vote.view;
        if view.gone.insert(rank) | (has_ended && view.ended.insert(rank)) {
            self.vote.stage = ENTERED;
        }
    }

    /// The member at a place among those that are left.
    fn rank_at(&self, place: usize) -> usize {
        self.vote.view.gone.iter().fold(place, |rank, &gone| rank + usize::from(gone <= rank))
    }

    /// Its parent and its children.
    pub(super) fn neighbours(&self) -> (Option<usize>, Vec<usize>) {
        let gone = &self.vote.view.gone;
        let (place, left) = (self.rank - gone.range(..self.rank).count(), self.size - gone.len());
        let (mut unit, mut children) = (1, Vec::new());
        while unit < left && place % (unit * self.radix) == 0 {
            let places = (1..self.radix).map(|digit| place + digit * unit).filter(|&child| child < left);
            children.extend(places.map(|child| self.rank_at(child)));
            unit *= self.radix;
        }
        ((place > 0).then(|| self.rank_at(place - place % (unit * self.radix))), children)
    }

    /// Takes all steps that the last votes of other members allow.
    pub(super) fn advance(&mut self, heard: &BTreeMap<usize, Vote>) -> Option<Outcome> {
        for (rank, theirs) in heard {
            if self.vote.view.gone.contains(rank) {
                continue;
            } else if theirs.view.gone.contains(&self.rank) {
                return Some(Outcome::GivenUp);
            } else if theirs.number > self.vote.number {
                return Some(self.decide());
            } else if theirs.view != self.vote.view {
                theirs
                    .view
                    .gone
                    .iter()
                    .for_each(|&gone| self.note_gone(gone, theirs.view.ended.contains(&gone)));
            }
        }
        let View { gone, ended } = &self.vote.view;
        if let Some(&first) = gone.difference(ended).next() {
            // Of two equal sides, that with the lower rank goes on.
            if (self.size - gone.len(), first) < (gone.len() - ended.len(), self.rank_at(0)) {
                return Some(Outcome::Outnumbered(first));
            }
        }
        let ((parent, children), [flags, name], own) = (self.neighbours(), self.input, &mut self.vote);
        let at = |rank: &usize, stage| {
            heard.get(rank).filter(|it| (it.number, &it.view) == (own.number, &own.view) && it.stage >= stage)
        };
        if own.stage == ENTERED {
            own.flags =
                children.iter().try_fold(flags, |all, child| Some(all & at(child, GATHERED)?.flags))?;
            own.stage = GATHERED;
        }
        if own.stage == GATHERED {
            own.proposal = match &parent {
                Some(parent) => at(parent, PROPOSED)?.proposal.clone(),
                None => {
                    own.proposal.take().or(Some(Decision { flags: own.flags, name, view: own.view.clone() }))
                }
            };
            own.stage = PROPOSED;
        }
        children.iter().try_for_each(|child| at(child, ACKNOWLEDGED).map(drop))?;
        own.stage = ACKNOWLEDGED;
        parent.is_none().then(|| self.decide())
    }

    /// Whoever has decided has had this rank's acknowledgement, or has counted it as gone.
    fn decide(&mut self) -> Outcome {
        (self.vote.number, self.vote.stage) = (self.vote.number + 1, ABSENT);
        self.vote.proposal.take().map_or(Outcome::GivenUp, Outcome::Decided)
    }
}

impl Vote {
    /// At most [`vote_len`](crate::base::status::vote_len) words, less one.
    pub(super) fn encode(&self) -> Vec<u64> {
        let none = Decision::default();
        let Decision { flags, name, view } = self.proposal.as_ref().unwrap_or(&none);
        let mut words =
            vec![self.number, self.stage, self.flags, self.proposal.is_some().into(), *flags, *name];
        for set in [&self.view.gone, &self.view.ended, &view.gone, &view.ended] {
            let mut bits = BTreeMap::<u64, u64>::new();
            set.iter().for_each(|&rank| *bits.entry(rank as u64 / 32).or_default() |= 1 << (rank % 32));
            words.push(bits.len() as u64);
            words.extend(bits.into_iter().map(|(index, bits)| index << 32 | bits));
        }
        words
    }

    /// `None` unless the words are a vote in a team of `size`.
    pub(super) fn decode(words: &[u64], size: usize) -> Option<Self> {
        let (&[number, stage, flags, has_proposal, proposed, name], mut rest) = words.split_first_chunk()?;
        let mut set = || {
            let count = usize::try_from(*rest.split_off_first()?).ok()?;
            let ranks = |&word: &u64| {
                (0..32)
                    .filter(move |bit| word >> bit & 1 == 1)
                    .map(move |bit| (word >> 32) as usize * 32 + bit)
            };
            let set = BTreeSet::from_iter(rest.split_off(..count)?.iter().flat_map(ranks));
            set.last().is_none_or(|&last| last < size).then_some(set)
        };
        let mut view =
            || Some(View { gone: set()?, ended: set()? }).filter(|it| it.ended.is_subset(&it.gone));
        let (view, decision) = (view()?, Decision { flags: proposed, name, view: view()? });
        Some(Self { number, stage, flags, view, proposal: (has_proposal != 0).then_some(decision) })
    }
}

#[cfg(test)]
mod tests;

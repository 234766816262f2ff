//! The agreement in every order of steps, deaths and cuts, at small sizes.

use std::collections::HashSet;

use super::*;
use crate::base::status::vote_len;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Rank {
    voter: Voter,
    heard: BTreeMap<usize, Vote>,
    /// The last vote that each has sent it, until that arrives. A later one takes its place.
    coming: BTreeMap<usize, Vote>,
    outcome: Option<Outcome>,
    is_dead: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct World {
    ranks: Vec<Rank>,
    deaths_left: usize,
    /// Once the network has split: a bit for each rank on one side.
    side: Option<u32>,
}

impl World {
    fn neighbours(&self, rank: usize) -> Vec<usize> {
        let (parent, children) = self.ranks[rank].voter.neighbours();
        children.into_iter().chain(parent).collect()
    }

    fn is_cut(&self, a: usize, b: usize) -> bool {
        self.side.is_some_and(|side| (side >> a ^ side >> b) & 1 == 1)
    }

    fn is_voting(&self, rank: usize) -> bool {
        !self.ranks[rank].is_dead && self.ranks[rank].outcome.is_none()
    }

    fn act(mut self, rank: usize, change: impl FnOnce(&mut Rank)) -> Self {
        let own = &mut self.ranks[rank];
        let before = own.voter.vote.clone();
        change(own);
        own.outcome = own.voter.advance(&own.heard);
        let vote = own.voter.vote.clone();
        if vote != before && matches!(own.outcome, None | Some(Outcome::Decided(_))) {
            self.neighbours(rank)
                .into_iter()
                .for_each(|to| _ = self.ranks[to].coming.insert(rank, vote.clone()));
        }
        self
    }

    /// All that can happen next without a new failure.
    fn steps(&self) -> Vec<Self> {
        let mut next = Vec::new();
        for rank in (0..self.ranks.len()).filter(|&rank| self.is_voting(rank)) {
            let own = &self.ranks[rank];
            if own.voter.vote.stage == ABSENT {
                next.push(self.clone().act(rank, |own| own.voter.enter(!(1 << rank), rank as u64)));
                continue;
            }
            for &from in own.coming.keys() {
                next.push(self.clone().act(rank, |own| own.heard.extend(own.coming.remove_entry(&from))));
            }
            for other in self.neighbours(rank) {
                let theirs = &self.ranks[other];
                let has_retired = !matches!(theirs.outcome, None | Some(Outcome::Decided(_)));
                if self.is_cut(rank, other) || theirs.is_dead || has_retired {
                    let has_ended = !self.is_cut(rank, other);
                    next.push(self.clone().act(rank, |own| own.voter.note_gone(other, has_ended)));
                } else if theirs.outcome.is_some() {
                    // One that has decided answers whoever still asks it.
                    next.push(
                        self.clone().act(rank, |own| _ = own.heard.insert(other, theirs.voter.vote.clone())),
                    );
                }
            }
        }
        next
    }

    /// Drops what can never matter, so that states that differ only in it are one.
    fn tidy(mut self) -> Self {
        for rank in 0..self.ranks.len() {
            let mut coming = std::mem::take(&mut self.ranks[rank].coming);
            coming.retain(|&from, _| !self.is_cut(rank, from));
            let (is_voting, own) = (self.is_voting(rank), &mut self.ranks[rank]);
            own.coming = coming;
            for votes in [&mut own.coming, &mut own.heard] {
                votes.retain(|from, _| is_voting && !own.voter.vote.view.gone.contains(from));
            }
            if own.is_dead {
                own.voter.vote = Vote::default();
            }
        }
        self
    }

    fn check(&self, is_at_rest: bool) {
        let decided = Vec::from_iter(self.ranks.iter().filter_map(|rank| match &rank.outcome {
            Some(Outcome::Decided(decision)) => Some(decision),
            _ => None,
        }));
        assert!(decided.windows(2).all(|pair| pair[0] == pair[1]), "two ranks disagree: {decided:?}");
        for (rank, own) in self.ranks.iter().enumerate() {
            if let Some(decision) = decided.first() {
                let is_gone = decision.view.gone.contains(&rank);
                assert_eq!(
                    decision.flags >> rank & 1 == 1,
                    is_gone,
                    "the flags are those of all that were left"
                );
                assert!(!is_gone || own.is_dead || self.side.is_some(), "a live rank was left out");
            }
            let must_decide = is_at_rest && !own.is_dead && self.side.is_none();
            assert!(!is_at_rest || !self.is_voting(rank), "rank {rank} waits for ever");
            assert!(!must_decide || matches!(own.outcome, Some(Outcome::Decided(_))));
        }
    }
}

/// Returns the number of states, and in how many some rank has decided though the network has split.
fn explore(size: usize, deaths: usize, splits: bool) -> [usize; 2] {
    let rank = |rank| {
        let (heard, coming) = Default::default();
        Rank { voter: Voter::new(rank, size, 2), heard, coming, outcome: None, is_dead: false }
    };
    let mut next = vec![World { ranks: (0..size).map(rank).collect(), deaths_left: deaths, side: None }];
    let (mut seen, hasher, mut carried_on) = (HashSet::new(), std::hash::RandomState::new(), 0);
    while let Some(world) = next.pop() {
        let mut after = world.steps();
        world.check(after.is_empty());
        let has_gone_on =
            |it: &Rank| matches!(&it.outcome, Some(Outcome::Decided(it)) if it.view.gone != it.view.ended);
        carried_on += usize::from(world.ranks.iter().any(has_gone_on));
        for rank in (0..size).filter(|&rank| world.deaths_left > 0 && !world.ranks[rank].is_dead) {
            let mut fewer = World { deaths_left: world.deaths_left - 1, ..world.clone() };
            fewer.ranks[rank].is_dead = true;
            after.push(fewer);
        }
        let sides = (1..1 << (size - 1)).filter(|_| splits && world.side.is_none());
        after.extend(sides.map(|side| World { side: Some(side), ..world.clone() }));
        let is_new = |world: &World| seen.insert(std::hash::BuildHasher::hash_one(&hasher, world));
        next.extend(after.into_iter().map(World::tidy).filter(is_new));
    }
    [seen.len(), carried_on]
}

#[test]
fn few_ranks_agree_in_every_order_of_deaths_and_splits() {
    let counts = [explore(3, 2, true), explore(2, 1, true), explore(4, 1, false)];
    println!("{counts:?}");
    assert!(counts[0][0] > 1000 && counts[0][1] > 0 && counts[1][1] > 0 && counts[2][0] > 1000);
}

#[test]
#[ignore = "takes 10 s in release"]
fn five_ranks_agree_in_every_order_of_deaths_and_splits() {
    let counts = [explore(4, 3, true), explore(5, 2, false)];
    println!("{counts:?}");
    assert!(counts[0][1] > 0 && counts[1][0] > 100_000);
}

#[test]
fn the_tree_joins_all_that_are_left_and_is_shallow() {
    let (size, gone) = (700, BTreeSet::from([0, 1, 64, 300, 699]));
    let neighbours = |rank| {
        let mut voter = Voter::new(rank, size, 8);
        gone.iter().for_each(|&gone| voter.note_gone(gone, true));
        voter.neighbours()
    };
    let (mut level, mut reached) = (vec![2], 0);
    for _ in 0..=4 {
        reached += level.len();
        let children = |rank| {
            neighbours(rank).1.into_iter().inspect(move |&it| assert_eq!(neighbours(it).0, Some(rank)))
        };
        level = level.into_iter().flat_map(children).collect();
    }
    assert_eq!((reached, neighbours(2).1.len()), (size - gone.len(), 22));
}

#[test]
fn a_vote_survives_its_encoding_and_a_bad_one_is_refused() {
    let view = View { gone: (0..70).collect(), ended: [3, 40, 69].into() };
    let proposal = Some(Decision { flags: 5, name: 6, view: view.clone() });
    let vote = Vote { number: 1, stage: PROPOSED, flags: 7, view, proposal };
    let words = vote.encode();
    assert!(words.len() < vote_len(70) && Vote::decode(&words, 70) == Some(vote));
    assert_eq!(Vote::decode(&words, 69), None);
    assert!((0..words.len()).all(|len| Vote::decode(&words[..len], 70).is_none()));
}

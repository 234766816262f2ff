//! The tree along which the ranks of a large node arrive in a round. It follows the caches, then the NUMA nodes.
//!
//! Each branch has a leader, which waits for its children and then posts one sync slot for them all. In a short reduction
//! it also folds what it can. The order of a fold is [fixed](crate::base::reduce::are_siblings), so a branch passes on
//! one partial result for each complete subtree of that order, and the bits do not depend on how ranks are bound.

use std::collections::BTreeMap;
use std::ops::Range;

use super::domains::Domain;
use crate::base::reduce::are_siblings;
use crate::base::tiny::or_tiny;

/// Up to this many ranks all read each other's slots, which takes one hop.
pub(crate) const MOST_WITHOUT_TREE: usize = or_tiny(16, 2);

/// The most children of a branch. Where ranks share cores, each level costs a task switch and a slot next to nothing.
const FAN_IN: [usize; 2] = [MOST_WITHOUT_TREE, or_tiny(64, 2)];

/// The room for one partial result: a slot's payload, widened.
pub(super) const PARTIAL: usize = 64;

pub(super) fn most_branches(size: usize) -> usize {
    if size > MOST_WITHOUT_TREE { size - 1 } else { 0 }
}

/// The bytes that hold all branches' partial results. No rank is below more branches than this allows for.
pub(super) fn partials_len(size: usize) -> usize {
    let levels = 3 * (size.ilog(FAN_IN[0]) as usize + 1);
    if size > MOST_WITHOUT_TREE { (levels * size * PARTIAL).next_multiple_of(128) } else { 0 }
}

/// The fold of some consecutive ranks, which is result number `index` of the branch or rank with sync slot `slot`.
#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub(super) ranks: Range<usize>,
    pub(super) slot: usize,
    pub(super) index: usize,
}

#[derive(Debug)]
pub(super) struct Branch {
    pub(super) leader: usize,
    /// Their sync slots. Those below the team's size are ranks' own, and the rest those of branches, in order.
    pub(super) children: Vec<usize>,
    /// What its children have, in rank order, and how many results are left of that.
    pub(super) operands: Vec<Operand>,
    pub(super) results: usize,
    /// Where its results lie, in units of [`PARTIAL`].
    pub(super) first_result: usize,
}

/// Children come before their parents, so the root is last. Rank 0 leads it.
#[derive(Debug)]
pub(crate) struct Tree {
    pub(super) size: usize,
    pub(super) branches: Vec<Branch>,
    /// For each sync slot, the rank that waits for it.
    pub(super) readers: Vec<usize>,
}

/// A rank or a branch that has no parent yet.
struct Top {
    slot: usize,
    leader: usize,
    results: Vec<Range<usize>>,
}

impl Tree {
    /// The tree for ranks with these domains, unless they are too few for one.
    pub(crate) fn new(domains: &[Domain], is_crowded: bool) -> Option<Self> {
        let size = Some(domains.len()).filter(|&size| size > MOST_WITHOUT_TREE)?;
        let mut tree = Self { size, branches: Vec::new(), readers: vec![0; 2 * size] };
        let single = |rank| Top { slot: rank, leader: rank, results: Vec::from_iter(Some(rank..rank + 1)) };
        let mut tops = Vec::from_iter((0..size).map(single));
        let levels: [fn(Domain) -> Domain; 3] =
            [|domain| domain, |domain| Domain { cache: None, ..domain }, |_| Domain::default()];
        let fan_in = FAN_IN[usize::from(is_crowded)];
        for level in &levels[if is_crowded { 2 } else { 0 }..] {
            let mut groups = BTreeMap::<_, Vec<_>>::new();
            tops.drain(..)
                .for_each(|top| groups.entry(level(domains[top.leader]).pack()).or_default().push(top));
            for mut group in groups.into_values() {
                while group.len() > 1 {
                    group = group.chunks(fan_in).map(|children| tree.join(children)).collect();
                }
                tops.extend(group);
            }
            tops.sort_by_key(|top| top.leader);
        }
        Some(tree)
    }

    fn join(&mut self, children: &[Top]) -> Top {
        let leader = children[0].leader;
        if let [only] = children {
            return Top { results: only.results.clone(), ..*only };
        }
        let mut operands = Vec::new();
        for &Top { slot, ref results, .. } in children {
            self.readers[slot] = leader;
            operands.extend(results.iter().cloned().zip(0..).map(|(ranks, index)| Operand {
                ranks,
                slot,
                index,
            }));
        }
        operands.sort_by_key(|operand| operand.ranks.start);
        let mut results = Vec::new();
        operands.iter().for_each(|operand| push(&mut results, operand.ranks.clone(), self.size, |_| {}));
        let first_result = self.branches.last().map_or(0, |last| last.first_result + last.results);
        let children = children.iter().map(|child| child.slot).collect();
        self.branches.push(Branch { leader, children, operands, results: results.len(), first_result });
        Top { slot: self.size + self.branches.len() - 1, leader, results }
    }

    pub(super) fn root_slot(&self) -> usize {
        self.size + self.branches.len() - 1
    }
}

/// Adds an operand to the results so far, and joins the last two for as long as they are siblings. Each time it calls
/// `fold` with the index of the left one.
pub(super) fn push(
    results: &mut Vec<Range<usize>>,
    ranks: Range<usize>,
    size: usize,
    mut fold: impl FnMut(usize),
) {
    results.push(ranks);
    while let [.., left, right] = &mut results[..]
        && are_siblings(left, right, size)
    {
        left.end = right.end;
        results.pop();
        fold(results.len() - 1);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// 256 cores in caches of 8 and NUMA nodes of 64.
    fn bound_to(core: usize) -> Domain {
        Domain { cache: Some(core as u32 / 8), numa_node: Some(core as u32 / 64) }
    }

    #[test]
    fn only_leaders_read_across_domains() {
        let [in_order, in_turn]: [fn(usize) -> usize; 2] = [|rank| rank, |rank| rank % 4 * 64 + rank / 4];
        for (core_of, at_root) in [(in_order, 4), (in_turn, 256)] {
            let domains = Vec::from_iter((0..256).map(|rank| bound_to(core_of(rank))));
            let tree = Tree::new(&domains, false).unwrap();
            let writer =
                |slot: usize| slot.checked_sub(256).map_or(slot, |branch| tree.branches[branch].leader);
            let crossing = |part: fn(Domain) -> Option<u32>| {
                let crosses =
                    |&slot: &usize| part(domains[writer(slot)]) != part(domains[tree.readers[slot]]);
                (0..tree.root_slot()).filter(crosses).count()
            };
            assert_eq!((crossing(|domain| domain.cache), crossing(|domain| domain.numa_node)), (31, 3));
            assert_eq!(tree.branches.last().unwrap().operands.len(), at_root);
        }
    }

    proptest! {
        #[test]
        fn any_binding_gives_a_tree_that_fits(
            cores in prop::collection::vec(prop::option::of(0..256usize), MOST_WITHOUT_TREE + 1..600),
            is_crowded: bool,
        ) {
            let domains = Vec::from_iter(cores.iter().map(|core| core.map(bound_to).unwrap_or_default()));
            let (tree, size) = (Tree::new(&domains, is_crowded).unwrap(), cores.len());
            let root = tree.branches.last().unwrap();
            prop_assert_eq!((root.leader, root.results), (0, 1));
            prop_assert!(tree.branches.len() <= most_branches(size) && (root.first_result + 1) * PARTIAL <= partials_len(size));
            prop_assert!(tree.branches.iter().all(|branch| branch.children.len() <= FAN_IN[usize::from(is_crowded)]));
            let mut children = Vec::from_iter(tree.branches.iter().flat_map(|branch| branch.children.clone()));
            children.sort_unstable();
            prop_assert!(children.into_iter().eq(0..tree.root_slot()));
        }
    }
}

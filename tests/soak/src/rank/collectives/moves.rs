//! The model of the collectives that only move data.

use comm_test::data::{assert_same, pattern};
use unicomm::Result;
use unicomm::bytes::Bytes;

use super::{Call, Kind};
use crate::rank::step::Step;

const WITH_COUNTS: [Kind; 4] = [Kind::Gather, Kind::Scatter, Kind::AllGather, Kind::AllToAll];

/// What `rank` puts into a call and what it gets, if `len` says how many bytes go from one rank to another.
fn model(
    kind: Kind,
    (rank, root, size): (usize, usize, usize),
    key: usize,
    len: impl Fn(usize, usize) -> usize,
) -> [Vec<Vec<u8>>; 2] {
    let block = |from, to| pattern(&[key, from, to], len(from, to));
    let for_each_rank = |is_used: bool, block: &dyn Fn(usize) -> Vec<u8>| {
        Vec::from_iter((0..if is_used { size } else { 0 }).map(block))
    };
    match kind {
        Kind::Broadcast => [vec![], vec![block(root, root)]],
        Kind::Gather => [vec![block(rank, root)], for_each_rank(rank == root, &|from| block(from, root))],
        Kind::Scatter => [for_each_rank(rank == root, &|to| block(root, to)), vec![block(root, rank)]],
        Kind::AllGather => [vec![block(rank, 0)], for_each_rank(true, &|from| block(from, 0))],
        Kind::AllToAll => {
            [for_each_rank(true, &|to| block(rank, to)), for_each_rank(true, &|from| block(from, rank))]
        }
        Kind::Barrier | Kind::Fold(..) => [vec![], vec![]],
    }
}

pub(super) fn draw(step: &mut Step<'_>) -> Call {
    let kind = step.shared.pick(&[&[Kind::Barrier, Kind::Broadcast], &WITH_COUNTS[..]].concat());
    let (me, root, len, key) = (step.team.rank(), step.any_rank(), step.length(), step.shared.key());
    let [input, expected] =
        model(kind, (me, root, step.team.size()), key, |_, _| len).map(|blocks| blocks.concat());
    let output = if (kind, me) == (Kind::Broadcast, root) {
        step.buffer(&expected)
    } else {
        step.blank(expected.len())
    };
    Call { kind, root, input: step.buffer(&input), output, expected }
}

pub(super) fn with_counts(step: &mut Step<'_>) -> Result<()> {
    let (team, size) = (step.team, step.team.size());
    let (kind, root, key) = (step.shared.pick(&WITH_COUNTS), step.any_rank(), step.shared.key());
    let lengths = Vec::from_iter((0..size * size).map(|_| step.length()));
    let [sent, received] = model(kind, (team.rank(), root, size), key, |from, to| lengths[from * size + to]);
    let [send_counts, receive_counts] =
        [&sent, &received].map(|blocks| Vec::from_iter(blocks.iter().map(Vec::len)));
    let (input, mut output) = (step.buffer(&sent.concat()), step.blank(receive_counts.iter().sum()));
    let (input, output) = (&input[..], &mut output[..]);
    match kind {
        Kind::Gather => team.gather_varying(input, output, &receive_counts, root),
        Kind::Scatter => team.scatter_varying(input, &send_counts, output, root),
        Kind::AllGather => team.all_gather_varying(input, output, &receive_counts),
        _ => team.all_to_all_varying(input, &send_counts, output, &receive_counts),
    }?;
    assert_same(output, &received.concat(), format_args!("{kind:?} with root {root} and counts {lengths:?}"));
    Ok(())
}

pub(super) fn of_bytes(step: &mut Step<'_>) -> Result<()> {
    let (team, root, key, way) = (step.team, step.any_rank(), step.shared.key(), step.shared.below(3));
    let lengths = Vec::from_iter((0..team.size()).map(|_| step.length()));
    let part = |rank: usize| pattern(&[key, rank], lengths[rank]);
    let offered = |rank| Bytes::from(if team.rank() == root { part(rank) } else { Vec::new() });
    let (call, found, owner) = match way {
        0 => ("broadcast_bytes", team.broadcast_bytes(&offered(root), root)?, root),
        1 => ("broadcast_shared", team.broadcast_shared(&offered(root), root)?, root),
        _ => (
            "scatter_bytes",
            team.scatter_bytes(&Vec::from_iter((0..team.size()).map(offered)), root)?,
            team.rank(),
        ),
    };
    assert_same(found.read()?, &part(owner), call);
    Ok(())
}

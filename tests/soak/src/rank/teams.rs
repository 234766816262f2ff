//! Every way to split a team.

use unicomm::{Result, Team};

use super::step::Step;

/// Splits the team of `members`. Gives this rank's new team, if it has one, with its ranks in the job.
pub(super) fn split(
    step: &mut Step<'_>,
    members: &[usize],
    world: &Team,
) -> Result<Option<(Team, Vec<usize>)>> {
    let (team, random) = (step.team, &mut step.shared);
    let (me, size) = (team.rank(), team.size());
    let mut ranks = Vec::from_iter(0..size);
    let made = match random.below(8) {
        0 => Some(team.duplicate()?),
        1 => {
            ranks = team.topology().ranks_on(team.topology().node()).into();
            Some(team.split_node()?)
        }
        2 => {
            let (start, stride) = (random.below(size), 1 + random.below(2));
            ranks = (start..size).step_by(stride).collect();
            team.split_strided(start, stride, ranks.len())?
        }
        3 => {
            let (columns, keeps_row) = (1 + random.below(size), random.one_in(2));
            let line = |rank| if keeps_row { rank / columns } else { rank % columns };
            ranks.retain(|&rank| line(rank) == line(me));
            let (row, column) = team.split_2d(columns)?;
            Some(if keeps_row { row } else { column })
        }
        _ => {
            let colors = 1 + random.below(2);
            let wishes = Vec::from_iter((0..size).map(|_| (random.below(colors), random.below(size))));
            let (color, key) = wishes[me];
            ranks.retain(|&rank| wishes[rank].0 == color);
            ranks.sort_by_key(|&rank| wishes[rank].1);
            Some(team.split(color, key)?)
        }
    };
    let place = ranks.iter().position(|&rank| rank == me);
    assert_eq!(made.as_ref().map(Team::rank), place, "the rank in the new team");
    Ok(made.map(|made| {
        let expected = Vec::from_iter(ranks.iter().map(|&rank| members[rank]));
        let found = Vec::from_iter((0..made.size()).filter_map(|rank| made.translate(rank, world)));
        assert_eq!(found, expected, "the members of the new team");
        (made, expected)
    }))
}

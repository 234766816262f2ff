//! Making a team of some ranks of another, in which the rest take no part.

use std::collections::BTreeMap;

use crate::api::team::Team;
use crate::{Error, Result};

/// Makes the team of the `count` ranks `start`, `start + stride`, and so on, of `parent`. Those ranks call
/// it, and no others. They talk by messages with `tag`, which they must not use otherwise.
pub fn subset(parent: &Team, (start, stride, count): (usize, usize, usize), tag: u32) -> Result<Team> {
    let (group, is_valid) = (parent.group(), parent.has_ranks(start, stride, count));
    let ranks = Vec::from_iter((0..if is_valid { count } else { 0 }).map(|step| start + step * stride));
    if !ranks.contains(&parent.rank()) {
        let set = format!("{count} ranks from {start} with a stride of {stride}");
        return Err(Error::invalid(
            "subset",
            format!("rank {} of {} is not among {set}", group.rank, group.size()),
        ));
    }
    let choose_names = |all: &mut [[u64; 4]]| {
        if let Some(other) = all.iter().position(|theirs| theirs[..2] != all[0][..2]) {
            return Err(Error::mismatch(format!(
                "the ranks disagree about a set of ranks from {start}: rank {start} counts {count} with a stride \
                 of {stride}, and rank {} counts {} with a stride of {}",
                ranks[other], all[other][1], all[other][0]
            )));
        }
        let (mut claims, name) = (BTreeMap::new(), all[0][3]);
        for (words, &rank) in all.iter_mut().zip(&ranks) {
            words[2] = *claims.entry(group.job.node_of(group.members[rank])).or_insert(words[2]);
            words[3] = name;
        }
        Ok(())
    };
    let exchange = |_, [claim, name]: [u64; 2]| {
        let mine = [stride as u64, count as u64, claim, name];
        confer(parent, &ranks, tag, mine, choose_names).map(|[.., claim, name]| [claim, name])
    };
    let meet = |team| confer(parent, &ranks, tag, [0; 4], |_| Ok(())).map(|_| team);
    // The others are waiting for a message, and learn of a failure only from the parent's.
    parent.form(&ranks, exchange, |team| team.and_then(meet)).map_err(|error| group.fail(error))
}

/// Gathers every rank's words at the first, which changes them, and deals them out again.
fn confer(
    parent: &Team,
    ranks: &[usize],
    tag: u32,
    mut mine: [u64; 4],
    change: impl FnOnce(&mut [[u64; 4]]) -> Result<()>,
) -> Result<[u64; 4]> {
    if parent.rank() != ranks[0] {
        parent.send(&mine, ranks[0], tag)?;
        return parent.recv(&mut mine, ranks[0], tag).map(|_| mine);
    }
    let mut all = vec![mine; ranks.len()];
    for (words, &rank) in all.iter_mut().zip(ranks).skip(1) {
        parent.recv(words, rank, tag)?;
    }
    change(&mut all)?;
    all.iter().zip(ranks).skip(1).try_for_each(|(words, &rank)| parent.send(words, rank, tag))?;
    Ok(all[0])
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::base::settings::Settings;

    #[test]
    fn ranks_that_name_different_sets_all_get_an_error() {
        let settings = Settings { timeout: Some(std::time::Duration::from_secs(30)), ..Settings::default() };
        let all_are_back = Barrier::new(3);
        let errors = crate::api::threads::threads(3, settings, |world| {
            let error = subset(&world, (0, 1, 2 + world.rank().min(1)), 0).err();
            all_are_back.wait();
            Ok(error)
        });
        let errors = errors.unwrap();
        assert!(matches!(errors[0], Some(Error::Mismatch { .. })), "{errors:?}");
        assert!(
            errors[1..].iter().all(|error| matches!(error, Some(Error::PeerLost { rank: 0, .. }))),
            "{errors:?}"
        );
    }
}

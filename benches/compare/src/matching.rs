//! Times matching in long queues. The ranks are not pinned.

use comm_cli::timing::{Rounds, Timer};
use unicomm::{Result, Team};

/// How many messages or receives wait.
pub(crate) const WAITING: usize = 10_000;

/// A name in the programs' output, and what the tables call it.
pub(crate) type Names = (&'static str, &'static str);

pub(crate) const MATCHING: [Names; 4] = [
    ("messages-in-order", "messages wait, received in order"),
    ("messages-reversed", "messages wait, received in reverse"),
    ("receives-in-order", "receives wait, sent in order"),
    ("receives-reversed", "receives wait, sent in reverse"),
];

/// A line for each batch of each of [`MATCHING`]. Rank 0 sends 8 bytes with each tag to rank 1.
pub(crate) fn matching(team: &Team) -> Result<Vec<String>> {
    let tags = |reversed| (0..WAITING as u32).map(move |i| if reversed { WAITING as u32 - 1 - i } else { i });
    let send_all = |reversed| tags(reversed).try_for_each(|tag| team.send(&[0u64], 1, tag));
    let messages_wait = |reversed| {
        if team.rank() == 0 {
            send_all(false)?;
            team.barrier()?;
        } else {
            team.barrier()?;
            tags(reversed).try_for_each(|tag| team.recv(&mut [0u64], 0, tag).map(drop))?;
        }
        team.barrier()
    };
    let mut inbox = vec![[0u64]; WAITING];
    let mut receives_wait = |reversed| {
        if team.rank() == 0 {
            return team.barrier().and_then(|()| send_all(reversed));
        }
        team.scope(|scope| {
            inbox
                .iter_mut()
                .zip(tags(false))
                .try_for_each(|(into, tag)| scope.recv(into, 0, tag).map(drop))?;
            team.barrier()
        })
    };
    let lines = [
        time(team, MATCHING[0], || messages_wait(false))?,
        time(team, MATCHING[1], || messages_wait(true))?,
        time(team, MATCHING[2], || receives_wait(false))?,
        time(team, MATCHING[3], || receives_wait(true))?,
    ];
    Ok(lines.concat())
}

fn time(team: &Team, (name, _): Names, round: impl FnMut() -> Result<()>) -> Result<Vec<String>> {
    let batches = Timer::new(team, None).measure(&mut Rounds::new(round))?;
    Ok(batches
        .iter()
        .map(|seconds| format!("{name} 2 unpinned {:.4}", seconds * 1e6 / WAITING as f64))
        .collect())
}

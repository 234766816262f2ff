//! Transfers still arrive where the kernel refuses to let one process read another, as containers often do.

use unicomm::{Result, Team};

use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::seccomp::refuse_single_copies;
use crate::{collectives, messages, reductions, scopes};

fn transfer(team: &Team) -> Result<()> {
    messages::every_length_arrives_intact(team)?;
    scopes::everyone_exchanges_with_everyone(team)?;
    collectives::broadcast_reaches_everyone(team)?;
    collectives::gather_and_scatter_keep_rank_order(team)?;
    collectives::all_gather_keeps_rank_order(team)?;
    collectives::all_to_all_transposes(team)?;
    collectives::counts_may_vary_by_rank(team)?;
    reductions::a_sum_has_the_same_bits_at_every_length(team)
}

#[test]
fn from_the_start() {
    let _deadline = Deadline::new("transfers refused from the start");
    // The ranks inherit the filter from this thread, which ends with the test.
    refuse_single_copies(libc::EPERM);
    run(Way::Processes, 2, Tuning::Default.config(), &transfer);
    run(Way::Processes, 3, Tuning::PLAIN.config().single_copy(unicomm::Choice::Auto), &transfer);
}

#[test]
fn on_one_rank_in_the_middle_of_a_job() {
    let _deadline = Deadline::new("transfers refused in the middle of a job");
    let firsts = [transfer, collectives::all_to_all_transposes, collectives::broadcast_reaches_everyone];
    for first in firsts {
        run(Way::Processes, 3, Tuning::FORCED.config(), &|team| {
            messages::every_length_arrives_intact(team)?;
            if team.rank() == 1 {
                refuse_single_copies(libc::ENOSYS);
            }
            first(team)
        });
    }
}

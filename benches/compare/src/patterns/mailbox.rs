//! The mailbox: each rank sends 8-byte items to ranks that a hash picks, and adds up those that it gets.

use std::path::Path;

use anyhow::{Result, ensure};
use comm_cli::timing::{Batch, Harness, Rounds};
use unicomm::patterns::Mailbox;
use unicomm::{Op, Team};

/// The items that each rank sends in a phase.
pub(super) const ITEMS: &[usize] = &[16, 400, 20_000, 3_000_000];

fn item(index: usize) -> u64 {
    (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(super) fn time(world: &Team, harness: &mut Harness, items: usize, _: &Path) -> Result<Vec<Batch>> {
    let (me, ranks) = (world.rank(), world.size());
    let (mut mailbox, mut sum) = (Mailbox::<u64>::new(world)?, 0_u64);
    let batches = harness.measure(&mut Rounds::new(|| {
        sum = 0;
        let mut phase = mailbox.phase(|item, _, _| {
            sum = sum.wrapping_add(item);
            Ok(())
        });
        for item in (me * items..(me + 1) * items).map(item) {
            phase.send(item, (((item >> 32) * ranks as u64) >> 32) as usize)?;
        }
        phase.finish()
    }))?;
    world.all_reduce(std::slice::from_mut(&mut sum), Op::Sum)?;
    ensure!(
        sum == (0..ranks * items).map(item).fold(0, u64::wrapping_add),
        "the mailbox gave a wrong result"
    );
    Ok(batches)
}

//! The victim calls something other than the rest do.

use unicomm::{Op, Team};

use crate::VICTIM;
use crate::operations::LONG;
use crate::rank::{Part, Stop};

pub(crate) fn run(part: &Part<'_>, team: &Team, operation: &str) -> Result<(), Stop> {
    let is_odd = part.me == VICTIM;
    let len = if operation == "long" { LONG / 8 } else { 3 };
    let (mut data, mut floats) = (vec![0_u64; len + 1], vec![0.0_f64; len]);
    let mut arrays = Vec::new();
    if part.fault == "other-array" {
        arrays.extend([team.alloc::<u64>(len)?, team.alloc::<u64>(len)?]);
    }
    part.ready(Some(team))?;
    let usual = &mut data[..len];
    Ok(match (part.fault, operation, is_odd) {
        ("other-kind", "lock", true) => team.alloc::<u64>(2).map(drop),
        ("other-kind", "lock", false) => team.alloc_lock().map(drop),
        ("other-kind", "flag", true) => team.alloc::<u64>(1).map(drop),
        ("other-kind", "flag", false) => team.alloc_atomic::<u64>(1).map(drop),
        // The victim goes on to finalize.
        ("other-kind", "last-call", true) => Ok(()),
        ("other-kind", _, true) => team.broadcast(usual, 0),
        ("other-length", "recv", true) => team.send(&data, 0, 0),
        ("other-length", "recv", false) if part.me == 0 => {
            let error = team.recv(usual, VICTIM, 0).expect_err("the message is too long");
            assert!(matches!(error, unicomm::Error::Truncated { from: VICTIM, .. }), "{error:?}");
            Ok(())
        }
        ("other-length", "recv", false) => Ok(()),
        ("other-length", _, true) => team.all_reduce(&mut data, Op::Sum),
        ("other-length-zero", _, true) => team.all_reduce(&mut data[..0], Op::Sum),
        ("other-type", _, true) => team.all_reduce(&mut floats, Op::Sum),
        ("other-operator", _, true) => team.all_reduce(usual, Op::Max),
        ("other-root", _, _) => team.broadcast(usual, usize::from(is_odd)),
        ("other-root-itself", _, _) => team.broadcast(usual, if is_odd { VICTIM } else { 0 }),
        ("other-array", "short", _) => team.with_local(&mut arrays[usize::from(is_odd)], |_| panic!("lent")),
        ("other-array", _, _) => team.all_reduce_symmetric(&mut arrays[usize::from(is_odd)], Op::Sum),
        (_, _, false) => team.all_reduce(usual, Op::Sum),
        (fault, _, true) => panic!("there is no fault {fault:?}"),
    }?)
}

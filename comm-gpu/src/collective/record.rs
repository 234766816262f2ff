//! What ranks tell each other of a call, and the error for those that disagree.

use bytemuck::must_cast;
use comm_core::Error;
use comm_core::internal::agreement::{Signature, SiteText, mismatch, with_sites};

use crate::kernels::Record;

pub(super) fn new(signature: Signature, sequence: u64, rank: usize, site: SiteText) -> Record {
    Record { signature: must_cast(signature), sequence, rank: rank as u64, input: 0, site: must_cast(site) }
}

pub(super) fn signature(record: &Record) -> Signature {
    must_cast(record.signature)
}

pub(crate) fn agree(one: &Record, other: &Record) -> bool {
    (one.signature, one.sequence) == (other.signature, other.sequence)
}

fn with_lines(error: Error, records: &[Record]) -> Error {
    with_sites(error, records.iter().map(|record| (record.rank as usize, must_cast(record.site))))
}

/// Says how the records of a collective differ. They are in the order of their ranks.
pub(crate) fn of_collective(records: &[Record]) -> Error {
    let first = &records[0];
    let is_same_call = records.iter().all(|record| record.signature == first.signature);
    let error = match records.iter().find(|record| record.sequence != first.sequence) {
        Some(other) if is_same_call => Error::mismatch(format!(
            "the ranks disagree about a collective: this {} is the team's collective number {} on rank {}, and \
             number {} on rank {}; all ranks must capture the same calls, and replay the same graphs in the same \
             order",
            signature(first).name(),
            first.sequence,
            first.rank,
            other.sequence,
            other.rank
        )),
        _ => mismatch(records.iter().map(|record| (record.rank as usize, signature(record)))),
    };
    with_lines(error, records)
}

/// Says how a message differs from its receive.
pub(crate) fn of_message(send: &Record, receive: &Record) -> Error {
    let describe = |record: &Record| match record.sequence {
        0 => format!("a message{}", signature(record).arguments()),
        number => {
            format!("a block{} in the team's collective number {number}", signature(record).arguments())
        }
    };
    let detail = format!(
        "the ranks disagree about a message: rank {} sent {}, and rank {} asked for {}; on a GPU a receive must \
         have the type and the length of its send",
        send.rank,
        describe(send),
        receive.rank,
        describe(receive)
    );
    with_lines(Error::mismatch(detail), &[*send, *receive])
}

//! What one round of each case on symmetric memory does.

use std::slice;

use unicomm::{Cmp, Op, Result, Signal, Team};

use super::case::WINDOW;
use super::data::{Data, Source};
use super::{Operation, Rounds};

/// The words of a burst each have a cache line.
const STRIDE: usize = 8;

pub(super) fn rounds<'a, D: Data + 'a>(
    team: &'a Team,
    operation: Operation,
    input: &'a mut [u8],
    output: &'a mut [u8],
    data: D,
) -> Result<Rounds<'a>> {
    let (me, ranks, len) = (team.rank(), team.size(), input.len());
    let (left, peer) = ((me + ranks - 1) % ranks, (me + 1) % ranks);
    if operation == Operation::AllReduceSymmetric {
        let mut array = team.alloc::<f32>(len / size_of::<f32>())?;
        let (mine, len) = (array.as_mut_ptr(), array.len());
        return Ok(Rounds::new(move || {
            data.advance();
            // SAFETY: peers touch this rank's part only inside the collective.
            data.write_terms(unsafe { slice::from_raw_parts_mut(mine, len) });
            team.all_reduce_symmetric(&mut array, Op::Sum)?;
            // SAFETY: as above.
            data.read_sums(unsafe { slice::from_raw_parts(mine, len) }, ranks, 0);
            Ok(())
        }));
    }
    if operation == Operation::FetchAdd {
        let (counter, mut count) = (team.alloc_atomic::<u64>(1)?, 0);
        return Ok(Rounds::new(move || {
            let old = team.fetch_add(counter.at(0, 0), 1)?;
            if D::IS_CHECKED {
                // One rank found the count of the earlier rounds, and the other one more.
                let mut both = [old];
                team.all_reduce(&mut both, Op::Sum)?;
                data.read_count(both[0], 2 * count + 1);
                count += 2;
            }
            Ok(())
        }));
    }
    if operation.fixed_bytes().is_some() {
        return on_words(team, operation, data);
    }

    let array = team.alloc::<u8>(len)?;
    let mine = array.as_mut_ptr();
    Ok(match operation {
        Operation::PutSignal => {
            let (flag, mut count) = (team.alloc_atomic::<u64>(1)?, 0);
            Rounds::new(move || {
                data.advance();
                count += 1;
                for turn in 0..2 {
                    if turn == me {
                        team.put_signal(
                            array.at(peer, 0),
                            data.write(input),
                            flag.at(peer, 0),
                            Signal::Set(count),
                        )?;
                    } else {
                        team.wait_until(flag.at(me, 0), Cmp::Ge, count)?;
                        // SAFETY: the peer writes again only after this rank's next signal.
                        data.read(unsafe { slice::from_raw_parts(mine, len) }, Source::Rank(peer));
                    }
                }
                Ok(())
            })
        }
        Operation::Put | Operation::PutQuiet => Rounds::new(move || {
            data.advance();
            team.put(array.at(peer, 0), data.write(input))?;
            if operation == Operation::PutQuiet {
                team.quiet()?;
            }
            if D::IS_CHECKED {
                team.barrier()?;
                // SAFETY: nobody writes between the two barriers.
                data.read(unsafe { slice::from_raw_parts(mine, len) }, Source::Rank(left));
                team.barrier()?;
            }
            Ok(())
        })
        .then(|| team.quiet()),
        _ => Rounds::new(move || {
            if D::IS_CHECKED {
                data.advance();
                team.barrier()?;
                // SAFETY: nobody reads between the two barriers.
                data.write(unsafe { slice::from_raw_parts_mut(mine, len) });
                team.barrier()?;
            }
            team.get(array.at(peer, 0), output).map(|()| data.read(output, Source::Rank(peer)))
        }),
    })
}

/// The cases in which each rank works on words of the next.
fn on_words<'a, D: Data + 'a>(team: &'a Team, operation: Operation, data: D) -> Result<Rounds<'a>> {
    let (me, right, mut round) = (team.rank(), (team.rank() + 1) % team.size(), 0);
    let left = (me + team.size() - 1) % team.size();
    let word = |rank: usize, round: u64, index: usize| round << 40 | (rank * WINDOW + index) as u64;
    let places = || (0..WINDOW).map(|index| (index, index * STRIDE));
    let (words, counters) = (team.alloc::<u64>(WINDOW * STRIDE)?, team.alloc_atomic::<u64>(WINDOW * STRIDE)?);
    // Runs `look` while no rank is in a round.
    let between_rounds = move |look: &dyn Fn() -> Result<()>| match D::IS_CHECKED {
        true => team.barrier().and_then(|()| look()).and_then(|()| team.barrier()),
        false => Ok(()),
    };
    Ok(match operation {
        Operation::RingFetchAdd => Rounds::new(move || {
            round += 1;
            team.fetch_add(counters.at(right, 0), 1).map(|old| data.read_count(old + 1, round))
        }),
        Operation::AddBurst => Rounds::new(move || {
            round += 1;
            places().try_for_each(|(_, at)| team.atomic_add(counters.at(right, at), 1))?;
            team.quiet()?;
            between_rounds(&|| {
                places().try_for_each(|(_, at)| {
                    team.load(counters.at(me, at)).map(|it| data.read_count(it, round))
                })
            })
        }),
        Operation::PutBurst => Rounds::new(move || {
            round += 1;
            places().try_for_each(|(index, at)| team.put(words.at(right, at), &[word(me, round, index)]))?;
            team.quiet()?;
            between_rounds(&|| {
                places().try_for_each(|(index, at)| {
                    let mut found = [0];
                    team.get(words.at(me, at), &mut found)
                        .map(|()| data.read_count(found[0], word(left, round, index)))
                })
            })
        }),
        _ => {
            let mut found = [[0]; WINDOW];
            Rounds::new(move || {
                round += 1;
                between_rounds(&|| {
                    places().try_for_each(|(index, at)| team.put(words.at(me, at), &[word(me, round, index)]))
                })?;
                team.scope(|scope| {
                    let mut gets = found.iter_mut().zip(places());
                    gets.try_for_each(|(into, (_, at))| scope.get(words.at(right, at), into).map(drop))
                })?;
                places().for_each(|(index, _)| data.read_count(found[index][0], word(right, round, index)));
                Ok(())
            })
        }
    })
}

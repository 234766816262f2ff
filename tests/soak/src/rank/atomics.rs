//! Atomics and locks. The order in which ranks get their turn is free, so the checks hold for any order.

use std::thread;

use comm_test::serial::Serial;
use unicomm::{Atomics, Op, Result, Team};

use super::step::Step;

/// The operator of each of the first words of a part. All commute.
const OPERATORS: [Op; 6] = [Op::Sum, Op::And, Op::Or, Op::Xor, Op::Min, Op::Max];

/// The words after those: two counters, which go up by `fetch_add` and by `compare_exchange`.
const ADDED: usize = OPERATORS.len();
const EXCHANGED: usize = ADDED + 1;
/// Holds a token, for which ranks swap their own.
const SWAPPED: usize = ADDED + 2;
const WORDS: usize = ADDED + 3;

#[derive(Clone, Copy)]
struct Update {
    owner: usize,
    word: usize,
    value: u64,
    fetches: bool,
}

/// Applies updates through a team or a context. Gives the sum of the [`mark`]s of what it took from the
/// counters and of the tokens.
macro_rules! apply {
    ($through:expr, $words:expr, $updates:expr) => {
        $updates.iter().try_fold(0_u64, |sum, &Update { owner, word, value, fetches }| -> Result<u64> {
            let at = $words.at(owner, word);
            let taken = match (OPERATORS.get(word), fetches) {
                (Some(Op::Sum), true) => $through.fetch_add(at, value).map(|_| None),
                (Some(Op::And), true) => $through.fetch_and(at, value).map(|_| None),
                (Some(Op::Or), true) => $through.fetch_or(at, value).map(|_| None),
                (Some(Op::Xor), true) => $through.fetch_xor(at, value).map(|_| None),
                (Some(Op::Min), true) => $through.fetch_min(at, value).map(|_| None),
                (Some(_), true) => $through.fetch_max(at, value).map(|_| None),
                (Some(Op::Sum), false) => $through.atomic_add(at, value).map(|()| None),
                (Some(Op::And), false) => $through.atomic_and(at, value).map(|()| None),
                (Some(Op::Or), false) => $through.atomic_or(at, value).map(|()| None),
                (Some(Op::Xor), false) => $through.atomic_xor(at, value).map(|()| None),
                (Some(Op::Min), false) => $through.atomic_min(at, value).map(|()| None),
                (Some(_), false) => $through.atomic_max(at, value).map(|()| None),
                _ if word == ADDED => $through.fetch_add(at, 1).map(Some),
                _ if word == SWAPPED => $through.swap(at, value).map(Some),
                _ => {
                    let mut guess = 0;
                    loop {
                        match $through.compare_exchange(at, guess, guess + 1)? {
                            found if found == guess => break Ok(Some(found)),
                            found => guess = found,
                        }
                    }
                }
            }?;
            Ok(sum.wrapping_add(taken.map_or(0, mark)))
        })
    };
}

/// Scrambles a value, so that equal sums mean the same values.
fn mark(value: u64) -> u64 {
    comm_test::random::Random::new(&[value as usize]).next()
}

/// All ranks update the same words at once, some of them from two threads.
pub(super) fn update_words(step: &mut Step<'_>) -> Result<()> {
    let (team, me) = (step.team, step.team.rank());
    let words: Atomics<u64> = team.alloc_atomic(WORDS)?;
    let initial: [u64; WORDS] =
        std::array::from_fn(|word| OPERATORS.get(word).map_or(0, |&op| u64::neutral(op)));
    initial.iter().enumerate().try_for_each(|(word, &value)| team.store(words.at(me, word), value))?;
    team.barrier()?;

    let (mut model, mut marks, mut mine) = (vec![initial; team.size()], 0_u64, Vec::new());
    for _ in 0..step.shared.any_scale(5..300) {
        let (rank, owner, word) = (step.any_rank(), step.any_rank(), step.shared.below(WORDS));
        let value = u64::draw(OPERATORS.get(word).copied().unwrap_or(Op::Sum), &mut step.shared);
        let old = model[owner][word];
        model[owner][word] = match word {
            ADDED | EXCHANGED => old + 1,
            SWAPPED => value,
            _ => u64::apply(OPERATORS[word], old, value),
        };
        marks = marks.wrapping_add(if word >= ADDED { mark(old) } else { 0 });
        mine.extend((rank == me).then(|| Update { owner, word, value, fetches: step.own.one_in(2) }));
    }

    let taken = if step.own.one_in(3) {
        let ((here, there), context, words) = (mine.split_at(mine.len() / 2), team.context()?, &words);
        thread::scope(|threads| {
            let other = threads
                .spawn(move || apply!(context, words, there).and_then(|sum| context.quiet().map(|()| sum)));
            let (own, other) = (apply!(team, words, here), other.join().unwrap());
            Ok::<_, unicomm::Error>(own?.wrapping_add(other?))
        })?
    } else {
        apply!(team, words, mine)?
    };
    team.barrier()?;

    let next = (me + 1) % team.size();
    for (word, &expected) in model[next][..SWAPPED].iter().enumerate() {
        assert_eq!(team.load(words.at(next, word))?, expected, "word {word} of rank {next}");
    }
    // Any token may be the last one, but each is either taken once or still there.
    let left = mark(team.load(words.at(me, SWAPPED))?);
    let expected = model.iter().fold(marks, |sum, part| sum.wrapping_add(mark(part[SWAPPED])));
    assert_eq!(total(team, taken.wrapping_add(left))?, expected, "what the fetching atomics gave");
    Ok(())
}

/// Ranks count up with a get and a put, which only the lock keeps from losing a step.
pub(super) fn count_under_lock(step: &mut Step<'_>) -> Result<()> {
    let (team, owner) = (step.team, step.any_rank());
    let (lock, counter) = (team.alloc_lock()?, team.alloc::<u64>(1)?);
    let turns = Vec::from_iter((0..team.size()).map(|_| step.shared.below(6) as u64));
    let mut taken = 0_u64;
    for _ in 0..turns[team.rank()] {
        let mut count = [0];
        team.with_lock(&lock, || {
            team.get(counter.at(owner, 0), &mut count)?;
            step.dawdle();
            team.put(counter.at(owner, 0), &[count[0] + 1])
        })?;
        taken = taken.wrapping_add(mark(count[0]));
    }
    let expected = (0..turns.iter().sum()).map(mark).fold(0, u64::wrapping_add);
    assert_eq!(total(team, taken)?, expected, "the counts that the lock's holders saw");
    Ok(())
}

fn total(team: &Team, mine: u64) -> Result<u64> {
    let mut total = [mine];
    team.all_reduce(&mut total, Op::Sum)?;
    Ok(total[0])
}

//! Every reduction against a serial fold in the documented order, bit for bit.

use std::any::type_name;

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut, pod_read_unaligned};
use unicomm::{Complex, Indexed, Op, Result, Simd, Team, bf16, f16};

use crate::support::data::{Buffer, Random, assert_same, long, pattern, switch_points, tile};
use crate::support::order;
use crate::support::run::{Deadline, Tuning, Way, full, run};
use crate::support::serial::{Serial, real};

cases! {
    every_type_and_operator_matches_a_serial_fold,
    every_form_matches_a_serial_fold_around_each_switch,
    a_sum_has_the_same_bits_at_every_length,
    sums_lie_within_their_error_bound,
    halves_are_rounded_once,
    averages_match_a_serial_fold_in_every_form,
    arrays_and_bools_are_reduced_at_each_index,
    varying_blocks_have_the_bits_of_an_all_reduce,
    unsigned_extremes_respect_the_top_bit,
    a_nan_on_any_rank_propagates,
    an_index_names_the_lowest_rank_with_the_extreme,
    a_function_that_does_not_commute_folds_in_rank_order,
    a_function_can_take_elements_of_any_size,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Collective {
    AllReduce,
    Reduce,
    Scan,
    ExclusiveScan,
    ReduceScatter,
}
use Collective::*;

const COLLECTIVES: [Collective; 5] = [AllReduce, Reduce, Scan, ExclusiveScan, ReduceScatter];

/// One call of a reduction.
#[derive(Clone, Copy, Debug)]
struct Trial {
    collective: Collective,
    op: Op,
    root: usize,
    /// The elements in one rank's result.
    len: usize,
}

/// Makes the call on `data`. Only `ReduceScatter` puts its result in `part` instead.
type Call = fn(&Team, Trial, data: &mut [u8], part: &mut [u8]) -> Result<()>;

/// An element type and one form of the calls on it, erased so that the checks are compiled once.
#[derive(Clone, Copy)]
struct Subject {
    name: &'static str,
    form: &'static str,
    size: usize,
    align: usize,
    operators: &'static [Op],
    collectives: &'static [Collective],
    draw: fn(Op, &mut Random, &mut [u8]),
    widen: fn(&[u8]) -> Vec<u8>,
    accumulate: fn(Op, &mut [u8], &[u8]),
    narrow: fn(&[u8]) -> Vec<u8>,
    average: fn(&[u8], usize) -> Vec<u8>,
    neutral: fn(Op) -> Vec<u8>,
    call: Call,
}

fn blocking<T: Serial>() -> Subject {
    Subject {
        name: type_name::<T>(),
        form: "blocking",
        size: size_of::<T>(),
        align: align_of::<T>(),
        operators: T::EVERY_OPERATOR,
        collectives: &COLLECTIVES,
        draw: |op, random, into| into.copy_from_slice(bytes_of(&T::draw(op, random))),
        widen: |element| T::widen(pod_read_unaligned(element)),
        accumulate: T::accumulate,
        narrow: |partial| bytes_of(&T::narrow(partial)).to_vec(),
        average: |sum, ranks| bytes_of(&T::average(sum, ranks)).to_vec(),
        neutral: |op| bytes_of(&T::neutral(op)).to_vec(),
        call: |team, Trial { collective, op, root, .. }, data, part| {
            let data: &mut [T] = cast_slice_mut(data);
            match collective {
                AllReduce => team.all_reduce(data, op),
                Reduce => team.reduce(data, op, root),
                Scan => team.scan(data, op),
                ExclusiveScan => team.exclusive_scan(data, op),
                ReduceScatter => team.reduce_scatter(data, cast_slice_mut(part), op),
            }
        },
    }
}

fn in_scope<T: Serial>() -> Subject {
    let call: Call = |team, Trial { collective, op, root, .. }, data, part| {
        let data: &mut [T] = cast_slice_mut(data);
        team.scope(|scope| match collective {
            AllReduce => scope.all_reduce(data, op).map(drop),
            Reduce => scope.reduce(data, op, root).map(drop),
            Scan => scope.scan(data, op).map(drop),
            ExclusiveScan => scope.exclusive_scan(data, op).map(drop),
            ReduceScatter => scope.reduce_scatter(data, cast_slice_mut(part), op).map(drop),
        })
    };
    Subject { form: "in a scope", call, ..blocking::<T>() }
}

fn mixed<T: Serial>() -> Subject {
    let call: Call = |team, trial, data, part| {
        let form = Random::new(&[trial.len, team.rank()]).pick(&[blocking::<T>, in_scope::<T>]);
        (form().call)(team, trial, data, part)
    };
    Subject { form: "in a scope on some ranks", call, ..blocking::<T>() }
}

/// Some ranks have a separate output, owned buffers, or counts.
fn apart<T: Serial>() -> Subject {
    let call: Call = |team, trial @ Trial { collective, op, root, len }, data, part| {
        let (input, counts) = (cast_slice::<u8, T>(data).to_vec(), vec![len; team.size()]);
        let (form, is_written) =
            (Random::new(&[len, team.rank()]).below(3), collective != Reduce || team.rank() == root);
        let mut output = vec![T::zeroed(); if is_written { len } else { 0 }];
        match (collective, form) {
            (ReduceScatter, 0) => {
                output = team.start_reduce_scatter_varying(input, &counts, output, op)?.wait()?.1
            }
            (ReduceScatter, _) => team.reduce_scatter_varying(&input, &counts, &mut output, op)?,
            (_, 2) => return (blocking::<T>().call)(team, trial, data, part),
            (AllReduce, 0) => output = team.start_all_reduce_into(input, output, op)?.wait()?.1,
            (AllReduce, _) => team.all_reduce_into(&input, &mut output, op)?,
            (Reduce, 0) => output = team.start_reduce_into(input, output, op, root)?.wait()?.1,
            (Reduce, _) => team.reduce_into(&input, &mut output, op, root)?,
            (Scan, 0) => output = team.start_scan_into(input, output, op)?.wait()?.1,
            (Scan, _) => team.scan_into(&input, &mut output, op)?,
            (ExclusiveScan, 0) => output = team.start_exclusive_scan_into(input, output, op)?.wait()?.1,
            (ExclusiveScan, _) => team.exclusive_scan_into(&input, &mut output, op)?,
        }
        if is_written {
            if collective == ReduceScatter { part } else { data }.copy_from_slice(cast_slice(&output));
        }
        Ok(())
    };
    Subject { form: "with a separate output", call, ..blocking::<T>() }
}

const WITH_FUNCTION: &str = "with a function";

fn with_function<T: Serial>() -> Subject {
    let call: Call = |team, Trial { collective, op, root, .. }, data, part| {
        let data: &mut [T] = cast_slice_mut(data);
        let function = |left, right| T::apply(op, left, right);
        let (part, first) = (cast_slice_mut(part), T::neutral(op));
        match collective {
            _ if Random::new(&[data.len(), team.rank()]).below(2) == 0 => team.scope(|scope| {
                match collective {
                    AllReduce => scope.all_reduce_with(data, function),
                    Reduce => scope.reduce_with(data, function, root),
                    Scan => scope.scan_with(data, function),
                    ExclusiveScan => scope.exclusive_scan_with(data, first, function),
                    ReduceScatter => scope.reduce_scatter_with(data, part, function),
                }
                .map(drop)
            }),
            AllReduce => team.all_reduce_with(data, function),
            Reduce => team.reduce_with(data, function, root),
            Scan => team.scan_with(data, function),
            ExclusiveScan => team.exclusive_scan_with(data, first, function),
            ReduceScatter => team.reduce_scatter_with(data, part, function),
        }
    };
    Subject { form: WITH_FUNCTION, operators: T::OPERATORS, call, ..blocking::<T>() }
}

fn symmetric<T: Serial>() -> Subject {
    let call: Call = |team, Trial { collective, op, len, .. }, data, part| {
        let (me, data) = (team.rank(), cast_slice_mut::<u8, T>(data));
        let mut array = team.alloc::<T>(data.len())?;
        team.put(array.at(me, 0), data)?;
        if collective == AllReduce {
            team.all_reduce_symmetric(&mut array, op)?;
            team.get(array.at(me, 0), data)
        } else {
            team.reduce_scatter_symmetric(&mut array, op)?;
            team.get(array.at(me, me * len), cast_slice_mut(part))
        }
    };
    Subject { form: "symmetric", collectives: &[AllReduce, ReduceScatter], call, ..blocking::<T>() }
}

/// Makes one call on seeded data and compares this rank's result with the serial fold.
fn check(team: &Team, subject: &Subject, trial: Trial, random: &mut Random) -> Result<()> {
    let (me, ranks, Trial { collective, op, root, len }) = (team.rank(), team.size(), trial);
    // Each rank's data repeats after a prime number of elements, so only that many need folding here.
    let period = if ranks > 8 { 7 } else { random.pick(&[13, 29, 37]) };
    let key = random.next() as usize;
    let (op, is_average) = if op == Op::Avg { (Op::Sum, true) } else { (op, false) };
    let input_of = |rank: usize| {
        let (mut input, random) = (vec![0; period * subject.size], &mut Random::new(&[key, rank]));
        input.chunks_mut(subject.size).for_each(|element| (subject.draw)(op, random, element));
        input
    };
    let partials = |rank| Vec::from_iter(input_of(rank).chunks(subject.size).map(subject.widen));
    let combine = |mut fold: Vec<Vec<u8>>, right: Vec<Vec<u8>>| {
        fold.iter_mut().zip(&right).for_each(|(left, right)| (subject.accumulate)(op, left, right));
        fold
    };
    let result = |partial: &Vec<u8>| match collective {
        Scan if is_average && me > 0 => (subject.average)(partial, me + 1),
        ExclusiveScan if is_average && me > 1 => (subject.average)(partial, me),
        AllReduce | Reduce | ReduceScatter if is_average && ranks > 1 => (subject.average)(partial, ranks),
        _ => (subject.narrow)(partial),
    };
    let narrow = |fold: Vec<Vec<u8>>| fold.iter().flat_map(result).collect();
    let fold = match collective {
        Reduce if me != root => Some(input_of(me)),
        Scan => order::prefix(team, me + 1, partials, combine).map(narrow),
        ExclusiveScan => order::prefix(team, me, partials, combine).map(narrow),
        _ => Some(narrow(order::fold(team, subject.form == WITH_FUNCTION, partials, combine))),
    };
    let mut fold = fold.unwrap_or_else(|| (subject.neutral)(op));

    let (bytes, placement) = (len * subject.size, &mut Random::new(&[key, me]));
    let scatters = collective == ReduceScatter;
    let input = tile(&input_of(me), if scatters { bytes * ranks } else { bytes });
    let mut data = Buffer::new(&input, subject.align, placement);
    let mut part = Buffer::blank(if scatters { bytes } else { 0 }, subject.align, placement);
    (subject.call)(team, trial, &mut data, &mut part)?;

    if scatters {
        fold.rotate_left(me * len % period * subject.size);
    }
    let what = format_args!("{trial:?} of {}, {}, on rank {me}", subject.name, subject.form);
    assert_same(if scatters { &part } else { &data }, &tile(&fold, bytes), what);
    Ok(())
}

fn every_type_and_operator_matches_a_serial_fold(team: &Team) -> Result<()> {
    macro_rules! subjects {
        ($($type:ty),*) => { [$(blocking::<$type>()),*] };
    }
    let integers = subjects!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
    let floats = subjects!(f16, bf16, f32, f64, Complex<f32>, Complex<f64>);
    let indexed = subjects!(Indexed<u8>, Indexed<i64>, Indexed<f16>, Indexed<f64>);
    let random = &mut Random::new(&[team.size()]);
    for subject in integers.iter().chain(&floats).chain(&indexed) {
        for &op in subject.operators {
            let other = random.pick(&COLLECTIVES[1..]);
            for collective in COLLECTIVES.into_iter().filter(|&c| full() || c == AllReduce || c == other) {
                // From what travels with a header to several vector blocks and a tail.
                let most = random.pick(&[4, 40, 400]);
                let trial =
                    Trial { collective, op, root: random.below(team.size()), len: random.below(most) };
                check(team, subject, trial, random)?;
            }
        }
    }
    Ok(())
}

pub(crate) fn every_form_matches_a_serial_fold_around_each_switch(team: &Team) -> Result<()> {
    // Floats show the order of a fold, and elements of 9 and 12 bytes do not divide any chunk.
    let forms: [&[Subject]; 4] = [
        &[blocking::<f32>(), blocking::<f16>(), blocking::<Indexed<u8>>(), blocking::<Complex<f64>>()],
        &[
            in_scope::<f64>(),
            in_scope::<i128>(),
            mixed::<bf16>(),
            mixed::<Indexed<f32>>(),
            apart::<f32>(),
            apart::<f16>(),
        ],
        &[with_function::<f64>()],
        &[symmetric::<f32>(), symmetric::<bf16>(), symmetric::<Indexed<u8>>()],
    ];
    let (ranks, random) = (team.size(), &mut Random::new(&[team.size()]));
    let mut points = switch_points(team);
    points.extend([0, long(team)]);
    // Unoptimised arithmetic is slow, so the longer a trial is, the less often it is taken.
    let affordable = if full() && ranks <= 8 { 2 << 20 } else { 128 << 10 };
    for bytes in points {
        for (form, subjects) in forms.into_iter().enumerate() {
            for &collective in subjects[0].collectives {
                let subject = random.pick(subjects);
                let whole =
                    collective == ReduceScatter && (bytes * ranks > affordable || random.below(2) == 0);
                let at = bytes / subject.size / if whole { ranks } else { 1 };
                for len in [at.saturating_sub(1), at, at + 1] {
                    let always = form == 0 && collective == AllReduce && len >= at && ranks <= 8;
                    if always || random.below(bytes * ranks + ranks.pow(3) + 1) < affordable {
                        let (op, root) = (random.pick(subject.operators), random.below(ranks));
                        check(team, &subject, Trial { collective, op, root, len }, random)?;
                    }
                }
            }
        }
    }
    Ok(())
}

/// These are folded on the way up a node's tree.
pub(crate) fn short_sums_have_the_documented_bits(team: &Team) -> Result<()> {
    let random = &mut Random::new(&[]);
    for subject in [blocking::<f32>(), blocking::<bf16>(), in_scope::<f64>()] {
        check(
            team,
            &subject,
            Trial { collective: AllReduce, op: Op::Sum, root: 0, len: 32 / subject.size },
            random,
        )?;
    }
    Ok(())
}

/// Small rings leave no lengths to tune at. The largest team has a tree.
#[test]
fn ranks_change_their_algorithm_together() {
    for ranks in [2, 3, 5, 17] {
        let _deadline = Deadline::new(format!("tuned reductions on {ranks} ranks"));
        run(Way::Threads, ranks, Tuning::Default.config(), &repeat_at_a_tuned_length);
    }
}

/// Each algorithm gets a turn within the first few calls.
fn repeat_at_a_tuned_length(team: &Team) -> Result<()> {
    let random = &mut Random::new(&[team.size()]);
    let len = (6 << 10) / team.size().saturating_sub(2).max(1) / 8;
    for subject in [blocking::<f64>(), in_scope::<f64>(), symmetric::<f64>()] {
        for (&collective, call) in
            subject.collectives.iter().flat_map(|it| (0..8).map(move |call| (it, call)))
        {
            // The root of a reduction judges its trials, so the judge changes too.
            let root = call / 6 % team.size();
            check(team, &subject, Trial { collective, op: Op::Sum, root, len }, random)?;
        }
    }
    Ok(())
}

/// The terms cancel, so their sum depends on the order of adding.
pub(crate) fn a_sum_has_the_same_bits_at_every_length(team: &Team) -> Result<()> {
    let term = |rank: usize| [1e16, 1.0, -1e16, 3.0, 1e-3][rank % 5] * (1.0 + (rank / 5) as f64 / 7.0);
    let expected = order::fold(team, false, term, |left, right| left + right);
    for bytes in switch_points(team).into_iter().chain([0]) {
        let mut data = vec![term(team.rank()); bytes / 8 + 1];
        team.all_reduce(&mut data, Op::Sum)?;
        assert_same(cast_slice(&data), &tile(bytes_of(&expected), 8 * data.len()), "a sum");
    }
    Ok(())
}

/// A fold of n terms errs by at most (n - 1)u / (1 - (n - 1)u) times the sum of their magnitudes, where
/// u is half the type's epsilon.
fn sums_lie_within_their_error_bound(team: &Team) -> Result<()> {
    fn check<T: Serial + Into<f64>>(team: &Team, epsilon: T, round: fn(f64) -> T) -> Result<()> {
        let terms = |rank| {
            let random = &mut Random::new(&[rank]);
            [(); 50].map(|()| round(real(Op::Sum, random)))
        };
        // Every term is a whole multiple of 2^-60, so these sums are exact.
        let fixed = |value: T| (value.into() * 2_f64.powi(60)) as i128;
        let everyones: Vec<_> = (0..team.size()).map(terms).collect();
        let mut sums = terms(team.rank());
        team.all_reduce(&mut sums, Op::Sum)?;
        let slack = (team.size() - 1) as f64 * epsilon.into() / 2.0;
        for (index, sum) in sums.into_iter().enumerate() {
            let column = || everyones.iter().map(|terms| fixed(terms[index]));
            let error = (fixed(sum) - column().sum::<i128>()).abs() as f64;
            let bound = slack / (1.0 - slack) * column().map(i128::abs).sum::<i128>() as f64;
            assert!(error <= bound, "a sum of {} errs by {error:e}, above {bound:e}", type_name::<T>());
        }
        Ok(())
    }
    check(team, f16::EPSILON, f16::from_f64)?;
    check(team, bf16::EPSILON, bf16::from_f64)?;
    check(team, f32::EPSILON, |value| value as f32)?;
    check(team, f64::EPSILON, |value| value)
}

/// In their own precision, adding 1 to 2048 or to 256 changes nothing.
pub(crate) fn halves_are_rounded_once(team: &Team) -> Result<()> {
    let term = |large: f32| if team.rank() == 0 { large } else { 1.0 };
    let sum = |large: f32, ranks: usize| large + (ranks - 1) as f32;
    for len in [1, 40_000] {
        let (mut all, mut scanned) =
            (vec![f16::from_f32(term(2048.0)); len], vec![bf16::from_f32(term(256.0)); len]);
        team.all_reduce(&mut all, Op::Sum)?;
        team.scan(&mut scanned, Op::Sum)?;
        assert!(all == vec![f16::from_f32(sum(2048.0, team.size())); len]);
        assert!(scanned == vec![bf16::from_f32(sum(256.0, team.rank() + 1)); len]);
    }
    Ok(())
}

fn unsigned_extremes_respect_the_top_bit(team: &Team) -> Result<()> {
    let mine = if team.rank() == 0 { u64::MAX } else { team.rank() as u64 };
    for len in [1, 100] {
        let (mut least, mut greatest) = (vec![mine; len], vec![mine; len]);
        team.all_reduce(&mut least, Op::Min)?;
        team.all_reduce(&mut greatest, Op::Max)?;
        assert_eq!(least, vec![if team.size() == 1 { u64::MAX } else { 1 }; len]);
        assert_eq!(greatest, vec![u64::MAX; len]);
    }
    Ok(())
}

fn averages_match_a_serial_fold_in_every_form(team: &Team) -> Result<()> {
    let random = &mut Random::new(&[team.size()]);
    for subject in [apart::<f32>(), apart::<f16>(), mixed::<Complex<f64>>(), symmetric::<f32>()] {
        let long = random.below(3000);
        for (&collective, len) in subject.collectives.iter().flat_map(|it| [(it, 2), (it, long)]) {
            check(team, &subject, Trial { collective, op: Op::Avg, root: team.size() / 2, len }, random)?;
        }
    }
    // The sum is no `f16`.
    let mut largest = [f16::MAX];
    team.all_reduce(&mut largest, Op::Avg)?;
    assert_eq!(largest, [f16::MAX]);
    assert_fails!(team.all_reduce(&mut [1_u32], Op::Avg), InvalidArgument { .. });
    Ok(())
}

fn arrays_and_bools_are_reduced_at_each_index(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    for len in [1, 700] {
        let mut points = vec![[me as f64, 1.0, -(me as f64)]; len];
        team.all_reduce(&mut points, Op::Max)?;
        assert_eq!(points, vec![[size as f64 - 1.0, 1.0, 0.0]; len]);
        let mut nested = vec![[[1_u8; 2]; 3]; len];
        team.exclusive_scan(&mut nested, Op::Sum)?;
        assert_eq!(nested, vec![[[me as u8; 2]; 3]; len]);
        let mut part = vec![[0.0_f32; 3]; len];
        team.reduce_scatter(&vec![[me as f32, 2.0, 0.0]; len * size], &mut part, Op::Avg)?;
        assert_eq!(part, vec![[(size - 1) as f32 / 2.0, 2.0, 0.0]; len]);

        let mine = vec![[true, false, me == 0]; len];
        let (all, any, odd) = ([true, false, size == 1], [true, false, true], [size % 2 == 1, false, true]);
        for (op, expected) in [(Op::And, all), (Op::Min, all), (Op::Or, any), (Op::Max, any), (Op::Xor, odd)]
        {
            let mut flags = mine.concat();
            team.all_reduce(&mut flags, op)?;
            assert_eq!(flags, expected.repeat(len), "{op}");
            let reduced = team.start_reduce(mine.clone(), op, size - 1)?.wait()?;
            assert_eq!(reduced, if me == size - 1 { vec![expected; len] } else { mine.clone() }, "{op}");
        }
        let mut before = mine;
        team.exclusive_scan(&mut before, Op::And)?;
        assert_eq!(before, vec![[true, me == 0, me < 2]; len]);
    }
    team.all_reduce(&mut [[0.0_f64; 0]; 3], Op::Sum)?;
    let message = assert_fails!(team.all_reduce(&mut [true], Op::Sum), InvalidArgument { .. });
    assert!(message.contains("bool has no operator Sum"), "{message}");
    if size > 1 {
        let [bytes, words] = [team.duplicate()?, team.duplicate()?];
        let flags = if me == 0 {
            bytes.all_reduce(&mut [2_u8], Op::Or)
        } else {
            bytes.all_reduce(&mut [true], Op::Or)
        };
        assert_fails!(flags, Mismatch { .. });
        let arrays = match me {
            0 => words.all_reduce(&mut [[1_u64; 3]], Op::Sum),
            _ => words.all_reduce(&mut [[1.0_f64; 3]], Op::Sum),
        };
        assert_fails!(arrays, Mismatch { .. });
    }
    Ok(())
}

fn varying_blocks_have_the_bits_of_an_all_reduce(team: &Team) -> Result<()> {
    let (me, size, shared) = (team.rank(), team.size(), &mut Random::new(&[team.size()]));
    let shapes: [&dyn Fn(usize) -> usize; 5] =
        [&|_| 0, &|_| 3, &|rank| 900 + usize::from(rank == 0), &|rank| rank % 2 * 5, &|rank| {
            4000 >> rank.min(20)
        }];
    for counts in shapes.map(|shape| Vec::from_iter((0..size).map(shape))) {
        let (op, random) = (shared.pick(&[Op::Sum, Op::Avg]), &mut Random::new(&[me]));
        let mut all = Vec::from_iter((0..counts.iter().sum()).map(|_| real(op, random) as f32));
        let (mut mine, mut scoped) = (vec![0.0; counts[me]], vec![0.0; counts[me]]);
        team.reduce_scatter_varying(&all, &counts, &mut mine, op)?;
        team.scope(|scope| scope.reduce_scatter_varying(&all, &counts, &mut scoped, op).map(drop))?;
        team.all_reduce(&mut all, op)?;
        assert!(mine == all[counts[..me].iter().sum()..][..counts[me]] && scoped == mine, "{counts:?}");
    }
    assert_fails!(
        team.reduce_scatter_varying(&[1], &vec![2; size], &mut [0; 2], Op::Sum),
        InvalidArgument { .. }
    );
    assert_fails!(team.all_reduce_into(&[1], &mut [0; 2], Op::Sum), InvalidArgument { .. });
    if size > 1 {
        // Each rank claims the one element for itself.
        let counts = Vec::from_iter((0..size).map(|rank| usize::from(rank == me)));
        assert_fails!(
            team.duplicate()?.reduce_scatter_varying(&[1], &counts, &mut [0], Op::Sum),
            Mismatch { .. }
        );
    }
    Ok(())
}

fn a_nan_on_any_rank_propagates(team: &Team) -> Result<()> {
    for op in [Op::Sum, Op::Prod, Op::Min, Op::Max] {
        // Element i is a NaN on rank i alone, and the last is one nowhere.
        let mut data = vec![1.0_f32; team.size() + 1];
        data[team.rank()] = f32::NAN;
        team.all_reduce(&mut data, op)?;
        assert!(!data.pop().unwrap().is_nan());
        assert!(data.iter().all(|value| value.is_nan()), "{op} gave {data:?}");
    }
    Ok(())
}

fn an_index_names_the_lowest_rank_with_the_extreme(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let mine = Indexed::new(me.min(size / 2) as f64, me);
    let (mut least, mut greatest) = ([mine], [mine]);
    team.all_reduce(&mut least, Op::Min)?;
    team.all_reduce(&mut greatest, Op::Max)?;
    assert_eq!(least, [Indexed::new(0.0, 0)]);
    assert_eq!(greatest, [Indexed::new((size / 2) as f64, size / 2)]);
    Ok(())
}

pub(crate) fn a_function_that_does_not_commute_folds_in_rank_order(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    // It does not associate either, so only the documented order gives this answer.
    let hash = |left: u64, right: u64| left.wrapping_mul(31).wrapping_add(right);
    let value = |rank: usize| rank as u64 + 1;
    let fold = |ranks: usize| order::prefix(team, ranks, value, hash);
    for len in [1, 50, 5000] {
        let fresh = || vec![me as u64 + 1; len];
        let [mut all, mut rooted, mut scanned, mut before, mut part] = [(); 5].map(|()| fresh());
        team.all_reduce_with(&mut all, hash)?;
        team.reduce_with(&mut rooted, hash, size / 2)?;
        team.scan_with(&mut scanned, hash)?;
        team.exclusive_scan_with(&mut before, 77, hash)?;
        team.reduce_scatter_with(&fresh().repeat(size), &mut part, hash)?;
        assert!(all == vec![order::fold(team, true, value, hash); len] && part == all);
        assert!(rooted == if me == size / 2 { all } else { fresh() });
        assert!(scanned == vec![fold(me + 1).unwrap(); len]);
        assert!(before == vec![fold(me).unwrap_or(77); len]);
    }
    Ok(())
}

/// The sizes lie between a note's payload and more than a small ring.
fn a_function_can_take_elements_of_any_size(team: &Team) -> Result<()> {
    fn check<T: Pod>(team: &Team) -> Result<()> {
        let (me, size, element) = (team.rank(), team.size(), size_of::<T>());
        // The result has the front of the first rank's element and the back of the last one's.
        let splice = |mut left: T, right: T| {
            bytes_of_mut(&mut left)[element / 2..].copy_from_slice(&bytes_of(&right)[element / 2..]);
            left
        };
        let input = |rank, len| -> Vec<T> {
            pattern(&[rank], len * element).chunks(element).map(pod_read_unaligned).collect()
        };
        let fold = |last, len| -> Vec<T> {
            input(0, len).into_iter().zip(input(last, len)).map(|(left, right)| splice(left, right)).collect()
        };
        let assert_equal = |found: &[T], expected: &[T], call| {
            assert_same(cast_slice(found), cast_slice(expected), format_args!("{call} of {element} bytes"));
        };
        for len in [0, 1, 2 + 20_000 / element] {
            let [mut all, mut rooted, mut scanned, mut before, mut part] = [(); 5].map(|()| input(me, len));
            team.all_reduce_with(&mut all, splice)?;
            team.reduce_with(&mut rooted, splice, size / 2)?;
            team.scan_with(&mut scanned, splice)?;
            team.exclusive_scan_with(&mut before, T::zeroed(), splice)?;
            team.reduce_scatter_with(&input(me, len * size), &mut part, splice)?;
            assert_equal(&all, &fold(size - 1, len), "all_reduce_with");
            assert_equal(&rooted, &if me == size / 2 { all } else { input(me, len) }, "reduce_with");
            assert_equal(&scanned, &fold(me, len), "scan_with");
            let expected = if me == 0 { vec![T::zeroed(); len] } else { fold(me - 1, len) };
            assert_equal(&before, &expected, "exclusive_scan_with");
            assert_equal(&part, &fold(size - 1, len * size)[me * len..][..len], "reduce_scatter_with");
        }
        Ok(())
    }
    let checks = [check::<[u64; 5]>, check::<[[u8; 23]; 17]>, check::<[u64; 128]>, check::<[[u64; 1024]; 9]>];
    // Unoptimised code keeps many copies of an element on the stack, more than a test's thread has room for.
    let copy = team.duplicate()?;
    let check_all = move || checks.into_iter().try_for_each(|check| check(&copy));
    std::thread::Builder::new().stack_size(32 << 20).spawn(check_all).unwrap().join().unwrap()
}

/// The other tests use the widest instruction set that the processor has.
#[test]
fn scalar_loops_give_the_same_answers() {
    let _deadline = Deadline::new("scalar loops");
    run(Way::Threads, 3, Tuning::FORCED.config().simd(Simd::Scalar), &|team| {
        every_type_and_operator_matches_a_serial_fold(team)?;
        crate::collectives::broadcast_reaches_everyone(team)?;
        crate::messages::every_length_arrives_intact(team)
    });
}

//! The typed API, checked against serial answers.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use comm_mpi::{Communicator, Complex, Error, Number, Op, Result};

pub(crate) const ALL: &[fn(&Communicator) -> Result<()>] = &[
    messages,
    truncation,
    scopes,
    order_of_receives,
    failed_scopes,
    moves,
    reductions,
    splits,
    threads,
    bad_arguments,
];

/// Either side of where libraries change their protocols.
const LENGTHS: [usize; 4] = [0, 1, 300, 70_001];

fn neighbours(world: &Communicator) -> (usize, usize) {
    ((world.rank() + world.size() - 1) % world.size(), (world.rank() + 1) % world.size())
}

fn pattern(rank: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 7 + rank * 31) as u8).collect()
}

fn messages(world: &Communicator) -> Result<()> {
    let tag = world.greatest_tag();
    if world.rank() > 0 {
        world.send(&vec![world.rank() as u16; world.rank()], 0, tag - world.rank() as u32)?;
    }
    for _ in (1..world.size()).filter(|_| world.rank() == 0) {
        let mut into = vec![0u16; world.size()];
        let status = world.recv(&mut into, None, None)?;
        assert_eq!((status.len, status.tag), (status.source, tag - status.source as u32));
        assert_eq!((into[0], into[status.len]), (status.source as u16, 0));
    }
    world.barrier()
}

fn truncation(world: &Communicator) -> Result<()> {
    let (left, right) = neighbours(world);
    let is_truncated = |error| matches!(error, Error::Truncated { from, .. } if from == left);
    for len in [100, 1 << 20] {
        let (long, mut into) = (vec![1u8; len], vec![9u8; len]);
        world.scope(|scope| {
            scope.send(&long, right, 1)?;
            scope.send(&long, right, 2)?;
            scope.send(&long[..3], right, 3)?;
            assert!(is_truncated(world.recv(&mut into[..len / 2], left, 1).unwrap_err()));
            assert!(is_truncated(scope.recv(&mut into[..len / 2], left, 2)?.wait().unwrap_err()));
            assert!(matches!(world.recv(&mut [0u16; 2], left, 3), Err(Error::Mismatch { .. })));
            Ok(())
        })?;
        assert!(into[len / 2..].iter().all(|&byte| byte == 9), "the library wrote past the buffer");
    }
    world.barrier()
}

fn scopes(world: &Communicator) -> Result<()> {
    let (left, right) = neighbours(world);
    for len in LENGTHS {
        let (mine, mut tested, mut forgotten) =
            (pattern(world.rank(), len), vec![0u8; len + 1], vec![0u8; len]);
        let message = world.scope(|scope| {
            let request = scope.recv(&mut tested, None, 4)?;
            std::mem::forget(scope.recv(&mut forgotten, left, 5)?);
            assert!(!request.test()?, "nothing has been sent");
            world.barrier()?;
            scope.send(&mine, right, 5)?;
            scope.send(&mine, right, 4)?.wait()?;
            while !request.test()? {
                thread::yield_now();
            }
            request.wait()
        })?;
        assert_eq!((message.source, message.tag, message.data.len()), (left, 4, len));
        assert!(tested[..len] == pattern(left, len) && forgotten == pattern(left, len));
    }
    Ok(())
}

/// Receives take messages in the order of their starts, even while the rank waits on another communicator.
fn order_of_receives(world: &Communicator) -> Result<()> {
    const LONG: usize = 1 << 18;
    let ((left, right), other) = (neighbours(world), world.duplicate()?);
    for _ in 0..10 {
        let mut inboxes = [(); 4].map(|()| vec![0u8; LONG]);
        let patterns = [(Some(left), None), (Some(left), Some(7)), (None, None), (None, Some(7))];
        world.scope(|scope| {
            for (inbox, (from, tag)) in inboxes.iter_mut().zip(patterns) {
                scope.recv(inbox, from, tag)?;
            }
            for (value, tag, len) in [(1, 8, 1), (2, 7, 1), (3, 7, LONG), (4, 7, LONG)] {
                world.send(&vec![value as u8; len], right, tag)?;
            }
            other.barrier()
        })?;
        assert_eq!(inboxes.map(|inbox| inbox[0]), [1, 2, 3, 4]);
    }
    other.finalize()
}

fn failed_scopes(world: &Communicator) -> Result<()> {
    let (left, right) = neighbours(world);
    let (mut cancelled, mut later) = ([0], [0]);
    let failed = world.scope(|scope| {
        scope.recv(&mut cancelled, left, 6)?;
        scope.send(&[1], world.size(), 6).map(drop)
    });
    assert!(matches!(failed, Err(Error::InvalidArgument { .. })));
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        world.scope::<()>(|scope| {
            scope.recv(&mut cancelled, None, None)?;
            resume_unwind(Box::new(()))
        })
    }));
    assert!(panicked.is_err());
    world.barrier()?;
    world.scope(|scope| scope.send(&[8], right, 6).and_then(|_| world.recv(&mut later, left, 6)))?;
    assert_eq!((cancelled, later), ([0], [8]));
    Ok(())
}

fn moves(world: &Communicator) -> Result<()> {
    let (me, root) = (world.rank(), world.size() - 1);
    for len in LENGTHS {
        let whole: Vec<u8> = (0..world.size()).flat_map(|rank| pattern(rank, len)).collect();
        let at_root = if me == root { &whole[..] } else { &[] };
        let (mut part, mut all) = (vec![0; len], vec![0; whole.len()]);
        world.scatter(at_root, &mut part, root)?;
        assert!(part == pattern(me, len));
        let mut gathered = vec![0; at_root.len()];
        world.gather(&part, &mut gathered, root)?;
        world.all_gather(&part, &mut all)?;
        world.broadcast(&mut part, root)?;
        assert!(gathered == at_root && all == whole && part == pattern(root, len));
    }
    Ok(())
}

fn check<T: Number + PartialEq + Debug>(
    world: &Communicator,
    (op, combine): (Op, fn(T, T) -> T),
    len: usize,
    make: fn(u64) -> T,
) -> Result<()> {
    let value = |rank: usize, index: usize| {
        make(((index * 8 + rank) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
    };
    let mine: Vec<_> = (0..len).map(|index| value(world.rank(), index)).collect();
    let serial = |index| (0..world.size()).map(|rank| value(rank, index)).reduce(combine).unwrap();
    let expected: Vec<_> = (0..len).map(serial).collect();
    let (mut everywhere, mut at_root, root) = (mine.clone(), mine.clone(), world.size() - 1);
    world.all_reduce(&mut everywhere, op)?;
    world.reduce(&mut at_root, op, root)?;
    let name = std::any::type_name::<T>();
    assert!(everywhere == expected, "all_reduce with {op} of {len} {name}");
    assert!(
        at_root == if world.rank() == root { expected } else { mine },
        "reduce with {op} of {len} {name}"
    );
    Ok(())
}

fn reductions(world: &Communicator) -> Result<()> {
    macro_rules! each {
        ($($type:ty),* => $make:expr, $ops:expr) => {$({
            type T = $type;
            let ops: &[(Op, fn(T, T) -> T)] = &$ops;
            ops.iter().try_for_each(|&op| check::<T>(world, op, 301, $make))?;
        })*};
    }
    each!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize => |bits| bits as T, [
        (Op::Sum, T::wrapping_add), (Op::Prod, T::wrapping_mul), (Op::Min, T::min), (Op::Max, T::max),
        (Op::And, |a, b| a & b), (Op::Or, |a, b| a | b), (Op::Xor, |a, b| a ^ b)
    ]);
    // Small whole numbers fold exactly in any order.
    each!(f32, f64 => |bits| (bits % 7) as T - 3.0, [
        (Op::Sum, |a, b| a + b), (Op::Prod, |a, b| a * b), (Op::Min, T::min), (Op::Max, T::max)
    ]);
    each!(Complex<f32>, Complex<f64> => |bits| T::new((bits % 5) as _, (bits % 3) as _), [
        (Op::Sum, |a, b| a + b), (Op::Prod, |a, b| a * b)
    ]);
    for len in LENGTHS {
        check::<u8>(world, (Op::Max, Ord::max), len, |bits| bits as u8)?;
        check::<i64>(world, (Op::Min, Ord::min), len, |bits| bits as i64)?;
    }
    let mut least = [if world.rank() == 0 { 1 } else { u64::MAX }];
    world.all_reduce(&mut least, Op::Min).map(|()| assert_eq!(least, [1]))
}

fn splits(world: &Communicator) -> Result<()> {
    let half = world.split((world.rank() % 2) << 40, usize::MAX - world.rank())?;
    let mut members = vec![0; half.size()];
    half.all_gather(&[world.rank()], &mut members)?;
    assert_eq!(members, Vec::from_iter((world.rank() % 2..world.size()).step_by(2).rev()));
    half.finalize()
}

fn threads(world: &Communicator) -> Result<()> {
    let count = |communicator: &Communicator| {
        let mut count = [1];
        communicator.all_reduce(&mut count, Op::Sum).map(|()| assert_eq!(count, [communicator.size()]))
    };
    let copy = world.duplicate()?;
    let other = thread::spawn(move || count(&copy).and_then(|()| copy.finalize()));
    count(world).and(other.join().unwrap())
}

fn bad_arguments(world: &Communicator) -> Result<()> {
    let (is_first, size) = (world.rank() == 0, world.size());
    for outcome in [
        world.send(&[0], size, 0),
        world.send(&[0], 0, u32::MAX),
        world.recv(&mut [0], size, None).map(drop),
        world.broadcast(&mut [0], size),
        world.all_reduce(&mut [0.0], Op::Xor),
        world.all_reduce(&mut [0.0], Op::Avg),
        world.all_reduce(&mut [Complex::new(0.0, 0.0)], Op::Max),
        world.all_gather(&[0, 0], &mut [0]),
    ] {
        assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{outcome:?}");
    }
    let mut data = [world.rank() as u32; 2];
    for outcome in [
        world.broadcast(&mut data[..1 + usize::from(is_first)], 0),
        world.broadcast(&mut data, world.rank()),
        world.all_reduce(&mut data, if is_first { Op::Sum } else { Op::Max }),
        if is_first {
            world.all_reduce(&mut [0f32; 2], Op::Sum)
        } else {
            world.all_reduce(&mut data, Op::Sum)
        },
        if is_first { world.barrier() } else { world.broadcast(&mut data, 0) },
    ] {
        let names_both =
            matches!(&outcome, Err(Error::Mismatch { detail, .. }) if detail.matches("called").count() >= 2);
        assert!(names_both || size == 1, "{outcome:?}");
    }
    assert_eq!(data, [world.rank() as u32; 2]);
    // Data that only moves may have different types of one size.
    if is_first { world.broadcast(&mut [0f32; 2], 0) } else { world.broadcast(&mut data, 0) }?;
    // Only the root can see what is wrong, and the others must not wait for it.
    let outcome = world.gather(&[0], &mut [], 0);
    assert_eq!(matches!(outcome.unwrap_err(), Error::InvalidArgument { .. }), is_first);
    world.barrier()
}

/// Two ranks, with about 4 GiB each. Only the marked pages of what is sent take memory.
pub(crate) fn counts_above_31_bits(world: &Communicator) -> Result<()> {
    const LEN: usize = (1 << 31) + 5;
    const MARKS: [usize; 6] = [0, (1 << 30) - 1, 1 << 30, (1 << 31) - 1, 1 << 31, LEN - 1];
    assert_eq!(world.size(), 2);
    let (me, other) = (world.rank(), 1 - world.rank());
    let mark = |data: &mut [u8], value: u8| MARKS.iter().for_each(|&index| data[index] = value);
    let take = |data: &mut [u8], value: u8| {
        assert_eq!((MARKS.map(|index| data[index]), data[LEN - 2]), ([value; 6], 0));
        mark(data, 0);
    };
    let (mut mine, mut all) = (vec![0; LEN], vec![0; 2 * LEN]);
    for buffer in [&mut mine, &mut all] {
        let start = buffer.as_mut_ptr().map_addr(|address| address & !4095);
        // SAFETY: the advice changes no contents. It spares the test a million page faults.
        unsafe { libc::madvise(start.cast(), buffer.len(), libc::MADV_HUGEPAGE) };
    }
    mark(&mut mine, 1 << me);

    let status =
        world.scope(|scope| scope.send(&mine, other, 0).and_then(|_| world.recv(&mut all, other, 0)))?;
    assert_eq!(status.len, LEN);
    take(&mut all, 1 << other);

    world.all_gather(&mine, &mut all)?;
    take(&mut all, 1);
    take(&mut all[LEN..], 2);

    world.gather(&mine, &mut all, 1)?;
    let (whole, part) = if me == 1 { (&all[..], &mut mine[..]) } else { (&[][..], &mut all[..LEN]) };
    mark(part, 0);
    world.scatter(whole, part, 1)?;
    take(part, 1 << me);

    let data = &mut all[..LEN];
    mark(data, 1 << me);
    world.all_reduce(data, Op::Or)?;
    take(data, 3);
    mark(data, 4 << me);
    world.broadcast(data, 1)?;
    take(data, 8);
    Ok(())
}

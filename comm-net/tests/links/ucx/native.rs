//! The link's own put and get.

use std::ptr::NonNull;

use comm_core::internal::{LONGEST_BODY, Native};

use super::kind;
use crate::rig::{Frame, Rank, UNWRITTEN, drive, pass};

const WINDOW: u64 = 9;

/// Memory that a link may use. It is declared before the ranks, so that it outlives them.
struct Memory(NonNull<[u8]>);

impl Memory {
    fn of(bytes: Vec<u8>) -> Self {
        Self(NonNull::from(Box::leak(bytes.into_boxed_slice())))
    }

    fn read(&self) -> Vec<u8> {
        // SAFETY: over TCP a link writes only inside its calls, and none is running.
        unsafe { self.0.as_ref() }.to_vec()
    }

    fn part(&self, offset: usize, len: usize) -> NonNull<[u8]> {
        assert!(offset + len <= self.0.len());
        // SAFETY: the offset is inside the memory.
        NonNull::slice_from_raw_parts(unsafe { self.0.cast().add(offset) }, len)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

fn native(rank: &mut Rank) -> &mut dyn Native {
    rank.link.native().unwrap()
}

/// Opens `window` on rank 1 to rank 0, and returns the key.
fn share(ranks: &mut [Rank], window: &Memory) -> Vec<u8> {
    // SAFETY: the memory outlives the ranks.
    let key = unsafe { native(&mut ranks[1]).expose(WINDOW, window.0) }.unwrap();
    native(&mut ranks[0]).learn(1, WINDOW, &key).unwrap();
    key
}

/// Starts a put or a get of rank 0, between the same range of `local` and of the window. The token that it returns is
/// for the end of a get, or for the landing of a put, whose other token is one less.
fn transfer(ranks: &mut [Rank], is_put: bool, local: &Memory, offset: usize, len: usize) -> u64 {
    let (token, part) = ((1 << 40) + 2 * offset as u64, local.part(offset, len));
    ranks[0].record.unfinished.extend(token - u64::from(is_put)..=token);
    // SAFETY: the memory outlives the ranks, and is as long as the window.
    unsafe {
        match is_put {
            true => native(&mut ranks[0]).put(1, WINDOW, offset, part, [token - 1, token]),
            false => native(&mut ranks[0]).get(1, WINDOW, offset, part, token),
        }
    }
    token
}

#[test]
fn every_length_is_in_place_when_its_token_is_reported() {
    let Some(kind) = kind() else { return };
    let lens: Vec<_> = (1..100).chain([1024, 1025, 8191, 65_537, LONGEST_BODY, 8]).collect();
    let total = lens.iter().map(|len| len + 1).sum();
    for is_put in [true, false] {
        let source = Memory::of(Frame::numbered(3, total).body);
        let target = Memory::of(vec![UNWRITTEN; total]);
        let (local, window) = if is_put { (&source, &target) } else { (&target, &source) };
        let mut ranks = kind.ranks::<2>();
        share(&mut ranks, window);
        let (mut offset, mut expected, mut pending) = (0, source.read(), Vec::new());
        for (index, &len) in lens.iter().enumerate() {
            // The first half waits for the connection, and the second finds it open.
            if index == 50 {
                pass(&mut ranks, 1, 0);
            }
            pending.push((transfer(&mut ranks, is_put, local, offset, len), offset + len - 1));
            expected[offset + len] = UNWRITTEN;
            offset += len + 1;
        }
        drive(&mut ranks, |ranks| {
            for (_, last) in pending.extract_if(.., |(token, _)| !ranks[0].record.unfinished.contains(token))
            {
                // SAFETY: it is inside the memory, and no call of a link is running.
                assert_eq!(unsafe { target.part(last, 1).cast::<u8>().read() }, expected[last]);
            }
            pending.is_empty()
        });
        assert!(target.read() == expected);
        ranks.iter_mut().for_each(|rank| native(rank).conceal(WINDOW));
    }
}

#[test]
fn a_put_frees_its_data_without_the_target_and_lands_only_with_it() {
    let Some(kind) = kind() else { return };
    let (local, window) = (Memory::of(vec![1; 8]), Memory::of(vec![0; 8]));
    let mut ranks = kind.ranks::<2>();
    share(&mut ranks, &window);
    pass(&mut ranks, 0, 1);
    let landing = transfer(&mut ranks, true, &local, 0, 8);
    // Over TCP the target's poll is what writes the bytes.
    (0..200).for_each(|_| _ = ranks[0].poll());
    assert!(ranks[0].record.unfinished.iter().eq([&landing]));
    drive(&mut ranks, |ranks| ranks[0].has_sent_all());
    assert_eq!(window.read(), [1; 8]);
}

#[test]
fn a_frame_waits_until_the_puts_before_it_have_landed() {
    let Some(kind) = kind() else { return };
    let (local, window) = (Memory::of(vec![1; 16]), Memory::of(vec![0; 16]));
    let mut ranks = kind.ranks::<2>();
    share(&mut ranks, &window);
    pass(&mut ranks, 0, 1);
    let landings = [0, 8].map(|offset| transfer(&mut ranks, true, &local, offset, 8));
    let token = landings[1] + 1;
    // SAFETY: the memory outlives the ranks.
    assert!(!unsafe { ranks[0].link.send(1, &[5; 6], local.part(0, 0), token) });
    ranks[0].record.unfinished.insert(token);
    drive(&mut ranks, |ranks| {
        let is_unfinished = |token| ranks[0].record.unfinished.contains(token);
        assert!(is_unfinished(&token) || !landings.iter().any(is_unfinished));
        ranks[1].record.landed.get(&0).and_then(|frames| frames.last()).is_some_and(|it| it.head == [5; 6])
    });
    assert_eq!(window.read(), [1; 16]);
}

#[test]
fn transfers_that_wait_for_the_connection_can_be_recalled() {
    let Some(kind) = kind() else { return };
    let (local, window) = (Memory::of(vec![1; 20_000]), Memory::of(vec![2; 20_000]));
    let mut ranks = kind.ranks::<2>();
    share(&mut ranks, &window);
    for token in [
        transfer(&mut ranks, true, &local, 0, 10_000) - 1,
        transfer(&mut ranks, false, &local, 10_000, 10_000),
    ] {
        assert!(ranks[0].link.recall(1, token));
    }
    // SAFETY: the link has given the memory back.
    unsafe { local.0.cast::<u8>().write_bytes(3, 20_000) };
    drive(&mut ranks, |ranks| ranks[0].has_sent_all());
    assert!(local.read() == [3; 20_000] && window.read() == [[1; 10_000], [2; 10_000]].concat());
}

#[test]
fn a_target_that_goes_in_the_middle_is_lost() {
    let Some(kind) = kind() else { return };
    // No target is dropped while it answers a get or a put: UCX's emulation would read a field that it has not set.
    for (is_put, polls) in [(true, 0), (false, 0), (true, 3)] {
        let (local, window) = (Memory::of(vec![1; LONGEST_BODY]), Memory::of(vec![2; LONGEST_BODY]));
        let mut ranks = Vec::from(kind.ranks::<2>());
        share(&mut ranks, &window);
        pass(&mut ranks, 0, 1);
        transfer(&mut ranks, is_put, &local, 0, LONGEST_BODY);
        (0..polls).for_each(|_| _ = ranks[0].poll());
        ranks.pop();
        drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    }
}

#[test]
fn a_key_that_is_damaged_or_to_another_window_is_refused() {
    let Some(kind) = kind() else { return };
    let window = Memory::of(vec![0; 64]);
    let mut ranks = kind.ranks::<3>();
    let key = share(&mut ranks, &window);
    let short = &key[..key.len() - 1];
    for (peer, number, key) in
        [(1, WINDOW, &[][..]), (1, WINDOW, short), (1, WINDOW + 1, &key), (2, WINDOW, &key)]
    {
        assert!(native(&mut ranks[0]).learn(peer, number, key).is_err());
    }
}

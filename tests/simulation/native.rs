//! A link's own put and get, with the puts landing as late and as far out of order as they may.

use std::collections::HashMap;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use comm_core::internal::{Native, Sink, testing};
use unicomm::Result;

use crate::link::Fabric;
use crate::simulate;

/// The most puts that have been on their way at once. Only this file's test makes any.
static MOST_AT_ONCE: AtomicUsize = AtomicUsize::new(0);

/// While this is set, a put lands only if a frame follows it.
static IS_SLOW: AtomicBool = AtomicBool::new(false);

/// The ranks are threads, so a key is an address.
#[derive(Default)]
pub(crate) struct Direct {
    windows: HashMap<(usize, u64), usize>,
    /// Where each put goes, its data, and the token of its landing.
    puts: Vec<(usize, Vec<u8>, u64)>,
    unreported: Vec<u64>,
}

impl Direct {
    pub(crate) fn land_puts(&mut self) {
        MOST_AT_ONCE.fetch_max(self.puts.len(), SeqCst);
        self.unreported.extend(self.puts.iter().map(|put| put.2));
        for (address, data, _) in self.puts.drain(..).rev() {
            // SAFETY: the core has checked the range, and the window is open until the ranks have finalized.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(address).copy_from(data.as_ptr(), data.len()) };
        }
    }

    /// Puts land only when there is nothing else to report. Says whether anything was reported.
    pub(crate) fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.unreported.is_empty() && !IS_SLOW.load(SeqCst) {
            self.land_puts();
        }
        self.unreported.drain(..).map(|token| sink.done(token)).count() > 0
    }
}

impl Native for Direct {
    unsafe fn expose(&mut self, _: u64, memory: NonNull<[u8]>) -> Result<Vec<u8>> {
        Ok(memory.cast::<u8>().as_ptr().expose_provenance().to_ne_bytes().into())
    }

    fn conceal(&mut self, _: u64) {}

    fn learn(&mut self, peer: usize, window: u64, key: &[u8]) -> Result<()> {
        self.windows.insert((peer, window), usize::from_ne_bytes(key.try_into().unwrap()));
        Ok(())
    }

    unsafe fn put(&mut self, to: usize, window: u64, offset: usize, data: NonNull<[u8]>, tokens: [u64; 2]) {
        // SAFETY: the caller keeps the data readable, and the test puts only private memory.
        self.puts.push((self.windows[&(to, window)] + offset, unsafe { data.as_ref() }.to_vec(), tokens[1]));
        self.unreported.push(tokens[0]);
    }

    unsafe fn get(&mut self, from: usize, window: u64, offset: usize, into: NonNull<[u8]>, token: u64) {
        let source = ptr::with_exposed_provenance(self.windows[&(from, window)] + offset);
        // SAFETY: the caller vouches for both ranges.
        unsafe { into.cast::<u8>().as_ptr().copy_from(source, into.len()) };
        self.unreported.push(token);
    }
}

#[test]
fn long_puts_overlap_and_still_keep_to_fences_and_quiet() {
    const LEN: usize = 20_000;
    let fabric = Fabric::new(2, 0);
    fabric.is_native.store(true, SeqCst);
    simulate(&[0, 1], &fabric, |team| {
        let (array, other, mut got) = (team.alloc::<u8>(3 * LEN)?, 1 - team.rank(), vec![0; 3 * LEN]);
        for round in 0..20 {
            let (old, new) = ([2 * round; LEN], [2 * round + 1; LEN]);
            team.scope(|scope| {
                (0..3).try_for_each(|part| scope.put(array.at(other, part * LEN), &old).map(drop))
            })?;
            team.fence()?;
            team.put(array.at(other, LEN), &new)?;
            team.quiet()?;
            team.put(array.at(other, 0), &new)?;
            team.quiet()?;
            team.get(array.at(other, 0), &mut got)?;
            assert!(got == [new, new, old].concat(), "round {round}");
        }
        Ok(())
    });
    assert_eq!(MOST_AT_ONCE.load(SeqCst), 3);
    an_array_stays_until_the_puts_into_it_have_landed();
}

/// Rank 1 is not its node's leader, so no frame of a collective follows its put.
fn an_array_stays_until_the_puts_into_it_have_landed() {
    let fabric = Fabric::new(3, 0);
    fabric.is_native.store(true, SeqCst);
    simulate(&[0, 0, 1], &fabric, |team| {
        let (array, is_writer) = (team.alloc::<u8>(20_000)?, team.rank() == 1);
        if is_writer {
            // The first use asks for the key.
            (0..3).try_for_each(|_| team.get(array.at(2, 0), &mut [0; 20_000]))?;
            IS_SLOW.store(true, SeqCst);
            team.put(array.at(2, 0), &[1; 20_000])?;
        }
        drop(array);
        let windows_after_some_collectives = || {
            (0..4).try_for_each(|_| team.all_reduce(&mut [0], unicomm::Op::Sum))?;
            Ok::<_, unicomm::Error>(testing::counts(team).windows)
        };
        assert_eq!(windows_after_some_collectives()?, 1);
        team.all_reduce(&mut [0], unicomm::Op::Sum)?;
        IS_SLOW.store(false, SeqCst);
        team.barrier()?;
        assert_eq!(windows_after_some_collectives()?, 0);
        Ok(())
    });
}

//! A team whose ranks are threads, and whose device memory is ordinary memory.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{slice, thread};

use bytemuck::Pod;
use comm_backend::Wanted;
use comm_gpu::internal::kernels::*;

type Launch = unsafe extern "C" fn(*const c_char, u32, u32, *const c_void) -> c_int;

const KERNELS: Wanted = Wanted {
    name: "kernels",
    setting: "CXX",
    sonames: &[],
    bare_name: "kernels.so",
    required: &[c"unicomm_cpu_launch"],
    elsewhere: Vec::new,
};

/// What lies on both sides of each allocation, to show a stray store.
const GUARD: u64 = 0xa5a5_5a5a_a5a5_5a5a;

pub(crate) struct Node {
    pub(crate) teams: Vec<Team>,
    launch: Launch,
    allocations: Mutex<Vec<Box<[AtomicU64]>>>,
}

impl Node {
    /// `None` if the test is skipped.
    pub(crate) fn new(ranks: usize) -> Option<Self> {
        let library =
            KERNELS.search(Some(comm_test::gpu::cpu::library()?)).require("a test needs it").unwrap();
        // SAFETY: this is the entry's type.
        let launch = unsafe { library.symbol(c"unicomm_cpu_launch") }.unwrap();
        let mut node = Self { teams: Vec::new(), launch, allocations: Mutex::default() };
        let peer = |_| Peer {
            work: node.allocate(work_bytes(ranks)),
            flush: node.allocate(8),
            lock: 0,
            has_atomics: 1,
        };
        let peers: Vec<_> = (0..ranks).map(peer).collect();
        let team = |rank: usize| Team {
            rank: rank as u32,
            size: ranks as u32,
            local_rank: rank as u32,
            local_size: ranks as u32,
            own: node.allocate(size_of::<Own>()),
            work: peers[rank].work,
            peers: node.holding(&peers),
            status: node.allocate(size_of::<Status>() + 8 * ranks),
            ..Team::default()
        };
        node.teams = (0..ranks).map(team).collect();
        Some(node)
    }

    /// For each rank, its first call in a clique of all. A half of the bounce space has `half` bytes, and a slot 48.
    pub(crate) fn turns(&self, half: usize) -> Vec<Turn> {
        let (size, slot) = (self.teams.len(), 48);
        let member = |rank| Member {
            flags: self.allocate(flag_bytes(size)),
            bounce: self.allocate(2 * half + size * LANES * 2 * slot),
            flush: self.peer(rank).flush,
            rank: rank as u64,
        };
        let members = self.holding(&Vec::from_iter((0..size).map(member)));
        let turn = |&team: &Team| {
            let clique = Clique {
                members,
                state: self.allocate(size_of::<State>()),
                evidence: self.allocate(size_of::<Evidence>()),
                half_bytes: half as u64,
                slot_bytes: slot as u64,
                index: team.rank,
                size: team.size,
            };
            let record = Record { rank: team.rank.into(), ..Record::default() };
            Turn { team, clique, number: 1, publishes: 0, record }
        };
        self.teams.iter().map(turn).collect()
    }

    /// Zeroed, and aligned to 16 as `malloc` aligns.
    pub(crate) fn allocate(&self, bytes: usize) -> u64 {
        let words = [GUARD; 2].into_iter().chain(vec![0; bytes.div_ceil(8)]).chain([GUARD; 2]);
        let words: Box<[_]> = words.map(AtomicU64::new).collect();
        let mut allocations = self.allocations.lock().unwrap();
        allocations.push(words);
        allocations.last().unwrap()[2..].as_ptr() as u64
    }

    pub(crate) fn holding<T: Pod>(&self, values: &[T]) -> u64 {
        let address = self.allocate(size_of_val(values));
        self.write(address, values);
        address
    }

    pub(crate) fn array<T>(&self, len: usize) -> Array {
        let mut bases: Vec<_> = self.teams.iter().map(|_| self.allocate(16 + len * size_of::<T>())).collect();
        bases.push(bases[0]);
        Array { bases: self.holding(&bases), offset: 16, len: len as u64 }
    }

    pub(crate) fn part(&self, array: Array, rank: usize) -> u64 {
        self.read::<u64>(array.bases, self.teams.len())[rank] + array.offset
    }

    pub(crate) fn peer(&self, rank: usize) -> Peer {
        self.read(self.teams[rank].peers, self.teams.len())[rank]
    }

    pub(crate) fn write<T: Pod>(&self, address: u64, values: &[T]) {
        // SAFETY: tests name only what they allocated, while no kernel uses it.
        unsafe { (address as *mut u8).copy_from(values.as_ptr().cast(), size_of_val(values)) };
    }

    pub(crate) fn read<T: Pod>(&self, address: u64, len: usize) -> Vec<T> {
        // SAFETY: as in `write`.
        let bytes = unsafe { slice::from_raw_parts(address as *const u8, len * size_of::<T>()) };
        bytes.chunks(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
    }

    pub(crate) fn word(&self, address: u64) -> &AtomicU64 {
        // SAFETY: every allocation is made of these, and lives as long as `self`.
        unsafe { &*(address as *const AtomicU64) }
    }

    pub(crate) fn abort(&self) {
        self.teams.iter().for_each(|team| self.word(team.status).store(1, SeqCst));
    }

    pub(crate) fn fault(&self, rank: usize) -> Option<(Fault, usize)> {
        Fault::decode(self.word(self.teams[rank].status + 8).load(SeqCst))
    }

    pub(crate) fn launch<A: Pod>(&self, name: &CStr, (blocks, threads): (u32, u32), argument: &A) {
        // SAFETY: tests pass each kernel its own parameter, with addresses that they allocated.
        let status = unsafe { (self.launch)(name.as_ptr(), blocks, threads, (&raw const *argument).cast()) };
        assert_eq!(status, 0, "there is no kernel {name:?}");
    }

    /// Runs `body` on every rank at once. A panic or the deadline raises the abort flag.
    pub(crate) fn on_all(&self, body: impl Fn(usize, Team) + Sync) {
        let (done, ended) = mpsc::channel();
        thread::scope(|scope| {
            for (rank, &team) in self.teams.iter().enumerate() {
                let (done, body) = (done.clone(), std::panic::AssertUnwindSafe(&body));
                scope.spawn(move || done.send(std::panic::catch_unwind(|| { body }.0(rank, team)).is_ok()));
            }
            let passed = self.teams.iter().all(|_| ended.recv_timeout(Duration::from_secs(60)) == Ok(true));
            if !passed {
                self.abort();
                panic!("a rank failed, or hung");
            }
        });
    }
}

/// A collective with no data.
pub(crate) fn barrier(turn: Turn) -> Collective {
    Collective { turn, last_step: 1, barriers: 1, root: EVERY_MEMBER, ..Collective::default() }
}

impl Drop for Node {
    fn drop(&mut self) {
        for words in self.allocations.get_mut().unwrap() {
            let mut guards = words[..2].iter().chain(&words[words.len() - 2..]);
            assert!(thread::panicking() || guards.all(|word| word.load(SeqCst) == GUARD), "a stray store");
        }
    }
}

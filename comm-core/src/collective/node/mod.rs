//! The stage of a collective inside a node: state machines over the [rounds](crate::shm::rounds) of shared memory.
//! Ranks are local ranks throughout.

pub(crate) mod crossover;
mod folding;
mod moving;
pub(super) mod short;

use self::crossover::Crossovers;
pub(crate) use self::folding::MOST_IN_ONE_LEVEL;
pub(super) use self::folding::{Fold, longest_element};
pub(crate) use self::moving::Extent;
pub(super) use self::moving::{Move, VaryingMove};
use super::Signature;
use super::signature::mismatch;
use crate::Result;
use crate::base::copy::SingleCopy;
use crate::base::reduce::Folder;
use crate::group::Group;
use crate::progress::Step;
use crate::shm::rounds::{DEPTH, Draft, Header, Round, RoundBuffer, TreeFold};
use crate::shm::tree::{MOST_WITHOUT_TREE, Tree};

/// What a machine works with.
pub(crate) struct Workspace {
    pub(crate) rounds: RoundBuffer,
    pub(crate) folder: Folder,
    /// For collectives in which all ranks copy at once, and for those with a root.
    single_copy: [SingleCopy; 2],
    pub(crate) crossovers: Crossovers,
    /// A fold's results that wait for their round.
    results: Vec<u8>,
    /// In a move with counts, where this rank's block lies in each rank's stream.
    offsets: Vec<usize>,
    /// Every rank's signature, once a round has shown that they differ.
    pub(super) disagreement: Option<Vec<Signature>>,
    /// Whether a rank on any node has vetoed the result of the call that is running.
    pub(super) is_vetoed: bool,
}

impl Workspace {
    pub(super) fn new(group: &Group) -> Self {
        let (job, size) = (&group.job, group.local_size());
        let domain_of = |local_rank| job.node.domain_of(group.members[group.rank_at(local_rank)]);
        let tree = || Tree::new(&Vec::from_iter((0..size).map(domain_of)), job.is_crowded);
        Self {
            rounds: RoundBuffer::new(
                &group.segment,
                (size > MOST_WITHOUT_TREE).then(tree).flatten(),
                job.writer(),
            ),
            folder: Folder::new(job.copier),
            single_copy: [false, true].map(|is_rooted| SingleCopy::new(job.settings.single_copy, is_rooted)),
            crossovers: Crossovers::default(),
            results: Vec::new(),
            offsets: Vec::new(),
            disagreement: None,
            is_vetoed: false,
        }
    }

    /// Writes and posts a machine's round, and returns how many rounds it then has.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        machine: &mut (impl Machine + ?Sized),
        index: usize,
        signature: Signature,
        group: &Group,
    ) -> usize {
        let mut draft = Draft::new([0; _]);
        machine.write(index, group, self, &mut draft);
        self.rounds.post(&group.segment, signature.header(), &draft, signature.is_refused());
        machine.after_post(index, self);
        machine.rounds()
    }

    /// Opens a round that is complete.
    #[inline(always)]
    pub(super) fn open<'a>(&mut self, group: &'a Group, signature: Signature) -> Result<Round<'a>> {
        self.rounds.open(&group.segment, signature.header()).map_err(|headers| self.disagree(group, headers))
    }

    #[cold]
    fn disagree(&mut self, group: &Group, headers: Vec<Header>) -> crate::Error {
        let signatures = self.disagreement.insert(headers.into_iter().map(bytemuck::must_cast).collect());
        mismatch(group.topology.neighbours().iter().copied().zip(signatures.iter().copied()))
    }

    /// The members that the next round waits for. A leader that has gone is missed at once, since it will never pass
    /// on the others' slots.
    pub(super) fn awaited(&self, group: &Group) -> Vec<usize> {
        let [mut missing, leaders] = self.rounds.awaited(&group.segment);
        let gone = leaders.iter().find(|&&leader| group.departure_of(group.rank_at(leader)).is_some());
        missing.extend(gone.or(leaders.first().filter(|_| missing.is_empty())));
        missing.sort_unstable();
        missing.dedup();
        missing.into_iter().map(|local_rank| group.rank_at(local_rank)).collect()
    }
}

/// What a rank writes and reads in each round.
///
/// A machine holds raw pointers to its buffers. Whoever makes one keeps them valid until it has
/// finished or the team has failed.
pub(crate) trait Machine {
    /// The number of rounds, the same on all ranks. Reading a round may raise it, or lower it
    /// to no less than any rank can have written.
    fn rounds(&self) -> usize;

    /// How many rounds may be written and not yet read, from 1 to [`DEPTH`].
    fn lead(&self) -> usize {
        DEPTH
    }

    /// What the tree, if there is one, is to fold on its way up.
    #[inline]
    fn tree_fold(&self) -> TreeFold<'_> {
        None
    }

    fn write(&mut self, index: usize, group: &Group, workspace: &mut Workspace, draft: &mut Draft);

    /// Work that no peer waits for, done once a round has been posted.
    #[inline]
    fn after_post(&mut self, _index: usize, _workspace: &Workspace) {}

    fn read(
        &mut self,
        index: usize,
        group: &Group,
        workspace: &mut Workspace,
        round: &Round<'_>,
    ) -> Result<()>;
}

/// The machine that only meets.
pub(super) struct Barrier;

impl Machine for Barrier {
    fn rounds(&self) -> usize {
        1
    }

    fn write(&mut self, _: usize, _: &Group, _: &mut Workspace, _: &mut Draft) {}

    fn read(&mut self, _: usize, _: &Group, _: &mut Workspace, _: &Round<'_>) -> Result<()> {
        Ok(())
    }
}

/// How far a machine has come.
#[derive(Default)]
pub(super) struct Cursor {
    written: usize,
    read: usize,
}

impl Cursor {
    /// For a machine whose first rounds have been posted for it.
    pub(super) fn with_written(written: usize) -> Self {
        Self { written, read: 0 }
    }

    /// Writes a round and reads a round, in turn, for as long as either can be done. At the end it is ready for the next
    /// machine. The caller fails the team with an error.
    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        machine: &mut (impl Machine + ?Sized),
        signature: Signature,
        group: &Group,
        workspace: &mut Workspace,
    ) -> Step<Result<()>> {
        let (segment, mut step) = (&group.segment, Step::Idle);
        loop {
            let can_write = self.written < machine.rounds().min(self.read + machine.lead());
            if can_write {
                workspace.post(machine, self.written, signature, group);
                self.written += 1;
            }
            if self.read < self.written
                && workspace.rounds.is_complete(segment, signature.header(), machine.tree_fold())
            {
                let round = workspace.open(group, signature);
                let outcome = round.and_then(|round| machine.read(self.read, group, workspace, &round));
                self.read += 1;
                if outcome.is_err() || self.read == machine.rounds() {
                    *self = Self::default();
                    return Step::Done(outcome);
                }
            } else if !can_write {
                return step;
            }
            step = Step::Moved;
        }
    }
}

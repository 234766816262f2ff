//! One collective as the engine runs it: its task, or the tasks and computations that stand in for that.

use std::collections::VecDeque;

use bytemuck::{Pod, Zeroable};

use super::Signature;
use super::across::Across;
use super::node::{Barrier, Cursor, Fold, Machine, Move, VaryingMove, Workspace, longest_element};
use super::task::{Folding, Goal, Moving, Pattern, Task};
use crate::base::reduce::{Folder, Form, Op, Operator};
use crate::base::site::{Site, SiteText};
use crate::group::{Group, with_sites};
use crate::p2p::Endpoint;
use crate::progress::{Biased, Step};
use crate::{Error, Result};

/// Up to this many bytes in all ranks' vectors, every rank may as well fold them all.
const MOST_GATHERED: usize = 16 << 10;

pub(super) type Computation = Box<dyn FnOnce(&Group, &mut Folder)>;

/// The way to a team's endpoint. Its owner borrows it only for a moment, since a reduction's function may send messages.
pub(super) enum EndpointRef<'a> {
    Owner(&'a Biased<Endpoint>),
    Helper(&'a mut Endpoint),
}

impl EndpointRef<'_> {
    #[inline]
    pub(super) fn reborrow(&mut self) -> EndpointRef<'_> {
        match self {
            Self::Owner(endpoint) => EndpointRef::Owner(endpoint),
            Self::Helper(endpoint) => EndpointRef::Helper(endpoint),
        }
    }

    #[inline]
    pub(super) fn with<R>(&mut self, work: impl FnOnce(&mut Endpoint) -> R) -> R {
        match self {
            Self::Owner(endpoint) => {
                // SAFETY: only the owner's thread makes this variant.
                work(&mut unsafe { endpoint.try_borrow() }.expect("no wait holds the endpoint"))
            }
            Self::Helper(endpoint) => work(endpoint),
        }
    }
}

/// What a collective has while it advances.
pub(super) struct Turn<'a> {
    pub(super) group: &'a Group,
    pub(super) endpoint: EndpointRef<'a>,
    pub(super) workspace: &'a mut Workspace,
    pub(super) signature: Signature,
    pub(super) site: &'a dyn Fn() -> Site,
    /// Grows if it does.
    pub(super) steps: u64,
}

impl Turn<'_> {
    /// Says whether the machine has finished.
    #[inline]
    pub(super) fn run(&mut self, cursor: &mut Cursor, machine: &mut (impl Machine + ?Sized)) -> Result<bool> {
        let step = cursor.advance(machine, self.signature, self.group, self.workspace);
        self.steps += u64::from(!matches!(step, Step::Idle));
        if let Step::Done(outcome) = step { outcome.map(|()| true) } else { Ok(false) }
    }
}

/// A pointer to at least `len` bytes of `buffer`, whose contents may be lost.
pub(super) fn grow(buffer: &mut Vec<u8>, len: usize) -> Result<*mut u8> {
    if buffer.len() < len {
        *buffer = bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
            Error::out_of_memory(format!("no memory for {len} bytes of a collective's partial results"))
        })?;
    }
    Ok(buffer.as_mut_ptr())
}

enum Part {
    Task(Task),
    Compute(Computation),
    Fail(Box<dyn FnOnce() -> Error>),
}

#[derive(Default)]
pub(super) struct Sequence {
    task: Task,
    /// The task that is running, and on one node its machine.
    running: Option<Task>,
    machine: Option<(Cursor, Box<dyn Machine>)>,
    /// What follows, and the memory that it works on.
    parts: VecDeque<Part>,
    scratch: Vec<u8>,
    released: Vec<u64>,
    has_begun: bool,
    is_first_task: bool,
}

impl Sequence {
    pub(super) fn new(task: Task) -> Self {
        Self { task, is_first_task: true, ..Self::default() }
    }

    /// Goes on as far as it can, and says whether it is finished. An error has failed the team.
    #[inline]
    pub(super) fn advance(&mut self, turn: &mut Turn<'_>, across: Option<&mut Across>) -> Result<bool> {
        let is_on_one_node = across.is_none();
        self.go_on(turn, across).map_err(|error| match is_on_one_node {
            true => turn.group.fail_round(error, (turn.site)()),
            false => turn.group.fail(error),
        })
    }

    #[inline]
    fn go_on(&mut self, turn: &mut Turn<'_>, mut across: Option<&mut Across>) -> Result<bool> {
        let group = turn.group;
        if !std::mem::replace(&mut self.has_begun, true) {
            if across.as_mut().is_some_and(|across| across.followers.pop()) {
                return Ok(true);
            }
            match (self.task, &across) {
                (Task::Fold(folding), None)
                    if folding.op.element > longest_element(&group.segment.layout) =>
                {
                    self.transpose(group, folding)?
                }
                (Task::Fold(folding @ Folding { op, goal, .. }), Some(Across { nodes, .. }))
                    if op.element > nodes.longest_element
                        || !nodes.are_in_order && (goal.is_scan() || !op.commutes()) =>
                {
                    self.transpose(group, folding)?
                }
                (task, _) => self.running = Some(task),
            }
        }
        loop {
            // The tree folds nothing for a refused call, so the next call looks for windows to remove.
            let reports_drops = self.is_first_task && !turn.signature.is_refused();
            match (&self.running, &mut across) {
                (Some(task), Some(across)) => match across.advance(turn, task, reports_drops)? {
                    None => return Ok(false),
                    Some(true) => self.release_windows(group),
                    Some(false) => {}
                },
                (Some(task), None) => {
                    let (cursor, machine) =
                        self.machine.get_or_insert_with(|| (Cursor::default(), machine_for(group, task)));
                    if !turn.run(cursor, &mut **machine)? {
                        return Ok(false);
                    }
                }
                (None, _) => {}
            }
            self.is_first_task &= self.running.take().is_none();
            self.machine = None;
            match self.parts.pop_front() {
                Some(Part::Task(task)) => self.running = Some(task),
                Some(Part::Compute(computation)) => computation(group, &mut turn.workspace.folder),
                Some(Part::Fail(error)) => return Err(error()),
                None => match self.task {
                    Task::Move(moving)
                        if moving.counts().is_some_and(|counts| counts.is_mismatched.get()) =>
                    {
                        self.find_disagreement(group, moving, (turn.site)())
                    }
                    task => {
                        task.finish(group.rank);
                        return Ok(true);
                    }
                },
            }
        }
    }

    fn compute(&mut self, computation: impl FnOnce(&Group, &mut Folder) + 'static) {
        self.parts.push_back(Part::Compute(Box::new(computation)));
    }

    fn then_move(&mut self, pattern: Pattern, block: usize, outgoing: *const u8, incoming: *mut u8) {
        self.parts.push_back(Part::Task(Task::Move(Moving::new(pattern, block, outgoing, incoming))));
    }

    /// Has the ranks find the first pair whose counts differ, once a checksum has shown that some do.
    #[cold]
    fn find_disagreement(&mut self, group: &Group, moving: Moving, site: Site) {
        /// A sender, a receiver and the bytes that each has counted; and where the reporting rank made its call.
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        struct Report([usize; 4], SiteText);

        let (me, size, differs) =
            (group.rank, group.size(), |[.., sent, expected]: &[usize; 4]| sent != expected);
        // The bytes for each rank and then those from each; the report of each rank and then this one's.
        let mut lengths = Vec::from_iter((0..2 * size).map(|rank| moving.sends(rank % size).len()));
        let mut reports = vec![Report([0; 4], SiteText::new(site)); size + 1];
        let (sends, all) = (lengths.as_mut_ptr(), reports.as_mut_ptr());
        let (sent, own) = (sends.wrapping_add(size), all.wrapping_add(size));
        self.then_move(Pattern::AllToAll, size_of::<usize>(), sends.cast(), sent.cast());
        self.compute(move |_, _| {
            let pair = |sender| [sender, me, lengths[size + sender], moving.expects(sender).len()];
            // SAFETY: the last part keeps the reports.
            unsafe { (*own).0 = (0..size).map(pair).find(differs).unwrap_or_default() };
        });
        self.then_move(Pattern::AllGather, size_of::<Report>(), own.cast(), all.cast());
        self.parts.push_back(Part::Fail(Box::new(move || {
            let pair = reports.iter().map(|report| report.0).filter(differs).min().unwrap_or_default();
            let error = moving.counts().expect("only counts can differ").differ(pair);
            with_sites(error, reports[..size].iter().map(|report| report.1).enumerate())
        })));
    }

    /// Has the ranks find the windows that all of them have dropped, and remove those.
    #[cold]
    fn release_windows(&mut self, group: &Group) {
        self.released = group.dropped_windows();
        let (op, bits) =
            (Operator::new::<u64>(Op::And, group.job.simd), std::ptr::from_mut(&mut self.released[..]));
        let folding = Folding::new(op, Goal::All, bits.cast(), bits.cast(), 8 * bits.len());
        self.parts.push_back(Part::Task(Task::Fold(folding)));
        // SAFETY: the sequence keeps the bits, and the task is over.
        self.compute(move |group, _| group.remove_windows(Some(unsafe { &*bits })));
    }

    /// Reduces by moves, for elements that are too long for a round, and for ranks that must be folded in an order which
    /// their nodes do not hold them in. Each rank gets one block of every vector, and folds that for all.
    #[cold]
    fn transpose(&mut self, group: &Group, folding: Folding) -> Result<()> {
        let (Folding { op, goal, input, output, len, .. }, me, size) = (folding, group.rank, group.size());
        let (ranks, form) =
            (goal.ranks_for(me, size), Form { is_left_to_right: goal.is_scan(), ..Form::default() });
        let is_gathered = goal != Goal::Scatter && len.saturating_mul(size) <= MOST_GATHERED;
        let block = if is_gathered { len } else { (len / op.element).div_ceil(size) * op.element };
        let (all, own) = (block * size, len.saturating_sub(me * block).min(block));
        let incoming = grow(&mut self.scratch, 2 * all + if goal.is_scan() { op.widened(all) } else { 0 })?;
        let (outgoing, prefixes) = (incoming.wrapping_add(all), incoming.wrapping_add(2 * all));
        let row = move |start: *mut u8, rank: usize| start.wrapping_add(rank * block);
        let operand = move |rank| row(incoming, rank).cast_const();
        // SAFETY: the task's buffers are valid, and the scratch memory has a block for each rank in each of its parts.
        unsafe {
            if is_gathered || goal == Goal::Scatter {
                let pattern = if is_gathered { Pattern::AllGather } else { Pattern::AllToAll };
                self.then_move(pattern, block, input, incoming);
                if ranks > 0 {
                    self.compute(move |_, folder| folder.fold(&op, form, (output, block), ranks, operand));
                }
                return Ok(());
            }
            outgoing.copy_from_nonoverlapping(input, len);
            self.then_move(Pattern::AllToAll, block, outgoing, incoming);
            self.compute(move |_, folder| {
                if !goal.is_scan() {
                    return folder.fold(&op, form, (outgoing, own), size, operand);
                }
                op.scan((prefixes, op.widened(block)), own, size, operand);
                for (rank, last) in
                    (0..size).filter_map(|rank| Some((rank, goal.ranks_for(rank, size).checked_sub(1)?)))
                {
                    op.over(last + 1).narrow(
                        row(outgoing, rank),
                        prefixes.add(last * op.widened(block)),
                        own,
                    );
                }
            });
            let pattern = match goal {
                Goal::All => Pattern::AllGather,
                Goal::Root(root) => Pattern::Gather { root },
                _ => Pattern::AllToAll,
            };
            self.then_move(pattern, block, outgoing, incoming);
            self.compute(move |_, _| {
                output.copy_from_nonoverlapping(incoming, if ranks > 0 { len } else { 0 })
            });
        }
        Ok(())
    }
}

/// The machine of a team on one node.
fn machine_for(group: &Group, task: &Task) -> Box<dyn Machine> {
    match *task {
        Task::Barrier => Box::new(Barrier),
        Task::Move(moving @ Moving { counts: Some(_), .. }) => Box::new(VaryingMove::new(group, moving, 0)),
        Task::Move(Moving { pattern, block, outgoing, incoming, .. }) => {
            // SAFETY: the task's buffers are as the machine requires them.
            Box::new(unsafe { Move::new(group, pattern, block, outgoing, incoming) })
        }
        Task::Fold(folding) => Box::new(Fold::new(group, folding)),
    }
}

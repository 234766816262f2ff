//! The steps of a long collective, in two queues that run side by side: the node's rounds, and the wire.

use std::collections::VecDeque;

use super::Turn;
use super::traffic::Traffic;
use crate::Result;
use crate::collective::node::{Cursor, Machine};
use crate::collective::sequence::{Computation, grow};

#[derive(Clone, Copy)]
pub(super) enum Queue {
    Node,
    Wire,
}

/// The steps of a queue up to some point.
#[derive(Clone, Copy)]
pub(super) struct Mark(Queue, usize);

enum Step {
    Rounds(Box<dyn Machine>),
    Send(usize, *const [u8]),
    Recv(usize, *mut [u8]),
    /// Until the oldest send or receive is complete, or all are.
    WaitOldest,
    Wait,
    Compute(Computation),
    After(Mark),
}

/// Whoever writes a step sees to it that its memory is valid, and not in use by a step that it does not come after.
#[derive(Default)]
pub(super) struct Schedule {
    queues: [VecDeque<Step>; 2],
    done: [usize; 2],
    scratch: Vec<u8>,
}

impl Schedule {
    /// Private memory for this collective. A second call takes back what the first gave.
    pub(super) fn scratch(&mut self, len: usize) -> Result<*mut u8> {
        grow(&mut self.scratch, len)
    }

    fn push(&mut self, queue: Queue, step: Step) {
        self.queues[queue as usize].push_back(step);
    }

    pub(super) fn on_node(&mut self, machine: impl Machine + 'static) {
        self.push(Queue::Node, Step::Rounds(Box::new(machine)));
    }

    /// An empty send or receive is left out, which both ends know.
    pub(super) fn send(&mut self, to: usize, data: *const [u8]) {
        self.queues[Queue::Wire as usize].extend((!data.is_empty()).then_some(Step::Send(to, data)));
    }

    pub(super) fn recv(&mut self, from: usize, into: *mut [u8]) {
        self.queues[Queue::Wire as usize].extend((!into.is_empty()).then_some(Step::Recv(from, into)));
    }

    pub(super) fn wait_oldest(&mut self) {
        self.push(Queue::Wire, Step::WaitOldest);
    }

    pub(super) fn wait(&mut self) {
        self.push(Queue::Wire, Step::Wait);
    }

    pub(super) fn compute(&mut self, queue: Queue, computation: impl FnOnce() + 'static) {
        self.push(queue, Step::Compute(Box::new(|_, _| computation())));
    }

    pub(super) fn mark(&self, queue: Queue) -> Mark {
        Mark(queue, self.done[queue as usize] + self.queues[queue as usize].len())
    }

    /// Holds up the other queue until the marked steps are done.
    pub(super) fn after(&mut self, mark: Mark) {
        self.push(if let Queue::Node = mark.0 { Queue::Wire } else { Queue::Node }, Step::After(mark));
    }

    pub(super) fn is_in_rounds(&self) -> bool {
        matches!(self.queues[Queue::Node as usize].front(), Some(Step::Rounds(_)))
    }

    /// Goes on as far as it can, and says whether all is done.
    pub(super) fn advance(
        &mut self,
        turn: &mut Turn<'_>,
        cursor: &mut Cursor,
        traffic: &mut Traffic,
    ) -> Result<bool> {
        loop {
            // The wire comes first, since what it starts goes on by itself.
            while self.step(Queue::Wire, turn, cursor, traffic)? {}
            if !self.step(Queue::Node, turn, cursor, traffic)? {
                let is_empty = self.queues.iter().all(VecDeque::is_empty);
                return Ok(is_empty && turn.endpoint.with(|endpoint| traffic.finish_all(endpoint))?);
            }
        }
    }

    /// Says whether a queue's first step is done.
    fn step(
        &mut self,
        queue: Queue,
        turn: &mut Turn<'_>,
        cursor: &mut Cursor,
        traffic: &mut Traffic,
    ) -> Result<bool> {
        let (group, Some(step)) = (turn.group, self.queues[queue as usize].front_mut()) else {
            return Ok(false);
        };
        // SAFETY: the promise of whoever wrote the step.
        let is_done = unsafe {
            match *step {
                Step::Rounds(ref mut machine) => turn.run(cursor, &mut **machine)?,
                Step::Send(to, data) => {
                    turn.endpoint.with(|endpoint| traffic.send(group, endpoint, to, data)).map(|()| true)?
                }
                Step::Recv(from, into) => {
                    turn.endpoint.with(|endpoint| traffic.recv(group, endpoint, from, into));
                    true
                }
                Step::WaitOldest => turn.endpoint.with(|endpoint| traffic.finish_oldest(endpoint))?,
                Step::Wait => turn.endpoint.with(|endpoint| traffic.finish_all(endpoint))?,
                Step::Compute(_) => true,
                Step::After(Mark(other, steps)) => self.done[other as usize] >= steps,
            }
        };
        if is_done {
            if let Some(Step::Compute(computation)) = self.queues[queue as usize].pop_front() {
                computation(group, &mut turn.workspace.folder);
            }
            self.done[queue as usize] += 1;
            turn.steps += 1;
        }
        Ok(is_done)
    }
}

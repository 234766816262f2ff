//! Captures and graphs.
//!
//! A replay runs its nodes one after another, in the order of their capture. A real driver may do that too.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::ThreadId;

use crate::streams::{self, Object, Work};
use crate::{calls, context_calls, current, forbid, require};

const UNSUPPORTED: c_int = 900;
const INVALIDATED: c_int = 901;
const MERGE: c_int = 902;
const UNMATCHED: c_int = 903;
const UNJOINED: c_int = 904;
const ISOLATION: c_int = 905;
const IMPLICIT: c_int = 906;
const CAPTURED_EVENT: c_int = 907;
const WRONG_THREAD: c_int = 908;
const ILLEGAL_STATE: c_int = 401;

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// For each stream of a capture, how many of its steps come before some point.
type Clock = BTreeMap<usize, usize>;

/// Where in a capture an event was recorded.
#[derive(Clone)]
pub(crate) struct Mark {
    capture: u64,
    clock: Clock,
}

struct Capture {
    id: u64,
    device: usize,
    origin: usize,
    thread: ThreadId,
    mode: u32,
    is_valid: bool,
    /// Whether the default stream waits for its origin.
    is_blocking: bool,
    streams: BTreeMap<usize, Clock>,
    nodes: Vec<Work>,
}

impl Capture {
    fn step(&mut self, stream: usize) {
        *self.streams.entry(stream).or_default().entry(stream).or_default() += 1;
    }
}

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
thread_local!(static MODE: Cell<u32> = const { Cell::new(GLOBAL) });

/// Fails with `status` if any capture is chosen, and spoils all that are.
fn spoil(captures: &mut [Capture], status: c_int, is_chosen: impl Fn(&Capture) -> bool) -> Result<(), c_int> {
    let spoilt = captures.iter_mut().filter(|capture| is_chosen(capture)).map(|capture| capture.is_valid = false);
    if spoilt.count() == 0 { Ok(()) } else { Err(status) }
}

fn is_implied(capture: &Capture, stream: usize) -> bool {
    streams::is_default(stream) && capture.is_blocking && capture.device == current()
}

/// The valid capture that is to take a stream's next work.
fn taking(captures: &mut [Capture], stream: usize) -> Result<Option<&mut Capture>, c_int> {
    spoil(captures, IMPLICIT, |capture| is_implied(capture, stream))?;
    match captures.iter_mut().find(|capture| capture.streams.contains_key(&stream)) {
        Some(capture) if !capture.is_valid => Err(INVALIDATED),
        found => Ok(found),
    }
}

/// For a call that CUDA terms potentially unsafe, which the modes of the thread and of the captures may prohibit.
pub(crate) fn unless_prohibited() -> Result<(), c_int> {
    let (mode, thread) = (MODE.get(), std::thread::current().id());
    spoil(&mut CAPTURES.lock().unwrap(), UNSUPPORTED, |capture| match capture.thread == thread {
        true => mode != RELAXED && capture.mode != RELAXED,
        false => mode == GLOBAL && capture.mode == GLOBAL,
    })
}

/// For a call that no mode allows on a stream that is being captured.
pub(crate) fn unless_captured(stream: usize) -> Result<(), c_int> {
    let mut captures = CAPTURES.lock().unwrap();
    spoil(&mut captures, IMPLICIT, |capture| is_implied(capture, stream))?;
    spoil(&mut captures, UNSUPPORTED, |capture| capture.streams.contains_key(&stream))
}

/// Likewise for a call on the whole device.
pub(crate) fn unless_any_captured() -> Result<(), c_int> {
    spoil(&mut CAPTURES.lock().unwrap(), UNSUPPORTED, |capture| capture.device == current())
}

/// What the host gets for asking about an event of a capture.
pub(crate) fn refuse_query(mark: &Mark) -> c_int {
    _ = spoil(&mut CAPTURES.lock().unwrap(), CAPTURED_EVENT, |capture| capture.id == mark.capture);
    CAPTURED_EVENT
}

/// Makes `work` a node if the stream is being captured, and says whether it did.
pub(crate) fn take(stream: usize, work: &Work) -> Result<bool, c_int> {
    let mut captures = CAPTURES.lock().unwrap();
    let Some(capture) = taking(&mut captures, stream)? else { return Ok(false) };
    capture.nodes.push(work.clone());
    capture.step(stream);
    Ok(true)
}

/// The present point of a stream that is being captured.
pub(crate) fn mark(stream: usize) -> Result<Option<Mark>, c_int> {
    let mut captures = CAPTURES.lock().unwrap();
    let capture = taking(&mut captures, stream)?;
    Ok(capture.map(|capture| Mark { capture: capture.id, clock: capture.streams[&stream].clone() }))
}

/// Has a stream wait for an event of a capture, which draws it into that capture.
pub(crate) fn follow(stream: usize, mark: &Mark) -> Result<(), c_int> {
    let mut captures = CAPTURES.lock().unwrap();
    let own = taking(&mut captures, stream)?.map(|capture| capture.id);
    if own.is_some_and(|own| own != mark.capture) {
        return spoil(&mut captures, MERGE, |capture| [own, Some(mark.capture)].contains(&Some(capture.id)));
    }
    spoil(&mut captures, IMPLICIT, |capture| capture.id == mark.capture && streams::is_default(stream))?;
    let capture = captures.iter_mut().find(|capture| capture.id == mark.capture).ok_or(CAPTURED_EVENT)?;
    if own.is_none() {
        capture.step(stream);
    }
    let clock = capture.streams.get_mut(&stream).unwrap();
    for (&other, &steps) in &mark.clock {
        let known = clock.entry(other).or_default();
        *known = steps.max(*known);
    }
    Ok(())
}

/// For a stream's wait for an event that was recorded outside any capture.
pub(crate) fn unless_isolated(stream: usize) -> Result<(), c_int> {
    spoil(&mut CAPTURES.lock().unwrap(), ISOLATION, |capture| capture.streams.contains_key(&stream))
}

/// A `CUstreamCaptureStatus`, and the id of a valid capture.
fn status_of(stream: usize) -> Result<(u32, Option<u64>), c_int> {
    streams::get(stream);
    let captures = CAPTURES.lock().unwrap();
    if captures.iter().any(|capture| is_implied(capture, stream)) {
        return Err(IMPLICIT);
    }
    let capture = captures.iter().find(|capture| capture.streams.contains_key(&stream));
    Ok(capture.map_or((0, None), |capture| if capture.is_valid { (1, Some(capture.id)) } else { (2, None) }))
}

fn begin(stream: usize, mode: u32) -> Result<(), c_int> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let Object::Stream { is_blocking, .. } = streams::get(stream) else { forbid("a handle that is no stream") };
    let mut captures = CAPTURES.lock().unwrap();
    if streams::is_default(stream) {
        return Err(UNSUPPORTED);
    } else if captures.iter().any(|capture| capture.streams.contains_key(&stream)) {
        return Err(ILLEGAL_STATE);
    }
    captures.push(Capture {
        id: NEXT.fetch_add(1, SeqCst),
        device: current(),
        origin: stream,
        thread: std::thread::current().id(),
        mode,
        is_valid: true,
        is_blocking,
        streams: [(stream, Clock::new())].into(),
        nodes: Vec::new(),
    });
    Ok(())
}

fn end(stream: usize) -> Result<Vec<Work>, c_int> {
    let mut captures = CAPTURES.lock().unwrap();
    spoil(&mut captures, UNMATCHED, |capture| capture.origin != stream && capture.streams.contains_key(&stream))?;
    let index = captures.iter().position(|capture| capture.origin == stream).ok_or(ILLEGAL_STATE)?;
    let Capture { thread, mode, is_valid, streams, nodes, .. } = captures.remove(index);
    if mode != RELAXED && thread != std::thread::current().id() {
        Err(WRONG_THREAD)
    } else if !is_valid {
        Err(INVALIDATED)
    } else if streams.iter().any(|(fork, clock)| streams[&stream].get(fork) != clock.get(fork)) {
        Err(UNJOINED)
    } else {
        Ok(nodes)
    }
}

calls! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) { *mode = MODE.replace(*mode) }
    fn cuGraphDestroy(graph: usize) {
        require(matches!(streams::forget(graph), Object::Graph(_)), "a handle that is no graph")
    }
    fn cuGraphExecDestroy(executable: usize) {
        require(matches!(streams::forget(executable), Object::Executable(..)), "a handle that is no executable graph")
    }
}

context_calls! {
    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) { begin(stream, mode)? }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) {
        *graph = 0;
        *graph = streams::add(Object::Graph(end(stream)?.into()))
    }
    fn cuStreamIsCapturing(stream: usize, status: *mut u32) { *status = status_of(stream)?.0 }
    fn cuStreamGetCaptureInfo_v2(
        stream: usize, status: *mut u32, id: *mut u64, graph: usize, dependencies: usize, count: usize
    ) {
        require([graph, dependencies, count] == [0; 3], "asking for the nodes of a capture");
        let found = status_of(stream)?;
        *status = found.0;
        found.1.filter(|_| !id.is_null()).map(|found| *id = found)
    }
    fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, _flags: u64) {
        let Object::Graph(nodes) = streams::get(graph) else { forbid("a handle that is no graph") };
        *executable = streams::add(Object::Executable(nodes, Arc::new(Mutex::new(Arc::new(().into())))))
    }
    fn cuGraphLaunch(executable: usize, stream: usize) {
        let Object::Executable(nodes, last) = streams::get(executable) else {
            forbid("a handle that is no executable graph")
        };
        unless_captured(stream)?;
        // Launches of one executable graph follow each other, whatever their streams.
        let (done, mut last, device) = (Arc::new(OnceLock::new()), last.lock().unwrap(), current());
        let earlier = std::mem::replace(&mut *last, done.clone());
        streams::queue(stream, move || {
            earlier.wait();
            nodes.iter().take_while(|_| !crate::FAULTED[device].load(SeqCst)).for_each(|node| node());
            _ = done.set(());
        })?
    }
}

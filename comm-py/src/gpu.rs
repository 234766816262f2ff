//! A team's calls on arrays in GPU memory, as `unicomm._gpu` makes them.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, PoisonError, TryLockError};

use bytemuck::Pod;
use comm_core::internal::agreement::Call;
use comm_gpu::internal::Event;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use unicomm::gpu::{self, Number, Registration, Slice, Stream, Vendor};
use unicomm::{Error, Op, Result};

use crate::arguments::{natural, naturals};
use crate::array::{Access, OnDevice, Span};
use crate::call::{Verb, operator};
use crate::element::{Dtype, Element, with_type};
use crate::error::{Outcome, Refusal};
use crate::interpreter;
use crate::team::{Team, drop_detached};

type Any<'py> = Bound<'py, PyAny>;

/// The arrays of queued calls, which must outlast their work. It is dropped with the GIL.
#[derive(Default)]
struct Held {
    /// For each stream in its order, with an event that follows the call.
    queued: FxHashMap<usize, VecDeque<(Event, Vec<OnDevice>)>>,
    /// Those of calls in graphs, and of calls that have failed halfway.
    until_the_end: Vec<OnDevice>,
    registered: FxHashMap<usize, (Registration, OnDevice)>,
    registrations: usize,
}

impl Held {
    /// Takes those whose work is done.
    fn release(&mut self) -> Vec<OnDevice> {
        let mut done = Vec::new();
        for calls in self.queued.values_mut() {
            while let Some((_, arrays)) = calls.pop_front_if(|(event, _)| event.is_done().unwrap_or(false)) {
                done.extend(arrays);
            }
        }
        done
    }
}

struct State {
    gpu: gpu::Gpu,
    /// By their handles. The class in Python keeps their owners.
    streams: FxHashMap<usize, Stream>,
    held: Held,
}

impl State {
    fn stream(&mut self, handle: usize) -> Result<Stream> {
        Ok(match self.streams.entry(handle) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let raw = std::ptr::with_exposed_provenance_mut(handle);
                // SAFETY: the class in Python has the handle from a stream object, which it keeps until it has closed this.
                new.insert(unsafe { self.gpu.device().stream_from_raw(raw) }?).clone()
            }
        })
    }

    /// Runs `body`, and keeps the arrays until its work is done. Leaves in `arrays` what can be dropped.
    fn queue(
        &mut self,
        handle: usize,
        arrays: &mut Vec<OnDevice>,
        body: impl FnOnce(&gpu::Gpu, &[OnDevice], &Stream) -> Result<()>,
    ) -> Result<()> {
        let stream = self.stream(handle)?;
        let outcome = body(&self.gpu, arrays, &stream);
        if let Err(Error::InvalidArgument { .. }) = outcome {
            return outcome;
        }
        // A capture allows no question about an event.
        match stream.refuse_capture("").and_then(|()| event_after(&stream)) {
            Ok(event) => {
                let used = std::mem::replace(arrays, self.held.release());
                self.held.queued.entry(handle).or_default().push_back((event, used));
            }
            Err(_) => self.held.until_the_end.append(arrays),
        }
        outcome
    }
}

fn event_after(stream: &Stream) -> Result<Event> {
    let event = Event::new(stream.device())?;
    event.record(stream).map(|()| event)
}

fn view<'a, T: Pod>(gpu: &'a gpu::Gpu, array: Option<&OnDevice>) -> Result<Slice<'a, T>> {
    let span = array.map_or(Span::EMPTY, |array| array.span);
    // SAFETY: `queue` keeps the array until the work is done.
    unsafe { gpu.device().slice_from_raw(span.start.cast(), span.len / size_of::<T>()) }
}

/// A collective whose arguments have been converted.
struct Collective {
    verb: Verb,
    element: Element,
    /// The places of the input and the output among the call's arrays.
    places: [Option<usize>; 2],
    is_in_place: bool,
    op: Op,
    root: usize,
    counts: [Vec<usize>; 2],
}

impl Collective {
    fn run(&self, call: Call, gpu: &gpu::Gpu, arrays: &[OnDevice], stream: &Stream) -> Result<()> {
        let [input, output] = self.places.map(|place| place.map(|place| &arrays[place]));
        let input = if self.is_in_place { output } else { input };
        macro_rules! on_views {
            ($method:ident::<$T:ty>) => {
                match view::<$T>(gpu, input).and_then(|input| Ok((input, view(gpu, output)?))) {
                    Ok((input, output)) => self.$method(gpu, input, output, stream),
                    Err(error) => gpu.refuse(call, error, stream),
                }
            };
        }
        match self.verb {
            Verb::Reduce | Verb::AllReduce | Verb::ReduceScatter => {
                with_type!(self.element, T => on_views!(reduce::<T>);
                Bool | U8 | Other = u8, I8 = i8, I16 = i16, U16 = u16, I32 = i32, U32 = u32, I64 = i64, U64 = u64,
                F16 = unicomm::f16, BF16 = unicomm::bf16, F32 | C64 = f32, F64 | C128 = f64)
            }
            _ => with_type!(self.element, T => on_views!(transfer::<T>)),
        }
    }

    fn reduce<T: Number>(
        &self,
        gpu: &gpu::Gpu,
        input: Slice<T>,
        output: Slice<T>,
        stream: &Stream,
    ) -> Result<()> {
        match self.verb {
            Verb::Reduce => gpu.reduce_into(input, output, self.op, self.root, stream),
            Verb::ReduceScatter => gpu.reduce_scatter(input, output, self.op, stream),
            _ => gpu.all_reduce_into(input, output, self.op, stream),
        }
    }

    fn transfer<T: Pod>(
        &self,
        gpu: &gpu::Gpu,
        input: Slice<T>,
        output: Slice<T>,
        stream: &Stream,
    ) -> Result<()> {
        let [send_counts, recv_counts] = &self.counts;
        match self.verb {
            Verb::Broadcast => gpu.broadcast(output, self.root, stream),
            Verb::Gather => gpu.gather(input, output, self.root, stream),
            Verb::Scatter => gpu.scatter(input, output, self.root, stream),
            Verb::AllGather => gpu.all_gather(input, output, stream),
            Verb::AllToAll => gpu.all_to_all(input, output, stream),
            Verb::AllToAllVarying => gpu.all_to_all_varying(input, send_counts, output, recv_counts, stream),
            _ => gpu.barrier(stream),
        }
    }
}

#[pyclass(frozen, module = "unicomm._core")]
pub(crate) struct Gpu {
    /// A call holds the lock, and nobody waits for it.
    state: Mutex<Option<State>>,
    process: u32,
    rank: usize,
    is_cuda: bool,
    #[pyo3(get)]
    device: usize,
}

/// An argument's name, and its value.
type Named<'py> = (String, Any<'py>);

impl Gpu {
    /// Runs `body` as [`interpreter::enter`] does, with the state to itself.
    fn claim<R>(
        &self,
        operation: &'static str,
        body: impl FnOnce(&mut Option<State>) -> Result<R>,
    ) -> Outcome<R> {
        if self.process != std::process::id() {
            return Err(Error::unusable("a fork of a rank cannot use its Gpu").into());
        }
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(state)) => state.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(
                    Refusal::from("another call is using the Gpu; let threads take turns").of(operation)
                );
            }
        };
        interpreter::enter(&[], true, || body(&mut state))
    }

    fn enter<R>(&self, operation: &'static str, body: impl FnOnce(&mut State) -> Result<R>) -> Outcome<R> {
        self.claim(operation, |state| body(state.as_mut().ok_or_else(ended)?))
    }

    fn open(&self, (name, object): &Named<'_>, access: Access, stream: usize) -> Result<OnDevice, Refusal> {
        // DLPack calls CUDA's default stream 1.
        let stream = if stream == 0 && self.is_cuda { 1 } else { stream };
        OnDevice::of(object, access, (self.is_cuda, self.device), stream)
            .map_err(|why| format!("`{name}` {}", why.0).into())
    }
}

fn ended() -> Error {
    Error::unusable("the Gpu has been finalized; make all calls on it before that")
}

/// The arguments of [`Gpu::collective`], by the names that Python gives them.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Arguments<'py> {
    /// A handle, or else the reason why there is none.
    stream: Any<'py>,
    #[pyo3(default)]
    input: Option<Named<'py>>,
    #[pyo3(default)]
    output: Option<Named<'py>>,
    #[pyo3(default)]
    op: Option<Any<'py>>,
    #[pyo3(default)]
    root: Option<Any<'py>>,
    #[pyo3(default)]
    counts: Option<[Named<'py>; 2]>,
}

impl Arguments<'_> {
    fn convert(
        &self,
        gpu: &Gpu,
        verb: Verb,
        stream: usize,
        arrays: &mut Vec<OnDevice>,
    ) -> Result<Collective, Refusal> {
        let root = self.root.as_ref().map_or(Ok(0), |root| natural(root, "root"))?;
        let (is_root, is_in_place) = (root == gpu.rank, self.input.is_none());
        let (uses_input, uses_output) = match verb {
            Verb::Scatter => (is_root, true),
            Verb::Gather | Verb::Reduce => (true, is_root || is_in_place),
            _ => (true, true),
        };
        let only_gives = if is_root { verb == Verb::Broadcast } else { verb == Verb::Reduce };
        let mut add = |array: Option<&Named<'_>>, access| -> Result<_, Refusal> {
            arrays.extend(array.map(|array| gpu.open(array, access, stream)).transpose()?);
            Ok(array.map(|_| arrays.len() - 1))
        };
        let places = [
            add(self.input.as_ref().filter(|_| uses_input), Access::Read)?,
            add(
                self.output.as_ref().filter(|_| uses_output),
                if only_gives { Access::Read } else { Access::Write },
            )?,
        ];
        let dtype = arrays.first().map_or(Dtype::of(Element::U8), |array| array.dtype);
        if let Some(other) = arrays.iter().find(|array| array.dtype != dtype) {
            return Err(format!(
                "the input holds {dtype} and the output {}; give both one type",
                other.dtype
            )
            .into());
        }
        let op = self.op.as_ref().map(|op| {
            let name: String =
                op.extract().map_err(|_| format!("`op` must be a name such as 'sum', not {op:?}"))?;
            match (operator(name.as_bytes(), dtype)?, dtype.element) {
                // The parts of a complex number are added apart.
                (op @ (Op::Sum | Op::Avg), Element::C64 | Element::C128) => Ok(op),
                (_, Element::C64 | Element::C128 | Element::Other) => {
                    Err(Refusal(format!("on a GPU, {dtype} has no operator {name}")))
                }
                (op, _) => Ok(op),
            }
        });
        let mut counts = <[Vec<usize>; 2]>::default();
        for (counts, (name, given)) in counts.iter_mut().zip(self.counts.iter().flatten()) {
            *counts =
                naturals((name, given))?.iter().map(|count| count.saturating_mul(dtype.scale())).collect();
        }
        let op = op.transpose()?.unwrap_or(Op::Sum);
        Ok(Collective { verb, element: dtype.element, places, is_in_place, op, root, counts })
    }
}

#[pymethods]
impl Gpu {
    #[new]
    fn new(team: &Team, device: Option<&Any<'_>>) -> Outcome<Self> {
        let device = device.map(|device| natural(device, "device")).transpose();
        let device = device.map_err(|refusal| team.refuse_steps("Gpu", refusal))?;
        let gpu = team.slowly("Gpu", |team| match device {
            Some(number) => gpu::Gpu::with_device(team, number),
            None => gpu::Gpu::new(team),
        })?;
        let (is_cuda, device) = (gpu.device().vendor() == Vendor::Cuda, gpu.device().number());
        let state = Some(State { gpu, streams: FxHashMap::default(), held: Held::default() }).into();
        Ok(Self { state, process: std::process::id(), rank: team.rank, is_cuda, device })
    }

    fn collective(&self, name: &str, arguments: Arguments<'_>) -> Outcome<()> {
        let stream = &arguments.stream;
        let known =
            Verb::ALL.iter().find_map(|&verb| Some((verb, verb.kind().ok().filter(|it| it.name() == name)?)));
        let (verb, call) =
            known.ok_or_else(|| Refusal(format!("there is no collective {name}")).of("Gpu"))?;
        let (handle, mut arrays) =
            (stream.extract::<usize>().map_err(|_| Refusal(stream.to_string())), Vec::new());
        let (handle, converted) = match handle {
            Ok(handle) => (handle, arguments.convert(self, verb, handle, &mut arrays)),
            Err(refusal) => (0, Err(refusal)),
        };
        self.enter(call.name(), |state| {
            let refuse =
                |state: &mut State, error| state.stream(0).and_then(|it| state.gpu.refuse(call, error, &it));
            match (state.stream(handle), converted) {
                (Ok(_), Ok(it)) => {
                    state.queue(handle, &mut arrays, |gpu, arrays, stream| it.run(call, gpu, arrays, stream))
                }
                (Ok(stream), Err(refusal)) => {
                    state.gpu.refuse(call, Error::invalid(call.name(), refusal.0), &stream)
                }
                (Err(error), _) => refuse(state, error),
            }
        })
    }

    /// Queues a group. Each message has its array, its peer, and whether it is sent.
    fn messages(&self, stream: usize, messages: Vec<(Any<'_>, Any<'_>, bool)>) -> Outcome<()> {
        let (mut arrays, mut peers) = (Vec::new(), Vec::<(usize, bool)>::new());
        for (array, peer, is_send) in messages {
            let (operation, role, access) =
                if is_send { ("send", "to", Access::Read) } else { ("recv", "source", Access::Write) };
            peers.push((natural(&peer, role).map_err(|refusal| refusal.of(operation))?, is_send));
            arrays.push(self.open(&("array".into(), array), access, stream).map_err(|it| it.of(operation))?);
        }
        let body = |gpu: &gpu::Gpu, arrays: &[OnDevice], stream: &Stream| match (arrays, &peers[..]) {
            ([array], &[(peer, is_send)]) => {
                with_type!(array.dtype.element, T => match view::<T>(gpu, Some(array))? {
                    view if is_send => gpu.send(view, peer, stream),
                    view => gpu.recv(view, peer, stream),
                })
            }
            _ => gpu.group(stream, |group| {
                arrays.iter().zip(&peers).try_for_each(|(array, &(peer, is_send))| {
                    with_type!(array.dtype.element, T => match view::<T>(gpu, Some(array))? {
                        view if is_send => group.send(view, peer),
                        view => group.recv(view, peer),
                    })
                })
            }),
        };
        self.enter("group", |state| state.queue(stream, &mut arrays, body))
    }

    fn register(&self, array: Any<'_>) -> Outcome<usize> {
        let (mut array, refusal) = match self.open(&("array".into(), array), Access::Read, 0) {
            Ok(array) => (Some(array), None),
            Err(refusal) => (None, Some(Error::invalid("register", refusal.0))),
        };
        self.enter("register", |state| {
            let (stream, State { gpu, held, .. }) = (state.stream(0)?, state);
            let view = refusal.map_or_else(|| view::<u8>(gpu, array.as_ref()), Err);
            let registration = match view {
                Ok(view) => gpu.register(view)?,
                Err(error) => return gpu.refuse(Call::Register, error, &stream).map(|()| 0),
            };
            held.registrations += 1;
            held.registered.extend(array.take().map(|array| (held.registrations, (registration, array))));
            Ok(held.registrations)
        })
    }

    fn deregister(&self, number: usize) -> Outcome<()> {
        let mut array = None;
        self.enter("deregister", |State { gpu, held, .. }| {
            let unknown = || Error::invalid("deregister", "that is no live registration of this Gpu");
            let (registration, registered) = held.registered.remove(&number).ok_or_else(unknown)?;
            array = Some(registered);
            gpu.deregister(registration).inspect_err(|_| held.until_the_end.extend(array.take()))
        })
    }

    fn synchronize(&self, stream: usize) -> Outcome<()> {
        let mut done = Vec::new();
        self.enter("synchronize", |state| {
            let stream = state.stream(stream)?;
            let event = stream.refuse_capture("synchronize").and_then(|()| event_after(&stream))?;
            let outcome = stream.wait_for(|| interpreter::pause().and_then(|()| event.is_done()));
            done = state.held.release();
            outcome
        })
    }

    fn check(&self) -> Outcome<()> {
        self.enter("check", |state| state.gpu.check())
    }

    fn finalize(&self) -> Outcome<()> {
        let mut rest = None;
        let outcome = self.claim("finalize", |state| {
            let State { gpu, held, streams: _streams } = state.take().ok_or_else(ended)?;
            rest = Some(held);
            gpu.finalize()
        });
        rest.filter(|_| outcome.is_err()).into_iter().for_each(abandon);
        outcome
    }

    /// Ends it on this rank alone, unless it is in use or has ended.
    fn close(&self) {
        let state = self.state.try_lock().ok().and_then(|mut state| state.take());
        end(state, self.process);
    }
}

/// Frees the arrays whose work is done. The GPU may yet write to the others.
fn abandon(mut held: Held) {
    drop(held.release());
    held.queued.drain().flat_map(|(_, calls)| calls).for_each(|(_, arrays)| std::mem::forget(arrays));
    std::mem::forget(held);
}

fn end(state: Option<State>, process: u32) {
    match state {
        Some(State { gpu, streams, held }) if process == std::process::id() => {
            drop_detached((gpu, streams));
            abandon(held);
        }
        // A fork has neither the threads nor the driver.
        state => std::mem::forget(state),
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        end(self.state.get_mut().unwrap_or_else(PoisonError::into_inner).take(), self.process);
    }
}

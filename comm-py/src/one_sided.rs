//! Symmetric arrays, atomics and locks, and a team's calls on them.

use std::any::Any;
use std::ffi::c_int;
use std::sync::RwLock;

use comm_core::internal::agreement::Call;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, ffi};
use unicomm::{Cmp, Error, Result, Signal};

use crate::arguments::natural;
use crate::array::{Access, Array, Span};
use crate::call::operator;
use crate::element::{Dtype, Element, with_type};
use crate::error::{Outcome, Refusal};
use crate::interpreter::{SHORT, call_back};
use crate::request::{Request, Started};
use crate::team::{Team, drop_detached};

/// One of the core's handles, whatever its type of element.
struct Handle(Box<dyn Any + Send + Sync>);

impl Handle {
    fn new(handle: impl Any + Send + Sync) -> Self {
        Self(Box::new(handle))
    }

    fn get<H: Any>(&self) -> &H {
        self.0.downcast_ref().expect("the handle has its owner's type of element")
    }

    fn get_mut<H: Any>(&mut self) -> &mut H {
        self.0.downcast_mut().expect("the handle has its owner's type of element")
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop_detached(std::mem::replace(&mut self.0, Box::new(())));
    }
}

/// An array with a part on every rank of a team. Made by `Team.alloc`.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Symmetric {
    /// An in-place collective needs it alone. Nobody waits for the lock.
    handle: RwLock<Handle>,
    element: Dtype,
    /// The address of this rank's part.
    start: usize,
    len: usize,
    /// The numpy type of its elements.
    #[pyo3(get)]
    dtype: Py<PyAny>,
}

/// Words on every rank of a team that are accessed atomically. Made by `Team.alloc_atomic`.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Atomics {
    handle: Handle,
    element: Dtype,
    len: usize,
}

/// A lock for a team's ranks. Made by `Team.alloc_lock`.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Lock(Handle);

/// An element of a `Symmetric` array on some rank.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct Remote(Py<Symmetric>, usize, usize);

/// An element of `Atomics` on some rank.
#[pyclass(frozen, module = "unicomm")]
pub(crate) struct RemoteAtomic(Py<Atomics>, usize, usize);

/// Offers the bytes of this rank's part to numpy, and keeps them alive.
#[pyclass(frozen, module = "unicomm._core")]
struct Part(Py<Symmetric>);

#[pymethods]
impl Part {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let array = this.get().0.get();
        let span =
            Span::new(std::ptr::with_exposed_provenance_mut(array.start), array.len * array.element.size);
        // SAFETY: Python gives a view to fill, which then holds this object and so the memory.
        match unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), span.start.cast(), span.len as isize, 0, flags)
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

fn place(rank: &Bound<'_, PyAny>, index: Option<&Bound<'_, PyAny>>) -> Outcome<(usize, usize)> {
    let both = natural(rank, "rank")
        .and_then(|rank| Ok((rank, index.map_or(Ok(0), |index| natural(index, "index"))?)));
    both.map_err(|refusal| refusal.of("at"))
}

#[pymethods]
impl Symmetric {
    /// Element `index` on `rank`. Both are checked when the place is used.
    #[pyo3(signature = (rank, index = None), text_signature = "($self, rank, index=0)")]
    fn at(this: Py<Self>, rank: &Bound<'_, PyAny>, index: Option<&Bound<'_, PyAny>>) -> Outcome<Remote> {
        place(rank, index).map(|(rank, index)| Remote(this, rank, index))
    }

    /// This rank's part as a numpy array. Other ranks' puts change it at any time, so order them with barriers or flags.
    #[getter]
    fn local<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py()
            .import("numpy")?
            .call_method1("frombuffer", (Part(this.clone().unbind()), &this.get().dtype))
    }

    fn __len__(&self) -> usize {
        self.len
    }
}

#[pymethods]
impl Atomics {
    /// Word `index` on `rank`. Both are checked when the place is used.
    #[pyo3(signature = (rank, index = None), text_signature = "($self, rank, index=0)")]
    fn at(
        this: Py<Self>,
        rank: &Bound<'_, PyAny>,
        index: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<RemoteAtomic> {
        place(rank, index).map(|(rank, index)| RemoteAtomic(this, rank, index))
    }

    fn __len__(&self) -> usize {
        self.len
    }
}

fn in_use(operation: &'static str) -> Error {
    Error::invalid(operation, "another thread is using the array, and an in-place collective needs it alone")
}

impl Remote {
    fn local(&self, operation: &'static str, array: &Bound<'_, PyAny>, access: Access) -> Outcome<Array> {
        let (array, theirs) =
            (Array::of(array, "array", access).map_err(|it| it.of(operation))?, self.0.get().element);
        if array.dtype != theirs {
            let detail =
                format!("`array` holds {} and the symmetric array {theirs}; give both one type", array.dtype);
            return Err(Refusal(detail).of(operation));
        }
        Ok(array)
    }

    /// Runs `body` on a local array of the right type.
    fn transfer(
        &self,
        (team, operation): (&Team, &'static str),
        (array, access): (&Bound<'_, PyAny>, Access),
        stride: usize,
        body: impl FnOnce(&unicomm::Team, Element, Span) -> Result<()>,
    ) -> Outcome<()> {
        let (py, array) = (array.py(), self.local(operation, array, access)?);
        self.keep_apart(operation, team, &array, stride)?;
        let (element, span, is_long) = (array.dtype.element, array.span, array.span.len > SHORT);
        let mut held = [Some(array)];
        team.enter(operation, (&held, is_long), |team| body(team, element, span))?;
        Array::finish(py, held.iter_mut().flatten()).map_err(|refusal| refusal.of(operation))
    }

    /// `Symmetric.local` makes it possible to copy a range of this rank's part onto itself.
    fn keep_apart(&self, operation: &'static str, team: &Team, array: &Array, stride: usize) -> Outcome<()> {
        let own = self.0.get();
        let start = own.start + self.2.min(own.len) * own.element.size;
        let skipped =
            array.span.len.saturating_sub(own.element.size).saturating_mul(stride.saturating_sub(1));
        let reach = array.span.len + skipped.min(own.len * own.element.size);
        match self.1 == team.rank
            && array.span.overlaps(Span::new(std::ptr::without_provenance_mut(start), reach))
        {
            true => {
                Err(Refusal::from("`array` overlaps the place that it is copied to or from; pass a copy")
                    .of(operation))
            }
            false => Ok(()),
        }
    }

    fn with<T: bytemuck::Pod, R>(
        &self,
        operation: &'static str,
        body: impl FnOnce(unicomm::Remote<'_, T>) -> Result<R>,
    ) -> Result<R> {
        self.with_part(operation, 0, body)
    }

    /// The place of one of the core's elements that make up this one.
    fn with_part<T: bytemuck::Pod, R>(
        &self,
        operation: &'static str,
        part: usize,
        body: impl FnOnce(unicomm::Remote<'_, T>) -> Result<R>,
    ) -> Result<R> {
        let array = self.0.get();
        let handle = array.handle.try_read().map_err(|_| in_use(operation))?;
        let index = self.2.saturating_mul(array.element.scale()).saturating_add(part);
        body(handle.get::<unicomm::Symmetric<T>>().at(self.1, index))
    }

    /// A strided put if the array is read, or else a strided get.
    fn strided(
        &self,
        (team, operation): (&Team, &'static str),
        stride: &Bound<'_, PyAny>,
        (array, access): (&Bound<'_, PyAny>, Access),
    ) -> Outcome<()> {
        let stride: usize = natural(stride, "stride").map_err(|refusal| refusal.of(operation))?;
        let (size, parts) = (self.0.get().element.size, self.0.get().element.scale());
        self.transfer((team, operation), (array, access), stride, |team, element, span| {
            let (stride, count) = (stride.saturating_mul(parts), span.len / size);
            // The last part goes first, so that a call which reaches past the end changes nothing.
            (0..parts).rev().try_for_each(|part| {
                let span = Span::new(span.start.wrapping_add(part), span.len.saturating_sub(part));
                // SAFETY: `transfer` holds the array, which has this type and allows this access.
                with_type!(element, T => self.with_part::<T, _>(operation, part, |at| unsafe {
                    match access {
                        Access::Read => team.put_strided(at, stride, span.read(), parts, count),
                        Access::Write => team.get_strided(at, stride, span.write(), parts, count),
                    }
                }))
            })
        })
    }
}

impl RemoteAtomic {
    fn get<T: unicomm::Atom>(&self) -> unicomm::RemoteAtomic<'_, T> {
        self.0.get().handle.get::<unicomm::Atomics<T>>().at(self.1, self.2)
    }

    fn element(&self) -> Element {
        self.0.get().element.element
    }

    #[cold]
    fn lacks<T>(&self, operation: &'static str, needed: &str) -> Outcome<T> {
        Err(Refusal(format!("it needs words of {needed}, not {}", self.0.get().element)).of(operation))
    }
}

/// Evaluates `$body` with `$T` as the type of a word.
macro_rules! with_word {
    (Atom, $element:expr, $T:ident => $body:expr, else $otherwise:expr) => {
        with_type!($element, $T => $body; I32 = i32, U32 = u32, I64 = i64, U64 = u64, F32 = f32, F64 = f64; else $otherwise)
    };
    (IntegerAtom, $element:expr, $T:ident => $body:expr, else $otherwise:expr) => {
        with_type!($element, $T => $body; I32 = i32, U32 = u32, I64 = i64, U64 = u64; else $otherwise)
    };
}

pub(crate) use with_word;

fn word<'py, T: FromPyObjectOwned<'py>>(operation: &'static str, value: &Bound<'py, PyAny>) -> Outcome<T> {
    value.extract().map_err(|_| {
        Refusal(format!("{value:?} does not fit a word of {}", std::any::type_name::<T>())).of(operation)
    })
}

fn comparison(operation: &'static str, name: &str) -> Outcome<Cmp> {
    let known =
        [("==", Cmp::Eq), ("!=", Cmp::Ne), ("<", Cmp::Lt), ("<=", Cmp::Le), (">", Cmp::Gt), (">=", Cmp::Ge)];
    let found = known.into_iter().find(|(it, _)| *it == name).map(|(_, cmp)| cmp);
    found.ok_or_else(|| {
        Refusal(format!("there is no comparison {name:?}; use ==, !=, <, <=, > or >=")).of(operation)
    })
}

/// What a call returns. PyO3 makes an empty tuple of `()`.
fn returned<'py, R: IntoPyObject<'py>>(py: Python<'py>, value: R) -> Outcome<Py<PyAny>> {
    Ok(if size_of::<R>() == 0 { py.None() } else { value.into_py_any(py)? })
}

macro_rules! atomics {
    ($($(#[doc = $doc:literal])* $name:ident($($value:ident),*): $bound:ident;)*) => {
        #[pymethods]
        impl Team {$(
            $(#[doc = $doc])*
            fn $name(&self, py: Python<'_>, at: &RemoteAtomic, $($value: &Bound<'_, PyAny>),*) -> Outcome<Py<PyAny>> {
                const NAME: &str = stringify!($name);
                with_word!($bound, at.element(), T => {
                    $(let $value = word::<T>(NAME, $value)?;)*
                    returned(py, self.enter(NAME, (&[], false), |team| team.$name(at.get::<T>(), $($value),*))?)
                }, else at.lacks(NAME, "integers"))
            }
        )*}
    };
}

atomics! {
    /// Atomically reads a word on any rank.
    load(): Atom;
    /// Atomically writes a word. Like a put, it may land after the call returns.
    store(value): Atom;
    /// Atomically writes a word, and returns its old value.
    swap(value): Atom;
    /// Atomically writes `new` if the word is `expected`. Returns the old value.
    compare_exchange(expected, new): IntegerAtom;
    /// Atomically adds `value` to a word, and returns its old value.
    fetch_add(value): Atom;
    /// Atomically takes a word's bitwise and with `value`, and returns its old value.
    fetch_and(value): IntegerAtom;
    /// Atomically takes a word's bitwise or with `value`, and returns its old value.
    fetch_or(value): IntegerAtom;
    /// Atomically takes a word's bitwise exclusive or with `value`, and returns its old value.
    fetch_xor(value): IntegerAtom;
    /// Atomically lowers a word to `value` if it is greater, and returns its old value.
    fetch_min(value): IntegerAtom;
    /// Atomically raises a word to `value` if it is less, and returns its old value.
    fetch_max(value): IntegerAtom;
    /// `fetch_add` with no result. It may land after the call returns.
    atomic_add(value): Atom;
    /// `fetch_and` with no result. It may land after the call returns.
    atomic_and(value): IntegerAtom;
    /// `fetch_or` with no result. It may land after the call returns.
    atomic_or(value): IntegerAtom;
    /// `fetch_xor` with no result. It may land after the call returns.
    atomic_xor(value): IntegerAtom;
    /// `fetch_min` with no result. It may land after the call returns.
    atomic_min(value): IntegerAtom;
    /// `fetch_max` with no result. It may land after the call returns.
    atomic_max(value): IntegerAtom;
}

macro_rules! started_atomics {
    ($($start:ident = $name:ident($($value:ident),*): $bound:ident;)*) => {
        #[pymethods]
        impl Team {$(
            #[doc = concat!("Starts `", stringify!($name), "`. The request's `wait` returns the word's old value.")]
            fn $start(&self, py: Python<'_>, at: &RemoteAtomic, $($value: &Bound<'_, PyAny>),*) -> Outcome<Request> {
                const NAME: &str = stringify!($name);
                with_word!($bound, at.element(), T => {
                    $(let $value = word::<T>(NAME, $value)?;)*
                    let start = |team: &unicomm::Team, _| team.$start(at.get::<T>(), $($value),*).map(|it| Started::Word(Box::new(it)));
                    // SAFETY: there are no arrays.
                    unsafe { Request::start_with(py, self, (NAME, at.0.get().element), [None, None], py.None(), start) }
                }, else at.lacks(NAME, "integers"))
            }
        )*}
    };
}

started_atomics! {
    start_load = load(): Atom;
    start_swap = swap(value): Atom;
    start_compare_exchange = compare_exchange(expected, new): IntegerAtom;
    start_fetch_add = fetch_add(value): Atom;
    start_fetch_and = fetch_and(value): IntegerAtom;
    start_fetch_or = fetch_or(value): IntegerAtom;
    start_fetch_xor = fetch_xor(value): IntegerAtom;
    start_fetch_min = fetch_min(value): IntegerAtom;
    start_fetch_max = fetch_max(value): IntegerAtom;
}

macro_rules! waits {
    ($($(#[doc = $doc:literal])* $name:ident;)* => $($(#[doc = $many_doc:literal])* $many:ident;)*) => {
        #[pymethods]
        impl Team {
            $(
                $(#[doc = $doc])*
                fn $name(&self, py: Python<'_>, flag: &RemoteAtomic, cmp: &str, value: &Bound<'_, PyAny>) -> Outcome<Py<PyAny>> {
                    const NAME: &str = stringify!($name);
                    with_word!(Atom, flag.element(), T => {
                        let (cmp, value) = (comparison(NAME, cmp)?, word::<T>(NAME, value)?);
                        returned(py, self.enter(NAME, (&[], false), |team| team.$name(flag.get(), cmp, value))?)
                    }, else flag.lacks(NAME, "numbers"))
                }
            )*
            $(
                $(#[doc = $many_doc])*
                fn $many(&self, py: Python<'_>, flags: Vec<Py<RemoteAtomic>>, cmp: &str, value: &Bound<'_, PyAny>) -> Outcome<Py<PyAny>> {
                    const NAME: &str = stringify!($many);
                    let element = flags.first().map_or(Element::F64, |flag| flag.get().element());
                    let element = if flags.iter().all(|flag| flag.get().element() == element) { element } else { Element::Other };
                    with_word!(Atom, element, T => {
                        let (cmp, value) = (comparison(NAME, cmp)?, word::<T>(NAME, value)?);
                        let flags = Vec::from_iter(flags.iter().map(|flag| flag.get().get::<T>()));
                        returned(py, self.enter(NAME, (&[], false), |team| team.$many(&flags, cmp, value))?)
                    }, else Err(Refusal::from("the flags have different types; give all one").of(NAME)))
                }
            )*
        }
    };
}

waits! {
    /// Waits until `flag`, which must be on this rank, compares with `value` as `cmp` says, such as ">=". Returns what it saw.
    wait_until;
    /// Like `wait_until`, but returns `None` instead of waiting.
    test;
    =>
    /// `wait_until` for any of `flags`. Returns the first such flag's index and value.
    wait_until_any;
    /// `wait_until` for each of `flags` in turn.
    wait_until_all;
    /// Like `wait_until_any`, but returns `None` instead of waiting.
    test_any;
    /// Whether all of `flags` compare with `value` as `cmp` says.
    test_all;
}

/// The type that numpy makes of `dtype`, and what that is to the core.
pub(crate) fn dtype_of<'py>(dtype: &Bound<'py, PyAny>) -> Result<(Bound<'py, PyAny>, Dtype), Refusal> {
    let wrong = |error: PyErr| Refusal(format!("`dtype` is no type of numpy's: {error}"));
    let array = dtype.py().import("numpy")?.call_method1("empty", (0, dtype)).map_err(wrong)?;
    let (dtype, element) = (array.getattr("dtype")?, Array::of(&array, "dtype", Access::Read)?.dtype);
    if element.size == 0 || array.getattr("ndim")?.ne(1)? || !dtype.getattr("isnative")?.is_truthy()? {
        return Err(format!(
            "`dtype` must have a size, no shape and the machine's byte order, unlike {dtype}"
        )
        .into());
    }
    Ok((dtype, element))
}

impl Team {
    fn in_place(
        &self,
        call: Call,
        array: &Symmetric,
        body: impl FnOnce(&unicomm::Team, &mut Handle) -> Result<()>,
    ) -> Outcome<()> {
        let mut handle = array
            .handle
            .try_write()
            .map_err(|_| self.refuse(call, in_use(call.name()).to_string().into()))?;
        self.enter(call.name(), (&[], array.len * array.element.size > SHORT), |team| body(team, &mut handle))
    }

    fn operator_for(&self, call: Call, array: &Symmetric, op: &str) -> Outcome<unicomm::Op> {
        let op = match array.element.element {
            Element::Other => {
                Err(format!("{} has no operators; use all_reduce on `local`", array.element).into())
            }
            _ => operator(op.as_bytes(), array.element),
        };
        op.map_err(|refusal| self.refuse(call, refusal))
    }
}

#[pymethods]
impl Team {
    /// Allocates `len` zeroed elements of `dtype` on every rank. Collective.
    fn alloc(&self, len: &Bound<'_, PyAny>, dtype: &Bound<'_, PyAny>) -> Outcome<Symmetric> {
        let both = natural::<usize>(len, "len").and_then(|len| Ok((len, dtype_of(dtype)?)));
        let (len, (dtype, element)) = both.map_err(|refusal| self.refuse(Call::Alloc, refusal))?;
        let (start, handle) = with_type!(element.element, T => {
            let array = self.slowly("alloc", |team| team.alloc_aligned::<T>(len.saturating_mul(element.scale()), 16))?;
            (array.as_mut_ptr().expose_provenance(), Handle::new(array))
        });
        Ok(Symmetric { handle: handle.into(), element, start, len, dtype: dtype.unbind() })
    }

    /// Allocates `len` atomic words on every rank, all zero. `dtype` is an integer or float of 32 or 64 bits. Collective.
    #[pyo3(signature = (len, dtype = None), text_signature = "($self, len, dtype='uint64')")]
    fn alloc_atomic(&self, len: &Bound<'_, PyAny>, dtype: Option<&Bound<'_, PyAny>>) -> Outcome<Atomics> {
        let element = dtype.map_or(Ok(Dtype::of(Element::U64)), |dtype| Ok(dtype_of(dtype)?.1));
        let both = element.and_then(|element| Ok((natural(len, "len")?, element)));
        let (len, element) = both.map_err(|refusal| self.refuse(Call::AllocAtomic, refusal))?;
        let wrong = || format!("a word is an integer or a float of 32 or 64 bits, not {element}").into();
        let handle = with_word!(Atom, element.element, T => Handle::new(self.slowly("alloc_atomic", |team| team.alloc_atomic::<T>(len))?),
            else return Err(self.refuse(Call::AllocAtomic, wrong())));
        Ok(Atomics { handle, element, len })
    }

    /// Makes a lock for this team's ranks. Collective.
    fn alloc_lock(&self) -> Outcome<Lock> {
        self.slowly("alloc_lock", unicomm::Team::alloc_lock).map(|lock| Lock(Handle::new(lock)))
    }

    /// Calls `body` while holding `lock`, and returns its result. The next holder sees all that it put through this team.
    fn with_lock(&self, py: Python<'_>, lock: &Lock, body: Py<PyAny>) -> Outcome<Py<PyAny>> {
        let mut result = None;
        let body = || self.lend(|| call_back(|py| body.call0(py).map(|it| result = Some(it))));
        self.slowly("with_lock", |team| team.with_lock(lock.0.get(), body))?;
        Ok(result.unwrap_or_else(|| py.None()))
    }

    /// Copies `array` into a symmetric array on some rank, which takes no part. It is sure to have landed after `quiet`.
    fn put(&self, to: &Remote, array: &Bound<'_, PyAny>) -> Outcome<()> {
        to.transfer((self, "put"), (array, Access::Read), 1, |team, element, span| {
            // SAFETY: `transfer` holds the array, which has this type.
            with_type!(element, T => to.with::<T, _>("put", |to| team.put(to, unsafe { span.read() })))
        })
    }

    /// Fills `array` from a symmetric array on some rank, which takes no part.
    fn get(&self, source: &Remote, array: &Bound<'_, PyAny>) -> Outcome<()> {
        source.transfer((self, "get"), (array, Access::Write), 1, |team, element, span| {
            // SAFETY: `transfer` holds the array, which has this type and is writable.
            with_type!(element, T => source.with::<T, _>("get", |from| team.get(from, unsafe { span.write() })))
        })
    }

    /// `put` to every `stride`th element from `to`. `array` may have any strides of its own.
    fn put_strided(&self, to: &Remote, stride: &Bound<'_, PyAny>, array: &Bound<'_, PyAny>) -> Outcome<()> {
        to.strided((self, "put_strided"), stride, (array, Access::Read))
    }

    /// `get` of every `stride`th element from `source`. `array` may have any strides of its own.
    fn get_strided(
        &self,
        source: &Remote,
        stride: &Bound<'_, PyAny>,
        array: &Bound<'_, PyAny>,
    ) -> Outcome<()> {
        source.strided((self, "get_strided"), stride, (array, Access::Write))
    }

    /// `wait_until` for a flag that only rank `writer` changes. Errors and reports then name that rank.
    fn wait_until_from(
        &self,
        flag: &RemoteAtomic,
        cmp: &str,
        value: &Bound<'_, PyAny>,
        writer: &Bound<'_, PyAny>,
    ) -> Outcome<Py<PyAny>> {
        const NAME: &str = "wait_until_from";
        let (py, writer) = (value.py(), natural(writer, "writer").map_err(|refusal| refusal.of(NAME))?);
        with_word!(Atom, flag.element(), T => {
            let (cmp, value) = (comparison(NAME, cmp)?, word::<T>(NAME, value)?);
            returned(py, self.enter(NAME, (&[], false), |team| team.wait_until_from(flag.get(), cmp, value, writer))?)
        }, else flag.lacks(NAME, "numbers"))
    }

    /// Starts `get`. Leave the array alone until the request is complete.
    fn start_get(&self, source: &Remote, array: &Bound<'_, PyAny>) -> Outcome<Request> {
        let local = source.local("get", array, Access::Write)?;
        source.keep_apart("get", self, &local, 1)?;
        let dtype = local.dtype;
        let start = |team: &unicomm::Team, [_, into]: [_; 2]| {
            with_type!(dtype.element, T => source.with::<T, _>("get", |from| team.start_get(from, into)))
                .map(Started::One)
        };
        // SAFETY: the array has this type and is writable.
        unsafe {
            Request::start_with(
                array.py(),
                self,
                ("get", dtype),
                [None, Some(local)],
                array.clone().unbind(),
                start,
            )
        }
    }

    /// A `put`, and then a change to `flag`, a word of uint64: `signal` is "set" or "add". Whoever sees the change sees the data.
    #[pyo3(signature = (to, array, flag, signal = "add", value = 1))]
    fn put_signal(
        &self,
        to: &Remote,
        array: &Bound<'_, PyAny>,
        flag: &RemoteAtomic,
        signal: &str,
        value: u64,
    ) -> Outcome<()> {
        const NAME: &str = "put_signal";
        let signal = match signal {
            _ if flag.element() != Element::U64 => return flag.lacks(NAME, "uint64"),
            "set" => Signal::Set(value),
            "add" => Signal::Add(value),
            _ => return Err(Refusal(format!("there is no signal {signal:?}; use set or add")).of(NAME)),
        };
        to.transfer((self, NAME), (array, Access::Read), 1, |team, element, span| {
            // SAFETY: `transfer` holds the array, which has this type.
            with_type!(element, T => to.with::<T, _>(NAME, |to| team.put_signal(to, unsafe { span.read() }, flag.get(), signal)))
        })
    }

    /// Adds each element of `array` atomically to its word, from `at` on. It may land after the call returns.
    fn atomic_add_slice(&self, at: &RemoteAtomic, array: &Bound<'_, PyAny>) -> Outcome<()> {
        const NAME: &str = "atomic_add_slice";
        let values = Array::of(array, "array", Access::Read).map_err(|it| it.of(NAME))?;
        if values.dtype.element != at.element() {
            return at.lacks(NAME, &format!("the array's type, {}", values.dtype));
        }
        let (span, mut held) = (values.span, [Some(values)]);
        with_word!(Atom, at.element(), T => {
            // SAFETY: the array is held, and has this type.
            self.enter(NAME, (&held, span.len > SHORT), |team| team.atomic_add_slice(at.get::<T>(), unsafe { span.read() }))
        }, else at.lacks(NAME, "numbers"))?;
        Array::finish(array.py(), held.iter_mut().flatten()).map_err(|refusal| refusal.of(NAME))
    }

    /// Makes the puts and atomics so far land before later ones to the same rank.
    fn fence(&self) -> Outcome<()> {
        self.enter("fence", (&[], false), unicomm::Team::fence)
    }

    /// Returns once the puts and atomics so far have landed.
    fn quiet(&self) -> Outcome<()> {
        self.enter("quiet", (&[], false), unicomm::Team::quiet)
    }

    /// `all_reduce` on a symmetric array, in place and with no staging.
    #[pyo3(signature = (array, op = "sum"))]
    fn all_reduce_symmetric(&self, array: &Symmetric, op: &str) -> Outcome<()> {
        let op = self.operator_for(Call::AllReduceSymmetric, array, op)?;
        self.in_place(Call::AllReduceSymmetric, array, |team, it| with_type!(array.element.element, T => team.all_reduce_symmetric::<T>(it.get_mut(), op)))
    }

    /// Replaces block `r` of a symmetric array on rank `r` with the result of `op` over all ranks' block `r`.
    #[pyo3(signature = (array, op = "sum"))]
    fn reduce_scatter_symmetric(&self, array: &Symmetric, op: &str) -> Outcome<()> {
        let op = self.operator_for(Call::ReduceScatterSymmetric, array, op)?;
        self.in_place(Call::ReduceScatterSymmetric, array, |team, it| with_type!(array.element.element, T => team.reduce_scatter_symmetric::<T>(it.get_mut(), op)))
    }

    /// Copies the root's part of a symmetric array to every other rank's.
    #[pyo3(signature = (array, root = 0))]
    fn broadcast_symmetric(&self, array: &Symmetric, root: isize) -> Outcome<()> {
        self.in_place(Call::BroadcastSymmetric, array, |team, it| with_type!(array.element.element, T => team.broadcast_symmetric::<T>(it.get_mut(), root as usize)))
    }

    /// Copies block `r` of a symmetric array from rank `r` to all others.
    fn all_gather_symmetric(&self, array: &Symmetric) -> Outcome<()> {
        self.in_place(
            Call::AllGatherSymmetric,
            array,
            |team, it| with_type!(array.element.element, T => team.all_gather_symmetric::<T>(it.get_mut())),
        )
    }

    /// Swaps block `j` of rank `i`'s part of a symmetric array with block `i` of rank `j`'s.
    fn all_to_all_symmetric(&self, array: &Symmetric) -> Outcome<()> {
        self.in_place(
            Call::AllToAllSymmetric,
            array,
            |team, it| with_type!(array.element.element, T => team.all_to_all_symmetric::<T>(it.get_mut())),
        )
    }
}

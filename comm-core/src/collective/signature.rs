//! What all ranks must agree on in a collective, and the error that says who did not.

use std::fmt::Write;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use crate::Error;
use crate::base::error::list_ranks;
use crate::base::reduce::{Element, Op, Operand};
use crate::shm::rounds::Header;

macro_rules! calls {
    ($($name:ident = $text:literal $shown:literal,)*) => {
        /// The kinds of collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Call { $(#[doc = $text] $name,)* }

        /// Each call's name, and how to show its arguments.
        const CALLS: &[(&str, &str)] = &[$(($text, $shown)),*];
    };
}

calls! {
    Init = "init" "",
    Finalize = "finalize" "",
    Barrier = "barrier" "",
    Broadcast = "broadcast" " of {len} x {type} from root {root}",
    Reduce = "reduce" " of {len} x {type} with {op} to root {root}",
    AllReduce = "all_reduce" " of {len} x {type} with {op}",
    ReduceScatter = "reduce_scatter" " of {len} x {type} a rank with {op}",
    Scan = "scan" " of {len} x {type} with {op}",
    ExclusiveScan = "exclusive_scan" " of {len} x {type} with {op}",
    Gather = "gather" " of {len} x {type} a rank to root {root}",
    Scatter = "scatter" " of {len} x {type} a rank from root {root}",
    AllGather = "all_gather" " of {len} x {type} a rank",
    AllToAll = "all_to_all" " of {len} x {type} a rank",
    GatherVarying = "gather_varying" " of {type} to root {root}",
    ScatterVarying = "scatter_varying" " of {type} from root {root}",
    AllGatherVarying = "all_gather_varying" " of {type}",
    AllToAllVarying = "all_to_all_varying" " of {type}",
    ReduceScatterVarying = "reduce_scatter_varying" " of {len} x {type} with {op}, and counts that hash to {root}",
    Split = "split" "",
    Duplicate = "duplicate" "",
    SplitNode = "split_node" "",
    SplitStrided = "split_strided" " of {low} ranks from {root} with a stride of {high}",
    Split2d = "split_2d" " with {len} columns",
    NewCommunicator = "a communicator's constructor" "",
    TotalStatistics = "total_statistics" "",
    Alloc = "alloc" " of {len} x {type} aligned to {power}",
    AllocAtomic = "alloc_atomic" " of {len} x {type}",
    AllocLock = "alloc_lock" "",
    WithLocal = "with_local" " on array {len}",
    BroadcastSymmetric = "broadcast_symmetric" " on array {len} from root {root}",
    AllReduceSymmetric = "all_reduce_symmetric" " on array {len} with {op}",
    ReduceScatterSymmetric = "reduce_scatter_symmetric" " on array {len} with {op}",
    AllGatherSymmetric = "all_gather_symmetric" " on array {len}",
    AllToAllSymmetric = "all_to_all_symmetric" " on array {len}",
    BroadcastBytes = "broadcast_bytes" " from root {root}",
    ScatterBytes = "scatter_bytes" " from root {root}",
    BroadcastShared = "broadcast_shared" " from root {root}",
    AllReduceAreas = "all_reduce" " of {len} x {type} with {op}",
    NewGpu = "Gpu::new" "",
    AllocOnGpu = "alloc" " of {len} x {type}",
    AllocFlags = "alloc_flags" " of {len} x {type}",
    Register = "register" "",
    Deregister = "deregister" " of registration {len}",
    Message = "a message" " of {len} x {type}",
    TeamDot = "team_dot" " of {type}",
    TeamDotc = "team_dotc" " of {type}",
    TeamNrm2 = "team_nrm2" " of {type}",
    Summa = "summa" " of {type} on the host",
    SummaOnGpu = "summa" " of {type} on a GPU",
}

impl Call {
    /// Its name in messages.
    pub fn name(self) -> &'static str {
        CALLS[self as usize].0
    }
}

/// In place of an operator: the user's own function.
const OWN_FUNCTION: u16 = u16::MAX;

/// Which step of a call this is, where that could be confused.
const CLOSING: u32 = 1;
const REFUSED: u32 = 2;
/// The bits above these have the shape of a binding's arrays, or a part of a digest.
const STEP_BITS: u32 = 2;

/// The header of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    call: u16,
    op: u16,
    step: u32,
    element: u32,
    root: u32,
    len: u64,
}

impl Signature {
    /// What ranks on several nodes pass on once two have differed, and what all then collect theirs under.
    pub(super) const MISMATCHED: Self = Self { call: u16::MAX, op: 0, step: 0, element: 0, root: 0, len: 0 };
    pub(super) const CALL_RECORDS: Self = Self { step: CLOSING, ..Self::MISMATCHED };

    #[inline(always)]
    pub(super) fn header(self) -> Header {
        bytemuck::must_cast(self)
    }

    /// A call with no arguments.
    #[inline]
    pub fn new(call: Call) -> Self {
        Self { call: call as u16, ..Self::zeroed() }
    }

    /// A call on `len` elements of `T`.
    #[inline]
    pub fn of<T: Pod>(call: Call, len: usize) -> Self {
        Self { element: Element::of::<T>().0, ..Self::new(call).len(len) }
    }

    /// A reduction of `len` elements of `T`. An array counts as its elements.
    #[inline]
    pub(crate) fn reducing<T: Operand>(call: Call, len: usize, op: Op) -> Self {
        Self::of::<T::ReducedAs>(call, len * (size_of::<T>() / size_of::<T::ReducedAs>())).op(Some(op))
    }

    /// The call of a rank whose arguments were wrong, which agrees only with others like it.
    pub fn refused(self) -> Self {
        Self { call: self.call, step: REFUSED, ..Self::zeroed() }
    }

    /// Whether it is [`refused`](Self::refused).
    #[inline]
    pub fn is_refused(self) -> bool {
        self.step == REFUSED
    }

    #[inline]
    pub(crate) fn len(self, len: usize) -> Self {
        Self { len: len as u64, ..self }
    }

    /// The same with a root.
    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root: root as u32, ..self }
    }

    /// `None` is the user's own function.
    #[inline]
    pub fn op(self, op: Option<Op>) -> Self {
        Self { op: op.map_or(OWN_FUNCTION, |op| op as u16), ..self }
    }

    /// For a call with no root and one step: 62 bits of a hash of its other arguments.
    pub(crate) fn digest(self, hash: u64) -> Self {
        Self { root: hash as u32, step: ((hash >> 32) as u32) << STEP_BITS, ..self }
    }

    /// The same on arrays of the shape that `untyped::with_shape` was given.
    #[inline(always)]
    pub(crate) fn shape(self, code: u32) -> Self {
        Self { step: self.step ^ code << STEP_BITS, ..self }
    }

    /// The step that ends a call, where other collectives may have run since its first.
    #[inline]
    pub(crate) fn closing(self) -> Self {
        Self { step: CLOSING, ..self }
    }

    /// The name of its call.
    #[inline]
    pub fn name(self) -> &'static str {
        CALLS.get(self.call as usize).map_or("an unknown collective", |call| call.0)
    }

    /// What [`shape`](Self::shape) was given.
    fn shape_code(self) -> u32 {
        if self.call == Call::ReduceScatterVarying as u16 { 0 } else { self.step >> STEP_BITS }
    }

    /// Its arguments, as the words that follow its name.
    pub fn arguments(self) -> String {
        let shape = match self.shape_code() {
            0 => String::new(),
            code if code & 1 == 0 => format!(" in rows of {}", code >> 1),
            code => format!(" in a shape that hashes to {code}"),
        };
        CALLS
            .get(self.call as usize)
            .map_or("", |call| call.1)
            .replace("{len}", &self.len.to_string())
            .replace("{high}", &(self.len >> 32).to_string())
            .replace("{low}", &(self.len as u32).to_string())
            .replace("{root}", &self.root.to_string())
            .replace("{power}", &(1u64 << (self.root % 64)).to_string())
            .replace("{op}", &Op::ALL.get(self.op as usize).map_or("a function".into(), Op::to_string))
            .replace("{type}", &format!("{}{shape}", Element(self.element)))
    }

    fn describe(self) -> String {
        let arguments = self.arguments();
        match self.step {
            REFUSED => format!("called {} with a bad argument", self.name()),
            CLOSING => format!("reached the end of {}{arguments}", self.name()),
            _ => format!("called {}{arguments}", self.name()),
        }
    }
}

/// Says who called what, given ranks in order with their signatures.
#[cold]
pub fn mismatch(signatures: impl Iterator<Item = (usize, Signature)>) -> Error {
    const MOST_SHOWN: usize = 8;
    let mut parties = FxHashMap::<Header, Vec<usize>>::default();
    signatures.for_each(|(rank, signature)| parties.entry(signature.header()).or_default().push(rank));
    let mut parties = Vec::from_iter(parties);
    parties.sort_unstable_by_key(|(_, ranks)| ranks[0]);
    let mut detail = String::from("the ranks disagree about a collective:");
    for (header, ranks) in parties.iter().take(MOST_SHOWN) {
        let signature: Signature = bytemuck::must_cast(*header);
        let _ = write!(detail, " {} {};", list_ranks(ranks), signature.describe());
    }
    if parties.len() > MOST_SHOWN {
        let _ = write!(detail, " there are {} more variants;", parties.len() - MOST_SHOWN);
    }
    detail += " all ranks must make the same calls in the same order";
    if parties.iter().any(|(header, _)| bytemuck::must_cast::<_, Signature>(*header).shape_code() != 0) {
        detail += ", on arrays of the same shape";
    }
    Error::Mismatch { detail }
}

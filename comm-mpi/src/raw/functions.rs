//! The functions of libmpi that this crate calls. All are in MPI 3.0.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;

use comm_backend::Library;
use comm_core::Result;

use super::{Code, Handle, RawStatus as Status};

// Each is named as in C without its `MPI_`, which lets the tests write the prototypes out in C.
type Comm = Handle;
type Datatype = Handle;
type Errhandler = Handle;
type Op = Handle;
type Request = Handle;
type Aint = isize;
type Count = i64;
pub(crate) type UserFunction = unsafe extern "C" fn(*mut c_void, *mut c_void, *mut c_int, *mut c_void);
/// Callbacks whose first argument is a communicator, of either width.
type CopyFunction = *const c_void;
type DeleteFunction = *const c_void;

/// An argument, and its type where handles have 32 bits.
trait Argument {
    type Narrow;
    fn narrow(self) -> Self::Narrow;
}

impl Argument for Handle {
    type Narrow = c_int;
    fn narrow(self) -> c_int {
        self.0 as c_int
    }
}

macro_rules! same_in_every_abi {
    ($([$($parameter:ident)?] $type:ty),*) => {$(
        impl<$($parameter)?> Argument for $type {
            type Narrow = Self;
            fn narrow(self) -> Self {
                self
            }
        }
    )*};
}
same_in_every_abi!([] c_int, [] UserFunction, [T] *const T, [T] *mut T);

macro_rules! functions {
    ($($symbol:literal $name:ident($($argument:ident: $type:ty),*);)*) => {
        #[derive(Debug)]
        pub(crate) struct Functions {
            pub(crate) has_narrow_handles: bool,
            $($name: unsafe extern "C" fn(),)*
        }

        pub(crate) const REQUIRED: &[&CStr] = &[$($symbol),*];

        /// Each function's name, and the Rust types of its arguments.
        pub const PROTOTYPES: &[(&CStr, &[&str])] = &[$(($symbol, &[$(stringify!($type)),*])),*];

        /// Each is as unsafe as the C function, and has its contract.
        #[expect(clippy::too_many_arguments)]
        impl Functions {
            pub(super) fn bind(library: &Library) -> Result<Self> {
                // SAFETY: each is a function, and is given its real type before it is called.
                unsafe { Ok(Self { has_narrow_handles: false, $($name: library.symbol($symbol)?,)* }) }
            }

            $(pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Code {
                type Wide = unsafe extern "C" fn($($type),*) -> c_int;
                type Narrow = unsafe extern "C" fn($(<$type as Argument>::Narrow),*) -> c_int;
                // SAFETY: mpi.h gives the symbol this type, and the caller keeps its contract.
                Code(unsafe {
                    match self.has_narrow_handles {
                        true => transmute::<unsafe extern "C" fn(), Narrow>(self.$name)($($argument.narrow()),*),
                        false => transmute::<unsafe extern "C" fn(), Wide>(self.$name)($($argument),*),
                    }
                })
            })*
        }
    };
}

functions! {
    c"MPI_Init_thread" init_thread(count: *mut c_int, words: *mut *mut *mut c_char, wanted: c_int, given: *mut c_int);
    c"MPI_Initialized" initialized(flag: *mut c_int);
    c"MPI_Finalize" finalize();
    c"MPI_Finalized" finalized(flag: *mut c_int);
    c"MPI_Abort" abort(comm: Comm, status: c_int);
    c"MPI_Query_thread" query_thread(level: *mut c_int);
    c"MPI_Is_thread_main" is_thread_main(flag: *mut c_int);
    c"MPI_Get_library_version" get_library_version(text: *mut c_char, len: *mut c_int);
    c"MPI_Error_class" error_class(code: c_int, class: *mut c_int);
    c"MPI_Error_string" error_string(code: c_int, text: *mut c_char, len: *mut c_int);

    c"MPI_Comm_rank" comm_rank(comm: Comm, rank: *mut c_int);
    c"MPI_Comm_size" comm_size(comm: Comm, size: *mut c_int);
    c"MPI_Comm_test_inter" comm_test_inter(comm: Comm, flag: *mut c_int);
    c"MPI_Comm_dup" comm_dup(comm: Comm, new: *mut Comm);
    c"MPI_Comm_split" comm_split(comm: Comm, color: c_int, key: c_int, new: *mut Comm);
    c"MPI_Comm_free" comm_free(comm: *mut Comm);
    c"MPI_Comm_set_errhandler" comm_set_errhandler(comm: Comm, handler: Errhandler);
    c"MPI_Comm_create_keyval" comm_create_keyval(
        copy: CopyFunction, delete: DeleteFunction, key: *mut c_int, state: *mut c_void);
    c"MPI_Comm_get_attr" comm_get_attr(comm: Comm, key: c_int, value: *mut c_void, flag: *mut c_int);
    c"MPI_Comm_set_attr" comm_set_attr(comm: Comm, key: c_int, value: *mut c_void);

    c"MPI_Type_contiguous" type_contiguous(count: c_int, old: Datatype, new: *mut Datatype);
    c"MPI_Type_create_struct" type_create_struct(
        count: c_int, lengths: *const c_int, offsets: *const Aint, types: *const Datatype, new: *mut Datatype);
    c"MPI_Type_commit" type_commit(datatype: *mut Datatype);
    c"MPI_Type_free" type_free(datatype: *mut Datatype);
    c"MPI_Op_create" op_create(function: UserFunction, commutes: c_int, op: *mut Op);
    c"MPI_Op_free" op_free(op: *mut Op);

    c"MPI_Send" send(data: *const c_void, count: c_int, datatype: Datatype, to: c_int, tag: c_int, comm: Comm);
    c"MPI_Recv" recv(
        data: *mut c_void, count: c_int, datatype: Datatype, from: c_int, tag: c_int, comm: Comm,
        status: *mut Status);
    c"MPI_Iprobe" iprobe(from: c_int, tag: c_int, comm: Comm, flag: *mut c_int, status: *mut Status);
    c"MPI_Isend" isend(
        data: *const c_void, count: c_int, datatype: Datatype, to: c_int, tag: c_int, comm: Comm,
        request: *mut Request);
    c"MPI_Issend" issend(
        data: *const c_void, count: c_int, datatype: Datatype, to: c_int, tag: c_int, comm: Comm,
        request: *mut Request);
    c"MPI_Irecv" irecv(
        data: *mut c_void, count: c_int, datatype: Datatype, from: c_int, tag: c_int, comm: Comm,
        request: *mut Request);
    c"MPI_Test" test(request: *mut Request, flag: *mut c_int, status: *mut Status);
    c"MPI_Wait" wait(request: *mut Request, status: *mut Status);
    c"MPI_Testsome" testsome(
        count: c_int, requests: *mut Request, completed: *mut c_int, indices: *mut c_int, statuses: *mut Status);
    c"MPI_Get_elements_x" get_elements(status: *const Status, datatype: Datatype, count: *mut Count);

    c"MPI_Barrier" barrier(comm: Comm);
    c"MPI_Ibarrier" ibarrier(comm: Comm, request: *mut Request);
    c"MPI_Bcast" bcast(data: *mut c_void, count: c_int, datatype: Datatype, root: c_int, comm: Comm);
    c"MPI_Reduce" reduce(
        mine: *const c_void, result: *mut c_void, count: c_int, datatype: Datatype, op: Op, root: c_int,
        comm: Comm);
    c"MPI_Allreduce" allreduce(
        mine: *const c_void, result: *mut c_void, count: c_int, datatype: Datatype, op: Op, comm: Comm);
    c"MPI_Iallreduce" iallreduce(
        mine: *const c_void, result: *mut c_void, count: c_int, datatype: Datatype, op: Op, comm: Comm,
        request: *mut Request);
    c"MPI_Reduce_scatter_block" reduce_scatter_block(
        all: *const c_void, mine: *mut c_void, count: c_int, datatype: Datatype, op: Op, comm: Comm);
    c"MPI_Scan" scan(
        mine: *const c_void, result: *mut c_void, count: c_int, datatype: Datatype, op: Op, comm: Comm);
    c"MPI_Allgatherv" allgatherv(
        mine: *const c_void, count: c_int, datatype: Datatype, all: *mut c_void, counts: *const c_int,
        starts: *const c_int, each_type: Datatype, comm: Comm);
    c"MPI_Alltoallv" alltoallv(
        outgoing: *const c_void, counts: *const c_int, starts: *const c_int, datatype: Datatype,
        incoming: *mut c_void, their_counts: *const c_int, their_starts: *const c_int, each_type: Datatype,
        comm: Comm);
    c"MPI_Gather" gather(
        mine: *const c_void, count: c_int, datatype: Datatype, all: *mut c_void, each: c_int,
        each_type: Datatype, root: c_int, comm: Comm);
    c"MPI_Scatter" scatter(
        all: *const c_void, each: c_int, each_type: Datatype, mine: *mut c_void, count: c_int,
        datatype: Datatype, root: c_int, comm: Comm);
    c"MPI_Alltoall" alltoall(
        outgoing: *const c_void, count: c_int, datatype: Datatype, incoming: *mut c_void, each: c_int,
        each_type: Datatype, comm: Comm);
    c"MPI_Allgather" allgather(
        mine: *const c_void, count: c_int, datatype: Datatype, all: *mut c_void, each: c_int,
        each_type: Datatype, comm: Comm);
}

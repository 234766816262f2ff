//! The one table of the constants of each ABI, which the tests hold against the real headers.

use std::ffi::{CStr, c_int, c_void};

use comm_backend::Library;
use comm_core::Result;

use super::{Abi, Handle, RawStatus, TEXT_BYTES};

/// What a C expression is worth in one ABI.
#[derive(Clone, Copy, Debug)]
pub enum Value {
    /// This number.
    Number(i64),
    /// The address of this global.
    Address(&'static CStr),
    /// This number or a smaller one.
    AtMost(usize),
}

macro_rules! constants {
    (
        handles { $($handle:ident: $handle_name:literal, $global:literal, $mpich:literal, $standard:literal;)* }
        numbers { $($number:ident: $type:ty = $number_name:literal, $values:expr;)* }
    ) => {
        #[derive(Debug)]
        pub(crate) struct Constants {
            $(pub(crate) $handle: Handle,)*
            $(pub(crate) $number: $type,)*
        }

        impl Constants {
            pub(super) fn resolve(abi: Abi, library: &Library) -> Result<Self> {
                Ok(Self {
                    $($handle: Handle(match abi {
                        Abi::OpenMpi => address(library, $global)?,
                        Abi::Mpich => $mpich,
                        Abi::Standard => $standard,
                    }),)*
                    $($number: $values[abi as usize],)*
                })
            }
        }

        fn table(abi: Abi) -> Vec<(&'static str, Value)> {
            use Value::{Address, Number};
            vec![
                $(($handle_name, [Address($global), Number($mpich), Number($standard)][abi as usize]),)*
                $(($number_name, Number($values[abi as usize])),)*
            ]
        }
    };
}

// The columns are Open MPI, MPICH and the standard ABI.
constants! {
    handles {
        world: "MPI_COMM_WORLD", c"ompi_mpi_comm_world", 0x4400_0000, 0x101;
        alone: "MPI_COMM_SELF", c"ompi_mpi_comm_self", 0x4400_0001, 0x102;
        no_communicator: "MPI_COMM_NULL", c"ompi_mpi_comm_null", 0x0400_0000, 0x100;
        no_request: "MPI_REQUEST_NULL", c"ompi_request_null", 0x2c00_0000, 0x180;
        errors_return: "MPI_ERRORS_RETURN", c"ompi_mpi_errors_return", 0x5400_0001, 0x143;
        byte: "MPI_BYTE", c"ompi_mpi_byte", 0x4c00_010d, 0x247;
        i8: "MPI_INT8_T", c"ompi_mpi_int8_t", 0x4c00_0137, 0x240;
        i16: "MPI_INT16_T", c"ompi_mpi_int16_t", 0x4c00_0238, 0x248;
        i32: "MPI_INT32_T", c"ompi_mpi_int32_t", 0x4c00_0439, 0x250;
        i64: "MPI_INT64_T", c"ompi_mpi_int64_t", 0x4c00_083a, 0x258;
        u8: "MPI_UINT8_T", c"ompi_mpi_uint8_t", 0x4c00_013b, 0x241;
        u16: "MPI_UINT16_T", c"ompi_mpi_uint16_t", 0x4c00_023c, 0x249;
        u32: "MPI_UINT32_T", c"ompi_mpi_uint32_t", 0x4c00_043d, 0x251;
        u64: "MPI_UINT64_T", c"ompi_mpi_uint64_t", 0x4c00_083e, 0x259;
        f32: "MPI_FLOAT", c"ompi_mpi_float", 0x4c00_040a, 0x210;
        f64: "MPI_DOUBLE", c"ompi_mpi_double", 0x4c00_080b, 0x214;
        complex32: "MPI_C_FLOAT_COMPLEX", c"ompi_mpi_c_float_complex", 0x4c00_0840, 0x212;
        complex64: "MPI_C_DOUBLE_COMPLEX", c"ompi_mpi_c_double_complex", 0x4c00_1041, 0x216;
        sum: "MPI_SUM", c"ompi_mpi_op_sum", 0x5800_0003, 0x21;
        product: "MPI_PROD", c"ompi_mpi_op_prod", 0x5800_0004, 0x24;
        min: "MPI_MIN", c"ompi_mpi_op_min", 0x5800_0002, 0x22;
        max: "MPI_MAX", c"ompi_mpi_op_max", 0x5800_0001, 0x23;
        and: "MPI_BAND", c"ompi_mpi_op_band", 0x5800_0006, 0x28;
        or: "MPI_BOR", c"ompi_mpi_op_bor", 0x5800_0008, 0x29;
        xor: "MPI_BXOR", c"ompi_mpi_op_bxor", 0x5800_000a, 0x2a;
    }
    numbers {
        single: c_int = "MPI_THREAD_SINGLE", [0, 0, 0];
        funneled: c_int = "MPI_THREAD_FUNNELED", [1, 1, 1024];
        serialized: c_int = "MPI_THREAD_SERIALIZED", [2, 2, 2048];
        multiple: c_int = "MPI_THREAD_MULTIPLE", [3, 3, 4096];
        any_source: c_int = "MPI_ANY_SOURCE", [-1, -2, -1];
        any_tag: c_int = "MPI_ANY_TAG", [-1, -1, -2];
        tag_limit_key: c_int = "MPI_TAG_UB", [0, 0x6440_0001, 501];
        in_place: isize = "MPI_IN_PLACE", [1, -1, 1];
        no_status: isize = "MPI_STATUS_IGNORE", [0, 1, 0];
        no_memory: c_int = "MPI_ERR_NO_MEM", [39, 34, 39];
        bad_argument: c_int = "MPI_ERR_ARG", [13, 12, 13];
        source_index: usize = "offsetof(MPI_Status, MPI_SOURCE) / sizeof(int)", [0, 2, 0];
        tag_index: usize = "offsetof(MPI_Status, MPI_TAG) / sizeof(int)", [1, 3, 1];
        error_index: usize = "offsetof(MPI_Status, MPI_ERROR) / sizeof(int)", [2, 4, 2];
        status_ints: usize = "sizeof(MPI_Status) / sizeof(int)", [6, 5, 8];
    }
}

/// Everything that this crate takes a header of `abi` to say, as C expressions and their values.
pub fn expectations(abi: Abi) -> Vec<(&'static str, Value)> {
    let handles = [
        "sizeof(MPI_Comm)",
        "sizeof(MPI_Datatype)",
        "sizeof(MPI_Errhandler)",
        "sizeof(MPI_Op)",
        "sizeof(MPI_Request)",
    ];
    let mut all = table(abi);
    all.extend(handles.map(|size| (size, Value::Number(if abi == Abi::Mpich { 4 } else { 8 }))));
    all.extend([
        ("MPI_SUCCESS", Value::Number(0)),
        ("sizeof(MPI_Aint)", Value::Number(size_of::<isize>() as i64)),
        ("sizeof(MPI_Count)", Value::Number(size_of::<i64>() as i64)),
        ("sizeof(MPI_Status)", Value::AtMost(size_of::<RawStatus>())),
        ("_Alignof(MPI_Status)", Value::AtMost(align_of::<RawStatus>())),
        ("MPI_MAX_ERROR_STRING", Value::AtMost(TEXT_BYTES)),
        ("MPI_MAX_LIBRARY_VERSION_STRING", Value::AtMost(TEXT_BYTES)),
    ]);
    all
}

/// The linker may have copied the global into a program that names it. The library then uses that copy,
/// so the lookup goes as the library's own did: through the whole process first.
fn address(library: &Library, name: &CStr) -> Result<usize> {
    // SAFETY: the symbol is data, and only its address is taken.
    unsafe {
        match libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) {
            global if global.is_null() => library.symbol::<*mut c_void>(name).map(|own| own as usize),
            global => Ok(global as usize),
        }
    }
}

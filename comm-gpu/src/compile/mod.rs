//! Compiles device code while the program runs, with NVRTC or hiprtc, whose interfaces are alike.

mod cache;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use comm_backend::Library;
use comm_core::{BackendErrorKind, Error, Result};

use crate::kernels::HEADER;

type Program = *mut c_void;
type Texts = *const *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Program, *mut c_char) -> c_int;

/// What tells the two compilers apart.
struct Dialect {
    name: &'static str,
    /// What each symbol starts with.
    prefix: &'static str,
    /// The call that gives machine code.
    code: &'static str,
}

pub(crate) struct Compiler {
    dialect: &'static Dialect,
    library: Library,
}

impl Compiler {
    /// NVIDIA's, which is part of the toolkit and not of the driver.
    #[cfg(feature = "cuda")]
    pub(crate) fn nvrtc(choice: Option<&Path>, support: crate::nvidia::CudaSupport) -> Result<Self> {
        let search = crate::nvidia::NVRTC.search(choice, support);
        let library = search.require("a kernel came without PTX and must be compiled")?;
        Ok(Self { dialect: &Dialect { name: "NVRTC", prefix: "nvrtc", code: "GetCUBIN" }, library })
    }

    /// AMD's, of the same release as the `runtime`. HIP 5 and 6 have it inside that, and HIP 7 beside it.
    #[cfg(feature = "hip")]
    pub(crate) fn hiprtc(runtime: &Path, major: i32) -> Result<Self> {
        use comm_backend::Wanted;

        static WANTED: Wanted = Wanted {
            name: "hiprtc",
            setting: "UNICOMM_LIBHIP",
            sonames: &[],
            bare_name: "libhiprtc.so",
            required: &[c"hiprtcCompileProgram"],
            elsewhere: Vec::new,
        };
        let mut search = WANTED.search(Some(runtime));
        if search.found.is_none() {
            let inside = search.attempts;
            search = WANTED.search(Some(&runtime.with_file_name(format!("libhiprtc.so.{major}"))));
            search.attempts.splice(..0, inside);
        }
        let library = search.require("kernels for AMD GPUs are compiled at run time")?;
        Ok(Self { dialect: &Dialect { name: "hiprtc", prefix: "hiprtc", code: "GetCode" }, library })
    }

    /// Machine code for `architecture`, from the user's cache if it is there. `source` may include `unicomm.h`.
    pub(crate) fn compile(&self, architecture: &str, source: &str) -> Result<Vec<u8>> {
        self.compile_cached(cache::directory().as_deref(), architecture, source)
    }

    fn compile_cached(&self, directory: Option<&Path>, architecture: &str, source: &str) -> Result<Vec<u8>> {
        let options = ["-std=c++17".to_owned(), format!("--gpu-architecture={architecture}")];
        // The file's name has the compiler's version, and its size and date tell builds of that apart.
        let file = self.library.path();
        let build =
            format!("{file:?} {:?}", file.metadata().ok().map(|about| (about.len(), about.modified().ok())));
        let key = [&build, &options.join(" "), HEADER, source];
        cache::get_or_make(directory, &key, || self.run(&options, source))
    }

    fn run(&self, options: &[String], source: &str) -> Result<Vec<u8>> {
        let text = |text: &str| {
            CString::new(text).map_err(|_| Error::invalid("load_module", "the source holds a zero byte"))
        };
        let (source, header) = (text(source)?, text(HEADER)?);
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the types are those of nvrtc.h and hiprtc.h. Each text outlives the program, which is
        // destroyed once, after its last use.
        unsafe {
            let create: unsafe extern "C" fn(
                *mut Program,
                *const c_char,
                *const c_char,
                c_int,
                Texts,
                Texts,
            ) -> c_int = self.symbol("CreateProgram")?;
            let compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int =
                self.symbol("CompileProgram")?;
            let destroy: unsafe extern "C" fn(*mut Program) -> c_int = self.symbol("DestroyProgram")?;

            let (mut program, name) = (null_mut(), c"unicomm.h".as_ptr());
            let status =
                create(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 1, &header.as_ptr(), &name);
            self.check("CreateProgram", status)?;
            let code = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
                0 => self.fetch(program, self.dialect.code),
                status => {
                    let log = self.fetch(program, "GetProgramLog").unwrap_or_default();
                    let log = String::from_utf8_lossy(&log);
                    let (name, log) = (self.dialect.name, log.trim_end_matches(['\0', '\n']));
                    let detail = format!("{name} could not compile a kernel with {options:?}:\n{log}");
                    Err(Error::backend(name, BackendErrorKind::InvalidArgument, status, detail))
                }
            };
            destroy(&mut program);
            code
        }
    }

    /// Asks for a size, and then for as many bytes.
    ///
    /// # Safety
    /// `program` is alive, and `call` is one of the calls that work so.
    unsafe fn fetch(&self, program: Program, call: &str) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the buffer has room for a final zero, whether or not the size counts it.
        unsafe {
            self.check(call, self.symbol::<Size>(&format!("{call}Size"))?(program, &mut len))?;
            let mut bytes = vec![0; len + 1];
            self.check(call, self.symbol::<Fetch>(call)?(program, bytes.as_mut_ptr().cast()))?;
            bytes.truncate(len);
            Ok(bytes)
        }
    }

    /// # Safety
    /// `T` is the type of the call.
    unsafe fn symbol<T: Copy>(&self, call: &str) -> Result<T> {
        let name = format!("{}{call}\0", self.dialect.prefix);
        // SAFETY: the caller vouches for the type.
        unsafe { self.library.symbol(CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or_default()) }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        let Dialect { name, prefix, .. } = *self.dialect;
        let detail = || format!("{prefix}{call} failed with status {status}");
        if status == 0 {
            Ok(())
        } else {
            Err(Error::backend(name, BackendErrorKind::Other, status, detail()))
        }
    }
}

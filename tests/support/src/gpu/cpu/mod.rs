//! Builds all of the project's device code for the CPU, as a shared library with this entry:
//!
//! `int unicomm_cpu_launch(const char *name, unsigned blocks, unsigned threads, const void *argument)`
//!
//! It runs a kernel with a thread for each GPU thread, so keep the grid small. It is re-entrant, and gives
//! 0 when the kernel has ended, or 1 if there is none of that name. Beside it,
//! `size_t unicomm_cpu_argument_bytes(const char *name)` gives the size of a kernel's parameter, or 0.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use comm_gpu::internal::kernels::{HEADER, SOURCE};

const PROGRAMS: [&str; 4] = [
    SOURCE,
    include_str!("../../../../../comm-gpu/tests/kernels/header.cu"),
    include_str!("../../../../../comm-gpu/benches/gpu/header.cu"),
    include_str!("../../../../../examples/gpu_heat/relax.cu"),
];

/// The library's path. Without a C++ compiler, this says that the test was skipped.
pub fn library() -> Option<&'static Path> {
    static BUILT: OnceLock<Option<PathBuf>> = OnceLock::new();
    BUILT.get_or_init(|| build(&entry())).as_deref()
}

fn entry() -> String {
    let declarations = PROGRAMS.iter().flat_map(|program| program.split("UNICOMM_KERNEL void ").skip(1));
    let names = declarations.map(|rest| format!("KERNEL({})", rest.split('(').next().unwrap()));
    let list = format!("#define KERNELS {}\n", names.collect::<String>());
    PROGRAMS.join("#line 1\n") + &list + include_str!("entry.h")
}

/// Compiles `program` after the header, into the test program's folder, unless that has been done. Panics
/// if it does not compile.
pub fn build(program: &str) -> Option<PathBuf> {
    let text = [include_str!("platform.h"), HEADER, &program.replace("#include \"unicomm.h\"", "")].concat();
    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let library = env::current_exe().unwrap().with_file_name(format!("kernels-{:x}.so", hasher.finish()));
    if library.exists() {
        return Some(library);
    }
    // Other processes may be building the same.
    let [source, draft] =
        ["cpp", "draft"].map(|end| library.with_extension(format!("{}.{end}", std::process::id())));
    fs::write(&source, text).unwrap();
    let mut compiler = Command::new(env::var_os("CXX").unwrap_or_else(|| "c++".into()));
    // A GPU faults on an access that is not aligned, where the CPU would let it pass.
    compiler.args(["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fno-strict-aliasing"]);
    compiler.args(["-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", "-o"]).arg(&draft).arg(&source);
    let is_required = ["XTASK_NO_SKIP", "UNICOMM_TEST_NO_SKIP"].map(env::var_os) != [None, None];
    let output = match compiler.output() {
        Err(error) if error.kind() == ErrorKind::NotFound && !is_required => {
            _ = writeln!(std::io::stderr(), "skipped: running kernels on the CPU needs a C++ compiler");
            return None;
        }
        output => output.expect("the C++ compiler should start"),
    };
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::rename(draft, &library).unwrap();
    fs::remove_file(source).unwrap();
    Some(library)
}

//! What the tests against the vendors' real headers and libraries share.

use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Rust's names for C's types.
const TYPES: &str = "
#include <stddef.h>
#include <stdint.h>
typedef int c_int; typedef unsigned c_uint; typedef char c_char; typedef void c_void; typedef float f32;
typedef unsigned long long c_ulonglong;
typedef size_t usize; typedef uint8_t u8; typedef uint32_t u32; typedef uint64_t u64;
";

/// The path that `cargo xtask gpu-check` gives in a variable. Without it, this says that the test was skipped.
pub fn named(variable: &str) -> Option<PathBuf> {
    let path = env::var_os(variable).map(PathBuf::from);
    if path.is_none() {
        assert!(env::var_os("XTASK_NO_SKIP").is_none(), "{variable} is not set");
        _ = writeln!(
            std::io::stderr(),
            "skipped: it needs a vendor's files; run `cargo xtask gpu-check --full`"
        );
    }
    path
}

/// Checks that a library defines each symbol, without loading it: it may need a later system than this.
pub fn assert_exported(library: &Path, symbols: impl IntoIterator<Item = impl AsRef<str>>) {
    let mut command = Command::new("nm");
    command.args(["--dynamic", "--defined-only", "--format=just-symbols", "--without-symbol-versions"]);
    let listing = command.arg(library).output().expect("nm should start").stdout;
    let listing = String::from_utf8_lossy(&listing);
    for symbol in symbols {
        let symbol = symbol.as_ref();
        assert!(listing.lines().any(|line| line == symbol), "{} lacks {symbol}", library.display());
    }
}

/// The condition that a C function has a type, which is given in Rust's words.
pub fn has_type(function: &str, result: &str, parameters: &[&str]) -> String {
    let parameters: Vec<_> = parameters.iter().map(|parameter| in_c(parameter)).collect();
    let parameters = if parameters.is_empty() { "void".to_owned() } else { parameters.join(", ") };
    format!("__builtin_types_compatible_p(__typeof__({function}), {}({parameters}))", in_c(result))
}

fn in_c(rust: &str) -> String {
    match (rust.strip_prefix("*mut "), rust.strip_prefix("*const ")) {
        (Some(target), _) => format!("{}*", in_c(target)),
        (_, Some(target)) => format!("{} const*", in_c(target)),
        _ => rust.to_owned(),
    }
}

/// The conditions that C's types are as large as Rust's of the same names.
#[macro_export]
macro_rules! sizes {
    ($($type:ident),*) => { [$(format!("sizeof({}) == {}", stringify!($type), size_of::<$type>())),*] };
}
pub use crate::sizes;

/// Has the C compiler prove each condition after the `prelude`.
pub fn prove(include: &Path, prelude: &str, conditions: &[String]) {
    let proofs = conditions.iter().map(|condition| format!("_Static_assert({condition}, {condition:?});\n"));
    let text = format!("{TYPES}{prelude}\n{}", proofs.collect::<String>());
    let mut command = Command::new("cc");
    command.args(["-fsyntax-only", "-w", "-xc", "-", "-I"]).arg(include);
    let mut compiler = command.stdin(Stdio::piped()).spawn().expect("the C compiler should start");
    compiler.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(
        compiler.wait().unwrap().success(),
        "the bindings differ from the headers in {}",
        include.display()
    );
}

//! The headers compile without a warning in every dialect. The C programs beside this file run in `cluster-test`.

use std::io::Write;
use std::process::{Command, Stdio};

fn compile(compiler: &str, language: &str, standard: &str, source: &str) -> Result<(), String> {
    let mut command = Command::new(compiler);
    command.args(["-fsyntax-only", "-Wall", "-Wextra", "-pedantic", "-Werror", "-x", language, "-"]);
    command.arg(format!("-std={standard}")).arg(concat!("-I", env!("OUT_DIR"), "/include"));
    let child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.unwrap_or_else(|cause| panic!("could not start {compiler}: {cause}"));
    child.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn the_headers_suit_every_dialect() {
    let source = "#include <mpp/shmem.h>\n#include <shmemx.h>\n#include <pshmem.h>\n\
                  shmem_team_t team = SHMEM_TEAM_WORLD; shmem_ctx_t context = SHMEM_CTX_DEFAULT;\n";
    for standard in ["c89", "c99", "c11", "c17"] {
        compile("cc", "c", standard, source).unwrap_or_else(|complaint| panic!("{standard}: {complaint}"));
    }
    if Command::new("c++").arg("--version").output().is_err() {
        return eprintln!("skipped C++: there is no c++ on PATH");
    }
    for standard in ["c++11", "c++17"] {
        compile("c++", "c++", standard, source).unwrap_or_else(|complaint| panic!("{standard}: {complaint}"));
    }
}

#[test]
fn a_generic_form_takes_only_the_types_of_its_family() {
    let add_to = |kind: &str| {
        let source = format!("#include <shmem.h>\nvoid f({kind} *x) {{ shmem_atomic_add(x, 1, 0); }}\n");
        compile("cc", "c", "c11", &source)
    };
    assert_eq!(add_to("size_t"), Ok(()));
    assert!(add_to("double").is_err());
}

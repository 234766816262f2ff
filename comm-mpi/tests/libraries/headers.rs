//! Holds the crate's constants, layouts and prototypes against real copies of mpi.h.

use std::fmt::Write;
use std::process::Command;
use std::{env, fs};

use comm_mpi::Abi;
use comm_mpi::internal::{PROTOTYPES, Value, expectations};

/// `CLUSTER_TEST_MPICC` names the one wrapper to use. Without it, those on `PATH` are used.
#[test]
fn agree_with_the_tables() {
    let chosen = env::var("CLUSTER_TEST_MPICC").ok();
    let wrappers = match &chosen {
        Some(wrapper) => vec![wrapper.as_str()],
        None => vec!["mpicc.openmpi", "mpicc.mpich", "mpicc"],
    };
    let directory = tempfile::tempdir().unwrap();
    let (source, program) = (directory.path().join("check.c"), directory.path().join("check"));
    fs::write(&source, checks()).unwrap();
    for wrapper in wrappers {
        // A wrapper may be installed without its headers, or its compiler.
        let probe = directory.path().join("probe.c");
        fs::write(&probe, "#include <mpi.h>\n").unwrap();
        let works =
            Command::new(wrapper).arg("-E").arg(probe).output().is_ok_and(|output| output.status.success());
        if !works && chosen.is_none() {
            crate::skip(&format!("{wrapper} is not installed with its mpi.h"));
            continue;
        }
        let built = Command::new(wrapper).arg(&source).arg("-o").arg(&program).output().unwrap();
        assert!(built.status.success(), "{wrapper}: {}", String::from_utf8_lossy(&built.stderr));
        let ran = Command::new(&program).output().unwrap();
        let (report, complaint) =
            (String::from_utf8_lossy(&ran.stdout), String::from_utf8_lossy(&ran.stderr));
        assert!(ran.status.success(), "{wrapper}: {report}{complaint}");
        println!("\n{report}");
    }
}

/// A C program that picks the table by the header's own macros, and fails if an entry is wrong.
fn checks() -> String {
    let mut text = String::from(
        "#include <mpi.h>\n#include <stddef.h>\n#include <stdint.h>\n#include <stdio.h>\n\
         #define CHECK(fact) if (!(fact)) { printf(\"false: %s\\n\", #fact); wrong++; }\n\
         int main(void) {\nint wrong = 0;\n",
    );
    let sections = [
        ("#if defined(MPI_ABI_VERSION) && MPI_ABI_VERSION >= 1", Abi::Standard),
        ("#elif defined(OPEN_MPI)", Abi::OpenMpi),
        ("#else", Abi::Mpich),
    ];
    for (condition, abi) in sections {
        _ = writeln!(text, "{condition}\nconst char *abi = \"{abi}\";");
        for (expression, value) in expectations(abi) {
            let relation = match value {
                Value::Number(number) => format!("== {number}"),
                Value::Address(global) => format!("== (intptr_t)&{}", global.to_str().unwrap()),
                Value::AtMost(limit) => format!("<= {limit}"),
            };
            _ = writeln!(text, "CHECK((intptr_t)({expression}) {relation})");
        }
    }
    text += "#endif\n";
    for (name, arguments) in PROTOTYPES {
        let list: Vec<_> = arguments.iter().map(|rust| in_c(rust)).collect();
        let list = if list.is_empty() { "void".to_owned() } else { list.join(", ") };
        _ = writeln!(
            text,
            "CHECK(__builtin_types_compatible_p(__typeof__({}), int({list})))",
            name.to_str().unwrap()
        );
    }
    text + "if (!wrong) printf(\"the header has the %s ABI\\n\", abi);\nreturn wrong != 0;\n}\n"
}

fn in_c(rust: &str) -> String {
    let rust = rust.trim();
    if let Some(pointer) = rust.strip_prefix('*') {
        let (kind, target) = pointer.trim().split_once(char::is_whitespace).unwrap();
        return format!("{} {}*", in_c(target), if kind == "const" { "const" } else { "" });
    }
    match rust {
        "UserFunction" => "MPI_User_function *".to_owned(),
        "CopyFunction" => "MPI_Comm_copy_attr_function *".to_owned(),
        "DeleteFunction" => "MPI_Comm_delete_attr_function *".to_owned(),
        _ => rust.strip_prefix("c_").map_or_else(|| format!("MPI_{rust}"), str::to_owned),
    }
}

//! Holds every constant, field and prototype against the headers of the installed UCX.

use std::fmt::Write as _;
use std::io::Write as _;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

use super::types::{CALLBACKS, CONSTANTS, FIELDS, STATUSES};
use super::{PROTOTYPES, ucs_status_t};

/// `CLUSTER_TEST_UCX` names the prefix of an installation, which must then have headers.
#[test]
fn agree_with_the_bindings() {
    let prefix = env::var_os("CLUSTER_TEST_UCX").map(PathBuf::from);
    let directory = tempfile::tempdir().unwrap();
    let compile = |facts: &[String]| {
        let mut text = "#include <ucp/api/ucp.h>\n#include <ucs/debug/log_def.h>\n".to_owned();
        facts.iter().for_each(|fact| _ = writeln!(text, "_Static_assert({fact}, \"{fact}\");"));
        let source = directory.path().join("check.c");
        fs::write(&source, text).unwrap();
        let mut command = Command::new("cc");
        if let Some(prefix) = &prefix {
            assert!(prefix.join("include/ucp/api/ucp.h").is_file(), "{} has no ucp.h", prefix.display());
            command.arg("-I").arg(prefix.join("include"));
        }
        let output = command.arg("-fsyntax-only").arg(source).output().map_err(|error| error.to_string())?;
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into_owned())
        }
    };
    if prefix.is_none() && compile(&[]).is_err() {
        assert!(env::var_os("UNICOMM_TEST_NO_SKIP").is_none(), "the headers of UCX are not installed");
        // This goes past the harness, which hides what a passing test prints.
        _ = writeln!(io::stderr(), "skipped: there is no C compiler with the headers of UCX");
        return;
    }
    compile(&facts()).unwrap_or_else(|complaint| panic!("{complaint}"));
    assert!(compile(&["UCS_OK == 1".to_owned()]).is_err());
}

fn facts() -> Vec<String> {
    let mut facts = vec![format!("sizeof(ucs_status_t) == {}", size_of::<ucs_status_t>())];
    facts.extend(
        ["ucs_log_level_t", "ucs_log_func_rc_t"].map(|name| format!("sizeof({name}) == sizeof(int)")),
    );
    facts.extend(CONSTANTS.iter().chain(STATUSES).map(|(name, value)| format!("{name} == {value}")));
    facts.extend(FIELDS.iter().map(|(name, field, offset, size)| {
        format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}")
    }));
    let same = |item: String, arguments: &[&str], result| {
        let arguments: Vec<_> = arguments.iter().map(|rust| in_c(rust)).collect();
        format!(
            "__builtin_types_compatible_p(__typeof__({item}), {}({}))",
            in_c(result),
            arguments.join(", ")
        )
    };
    facts
        .extend(PROTOTYPES.iter().map(|&(name, arguments, result)| same(name.to_owned(), arguments, result)));
    facts.extend(
        CALLBACKS.iter().map(|&(name, arguments, result)| same(format!("*({name})0"), arguments, result)),
    );
    facts
}

fn in_c(rust: &str) -> String {
    match rust.trim().strip_prefix('*').map(|pointer| pointer.trim().split_once(char::is_whitespace).unwrap())
    {
        Some(("const", target)) => format!("{} const *", in_c(target)),
        Some((_, target)) => format!("{} *", in_c(target)),
        None => match rust.trim() {
            "" => "void",
            "u64" => "uint64_t",
            "c_uint" => "unsigned",
            name => name.strip_prefix("c_").unwrap_or(name),
        }
        .to_owned(),
    }
}

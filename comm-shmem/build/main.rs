//! Makes the headers and the exported functions from the table in `api.txt`.

mod exports;
mod headers;
mod table;

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build");
    let table = table::Table::parse(include_str!("../api.txt"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("exports.rs"), exports::write(&table))?;

    let include = out.join("include");
    fs::create_dir_all(include.join("mpp"))?;
    let extensions =
        "/* The standard requires this header. unicomm has no extensions. */\n#include <shmem.h>\n";
    let files = [
        ("shmem.h", headers::shmem(&table)),
        ("pshmem.h", headers::pshmem(&table)),
        ("shmemx.h", extensions.replace("<shmem.h>", "\"shmem.h\"")),
    ];
    for (name, text) in files {
        fs::write(include.join(name), text)?;
        fs::write(include.join("mpp").join(name), format!("#include \"../{name}\"\n"))?;
    }
    Ok(())
}

//! Builds the programs with cargo, the `mpi` crate's once for each library.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::peers::{Installation, Peer};
use crate::program::Program;

pub(super) fn with_unicomm(directory: &Path) -> Result<Program> {
    eprintln!("compare: building the programs with unicomm");
    let mut program = Program::unicomm()?;
    program.executable = build(&mut cargo("with-unicomm"), directory.join(program.name))?;
    Ok(program)
}

pub(super) fn with_rsmpi(peer: Peer, installation: &Installation, directory: &Path) -> Result<Program> {
    eprintln!("compare: building the programs with {}", installation.compiler.display());
    let mut command = cargo("with-rsmpi");
    command.args(["--no-default-features", "--features=rsmpi"]).env("MPICC", &installation.compiler);
    // mpi-sys does not notice that MPICC has changed. Cargo keeps a build for each profile, so this setting,
    // which does nothing else to a crate of declarations, gives each library its own and shares the rest.
    let library = (&installation.compiler, &installation.version);
    let units = 1 + BuildHasherDefault::<DefaultHasher>::new().hash_one(library) % 1_000_000;
    for profile in ["dev", "release"] {
        command.arg(format!("--config=profile.{profile}.package.mpi-sys.codegen-units={units}"));
    }
    // conda's wrappers name a compiler that does not come with them, and its libraries need an rpath.
    let compiler = env::var_os("CC").unwrap_or_else(|| "cc".into());
    command.envs(["OMPI_CC", "MPICH_CC"].map(|variable| (variable, &compiler)));
    if let Some(bin) = installation.compiler.parent() {
        command.arg("--").arg(format!("-Clink-arg=-Wl,-rpath,{}", bin.with_file_name("lib").display()));
    }
    let executable = build(&mut command, directory.join(peer.name())).context(
        "the mpi crate needs libclang, as in Debian's libclang-dev; `--peers` alone leaves it out",
    )?;
    Ok(Program::of_peer(peer, installation, executable))
}

/// Builds as this program was built.
fn cargo(program: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.args(["rustc", "--quiet", "--package=programs", "--message-format=json-render-diagnostics"]);
    command.args(["--bin", program]).args((!cfg!(debug_assertions)).then_some("--release"));
    command.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
    command
}

/// Copies the executable to `path`, since the next build takes its place.
fn build(cargo: &mut Command, path: PathBuf) -> Result<PathBuf> {
    let output = cargo.output().context("could not start cargo")?;
    ensure!(output.status.success(), "{cargo:?} ended with {}", output.status);
    let mut messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().map_while(Result::ok);
    let built = messages.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    fs::copy(built.context("cargo built no executable")?, &path)?;
    Ok(path)
}

//! Installs the OpenSHMEM libraries, their headers and the commands, as a tree that can be moved.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{self, stdout};
use crate::workspace;

pub(crate) const BUILD: [&str; 4] = ["build", "--locked", "--package=comm-shmem", "--package=comm-cli"];

pub(crate) const STATIC: &str = "libunicomm_shmem.a";
pub(crate) const SHARED: &str = "libunicomm_shmem.so";
/// Programs record this name, so it changes only if they would break.
const SONAME: &str = "libunicomm_shmem.so.1";

/// What the standard's names start with, in the profiling interface too.
const STANDARD_NAMES: [&str; 8] =
    ["shmem_*", "start_pes", "_my_pe", "_num_pes", "shmalloc", "shmemalign", "shrealloc", "shfree"];

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// The directory that gets bin/, include/ and lib/.
    #[arg(long, value_name = "DIR")]
    prefix: PathBuf,
    /// Install builds that are not optimized.
    #[arg(long)]
    debug: bool,
}

/// What cargo has built.
pub(crate) struct Parts {
    archive: PathBuf,
    headers: PathBuf,
    unicomm: PathBuf,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let prefix = std::path::absolute(&arguments.prefix).context("--prefix needs a directory")?;
    fs::create_dir_all(&prefix).with_context(|| format!("could not make {}", prefix.display()))?;
    let mut cargo = process::cargo(BUILD);
    cargo.arg("--message-format=json-render-diagnostics").args((!arguments.debug).then_some("--release"));
    let messages = stdout(cargo.stderr(Stdio::inherit())).ok().context("the libraries do not build")?;
    let messages = Vec::from_iter(messages.lines().filter_map(|line| serde_json::from_str(line).ok()));
    Parts::among(&messages)?.install(&prefix)?;
    eprintln!("Installed in {0}. Put {0}/bin on PATH.", prefix.display());
    Ok(())
}

impl Parts {
    /// Finds them in cargo's messages.
    pub(crate) fn among(messages: &[Value]) -> Result<Self> {
        let find = |what: &str, read: &dyn Fn(&Value) -> Option<&str>| {
            messages
                .iter()
                .find_map(read)
                .map(PathBuf::from)
                .with_context(|| format!("cargo built no {what}"))
        };
        let is = |message: &Value, kind: &str, name: &str| {
            message["target"]["kind"][0] == kind
                && message["target"]["name"] == name
                && message["profile"]["test"] == false
        };
        let generated = find("shmem.h", &|message| {
            message["package_id"].as_str()?.contains("/comm-shmem#").then(|| message["out_dir"].as_str())?
        })?;
        Ok(Self {
            archive: find("comm-shmem", &|it| {
                it["filenames"][0].as_str().filter(|_| is(it, "staticlib", "comm_shmem"))
            })?,
            headers: generated.join("include"),
            unicomm: find("unicomm", &|it| it["executable"].as_str().filter(|_| is(it, "bin", "unicomm")))?,
        })
    }

    pub(crate) fn install(&self, prefix: &Path) -> Result<()> {
        self.write_tree(prefix).with_context(|| format!("could not install in {}", prefix.display()))
    }

    fn write_tree(&self, prefix: &Path) -> Result<()> {
        for directory in ["bin", "include/mpp", "lib/pkgconfig"] {
            fs::create_dir_all(prefix.join(directory))?;
        }
        // A file is replaced and not overwritten, since a job may be running from it.
        let staging = tempfile::tempdir_in(prefix)?;
        let staged = staging.path().join("file");
        let write = |name: &str, bytes: &[u8], mode: u32| {
            fs::write(&staged, bytes)?;
            fs::set_permissions(&staged, Permissions::from_mode(mode))?;
            fs::rename(&staged, prefix.join(name))
        };
        self.link(staging.path())?;
        write(&format!("lib/{STATIC}"), &fs::read(staging.path().join(STATIC))?, 0o644)?;
        write(&format!("lib/{SONAME}"), &fs::read(staging.path().join(SONAME))?, 0o755)?;
        symlink(SONAME, &staged)?;
        fs::rename(&staged, prefix.join("lib").join(SHARED))?;

        for header in
            ["shmem.h", "shmemx.h", "pshmem.h"].into_iter().flat_map(|it| [it.into(), format!("mpp/{it}")])
        {
            write(&format!("include/{header}"), &fs::read(self.headers.join(&header))?, 0o644)?;
        }
        let source = |name: &str| fs::read_to_string(workspace::root().join("comm-shmem/dist").join(name));
        let description = source("unicomm-shmem.pc")?.replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        write("lib/pkgconfig/unicomm-shmem.pc", description.as_bytes(), 0o644)?;
        for (name, script) in [("oshcc", "oshcc"), ("oshc++", "oshcc"), ("oshrun", "oshrun")] {
            write(&format!("bin/{name}"), source(script)?.as_bytes(), 0o755)?;
        }
        Ok(write("bin/unicomm", &fs::read(&self.unicomm)?, 0o755)?)
    }

    /// Makes both libraries from one object, in which only the standard's names are global. So they can be
    /// linked beside any other Rust code. Cargo's own shared library could not export the weak aliases.
    fn link(&self, directory: &Path) -> Result<()> {
        let run = |line: &str, more: &[&Path]| {
            let mut words = line.split_whitespace();
            let mut command = Command::new(words.next().unwrap_or_default());
            stdout(command.args(words).args(more).current_dir(directory)).map(drop)
        };
        ensure!(process::find("objcopy").is_some(), "this needs ld, objcopy and ar; install binutils");
        let names =
            Vec::from_iter(STANDARD_NAMES.iter().flat_map(|name| [name.to_string(), format!("p{name}")]));
        fs::write(directory.join("names"), names.join("\n") + "\n")?;
        // One name draws in the part of the archive that has them all.
        run("ld -r --force-group-allocation -u pshmem_init -o shmem.o", &[&self.archive])?;
        run("objcopy -R .llvmbc -R .llvmcmd --wildcard --keep-global-symbols=names shmem.o", &[])?;
        // Both start before all constructors, since one of those may start a thread, after which the library
        // could no longer move the program's variables.
        let flags = format!("-Wl,-soname,{SONAME},--gc-sections,--no-undefined,-z,nodelete,-z,relro,-z,now");
        run(&format!("cc -shared -o {SONAME} shmem.o {flags},-z,initfirst -pthread -ldl -lrt -lm"), &[])?;
        run("objcopy --rename-section .init_array.00099=.preinit_array shmem.o", &[])?;
        run(&format!("ar rcsD {STATIC} shmem.o"), &[])
    }
}

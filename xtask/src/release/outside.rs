//! Does what a new user does, outside the checkout: builds the manual's first program and the command, and runs a job.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::manifests::{Manifests, VERSION};
use crate::process::{self, cargo};
use crate::{python, workspace};

/// One directory for both checks, so that they share the builds of other people's crates.
pub(crate) struct Outside(TempDir);

impl Outside {
    pub(crate) fn new() -> Result<Self> {
        tempfile::tempdir().map(Self).context("could not make a temporary directory")
    }

    /// With the archives that `cargo package` makes of the working tree.
    pub(crate) fn use_packages(&self) -> Result<()> {
        let manifests = Manifests::read()?;
        // The build below verifies them, once for all.
        let mut package = cargo(["package", "--locked", "--quiet", "--allow-dirty", "--no-verify"]);
        process::run(package.args(manifests.selection()))?;

        let folder = self.path("packages");
        fs::create_dir(&folder)?;
        let mut manifest = format!(
            "[workspace]\nmembers = ['comm-cli-{VERSION}', 'comm-shmem-{VERSION}']\nresolver = '3'\n\n[patch.crates-io]\n"
        );
        for name in manifests.crates.keys() {
            let stem = format!("{name}-{VERSION}");
            let archive = manifests.target.join(format!("package/{stem}.crate"));
            process::run(Command::new("tar").arg("-xzf").arg(archive).current_dir(&folder))?;
            for file in ["LICENSE-APACHE", "LICENSE-MIT", "README.md"] {
                ensure!(folder.join(&stem).join(file).is_file(), "the package {name} lacks {file}");
            }
            if !matches!(name.as_str(), "comm-cli" | "comm-shmem") {
                manifest += &format!("{name} = {{ path = '{stem}' }}\n");
            }
        }
        let header = folder.join(format!("comm-gpu-{VERSION}/include/unicomm.h"));
        ensure!(header.is_file(), "the package comm-gpu lacks the header that users' kernels include");
        fs::write(folder.join("Cargo.toml"), manifest)?;
        fs::copy(workspace::root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

        self.new_program("packages")?;
        let app = folder.join("app/Cargo.toml");
        let features = "['blas', 'bytes', 'cuda', 'hip']";
        let dependency = format!("unicomm = {{ version = '{VERSION}', features = {features} }}\n");
        fs::write(&app, fs::read_to_string(&app)? + &dependency)?;
        self.cargo("packages", &["build", "--workspace"])?;
        self.run_job(&self.path("target/debug/unicomm"), &[self.path("target/debug/app")])
    }

    /// With the last commit, by a git URL.
    pub(crate) fn use_git(&self) -> Result<()> {
        let url = self.clone_as("unicomm.git")?;
        self.new_program("")?;
        self.cargo("app", &["add", "--git", &url, "unicomm"])?;
        self.cargo("app", &["build"])?;
        self.cargo("", &["install", "--debug", "--locked", "--root=installed", "--git", &url, "comm-cli"])?;
        self.run_job(&self.path("installed/bin/unicomm"), &[self.path("target/debug/app")])
    }

    /// The README's Python program, in a new virtual environment, with the last commit by a git URL.
    pub(crate) fn use_pip(&self) -> Result<()> {
        let url = format!("git+{}", self.clone_as("python.git")?);
        process::run(Command::new("python3").args(["-m", "venv"]).arg(self.path("venv")))?;
        let mut pip = Command::new(self.path("venv/bin/pip"));
        process::run(self.configure(&mut pip, "").args(["install", "--quiet", python::UNOPTIMIZED, &url]))?;
        let page = fs::read_to_string(workspace::root().join("README.md"))?;
        let program = page.split("```").find_map(|block| block.strip_prefix("python\n"));
        fs::write(self.path("app.py"), program.context("the README has no Python program")?)?;
        self.run_job(&self.path("venv/bin/unicomm"), &[self.path("venv/bin/python"), self.path("app.py")])
    }

    /// Returns its URL.
    fn clone_as(&self, name: &str) -> Result<String> {
        // A bare clone has a branch at HEAD even where the checkout has none.
        process::run(Command::new("git").args(["clone", "--quiet", "--bare", "."]).arg(self.path(name)))?;
        Ok(format!("file://{}", self.path(name).display()))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn cargo(&self, folder: &str, arguments: &[&str]) -> Result<()> {
        process::run(self.configure(cargo(arguments.iter().copied()).arg("--quiet"), folder))
    }

    fn configure<'a>(&self, command: &'a mut Command, folder: &str) -> &'a mut Command {
        command.current_dir(self.path(folder)).env("CARGO_TARGET_DIR", self.path("target"));
        command.envs([("CARGO_INCREMENTAL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "false")])
    }

    /// Makes the crate `app` in `folder`.
    fn new_program(&self, folder: &str) -> Result<()> {
        let page = fs::read_to_string(workspace::root().join("docs/getting-started.md"))?;
        let program = page.split("```").find_map(|block| block.strip_prefix("rust\n"));
        self.cargo(folder, &["new", "--vcs=none", "app"])?;
        Ok(fs::write(
            self.path(folder).join("app/src/main.rs"),
            program.context("the manual has no program")?,
        )?)
    }

    fn run_job(&self, unicomm: &Path, app: &[PathBuf]) -> Result<()> {
        for command in [
            Command::new(&app[0]).args(&app[1..]).env("UNICOMM_RANKS", "4"),
            Command::new(unicomm).args(["run", "-n", "4"]).args(app),
        ] {
            let output = process::stdout_within(command.current_dir(self.0.path()), Duration::from_secs(60))?;
            let expected = "the numbers of 4 ranks add up to 6\n";
            ensure!(output == expected, "`{}` printed {output:?}", process::describe(command));
        }
        Ok(())
    }
}

//! Shows that each check can fail: runs it on a copy of the checkout that has a fault for it.
//!
//! All faults are planted at once, so that the copy is built once. A check must fail in the words of its own.

mod faults;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::faults::{FAULTS, Fault};
use super::Arguments;
use crate::steps::{self, Step};
use crate::{process, workspace};

pub(super) fn run(always: &[Step<'_>], extra: &[Step<'_>], arguments: &Arguments) -> Result<()> {
    let copy = tempfile::tempdir()?;
    copy_checkout(copy.path())?;
    for fault in FAULTS {
        fs::write(copy.path().join(fault.file), fault.planted_in(copy.path())?)?;
    }
    let trial = |&(name, _): &Step<'_>| {
        let copy = copy.path();
        (name, move || must_fail(name, copy))
    };
    let trials: Vec<_> = always.iter().chain(extra).map(trial).collect();
    let trials: Vec<Step<'_>> = trials.iter().map(|(name, trial)| (*name, trial as _)).collect();
    let (always, extra) = trials.split_at(always.len());
    steps::run(always, extra, arguments.full, &arguments.checks)
}

/// The files keep their dates and come with what has been built, so that cargo builds only what has changed.
fn copy_checkout(to: &Path) -> Result<()> {
    let mut git = Command::new("git");
    let listing =
        process::stdout(git.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]))?;
    let files = listing.split_terminator('\0').filter(|file| workspace::root().join(file).exists());
    process::stdout(Command::new("cp").args(["--archive", "--parents", "--"]).args(files).arg(to))?;

    let (program, target) = (env::current_exe()?, to.join("target/debug"));
    fs::create_dir_all(&target)?;
    let built = [".fingerprint", "build", "deps"].map(|folder| program.with_file_name(folder));
    process::stdout(Command::new("cp").args(["--archive", "--"]).args(built).arg(target)).map(drop)
}

fn must_fail(check: &str, copy: &Path) -> Result<()> {
    let fault = FAULTS.iter().find(|fault| fault.checks.contains(&check)).context("it has no fault")?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["gpu-check", "--full", check]);
    command.env("XTASK_ROOT", copy).env("CARGO_TARGET_DIR", copy.join("target"));
    let failure = process::stdout(&mut command).err();
    let failure = failure.with_context(|| format!("it passes although {}", fault.what))?.to_string();
    ensure!(failure.contains(fault.words), "it fails, but not with {:?}: {failure}", fault.words);
    eprintln!("{check} fails when {}", fault.what);
    Ok(())
}

impl Fault {
    /// The text of its file under `root`, with the fault.
    fn planted_in(&self, root: &Path) -> Result<String> {
        let (text, [right, wrong]) = (fs::read_to_string(root.join(self.file))?, self.change);
        ensure!(text.contains(right), "{} no longer has {right:?}; renew the fault", self.file);
        Ok(text.replacen(right, wrong, 1))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_fault_still_has_its_place() -> anyhow::Result<()> {
        super::FAULTS.iter().try_for_each(|fault| fault.planted_in(crate::workspace::root()).map(drop))
    }
}

//! Which Rust this is, and where the source of its standard library is.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::stdout;
use crate::{setup, workspace};

/// Such as `1.95.0`.
pub(crate) fn version() -> Result<String> {
    let text = stdout(Command::new("rustc").arg("--version"))?;
    Ok(text.split(' ').nth(1).context("rustc does not say its version")?.to_owned())
}

/// From rustup if it has installed that, or else from conda-forge.
pub(crate) fn library_source() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let own = Path::new(stdout(Command::new("rustc").arg("--print=sysroot"))?.trim()).join(LIBRARY);
    if own.is_dir() {
        return Ok(own);
    }
    let version = version()?;
    let name = format!("rust-src-{version}");
    setup::conda_environment(&name, LIBRARY, &["--no-deps", &format!("rust-src={version}")])
        .context("this needs the standard library's source; run `rustup component add rust-src`")?;
    Ok(workspace::environment(&name)?.join(LIBRARY))
}

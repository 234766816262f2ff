//! Where the checkout and the installed environments are.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result};

/// The top directory of the checkout, or of the copy that `XTASK_ROOT` names.
pub(crate) fn root() -> &'static Path {
    static COPY: LazyLock<Option<PathBuf>> = LazyLock::new(|| env::var_os("XTASK_ROOT").map(PathBuf::from));
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent();
    COPY.as_deref().or(checkout).expect("xtask is a member of the workspace")
}

/// The prefix of a conda environment, such as `ompi5` or `mpich5`, whether or not it is installed.
///
/// They live outside the checkout, so that clones share them and `cargo clean` spares them.
pub(crate) fn environment(name: &str) -> Result<PathBuf> {
    let set = |variable| env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = set("XTASK_CACHE")
        .or_else(|| Some(set("XDG_CACHE_HOME")?.join("unicomm")))
        .or_else(|| Some(env::home_dir()?.join(".cache/unicomm")))
        .context("there is no home directory; set XTASK_CACHE to a directory for the conda environments")?;
    Ok(std::path::absolute(cache)?.join(name))
}

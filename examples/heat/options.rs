//! The command line.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const USAGE: &str = "usage: heat [SIZE [STEPS [PICTURE]]], by default heat 600 5000 heat.png";

pub(crate) struct Options {
    /// The number of cells along each side of the plate.
    pub(crate) size: usize,
    pub(crate) steps: usize,
    pub(crate) picture: PathBuf,
}

impl Options {
    pub(crate) fn from_arguments() -> Result<Self, String> {
        let mut arguments = env::args_os().skip(1);
        let size = arguments.next().map_or(Ok(600), |text| number("SIZE", text, 8192))?;
        let steps = arguments.next().map_or(Ok(5000), |text| number("STEPS", text, 1_000_000_000))?;
        let picture = arguments.next().map_or("heat.png".into(), PathBuf::from);
        if let Some(extra) = arguments.next() {
            return Err(format!("{extra:?} is one argument too many\n{USAGE}"));
        }
        // Checked now, so that a long run does not end with nowhere to go.
        let path = Path::new(".").join(&picture);
        if path.is_dir() || !path.parent().is_some_and(Path::is_dir) {
            return Err(format!("PICTURE must be a file in a directory that exists, not {picture:?}"));
        }
        Ok(Self { size, steps, picture })
    }
}

fn number(name: &str, text: OsString, most: usize) -> Result<usize, String> {
    match text.to_string_lossy().parse() {
        Ok(number) if (1..=most).contains(&number) => Ok(number),
        _ => Err(format!("{name} must be a whole number from 1 to {most}, not {text:?}\n{USAGE}")),
    }
}

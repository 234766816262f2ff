//! The standard's environment variables.

use std::env;
use std::fmt::Display;
use std::io::Write;

use unicomm::{Error, Result};

use crate::failure::Call;
use crate::setup::VENDOR;

const HELP: [(&str, &str); 4] = [
    ("VERSION", "if set, the library's version is printed at the start"),
    ("INFO", "if set, this text is printed at the start"),
    ("SYMMETRIC_SIZE", "if set, the most that each PE can have of the symmetric heap"),
    ("DEBUG", "if set, each PE says where it runs, and why an allocation or a split has failed"),
];

/// The name and value of `SHMEM_{suffix}`, or else of the older `SMA_{suffix}`.
fn variable(suffix: &str) -> Option<(String, String)> {
    let read = |name: String| env::var_os(&name).map(|value| (name, value.to_string_lossy().into_owned()));
    read(format!("SHMEM_{suffix}")).or_else(|| read(format!("SMA_{suffix}")))
}

/// The bytes of symmetric heap that this PE may have.
pub(crate) fn heap_limit() -> Result<usize> {
    let given = variable("SYMMETRIC_SIZE").filter(|(_, value)| !value.trim().is_empty());
    let Some((name, value)) = given else { return Ok(usize::MAX) };
    // Whatever follows the multiplier is ignored.
    let multiplier = |(at, letter): (usize, char)| Some((at, "kmgt".find(letter.to_ascii_lowercase())? + 1));
    let (end, power) = value.char_indices().find_map(multiplier).unwrap_or((value.len(), 0));
    match value[..end].trim().parse::<f64>() {
        Ok(size) if size.is_finite() && size >= 0.0 => {
            Ok((size * (1u64 << (10 * power)) as f64).ceil() as usize)
        }
        _ => {
            Err(Error::setting(name, format!("found {value:?}, but it accepts a size such as 512m or 1.5G")))
        }
    }
}

/// Prints what the variables ask for. One PE does.
pub(crate) fn announce() {
    let mut text = String::new();
    if variable("VERSION").or(variable("INFO")).is_some() {
        text += &format!("{VENDOR}, OpenSHMEM 1.6\n");
    }
    if variable("INFO").is_some() {
        for (suffix, help) in HELP {
            let value = variable(suffix).map_or("unset".into(), |(_, value)| format!("{value:?}"));
            text += &format!("  SHMEM_{suffix} ({value}): {help}\n");
        }
        text += "  `unicomm info` lists the UNICOMM_* variables, which apply too\n";
    }
    let _ = std::io::stdout().write_all(text.as_bytes());
}

pub(crate) fn debug(call: Call, message: &dyn Display) {
    if variable("DEBUG").is_some() {
        call.report(message);
    }
}

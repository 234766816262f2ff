//! Reads the variables that launchers set. An empty one counts as unset.

use std::env;
use std::str::FromStr;

use comm_core::{Error, Result};

pub(crate) fn value(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub(crate) fn is_set(name: &str) -> bool {
    value(name).is_some()
}

/// A variable that start-up through `protocol` needs.
pub(crate) fn text(name: &str, protocol: &str) -> Result<String> {
    value(name).ok_or_else(|| {
        Error::startup(format!(
            "start-up through {protocol} needs {name}, which is not set; start the program with a launcher \
             that offers {protocol}, or unset UNICOMM_BOOTSTRAP and any variables left over from an outer job"
        ))
    })
}

pub(crate) fn number<T: FromStr>(name: &str, protocol: &str) -> Result<T> {
    let text = text(name, protocol)?;
    text.parse().map_err(|_| {
        Error::startup(format!(
            "{name} is {text:?}, but must be a whole number; leave it to the launcher to set"
        ))
    })
}

//! Reads the settings from variables and other text, and shows them to people.

#[cfg(test)]
mod fuzz;
mod interface;
mod syntax;
#[cfg(test)]
mod tests;

use std::env;
use std::ffi::{OsStr, OsString};

use comm_core::internal::{Origin, Settings};
use comm_core::{Error, Result};

pub use self::interface::InterfacePattern;
pub use self::syntax::{MOST_LOCAL_RANKS, read_size, read_time};

const PREFIX: &str = "UNICOMM_";

/// Variables that are not settings: what the launcher tells its ranks, and the switches of tests.
const RESERVED_PREFIXES: [&str; 2] = ["UNICOMM_JOB_", "UNICOMM_TEST_"];

/// One setting, as people read it.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The name of its variable.
    pub name: &'static str,
    /// Its value, with a secret hidden.
    pub value: String,
    /// Where that came from.
    pub origin: Origin,
    /// The values that it takes.
    pub accepts: &'static str,
    /// What it does, in one line.
    pub help: &'static str,
}

/// What [`Settings`] have to do with text.
pub trait ReadSettings: Default {
    /// Reads `text` into the setting whose variable is `name`. Empty text changes nothing.
    fn set(&mut self, name: &str, text: &str, origin: Origin) -> Result<()>;

    /// Takes over the values of `code` whose origin is [`Origin::Code`], held to the same limits as those of variables.
    fn overridden_by(self, code: &Self) -> Result<Self>;

    /// Every setting, in the order of the table.
    fn entries(&self) -> std::vec::IntoIter<Entry>;

    /// Reads the `UNICOMM_*` variables. It prints nothing: see [`warnings`](Self::warnings).
    fn from_env() -> Result<Self> {
        Self::from_variables(env::vars_os())
    }

    /// Reads the settings among `variables`, and ignores the rest.
    fn from_variables(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self> {
        let (settings, errors) = Self::survey(variables);
        errors.into_iter().next().map_or(Ok(settings), Err)
    }

    /// Reads every good value among `variables`, and gives an error for each bad one.
    fn survey(
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> (Self, Vec<Error>) {
        let (mut settings, mut errors) = (Self::default(), Vec::new());
        for (name, value) in variables {
            let Some(&name) = NAMES.iter().find(|&&known| name.as_ref() == known) else { continue };
            errors.extend(match value.as_ref().to_str() {
                Some(text) => settings.set(name, text, Origin::Variable).err(),
                None => Some(Error::setting(name, "its value is not UTF-8 text; retype it")),
            });
        }
        (settings, errors)
    }

    /// A line for each `UNICOMM_*` variable that is not a setting. One rank of the job prints them.
    fn warnings() -> Vec<String> {
        warnings_about(env::vars_os().map(|(name, _)| name))
    }
}

macro_rules! define_reader {
    ($(#[doc = $help:literal] $field:ident: $type:ty, $name:literal, $default:expr, $syntax:ident;)*) => {
        const NAMES: &[&str] = &[$($name),*];

        impl ReadSettings for Settings {
            fn set(&mut self, name: &str, text: &str, origin: Origin) -> Result<()> {
                match (name, text.trim()) {
                    ($($name)|*, "") => {}
                    $(($name, text) => {
                        self.$field = syntax::$syntax.parse($name, text)?;
                        self.origins.$field = origin;
                    })*
                    _ => return Err(Error::setting(name, not_a_setting(name))),
                }
                Ok(())
            }

            fn overridden_by(mut self, code: &Self) -> Result<Self> {
                $(if code.origins.$field == Origin::Code {
                    self.$field = syntax::$syntax.check($name, &code.$field)?;
                    self.origins.$field = Origin::Code;
                })*
                Ok(self)
            }

            fn entries(&self) -> std::vec::IntoIter<Entry> {
                vec![$(Entry {
                    name: $name,
                    value: (syntax::$syntax.show)(&self.$field),
                    origin: self.origins.$field,
                    accepts: syntax::$syntax.accepts,
                    help: $help.trim(),
                }),*]
                .into_iter()
            }
        }
    };
}

comm_core::with_settings_table!(define_reader);

fn warnings_about(names: impl IntoIterator<Item = OsString>) -> Vec<String> {
    let mut warnings: Vec<String> = names
        .into_iter()
        .map(|name| name.to_string_lossy().into_owned())
        .filter(|name| name.starts_with(PREFIX) && !NAMES.contains(&name.as_str()))
        .filter(|name| !RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)))
        .map(|name| format!("{} is ignored: {}", name.escape_debug(), not_a_setting(&name)))
        .collect();
    warnings.sort();
    warnings
}

fn not_a_setting(name: &str) -> String {
    let name = name.to_ascii_uppercase();
    let typed = name.strip_prefix(PREFIX).unwrap_or(&name);
    // A name with a whole word left out, such as PORT, is nearer than the count of its edits says.
    let distance = |known: &&&str| {
        let known = &known[PREFIX.len()..];
        let edits = strsim::osa_distance(typed, known);
        if edits > 2 && known.split('_').any(|word| word == typed) { 2 } else { edits }
    };
    format!("there is no such setting; the nearest is {}", NAMES.iter().min_by_key(distance).unwrap_or(&""))
}

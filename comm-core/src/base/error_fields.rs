//! Takes an [`Error`] apart into text and puts it together again, to hand it to another process.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::system::lock;
use std::io;
use std::time::Duration;

use crate::Error;

/// An error names a call or a library by a static string. Each is leaked once.
fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = lock(&NAMES);
    let known = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
    names.insert(known);
    known
}

impl Error {
    /// The variant, then its fields. Both processes must run the same build.
    #[doc(hidden)]
    pub fn to_fields(&self) -> Vec<String> {
        let text = |fields: &[&dyn ToString]| Vec::from_iter(fields.iter().map(|field| field.to_string()));
        match self {
            Self::PeerLost { rank, detail } => text(&[&"PeerLost", rank, detail]),
            Self::Mismatch { detail } => text(&[&"Mismatch", detail]),
            Self::Deadlock { detail } => text(&[&"Deadlock", detail]),
            Self::Revoked { detail } => text(&[&"Revoked", detail]),
            Self::Timeout { waited, missing, detail } => {
                let head = text(&[&"Timeout", &waited.as_nanos(), detail]);
                head.into_iter().chain(missing.iter().map(usize::to_string)).collect()
            }
            Self::Truncated { from, tag, message_bytes, buffer_bytes } => {
                text(&[&"Truncated", from, tag, message_bytes, buffer_bytes])
            }
            Self::InvalidArgument { operation, detail } => text(&[&"InvalidArgument", operation, detail]),
            Self::Unusable { detail } => text(&[&"Unusable", detail]),
            Self::OutOfMemory { detail } => text(&[&"OutOfMemory", detail]),
            Self::Setting { name, detail } => text(&[&"Setting", name, detail]),
            Self::KeyNotFound { rank, key } => text(&[&"KeyNotFound", rank, key]),
            Self::Library { library, detail } => text(&[&"Library", library, detail]),
            Self::Bytes(error) => text(&[&"Bytes", error]),
            Self::Other { cause } => text(&[&"Other", cause]),
            Self::System { action, cause } => {
                text(&[&"System", action, &cause.raw_os_error().unwrap_or(0), cause])
            }
            // The rest come from starting a job, and keep their message.
            _ => text(&[&"Startup", self]),
        }
    }

    /// Reverses [`to_fields`](Self::to_fields).
    #[doc(hidden)]
    pub fn from_fields(fields: &[String]) -> Option<Self> {
        let (variant, fields) = fields.split_first()?;
        Some(match (variant.as_str(), fields) {
            ("PeerLost", [rank, detail]) => Self::peer_lost(rank.parse().ok()?, detail),
            ("Mismatch", [detail]) => Self::Mismatch { detail: detail.clone() },
            ("Deadlock", [detail]) => Self::Deadlock { detail: detail.clone() },
            ("Revoked", [detail]) => Self::Revoked { detail: detail.clone() },
            ("Timeout", [waited, detail, missing @ ..]) => {
                let missing = missing.iter().map(|rank| rank.parse().ok()).collect::<Option<_>>()?;
                Self::timeout(Duration::from_nanos(waited.parse().ok()?), missing, detail)
            }
            ("Truncated", [from, tag, message_bytes, buffer_bytes]) => Self::Truncated {
                from: from.parse().ok()?,
                tag: tag.parse().ok()?,
                message_bytes: message_bytes.parse().ok()?,
                buffer_bytes: buffer_bytes.parse().ok()?,
            },
            ("InvalidArgument", [operation, detail]) => Self::invalid(intern(operation), detail),
            ("Library", [library, detail]) => Self::library(intern(library), detail),
            ("Unusable", [detail]) => Self::Unusable { detail: detail.clone() },
            ("OutOfMemory", [detail]) => Self::OutOfMemory { detail: detail.clone() },
            ("Setting", [name, detail]) => Self::setting(name, detail),
            ("KeyNotFound", [rank, key]) => Self::key_not_found(rank.parse().ok()?, key),
            ("System", [action, code, cause]) => match code.parse().ok()? {
                0 => Self::system(action, io::Error::other(cause.clone())),
                code => Self::system(action, io::Error::from_raw_os_error(code)),
            },
            ("Bytes", [detail]) => comm_bytes::Error::elsewhere(detail).into(),
            ("Other", [cause]) => Self::other(cause.as_str()),
            ("Startup", [detail]) => Self::startup(detail),
            _ => return None,
        })
    }
}

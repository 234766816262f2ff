//! Events in the JSON array form of the Trace Event Format, whose closing bracket is optional.
//!
//! Each is one line that begins with its comma, so ranks can append theirs in any order.

use std::fmt::{self, Display, Write};

use super::{Event, What};
use crate::base::site::Site;

pub(crate) const OPENING: &str = r#"[{"ph":"M","pid":1,"name":"process_labels","args":{"labels":"unicomm"}}"#;
pub(crate) const CLOSING: &str = "\n]\n";

/// Shows text as it goes between the quotes of a JSON string.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.0;
        while let Some(at) = text.bytes().position(|byte| matches!(byte, b'"' | b'\\' | ..b' ')) {
            write!(f, "{}\\u{:04x}", &text[..at], text.as_bytes()[at])?;
            text = &text[at + 1..];
        }
        f.write_str(text)
    }
}

/// Where a rank's events go on the timeline.
pub(crate) struct Track {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// What this node's clock showed when the timeline began, as far as is known.
    pub(crate) origin: i64,
}

impl Track {
    /// `uncertainty` is that of the origin, in nanoseconds.
    pub(super) fn heading(&self, uncertainty: u64) -> String {
        // Viewers take process 0 for the kernel.
        let (rank, pid, host) = (self.rank, self.rank + 1, rustix::system::uname());
        let (host, process) = (Escaped(&host.nodename().to_string_lossy()), std::process::id());
        format!(
            r#"
,{{"ph":"M","pid":{pid},"name":"process_name","args":{{"name":"rank {rank} on {host}"}}}}
,{{"ph":"M","pid":{pid},"name":"process_sort_index","args":{{"sort_index":{rank}}}}}
,{{"ph":"i","pid":{pid},"tid":{pid},"ts":0,"name":"init","args":{{"process":{process},"clock_error_ns":{uncertainty}}}}}"#
        )
    }

    pub(super) fn write(&self, out: &mut String, Event { time, thread, what }: &Event) -> fmt::Result {
        let (pid, time) = (self.rank + 1, (*time as i64).saturating_sub(self.origin).max(0));
        let (tid, micros, rest) = (pid + thread * self.size, time / 1000, time % 1000);
        write!(out, "\n,{{\"pid\":{pid},\"tid\":{tid},\"ts\":{micros}.{rest:03},\"ph\":")?;
        match what {
            What::Begin { name, team, peer, site } => {
                write!(out, r#""B","name":"{}","args":{{"team":"{}""#, Escaped(name), Escaped(team))?;
                peer.iter().try_for_each(|peer| write!(out, r#","peer":{peer}"#))?;
                match site {
                    Site::Unknown => Ok(()),
                    Site::Source(at) => write!(out, r#","source":"{}:{}""#, Escaped(at.file()), at.line()),
                    Site::Named(name) | Site::Script(name) => write!(out, r#","source":"{}""#, Escaped(name)),
                }
            }
            What::End { bytes, from } => {
                write!(out, r#""E","args":{{"bytes":{bytes}"#)?;
                from.iter().try_for_each(|from| write!(out, r#","from":{from}"#))
            }
            What::Note([phase, name, key], text) => {
                write!(out, r#""{phase}","name":"{name}","args":{{"{key}":"{}""#, Escaped(text))
            }
            What::Dropped(count) => write!(out, r#""C","name":"dropped","args":{{"calls":{count}"#),
        }?;
        out.write_str("}}")
    }
}

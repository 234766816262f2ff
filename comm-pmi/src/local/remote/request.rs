//! What an agent is to run.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;
use std::time::Duration;

use crate::local::output::Size;
use crate::local::spawn::Placement;

#[derive(Clone)]
pub(super) struct Request {
    pub(super) placement: Placement,
    pub(super) binds: bool,
    /// How long the launcher's host may be silent.
    pub(super) link_timeout: Option<Duration>,
    /// For each stream, the size of the terminal that it ends up on.
    pub(super) terminals: Vec<Option<Size>>,
    pub(super) directory: OsString,
    pub(super) program: OsString,
    pub(super) arguments: Vec<OsString>,
    pub(super) variables: Vec<(OsString, OsString)>,
}

impl Request {
    /// Fields with a NUL between them, which is the one byte that none can hold.
    pub(super) fn encode(&self) -> Vec<u8> {
        let Placement { ranks, size, job_id } = &self.placement;
        let terminals =
            self.terminals.iter().map(|size| size.map_or("-".into(), |[a, b]| format!("{a}x{b}")));
        let numbers = [
            Vec::from_iter(ranks.iter().map(usize::to_string)).join(","),
            size.to_string(),
            job_id.to_string(),
            self.binds.to_string(),
            self.link_timeout.map_or("-".into(), |time| time.as_millis().to_string()),
            Vec::from_iter(terminals).join(","),
            self.arguments.len().to_string(),
        ];
        let texts = [&self.directory, &self.program].into_iter().chain(&self.arguments);
        let texts = texts.chain(self.variables.iter().flat_map(|(name, value)| [name, value]));
        Vec::from_iter(numbers.iter().map(String::as_bytes).chain(texts.map(|text| text.as_bytes()))).join(&0)
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let fields =
            Vec::from_iter(bytes.split(|&byte| byte == 0).map(|field| OsStr::from_bytes(field).to_owned()));
        let ([ranks, size, job_id, binds, link_timeout, terminals, count, directory, program], rest) =
            fields.split_first_chunk()?;
        let (arguments, variables) = rest.split_at_checked(parse(count)?)?;
        let (variables, []) = variables.as_chunks() else { return None };
        let ranks = ranks.to_str()?.split(',').map(parse).collect::<Option<_>>()?;
        let terminal = |text: &str| text.split_once('x').and_then(|(a, b)| Some([parse(a)?, parse(b)?]));
        Some(Self {
            placement: Placement { ranks, size: parse(size)?, job_id: parse(job_id)? },
            binds: parse(binds)?,
            link_timeout: parse(link_timeout).map(Duration::from_millis),
            terminals: terminals.to_str()?.split(',').take(2).map(terminal).collect(),
            directory: directory.clone(),
            program: program.clone(),
            arguments: arguments.to_vec(),
            variables: variables.iter().map(|[name, value]| (name.clone(), value.clone())).collect(),
        })
    }
}

fn parse<T: FromStr>(field: impl AsRef<OsStr>) -> Option<T> {
    field.as_ref().to_str()?.parse().ok()
}

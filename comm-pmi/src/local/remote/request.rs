//! What an agent is to run.

use std::ffi::OsString;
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
    pub(super) fn encode(&self) -> Vec<u8> {
        let Self { placement, binds, link_timeout, terminals, directory, program, arguments, variables } =
            self;
        let placement = (&placement.ranks, placement.size, placement.job_id);
        let fields = (placement, binds, link_timeout, terminals, directory, program, arguments, variables);
        postcard::to_allocvec(&fields).expect("every field has a known length")
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let ((ranks, size, job_id), binds, link_timeout, terminals, directory, program, arguments, variables) =
            postcard::from_bytes(bytes).ok()?;
        let placement = Placement { ranks, size, job_id };
        Some(Self { placement, binds, link_timeout, terminals, directory, program, arguments, variables })
            .filter(|request| {
                !request.placement.ranks.is_empty() && (1..=2).contains(&request.terminals.len())
            })
            // The environment cannot hold a NUL.
            .filter(|request| {
                let texts = request.variables.iter().flat_map(|(name, value)| [name, value]);
                texts.chain([&request.directory]).all(|text| !text.as_encoded_bytes().contains(&0))
            })
    }
}

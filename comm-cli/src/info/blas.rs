//! What the report says about BLAS: the host's, and the GPU's if there is a GPU.

use comm_blas::internal::{Survey, survey};
use comm_core::Error;
use comm_core::internal::Settings;

use super::report::{Attempt, Library};

/// A host library that the settings ask for and that is not there is a problem.
pub(super) fn libraries(settings: &Settings, problems: &mut Vec<Error>) -> Vec<Library> {
    let describe = |(at, Survey { name, outcome, attempts }): (usize, Survey)| {
        let mut attempts: Vec<_> =
            attempts.into_iter().map(|it| Attempt { candidate: it.candidate, reason: it.reason }).collect();
        match &outcome {
            Err(error) if at == 0 => problems.push(error.clone()),
            Ok(_) | Err(Error::Library { .. }) => {}
            Err(error) => attempts.push(Attempt { candidate: "to use it".into(), reason: error.to_string() }),
        }
        let found = outcome.ok();
        Library {
            name,
            path: found.map(|found| {
                found.path.as_ref().map_or("built in".into(), |path| path.display().to_string())
            }),
            version: found.map(|found| format!("{found}, with {}-bit integers", found.integer_bits)),
            attempts,
        }
    };
    survey(settings).into_iter().enumerate().map(describe).collect()
}

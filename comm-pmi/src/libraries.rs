//! What `unicomm info` says about the libraries that this crate can use.

use comm_backend::Attempt;
use comm_core::internal::Settings;

/// The outcome of looking for one library.
#[derive(Debug)]
pub struct LibraryReport {
    /// Which library.
    pub name: &'static str,
    /// Where it is, if it was found.
    pub location: Option<String>,
    /// Its version, as it gives it.
    pub version: Option<String>,
    /// What was tried without success.
    pub attempts: Vec<Attempt>,
}

/// Loads each library that this build supports, and initializes none.
#[cfg_attr(not(feature = "pmix"), expect(unused_variables))]
pub fn libraries(settings: &Settings) -> Vec<LibraryReport> {
    vec![
        #[cfg(feature = "pmix")]
        crate::client::pmix::report(settings),
    ]
}

//! Start-up as a rank sees it.
//!
//! `conformance::launched` is the rank. The other tests start it beside servers that misbehave, and
//! `cargo xtask cluster-test` starts it under the real launchers.

mod conformance;
#[cfg(all(feature = "pmix", not(feature = "link-pmix")))]
mod pmix;
mod rank;
mod wire;

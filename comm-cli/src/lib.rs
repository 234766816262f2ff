//! What the `unicomm` command shares with the workspace's benchmarks. Not covered by any promise of
//! stability: programs depend on the `unicomm` crate.

#[doc(hidden)]
pub mod table;
#[doc(hidden)]
pub mod timing;

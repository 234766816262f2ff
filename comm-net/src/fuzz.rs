//! The fuzz target `links`: all that the TCP and UCX links read from a peer.

use crate::tcp;

#[test]
fn links() {
    comm_fuzz::run(&[
        tcp::fuzz::stream(),
        tcp::fuzz::endpoint(),
        #[cfg(feature = "ucx")]
        crate::ucx::fuzz::header(),
    ]);
}

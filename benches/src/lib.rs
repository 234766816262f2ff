//! Benchmarks of unicomm and the comparison with its peers.

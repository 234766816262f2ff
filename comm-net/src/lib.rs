//! The links that carry frames between nodes: TCP, and UCX found at run time.

mod tcp;

pub use tcp::open_tcp;

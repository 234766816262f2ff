//! One mapping of each region for all the ranks of a process, in the builds for loom and the sanitizers.
//! Those know memory by its address, and would take two ranks' mappings for unrelated memory.

use std::io;
use std::sync::{Arc, Mutex, Weak};

use comm_bytes::internal::Mapping;

use super::Node;
use crate::base::system::lock;

/// A region holds its node, so the node's address names it for as long as the mapping is in use.
pub(super) fn map(node: &Node, name: u64, offset: u64, len: usize, align: usize) -> io::Result<Arc<Mapping>> {
    type Name = (usize, u64);
    static MAPPED: Mutex<Vec<(Name, Weak<Mapping>)>> = Mutex::new(Vec::new());
    let (name, mut mapped) = ((std::ptr::from_ref(node).addr(), name), lock(&MAPPED));
    mapped.retain(|(_, mapping)| mapping.strong_count() > 0);
    if let Some(mapping) = mapped.iter().filter(|entry| entry.0 == name).find_map(|entry| entry.1.upgrade()) {
        return Ok(mapping);
    }
    let mapping = Arc::new(node.file.map(offset, len, align)?);
    #[cfg(loom)]
    crate::base::sync::watch(mapping.start().as_ptr(), len);
    mapped.push((name, Arc::downgrade(&mapping)));
    Ok(mapping)
}

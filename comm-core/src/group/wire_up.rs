//! Opening the link and telling the ranks of each other, so that a failure on one is a failure on all.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::settings::Settings;
use crate::base::system::lock;
use crate::net::Network;
use crate::seam::bootstrap::SharedBootstrap;
use crate::seam::census::{Census, fetch};
use crate::seam::link::{Addresses, Link, WireUp};
use crate::shm::{JobHeader, Node};
use crate::{Error, Result};

pub(crate) const KEY: &str = "unicomm-address";

/// The kinds of value that are an error's message. Any other kind is a link's variant, and the value its address.
const BAD_SETTING: &str = "!setting";
const FAILURE: &str = "!failure";

/// Collective, in a job whose ranks are not all on one node, be it because some could not join theirs.
pub(crate) fn wire_up(
    shared: &SharedBootstrap,
    (node, header): (&Result<Arc<Node>>, &JobHeader),
    settings: &Settings,
    open: impl FnOnce(&WireUp<'_>, &mut Census<'_>) -> Result<Box<dyn Link>>,
) -> Result<Network> {
    let ended = || Error::startup("this rank has left the job");
    let mut locked = lock(shared);
    let bootstrap = locked.as_deref_mut().ok_or_else(ended)?;
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let on_node = node.as_ref().map_or(vec![rank], |node| node.ranks_here().collect());
    let mut census = Census::new(bootstrap, &on_node);
    // The launcher may carry the job header in the clear, but not the user's secret.
    let secret = hmac_sha256::HMAC::mac(header.secret, settings.secret.as_deref().unwrap_or_default());
    // A rank that wants another link than rank 0 must still make the same fences.
    let agreed = Settings { link: header.link(), ..settings.clone() };
    let opened = open(&WireUp { rank, size, secret: &secret, settings: &agreed }, &mut census);
    let opened = node.clone().and_then(|node| {
        header.check(rank, settings).and_then(|()| node.check_entries())?;
        Ok((opened?, node))
    });
    let summary = match &opened {
        Ok((link, _)) => census.take(KEY, &format!("{} {}", link.name(), link.variant()), &link.address()),
        Err(error @ Error::Setting { .. }) => census.take(KEY, BAD_SETTING, error.to_string().as_bytes()),
        Err(error) => census.take(KEY, FAILURE, error.to_string().as_bytes()),
    };
    drop(locked);
    let ((mut link, node), (nodes, examples)) = (opened?, summary?);
    let failures = [BAD_SETTING, FAILURE].into_iter().filter_map(|kind| Some((examples.get(kind)?, kind)));
    if let Some(((peer, message), kind)) = failures.min() {
        let message = String::from_utf8_lossy(message);
        return Err(match message.split_once(": ").filter(|_| kind == BAD_SETTING) {
            Some((name, detail)) => Error::setting(name, format!("rank {peer} cannot start: {detail}")),
            None => Error::startup(format!("rank {peer} cannot start: {message}")),
        });
    }

    // The bootstrap ends with its job, though the link may linger.
    let (bootstrap, known) = (Arc::downgrade(shared), BTreeMap::from_iter(examples.into_values()));
    let samples = known.keys().copied().collect();
    let fetch = move |peer| match known.get(&peer) {
        Some(address) => Ok(address.clone()),
        None => {
            let shared = bootstrap.upgrade().ok_or_else(ended)?;
            Ok(fetch(lock(&shared).as_deref_mut().ok_or_else(ended)?, peer, KEY)?.1)
        }
    };
    link.start(Addresses { samples, fetch: Arc::new(fetch) })?;
    let mut from_opposite = (0..size).map(|step| (rank + size / 2 + step) % size);
    if let Some(peer) = from_opposite.find(|peer| on_node.binary_search(peer).is_err()) {
        link.introduce(peer);
    }
    Network::new(link, node, rank, size, nodes)
}

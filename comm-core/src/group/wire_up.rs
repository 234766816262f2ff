//! Opening the link and telling the ranks of each other, so that a failure on one is a failure on all.

use std::sync::Arc;

use crate::base::settings::Settings;
use crate::net::Network;
use crate::seam::bootstrap::Bootstrap;
use crate::seam::census::census;
use crate::seam::link::{Enrolment, Link};
use crate::shm::{JobHeader, Node};
use crate::{Error, Result};

const KEY: &str = "unicomm-card";

/// What a rank's value begins with. After the first comes the link's card,
/// and after the others an error's message.
const CARD: u8 = 0;
const BAD_SETTING: u8 = 1;
const FAILURE: u8 = 2;

/// Collective, in a job whose ranks are not all on one node, be it because some could not join theirs.
pub(crate) fn wire_up(
    bootstrap: &mut dyn Bootstrap,
    (node, header): (&Result<Arc<Node>>, &JobHeader),
    settings: &Settings,
    open: impl FnOnce(&Enrolment<'_>, &mut dyn Bootstrap) -> Result<Box<dyn Link>>,
) -> Result<Network> {
    let (rank, size) = (bootstrap.rank(), bootstrap.size());
    let on_node = node.as_ref().map_or(vec![rank], |node| node.ranks_here().collect());
    // The launcher may carry the job header in the clear, but not the user's secret.
    let secret = hmac_sha256::HMAC::mac(header.secret, settings.secret.as_deref().unwrap_or_default());
    // A rank that wants another link than rank 0 must still make the same fences.
    let agreed = Settings { link: header.link(), ..settings.clone() };
    let opened = open(&Enrolment { rank, size, secret: &secret, settings: &agreed }, bootstrap);
    let opened = node.clone().and_then(|node| {
        header.check(rank, settings).and_then(|()| node.check_entries())?;
        Ok((opened?, node))
    });
    let value = match &opened {
        Ok((link, _)) => [&[CARD], &link.card()[..]].concat(),
        Err(error @ Error::Setting { .. }) => [&[BAD_SETTING], error.to_string().as_bytes()].concat(),
        Err(error) => [&[FAILURE], error.to_string().as_bytes()].concat(),
    };
    let counted = census(bootstrap, &on_node, KEY, &value);
    let ((mut link, node), (nodes, examples)) = (opened?, counted?);
    if let Some((peer, value)) = examples.into_values().filter(|(_, value)| !value.starts_with(&[CARD])).min()
    {
        read(peer, &value)?;
    }
    let cards = (0..size).map(|peer| read(peer, &bootstrap.get(peer, KEY)?)).collect::<Result<_>>()?;
    link.start(cards)?;
    let mut from_opposite = (0..size).map(|step| (rank + size / 2 + step) % size);
    if let Some(peer) = from_opposite.find(|peer| on_node.binary_search(peer).is_err()) {
        link.introduce(peer);
    }
    Network::new(link, node, rank, size, nodes)
}

/// The address in a rank's value, or the error that it gave instead.
fn read(peer: usize, value: &[u8]) -> Result<Vec<u8>> {
    let (kind, rest) = value.split_first().unwrap_or((&FAILURE, &[]));
    if *kind == CARD {
        return Ok(rest.into());
    }
    let message = String::from_utf8_lossy(rest);
    Err(match message.split_once(": ").filter(|_| *kind == BAD_SETTING) {
        Some((name, detail)) => Error::setting(name, format!("rank {peer} cannot start: {detail}")),
        None => Error::startup(format!("rank {peer} cannot start: {message}")),
    })
}

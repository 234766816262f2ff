//! Opening the link and telling every rank about every other, so that a failure on one is a failure on all.

use std::sync::Arc;

use crate::base::settings::Settings;
use crate::net::Network;
use crate::seam::bootstrap::Bootstrap;
use crate::seam::link::{Enrolment, Link};
use crate::shm::{JobHeader, Node};
use crate::{Error, Result};

const KEY: &str = "unicomm-card";

/// What a rank's value begins with. After the first comes the lowest rank of its node and the link's
/// card, and after the others an error's message.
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
        Ok((link, node)) => {
            let lowest = node.ranks_here().next().unwrap_or(rank) as u32;
            [&[CARD][..], &lowest.to_le_bytes(), &link.card()].concat()
        }
        Err(error @ Error::Setting { .. }) => [&[BAD_SETTING], error.to_string().as_bytes()].concat(),
        Err(error) => [&[FAILURE], error.to_string().as_bytes()].concat(),
    };
    let told = bootstrap.put(KEY, &value).and_then(|()| bootstrap.fence(true));
    let (mut link, node) = opened.and_then(|opened| told.map(|()| opened))?;

    let (mut node_of, mut cards) = (Vec::with_capacity(size), Vec::with_capacity(size));
    for peer in 0..size {
        let (lowest, card) = read(peer, &bootstrap.get(peer, KEY)?)?;
        node_of.push(lowest);
        cards.push(card);
    }
    link.start(cards)?;
    let mut from_opposite = (0..size).map(|step| (rank + size / 2 + step) % size);
    if let Some(peer) = from_opposite.find(|&peer| node_of[peer] != node_of[rank]) {
        link.introduce(peer);
    }
    Network::new(link, node, rank, node_of.into())
}

fn read(peer: usize, value: &[u8]) -> Result<(u32, Vec<u8>)> {
    let (kind, rest) = value.split_first().unwrap_or((&FAILURE, &[]));
    if let (CARD, Some((lowest, card))) = (*kind, rest.split_first_chunk()) {
        return Ok((u32::from_le_bytes(*lowest), card.into()));
    }
    let message = String::from_utf8_lossy(rest);
    Err(match message.split_once(": ").filter(|_| *kind == BAD_SETTING) {
        Some((name, detail)) => Error::setting(name, format!("rank {peer} cannot start: {detail}")),
        None => Error::startup(format!("rank {peer} cannot start: {message}")),
    })
}

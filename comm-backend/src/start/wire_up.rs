//! Opening the link and telling the ranks of each other, so that a failure on one is a failure on all.

use std::collections::BTreeMap;
use std::sync::Arc;

use comm_core::internal::{Addresses, Link, Links, Node, Settings, SharedBootstrap, WireUp, lock};
use comm_core::{Error, LinkChoice, Result};

use super::census::{Census, fetch, malformed};
use super::job_header::JobHeader;

pub(super) const KEY: &str = "unicomm-address";

/// The kinds of value that are an error's message. Any other kind is a link's variant, and the value its address.
const BAD_SETTING: &str = "!setting";
const FAILURE: &str = "!failure";

/// Ends the kind of a rank whose value is the addresses of its link and of its lifelines.
const WITH_LIFELINES: &str = " with lifelines";

fn addresses_in((kind, value): (String, Vec<u8>)) -> Result<[Vec<u8>; 2]> {
    match kind.ends_with(WITH_LIFELINES) {
        true => postcard::from_bytes(&value).map_err(malformed),
        false => Ok([value, Vec::new()]),
    }
}

/// Collective, in a job whose ranks are not all on one node, be it because some could not join theirs.
pub(super) fn wire_up(
    shared: &SharedBootstrap,
    (node, header): (&Result<Arc<Node>>, &JobHeader),
    settings: &Settings,
    mut open: impl FnMut(&WireUp<'_>, &mut Census<'_>) -> Result<Box<dyn Link>>,
) -> Result<Links> {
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
        let (link, tcp) = (opened?, &Settings { link: LinkChoice::Tcp, ..settings.clone() });
        let lifelines = (settings.keep_going && link.name() != "mpi")
            .then(|| open(&WireUp { rank, size, secret: &secret, settings: tcp }, &mut census));
        Ok((link, lifelines.transpose()?))
    });
    let summary = match &opened {
        Ok((link, None)) => census.take(KEY, &format!("{} {}", link.name(), link.variant()), &link.address()),
        Ok((link, Some(lifelines))) => {
            let both = postcard::to_allocvec(&[link.address(), lifelines.address()]).unwrap_or_default();
            census.take(KEY, &format!("{} {}{WITH_LIFELINES}", link.name(), link.variant()), &both)
        }
        Err(error @ Error::Setting { .. }) => census.take(KEY, BAD_SETTING, error.to_string().as_bytes()),
        Err(error) => census.take(KEY, FAILURE, error.to_string().as_bytes()),
    };
    drop(locked);
    let ((mut link, mut lifelines), (nodes, examples)) = (opened?, summary?);
    let failures = [BAD_SETTING, FAILURE].into_iter().filter_map(|kind| Some((examples.get(kind)?, kind)));
    if let Some(((peer, message), kind)) = failures.min() {
        let message = String::from_utf8_lossy(message);
        return Err(match message.split_once(": ").filter(|_| kind == BAD_SETTING) {
            Some((name, detail)) => Error::setting(name, format!("rank {peer} cannot start: {detail}")),
            None => Error::startup(format!("rank {peer} cannot start: {message}")),
        });
    }

    // The bootstrap ends with its job, though the link may linger.
    let known = BTreeMap::from_iter(examples.into_iter().map(|(kind, (rank, value))| (rank, (kind, value))));
    let (bootstrap, samples) = (Arc::downgrade(shared), known.keys().copied().collect());
    let fetch = Arc::new(move |peer| match known.get(&peer) {
        Some(entry) => addresses_in(entry.clone()),
        None => {
            let shared = bootstrap.upgrade().ok_or_else(ended)?;
            addresses_in(fetch(lock(&shared).as_deref_mut().ok_or_else(ended)?, peer, KEY)?)
        }
    });
    let addresses = |samples, which: usize| {
        let fetch = fetch.clone();
        Addresses { samples, fetch: Arc::new(move |peer| Ok(std::mem::take(&mut fetch(peer)?[which]))) }
    };
    link.start(addresses(samples, 0))?;
    let mut from_opposite = (0..size).map(|step| (rank + size / 2 + step) % size);
    if let Some(peer) = from_opposite.find(|peer| on_node.binary_search(peer).is_err()) {
        link.introduce(peer);
    }
    lifelines.iter_mut().try_for_each(|lifelines| lifelines.start(addresses(Vec::new(), 1)))?;
    Ok(Links { link, lifelines, nodes })
}

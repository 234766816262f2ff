//! What `UNICOMM_LINK=auto` means: UCX if every rank has a fast device for it, and otherwise TCP.

mod cards;
#[cfg(test)]
mod tests;

use std::path::Path;

use comm_backend::Census;
use comm_core::internal::{Link, WireUp};
use comm_core::{LinkChoice, Result};

use self::cards::Cards;
use crate::tcp::open_tcp;

const KEY: &str = "link-finding";

/// What one rank found on its machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// There is no fast network card, so UCX was not loaded.
    NoCard,
    /// UCX works on the cards that the text names.
    Fast(String),
    /// There is a fast card. The text names it, and says why UCX cannot use it.
    Unusable(String),
}

/// The link that a job takes.
#[derive(Clone, Debug)]
pub struct Decision {
    /// UCX or TCP.
    pub link: LinkChoice,
    /// Why.
    pub reason: String,
    /// What to tell the user, if it leaves a fast card unused.
    pub warning: Option<String>,
}

/// `auto` never takes UCX's TCP transport. Saying so at once saves starting UCX a second time.
fn fast_only() -> &'static [(&'static str, &'static str)] {
    if std::env::var_os("UCX_TLS").is_some() { &[] } else { &[("TLS", "^tcp")] }
}

/// Opens the link that all ranks agree on, with one census.
pub fn open_best(wire_up: &WireUp<'_>, census: &mut Census<'_>) -> Result<(Box<dyn Link>, Decision)> {
    let (finding, fast) = probe(Path::new("/sys"), wire_up, fast_only());
    let finding = finding.to_bytes();
    let (_, examples) = census.take(KEY, &String::from_utf8_lossy(&finding[..1]), &finding)?;
    let findings = Vec::from_iter(examples.values().map(|(rank, bytes)| (*rank, Finding::from_bytes(bytes))));
    follow(wire_up, Decision::among(findings.iter().map(|(rank, finding)| (*rank, finding))), fast)
}

fn follow(
    wire_up: &WireUp<'_>,
    decision: Decision,
    fast: Option<Box<dyn Link>>,
) -> Result<(Box<dyn Link>, Decision)> {
    match fast.filter(|_| decision.link == LinkChoice::Ucx) {
        Some(link) => Ok((link, decision)),
        None => Ok((open_tcp(wire_up)?, decision)),
    }
}

/// A card counts as fast only once the link is open on it, so that no rank fails after all have agreed.
fn probe(sysfs: &Path, wire_up: &WireUp<'_>, options: &[(&str, &str)]) -> (Finding, Option<Box<dyn Link>>) {
    let Cards { rdma, other } = Cards::under(sysfs);
    let unusable =
        |cards: &[String], why: &str| (Finding::Unusable(format!("{}: {why}", cards.join(", "))), None);
    match (rdma.is_empty(), other.is_empty()) {
        (true, true) => (Finding::NoCard, None),
        (true, false) => unusable(&other, "UCX has no transport for Slingshot"),
        (false, _) => match crate::ucx::open_if(wire_up, options, |resources| driven(&rdma, resources)) {
            Ok((link, cards)) => (Finding::Fast(cards), Some(link)),
            Err(error) => unusable(&rdma, &error.to_string()),
        },
    }
}

/// Which of `cards` UCX has a transport for. Its `resources` read like `rc_mlx5/mlx5_0:1`.
fn driven(cards: &[String], resources: &[String]) -> Result<String> {
    let devices = resources.iter().filter_map(|resource| resource.split_once('/'));
    let devices: Vec<_> = devices.filter_map(|(_, device)| Some(device.rsplit_once(':')?.0)).collect();
    let driven: Vec<_> = cards.iter().map(String::as_str).filter(|card| devices.contains(card)).collect();
    if driven.is_empty() {
        let detail = format!(
            "UCX offers only {}; check UCX_TLS, UCX_NET_DEVICES, /dev/infiniband and `ucx_info -d`",
            resources.join(", ")
        );
        return Err(comm_core::Error::library("UCX", detail));
    }
    Ok(driven.join(", "))
}

impl Finding {
    /// What a rank with this wire-up would find. If there is a fast card, it opens UCX for a moment.
    pub fn here(wire_up: &WireUp<'_>) -> Self {
        probe(Path::new("/sys"), wire_up, fast_only()).0
    }

    /// What to send to the other ranks.
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::NoCard => b"0".to_vec(),
            Self::Fast(text) => format!("+{text}").into_bytes(),
            Self::Unusable(text) => format!("-{text}").into_bytes(),
        }
    }

    /// What another rank sent.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        match bytes {
            [b'+', text @ ..] => Self::Fast(String::from_utf8_lossy(text).into_owned()),
            [b'-', text @ ..] => Self::Unusable(String::from_utf8_lossy(text).into_owned()),
            _ => Self::NoCard,
        }
    }
}

impl Decision {
    /// From the finding of each rank.
    pub fn of(findings: &[Finding]) -> Self {
        Self::among(findings.iter().enumerate().rev())
    }

    /// It names the last rank that it is given with each kind of finding.
    fn among<'a>(findings: impl Iterator<Item = (usize, &'a Finding)>) -> Self {
        let (mut fast, mut bare, mut unusable) = (None, None, None);
        for (rank, finding) in findings {
            match finding {
                Finding::Fast(cards) => fast = Some((rank, cards)),
                Finding::NoCard => bare = Some(rank),
                Finding::Unusable(text) => unusable = Some((rank, text)),
            }
        }
        let (link, reason) = match (unusable, fast, bare) {
            (Some((rank, text)), ..) => (LinkChoice::Tcp, format!("rank {rank} cannot use {text}")),
            (None, Some((rank, cards)), Some(bare)) => (
                LinkChoice::Tcp,
                format!("rank {rank} has {cards}, but rank {bare} has no such card that is up"),
            ),
            (None, Some((rank, cards)), None) => (
                LinkChoice::Ucx,
                format!("UCX has a fast device on every rank, such as {cards} on rank {rank}"),
            ),
            (None, None, _) => (LinkChoice::Tcp, "no rank has a fast network card that is up".to_owned()),
        };
        let warning = (link == LinkChoice::Tcp && (fast.is_some() || unusable.is_some())).then(|| {
            format!(
                "this job uses TCP between nodes, and leaves a fast network card unused: {reason}\nSet \
                 UNICOMM_LINK=mpi to go through the site's MPI, or UNICOMM_LINK=tcp to silence this warning."
            )
        });
        Self { link, reason, warning }
    }
}

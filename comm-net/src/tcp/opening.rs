//! Opens the link, and keeps what it knows of this rank and the others.

use std::io;
use std::time::Instant;

use comm_backend::reserve_descriptors;
use comm_backend::tcp::{Acceptor, Claim, Events, MOST_STRANGERS};
use comm_core::internal::{Addresses, ByRank, Closing, Link, WireUp, random};
use comm_core::{Error, Result};

use super::address::{EndpointAddress, MOST_ADDRESSES, Ways};
use super::connector::Connector;
use super::interfaces::{self, Interface, Standing};
use super::listening;
use super::receiving::Stage;
use super::socket::explain;
use super::{Peer, Tcp};
use crate::keepalive::probe_interval_for;

/// Opens the TCP link. It listens from now on, and connects to a peer when it first has a frame for it.
pub fn open_tcp(wire_up: &WireUp<'_>) -> Result<Box<dyn Link>> {
    let WireUp { rank, size, secret, settings } = *wire_up;
    let failed =
        |cause: io::Error| Error::system("open the TCP link", io::Error::new(cause.kind(), explain(&cause)));
    // A hard limit that is too low for all peers may still do, since few ranks talk to all.
    let _ = reserve_descriptors(size + MOST_STRANGERS);

    let own = interfaces::all().map_err(failed)?;
    let mut chosen = interfaces::choose(&own, settings.interface.as_deref())?;
    chosen.truncate(MOST_ADDRESSES);
    let is_named = settings.interface.is_some();
    let events = Events::new().map_err(failed)?;
    let listen = if is_named { listening::listen_on } else { listening::listen_everywhere };
    let (listeners, addresses) = listen(&chosen, &events).map_err(failed)?;

    let timeout = settings.link_timeout;
    let probe_interval = timeout.map_or(0, probe_interval_for);
    let (holder, closed_port) =
        listening::hold_closed_port().map_or((None, 0), |(it, at)| (Some(it), at.port()));
    let (name, stack) = (random().map_err(failed)?, interfaces::stack());
    let endpoint = EndpointAddress { name, stack, probe_interval, is_named, closed_port, addresses };
    let acceptor =
        Acceptor::new(listeners, endpoint.credentials(secret), timeout, &events).map_err(failed)?;
    let is_offered = |one: &&Interface| !is_named || chosen.iter().any(|chosen| chosen.name == one.name);
    let link_local = own.iter().filter(|one| one.standing() == Standing::LinkLocal).filter(is_offered);
    let scopes = link_local.map(|one| one.scope).take(MOST_ADDRESSES).collect();
    let me = Claim { rank, size, is_host: false };
    Ok(Box::new(Tcp {
        peers: ByRank::new(
            size,
            Peer::Idle,
            |_, all| if let Peer::Lost = all { Peer::Lost } else { Peer::Idle },
        ),
        stage: Stage::new(),
        last_heard: (rank, false),
        direct_polls_left: 0,
        events,
        acceptor,
        _closed_port: holder,
        directory: Directory { me, endpoint, secret: *secret, own, scopes, addresses: Vec::new().into() },
        timeout,
        next_look: Instant::now(),
        closing: Closing::new(settings),
    }))
}

pub(super) struct Directory {
    pub(super) me: Claim,
    pub(super) endpoint: EndpointAddress,
    secret: [u8; 32],
    /// Every address of this node.
    own: Vec<Interface>,
    /// The interfaces on which a link-local address may be.
    scopes: Vec<u32>,
    addresses: Addresses,
}

impl Directory {
    pub(super) fn learn(&mut self, addresses: Addresses) -> Result<()> {
        self.addresses = addresses;
        self.addresses.samples.iter().try_for_each(|&rank| self.endpoint_of(rank).map(drop))
    }

    fn endpoint_of(&self, rank: usize) -> Result<EndpointAddress> {
        EndpointAddress::decode(&(self.addresses.fetch)(rank)?).ok_or_else(|| {
            Error::startup(format!(
                "rank {rank} gave no TCP address that rank {} can read; all ranks need the same \
                 UNICOMM_LINK and the same version of unicomm",
                self.me.rank
            ))
        })
    }

    pub(super) fn connector(&self, peer: usize) -> Connector {
        let endpoint = match self.endpoint_of(peer) {
            Ok(endpoint) => endpoint,
            Err(error) => {
                // It calls nobody, and so never uses its credentials, but it can still take the peer's call.
                let (credentials, probe_interval) =
                    (self.endpoint.credentials(&self.secret), self.endpoint.probe_interval);
                let ways = Ways { to_try: Vec::new(), hopeless: Vec::new() };
                let mut connector = Connector::new(
                    self.me,
                    peer,
                    credentials,
                    ways,
                    Some(probe_interval).filter(|&it| it != 0),
                );
                connector.missing_address = Some(error.to_string());
                return connector;
            }
        };
        let ways = endpoint.ways(self.endpoint.stack, &self.own, &self.scopes);
        // This end's probes are also what the other end listens for.
        let probe_interval = [self.endpoint.probe_interval, endpoint.probe_interval]
            .into_iter()
            .filter(|&probe_interval| probe_interval != 0)
            .min();
        Connector::new(self.me, peer, endpoint.credentials(&self.secret), ways, probe_interval)
    }
}

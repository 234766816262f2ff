//! Opens the ports at which peers call this rank.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;

use comm_backend::tcp::{Events, Source, Watched};
use rustix::io::Errno;
use rustix::net::{self, sockopt};

use super::address::Listed;
use super::interfaces::Interface;
use super::socket;

/// Listeners, and the addresses at which they can be called.
pub(super) type Listening = (Vec<Watched>, Vec<Listed>);

/// Listens on every address of the node at once, and offers `interfaces`.
pub(super) fn listen_everywhere(interfaces: &[Interface], events: &Events) -> io::Result<Listening> {
    let mut listeners = Vec::new();
    let (bound, second) = on_any_address(|address| listen_twice(address, events, &mut listeners))?;
    let served = interfaces.iter().filter(|one| one.ip.is_ipv4() || bound.is_ipv6());
    Ok((
        listeners,
        served.map(|one| (SocketAddr::new(one.ip, bound.port()), one.standing(), second)).collect(),
    ))
}

/// Listens on `interfaces` alone. An address that is not usable yet is left out, unless all are.
pub(super) fn listen_on(interfaces: &[Interface], events: &Events) -> io::Result<Listening> {
    let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
    for one in interfaces {
        let address = match one.ip {
            IpAddr::V4(ip) => SocketAddr::from((ip, 0)),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, 0, 0, one.scope).into(),
        };
        match listen_twice(address, events, &mut listeners) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
            listening => addresses.push(listening.map(|(bound, second)| (bound, one.standing(), second))?),
        }
    }
    if listeners.is_empty() { Err(Errno::ADDRNOTAVAIL.into()) } else { Ok((listeners, addresses)) }
}

/// Holds a port of every address without listening at it.
pub(super) fn hold_closed_port() -> io::Result<(OwnedFd, SocketAddr)> {
    on_any_address(bind)
}

fn on_any_address<T>(mut open: impl FnMut(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    open((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| open((Ipv4Addr::UNSPECIFIED, 0).into()))
}

/// Gives the first listener's address, and the second's port or zero.
fn listen_twice(
    address: SocketAddr,
    events: &Events,
    listeners: &mut Vec<Watched>,
) -> io::Result<(SocketAddr, u16)> {
    let mut listen = || {
        let (listener, bound) = bind(address)?;
        net::listen(&listener, i32::MAX)?;
        listeners.push(events.watch(listener, Source::Listener)?);
        io::Result::Ok(bound)
    };
    Ok((listen()?, listen().map_or(0, |second| second.port())))
}

fn bind(address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
    let socket = socket::open(address)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    net::bind(&socket, &address)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

//! The addresses of this node.

use std::net::{IpAddr, Ipv4Addr};
use std::ptr;

/// Whether `address` leads to this node.
pub(super) fn is_own(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || own_addresses().contains(&address)
}

/// The loopback address that `host` spells out, if it does.
pub(super) fn loopback(host: &str) -> Option<IpAddr> {
    match host.parse::<IpAddr>() {
        Ok(address) => Some(address).filter(IpAddr::is_loopback),
        Err(_) => host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into()),
    }
}

/// Loopback, which serves the ranks of this node and fails at once on others, then the addresses of the
/// interfaces that are up, with IPv4 first and container bridges last.
pub(super) fn own_addresses() -> Vec<IpAddr> {
    let (mut found, mut list) = (Vec::new(), ptr::null_mut());
    // SAFETY: `getifaddrs` gives a list that is valid until it is freed, and in which an address is null or
    // has the type that its family says.
    unsafe {
        let mut next = if libc::getifaddrs(&mut list) == 0 { list } else { ptr::null_mut() };
        while let Some(interface) = next.as_ref() {
            next = interface.ifa_next;
            let at = interface.ifa_addr;
            let address: IpAddr = match at.as_ref().map(|address| address.sa_family.into()) {
                _ if interface.ifa_flags & libc::IFF_RUNNING as u32 == 0 => continue,
                Some(libc::AF_INET) => {
                    at.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr.to_ne_bytes().into()
                }
                Some(libc::AF_INET6) => {
                    at.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into()
                }
                _ => continue,
            };
            let name = std::ffi::CStr::from_ptr(interface.ifa_name).to_bytes();
            let is_bridge = ["docker", "virbr", "br-", "cni", "podman"]
                .iter()
                .any(|kind| name.starts_with(kind.as_bytes()));
            found.push((is_bridge, address.is_ipv6(), address));
        }
        if !list.is_null() {
            libc::freeifaddrs(list);
        }
    }
    found.sort_by_key(|&(is_bridge, is_ipv6, _)| (is_bridge, is_ipv6));
    let is_local = |address: &IpAddr| {
        address.is_loopback() || matches!(address, IpAddr::V6(a) if a.is_unicast_link_local())
    };
    let others = found.into_iter().map(|(.., address)| address).filter(|address| !is_local(address));
    [Ipv4Addr::LOCALHOST.into()].into_iter().chain(others).collect()
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use rustix::net::{AddressFamily, SocketType, bind, socket};

    use super::*;

    /// Only an address of this machine can be bound. Nothing listens and nothing is sent.
    #[test]
    fn the_addresses_in_an_id_are_this_machines() {
        let addresses = own_addresses();
        assert!(addresses[0].is_loopback() && !addresses[1..].iter().any(IpAddr::is_loopback));
        for address in addresses.into_iter().filter(IpAddr::is_ipv4) {
            let socket = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
            assert_eq!(bind(socket, &SocketAddr::new(address, 0)), Ok(()), "{address}");
        }
    }
}

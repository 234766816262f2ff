//! The addresses of this node, and which of them a rank offers to its peers.

use std::cmp::Reverse;
use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::{fs, io, iter, ptr};

use comm_backend::InterfacePattern;
use comm_core::{Error, Result};

/// How the interfaces of containers, virtual machines and overlays are commonly named. One that is not
/// recognized only costs time, since every address has to prove itself.
const VIRTUAL: [&str; 16] = [
    "br-",
    "cali",
    "cilium",
    "cni",
    "docker",
    "flannel",
    "kube",
    "lxc",
    "lxd",
    "podman",
    "tailscale",
    "tun",
    "veth",
    "virbr",
    "vmnet",
    "wg",
];

/// How likely an address is to be the right way to a node, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Ordinary,
    Virtual,
    LinkLocal,
    Loopback,
}

/// One address of an interface that is up.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    /// The length of the subnet's prefix.
    pub(super) bits: u8,
    /// What an IPv6 link-local address needs to mean something.
    pub(super) scope: u32,
}

impl Interface {
    pub(super) fn standing(&self) -> Standing {
        match self.ip {
            ip if ip.is_loopback() => Standing::Loopback,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Standing::LinkLocal,
            IpAddr::V4(ip) if ip.is_link_local() => Standing::Virtual,
            _ if VIRTUAL.iter().any(|stem| self.name.starts_with(stem)) => Standing::Virtual,
            _ => Standing::Ordinary,
        }
    }

    pub(super) fn is_on_subnet_of(&self, other: IpAddr) -> bool {
        InterfacePattern::Subnet(self.ip, self.bits).matches("", other)
    }

    /// In megabits a second, or zero if the driver does not say.
    fn speed(&self) -> u32 {
        let text = fs::read_to_string(format!("/sys/class/net/{}/speed", self.name));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
    }
}

/// Every address of the interfaces that are up.
pub(crate) fn all() -> io::Result<Vec<Interface>> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is a valid place for the result.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the entries, and all that they point to, live until `freeifaddrs`, after which none is used.
    unsafe {
        let entries = iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref());
        let found = entries.filter_map(|entry| read_entry(entry)).collect();
        libc::freeifaddrs(list);
        Ok(found)
    }
}

/// # Safety
/// `entry` is from `getifaddrs`, and has not been freed.
unsafe fn read_entry(entry: &libc::ifaddrs) -> Option<Interface> {
    if entry.ifa_flags & libc::IFF_UP as u32 == 0 {
        return None;
    }
    // SAFETY: the caller's promise.
    let (name, (ip, scope), mask) =
        unsafe { (CStr::from_ptr(entry.ifa_name), read_ip(entry.ifa_addr)?, read_ip(entry.ifa_netmask)?.0) };
    let bits = match mask {
        IpAddr::V4(mask) => mask.to_bits().count_ones(),
        IpAddr::V6(mask) => mask.to_bits().count_ones(),
    };
    Some(Interface { name: name.to_string_lossy().into_owned(), ip, bits: bits as u8, scope })
}

/// # Safety
/// `address` is null, or points to a socket address as long as its family says.
unsafe fn read_ip(address: *const libc::sockaddr) -> Option<(IpAddr, u32)> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let raw = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from(raw.sin_addr.s_addr.to_ne_bytes()).into(), 0))
            }
            libc::AF_INET6 => {
                let raw = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((raw.sin6_addr.s6_addr.into(), raw.sin6_scope_id))
            }
            _ => None,
        }
    }
}

/// The addresses to offer, best first: those that `setting` names, or else all, but none that it excludes.
pub(super) fn choose(all: &[Interface], setting: Option<&str>) -> Result<Vec<Interface>> {
    let [wanted, excluded] = setting.and_then(InterfacePattern::list).unwrap_or_default();
    let place = |one: &Interface| wanted.iter().position(|pattern| pattern.matches(&one.name, one.ip));
    let is_excluded = |one: &Interface| excluded.iter().any(|pattern| pattern.matches(&one.name, one.ip));
    let is_chosen = |one: &&Interface| (wanted.is_empty() || place(one).is_some()) && !is_excluded(one);
    let mut chosen: Vec<_> = all.iter().filter(is_chosen).cloned().collect();
    // Every container adds a link-local address, and a peer has to guess the way to each.
    if chosen.iter().any(|one| one.standing() < Standing::LinkLocal) {
        chosen.retain(|one| one.standing() != Standing::LinkLocal);
    }
    chosen.sort_by_cached_key(|one| (place(one), one.standing(), Reverse(one.speed()), one.ip.is_ipv6()));
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let listed: Vec<_> = all.iter().map(|one| format!("{} {}/{}", one.name, one.ip, one.bits)).collect();
    Err(match setting {
        Some(text) if !all.is_empty() => Error::setting(
            "UNICOMM_INTERFACE",
            format!("{text:?} matches no address of this node, which has {}", listed.join(", ")),
        ),
        _ => Error::startup("the TCP link cannot be used: no network interface is up and has an address"),
    })
}

/// Tells this thread's network stack from those of other machines and containers, or is `None`.
pub(super) fn stack() -> Option<u128> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
    Some(u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok()? ^ u128::from(namespace))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caret_excludes_the_rest_of_the_list() {
        let all = [("lo", "127.0.0.1"), ("docker0", "172.17.0.1"), ("x1", "10.1.0.1"), ("x2", "10.2.0.1")]
            .map(|(name, ip)| Interface { name: name.into(), ip: ip.parse().unwrap(), bits: 16, scope: 0 });
        for (setting, expected) in [
            ("^lo,docker0", &["x1", "x2"][..]),
            ("^lo, ^docker0", &["x1", "x2"]),
            ("^x*", &["docker0", "lo"]),
            ("^10.1.0.0/16,absent0", &["x2", "docker0", "lo"]),
            ("lo,x*,^x1", &["lo", "x2"]),
        ] {
            let chosen = choose(&all, Some(setting)).unwrap();
            assert_eq!(Vec::from_iter(chosen.iter().map(|one| &one.name)), expected, "{setting}");
        }
        let message = choose(&all, Some("^lo,docker0,x*")).unwrap_err().to_string();
        assert!(message.starts_with("UNICOMM_INTERFACE") && message.contains("x2 10.2.0.1/16"), "{message}");
    }
}

//! What a rank tells its peers about itself, and the order in which they try its addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use comm_backend::tcp::Credentials;

use super::interfaces::{Interface, Standing};
use super::mute::Ports;

const MARK: &[u8; 4] = b"tcp2";
const STANDINGS: [Standing; 4] =
    [Standing::Ordinary, Standing::Virtual, Standing::LinkLocal, Standing::Loopback];

/// Bounds the endpoint address, which every rank of the job holds.
pub(super) const MOST_ADDRESSES: usize = 24;

#[derive(Debug)]
pub(super) struct EndpointAddress {
    /// Random, so that no other rank or job can be taken for this one.
    pub(super) name: [u8; 16],
    /// See [`stack`](super::interfaces::stack).
    pub(super) stack: Option<u128>,
    /// The seconds between the signs of life that this rank needs, or zero for none.
    pub(super) probe_interval: u16,
    /// Whether the user chose the addresses and their order.
    pub(super) is_named: bool,
    /// See [`mute`](super::mute). It is zero on a node that has no port to spare, and so is each second port.
    pub(super) closed_port: u16,
    pub(super) addresses: Vec<Listed>,
}

/// Where a rank listens, and the second port at which it listens there.
pub(super) type Listed = (SocketAddr, Standing, u16);

/// The ways to a peer.
pub(super) struct Ways {
    /// Best first.
    pub(super) to_try: Vec<(SocketAddr, Option<Ports>)>,
    /// Those that cannot lead there, and why.
    pub(super) hopeless: Vec<(SocketAddr, String)>,
}

impl EndpointAddress {
    pub(super) fn encode(&self) -> Vec<u8> {
        let stack = self.stack.unwrap_or(0).to_le_bytes();
        let mut bytes =
            [MARK, &self.name[..], &stack, &self.probe_interval.to_le_bytes(), &[self.is_named.into()]]
                .concat();
        bytes.extend(self.closed_port.to_le_bytes());
        for &(address, standing, second_port) in &self.addresses {
            bytes.extend(match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            });
            bytes.extend(second_port.to_le_bytes());
            bytes.extend(address.port().to_le_bytes());
            bytes.push(standing as u8);
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&name, rest) = bytes.strip_prefix(MARK)?.split_first_chunk()?;
        let (&stack, rest) = rest.split_first_chunk()?;
        let (&[low, high, is_named], rest) = rest.split_first_chunk()?;
        let (&closed_port, rest) = rest.split_first_chunk()?;
        let (addresses @ [_, ..], []) = rest.as_chunks::<21>() else { return None };
        let addresses = addresses.iter().map(|&[ip @ .., second_low, second_high, low, high, standing]| {
            let address = SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high]));
            Some((
                address,
                *STANDINGS.get(usize::from(standing))?,
                u16::from_le_bytes([second_low, second_high]),
            ))
        });
        Some(Self {
            name,
            stack: Some(u128::from_le_bytes(stack)).filter(|&stack| stack != 0),
            probe_interval: u16::from_le_bytes([low, high]),
            is_named: is_named != 0,
            closed_port: u16::from_le_bytes(closed_port),
            addresses: addresses.collect::<Option<_>>()?,
        })
    }

    /// What those who call this rank prove themselves with. No other rank of the job accepts them.
    pub(super) fn credentials(&self, secret: &[u8]) -> Credentials {
        Credentials::new(&[MARK, &self.name[..]].concat(), secret)
    }

    /// The ways to this rank from the network stack `stack`, which has the addresses `own`. Link-local
    /// addresses are sought on the interfaces `scopes`.
    pub(super) fn ways(&self, stack: Option<u128>, own: &[Interface], scopes: &[u32]) -> Ways {
        let is_same_stack = stack.zip(self.stack).map(|(mine, theirs)| mine == theirs);
        let (mut ranked, mut hopeless) = (Vec::new(), Vec::new());
        for &(address, standing, open) in &self.addresses {
            let ip = address.ip();
            let ports =
                (open != 0 && self.closed_port != 0).then_some(Ports { open, closed: self.closed_port });
            let is_own = ip.is_loopback() || own.iter().any(|one| one.ip == ip);
            let is_near = own.iter().any(|one| one.is_on_subnet_of(ip));
            let order = match is_same_stack {
                _ if self.is_named => (false, Standing::Ordinary, false),
                Some(true) => (!ip.is_loopback(), standing, false),
                _ => (is_own, standing, !is_near),
            };
            match ip {
                _ if is_own && is_same_stack == Some(false) => {
                    hopeless.push((address, "not tried, since this node has the same address".into()));
                }
                IpAddr::V6(_) if standing == Standing::LinkLocal && scopes.is_empty() => {
                    hopeless.push((address, "not tried, since this node has no link-local address".into()));
                }
                IpAddr::V6(ip) if standing == Standing::LinkLocal => {
                    ranked.extend(scopes.iter().map(|&scope| {
                        (order, (SocketAddrV6::new(ip, address.port(), 0, scope).into(), ports))
                    }))
                }
                _ => ranked.push((order, (address, ports))),
            }
        }
        ranked.sort_by_key(|&(order, _)| order);
        Ways { to_try: ranked.into_iter().map(|(_, way)| way).collect(), hopeless }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint() -> EndpointAddress {
        let addresses = [
            ("10.9.0.2:7", Standing::Ordinary),
            ("192.168.0.1:7", Standing::Ordinary),
            ("[fd00::2]:7", Standing::Ordinary),
            ("172.18.0.1:7", Standing::Virtual),
            ("127.0.0.1:7", Standing::Loopback),
        ];
        let addresses = addresses.map(|(text, standing)| (text.parse().unwrap(), standing, 8)).into();
        EndpointAddress {
            name: [3; 16],
            stack: Some(1),
            probe_interval: 300,
            is_named: false,
            closed_port: 9,
            addresses,
        }
    }

    #[test]
    fn an_address_reads_back_and_a_cut_one_does_not() {
        let bytes = endpoint().encode();
        assert_eq!(format!("{:?}", EndpointAddress::decode(&bytes).unwrap()), format!("{:?}", endpoint()));
        assert!(
            [0, 3, 39, bytes.len() - 1].iter().all(|&len| EndpointAddress::decode(&bytes[..len]).is_none())
        );
    }

    #[test]
    fn a_shared_subnet_comes_first_and_an_address_of_this_node_last() {
        let own = [("fd00::1", 64), ("192.168.0.1", 24), ("172.18.0.2", 16)].map(|(ip, bits)| Interface {
            name: "eth".into(),
            ip: ip.parse().unwrap(),
            bits,
            scope: 0,
        });
        let order = |stack| -> Vec<_> {
            endpoint().ways(stack, &own, &[]).to_try.iter().map(|way| way.0.ip().to_string()).collect()
        };
        assert_eq!(order(None), ["fd00::2", "10.9.0.2", "172.18.0.1", "192.168.0.1", "127.0.0.1"]);
        assert_eq!(order(Some(2)), ["fd00::2", "10.9.0.2", "172.18.0.1"]);
        assert_eq!(order(Some(1))[0], "127.0.0.1");
    }
}

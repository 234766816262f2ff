//! The items of `UNICOMM_INTERFACE`, and the addresses that each selects.

use std::net::IpAddr;

/// One way to name network interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterfacePattern<'a> {
    /// `eth0`
    Name(&'a str),
    /// `eth*`, without its star.
    Prefix(&'a str),
    /// `10.1.0.0/16`, or a single address.
    Subnet(IpAddr, u8),
}

impl<'a> InterfacePattern<'a> {
    /// Reads a list with commas into the patterns that are wanted and those that are excluded, which are all
    /// from the first `^` on. `None` if any item is bad.
    pub fn list(text: &'a str) -> Option<[Vec<Self>; 2]> {
        let (mut wanted, mut excluded) = (Vec::new(), Vec::new());
        for item in text.split(',').map(str::trim) {
            match item.strip_prefix('^') {
                None if excluded.is_empty() => wanted.push(Self::read(item)?),
                rest => excluded.push(Self::read(rest.unwrap_or(item).trim_start())?),
            }
        }
        Some([wanted, excluded])
    }

    fn read(item: &'a str) -> Option<Self> {
        let (address, bits) = item.split_once('/').map_or((item, None), |(left, right)| (left, Some(right)));
        if let Ok(ip) = address.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            let most = if ip.is_ipv4() { 32 } else { 128 };
            let bits = bits.map_or(Some(most), |bits| bits.parse().ok())?;
            return (bits <= most).then_some(Self::Subnet(ip, bits));
        }
        let stem = item.strip_suffix('*');
        let name = stem.unwrap_or(item);
        // Digits and dots alone are an address with a slip in it.
        let is_name = name.contains(char::is_alphabetic)
            && !name.contains(|letter: char| letter.is_whitespace() || "/*^".contains(letter));
        is_name.then_some(stem.map_or(Self::Name(name), Self::Prefix))
    }

    /// Whether it selects the address `ip` of the interface `name`.
    pub fn matches(&self, name: &str, ip: IpAddr) -> bool {
        match (*self, ip) {
            (Self::Name(wanted), _) => name == wanted,
            (Self::Prefix(stem), _) => name.starts_with(stem),
            (Self::Subnet(IpAddr::V4(net), bits), IpAddr::V4(ip)) => {
                (net.to_bits() ^ ip.to_bits()).leading_zeros() >= bits.into()
            }
            (Self::Subnet(IpAddr::V6(net), bits), IpAddr::V6(ip)) => {
                (net.to_bits() ^ ip.to_bits()).leading_zeros() >= bits.into()
            }
            (Self::Subnet(..), _) => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::InterfacePattern;

    #[test]
    fn each_form_selects_what_it_names() {
        let [patterns, _] = InterfacePattern::list("eth0, ib*,10.1.0.0/15,fd00::/8,192.168.0.7").unwrap();
        for (name, ip, expected) in [
            ("eth0", "10.9.0.1", Some(0)),
            ("eth01", "10.9.0.1", None),
            ("ib1", "::2", Some(1)),
            ("en", "10.0.255.1", Some(2)),
            ("en", "10.2.0.1", None),
            ("en", "fd77::1", Some(3)),
            ("en", "192.168.0.7", Some(4)),
            ("en", "192.168.0.6", None),
        ] {
            let found = patterns.iter().position(|pattern| pattern.matches(name, ip.parse().unwrap()));
            assert_eq!(found, expected, "{name} {ip}");
        }
    }
}

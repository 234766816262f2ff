//! How a rank and the host prove to each other that they belong to one job. The secret never travels.
//!
//! ```text
//! host  greeting  "unicomm", version, the job's name, the address that was called, a nonce
//! rank  claim     rank, size, whether it is in the host's process, a nonce, proof
//! host  answer    verdict, the size of the job, proof
//! ```
//!
//! Each has a fixed length. A proof is the HMAC-SHA-256 of everything before it, so none can be replayed.
//! What follows the handshake is neither encrypted nor signed, so a rank signs no greeting that was
//! passed on from another address: whoever passed it on would keep the connection.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use comm_core::internal::Settings;
use hmac_sha256::{HMAC, Hash};

use crate::support::random;

const MAGIC: &[u8; 7] = b"unicomm";
const VERSION: u8 = 1;
const NAME: usize = 16;
const ADDRESS: usize = 18;
const NONCE: usize = 16;
const PROOF: usize = 32;

pub(super) type Greeting = [u8; MAGIC.len() + 1 + NAME + ADDRESS + NONCE];
pub(super) type SignedClaim = [u8; 9 + NONCE + PROOF];
pub(super) type Answer = [u8; 5 + PROOF];

#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) is_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Admitted,
    /// Another process is that rank.
    Claimed,
    /// The job has this other size.
    OtherSize(usize),
    /// That rank has been and gone.
    Over,
}

#[derive(Clone)]
pub(super) struct Credentials {
    /// Public, so that a rank can tell another job from a wrong secret.
    name: [u8; NAME],
    key: [u8; 32],
}

impl Credentials {
    /// `key` is a secret that the ranks share besides the user's.
    pub(super) fn new(fingerprint: &[u8], key: &[u8], settings: &Settings) -> Self {
        let secret = [key, settings.secret.as_deref().unwrap_or_default().as_bytes()].concat();
        let digest = Hash::hash(fingerprint);
        Self { name: std::array::from_fn(|index| digest[index]), key: HMAC::mac(fingerprint, secret) }
    }

    /// For a caller that has reached this host at `address`.
    pub(super) fn greet(&self, address: SocketAddr) -> io::Result<Greeting> {
        Ok(join(&[MAGIC, &[VERSION], &self.name, &encode(address), &random::<NONCE>()?]))
    }

    /// Says who sent `greeting` from the address that was `called`, if it is not this job's host.
    pub(super) fn check_greeting(&self, greeting: &Greeting, called: SocketAddr) -> Result<(), &'static str> {
        // Any user of a node can hold a free port or loopback address. Between nodes only the port is
        // compared, because a network may translate addresses.
        let compared = if called.ip().to_canonical().is_loopback() { ADDRESS } else { size_of::<u16>() };
        match greeting.strip_prefix(MAGIC) {
            Some([VERSION, rest @ ..]) if rest.starts_with(&self.name) => {
                let is_direct = rest[NAME..].starts_with(&encode(called)[..compared]);
                is_direct.then_some(()).ok_or("something there forwards to the host, which is not allowed")
            }
            Some([VERSION, ..]) => Err("another job listens there"),
            Some(_) => Err("another version of unicomm listens there"),
            None => Err("something other than unicomm listens there"),
        }
    }

    pub(super) fn sign(&self, greeting: &Greeting, claim: Claim) -> io::Result<SignedClaim> {
        let [rank, size] = [claim.rank, claim.size].map(|number| (number as u32).to_le_bytes());
        let body = [&rank[..], &size, &[claim.is_host.into()], &random::<NONCE>()?].concat();
        Ok(join(&[&body, &HMAC::mac([greeting, &body[..]].concat(), self.key)]))
    }

    pub(super) fn verify(&self, greeting: &Greeting, signed: &SignedClaim) -> Option<Claim> {
        let body = self.proven(greeting, signed)?;
        Some(Claim { rank: number(body)?, size: number(&body[4..])?, is_host: body[8] != 0 })
    }

    pub(super) fn answer(&self, greeting: &Greeting, signed: &SignedClaim, verdict: Verdict) -> Answer {
        let (code, size) = match verdict {
            Verdict::Admitted => (1, 0),
            Verdict::Claimed => (2, 0),
            Verdict::OtherSize(size) => (3, size as u32),
            Verdict::Over => (4, 0),
        };
        let body = [&[code][..], &size.to_le_bytes()].concat();
        join(&[&body, &HMAC::mac([&greeting[..], signed, &body].concat(), self.key)])
    }

    /// `None` if the host's secret is not this rank's.
    pub(super) fn read_answer(
        &self,
        greeting: &Greeting,
        signed: &SignedClaim,
        answer: &Answer,
    ) -> Option<Verdict> {
        let body = self.proven(&[&greeting[..], signed].concat(), answer)?;
        match body[0] {
            1 => Some(Verdict::Admitted),
            2 => Some(Verdict::Claimed),
            3 => number(&body[1..]).map(Verdict::OtherSize),
            _ => Some(Verdict::Over),
        }
    }

    /// The body of `message`, if its proof covers it and what came `before`. It compares in constant time.
    fn proven<'a>(&self, before: &[u8], message: &'a [u8]) -> Option<&'a [u8]> {
        let (body, proof) = message.split_last_chunk::<PROOF>()?;
        HMAC::verify([before, body].concat(), self.key, proof).then_some(body)
    }
}

/// The port, then the IP address.
fn encode(address: SocketAddr) -> [u8; ADDRESS] {
    let ip: Ipv6Addr = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    join(&[&address.port().to_le_bytes(), &ip.octets()])
}

fn join<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    parts.concat().try_into().expect("the parts of a handshake message have fixed lengths")
}

fn number(bytes: &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.first_chunk()?) as usize)
}

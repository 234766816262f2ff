//! How a rank and the host that it has called over TCP prove to each other that they belong to one job.
//! The secret never travels. The host is that of a rendezvous, or the rank at the other end of a link.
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

use comm_core::internal::random;
use hmac_sha256::{HMAC, Hash};

const MAGIC: &[u8; 7] = b"unicomm";
const VERSION: u8 = 2;
const NAME: usize = 16;
const ADDRESS: usize = 18;
const NONCE: usize = 16;
const PROOF: usize = 32;

/// What the host says first.
pub type Greeting = [u8; MAGIC.len() + 1 + NAME + ADDRESS + NONCE];
/// What the rank replies.
pub type SignedClaim = [u8; 9 + NONCE + PROOF];
/// What the host says last.
pub type Answer = [u8; 5 + PROOF];

/// Who a caller says that it is.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// Its number in the job.
    pub rank: usize,
    /// The size of the job, as it has it.
    pub size: usize,
    /// Whether it is in the host's process.
    pub is_host: bool,
}

/// What the host makes of a claim.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The connection goes on.
    Admitted,
    /// Another connection speaks for that rank.
    Claimed,
    /// The job has this other size.
    OtherSize(usize),
    /// That rank has been and gone.
    Over,
}

/// What both ends need in order to prove themselves.
#[derive(Clone)]
pub struct Credentials {
    /// Public, so that a rank can tell another job from a wrong secret.
    name: [u8; NAME],
    key: [u8; 32],
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Credentials {
    /// `fingerprint` tells this host from all others, and need not be secret.
    pub fn new(fingerprint: &[u8], secret: &[u8]) -> Self {
        let digest = Hash::hash(fingerprint);
        Self { name: std::array::from_fn(|index| digest[index]), key: HMAC::mac(fingerprint, secret) }
    }

    /// For a caller that has reached this host at `address`.
    pub fn greet(&self, address: SocketAddr) -> io::Result<Greeting> {
        Ok(join(&[MAGIC, &[VERSION], &self.name, &encode(address), &random::<NONCE>()?]))
    }

    /// Says who sent `greeting` from the address that was `called`, if it is not this job's host.
    pub fn check_greeting(&self, greeting: &Greeting, called: SocketAddr) -> Result<(), &'static str> {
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

    /// Whether `greeting` was made for the very address that was `called`, and not only for its port.
    pub fn is_from(greeting: &Greeting, called: SocketAddr) -> bool {
        greeting[MAGIC.len() + 1 + NAME..].starts_with(&encode(called))
    }

    /// The reply to a greeting that was checked.
    pub fn sign(&self, greeting: &Greeting, claim: Claim) -> io::Result<SignedClaim> {
        let [rank, size] = [claim.rank, claim.size].map(|number| (number as u32).to_le_bytes());
        let body = [&rank[..], &size, &[claim.is_host.into()], &random::<NONCE>()?].concat();
        Ok(join(&[&body, &HMAC::mac([greeting, &body[..]].concat(), self.key)]))
    }

    /// `None` if the caller's secret is not the host's.
    pub fn verify(&self, greeting: &Greeting, signed: &SignedClaim) -> Option<Claim> {
        let body = self.proven(greeting, signed)?;
        Some(Claim { rank: number(body)?, size: number(&body[4..])?, is_host: body[8] != 0 })
    }

    /// The reply to a claim.
    pub fn answer(&self, greeting: &Greeting, signed: &SignedClaim, verdict: Verdict) -> Answer {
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
    pub fn read_answer(&self, greeting: &Greeting, signed: &SignedClaim, answer: &Answer) -> Option<Verdict> {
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

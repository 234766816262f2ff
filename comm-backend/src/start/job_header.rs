//! What rank 0 tells all others before anything else: the job's secrets, and what they must agree with.

use bytemuck::{Pod, Zeroable};
use comm_core::internal::{Bootstrap, Invitation, Settings};
use comm_core::{Error, LinkChoice, Result};

/// The same in every version, so that ranks of different ones can tell.
const KEY: &str = "unicomm-charter";

/// Ranks of different versions may lay out shared memory and frames differently.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 3)");

const LINKS: [LinkChoice; 4] = [LinkChoice::Auto, LinkChoice::Tcp, LinkChoice::Mpi, LinkChoice::Ucx];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct JobHeader {
    /// An index into `LINKS`. It comes first in every version, since it decides which fences follow.
    link: u64,
    pub(super) invitation: Invitation,
    /// What the secret of the link is made from.
    pub(super) secret: [u8; 32],
    /// The setting, or 0 for `auto`, which may come to different sizes on different nodes.
    ring_size: u64,
}

impl JobHeader {
    /// Collective, with one fence. Where rank 0 has another version, it gives the error for that beside a
    /// job header that serves only to tell the others.
    pub(super) fn publish(bootstrap: &mut dyn Bootstrap, settings: &Settings) -> Result<(Self, Result<()>)> {
        if bootstrap.rank() == 0 {
            let random =
                || Invitation::random().map_err(|cause| Error::system("make the job's secret", cause));
            let header =
                Self { invitation: random()?, secret: bytemuck::must_cast(random()?), ..Self::of(settings) };
            bootstrap.put(KEY, &[VERSION.as_bytes(), b"\n", bytemuck::bytes_of(&header)].concat())?;
        }
        bootstrap.fence(true)?;
        let value = bootstrap.get(0, KEY)?;
        Ok(match Self::read(bootstrap.rank(), &value) {
            Ok(header) => (header, Ok(())),
            Err(error) => {
                let link =
                    value.iter().skip_while(|&&byte| byte != b'\n').nth(1).map(|&link| u64::from(link));
                let link = link.filter(|&link| link < LINKS.len() as u64).unwrap_or(0);
                (Self { link, ..Self::zeroed() }, Err(error))
            }
        })
    }

    fn of(settings: &Settings) -> Self {
        let link = LINKS.iter().position(|&link| link == settings.link).unwrap_or(0) as u64;
        let ring_size = settings.ring_size.map_or(0, usize::next_power_of_two) as u64;
        Self { link, ring_size, ..Self::zeroed() }
    }

    fn read(rank: usize, value: &[u8]) -> Result<Self> {
        let mut parts = value.splitn(2, |&byte| byte == b'\n');
        let version = parts.next().unwrap_or_default();
        let header = parts.next().and_then(|rest| bytemuck::try_pod_read_unaligned::<Self>(rest).ok());
        let is_readable = |header: &Self| version == VERSION.as_bytes() && header.link < LINKS.len() as u64;
        let theirs = String::from_utf8_lossy(version);
        let found = format!("rank {rank} has unicomm {VERSION} and rank 0 has {theirs:?}");
        let advice = "; build all of a job's programs with one version";
        header.filter(is_readable).ok_or_else(|| Error::startup(found + advice))
    }

    pub(super) fn link(&self) -> LinkChoice {
        LINKS[self.link as usize]
    }

    /// Fails if this rank's settings are not rank 0's, where they must be.
    pub(super) fn check(&self, rank: usize, settings: &Settings) -> Result<()> {
        let shown = |header: &Self| {
            let ring_size =
                if header.ring_size == 0 { "auto".into() } else { format!("{} bytes", header.ring_size) };
            [
                ("UNICOMM_LINK", format!("{:?}", header.link()).to_lowercase()),
                ("UNICOMM_RING_SIZE", ring_size),
            ]
        };
        for ((name, mine), (_, first)) in std::iter::zip(shown(&Self::of(settings)), shown(self)) {
            if mine != first {
                let found = format!("rank {rank} has {mine} and rank 0 has {first}");
                return Err(Error::setting(name, found + "; give all ranks the same value"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_header_of_another_protocol_is_refused_with_both_versions() {
        let value =
            |version: &str| [version.as_bytes(), b"\n", bytemuck::bytes_of(&JobHeader::zeroed())].concat();
        assert!(JobHeader::read(1, &value(VERSION)).is_ok());
        let message = JobHeader::read(1, &value("0.1.0 (protocol 0)")).err().unwrap().to_string();
        assert!(message.contains(VERSION) && message.contains("protocol 0"), "{message}");
        assert!(JobHeader::read(1, VERSION.as_bytes()).is_err());
    }
}

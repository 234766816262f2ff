//! A list of hosts, and which ranks each gets.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use comm_backend::MOST_LOCAL_RANKS;
use comm_core::{Error, Result};

use super::hostfile::{self, Entry};

/// Where a job's ranks run, and how to get there.
#[derive(Debug)]
pub struct Hosts {
    /// Each host once, with its ranks in ascending order. None is without.
    pub(super) shares: Vec<(String, Vec<usize>)>,
    /// The remote shell and its options. `None` is ssh, or no shell for this machine.
    pub(super) shell: Option<Vec<OsString>>,
    /// What the user says to run as the agent, whoever owns it.
    pub(super) agent: Option<PathBuf>,
}

impl Hosts {
    /// Places `ranks` ranks on the hosts of `list`, such as `a:4,b:4`, or as many as it has slots.
    pub fn new(list: &str, ranks: Option<usize>, shell: Option<Vec<OsString>>) -> Result<Self> {
        let shares = place(list, ranks).map_err(|reason| Error::invalid("--hosts", reason))?;
        Ok(Self { shares, shell, agent: None })
    }

    /// The same for the `text` of the host file at `path`.
    pub fn of_file(
        path: &Path,
        text: &str,
        ranks: Option<usize>,
        shell: Option<Vec<OsString>>,
    ) -> Result<Self> {
        let refuse = |reason| Error::invalid("--hostfile", format!("{}: {reason}", path.display()));
        Ok(Self { shares: place(text, ranks).map_err(refuse)?, shell, agent: None })
    }

    /// Has the remote shell run `agent`, if there is one, in place of the `unicomm` that it would look for.
    pub fn with_agent(self, agent: Option<PathBuf>) -> Result<Self> {
        if agent.as_ref().is_some_and(|path| path.as_os_str().as_encoded_bytes().contains(&b'\n')) {
            return Err(Error::invalid("--agent", "the path has a line break in it; use another"));
        }
        Ok(Self { agent, ..self })
    }

    /// The number of ranks on all hosts.
    pub fn ranks(&self) -> usize {
        self.shares.iter().map(|share| share.1.len()).sum()
    }
}

fn place(list: &str, ranks: Option<usize>) -> Result<Vec<(String, Vec<usize>)>, String> {
    let entries = hostfile::read(list)?;
    let mentions = || entries.iter().flat_map(|entry| entry.names.iter().map(move |name| (name, entry)));
    let slots: usize = mentions().filter_map(|(_, entry)| entry.slots).sum();
    let mut uncounted = mentions().filter(|(_, entry)| entry.slots.is_none()).count();
    let ranks = ranks.unwrap_or(slots + uncounted);
    if slots + uncounted == 0 {
        return Err("name at least one host with a slot".into());
    } else if ranks > MOST_LOCAL_RANKS {
        return Err(format!("these are {ranks} ranks, and the most is {MOST_LOCAL_RANKS}"));
    } else if ranks > slots && uncounted == 0 {
        return Err(format!("{ranks} ranks do not fit in {slots} slots; add some, or lower -n"));
    }

    let (mut shares, mut unplaced) = (HashMap::<&String, Vec<usize>>::new(), 0..ranks);
    let mut to_divide = ranks.saturating_sub(slots);
    for (name, entry) in mentions() {
        let count = entry.slots.unwrap_or_else(|| {
            let part = to_divide.div_ceil(uncounted);
            (to_divide, uncounted) = (to_divide - part, uncounted - 1);
            part
        });
        unplaced.by_ref().take(count).for_each(|rank| shares.entry(name).or_default().push(rank));
    }
    for (name, Entry { line, max_slots, .. }) in mentions() {
        let count = shares.get(name).map_or(0, Vec::len);
        if let Some(most) = max_slots.filter(|&most| count > most) {
            return Err(format!(
                "line {line} allows {name} {most} slots, but with its other lines it has {count}"
            ));
        }
    }
    let mut shares = Vec::from_iter(shares.into_iter().map(|(name, ranks)| (name.clone(), ranks)));
    shares.sort_unstable_by_key(|share| share.1[0]);
    Ok(shares)
}

#[cfg(test)]
mod tests {
    use super::Hosts;

    #[test]
    fn ranks_fill_the_list_in_order() {
        for (list, ranks, expected) in [
            ("a,b", None, "a[0] b[1]"),
            ("a:3, b:1", None, "a[0, 1, 2] b[3]"),
            ("a\nb\nc\n", Some(5), "a[0, 1] b[2, 3] c[4]"),
            ("a,b,c", Some(2), "a[0] b[1]"),
            ("a:4,b:4", Some(5), "a[0, 1, 2, 3] b[4]"),
            ("a,b:1", Some(4), "a[0, 1, 2] b[3]"),
            ("a,b,a,b", None, "a[0, 2] b[1, 3]"),
            ("a\na\nb\nb\n", Some(3), "a[0, 1] b[2]"),
            ("head slots=0\nn[1-2] max_slots=2", None, "n1[0, 1] n2[2, 3]"),
            ("n[1-20000]", Some(2), "n1[0] n2[1]"),
            ("me@[fd00::1]:2,fd00::2", None, "me@fd00::1[0, 1] fd00::2[2]"),
        ] {
            let shares = Hosts::new(list, ranks, None).unwrap().shares;
            let found: Vec<_> = shares.iter().map(|(name, ranks)| format!("{name}{ranks:?}")).collect();
            assert_eq!(found.join(" "), expected);
        }
    }

    #[test]
    fn a_bad_list_is_refused() {
        for list in ["", " , ", "a:0", "a:", ":2", "a:two", "a:-1", "-x", "a;b", "a:16384,b", "a:99999999999"]
        {
            assert!(Hosts::new(list, None, None).is_err(), "{list:?}");
        }
        for (list, ranks, reason) in [
            ("a:1,b:2", Some(4), "3 slots"),
            ("# a\nb slots=0", None, "at least one host"),
            ("a\na max_slots=2", None, "line 2 allows a 2 slots"),
        ] {
            assert!(Hosts::new(list, ranks, None).unwrap_err().to_string().contains(reason), "{list:?}");
        }
    }
}

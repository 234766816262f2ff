//! A list of hosts, and which ranks each gets.

use std::ffi::OsString;

use comm_core::internal::MOST_LOCAL_RANKS;
use comm_core::{Error, Result};

/// Where a job's ranks run, and how to get there.
#[derive(Debug)]
pub struct Hosts {
    /// Each host once, with its ranks in ascending order. None is without.
    pub(super) shares: Vec<(String, Vec<usize>)>,
    /// The remote shell and its options. `None` is ssh, or no shell for this machine.
    pub(super) shell: Option<Vec<OsString>>,
}

impl Hosts {
    /// Places `ranks` ranks on the hosts of `list`, such as `a:4,b:4`, or as many as it has slots.
    pub fn new(list: &str, ranks: Option<usize>, shell: Option<Vec<OsString>>) -> Result<Self> {
        let refuse = |detail: String| Error::invalid("--hosts", detail);
        let items = list.split(|letter: char| letter == ',' || letter.is_whitespace());
        let items = items.filter(|item| !item.is_empty()).map(|item| {
            read_item(item).ok_or_else(|| {
                refuse(format!(
                    "found {item:?}, but it accepts HOST or HOST:SLOTS, with from 1 to {MOST_LOCAL_RANKS} slots"
                ))
            })
        });
        let items = items.collect::<Result<Vec<_>>>()?;
        let slots: usize = items.iter().filter_map(|item| item.1).sum();
        let mut uncounted = items.iter().filter(|item| item.1.is_none()).count();
        let ranks = ranks.unwrap_or(slots + uncounted);
        if items.is_empty() {
            return Err(refuse("name at least one host".into()));
        } else if ranks > MOST_LOCAL_RANKS {
            return Err(refuse(format!("these are {ranks} ranks, and the most is {MOST_LOCAL_RANKS}")));
        } else if ranks > slots && uncounted == 0 {
            return Err(refuse(format!("{ranks} ranks do not fit in {slots} slots; add some, or lower -n")));
        }

        let (mut shares, mut unplaced) = (Vec::<(String, Vec<usize>)>::new(), 0..ranks);
        let mut to_divide = ranks.saturating_sub(slots);
        for (name, slots) in items {
            let count = slots.unwrap_or_else(|| {
                let part = to_divide.div_ceil(uncounted);
                (to_divide, uncounted) = (to_divide - part, uncounted - 1);
                part
            });
            match shares.iter_mut().find(|share| share.0 == name) {
                Some(share) => share.1.extend(unplaced.by_ref().take(count)),
                None => shares.push((name, unplaced.by_ref().take(count).collect())),
            }
        }
        shares.retain(|share| !share.1.is_empty());
        Ok(Self { shares, shell })
    }

    /// The number of ranks on all hosts.
    pub fn ranks(&self) -> usize {
        self.shares.iter().map(|share| share.1.len()).sum()
    }
}

/// A host and its slots. An IPv6 address needs brackets to be followed by a count.
fn read_item(item: &str) -> Option<(String, Option<usize>)> {
    let (name, slots) = match item.rsplit_once(':') {
        Some((name, slots)) if name.ends_with(']') || !name.contains(':') => {
            (name, Some(slots.parse().ok().filter(|slots| (1..=MOST_LOCAL_RANKS).contains(slots))?))
        }
        _ => (item, None),
    };
    let name = name.replace(['[', ']'], "");
    // A shell would take a leading dash for an option, and ssh puts the name into commands of its own.
    let is_plain = |letter: char| letter.is_alphanumeric() || "-._@:%/+".contains(letter);
    (!name.is_empty() && !name.starts_with('-') && name.chars().all(is_plain)).then_some((name, slots))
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
        assert!(Hosts::new("a:1,b:2", Some(4), None).unwrap_err().to_string().contains("3 slots"));
    }
}

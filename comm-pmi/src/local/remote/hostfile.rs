//! Reads hosts and their slots, as they are written for Open MPI, MPICH, Slurm, PBS and LSF.
//!
//! A line holds hosts, with commas or spaces between them. A count of slots is joined to its host, as in
//! `a:2` and `a*2`, or follows it, as in `a 2` and `a slots=2`.

use std::net::{IpAddr, Ipv6Addr};

use comm_backend::MOST_LOCAL_RANKS;

use crate::hostlist;

/// The most names in a list. `PBS_NODEFILE` has one for each core, of which a job may use a few.
const MOST_NAMES: usize = 1 << 18;

/// How much of a bad line an error repeats.
const LONGEST_QUOTE: usize = 60;

/// One mention of a host, or of a range of them.
#[derive(Default)]
pub(super) struct Entry {
    pub(super) line: usize,
    /// Each as the remote shell is given it, with its user.
    pub(super) names: Vec<String>,
    pub(super) slots: Option<usize>,
    pub(super) max_slots: Option<usize>,
    /// Whether a count came as a word of its own.
    has_detached_count: bool,
    follows_comma: bool,
}

/// The error names the line, and says what is wrong with it.
pub(super) fn read(text: &str) -> Result<Vec<Entry>, String> {
    let (mut entries, mut room) = (Vec::new(), MOST_NAMES);
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        let line = without_comment(line).trim();
        let found = read_line(line, &mut room)
            .map_err(|reason| format!("line {number}, {}: {reason}", quote(line)))?;
        entries.extend(found.into_iter().map(|entry| Entry { line: number, ..entry }));
    }
    Ok(entries)
}

fn without_comment(line: &str) -> &str {
    let line = line.trim_start_matches('\u{feff}');
    let starts_word = |&at: &usize| !line[..at].ends_with(|letter: char| !letter.is_whitespace());
    let slashes = line.match_indices("//").map(|found| found.0).find(starts_word);
    &line[..line.find('#').into_iter().chain(slashes).min().unwrap_or(line.len())]
}

fn quote(text: &str) -> String {
    match text.char_indices().nth(LONGEST_QUOTE) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn read_line(line: &str, room: &mut usize) -> Result<Vec<Entry>, String> {
    let line = Vec::from_iter(line.split('=').map(str::trim)).join("=");
    let mut entries = Vec::<Entry>::new();
    for group in hostlist::split(&line, |letter| letter == ',') {
        for (index, word) in
            hostlist::split(group, char::is_whitespace).filter(|word| !word.is_empty()).enumerate()
        {
            match (word.split_once('='), entries.last_mut()) {
                (Some((key, value)), Some(entry)) => entry.set(key, value)?,
                (Some(_), None) => return Err(format!("{} must follow a host and a space", quote(word))),
                (None, Some(entry)) if is_number(word) && index > 0 => {
                    entry.set_slots(read_count(word, 1)?)?;
                }
                (None, _) if is_number(word) => {
                    return Err(format!(
                        "{} may be a count or a host; write HOST:SLOTS, even if the name is a number",
                        quote(word)
                    ));
                }
                (None, _) => {
                    let entry = read_host(word, *room)?;
                    *room -= entry.names.len();
                    entries.push(Entry { follows_comma: index == 0, ..entry });
                }
            }
        }
    }
    for entry in &mut entries {
        entry.slots = entry.slots.or(entry.max_slots);
        if entry.max_slots.is_some() && entry.slots > entry.max_slots {
            return Err("it has more slots than max_slots allows".into());
        }
    }
    for (first, second) in entries.iter().zip(entries.iter().skip(1)) {
        if first.slots.is_none() && second.has_detached_count {
            return Err("the count may be for one host or for several; give each host a line".into());
        } else if first.has_detached_count && second.slots.is_none() && !second.follows_comma {
            let word = quote(&second.names[0]);
            return Err(format!(
                "{word} may be a host or a remark; give a host a line, or put # before a remark"
            ));
        }
    }
    Ok(entries)
}

impl Entry {
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        match Key::of(key) {
            // Open MPI keeps ranks off a host with `slots=0`.
            Some(Key::Slots) => self.set_slots(read_count(value, 0)?)?,
            Some(Key::MaxSlots) if self.max_slots.is_some() => return Err("it gives max_slots twice".into()),
            Some(Key::MaxSlots) => {
                (self.max_slots, self.has_detached_count) = (Some(read_count(value, 0)?), true)
            }
            Some(Key::User) if self.names[0].contains('@') => return Err("it gives two users".into()),
            Some(Key::User) => {
                let user = plain(value)?;
                self.names.iter_mut().for_each(|name| *name = format!("{user}@{name}"));
            }
            None => {
                let advice = match key {
                    "port" => "; give the port in ssh's configuration, or in --remote-shell",
                    _ => "",
                };
                return Err(format!("{} is not one of slots, max_slots and user{advice}", quote(key)));
            }
        }
        Ok(())
    }

    fn set_slots(&mut self, count: usize) -> Result<(), String> {
        self.has_detached_count = true;
        self.slots.replace(count).map_or(Ok(()), |_| Err("it gives one host two counts of slots".into()))
    }
}

enum Key {
    Slots,
    MaxSlots,
    User,
}

impl Key {
    /// `user` is MPICH's, and the other spellings are Open MPI's.
    fn of(word: &str) -> Option<Self> {
        match &*word.to_ascii_lowercase().replace('-', "_") {
            "slots" | "cpu" | "count" => Some(Self::Slots),
            "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                Some(Self::MaxSlots)
            }
            "user" | "username" | "user_name" => Some(Self::User),
            _ => None,
        }
    }
}

/// Whether `word` is meant as a number, even a bad one such as `2.0`. An IPv4 address is not.
fn is_number(word: &str) -> bool {
    word.ends_with(|letter: char| letter.is_ascii_digit()) && word.parse::<f64>().is_ok()
}

fn read_count(text: &str, least: usize) -> Result<usize, String> {
    text.parse().ok().filter(|count| (least..=MOST_LOCAL_RANKS).contains(count)).ok_or_else(|| {
        let text = quote(text);
        format!("{text} is no count; write HOST:SLOTS, with from 1 to {MOST_LOCAL_RANKS} slots")
    })
}

/// Reads `[USER@]HOST[:SLOTS]`, where the host stands for at most `room` names.
fn read_host(word: &str, room: usize) -> Result<Entry, String> {
    let (user, host) = word.rsplit_once('@').map_or((None, word), |(user, host)| (Some(user), host));
    let user = user.map(plain).transpose()?.map_or(String::new(), |user| format!("{user}@"));
    // An address may end in `%` and its interface.
    let address = |text| str::split(text, '%').next().unwrap_or(text);
    let (host, slots) = match host.rsplit_once([':', '*']) {
        Some((name, _)) if !name.contains('%') && address(host).parse::<Ipv6Addr>().is_ok() => (host, None),
        Some((name, count)) if !count.ends_with(']') => {
            if name.contains(':') && !name.ends_with(']') {
                return Err("it has too many colons; write HOST:SLOTS, or [IPV6 ADDRESS]:SLOTS".into());
            }
            (name, Some(read_count(count, 1)?))
        }
        _ => (host, None),
    };
    let names = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(inside) if address(inside).parse::<IpAddr>().is_ok() => vec![plain(inside)?.into()],
        _ if host.contains('[') => hostlist::expand(host, MOST_NAMES)?,
        _ if host.to_ascii_lowercase().contains("slots") && Key::of(host).is_some() => {
            return Err(format!("{host} is no host; write HOST {host}=N"));
        }
        _ => vec![plain(host)?.into()],
    };
    if names.len() > room {
        return Err(format!("the list has more than {MOST_NAMES} names"));
    }
    let names =
        names.iter().map(|name| Ok(format!("{user}{}", plain(name)?))).collect::<Result<_, String>>()?;
    Ok(Entry { names, slots, ..Entry::default() })
}

/// A remote shell would take a leading dash for an option, and ssh puts the name into commands of its own.
/// A leading `+` is Open MPI's way to count in an allocation.
fn plain(name: &str) -> Result<&str, String> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-._@:%/+".contains(letter);
    match name.chars().find(|&letter| !is_plain(letter)) {
        Some(letter) => Err(format!("{letter:?} cannot be part of a name")),
        None if name.is_empty() => Err("a name is empty".into()),
        None if name.len() > hostlist::LONGEST_NAME => Err(format!("{} is too long for a name", quote(name))),
        None if name.starts_with(['-', '+']) => Err(format!("a name cannot start with {}", &name[..1])),
        None => Ok(name),
    }
}

#[cfg(test)]
mod tests {
    use super::read;

    fn shown(text: &str) -> String {
        let entries = read(text).unwrap_or_else(|error| panic!("{text:?}: {error}"));
        let show = |name: &String, slots: Option<usize>| {
            slots.map_or(name.clone(), |slots| format!("{name}={slots}"))
        };
        Vec::from_iter(
            entries.iter().flat_map(|entry| entry.names.iter().map(|name| show(name, entry.slots))),
        )
        .join(" ")
    }

    #[test]
    fn every_launchers_way_gives_the_same_slots() {
        for text in [
            "n1 slots=2\nn2 slots=3\n",
            "n1 slots = 2 max_slots=8\nn2\tmax-slots=3",
            "n1 cpu=2 // old\n// n9\nn2 SLOTS=3",
            "n1:2\nn2:3",
            "n1:2, n2:3,",
            "n1 2\nn2\t3",
            "n1 2 n2 3",
            "n1*2,n2*3",
            "\u{feff}# the small nodes\r\nn1 slots=2\r\n\r\n  n2 slots=3# spare, or n3\r\n",
            "# the small nodes\rn1 2\rn2\u{a0}3\r",
        ] {
            assert_eq!(shown(text), "n1=2 n2=3", "{text:?}");
        }
    }

    #[test]
    fn ranges_users_and_addresses_are_names() {
        for (text, expected) in [
            ("a\na\nb a,b", "a a b a b"),
            ("n[01-03,7]:2,m[1-2]", "n01=2 n02=2 n03=2 n7=2 m1 m2"),
            ("me@n[1, 3] slots=4,x", "me@n1=4 me@n3=4 x"),
            ("a:2 user=me\nb username=you slots=0", "me@a=2 you@b=0"),
            ("10.0.0.[8-9] 2\n10.0.0.1 10.0.0.2:3", "10.0.0.8=2 10.0.0.9=2 10.0.0.1 10.0.0.2=3"),
            ("me@[fd00::1]:2,fd00::2,[::1]", "me@fd00::1=2 fd00::2 ::1"),
            ("fd00::1:2 slots=3\nfe80::1%ib0 2\n[fe80::2%ib0]:4", "fd00::1:2=3 fe80::1%ib0=2 fe80::2%ib0=4"),
            ("7:1,inf,cpu,pod/a,me@site@a", "7=1 inf cpu pod/a me@site@a"),
        ] {
            assert_eq!(shown(text), expected);
        }
    }

    #[test]
    fn what_is_ambiguous_or_wrong_names_its_line() {
        for (line, reason) in [
            ("2", "a count or a host"),
            ("n1,2", "a count or a host"),
            ("4 n1", "a count or a host"),
            ("n1:2 3", "two counts"),
            ("n1 slots=2 slots=2", "two counts"),
            ("n1,n2 slots=2", "for one host or for several"),
            ("n1 4 all.q@n1 UNDEFINED", "a host or a remark"),
            ("n1 slots 2", "slots is no host"),
            ("n1 slots:2", "slots is no host"),
            ("slots=2", "must follow a host"),
            ("n1 slots=4 max_slots=2", "more slots than"),
            ("n1 slot=2", "not one of"),
            ("n1 port=22", "--remote-shell"),
            ("me@n1 user=you", "two users"),
            ("n1 2.0", "no count"),
            ("n1 -2", "no count"),
            ("n1 slots=", "no count"),
            ("n1:0", "no count"),
            ("n1:99999999999999999999", "no count"),
            ("n1:2:3", "too many colons"),
            ("fe80::1%ib0:2", "too many colons"),
            ("n[4-1]", "rising range"),
            ("n[1-4", "has no ]"),
            ("n[1-99999999999]", "more than 262144 names"),
            (":2", "empty"),
            ("n1;n2", "';'"),
            ("^n1", "'^'"),
            ("+n1", "start with +"),
            ("-oProxyCommand", "start with -"),
            ("-n[1-2]", "start with -"),
            ("n1 user=-x", "start with -"),
        ] {
            let error = read(&format!("# hosts\r\nn0\r\n{line}\r\n")).err().expect(line);
            assert!(error.starts_with(&format!("line 3, {line:?}: ")) && error.contains(reason), "{error}");
        }
    }
}

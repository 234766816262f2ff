//! How each kind of value is read from what people type, and written back.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use comm_core::{BlasChoice, BootstrapChoice, Choice, Error, GpuChoice, LinkChoice, Result, Simd};

use super::InterfacePattern;

/// One kind of value. `read` gets trimmed text, and accepts what `show` gives for any valid value.
pub(super) struct Syntax<T> {
    pub(super) accepts: &'static str,
    pub(super) read: fn(&str) -> Option<T>,
    pub(super) show: fn(&T) -> String,
}

impl<T: Clone> Syntax<T> {
    pub(super) fn parse(&self, name: &str, text: &str) -> Result<T> {
        let refuse = || Error::setting(name, format!("found {text:?}, but it accepts {}", self.accepts));
        (self.read)(text).ok_or_else(refuse)
    }

    /// Treats a value that a program gave as if it had been typed.
    pub(super) fn check(&self, name: &str, value: &T) -> Result<T> {
        let shown = (self.show)(value);
        let read = self.parse(name, &shown)?;
        // Showing loses a secret and part of a path that is not UTF-8, so keep what reading left alone.
        Ok(if (self.show)(&read) == shown { value.clone() } else { read })
    }
}

pub(super) const SWITCH: Syntax<bool> =
    Syntax { accepts: "on or off", read: read_switch, show: |&on| if on { "on" } else { "off" }.into() };

pub(super) const CHOICE: Syntax<Choice> = Syntax {
    accepts: "auto, on or off",
    read: |text| read_switch(text).map(Choice::from).or_else(|| read_variant([Choice::Auto], text)),
    show: show_variant,
};

/// The syntax of an enum whose values are typed as their names.
macro_rules! one_of {
    ($accepts:literal, $type:ident: $($name:ident),*) => {
        Syntax { accepts: $accepts, read: |text| read_variant([$($type::$name),*], text), show: show_variant }
    };
}

pub(super) const BOOTSTRAP: Syntax<BootstrapChoice> =
    one_of!("auto, local, pmix, pmi, mpi or tcp", BootstrapChoice: Auto, Local, Pmix, Pmi, Mpi, Tcp);

pub(super) const LINK: Syntax<LinkChoice> = one_of!("auto, tcp, mpi or ucx", LinkChoice: Auto, Tcp, Mpi, Ucx);

pub(super) const GPU: Syntax<GpuChoice> = one_of!("auto, cuda or hip", GpuChoice: Auto, Cuda, Hip);

pub(super) const BLAS: Syntax<BlasChoice> =
    one_of!("auto, openblas, mkl, blis or rust", BlasChoice: Auto, OpenBlas, Mkl, Blis, Rust);

pub(super) const DEVICE: Syntax<Option<usize>> = Syntax {
    accepts: "auto, or a device's number from 0",
    read: |text| unless("auto", text, text.parse().ok()),
    show: |device| device.map_or("auto".into(), |device| device.to_string()),
};

pub(super) const THREADS: Syntax<Option<usize>> = Syntax {
    accepts: "auto, or a whole number from 1 to 4096",
    read: |text| unless("auto", text, text.parse().ok().filter(|n| (1..=4096).contains(n))),
    show: DEVICE.show,
};

pub(super) const SIMD: Syntax<Option<Simd>> = Syntax {
    accepts: "auto, avx512, avx2, neon or scalar",
    read: |text| {
        let named = read_variant([Simd::Scalar, Simd::Neon, Simd::Avx2, Simd::Avx512], text);
        let hyphenated = text.eq_ignore_ascii_case("avx-512").then_some(Simd::Avx512);
        unless("auto", text, named.or(hyphenated))
    },
    show: |simd| simd.map_or("auto".into(), |simd| simd.to_string()),
};

/// More than any one machine has cores, and few enough that a slip of the finger is caught.
pub const MOST_LOCAL_RANKS: usize = 16384;

pub(super) const RANKS: Syntax<Option<usize>> = Syntax {
    accepts: "a whole number from 1 to 16384",
    read: |text| unless("none", text, text.parse().ok().filter(|n| (1..=MOST_LOCAL_RANKS).contains(n))),
    show: |ranks| ranks.map_or("none".into(), |ranks| ranks.to_string()),
};

pub(super) const PORT: Syntax<Option<u16>> = Syntax {
    accepts: "auto, or a port from 1 to 65535",
    read: |text| unless("auto", text, text.parse().ok().filter(|&port| port != 0)),
    show: |port| port.map_or("auto".into(), |port| port.to_string()),
};

pub(super) const HOST: Syntax<Option<String>> = Syntax {
    accepts: "auto, or a host name or IP address with no port",
    read: |text| {
        let address = text.trim_start_matches('[').trim_end_matches(']').parse::<std::net::IpAddr>();
        let is_name = (1..=253).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        unless("auto", text, address.ok().map(|ip| ip.to_string()).or(is_name.then(|| text.into())))
    },
    show: |host| host.clone().unwrap_or("auto".into()),
};

pub(super) const INTERFACES: Syntax<Option<String>> = Syntax {
    accepts: "auto, or interfaces and subnets such as ib0,eth*,10.1.0.0/16",
    read: |text| unless("auto", text, InterfacePattern::list(text).map(|_| text.into())),
    show: HOST.show,
};

pub(super) const LIBRARY: Syntax<Option<PathBuf>> = Syntax {
    accepts: "auto, or the path, directory or file name of a library",
    read: |text| unless("auto", text, (!text.is_empty()).then(|| text.into())),
    show: |path| path.as_ref().map_or("auto".into(), |path| path.display().to_string()),
};

/// A switch is refused, or `UNICOMM_TRACE=1` would leave a file of that name.
pub(super) const FILE: Syntax<Option<PathBuf>> = Syntax {
    accepts: "off, or the path of a file",
    read: |text| match read_switch(text) {
        Some(is_on) => (!is_on).then_some(None),
        None => (!text.is_empty()).then(|| Some(text.into())),
    },
    show: |path| path.as_ref().map_or("off".into(), |path| path.display().to_string()),
};

pub(super) const COUNT: Syntax<u64> = Syntax {
    accepts: "a whole number from 1",
    read: |text| text.parse().ok().filter(|&count| count > 0),
    show: u64::to_string,
};

const SECRET_WORDS: [&str; 4] = ["", "none", "auto", "off"];

/// Never shown, because what `unicomm info` prints is pasted into bug reports. `off` is the secret that
/// everybody knows. The words for no value must not become two more of those.
pub(super) const SECRET: Syntax<Option<String>> = Syntax {
    accepts: "any text",
    read: |text| match text.to_ascii_lowercase() {
        word if SECRET_WORDS.contains(&&*word) => Some((word == "off").then_some(word)),
        _ => Some(Some(text.into())),
    },
    show: |secret| match secret.as_deref() {
        None => "none".into(),
        Some("off") => "off".into(),
        // In capitals, so that `check` sees that a word from code has yet to be read.
        Some(word) if SECRET_WORDS.contains(&&*word.trim().to_ascii_lowercase()) => {
            word.trim().to_uppercase()
        }
        Some(_) => "(hidden)".into(),
    },
};

pub(super) const RING_SIZE: Syntax<Option<usize>> = Syntax {
    accepts: "auto, or a size from 64 KiB to 64 MiB",
    read: |text| unless("auto", text, read_size(text).filter(|size| (64 << 10..=64 << 20).contains(size))),
    show: |size| size.map_or("auto".into(), show_size),
};

pub(super) const TIME: Syntax<Duration> =
    Syntax { accepts: "a time such as 500ms, 30s or 2min", read: read_time, show: |&time| show_time(time) };

pub(super) const POSITIVE_TIME: Syntax<Duration> = Syntax {
    accepts: "a time above zero, such as 30s or 2min",
    read: |text| read_time(text).filter(|time| !time.is_zero()),
    show: TIME.show,
};

pub(super) const TIME_LIMIT: Syntax<Option<Duration>> = Syntax {
    accepts: "off, or a time such as 500ms, 30s or 2min",
    read: |text| match (read_switch(text), read_time(text)) {
        (_, Some(time)) => Some((!time.is_zero()).then_some(time)),
        (Some(false), _) => Some(None),
        _ => unless("none", text, None).or(unless("never", text, None)),
    },
    show: |limit| limit.map_or("off".into(), show_time),
};

/// The kernel probes a quiet connection at most once a second.
pub(super) const SILENCE: Syntax<Option<Duration>> = Syntax {
    accepts: "off, or a time of at least 2s",
    read: |text| (TIME_LIMIT.read)(text).filter(|limit| limit.is_none_or(|time| time.as_secs() >= 2)),
    show: TIME_LIMIT.show,
};

/// An optional value, for which `word` stands for no value.
fn unless<T>(word: &str, text: &str, value: Option<T>) -> Option<Option<T>> {
    if text.eq_ignore_ascii_case(word) { Some(None) } else { value.map(Some) }
}

fn read_variant<T: Debug>(variants: impl IntoIterator<Item = T>, text: &str) -> Option<T> {
    variants.into_iter().find(|variant| show_variant(variant).eq_ignore_ascii_case(text))
}

fn show_variant(variant: &impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

fn read_switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" | "y" => Some(true),
        "off" | "0" | "false" | "no" | "n" => Some(false),
        _ => None,
    }
}

/// Splits `1.5 GiB` into its number, which is finite and not negative, and its unit in lower case.
fn read_quantity(text: &str) -> Option<(f64, String)> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let value = number.trim_end().parse::<f64>().ok().filter(|value| value.is_finite() && *value >= 0.0)?;
    Some((value, text[number.len()..].to_lowercase()))
}

/// Reads a number of bytes as people type it. Every unit is a power of 1024.
pub fn read_size(text: &str) -> Option<usize> {
    let (number, unit) = read_quantity(text)?;
    let shift = match unit.as_str() {
        "" | "b" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        _ => return None,
    };
    Some((number * (1u64 << shift) as f64) as usize)
}

fn show_size(size: usize) -> String {
    let unit =
        [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|unit| size.trailing_zeros() >= unit.0);
    unit.map_or(size.to_string(), |(shift, unit)| format!("{} {unit}", size >> shift))
}

/// Adding a longer time to an `Instant` could overflow, and no job can tell the difference.
const LONGEST_TIME: Duration = Duration::from_secs(100 * 365 * 86400);

/// Reads a time as people type it. A bare number is seconds.
pub fn read_time(text: &str) -> Option<Duration> {
    let (number, unit) = read_quantity(text)?;
    let seconds = match unit.as_str() {
        "ns" => 1e-9,
        "us" | "µs" => 1e-6,
        "ms" | "msec" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86400.0,
        _ => return None,
    };
    Duration::try_from_secs_f64((number * seconds).min(LONGEST_TIME.as_secs_f64())).ok()
}

fn show_time(time: Duration) -> String {
    match time.as_secs() {
        seconds if seconds == 0 || time.subsec_nanos() != 0 => format!("{time:?}"),
        seconds if seconds % 3600 == 0 => format!("{}h", seconds / 3600),
        seconds if seconds % 60 == 0 => format!("{}min", seconds / 60),
        seconds => format!("{seconds}s"),
    }
}

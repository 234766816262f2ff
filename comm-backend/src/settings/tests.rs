//! Settings read as people type them, and the manual agrees with the table.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use comm_core::{BootstrapChoice, Choice};

use super::*;

fn read(name: &str, text: &str) -> Result<Settings> {
    Settings::from_variables([(name, text)])
}

#[test]
fn values_read_as_people_type_them() {
    for text in ["tcp", "TCP", " tcp\n"] {
        assert_eq!(read("UNICOMM_BOOTSTRAP", text).unwrap().bootstrap, BootstrapChoice::Tcp);
    }
    for (text, size) in [("64k", 65536), ("65537", 65537), ("1 MiB", 1 << 20), ("1.5M", 3 << 19)] {
        assert_eq!(read("UNICOMM_RING_SIZE", text).unwrap().ring_size, Some(size), "{text}");
    }
    for (text, ms) in [("30s", 30000), ("2.5", 2500), ("1", 1000), ("250 MS", 250), ("2min", 120000)] {
        assert_eq!(read("UNICOMM_TIMEOUT", text).unwrap().timeout, Some(Duration::from_millis(ms)), "{text}");
    }
    for text in ["off", "0", "None", "0s"] {
        assert_eq!(read("UNICOMM_WARN_AFTER", text).unwrap().warn_after, None, "{text}");
    }
    for (text, choice) in [("1", Choice::On), ("No", Choice::Off), ("AUTO", Choice::Auto)] {
        assert_eq!(read("UNICOMM_SPIN", text).unwrap().spin, choice);
    }
    assert_eq!(read("UNICOMM_RENDEZVOUS_HOST", "[::1]").unwrap().rendezvous_host.unwrap(), "::1");
}

#[test]
fn only_off_is_a_secret_that_everybody_knows() {
    for (text, given, shown) in [("None", None, "none"), ("auto", None, "none"), ("OFF", Some("off"), "off")]
    {
        let (typed, mut code) = (read("UNICOMM_SECRET", text).unwrap(), Settings::default());
        (code.secret, code.origins.secret) = (Some(text.into()), Origin::Code);
        for settings in [typed, Settings::default().overridden_by(&code).unwrap()] {
            assert_eq!(settings.secret.as_deref(), given);
            assert!(settings.entries().any(|entry| entry.name == "UNICOMM_SECRET" && entry.value == shown));
        }
    }
    let mut code = Settings::default();
    (code.secret, code.origins.secret) = (Some(String::new()), Origin::Code);
    assert_eq!(Settings::default().overridden_by(&code).unwrap().secret, None);
}

#[test]
fn empty_means_unset() {
    let settings = read("UNICOMM_WARN_AFTER", "  ").unwrap();
    assert_eq!(settings.warn_after, Some(Duration::from_secs(30)));
    assert_eq!(settings.origins.warn_after, Origin::Default);
}

#[test]
fn a_bad_value_names_the_variable_and_what_it_accepts() {
    for (name, texts, accepts) in [
        ("UNICOMM_RANKS", &["0", "-1", "2.5", "four", "99999999999999999999"][..], "from 1 to 16384"),
        ("UNICOMM_TIMEOUT", &["-1", "nan", "inf", "5 parsecs", "s", "on", "é"], "30s"),
        ("UNICOMM_STARTUP_TIMEOUT", &["0"], "above zero"),
        ("UNICOMM_RING_SIZE", &["1k", "1 GiB", "1e300"], "64 KiB to 64 MiB"),
        ("UNICOMM_BOOTSTRAP", &["smoke"], "pmix"),
        ("UNICOMM_INTERFACE", &["10.0.0.0/33", "eth0,,eth1", "eth0/8", "10.0.0", "e*0"], "subnets"),
        ("UNICOMM_INTERFACE", &["^", "^^lo", "lo^", "^lo,", "eth0^eth1"], "subnets"),
        ("UNICOMM_LINK_TIMEOUT", &["1s", "soon"], "at least 2s"),
        ("UNICOMM_RENDEZVOUS_PORT", &["0", "65536"], "65535"),
        ("UNICOMM_RENDEZVOUS_HOST", &["node:80", "a b"], "no port"),
    ] {
        for text in texts {
            let message = read(name, text).unwrap_err().to_string();
            assert!(message.starts_with(name) && message.contains(text), "{message}");
            assert!(message.contains(accepts), "{message}");
        }
    }
    let error = Settings::from_variables([("UNICOMM_RANKS", OsStr::from_bytes(b"\xff"))]).unwrap_err();
    assert!(error.to_string().contains("UNICOMM_RANKS"));
}

#[test]
fn code_overrides_variables_within_the_same_limits() {
    let variables = Settings::from_variables([("UNICOMM_RANKS", "3"), ("UNICOMM_BIND", "off")]).unwrap();
    let mut code = Settings::default();
    (code.ranks, code.origins.ranks) = (Some(5), Origin::Code);
    (code.timeout, code.origins.timeout) = (Some(Duration::MAX), Origin::Code);
    code.set("UNICOMM_SECRET", "swordfish", Origin::Code).unwrap();
    let both = variables.clone().overridden_by(&code).unwrap();
    assert_eq!((both.ranks, both.bind, both.secret.as_deref()), (Some(5), false, Some("swordfish")));
    let origins = &both.origins;
    assert_eq!(
        [origins.ranks, origins.bind, origins.spin],
        [Origin::Code, Origin::Variable, Origin::Default]
    );
    assert!(std::time::Instant::now().checked_add(both.timeout.unwrap()).is_some());
    assert!(!format!("{both:?}").contains("swordfish"));
    code.ranks = Some(0);
    assert!(matches!(variables.overridden_by(&code), Err(Error::Setting { .. })));
}

#[test]
fn an_unknown_name_gets_the_nearest_match() {
    for (typed, nearest) in [
        ("UNICOMM_RANK", "UNICOMM_RANKS"),
        ("UNICOMM_TIMEUOT", "UNICOMM_TIMEOUT"),
        ("UNICOMM_timeout", "UNICOMM_TIMEOUT"),
        ("UNICOMM_PORT", "UNICOMM_RENDEZVOUS_PORT"),
    ] {
        let warnings =
            warnings_about([typed, "PATH", "UNICOMM_BIND", "UNICOMM_JOB_RANK"].map(OsString::from));
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].starts_with(typed) && warnings[0].ends_with(nearest), "{warnings:?}");
    }
}

#[test]
fn the_manual_matches_the_table() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md")).unwrap();
    let table = manual.lines().skip_while(|line| !line.starts_with("| Variable | Default |")).skip(2);
    let found: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    let rows: Vec<_> = Settings::default()
        .entries()
        .map(|row| format!("| `{}` | {} | {} | {} |", row.name, row.value, row.accepts, row.help))
        .collect();
    assert!(found == rows, "the rows of docs/settings.md should be:\n{}\n", rows.join("\n"));
}

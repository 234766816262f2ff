//! The fuzz target `settings`: any text in any variable.

use std::net::Ipv4Addr;
use std::time::Instant;

use comm_core::Error;
use comm_fuzz::{Input, Part, Seed};

use super::{InterfacePattern, NAMES, Origin, ReadSettings, Settings, warnings_about};

const TYPED: [&str; 12] = [
    "auto",
    " On ",
    "4",
    "1.5 MiB",
    "64k",
    "2.5e3ms",
    "3 min",
    "never",
    "TCP",
    "[fd00::1]",
    "avx2",
    "ib0, eth*,^10.1.0.0/16,::1/64",
];

fn shown(settings: &Settings, name: &str) -> String {
    settings.entries().find(|entry| entry.name == name).unwrap().value
}

/// A bad value gets an error with the variable's name. A good one can be shown, typed again and used.
fn value(mut input: Input<'_>) -> bool {
    let (name, text) = (NAMES[input.below(NAMES.len())], input.text());
    let mut settings = Settings::default();
    if let Err(error) = settings.set(name, &text, Origin::Code) {
        assert!(matches!(error, Error::Setting { .. }) && error.to_string().contains(name), "{error}");
        return false;
    }
    let first = shown(&settings, name);
    let again = Settings::from_variables([(name, &first)]).expect("what is shown can be typed");
    assert!(name == "UNICOMM_SECRET" || shown(&again, name) == first, "{first:?} reads as another value");
    Settings::default().overridden_by(&settings).expect("what can be typed can be set in code");

    let Settings { grace, startup_timeout, timeout, link_timeout, warn_after, .. } = settings;
    for time in [timeout, link_timeout, warn_after].into_iter().flatten().chain([grace, startup_timeout]) {
        assert!(Instant::now().checked_add(time).is_some());
    }
    for pattern in settings.interface.iter().flat_map(|list| InterfacePattern::list(list).unwrap().concat()) {
        let own = if let InterfacePattern::Subnet(ip, _) = pattern { ip } else { Ipv4Addr::LOCALHOST.into() };
        let name = if let InterfacePattern::Name(name) | InterfacePattern::Prefix(name) = pattern {
            name
        } else {
            ""
        };
        assert!(pattern.matches(name, own), "{pattern:?} does not select itself");
    }
    true
}

/// An unknown name gets one line, with a known name in it.
fn name(input: Input<'_>) -> bool {
    let name = format!("UNICOMM_{}", input.text().chars().take(40).collect::<String>());
    let Some(warning) = warnings_about([name.into()]).pop() else { return false };
    assert!(!warning.contains(char::is_control) && NAMES.iter().any(|known| warning.ends_with(known)));
    true
}

#[test]
fn settings() {
    let mut seeds = Vec::new();
    for (index, name) in NAMES.iter().enumerate() {
        let good = TYPED.into_iter().filter(|text| Settings::from_variables([(name, text)]).is_ok());
        seeds.extend(good.map(|text| Seed::default().numbers(&[index as u64]).rest(text)));
    }
    comm_fuzz::run(&[Part { body: value, seeds }, Part { body: name, seeds: vec![b"PORT".into()] }]);
}

//! Warnings go to the program's logger if it takes them, and otherwise to stderr.

use log::{LevelFilter, Log, Metadata, Record};

use crate::support::job::{Job, report};

struct Reporter;

impl Log for Reporter {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        report(format_args!("{} {} {}", record.level(), record.target(), record.args()));
    }

    fn flush(&self) {}
}

#[test]
fn a_warning_goes_to_exactly_one_place() {
    if let Ok(level) = std::env::var("LOG_LEVEL") {
        log::set_logger(&Reporter).unwrap();
        log::set_max_level(level.parse::<LevelFilter>().unwrap());
    }
    let job = Job::of(|world, _| world.finalize());
    for (level, is_logged) in [(None, false), (Some("error"), false), (Some("warn"), true)] {
        let mut settings = vec![("UNICOMM_TIMEOUTT", "1s")];
        settings.extend(level.map(|level| ("LOG_LEVEL", level)));
        let outcome = job.run(2, "", &settings);
        let is_it = |line: &&str| line.starts_with("WARN unicomm ") && line.contains("UNICOMM_TIMEOUTT");
        let places = (outcome.reports().iter().any(is_it), outcome.stderr.contains("UNICOMM_TIMEOUTT"));
        assert_eq!((outcome.status, places), (Some(0), (is_logged, !is_logged)), "{outcome:#?}");
    }
}

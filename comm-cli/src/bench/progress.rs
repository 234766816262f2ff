//! Shows how far the run is, on standard error: one line that changes on a terminal, and at most ten in a log.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use comm_cli::timing::Case;

use crate::units::counted;

const CLEAR_LINE: &str = "\r\x1b[K";

/// The shortest time between two lines of a log.
const LOG_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Progress {
    is_terminal: bool,
    /// When the log got its last line, and how many tenths were done then.
    logged: (Instant, u32),
}

impl Progress {
    pub(super) fn start(cases: usize, ranks: usize, time: Duration) -> Self {
        let (cases, ranks, seconds) =
            (counted(cases, "case"), counted(ranks, "rank"), time.as_secs_f64().max(1.0));
        let others = if ranks == "1 rank" {
            "; messages and one-sided calls need a launcher and two ranks"
        } else {
            ""
        };
        say(&format!("unicomm bench: {cases} on {ranks}, for about {seconds:.0} s{others}\n"));
        let is_dumb = std::env::var_os("TERM").is_none_or(|name| name == "dumb");
        Self { is_terminal: io::stderr().is_terminal() && !is_dumb, logged: (Instant::now(), 0) }
    }

    pub(super) fn show(&mut self, done: f64, case: Case) {
        let (line, tenths) =
            (format!("unicomm bench: {:2}%, at {case}", (done * 100.0) as u32), (done * 10.0) as u32);
        if self.is_terminal {
            say(&format!("{CLEAR_LINE}{line}"));
        } else if tenths > self.logged.1 && self.logged.0.elapsed() >= LOG_PAUSE {
            self.logged = (Instant::now(), tenths);
            say(&(line + "\n"));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            say(CLEAR_LINE);
        }
    }
}

/// A closed standard error is no reason to lose the results.
fn say(text: &str) {
    _ = io::stderr().write_all(text.as_bytes());
}

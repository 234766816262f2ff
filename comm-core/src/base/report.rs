//! Where warnings and reports go.

use std::fmt::Display;
use std::io::Write;

/// Gives `text` to the program's logger, if that takes warnings of the target `unicomm`. Otherwise it prints it on
/// stderr, in one write, and does not mind if that is closed.
pub fn warn(text: impl Display) {
    if log::log_enabled!(target: "unicomm", log::Level::Warn) {
        log::warn!(target: "unicomm", "{text}");
        // The process may be about to end.
        log::logger().flush();
    } else {
        let _ = std::io::stderr().write_all(format!("unicomm: {text}\n").as_bytes());
    }
}

//! What the cases share: ways to run them, data to send, and the answers to expect.

#[macro_use]
pub(crate) mod run;

pub(crate) mod job;

pub(crate) use comm_test::{data, order, seccomp, serial};

/// Asserts that a call failed with the given variant of `Error`, and gives the error's message.
macro_rules! assert_fails {
    ($result:expr, $($variant:pat_param)|+ $(if $guard:expr)?) => {
        match $result {
            #[allow(unused_imports)]
            Err(error) => {
                use unicomm::Error::*;
                assert!(matches!(&error, $($variant)|+ $(if $guard)?), "the wrong error: {error:?}");
                error.to_string()
            }
            Ok(_) => panic!("`{}` should have failed", stringify!($result)),
        }
    };
}

/// How a message names the line on which this stands.
macro_rules! here {
    () => {
        format!("at {}:{}", file!(), line!())
    };
}

/// Asserts that a message mentions each of `words`.
#[track_caller]
pub(crate) fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is missing from {message:?}");
    }
}

/// This rank's neighbours on a ring of the team's ranks: the one before it and the one after.
pub(crate) fn neighbours(team: &unicomm::Team) -> (usize, usize) {
    ((team.rank() + team.size() - 1) % team.size(), (team.rank() + 1) % team.size())
}

/// Makes this rank late. No case may need the delay to pass: it only makes a wrong order likely to show.
pub(crate) fn dawdle() {
    std::thread::sleep(std::time::Duration::from_millis(10));
}

/// Runs a test in which ranks must keep up with a clock that the product reads. A busy machine can hold a rank back for longer
/// than a short `time`, so only a failure with a much longer one counts.
pub(crate) fn in_time(time: std::time::Duration, test: impl Fn(std::time::Duration)) {
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(time))).is_err() {
        test(time * 16);
    }
}

/// Waits for other ranks of this process, outside unicomm.
pub(crate) fn meet_outside(barrier: &std::sync::Barrier) -> unicomm::Result<()> {
    barrier.wait();
    Ok(())
}

/// Panics without the message that would clutter the output of a passing test.
pub(crate) fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("a panic that the test intends"))
}

/// A figure in kibibytes from a file of `/proc`, in bytes.
pub(crate) fn proc_bytes(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let figure = line.unwrap_or_else(|| panic!("{file} has no {field}")).trim_end_matches("kB").trim();
    figure.parse::<usize>().unwrap() * 1024
}

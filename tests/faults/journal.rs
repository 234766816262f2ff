//! The file through which the stage and the ranks give each other cues, whatever becomes of the job.
//!
//! A line is the monotonic clock in seconds, a word for the event, and its details.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::Duration;

/// It stays open, for ranks that run out of descriptors.
static FILE: LazyLock<File> = LazyLock::new(|| {
    let file = File::options().create(true).read(true).append(true).open("/run/cluster/journal");
    file.expect("this runs inside xtask/cluster/nodes")
});

pub(crate) const TICK: Duration = Duration::from_millis(3);

pub(crate) fn note(event: &str) {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    let line = format!("{}.{:09} {}\n", time.tv_sec, time.tv_nsec, event.replace('\n', " "));
    (&*FILE).write_all(line.as_bytes()).unwrap();
}

pub(crate) fn text() -> String {
    let mut bytes = vec![0; FILE.metadata().unwrap().len() as usize];
    FILE.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The rest of the first line that begins with these words.
pub(crate) fn find(words: &str) -> Option<String> {
    text().lines().find_map(|line| {
        let rest = line.split_once(' ')?.1.strip_prefix(words)?;
        (rest.is_empty() || rest.starts_with(' ')).then(|| rest.trim_start().to_owned())
    })
}

pub(crate) fn has(words: &str) -> bool {
    find(words).is_some()
}

/// The stage ends the cluster if this takes too long.
pub(crate) fn wait_for(words: &str) {
    while !has(words) {
        std::thread::sleep(TICK);
    }
}

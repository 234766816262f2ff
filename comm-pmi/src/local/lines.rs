//! Merges the ranks' output into one stream of whole lines, in bounded memory.
//!
//! A finished line is written at once. An unfinished one, such as a prompt, is shown after a moment, and
//! its rank then holds the stream until it ends the line. If it takes too long, or the line is a progress
//! bar, a rank that is waiting ends the line for it.

use std::io::Write;
use std::time::{Duration, Instant};

/// How long an unfinished line is kept back. Most are finished by the next write.
const SHOW_AFTER: Duration = Duration::from_millis(40);

/// How long a rank waits for another to finish the line that it has begun to show.
const PATIENCE: Duration = Duration::from_secs(2);

/// A rank with this much waiting is not read, and so blocks, until some has been written.
const FULL: usize = 64 << 10;

#[derive(Default)]
struct Source {
    waiting: Vec<u8>,
    /// How much of `waiting` is finished lines.
    finished: usize,
    /// When the oldest of `waiting` came.
    since: Option<Instant>,
    is_closed: bool,
}

/// A line of which only the beginning has been written.
struct OpenLine {
    rank: usize,
    is_progress: bool,
    ends_in_return: bool,
    /// When its rank last had a full buffer: a long line that is flowing is not interrupted.
    flowed_at: Option<Instant>,
}

pub(super) struct Lines {
    sources: Vec<Source>,
    prefixes: bool,
    open: Option<OpenLine>,
}

impl Lines {
    /// After the ranks comes one more source, the launcher, whose lines get no prefix.
    pub(super) fn new(ranks: usize, prefixes: bool) -> Self {
        Self { sources: (0..=ranks).map(|_| Source::default()).collect(), prefixes, open: None }
    }

    pub(super) fn has_room(&self, rank: usize) -> bool {
        self.sources[rank].waiting.len() < FULL
    }

    pub(super) fn is_mid_line(&self) -> bool {
        self.open.is_some()
    }

    pub(super) fn push(&mut self, rank: usize, bytes: &[u8], now: Instant) {
        let source = &mut self.sources[rank];
        if let Some(last) = bytes.iter().rposition(|&byte| byte == b'\n') {
            source.finished = source.waiting.len() + last + 1;
        }
        source.waiting.extend(bytes);
        source.since.get_or_insert(now);
    }

    pub(super) fn close(&mut self, rank: usize) {
        self.sources[rank].is_closed = true;
    }

    /// Notes that the reader of the stream held everything up for this long, which is no rank's fault.
    pub(super) fn excuse(&mut self, delay: Duration) {
        let times = self.sources.iter_mut().map(|source| &mut source.since);
        times.chain(self.open.as_mut().map(|open| &mut open.flowed_at)).flatten().for_each(|at| *at += delay);
    }

    /// Appends to `out` all that may be written now, and returns when more may be.
    pub(super) fn drain(&mut self, out: &mut Vec<u8>, now: Instant) -> Option<Instant> {
        // The rank that holds the stream goes first, since it may free it. Unfinished lines go last.
        let (ranks, first) = (self.sources.len(), self.open.as_ref().map_or(0, |open| open.rank));
        if let Some(source) = self.open.as_ref().map(|open| &self.sources[open.rank]) {
            let len = if source.finished > 0 { source.finished } else { source.waiting.len() };
            self.write(first, len, out, now);
        }
        for whole_lines_only in [true, false] {
            for rank in (first + 1..ranks).chain(0..=first) {
                let source = &self.sources[rank];
                let len = if whole_lines_only { source.finished } else { source.waiting.len() };
                if len > 0 && self.due(rank).is_some_and(|due| due <= now) {
                    self.write(rank, len, out, now);
                }
            }
        }
        (0..ranks).filter_map(|rank| self.due(rank)).min()
    }

    fn due(&self, rank: usize) -> Option<Instant> {
        let source = &self.sources[rank];
        let since = source.since?;
        let is_urgent = source.finished > 0 || source.is_closed || !self.has_room(rank);
        Some(match &self.open {
            Some(open) if open.rank != rank && !self.sources[open.rank].is_closed => match open.flowed_at {
                Some(flowed_at) => since.max(flowed_at) + PATIENCE,
                None if !open.is_progress => since + PATIENCE,
                None if is_urgent => since,
                None => since + SHOW_AFTER,
            },
            _ if is_urgent => since,
            _ => since + SHOW_AFTER,
        })
    }

    fn write(&mut self, rank: usize, len: usize, out: &mut Vec<u8>, now: Instant) {
        if len == 0 {
            return;
        }
        if self.open.take_if(|open| open.rank != rank).is_some() {
            out.push(b'\n');
        }
        let has_prefix = self.prefixes && rank + 1 < self.sources.len();
        let source = &mut self.sources[rank];
        let bytes = &source.waiting[..len];
        if has_prefix {
            let mut at_start = self.open.as_ref().is_none_or(|open| open.ends_in_return);
            let mut is_blank = self.open.is_none() || !at_start;
            // A carriage return starts a line over, so it needs the prefix again, unless it ends the line.
            for piece in bytes.split_inclusive(|byte| b"\r\n".contains(byte)) {
                if at_start && piece != b"\r" && (is_blank || piece != b"\n") {
                    let _ = write!(out, "[{rank}] ");
                }
                out.extend(piece);
                (at_start, is_blank) = (true, piece.ends_with(b"\n"));
            }
        } else {
            out.extend(bytes);
        }
        if bytes.ends_with(b"\n") {
            self.open = None;
        } else {
            let new = OpenLine { rank, is_progress: false, ends_in_return: false, flowed_at: None };
            let open = self.open.get_or_insert(new);
            open.is_progress |= bytes.contains(&b'\r');
            open.ends_in_return = bytes.ends_with(b"\r");
            // Any write of a page or more comes from a long line, not from a row of dots.
            open.flowed_at = (len >= 4096).then_some(now).or(open.flowed_at);
        }
        source.waiting.drain(..len);
        source.finished = 0;
        source.since = (!source.waiting.is_empty()).then_some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays writes, each a time in milliseconds, a rank and its text, and returns the merged stream.
    fn play(prefixes: bool, writes: &[(u64, usize, &str)]) -> String {
        let (start, mut lines, mut out) = (Instant::now(), Lines::new(3, prefixes), Vec::new());
        let mut due: Option<Instant> = None;
        for &(time, rank, text) in writes {
            let now = start + Duration::from_millis(time);
            while let Some(at) = due.filter(|&at| at <= now) {
                due = lines.drain(&mut out, at);
            }
            if text.is_empty() {
                lines.close(rank)
            } else {
                lines.push(rank, text.as_bytes(), now)
            }
            due = lines.drain(&mut out, now);
        }
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_line_written_in_slow_pieces_stays_whole() {
        let writes = [(0, 0, "a"), (1, 1, "b"), (500, 2, "c\n"), (900, 1, "b\n"), (1000, 0, "a\nd")];
        assert_eq!(play(false, &writes), "aa\nbb\nc\n");
    }

    #[test]
    fn a_prompt_shows_and_holds_others_back_only_for_a_while() {
        assert_eq!(play(true, &[(0, 0, "name? "), (100, 1, "x\n"), (200, 2, "")]), "[0] name? ");
        assert_eq!(play(true, &[(0, 0, "name? "), (100, 1, "x\n"), (2200, 2, "")]), "[0] name? \n[1] x\n");
    }

    #[test]
    fn a_progress_bar_holds_nobody_back_and_keeps_its_prefix() {
        let writes =
            [(0, 0, "\r1%"), (50, 0, "\r2%"), (60, 1, "x\r\n\n"), (70, 0, "\rdone\r"), (200, 0, "\n")];
        assert_eq!(play(true, &writes), "\r[0] 1%\r[0] 2%\n[1] x\r\n[1] \n\r[0] done\r\n");
    }

    #[test]
    fn last_lines_without_an_end_are_kept_apart() {
        assert_eq!(play(false, &[(0, 0, "a"), (1, 1, "b"), (2, 0, ""), (3, 1, "")]), "a\nb");
    }

    #[test]
    fn a_long_line_that_keeps_flowing_is_not_cut() {
        let long = "x".repeat(FULL);
        let writes = [(0, 0, &*long), (1, 1, "y\n"), (1500, 0, &long), (3000, 0, &long), (4500, 0, "\n")];
        assert_eq!(play(false, &writes), long.repeat(3) + "\ny\n");
    }
}

//! Copies a process's output into its log, as lines.
//!
//! A progress bar redraws itself after a `\r`, many times a second. Only an occasional drawing
//! becomes a line, so that it does not push everything else out of the log.

use std::io::{PipeReader, Read};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::log_file::LogWriter;

/// Longer lines are split at this many bytes.
const MAX_LINE_BYTES: usize = 64 << 10;
const DRAWING_INTERVAL: Duration = Duration::from_secs(5);
/// An unfinished line is written after this much silence, since it may be all that a process that
/// hangs has to say.
const SILENCE: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

/// Returns when every writer has closed the pipe.
pub fn copy_to_log(mut pipe: PipeReader, log: &mut LogWriter) {
    let mut splitter = LineSplitter::default();
    let mut buffer = vec![0; 64 << 10];
    loop {
        let timeout = splitter.holds_text().then_some(&SILENCE);
        if poll(&mut [PollFd::new(&pipe, PollFlags::IN)], timeout) == Ok(0) {
            log.write(&splitter.flush());
            continue;
        }
        match pipe.read(&mut buffer) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => return log.write(&splitter.flush()),
            Ok(length) => log.write(&splitter.feed(&buffer[..length], Instant::now())),
        }
    }
}

#[derive(Default)]
struct LineSplitter {
    line: Vec<u8>,
    /// A `\r` has followed `line`, so further text replaces it.
    is_returned: bool,
    /// `line` has been written already, so its line end adds nothing.
    is_flushed: bool,
    last_drawing: Option<Instant>,
}

impl LineSplitter {
    /// Returns the lines that those bytes complete.
    fn feed(&mut self, bytes: &[u8], now: Instant) -> Vec<u8> {
        let mut lines = Vec::new();
        for &byte in bytes {
            match byte {
                b'\r' => self.is_returned = true,
                b'\n' if self.is_flushed => self.is_flushed = false,
                b'\n' => self.end_line(&mut lines),
                _ => {
                    if self.is_returned {
                        self.end_drawing(&mut lines, now);
                    } else if self.line.len() == MAX_LINE_BYTES {
                        self.end_line(&mut lines);
                    }
                    self.is_flushed = false;
                    self.line.push(byte);
                }
            }
        }
        lines
    }

    fn holds_text(&self) -> bool {
        !self.line.is_empty()
    }

    /// Returns the unfinished line, if there is one.
    fn flush(&mut self) -> Vec<u8> {
        let mut lines = Vec::new();
        if self.holds_text() {
            self.end_line(&mut lines);
            self.is_flushed = true;
        }
        lines
    }

    fn end_drawing(&mut self, lines: &mut Vec<u8>, now: Instant) {
        let is_due = self
            .last_drawing
            .is_none_or(|last| now - last >= DRAWING_INTERVAL);
        if is_due && !self.line.trim_ascii().is_empty() {
            self.last_drawing = Some(now);
            self.end_line(lines);
        }
        self.line.clear();
        self.is_returned = false;
    }

    fn end_line(&mut self, lines: &mut Vec<u8>) {
        lines.append(&mut self.line);
        lines.push(b'\n');
        self.is_returned = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The log of a process that writes each text at that second.
    fn log_of(writes: &[(u64, &str)]) -> String {
        let began = Instant::now();
        let mut splitter = LineSplitter::default();
        let mut log = Vec::new();
        for (second, text) in writes {
            log.extend(splitter.feed(text.as_bytes(), began + Duration::from_secs(*second)));
        }
        log.extend(splitter.flush());
        String::from_utf8(log).unwrap()
    }

    #[test]
    fn a_progress_bar_leaves_a_few_lines_and_its_last() {
        let writes = [(0, "\r0%\r1%"), (4, "\r2%\r3%"), (5, "\r4%\r5%\nend")];
        assert_eq!(log_of(&writes), "0%\n3%\n5%\nend\n");
    }

    #[test]
    fn lines_stay_whole_whatever_ends_them_and_however_they_arrive() {
        assert_eq!(
            log_of(&[(0, "a\r"), (0, "\nb"), (0, "c\n\nd\r\r\n")]),
            "a\nbc\n\nd\n"
        );
    }

    #[test]
    fn only_a_line_beyond_the_limit_is_split() {
        let longest = "x".repeat(MAX_LINE_BYTES);
        let writes = [(0, &*longest), (0, "\n"), (0, &longest), (0, "y\n")];
        assert_eq!(log_of(&writes), format!("{longest}\n{longest}\ny\n"));
    }
}

//! A bounded log of lines: a folder of segments, each named for the offset of its first byte.
//!
//! An offset counts all bytes that were ever written, so a reader can go on from one after the
//! oldest segments have been deleted, and knows how much it has missed.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use zwerm_core::cluster::show_size;
use zwerm_proto::task::LogLines;

const SEGMENT_BYTES: u64 = 4_000_000;
/// Beyond this many segments, the oldest is deleted.
const MAX_SEGMENTS: usize = 4;
/// The most bytes that one read returns. It must exceed the longest line.
const READ_BYTES: u64 = 256 << 10;

pub struct LogFolder {
    path: PathBuf,
}

impl LogFolder {
    pub fn new(path: &Path) -> Self {
        let path = path.to_owned();
        Self { path }
    }

    /// The offset of the next byte to be written.
    pub fn end(&self) -> u64 {
        let length = |start| fs::metadata(self.segment(start)).map_or(0, |file| file.len());
        self.starts()
            .last()
            .map_or(0, |&start| start + length(start))
    }

    /// Reads whole lines from `offset`, or from the oldest that are kept. They are cleaned of a
    /// terminal's escape sequences.
    pub fn read(&self, offset: u64) -> io::Result<LogLines> {
        loop {
            let starts = self.starts();
            let within = starts.iter().rfind(|start| **start <= offset);
            let Some(&start) = within.or(starts.first()) else {
                return Ok(LogLines::default());
            };
            let mut file = match File::open(self.segment(start)) {
                // The writer has just deleted it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            let from = offset.max(start);
            file.seek(SeekFrom::Start(from - start))?;
            let mut bytes = Vec::new();
            file.take(READ_BYTES).read_to_end(&mut bytes)?;
            let is_last = starts.last() == Some(&start);
            match bytes.iter().rposition(|byte| *byte == b'\n') {
                Some(last) => bytes.truncate(last + 1),
                // The rest of that line is still being written.
                None if is_last && (bytes.len() as u64) < READ_BYTES => bytes.clear(),
                None => {}
            }
            let text = String::from_utf8_lossy(&bytes);
            let lines = text
                .lines()
                .map(|line| anstream::adapter::strip_str(line).to_string());
            return Ok(LogLines {
                lines: lines.collect(),
                skipped: from - offset,
                next: from + bytes.len() as u64,
            });
        }
    }

    /// The offset at which the last `count` lines begin.
    pub fn offset_of_last(&self, mut count: usize) -> u64 {
        let starts = self.starts();
        for &start in starts.iter().rev() {
            let bytes = fs::read(self.segment(start)).unwrap_or_default();
            let mut offset = start + bytes.len() as u64;
            for line in bytes.split_inclusive(|byte| *byte == b'\n').rev() {
                if count == 0 {
                    return offset;
                }
                count -= 1;
                offset -= line.len() as u64;
            }
        }
        starts.first().copied().unwrap_or(0)
    }

    /// Only one writer may be open at a time.
    pub fn writer(self) -> LogWriter {
        LogWriter {
            folder: self,
            segment: None,
            dropped: 0,
        }
    }

    fn starts(&self) -> Vec<u64> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let start = |entry: fs::DirEntry| {
            entry
                .file_name()
                .to_str()?
                .strip_suffix(".log")?
                .parse()
                .ok()
        };
        let mut starts: Vec<u64> = entries.filter_map(start).collect();
        starts.sort_unstable();
        starts
    }

    fn segment(&self, start: u64) -> PathBuf {
        self.path.join(format!("{start:015}.log"))
    }
}

pub struct LogWriter {
    folder: LogFolder,
    /// The newest segment, and its length.
    segment: Option<(File, u64)>,
    /// The bytes that could not be written, and that the log does not mention yet.
    dropped: u64,
}

impl LogWriter {
    /// Appends whole lines. On a full disk they are dropped, so that the process can go on, and the
    /// log says so once there is room.
    pub fn write(&mut self, lines: &[u8]) {
        if self.dropped > 0 {
            let size = show_size(self.dropped);
            let note = format!("zwerm: {size} of output could not be written to disk\n");
            if self.append(note.as_bytes()).is_ok() {
                self.dropped = 0;
            }
        }
        if !lines.is_empty() && (self.dropped > 0 || self.append(lines).is_err()) {
            self.dropped += lines.len() as u64;
        }
    }

    /// Adds a line of zwerm's own.
    pub fn note(&mut self, text: &str) {
        self.write(format!("zwerm: {text}\n").as_bytes());
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let has_room = |(_, length): &(File, u64)| length + bytes.len() as u64 <= SEGMENT_BYTES;
        let (mut file, length) = match self.segment.take().filter(has_room) {
            Some(segment) => segment,
            None => self.open_segment(bytes.len() as u64)?,
        };
        if let Err(error) = file.write_all(bytes) {
            file.set_len(length).ok();
            return Err(error);
        }
        self.segment = Some((file, length + bytes.len() as u64));
        Ok(())
    }

    /// Opens the newest segment if it has that much room, and otherwise begins another.
    fn open_segment(&self, room: u64) -> io::Result<(File, u64)> {
        let folder = &self.folder;
        fs::create_dir_all(&folder.path)?;
        let end = folder.end();
        let mut starts = folder.starts();
        let start = match starts.last() {
            Some(&start) if start == end || end - start + room <= SEGMENT_BYTES => start,
            _ => {
                starts.push(end);
                end
            }
        };
        let file = File::options()
            .create(true)
            .append(true)
            .open(folder.segment(start))?;
        for &old in starts.iter().rev().skip(MAX_SEGMENTS) {
            fs::remove_file(folder.segment(old))?;
        }
        Ok((file, end - start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_lines_go_and_a_reader_is_told_how_much_it_missed() {
        let temporary = tempfile::tempdir().unwrap();
        let log = || LogFolder::new(temporary.path());
        let line = |number: usize| format!("{number:0999}");
        for numbers in [0..10_000, 10_000..20_001] {
            let mut writer = log().writer();
            numbers.for_each(|number| writer.write((line(number) + "\n").as_bytes()));
        }
        assert_eq!(log().starts(), [8, 12, 16, 20].map(|mb| mb * 1_000_000));

        let mut read = log().read(0).unwrap();
        assert_eq!(read.skipped, 8_000_000);
        let mut lines = Vec::new();
        while !read.lines.is_empty() {
            lines.append(&mut read.lines);
            read = log().read(read.next).unwrap();
        }
        assert!(lines.into_iter().eq((8_000..20_001).map(line)));
        assert_eq!(log().offset_of_last(3), log().end() - 3_000);
    }
}

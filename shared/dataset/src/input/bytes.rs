//! A text file's bytes, decompressed and in UTF-8.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use zwerm_proto::Failure;

use super::Reading;
use crate::budget::{Budget, too_little_memory};
use crate::sources::{INPUT, Source};
use crate::{Cannot, Control, Result, failed};

type Stream = Box<dyn Read + Send>;

pub const PARQUET: &[u8] = b"PAR1";
pub const ARROW_FILE: &[u8] = b"ARROW1";
pub const ARROW_STREAM: &[u8] = b"\xff\xff\xff\xff";
/// Files that are not read as text, by their first bytes.
const REFUSED: [(&[u8], &str); 13] = [
    (b"BZh", "it is compressed with bzip2: use gzip or zstd"),
    (b"\xfd7zX", "it is compressed with xz: use gzip or zstd"),
    (
        b"\x04\x22\x4d\x18",
        "it is compressed with lz4: use gzip or zstd",
    ),
    (
        b"PK\x03\x04",
        "it is a zip archive or a workbook: unpack it, or save it as CSV",
    ),
    (
        b"\xd0\xcf\x11\xe0",
        "it is an Office document: save it as CSV",
    ),
    (b"\xff\xfe\0\0", "it is UTF-32: save it as UTF-8"),
    (b"\0\0\xfe\xff", "it is UTF-32: save it as UTF-8"),
    (
        b"version https://git-lfs",
        "it is a Git LFS pointer, not the data: run `git lfs pull`",
    ),
    (
        b"/annex/objects/",
        "it is a git-annex pointer, not the data: run `git annex get`",
    ),
    (
        b"SQLite format 3",
        "it is an SQLite database: export a table as CSV",
    ),
    (
        PARQUET,
        "Parquet must be a plain file, not compressed or piped",
    ),
    (
        ARROW_FILE,
        "Arrow must be a plain file, not compressed or piped",
    ),
    (
        ARROW_STREAM,
        "Arrow must be a plain file, not compressed or piped",
    ),
];
/// A tar archive has one of these at that offset.
const TAR: (usize, [&[u8]; 2]) = (257, [b"ustar\x0000", b"ustar  \0"]);
/// Enough for each of those, and for a zstd frame's header.
const PEEK: u64 = 265;
/// The largest window that zstd writes.
pub const MAX_WINDOW: u64 = 1 << 31;

pub struct Decoded {
    pub name: PathBuf,
    stream: Stream,
    /// Of the file's own bytes, since they were last asked for.
    taken: Arc<AtomicU64>,
    /// The memory that zstd needs for the first frame.
    pub window: u64,
    pub is_over: bool,
}

impl Decoded {
    pub fn open(source: &Source, reading: &Reading) -> Result<Self> {
        let (path, memory) = (&source.path, reading.job.memory);
        let stream: Stream = if path == Path::new(INPUT) {
            Box::new(io::stdin())
        } else {
            reading.control.allow(path)?;
            Box::new(File::open(path).cannot("read", path)?)
        };
        Self::new(stream, source.name(), Budget::for_decoder(memory))
    }

    /// A zstd window over `allowed` bytes is refused.
    pub fn new(source: Stream, name: &Path, allowed: u64) -> Result<Self> {
        let taken = Arc::new(AtomicU64::new(0));
        let peek = |stream| peek(stream).map_err(|error| unreadable(name, &error));
        let (start, stream) = peek(Box::new(Counted(source, taken.clone())))?;
        let window = zstd_window(&start).unwrap_or(0);
        let (start, stream) = match start[..] {
            _ if window > allowed => {
                return Err(too_little_memory(name, "its zstd window", window));
            }
            [0x1f, 0x8b, ..] => peek(Box::new(MultiGzDecoder::new(BufReader::new(stream))))?,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                let mut decoder = zstd::Decoder::new(stream).cannot("read", name)?;
                let log = allowed.ilog2().max(window.next_power_of_two().ilog2());
                (decoder.window_log_max(log.min(MAX_WINDOW.ilog2()))).cannot("read", name)?;
                peek(Box::new(decoder))?
            }
            _ => (start, stream),
        };
        if let Some((_, cause)) = REFUSED.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(cause).cannot("read", name);
        } else if (start.get(TAR.0..)).is_some_and(|magic| TAR.1.contains(&magic)) {
            return Err("it is a tar archive: unpack it").cannot("read", name);
        } else if let [1..=0xff, 0, _, _, ..] | [0, 1..=0xff, _, _, ..] = start[..] {
            let cause = "it is binary, or UTF-16 without a byte-order mark: save it as UTF-8";
            return Err(cause).cannot("read", name);
        }
        let mut text = DecodeReaderBytesBuilder::new();
        Ok(Self {
            name: name.to_owned(),
            stream: Box::new(text.utf8_passthru(true).strip_bom(true).build(stream)),
            taken,
            window,
            is_over: false,
        })
    }

    /// Up to that many bytes, and how many of the file's own they took. Damage ends the sample, and
    /// is named when the file is read.
    pub fn sample(mut self, size: u64) -> (Vec<u8>, u64) {
        let mut bytes = Vec::new();
        (&mut self.stream).take(size).read_to_end(&mut bytes).ok();
        (bytes, self.taken.load(Relaxed))
    }

    /// Appends `size` bytes, or what is left. It is false at the end.
    pub fn read(&mut self, bytes: &mut Vec<u8>, size: usize, control: &Control) -> Result<bool> {
        let mut end = bytes.len();
        bytes.resize(end + size, 0);
        while !self.is_over && end < bytes.len() {
            match self.stream.read(&mut bytes[end..]) {
                Ok(count) => {
                    end += count;
                    self.is_over = count == 0;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(&self.name, &error)),
            }
            control.advance(self.taken.swap(0, Relaxed))?;
        }
        bytes.truncate(end);
        Ok(!self.is_over)
    }
}

fn unreadable(name: &Path, error: &io::Error) -> Failure {
    let shown = name.display();
    if error.raw_os_error().is_some() {
        failed(format!("cannot read {shown}: {error}"))
    } else if error.to_string().contains("too much memory") {
        too_little_memory(name, "the window of a later zstd frame", MAX_WINDOW)
    } else {
        failed(format!(
            "cannot read {shown}: it is cut short or damaged ({error})"
        ))
    }
}

/// From a frame's header, as in section 3.1.1.1 of RFC 8878.
fn zstd_window(start: &[u8]) -> Option<u64> {
    const SINGLE_SEGMENT: u8 = 0x20;
    let [0x28, 0xb5, 0x2f, 0xfd, flags, descriptor, ..] = *start else {
        return None;
    };
    if flags & SINGLE_SEGMENT != 0 {
        let size = zstd::zstd_safe::get_frame_content_size(start).ok()??;
        return Some(size.min(MAX_WINDOW));
    }
    let base = 1u64 << (10 + (descriptor >> 3));
    Some((base + base / 8 * u64::from(descriptor & 7)).min(MAX_WINDOW))
}

fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = Vec::new();
    (&mut stream).take(PEEK).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

struct Counted(Stream, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

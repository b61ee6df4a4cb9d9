//! Reads a text file as UTF-8: undoes gzip or zstd, transcodes UTF-16, and refuses files that are
//! not text.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use zwerm_proto::Failure;

use super::ReadContext;
use crate::Control;
use crate::budget::{Budget, too_little_memory};
use crate::error::{Cannot, Result, failed};
use crate::source::{STDIN, Source};

type Stream = Box<dyn Read + Send>;

/// The magic bytes at the start of each columnar format.
pub const PARQUET: &[u8] = b"PAR1";
pub const ARROW_FILE: &[u8] = b"ARROW1";
pub const ARROW_STREAM: &[u8] = b"\xff\xff\xff\xff";
/// The magic bytes of files that cannot be read as text, each with the advice to give.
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
/// A tar archive has one of these at [`TAR_MAGIC_OFFSET`].
const TAR_MAGICS: [&[u8]; 2] = [b"ustar\x0000", b"ustar  \0"];
const TAR_MAGIC_OFFSET: usize = 257;
/// Enough for all the magic bytes above, and for a zstd frame's header.
const PEEK_BYTES: u64 = 265;
/// The largest window that zstd writes.
pub const MAX_WINDOW: u64 = 1 << 31;

pub struct DecodedStream {
    pub name: PathBuf,
    stream: Stream,
    /// The raw bytes read from the file since progress was last reported.
    consumed: Arc<AtomicU64>,
    /// The memory that zstd needs for the first frame.
    pub window: u64,
    pub is_at_end: bool,
}

impl DecodedStream {
    pub fn open(source: &Source, context: &ReadContext) -> Result<Self> {
        let path = &source.path;
        let memory = context.job.memory;
        let stream: Stream = if path == Path::new(STDIN) {
            Box::new(io::stdin())
        } else {
            context.control.check_allowed(path)?;
            Box::new(File::open(path).cannot("read", path)?)
        };
        Self::new(stream, source.name(), Budget::for_decoder(memory))
    }

    /// Detects the compression and the encoding of `source`. Refuses a zstd window over `allowed`
    /// bytes.
    pub fn new(source: Stream, name: &Path, allowed: u64) -> Result<Self> {
        let consumed = Arc::new(AtomicU64::new(0));
        let peek = |stream| peek(stream).map_err(|error| unreadable(name, &error));
        let (start, stream) = peek(Box::new(CountingReader(source, consumed.clone())))?;
        let window = zstd_window(&start).unwrap_or(0);
        let (start, stream) = match start[..] {
            _ if window > allowed => {
                return Err(too_little_memory(name, "its zstd window", window));
            }
            // gzip.
            [0x1f, 0x8b, ..] => peek(Box::new(MultiGzDecoder::new(BufReader::new(stream))))?,
            // A zstd frame, or a skippable frame before one.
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
        } else if (start.get(TAR_MAGIC_OFFSET..)).is_some_and(|magic| TAR_MAGICS.contains(&magic)) {
            return Err("it is a tar archive: unpack it").cannot("read", name);
        } else if let [1..=0xff, 0, _, _, ..] | [0, 1..=0xff, _, _, ..] = start[..] {
            let cause = "it is binary, or UTF-16 without a byte-order mark: save it as UTF-8";
            return Err(cause).cannot("read", name);
        }
        let mut text = DecodeReaderBytesBuilder::new();
        Ok(Self {
            name: name.to_owned(),
            stream: Box::new(text.utf8_passthru(true).strip_bom(true).build(stream)),
            consumed,
            window,
            is_at_end: false,
        })
    }

    /// Decodes up to `size` bytes, and returns them with the number of raw bytes consumed. An error
    /// only ends the sample: it is reported when the file is read.
    pub fn sample(mut self, size: u64) -> (Vec<u8>, u64) {
        let mut bytes = Vec::new();
        (&mut self.stream).take(size).read_to_end(&mut bytes).ok();
        (bytes, self.consumed.load(Relaxed))
    }

    /// Appends `size` bytes, or as many as are left. Returns `false` at the end of the file.
    pub fn read(&mut self, bytes: &mut Vec<u8>, size: usize, control: &Control) -> Result<bool> {
        let mut end = bytes.len();
        bytes.resize(end + size, 0);
        while !self.is_at_end && end < bytes.len() {
            match self.stream.read(&mut bytes[end..]) {
                Ok(count) => {
                    end += count;
                    self.is_at_end = count == 0;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(unreadable(&self.name, &error)),
            }
            control.advance(self.consumed.swap(0, Relaxed))?;
        }
        bytes.truncate(end);
        Ok(!self.is_at_end)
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

/// Reads the window size from a zstd frame's header, as in section 3.1.1.1 of RFC 8878.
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

/// Returns the first bytes of `stream`, and a stream that still includes them.
fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = Vec::new();
    (&mut stream).take(PEEK_BYTES).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(stream))))
}

struct CountingReader(Stream, Arc<AtomicU64>);

impl Read for CountingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

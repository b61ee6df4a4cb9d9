//! A file of text as UTF-8, however it is compressed and encoded.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use flate2::bufread::MultiGzDecoder;

pub type Stream = Box<dyn Read + Send>;

pub const PARQUET: &[u8] = b"PAR1";
const UNREAD: [(&[u8], &str); 6] = [
    (b"BZh", "it is compressed with bzip2: use gzip or zstd"),
    (b"\xfd7zX", "it is compressed with xz: use gzip or zstd"),
    (b"PK\x03\x04", "it is a zip archive: unpack it first"),
    (b"\xff\xfe\0\0", "it is UTF-32: save it as UTF-8"),
    (b"\0\0\xfe\xff", "it is UTF-32: save it as UTF-8"),
    (PARQUET, "Parquet must be a plain file, and no stream"),
];

/// With it comes the count of the bytes that have been taken from `source`.
pub fn decode(source: Stream) -> io::Result<(Stream, Arc<AtomicU64>)> {
    let count = Arc::new(AtomicU64::new(0));
    let (start, stream) = peek(Box::new(Counted(source, count.clone())))?;
    let (start, mut stream) = match start[..] {
        [0x1f, 0x8b, ..] => peek(Box::new(MultiGzDecoder::new(BufReader::new(stream))))?,
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            peek(Box::new(zstd::Decoder::new(stream)?))?
        }
        _ => (start, stream),
    };
    if let Some((_, cause)) = UNREAD.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(io::Error::other(*cause));
    }
    let unit: Option<fn([u8; 2]) -> u16> = match start[..] {
        [0xff, 0xfe, ..] | [1..0x80, 0, ..] => Some(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..0x80, ..] => Some(u16::from_be_bytes),
        _ => None,
    };
    if let Some(unit) = unit {
        stream = Box::new(Utf16 {
            stream,
            unit,
            wide: Vec::new(),
            narrow: Cursor::default(),
        });
    }
    let (start, mut stream) = peek(stream)?;
    if start.starts_with("\u{feff}".as_bytes()) {
        stream.read_exact(&mut [0; 3])?;
    }
    Ok((stream, count))
}

fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut start = Vec::new();
    (&mut stream).take(4).read_to_end(&mut start)?;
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

/// What is not UTF-16 becomes a byte that is not UTF-8, so its line is named like any bad one.
struct Utf16 {
    stream: Stream,
    unit: fn([u8; 2]) -> u16,
    wide: Vec<u8>,
    narrow: Cursor<Vec<u8>>,
}

impl Read for Utf16 {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const STEP: usize = 64 << 10;
        if self.narrow.fill_buf()?.is_empty() {
            let is_last = (&mut self.stream)
                .take(STEP as u64)
                .read_to_end(&mut self.wide)?
                < STEP;
            let (mut pairs, odd) = self.wide.as_chunks();
            if let [whole @ .., last] = pairs
                && !is_last
                && (0xd800..0xdc00).contains(&(self.unit)(*last))
            {
                pairs = whole;
            }
            let mut narrow = Vec::new();
            for decoded in char::decode_utf16(pairs.iter().copied().map(self.unit)) {
                match decoded {
                    Ok(c) => narrow.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
                    Err(_) => narrow.push(0xff),
                }
            }
            narrow.extend(odd.iter().map(|_| 0xff));
            let used = 2 * pairs.len() + odd.len();
            self.wide.drain(..used);
            self.narrow = Cursor::new(narrow);
        }
        self.narrow.read(buffer)
    }
}

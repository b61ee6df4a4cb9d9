//! Opens an Arrow IPC file or stream, and works out how much memory its record batches need.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Seek};
use std::os::unix::fs::FileExt;

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_ipc::{root_as_footer, root_as_message};
use arrow_schema::{ArrowError, Field};

use super::arrow_values::{self, LogicalKind};
use super::columnar::{ColumnarReader, Footprint, catch_panics};
use super::decompress::{ARROW_FILE, ARROW_STREAM};
use crate::Control;
use crate::error::{Cannot, Result};
use crate::source::Source;

/// A message's metadata or a file's footer that is larger than this counts as damaged.
const MAX_METADATA: u64 = 64 << 20;
/// A file ends with its footer's length, as a u32, and the magic bytes.
const TRAILER_BYTES: u64 = ARROW_FILE.len() as u64 + 4;

pub struct ArrowFile {
    file: File,
    is_stream: bool,
    rows: u64,
    pub footprint: Footprint,
}

/// Totals over a file's messages, taken from their metadata.
#[derive(Default)]
struct MessageSizes {
    rows: u64,
    bytes: u64,
    dictionaries: u64,
    largest_batch: u64,
}

impl ArrowFile {
    /// Scans every message's metadata, so a truncated file is refused before any row is read.
    pub fn open(source: &Source, control: &Control) -> Result<Self> {
        let path = &source.path;
        let file = control.open(&source.path)?;
        let is_stream = read_at(&file, 0, 4).cannot("read", path)? == ARROW_STREAM;
        let mut sizes = MessageSizes::default();
        let scanned = if is_stream {
            sizes.add_stream(&file)
        } else {
            sizes.add_file(&file)
        };
        let cause = |error: io::Error| match error.kind() {
            ErrorKind::UnexpectedEof => "it is an Arrow file that is cut off".to_owned(),
            _ => error.to_string(),
        };
        scanned.map_err(cause).cannot("read", path)?;
        Ok(Self {
            file,
            is_stream,
            rows: sizes.rows,
            footprint: Footprint {
                bytes: sizes.bytes,
                memory: sizes.dictionaries.saturating_add(sizes.largest_batch),
            },
        })
    }

    /// Starts reading the chosen columns.
    pub fn read(self, source: &Source) -> Result<ColumnarReader> {
        let path = &source.path;
        let open = |projection: Option<Vec<usize>>| {
            catch_panics(path, || -> std::result::Result<_, ArrowError> {
                let mut file = BufReader::new(self.file.try_clone()?);
                file.rewind()?;
                let reader: Box<dyn RecordBatchReader + Send> = match self.is_stream {
                    true => Box::new(StreamReader::try_new(file, projection)?),
                    false => Box::new(FileReader::try_new(file, projection)?),
                };
                Ok(reader)
            })
        };
        let schema = open(None)?.schema();
        let names: Vec<_> = schema.fields().iter().map(|f| f.name().as_str()).collect();
        let chosen = source.choose_columns(&names)?;
        let fields = schema.project(&chosen).cannot("read", path)?.fields;
        let meaning = |field: &Field| match field.extension_type_name() {
            Some("arrow.uuid") => LogicalKind::Uuid,
            _ => LogicalKind::Plain,
        };
        let columns = arrow_values::columns(path, &fields, meaning)?;
        Ok(ColumnarReader::new(open(Some(chosen))?, columns, self.rows))
    }
}

impl MessageSizes {
    fn add_stream(&mut self, file: &File) -> io::Result<()> {
        let mut next = Some(0);
        while let Some(offset) = next {
            next = self.add_message(file, offset)?;
        }
        Ok(())
    }

    fn add_file(&mut self, file: &File) -> io::Result<()> {
        let end = file.metadata()?.len().saturating_sub(TRAILER_BYTES);
        let tail = read_at(file, end, TRAILER_BYTES)?;
        let (length, _) = (tail.split_first_chunk())
            .filter(|(_, magic)| *magic == ARROW_FILE)
            .ok_or(ErrorKind::UnexpectedEof)?;
        let length = u32::from_le_bytes(*length).into();
        let footer = read_at(file, end.saturating_sub(length), length)?;
        let footer = root_as_footer(&footer).map_err(|_| damaged())?;
        for block in [footer.dictionaries(), footer.recordBatches()]
            .into_iter()
            .flatten()
            .flatten()
        {
            self.add_message(file, block.offset() as u64)?;
        }
        Ok(())
    }

    /// Adds the message at `offset`. Returns where the next starts, or `None` at the end-of-stream
    /// marker.
    fn add_message(&mut self, file: &File, mut offset: u64) -> io::Result<Option<u64>> {
        if read_at(file, offset, 4)? == ARROW_STREAM {
            offset += 4;
        }
        let mut length = [0; 4];
        file.read_exact_at(&mut length, offset)?;
        let length = u64::from(u32::from_le_bytes(length));
        if length == 0 {
            // A zeroed-out message looks like the end-of-stream marker, and would hide all that
            // follows.
            let is_end = offset + 4 == file.metadata()?.len();
            return is_end.then_some(None).ok_or_else(damaged);
        }
        let metadata = read_at(file, offset + 4, length)?;
        let message = root_as_message(&metadata).map_err(|_| damaged())?;
        let body = offset + 4 + length;
        let stored = u64::try_from(message.bodyLength()).map_err(|_| damaged())?;
        if body + stored > file.metadata()?.len() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let rows = message.header_as_record_batch();
        let batch = rows.or_else(|| message.header_as_dictionary_batch()?.data());
        // A compressed buffer starts with its uncompressed length.
        let compressed = batch.filter(|batch| batch.compression().is_some());
        let mut uncompressed = 0u64;
        for buffer in compressed
            .and_then(|batch| batch.buffers())
            .into_iter()
            .flatten()
        {
            let mut length = [0; 8];
            if buffer.length() > 0 {
                file.read_exact_at(&mut length, body.saturating_add_signed(buffer.offset()))?;
            }
            uncompressed = uncompressed.saturating_add(i64::from_le_bytes(length).max(0) as u64);
        }
        let memory = stored.saturating_add(uncompressed);
        self.bytes = self.bytes.saturating_add(stored.max(uncompressed));
        match rows {
            Some(batch) => {
                self.rows = self.rows.saturating_add_signed(batch.length());
                self.largest_batch = self.largest_batch.max(memory);
            }
            None => self.dictionaries = self.dictionaries.saturating_add(memory),
        }
        Ok(Some(body + stored))
    }
}

fn damaged() -> io::Error {
    io::Error::other("it is a damaged Arrow file")
}

fn read_at(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    if length > MAX_METADATA {
        return Err(damaged());
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

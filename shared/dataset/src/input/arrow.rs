//! Opening an Arrow IPC file or stream, and how much memory its batches take.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Seek};
use std::os::unix::fs::FileExt;

use arrow_array::RecordBatchReader;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_ipc::{root_as_footer, root_as_message};
use arrow_schema::{ArrowError, Field};

use super::arrow_values::{self, Meaning};
use super::bytes::{ARROW_FILE, ARROW_STREAM};
use super::columnar::{Columnar, Footprint, guarded};
use crate::sources::Source;
use crate::{Cannot, Control, Result};

/// Of a message's metadata or a file's footer.
const MAX_METADATA: u64 = 64 << 20;

pub struct ArrowFile {
    file: File,
    is_stream: bool,
    rows: u64,
    pub footprint: Footprint,
}

/// The sizes of a file's messages.
#[derive(Default)]
struct Tally {
    rows: u64,
    bytes: u64,
    dictionaries: u64,
    largest_batch: u64,
}

impl ArrowFile {
    /// It reads every message's metadata, so a file that is cut off is refused here.
    pub fn open(source: &Source, control: &Control) -> Result<Self> {
        let (path, file) = (&source.path, control.open(&source.path)?);
        let is_stream = read_at(&file, 0, 4).cannot("read", path)? == ARROW_STREAM;
        let mut tally = Tally::default();
        let walked = if is_stream {
            tally.add_stream(&file)
        } else {
            tally.add_file(&file)
        };
        let cause = |error: io::Error| match error.kind() {
            ErrorKind::UnexpectedEof => "it is an Arrow file that is cut off".to_owned(),
            _ => error.to_string(),
        };
        walked.map_err(cause).cannot("read", path)?;
        Ok(Self {
            file,
            is_stream,
            rows: tally.rows,
            footprint: Footprint {
                bytes: tally.bytes,
                memory: tally.dictionaries.saturating_add(tally.largest_batch),
            },
        })
    }

    pub fn read(self, source: &Source) -> Result<Columnar> {
        let path = &source.path;
        let open = |projection: Option<Vec<usize>>| {
            guarded(path, || -> std::result::Result<_, ArrowError> {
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
            Some("arrow.uuid") => Meaning::Uuid,
            _ => Meaning::Plain,
        };
        let columns = arrow_values::columns(path, &fields, meaning)?;
        Ok(Columnar::new(open(Some(chosen))?, columns, self.rows))
    }
}

impl Tally {
    fn add_stream(&mut self, file: &File) -> io::Result<()> {
        let mut next = Some(0);
        while let Some(offset) = next {
            next = self.add_message(file, offset)?;
        }
        Ok(())
    }

    fn add_file(&mut self, file: &File) -> io::Result<()> {
        let end = file
            .metadata()?
            .len()
            .saturating_sub(ARROW_FILE.len() as u64 + 4);
        let tail = read_at(file, end, ARROW_FILE.len() as u64 + 4)?;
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

    /// Returns where the next message starts, or `None` for the mark that ends a stream.
    fn add_message(&mut self, file: &File, mut offset: u64) -> io::Result<Option<u64>> {
        if read_at(file, offset, 4)? == ARROW_STREAM {
            offset += 4;
        }
        let mut length = [0; 4];
        file.read_exact_at(&mut length, offset)?;
        let length = u64::from(u32::from_le_bytes(length));
        if length == 0 {
            // Zeros in place of a message look like that mark, and would hide all that follows.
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
        let mut inflated = 0u64;
        for buffer in compressed
            .and_then(|batch| batch.buffers())
            .into_iter()
            .flatten()
        {
            let mut length = [0; 8];
            if buffer.length() > 0 {
                file.read_exact_at(&mut length, body.saturating_add_signed(buffer.offset()))?;
            }
            inflated = inflated.saturating_add(i64::from_le_bytes(length).max(0) as u64);
        }
        let memory = stored.saturating_add(inflated);
        self.bytes = self.bytes.saturating_add(stored.max(inflated));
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

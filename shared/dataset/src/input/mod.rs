//! Reads a job's source files in any format, and turns their records into payloads on all threads,
//! in order.
//!
//! A [`Reader`] cuts its file into [`Piece`]s. JSON and plain text are parsed afterwards, in
//! parallel. The other formats are encoded as they are read.

mod arrow;
mod arrow_values;
mod columnar;
mod csv;
mod decompress;
mod feed;
mod json_splitter;
mod lines;
mod outline;
mod parquet;
mod record;
mod text;

use zwerm_proto::data::{Report, Rewrite, TextFormat};
use zwerm_proto::units::show_size;

pub use self::arrow::ArrowFile;
use self::columnar::ColumnarReader;
use self::csv::Csv;
pub use self::decompress::{ARROW_FILE, ARROW_STREAM, DecodedStream, MAX_WINDOW, PARQUET};
use self::feed::Feed;
use self::lines::TextPosition;
pub use self::outline::{Outline, refuse_wrapper};
pub use self::parquet::ParquetFile;
use self::record::{JsonRecord, RecordResult, TextRecord, record_error, utf8};
use self::text::{Layout, Text, UnparsedText};
use crate::budget::Budget;
use crate::error::Result;
use crate::format::{BLOCK_OVERHEAD, Batch, FileReader, RecordWriter};
use crate::source::{Source, SourceKind};
use crate::value::{NullSink, parse_json};
use crate::{Control, pipeline};

/// Receives the payloads: either a [`RecordWriter`] or a shuffle.
pub trait Destination: Sync {
    /// Assigns a batch its place. Batches come here one at a time and in order.
    fn reserve(&self, batch: &Batch) -> u64;
    /// Stores a batch at the place that `reserve` gave it. Any thread may call this, in any order.
    fn accept(&self, reservation: u64, batch: &Batch, buffer: &mut Vec<u8>) -> Result<()>;
}

impl Destination for RecordWriter {
    fn reserve(&self, batch: &Batch) -> u64 {
        self.reserve(batch.iter().map(<[u8]>::len))
    }

    fn accept(&self, reservation: u64, batch: &Batch, buffer: &mut Vec<u8>) -> Result<()> {
        self.write(reservation, batch.iter(), buffer)
    }
}

/// What each record is encoded as.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Pickle,
    Json,
    /// Payloads are copied unchanged. So are lines of JSON, once they are validated.
    Verbatim,
}

/// The settings that all of a job's readers share.
pub struct ReadContext<'a> {
    pub job: &'a Rewrite,
    pub encoding: Encoding,
    pub budget: Budget,
    /// A record whose payload is larger than this is bad.
    pub max_payload_bytes: usize,
    pub control: &'a Control,
}

/// An open source file.
enum Reader {
    Dataset(FileReader),
    Text(Box<Text>),
    Csv(Box<Csv>),
    Columnar(ColumnarReader),
}

/// Where a bad record is in its file.
enum Location {
    /// Relative to the start of the piece.
    InText(TextPosition),
    Line(u64),
    Row(u64),
}

/// A run of consecutive records of one source, on its way through the pipeline.
#[derive(Default)]
struct Piece<'a> {
    source: Option<&'a Source>,
    /// A remark for the job's report.
    note: Option<String>,
    /// Set if `input` is text that has yet to be parsed.
    unparsed: Option<UnparsedText>,
    /// What the reader produced. These are the payloads, unless `is_encoded` is set.
    input: Batch,
    encoded: Batch,
    is_encoded: bool,
    bad_records: Vec<(Location, String)>,
    /// The position of the piece's end, relative to its start.
    end: TextPosition,
    reservation: u64,
    /// Scratch space for the destination.
    buffer: Vec<u8>,
}

impl Reader {
    /// Reads the next piece. Returns `false` at the end of the file.
    fn fill(&mut self, piece: &mut Piece, source: &Source, context: &ReadContext) -> Result<bool> {
        match self {
            Self::Dataset(records) => records.fill(
                &mut piece.input,
                context.budget.piece_bytes,
                context.control,
            ),
            Self::Text(text) => text.fill(piece, context),
            Self::Csv(csv) => csv.fill(piece, source, context),
            Self::Columnar(rows) => rows.fill(piece, source, context),
        }
    }
}

impl ReadContext<'_> {
    /// Sends all records of `sources` to `destination`. Skipped records are listed in `report`.
    pub fn feed(
        &self,
        sources: &[Source],
        destination: &impl Destination,
        report: &mut Report,
    ) -> Result<()> {
        let feed = Feed::new(self, sources, destination, report);
        pipeline::run(&feed, self.budget.threads)
    }

    /// Estimates the size of the output. For each kind of file, the first piece of the largest one
    /// shows how much its records grow.
    pub fn estimate_output_bytes(&self, sources: &[Source]) -> u64 {
        let size = |source: &&Source| source.sizes.map_or(0, |sizes| sizes.decoded);
        let of_kind = |is_of_kind: fn(&SourceKind) -> bool| {
            let all = || {
                sources
                    .iter()
                    .filter(|source| source.sizes.is_some() && is_of_kind(&source.kind))
            };
            let growth = all()
                .max_by_key(size)
                .and_then(|largest| self.growth(largest));
            all().map(|source| size(&source) as f64).sum::<f64>() * growth.unwrap_or(1.0)
        };
        let kinds: [fn(&SourceKind) -> bool; 3] = [
            |kind| matches!(kind, SourceKind::Text(_)),
            |kind| matches!(kind, SourceKind::Parquet | SourceKind::Arrow),
            |kind| matches!(kind, SourceKind::Dataset(..)),
        ];
        kinds.into_iter().map(of_kind).sum::<f64>() as u64
    }

    /// Measures the ratio of output to input on a source's first piece. Errors are ignored here,
    /// and reported when the file is read.
    fn growth(&self, source: &Source) -> Option<f64> {
        let mut piece = Piece::default();
        let mut reader =
            (self.open(source).ok()).filter(|_| self.encoding != Encoding::Verbatim)?;
        reader.fill(&mut piece, source, self).ok()?;
        self.parse(&mut piece, source);
        let read = match reader {
            Reader::Dataset(_) => return None,
            Reader::Text(_) => piece.input.bytes.len() as f64,
            Reader::Csv(csv) => csv.bytes_done as f64,
            Reader::Columnar(rows) => source.sizes?.decoded as f64 * rows.fraction_done(),
        };
        let written: usize = piece
            .payloads()
            .iter()
            .map(|payload| payload.len() + BLOCK_OVERHEAD as usize)
            .sum();
        (piece.bad_records.is_empty() && written > 0).then(|| written as f64 / read.max(1.0))
    }

    fn open(&self, source: &Source) -> Result<Reader> {
        self.control.gauge.set_path(&source.path);
        Ok(match &source.kind {
            SourceKind::Dataset(index, entry) => {
                let mut records = FileReader::open(index, entry, self.control)?;
                records.scanner.limit = self.max_payload_bytes;
                Reader::Dataset(records)
            }
            SourceKind::Text(TextFormat::Csv) => Reader::Csv(Csv::open(source, b',', self)?.into()),
            SourceKind::Text(TextFormat::Tsv) => {
                Reader::Csv(Csv::open(source, b'\t', self)?.into())
            }
            SourceKind::Text(format) => Reader::Text(Text::open(source, *format, self)?.into()),
            SourceKind::Parquet => {
                Reader::Columnar(ParquetFile::open(source, self.control)?.read())
            }
            SourceKind::Arrow => {
                Reader::Columnar(ArrowFile::open(source, self.control)?.read(source)?)
            }
        })
    }

    /// Words the error for `what` being over a size limit, and names the option that sets the
    /// limit.
    fn too_long(&self, what: &str, limit: usize) -> String {
        let bound = match limit < self.budget.max_record_bytes {
            true => "what fits in a block of this --block-size",
            false => "a sixteenth of --memory",
        };
        format!("{what} is over {}, {bound}", show_size(limit as u64))
    }

    /// Turns a piece of text into payloads.
    fn parse(&self, piece: &mut Piece, source: &Source) {
        let Some(unparsed) = &piece.unparsed else {
            return;
        };
        piece.is_encoded = self.encoding != Encoding::Verbatim || unparsed.layout == Layout::Values;
        piece.encoded.clear();
        let Batch { bytes, spans } = &mut piece.input;
        let bad = &mut piece.bad_records;
        let lines_end = (unparsed.layout != Layout::Values).then(|| lines::split(bytes, spans));
        let mut position = TextPosition::default();
        let mut counted = 0;
        let mut position_of = |at: usize| {
            position = position.then(TextPosition::after(&bytes[counted..at]));
            counted = at;
            position
        };
        spans.retain(|span| {
            if !bad.is_empty() && !self.job.skip_bad {
                return false;
            }
            let span = match unparsed.layout {
                Layout::TextLines => lines::whole_line(bytes, span),
                _ => span.start as usize..span.end as usize,
            };
            let into = piece.is_encoded.then_some(&mut piece.encoded);
            let Err(error) =
                self.convert_record(&bytes[span.clone()], unparsed.layout, source, into)
            else {
                return true;
            };
            bad.push((
                Location::InText(position_of(span.start + error.at)),
                error.cause,
            ));
            false
        });
        if let Some(error) = &unparsed.error {
            bad.push((Location::InText(position_of(error.at)), error.cause.clone()));
        }
        piece.end = lines_end.unwrap_or_else(|| position_of(bytes.len()));
    }

    /// Validates one record's text, and appends its payload to `into` if that is given.
    fn convert_record(
        &self,
        text: &[u8],
        layout: Layout,
        source: &Source,
        into: Option<&mut Batch>,
    ) -> RecordResult {
        if text.len() > self.budget.max_record_bytes {
            return Err(record_error(
                0,
                self.too_long("a record", self.budget.max_record_bytes),
            ));
        }
        let text = utf8(text)?;
        let Some(batch) = into else {
            return parse_json(text, &mut NullSink);
        };
        if layout == Layout::TextLines {
            self.encode(&TextRecord(&[("text", text)]), source, batch)
        } else if self.encoding == Encoding::Verbatim && !text.contains(['\n', '\r']) {
            self.add_payload(batch, |out| {
                out.extend_from_slice(text.as_bytes());
                parse_json(text, &mut NullSink)
            })
        } else {
            self.encode(&JsonRecord(text, &source.columns), source, batch)
        }
    }
}

impl Piece<'_> {
    fn payloads(&self) -> &Batch {
        if self.is_encoded {
            &self.encoded
        } else {
            &self.input
        }
    }
}

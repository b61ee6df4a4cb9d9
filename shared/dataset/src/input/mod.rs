//! A job's sources, as batches of payloads in their order, on all threads.

mod arrow;
mod arrow_values;
mod bytes;
mod columnar;
mod csv;
mod documents;
mod parquet;
mod record;
mod text;

use std::collections::VecDeque;

use parking_lot::Mutex;
use zwerm_proto::data::{MAX_LISTED, Report, Rewrite, TextFormat};
use zwerm_proto::units::show_size;

pub use self::arrow::ArrowFile;
pub use self::bytes::{ARROW_FILE, ARROW_STREAM, Decoded, MAX_WINDOW, PARQUET};
use self::columnar::Columnar;
use self::csv::Csv;
pub use self::parquet::ParquetFile;
use self::record::{JsonRecord, NOT_UTF8, TextRecord, Told, flaw, utf8};
use self::text::{Cut, Layout, Place, Text};
use crate::budget::Budget;
use crate::format::{Batch, OVERHEAD, Packer, Records};
use crate::pipeline::{self, Size, Stages};
use crate::sources::{Kind, Source};
use crate::value::{Nowhere, parse};
use crate::{Control, Result, failed};

/// Where payloads go.
pub trait Destination: Sync {
    /// For one batch after another. What it returns is given to `accept`.
    fn claim(&self, batch: &Batch) -> u64;
    fn accept(&self, claim: u64, batch: &Batch, buffer: &mut Vec<u8>) -> Result<()>;
}

impl Destination for Packer {
    fn claim(&self, batch: &Batch) -> u64 {
        self.claim(batch.iter().map(<[u8]>::len))
    }

    fn accept(&self, claim: u64, batch: &Batch, buffer: &mut Vec<u8>) -> Result<()> {
        self.write(claim, batch.iter(), buffer)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Pickle,
    Json,
    /// Payloads stay as they are. So do lines, once they are checked.
    Verbatim,
}

pub struct Reading<'a> {
    pub job: &'a Rewrite,
    pub encoding: Encoding,
    pub budget: Budget,
    /// Of a payload.
    pub limit: usize,
    pub control: &'a Control,
}

enum Reader {
    Blocks(Records),
    Text(Box<Text>),
    Csv(Box<Csv>),
    Columnar(Columnar),
}

/// Of a bad record.
enum Location {
    /// Counted from the piece's start.
    InText(Place),
    Line(u64),
    Row(u64),
}

struct Feed<'a, D> {
    reading: &'a Reading<'a>,
    destination: &'a D,
    /// Those still to be read, and the reader of the first.
    sources: Mutex<(VecDeque<&'a Source>, Option<Reader>)>,
    /// The source whose turn it is, and how far it has come.
    turn: Mutex<(Option<&'a Source>, Place, &'a mut Report)>,
}

#[derive(Default)]
struct Piece<'a> {
    source: Option<&'a Source>,
    /// For the report.
    note: Option<String>,
    /// Set if `read` is text that is yet to be parsed.
    cut: Option<Cut>,
    read: Batch,
    encoded: Batch,
    is_encoded: bool,
    bad: Vec<(Location, String)>,
    /// Counted from the piece's start.
    end: Place,
    claim: u64,
    buffer: Vec<u8>,
}

impl Reader {
    /// It is false at the end.
    fn fill(&mut self, piece: &mut Piece, source: &Source, reading: &Reading) -> Result<bool> {
        match self {
            Self::Blocks(records) => {
                records.fill(&mut piece.read, reading.budget.piece, reading.control)
            }
            Self::Text(text) => text.fill(piece, reading),
            Self::Csv(csv) => csv.fill(piece, source, reading),
            Self::Columnar(rows) => rows.fill(piece, source, reading),
        }
    }
}

impl Reading<'_> {
    /// What is skipped goes into the report.
    pub fn feed(
        &self,
        sources: &[Source],
        to: &impl Destination,
        report: &mut Report,
    ) -> Result<()> {
        let feed = Feed {
            reading: self,
            destination: to,
            sources: Mutex::new((sources.iter().collect(), None)),
            turn: Mutex::new((None, Place::default(), report)),
        };
        pipeline::run(&feed, self.budget.threads)
    }

    /// About how many bytes the records of these files come to. The first records of the largest
    /// file of each kind show how much that kind grows.
    pub fn estimate(&self, sources: &[Source]) -> u64 {
        let size = |source: &&Source| source.sizes.map_or(0, |sizes| sizes.1);
        let of_kind = |is_it: fn(&Kind) -> bool| {
            let all = || {
                sources
                    .iter()
                    .filter(|source| source.sizes.is_some() && is_it(&source.kind))
            };
            let growth = all()
                .max_by_key(size)
                .and_then(|largest| self.growth(largest));
            all().map(|source| size(&source) as f64).sum::<f64>() * growth.unwrap_or(1.0)
        };
        let kinds: [fn(&Kind) -> bool; 3] = [
            |kind| matches!(kind, Kind::Text(_)),
            |kind| matches!(kind, Kind::Parquet | Kind::Arrow),
            |kind| matches!(kind, Kind::Blocks(..)),
        ];
        kinds.into_iter().map(of_kind).sum::<f64>() as u64
    }

    /// Damage is not named here, but when its turn comes.
    fn growth(&self, source: &Source) -> Option<f64> {
        let mut piece = Piece::default();
        let mut reader =
            (self.open(source).ok()).filter(|_| self.encoding != Encoding::Verbatim)?;
        reader.fill(&mut piece, source, self).ok()?;
        self.parse(&mut piece, source);
        let read = match reader {
            Reader::Blocks(_) => return None,
            Reader::Text(_) => piece.read.bytes.len() as f64,
            Reader::Csv(csv) => csv.bytes_done as f64,
            Reader::Columnar(rows) => source.sizes?.1 as f64 * rows.fraction_done(),
        };
        let written: usize = piece
            .payloads()
            .iter()
            .map(|payload| payload.len() + OVERHEAD as usize)
            .sum();
        (piece.bad.is_empty() && written > 0).then(|| written as f64 / read.max(1.0))
    }

    fn open(&self, source: &Source) -> Result<Reader> {
        self.control.gauge.turn_to(&source.path);
        Ok(match &source.kind {
            Kind::Blocks(index, entry) => {
                let mut records = Records::open(index, entry, self.control)?;
                records.scanner.limit = self.limit;
                Reader::Blocks(records)
            }
            Kind::Text(TextFormat::Csv) => Reader::Csv(Csv::open(source, b',', self)?.into()),
            Kind::Text(TextFormat::Tsv) => Reader::Csv(Csv::open(source, b'\t', self)?.into()),
            Kind::Text(format) => Reader::Text(Text::open(source, *format, self)?.into()),
            Kind::Parquet => Reader::Columnar(ParquetFile::open(source, self.control)?.read()),
            Kind::Arrow => Reader::Columnar(ArrowFile::open(source, self.control)?.read(source)?),
        })
    }

    fn too_long(&self, what: &str, limit: usize) -> String {
        let bound = match limit < self.budget.record {
            true => "what fits in a block of this --block-size",
            false => "a sixteenth of --memory",
        };
        format!("{what} is over {}, {bound}", show_size(limit as u64))
    }

    /// Turns a piece of text into payloads.
    fn parse(&self, piece: &mut Piece, source: &Source) {
        let Some(cut) = &piece.cut else { return };
        piece.is_encoded = self.encoding != Encoding::Verbatim || cut.layout == Layout::Values;
        piece.encoded.clear();
        let (Batch { bytes, spans }, bad) = (&mut piece.read, &mut piece.bad);
        let lines = (cut.layout != Layout::Values).then(|| text::split(bytes, spans));
        let (mut place, mut counted) = (Place::default(), 0);
        let mut place_of = |at: usize| {
            place = place.then(Place::across(&bytes[counted..at]));
            counted = at;
            place
        };
        spans.retain(|span| {
            if !bad.is_empty() && !self.job.skip_bad {
                return false;
            }
            let span = match cut.layout {
                Layout::TextLines => text::whole_line(bytes, span),
                _ => span.start as usize..span.end as usize,
            };
            let into = piece.is_encoded.then_some(&mut piece.encoded);
            let Err(flaw) = self.take(&bytes[span.clone()], cut.layout, source, into) else {
                return true;
            };
            bad.push((Location::InText(place_of(span.start + flaw.at)), flaw.cause));
            false
        });
        if let Some(flaw) = &cut.flaw {
            bad.push((Location::InText(place_of(flaw.at)), flaw.cause.clone()));
        }
        piece.end = lines.unwrap_or_else(|| place_of(bytes.len()));
    }

    /// Checks one record's text, and adds its payload if there is a batch for it.
    fn take(&self, text: &[u8], layout: Layout, source: &Source, into: Option<&mut Batch>) -> Told {
        if text.len() > self.budget.record {
            return Err(flaw(0, self.too_long("a record", self.budget.record)));
        }
        let text = utf8(text)?;
        let Some(batch) = into else {
            return parse(text, &[], &mut Nowhere);
        };
        if layout == Layout::TextLines {
            self.encode(&TextRecord(&[("text", text)]), source, batch)
        } else if self.encoding == Encoding::Verbatim && !text.contains(['\n', '\r']) {
            self.add_payload(batch, |out| {
                out.extend_from_slice(text.as_bytes());
                parse(text, &[], &mut Nowhere)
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
            &self.read
        }
    }
}

impl<'a, D: Destination> Stages for Feed<'a, D> {
    type Piece = Piece<'a>;

    fn fetch(&self, piece: &mut Piece<'a>) -> Result<Option<Size>> {
        let (reading, (waiting, open)) = (self.reading, &mut *self.sources.lock());
        piece.cut = None;
        piece.is_encoded = false;
        piece.bad.clear();
        while let Some(&source) = waiting.front() {
            let reader = match open {
                Some(reader) => reader,
                None => open.insert(reading.open(source)?),
            };
            piece.note = None;
            if reader.fill(piece, source, reading)? {
                piece.source = Some(source);
                let is_usual = piece.read.bytes.capacity() <= 4 * reading.budget.piece;
                return Ok(Some(if is_usual {
                    Size::Usual
                } else {
                    Size::Oversized
                }));
            }
            *open = None;
            waiting.pop_front();
        }
        Ok(None)
    }

    fn work(&self, piece: &mut Piece<'a>) -> Result<()> {
        if let Some(source) = piece.source {
            self.reading.parse(piece, source);
        }
        Ok(())
    }

    fn take_turn(&self, piece: &mut Piece<'a>) -> Result<()> {
        let (reading, (current, place, report)) = (self.reading, &mut *self.turn.lock());
        let Some(source) = piece.source else {
            return Ok(());
        };
        if !current.is_some_and(|current| std::ptr::eq(current, source)) {
            (*current, *place) = (Some(source), Place::default());
        }
        if let Some(note) = piece.note.take() {
            report.note(note);
        }
        // After such a flaw, there is no telling where the next record starts.
        let is_fatal = (piece.cut.as_ref())
            .is_some_and(|cut| cut.layout == Layout::Values && cut.flaw.is_some());
        for (location, cause) in piece.bad.drain(..) {
            let name = source.name().display();
            let text = match location {
                Location::InText(at) => format!("{name}, {}: {cause}", place.then(at)),
                Location::Line(line) => format!("{name}, line {line}: {cause}"),
                Location::Row(row) => format!("{name}, row {row}: {cause}"),
            };
            // To skip what is in another encoding would drop every record with an accent.
            if is_fatal || cause == NOT_UTF8 && !reading.job.skip_bad {
                return Err(failed(text));
            } else if !reading.job.skip_bad {
                return Err(
                    failed(text).hint("mend it, or add --skip-bad to leave such records out")
                );
            }
            reading.control.on_skip.iter().for_each(|tell| tell(&text));
            report.skipped += 1;
            (report.bad).extend((report.bad.len() < MAX_LISTED).then_some(text));
        }
        *place = place.then(piece.end);
        report.records += piece.payloads().spans.len() as u64;
        piece.claim = self.destination.claim(piece.payloads());
        Ok(())
    }

    fn finish(&self, piece: &mut Piece<'a>) -> Result<()> {
        let mut buffer = std::mem::take(&mut piece.buffer);
        let result = self
            .destination
            .accept(piece.claim, piece.payloads(), &mut buffer);
        piece.buffer = buffer;
        result
    }
}

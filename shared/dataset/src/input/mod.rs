//! A job's sources, as batches of payloads in their order, on all threads.

mod bytes;
mod listing;
mod rows;
mod text;

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_proto::data::{MAX_LISTED, Report};
use zwerm_proto::units::show_size;

pub use self::listing::{Kind, Source, list};
use self::rows::Rows;
use self::text::{Cut, Place, Text};
use crate::budget::Budget;
use crate::format::{Batch, OVERHEAD, Packer, Records};
use crate::pipeline::{self, Size, Stages};
use crate::value::{Flaw, Json, Nowhere, Pickle, parse};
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
    pub encoding: Encoding,
    pub columns: &'a [String],
    pub skips_bad: bool,
    pub takes_lines: bool,
    pub budget: Budget,
    /// Of a payload.
    pub limit: usize,
    pub control: &'a Control,
}

enum Reader {
    Blocks(Records),
    Text(Text),
    Parquet(Box<Rows>),
}

type OpenFile = (Arc<Path>, Reader);

struct Feed<'a, D> {
    reading: &'a Reading<'a>,
    destination: &'a D,
    sources: Mutex<(VecDeque<&'a Source>, Option<OpenFile>)>,
    /// The file whose turn it is, and how far it has come.
    turn: Mutex<(Option<Arc<Path>>, Place, &'a mut Report)>,
}

#[derive(Default)]
struct Piece {
    file: Option<Arc<Path>>,
    /// Set if `read` is text that is yet to be parsed.
    cut: Option<Cut>,
    read: Batch,
    encoded: Batch,
    is_encoded: bool,
    /// These count from the piece's start.
    bad: Vec<(Place, String)>,
    end: Place,
    claim: u64,
    buffer: Vec<u8>,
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
    /// text and of the largest Parquet file show how much each kind grows.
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
            |kind| matches!(kind, Kind::Text),
            |kind| matches!(kind, Kind::Parquet),
            |kind| matches!(kind, Kind::Blocks(..)),
        ];
        kinds.into_iter().map(of_kind).sum::<f64>() as u64
    }

    /// Damage is not named here, but when its turn comes.
    fn growth(&self, source: &Source) -> Option<f64> {
        let mut piece = Piece::default();
        let read = match self
            .open(source)
            .ok()
            .filter(|_| self.encoding != Encoding::Verbatim)?
        {
            Reader::Blocks(_) => return None,
            Reader::Text(mut text) => {
                piece.cut = text.fill(&mut piece.read, self).ok()?;
                self.parse(&mut piece);
                piece.read.bytes.len() as f64
            }
            Reader::Parquet(mut rows) => {
                rows.fill(&mut piece.read, &mut piece.bad, self).ok()?;
                source.sizes?.1 as f64 * rows.fraction_done()
            }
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
            Kind::Text => Reader::Text(Text::open(&source.path, self)?),
            Kind::Parquet => Reader::Parquet(Rows::open(&source.path, self)?.into()),
        })
    }

    fn too_long(&self, what: &str, limit: usize) -> String {
        let bound = match limit < self.budget.record {
            true => "what fits in a block of this --block-size",
            false => "a sixteenth of --memory",
        };
        format!("{what} is over {}, {bound}", show_size(limit as u64))
    }

    fn parse(&self, piece: &mut Piece) {
        let Some(cut) = &piece.cut else { return };
        piece.is_encoded = self.encoding != Encoding::Verbatim || cut.is_array;
        piece.encoded.clear();
        let (Batch { bytes, spans }, bad) = (&mut piece.read, &mut piece.bad);
        let lines = (!cut.is_array).then(|| text::split(bytes, spans));
        let (mut place, mut counted) = (Place::default(), 0);
        let mut place_of = |at: usize| {
            place = place.then(Place::across(&bytes[counted..at]));
            counted = at;
            place
        };
        spans.retain(|span| {
            let (start, end) = (span.start as usize, span.end as usize);
            if !bad.is_empty() && !self.skips_bad {
                return false;
            }
            let into = piece.is_encoded.then_some(&mut piece.encoded);
            let flaw = self.encode(&bytes[start..end], into).err();
            (flaw.map(|flaw| bad.push((place_of(start + flaw.at), flaw.cause)))).is_none()
        });
        if let Some(flaw) = &cut.flaw {
            bad.push((place_of(flaw.at), flaw.cause.clone()));
        }
        piece.end = lines.unwrap_or_else(|| place_of(bytes.len()));
    }

    /// Checks one record's text, and adds its payload if there is a batch for it.
    fn encode(&self, text: &[u8], into: Option<&mut Batch>) -> std::result::Result<(), Box<Flaw>> {
        let flaw = |at, cause| Box::new(Flaw { at, cause });
        if text.len() > self.budget.record {
            return Err(flaw(0, self.too_long("a record", self.budget.record)));
        }
        let text = simdutf8::compat::from_utf8(text)
            .map_err(|error| flaw(error.valid_up_to(), "this is not valid Unicode".to_owned()))?;
        let Some(batch) = into else {
            return parse(text, &[], &mut Nowhere);
        };
        let (start, out) = (batch.bytes.len(), &mut batch.bytes);
        let mut result = match self.encoding {
            Encoding::Pickle => Pickle::write(out, |pickle| parse(text, self.columns, pickle)),
            Encoding::Verbatim if !text.contains(['\n', '\r']) => {
                out.extend_from_slice(text.as_bytes());
                parse(text, &[], &mut Nowhere)
            }
            _ => parse(text, self.columns, &mut Json::new(out)),
        };
        if result.is_ok() && out.len() - start > self.limit {
            result = Err(flaw(0, self.too_long("a record", self.limit)));
        }
        match result {
            Ok(()) => batch.close(start),
            Err(_) => out.truncate(start),
        }
        result
    }
}

impl Piece {
    fn payloads(&self) -> &Batch {
        if self.is_encoded {
            &self.encoded
        } else {
            &self.read
        }
    }
}

impl<D: Destination> Stages for Feed<'_, D> {
    type Piece = Piece;

    fn fetch(&self, piece: &mut Piece) -> Result<Option<Size>> {
        let (reading, (waiting, current)) = (self.reading, &mut *self.sources.lock());
        let size = reading.budget.piece;
        (piece.cut, piece.is_encoded) = (None, false);
        piece.bad.clear();
        loop {
            let Some((file, reader)) = current else {
                let Some(source) = waiting.pop_front() else {
                    return Ok(None);
                };
                *current = Some((source.name().into(), reading.open(source)?));
                continue;
            };
            let has_more = match reader {
                Reader::Blocks(records) => records.fill(&mut piece.read, size, reading.control)?,
                Reader::Parquet(rows) => rows.fill(&mut piece.read, &mut piece.bad, reading)?,
                Reader::Text(text) => {
                    piece.cut = text.fill(&mut piece.read, reading)?;
                    piece.cut.is_some()
                }
            };
            if has_more {
                piece.file = Some(file.clone());
                let is_usual = piece.read.bytes.capacity() <= 4 * size;
                return Ok(Some(if is_usual {
                    Size::Usual
                } else {
                    Size::Oversized
                }));
            }
            *current = None;
        }
    }

    fn work(&self, piece: &mut Piece) -> Result<()> {
        self.reading.parse(piece);
        Ok(())
    }

    fn take_turn(&self, piece: &mut Piece) -> Result<()> {
        let (reading, (file, place, report)) = (self.reading, &mut *self.turn.lock());
        let Some(own) = &piece.file else {
            return Ok(());
        };
        if !file.as_ref().is_some_and(|file| Arc::ptr_eq(file, own)) {
            (*file, *place) = (Some(own.clone()), Place::default());
            if piece.cut.as_ref().is_some_and(|cut| cut.is_array) {
                report.note(format!(
                    "{} is one array: each element is a record",
                    own.display()
                ));
            }
        }
        let is_lost = piece
            .cut
            .as_ref()
            .is_some_and(|cut| cut.is_array && cut.flaw.is_some());
        for (at, cause) in piece.bad.drain(..) {
            let text = match piece.cut {
                Some(_) => format!("{}, {}: {cause}", own.display(), place.then(at)),
                None => format!("{}, row {}: {cause}", own.display(), at.line + 1),
            };
            if is_lost {
                return Err(failed(text));
            } else if !reading.skips_bad {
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

    fn finish(&self, piece: &mut Piece) -> Result<()> {
        let mut buffer = std::mem::take(&mut piece.buffer);
        let result = self
            .destination
            .accept(piece.claim, piece.payloads(), &mut buffer);
        piece.buffer = buffer;
        result
    }
}

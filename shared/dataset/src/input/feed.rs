//! The pipeline that moves pieces from a job's sources to its destination.
//!
//! Pieces are read one at a time and parsed in parallel. Bad records are then reported, and output
//! space reserved, in the sources' order. The writes run in parallel again.

use std::collections::VecDeque;

use parking_lot::Mutex;
use zwerm_proto::data::{MAX_LISTED, Report};

use super::lines::TextPosition;
use super::record::NOT_UTF8;
use super::text::Layout;
use super::{Destination, Location, Piece, ReadContext, Reader};
use crate::error::{Result, failed};
use crate::pipeline::{Size, Stages};
use crate::source::Source;

/// A piece whose buffer has grown to more than this many times the usual size is oversized.
const OVERSIZED_FACTOR: usize = 4;

pub(super) struct Feed<'a, D> {
    context: &'a ReadContext<'a>,
    destination: &'a D,
    queue: Mutex<SourceQueue<'a>>,
    ordered: Mutex<OrderedState<'a>>,
}

struct SourceQueue<'a> {
    waiting: VecDeque<&'a Source>,
    /// The reader of the first waiting source, once that is opened.
    open: Option<Reader>,
}

/// The state of the stage that sees the pieces in order.
struct OrderedState<'a> {
    current: Option<&'a Source>,
    /// Where the next piece starts in the current source.
    position: TextPosition,
    report: &'a mut Report,
}

impl<'a, D> Feed<'a, D> {
    pub fn new(
        context: &'a ReadContext<'a>,
        sources: &'a [Source],
        destination: &'a D,
        report: &'a mut Report,
    ) -> Self {
        Self {
            context,
            destination,
            queue: Mutex::new(SourceQueue {
                waiting: sources.iter().collect(),
                open: None,
            }),
            ordered: Mutex::new(OrderedState {
                current: None,
                position: TextPosition::default(),
                report,
            }),
        }
    }
}

impl<'a, D: Destination> Stages for Feed<'a, D> {
    type Piece = Piece<'a>;

    fn fetch(&self, piece: &mut Piece<'a>) -> Result<Option<Size>> {
        let context = self.context;
        let SourceQueue { waiting, open } = &mut *self.queue.lock();
        piece.unparsed = None;
        piece.is_encoded = false;
        piece.bad_records.clear();
        while let Some(&source) = waiting.front() {
            let reader = match open {
                Some(reader) => reader,
                None => open.insert(context.open(source)?),
            };
            piece.note = None;
            if reader.fill(piece, source, context)? {
                piece.source = Some(source);
                let is_usual =
                    piece.input.bytes.capacity() <= OVERSIZED_FACTOR * context.budget.piece_bytes;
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
            self.context.parse(piece, source);
        }
        Ok(())
    }

    fn take_turn(&self, piece: &mut Piece<'a>) -> Result<()> {
        let context = self.context;
        let OrderedState {
            current,
            position,
            report,
        } = &mut *self.ordered.lock();
        let Some(source) = piece.source else {
            return Ok(());
        };
        if !current.is_some_and(|current| std::ptr::eq(current, source)) {
            *current = Some(source);
            *position = TextPosition::default();
        }
        if let Some(note) = piece.note.take() {
            report.note(note);
        }
        // After an error in the JSON's structure, the start of the next record cannot be found.
        let is_fatal = (piece.unparsed.as_ref())
            .is_some_and(|unparsed| unparsed.layout == Layout::Values && unparsed.error.is_some());
        for (location, cause) in piece.bad_records.drain(..) {
            let name = source.name().display();
            let text = match location {
                Location::InText(at) => format!("{name}, {}: {cause}", position.then(at)),
                Location::Line(line) => format!("{name}, line {line}: {cause}"),
                Location::Row(row) => format!("{name}, row {row}: {cause}"),
            };
            // `--skip-bad` is not suggested for a wrong encoding, since it would drop every record
            // with an accent.
            if is_fatal || cause == NOT_UTF8 && !context.job.skip_bad {
                return Err(failed(text));
            } else if !context.job.skip_bad {
                return Err(
                    failed(text).hint("mend it, or add --skip-bad to leave such records out")
                );
            }
            if let Some(on_skip) = &context.control.on_skip {
                on_skip(&text);
            }
            report.skipped += 1;
            if report.bad.len() < MAX_LISTED {
                report.bad.push(text);
            }
        }
        *position = position.then(piece.end);
        report.records += piece.payloads().spans.len() as u64;
        piece.reservation = self.destination.reserve(piece.payloads());
        Ok(())
    }

    fn finish(&self, piece: &mut Piece<'a>) -> Result<()> {
        let mut buffer = std::mem::take(&mut piece.buffer);
        let result = self
            .destination
            .accept(piece.reservation, piece.payloads(), &mut buffer);
        piece.buffer = buffer;
        result
    }
}

//! One step: the waiting rows of all sessions go through each block together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::{Server, Session};
use crate::link::refusal;
use crate::model::{Block, Config, Engine, Positions, Segment, pack};

/// While others decode, a prompt's chunks are this many times smaller, so that they keep their pace.
const COURTESY: usize = 4;

/// A session's part in a step.
struct Member<'a> {
    id: u64,
    session: &'a mut Session,
    rows: usize,
    x: Tensor,
    was_finite: bool,
}

fn is_finite(bytes: &[u8]) -> bool {
    let values = bytes.as_chunks().0.iter().map(|v| f32::from_le_bytes(*v));
    values.fold(true, |all, value| all & value.is_finite())
}

impl Server {
    pub(super) fn step(&mut self) {
        let began = Instant::now();
        let mut members = gather(&mut self.sessions, &self.config, self.engine);
        compute(&mut members, &self.blocks, &self.config, self.engine);
        self.steps += 1;
        // Only a single token that had the step to itself tells the server's pace.
        let timed = matches!(&members[..], [only] if only.rows == 1).then_some(began);
        let answers: Vec<_> = members
            .into_iter()
            .map(|member| member.conclude(self.steps, timed))
            .collect();
        self.link.say(&answers);
    }
}

/// Takes the single row of each session that decodes, and one chunk of rows from all the others.
fn gather<'a>(
    sessions: &'a mut BTreeMap<u64, Session>,
    config: &Config,
    engine: Engine,
) -> Vec<Member<'a>> {
    let shape = config.shape();
    let (row, is_shared) = (
        shape.row_bytes(),
        sessions.values().any(|s| s.batch.is_some()),
    );
    let mut budget = (shape.chunk_rows() / if is_shared { COURTESY } else { 1 }).max(1);
    let mut members = Vec::new();
    for (&id, session) in sessions {
        let waiting = session.pending.len() / row;
        let rows = if waiting == 1 { 1 } else { waiting.min(budget) };
        if rows == 0 || session.mode == Mode::Backward {
            continue;
        }
        budget -= if waiting == 1 { 0 } else { rows };
        let bytes = &session.pending[..rows * row];
        let (x, was_finite) = (engine.unpack(bytes, config.hidden), is_finite(bytes));
        session.pending.drain(..rows * row);
        members.push(Member {
            id,
            session,
            rows,
            x,
            was_finite,
        });
    }
    members
}

/// Sessions may use different blocks, so each stretch between two of their ends is a batch.
fn compute(
    members: &mut [Member],
    blocks: &BTreeMap<usize, Block>,
    config: &Config,
    engine: Engine,
) {
    let ends = members
        .iter()
        .flat_map(|m| [m.session.blocks.start, m.session.blocks.end]);
    let ends: Vec<_> = ends.collect::<BTreeSet<_>>().into_iter().collect();
    for stretch in ends.windows(2) {
        let mut active: Vec<_> = members
            .iter_mut()
            .filter(|m| m.session.blocks.has(stretch[0]))
            .collect();
        if active.is_empty() {
            continue;
        }
        let places = active
            .iter()
            .flat_map(|m| m.session.position..m.session.position + m.rows);
        let positions = Positions::new(config, engine, places.map(|place| place as i64));
        let mut x = Tensor::cat(&active.iter().map(|m| &m.x).collect::<Vec<_>>(), 0);
        for (&index, block) in blocks.range(stretch[0]..stretch[1]) {
            let mut batch: Vec<_> = active.iter_mut().map(|m| m.segment(index)).collect();
            x = block.forward(&x, &mut batch, &positions);
        }
        let sizes: Vec<_> = active.iter().map(|m| m.rows as i64).collect();
        for (member, x) in active.into_iter().zip(x.split_with_sizes(sizes, 0)) {
            member.x = x;
        }
    }
}

impl Member<'_> {
    fn segment(&mut self, block: usize) -> Segment<'_> {
        let session = &mut *self.session;
        Segment {
            position: session.position as i64,
            rows: self.rows as i64,
            cache: Some(&mut session.caches[block - session.blocks.start]),
        }
    }

    /// Moves its session past these rows. `timed` is the step's start, if that tells the pace.
    fn conclude(self, step: u64, timed: Option<Instant>) -> FromWorker {
        let (session, rows) = (self.session, self.rows);
        let skipped = if session.mode == Mode::Last {
            rows - 1
        } else {
            0
        };
        let data = pack(&self.x.slice(0, skipped as i64, None, 1));
        let pace = timed.map(|began| began.elapsed().as_secs_f64() / session.blocks.len() as f64);
        let (position, end) = (session.position, session.position + rows);
        (session.position, session.batch) = (end, (rows == 1).then_some(step));
        let answer = if self.was_finite && !is_finite(&data) {
            refusal(format!("blocks {} gave NaN or infinity", session.blocks))
        } else {
            let rows = Rows {
                position,
                end,
                data: data.into(),
            };
            Answer::Rows(rows, pace)
        };
        FromWorker::Session(self.id, answer)
    }
}

//! One step: the waiting rows of all sessions go through each block together.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::{Server, Session};
use crate::link::refusal;
use crate::model::{Block, Config, Engine, Positions, Segment, pack};
use crate::recovery::{self, OutOfMemory};

/// While others decode, a prompt's chunks are this many times smaller, so that they keep their pace.
const COURTESY: usize = 4;

/// A session's part in a step.
struct Member<'a> {
    id: u64,
    session: &'a mut Session,
    rows: usize,
    input: Vec<u8>,
    /// There is none if the device has no memory for this step.
    output: Option<Vec<u8>>,
}

fn is_finite(bytes: &[u8]) -> bool {
    let values = bytes.as_chunks().0.iter().map(|v| f32::from_le_bytes(*v));
    values.fold(true, |all, value| all & value.is_finite())
}

impl Server {
    pub(super) fn step(&mut self) {
        let began = Instant::now();
        let mut members = gather(&mut self.sessions, &self.config);
        let attempt = |members: &mut [Member]| {
            recovery::within_memory(|| compute(members, &self.blocks, &self.config, self.engine))
        };
        // A step can be repeated, since it writes the same places in the caches.
        if attempt(&mut members).is_err() && members.len() > 1 {
            for member in members.chunks_mut(1) {
                attempt(member).ok();
            }
        }
        self.steps += 1;
        // Only a single token that had the step to itself tells the server's pace.
        let timed = matches!(&members[..], [only] if only.rows == 1).then_some(began);
        let failed: Vec<_> = members
            .iter()
            .filter(|m| m.output.is_none())
            .map(|m| m.id)
            .collect();
        let answers: Vec<_> = members
            .into_iter()
            .map(|member| member.conclude(self.steps, timed))
            .collect();
        self.sessions.retain(|id, _| !failed.contains(id));
        self.link.say(&answers);
    }
}

/// Takes the single row of each session that decodes, and one chunk of rows from all the others.
fn gather<'a>(sessions: &'a mut BTreeMap<u64, Session>, config: &Config) -> Vec<Member<'a>> {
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
        let rest = session.pending.split_off(rows * row);
        let input = std::mem::replace(&mut session.pending, rest);
        members.push(Member {
            id,
            session,
            rows,
            input,
            output: None,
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
    if members.is_empty() {
        return;
    }
    // All rows cross to the device in one copy, and come back in one.
    let inputs: Vec<_> = members.iter().map(|m| m.input.as_slice()).collect();
    let sizes: Vec<_> = members.iter().map(|m| m.rows as i64).collect();
    let mut states = (engine.unpack(&inputs.concat(), config.hidden)).split_with_sizes(sizes, 0);
    let ends = members
        .iter()
        .flat_map(|m| [m.session.blocks.start, m.session.blocks.end]);
    let ends: Vec<_> = ends.collect::<BTreeSet<_>>().into_iter().collect();
    for stretch in ends.windows(2) {
        let mut active: Vec<_> = members
            .iter_mut()
            .zip(&mut states)
            .filter(|(m, _)| m.session.blocks.has(stretch[0]))
            .collect();
        if active.is_empty() {
            continue;
        }
        let places = active
            .iter()
            .flat_map(|(m, _)| m.session.position..m.session.position + m.rows);
        let positions = Positions::new(config, engine, places.map(|place| place as i64));
        let mut x = Tensor::cat(
            &active.iter().map(|(_, state)| &**state).collect::<Vec<_>>(),
            0,
        );
        for (&index, block) in blocks.range(stretch[0]..stretch[1]) {
            let mut batch: Vec<_> = active.iter_mut().map(|(m, _)| m.segment(index)).collect();
            x = block.forward(&x, &mut batch, &positions);
        }
        let sizes: Vec<_> = active.iter().map(|(m, _)| m.rows as i64).collect();
        for ((_, state), x) in active.into_iter().zip(x.split_with_sizes(sizes, 0)) {
            *state = x;
        }
    }
    let wanted = |(member, state): (&Member, Tensor)| {
        let rows = member.output_rows() as i64;
        state.narrow(0, member.rows as i64 - rows, rows)
    };
    let outputs: Vec<_> = members.iter().zip(states).map(wanted).collect();
    let outputs = pack(&Tensor::cat(&outputs, 0));
    let mut rest = outputs.as_slice();
    for member in members {
        let length = member.output_rows() * config.shape().row_bytes();
        member.output = rest.split_off(..length).map(<[u8]>::to_vec);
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

    fn output_rows(&self) -> usize {
        match self.session.mode {
            Mode::Last => 1,
            _ => self.rows,
        }
    }

    /// Moves its session past these rows. `timed` is the step's start, if that tells the pace.
    fn conclude(self, step: u64, timed: Option<Instant>) -> FromWorker {
        let (session, rows) = (self.session, self.rows);
        let Some(data) = self.output else {
            return FromWorker::Session(self.id, refusal(OutOfMemory));
        };
        let pace = timed.map(|began| began.elapsed().as_secs_f64() / session.blocks.len() as f64);
        let (position, end) = (session.position, session.position + rows);
        (session.position, session.batch) = (end, (rows == 1).then_some(step));
        let answer = if !is_finite(&data) && is_finite(&self.input) {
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

//! One forward step of a server: batches the waiting rows of all sessions, with chunked prefill,
//! and runs them through the blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::{Server, Session};
use crate::agent_socket::refusal;
use crate::model::{Block, Config, Engine, Positions, Segment, serialize_rows};
use crate::recovery::{self, OutOfMemory};

/// While any session is decoding, prefill chunks are this many times smaller, so that they delay it
/// less.
const PREFILL_CHUNK_DIVISOR: usize = 4;

/// One session's rows in a step.
struct BatchItem<'a> {
    id: u64,
    session: &'a mut Session,
    rows: usize,
    input: Vec<u8>,
    /// Stays `None` if the device runs out of memory.
    output: Option<Vec<u8>>,
}

fn is_finite(bytes: &[u8]) -> bool {
    let values = bytes.as_chunks().0.iter().map(|v| f32::from_le_bytes(*v));
    values.fold(true, |all, value| all & value.is_finite())
}

impl Server {
    /// Runs one batch, and sends each session's output. A session that runs out of memory is
    /// closed.
    pub(super) fn step_forward(&mut self) {
        let started = Instant::now();
        let mut items = schedule(&mut self.sessions, &self.config);
        let attempt = |items: &mut [BatchItem]| {
            recovery::catch_out_of_memory(|| {
                compute(items, &self.blocks, &self.config, self.engine)
            })
        };
        // If the batch runs out of memory, try each item alone. That is safe, since a repeated step
        // writes the same positions of the KV caches.
        if attempt(&mut items).is_err() && items.len() > 1 {
            for item in items.chunks_mut(1) {
                attempt(item).ok();
            }
        }
        self.steps += 1;
        // Only a decode step at batch size 1 measures the server's speed.
        let timed_from = matches!(&items[..], [only] if only.rows == 1).then_some(started);
        let failed: Vec<_> = items
            .iter()
            .filter(|item| item.output.is_none())
            .map(|item| item.id)
            .collect();
        let answers: Vec<_> = items
            .into_iter()
            .map(|item| item.finish(self.steps, timed_from))
            .collect();
        self.sessions.retain(|id, _| !failed.contains(id));
        self.agent.send(&answers);
    }
}

/// Builds a batch from the single row of every decoding session, and as many prefill rows as the
/// budget of one chunk allows.
fn schedule<'a>(sessions: &'a mut BTreeMap<u64, Session>, config: &Config) -> Vec<BatchItem<'a>> {
    let shape = config.shape();
    let row_bytes = shape.row_bytes();
    let is_any_decoding = sessions.values().any(|s| s.last_decode_step.is_some());
    let divisor = if is_any_decoding {
        PREFILL_CHUNK_DIVISOR
    } else {
        1
    };
    let mut prefill_budget = (shape.chunk_rows() / divisor).max(1);
    let mut items = Vec::new();
    for (&id, session) in sessions {
        let waiting = session.pending.len() / row_bytes;
        let is_decode = waiting == 1;
        let rows = if is_decode {
            1
        } else {
            waiting.min(prefill_budget)
        };
        if rows == 0 || session.mode == Mode::Backward {
            continue;
        }
        if !is_decode {
            prefill_budget -= rows;
        }
        let rest = session.pending.split_off(rows * row_bytes);
        let input = std::mem::replace(&mut session.pending, rest);
        items.push(BatchItem {
            id,
            session,
            rows,
            input,
            output: None,
        });
    }
    items
}

/// Runs the batch, and sets each item's `output`. Sessions may use different spans, so the blocks
/// are cut at every span's boundaries, and each piece runs with the sessions that use it.
fn compute(
    items: &mut [BatchItem],
    blocks: &BTreeMap<usize, Block>,
    config: &Config,
    engine: Engine,
) {
    if items.is_empty() {
        return;
    }
    // All rows cross to the device in one copy, and come back in one.
    let inputs: Vec<_> = items.iter().map(|item| item.input.as_slice()).collect();
    let sizes: Vec<_> = items.iter().map(|item| item.rows as i64).collect();
    let all_rows = engine.deserialize_rows(&inputs.concat(), config.hidden_size);
    let mut hidden_states = split_rows(all_rows, &sizes);
    let boundaries = items
        .iter()
        .flat_map(|item| [item.session.blocks.start, item.session.blocks.end]);
    let boundaries: Vec<_> = boundaries.collect::<BTreeSet<_>>().into_iter().collect();
    for span in boundaries.windows(2) {
        let mut active: Vec<_> = items
            .iter_mut()
            .zip(&mut hidden_states)
            .filter(|(item, _)| item.session.blocks.has(span[0]))
            .collect();
        if active.is_empty() {
            continue;
        }
        let token_positions = active
            .iter()
            .flat_map(|(item, _)| item.session.position..item.session.position + item.rows);
        let positions = Positions::new(
            config,
            engine,
            token_positions.map(|position| position as i64),
        );
        let mut x = concat_rows(active.iter().map(|(_, state)| &**state));
        for (&index, block) in blocks.range(span[0]..span[1]) {
            let mut batch: Vec<_> = active
                .iter_mut()
                .map(|(item, _)| item.segment(index))
                .collect();
            x = block.forward(&x, &mut batch, &positions);
        }
        let sizes: Vec<_> = active.iter().map(|(item, _)| item.rows as i64).collect();
        for ((_, state), x) in active.into_iter().zip(split_rows(x, &sizes)) {
            *state = x;
        }
    }
    let output_of = |(item, state): (&BatchItem, Tensor)| {
        let rows = item.output_rows() as i64;
        match item.rows as i64 - rows {
            0 => state,
            skipped => state.narrow(0, skipped, rows),
        }
    };
    let outputs: Vec<_> = items.iter().zip(hidden_states).map(output_of).collect();
    let outputs = serialize_rows(&concat_rows(&outputs));
    let mut rest = outputs.as_slice();
    for item in items {
        let length = item.output_rows() * config.shape().row_bytes();
        item.output = rest.split_off(..length).map(<[u8]>::to_vec);
    }
}

/// Joins the items' rows. A single item costs no call to libtorch.
fn concat_rows<'a>(parts: impl IntoIterator<Item = &'a Tensor>) -> Tensor {
    match &parts.into_iter().collect::<Vec<_>>()[..] {
        [only] => only.shallow_clone(),
        parts => Tensor::cat(parts, 0),
    }
}

/// The inverse of [`concat_rows`].
fn split_rows(rows: Tensor, sizes: &[i64]) -> Vec<Tensor> {
    match sizes {
        [_] => vec![rows],
        _ => rows.split_with_sizes(sizes, 0),
    }
}

impl BatchItem<'_> {
    fn segment(&mut self, block: usize) -> Segment<'_> {
        let session = &mut *self.session;
        Segment {
            position: session.position as i64,
            rows: self.rows as i64,
            cache: Some(&mut session.kv_caches[block - session.blocks.start]),
        }
    }

    fn output_rows(&self) -> usize {
        match self.session.mode {
            Mode::Last => 1,
            _ => self.rows,
        }
    }

    /// Advances the session past these rows, and builds its answer. `timed_from` is the step's
    /// start, if the step measures the server's speed.
    fn finish(self, step: u64, timed_from: Option<Instant>) -> FromWorker {
        let session = self.session;
        let rows = self.rows;
        let Some(data) = self.output else {
            return FromWorker::Session(self.id, refusal(OutOfMemory));
        };
        let seconds_per_block =
            timed_from.map(|started| started.elapsed().as_secs_f64() / session.blocks.len() as f64);
        let position = session.position;
        let end = position + rows;
        session.position = end;
        session.last_decode_step = (rows == 1).then_some(step);
        let answer = if !is_finite(&data) && is_finite(&self.input) {
            refusal(format!("blocks {} gave NaN or infinity", session.blocks))
        } else {
            let rows = Rows {
                position,
                end,
                data: data.into(),
            };
            Answer::Rows(rows, seconds_per_block)
        };
        FromWorker::Session(self.id, answer)
    }
}

//! One step: the waiting rows of all sessions go through each block together.

use std::collections::BTreeSet;
use std::time::Instant;

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::{Server, Session};
use crate::link::refusal;
use crate::model::{Positions, Segment, pack};

/// While others decode, a prompt's chunks are this many times smaller, so that they keep their pace.
const COURTESY: usize = 4;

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
        let (shape, began) = (self.config.shape(), Instant::now());
        let (row, is_shared) = (
            shape.row_bytes(),
            self.sessions.values().any(|s| s.batch.is_some()),
        );
        let mut budget = (shape.chunk_rows() / if is_shared { COURTESY } else { 1 }).max(1);
        let mut members = Vec::new();
        for (&id, session) in self
            .sessions
            .iter_mut()
            .filter(|(_, s)| s.mode != Mode::Backward)
        {
            let waiting = session.pending.len() / row;
            let rows = if waiting == 1 { 1 } else { waiting.min(budget) };
            if rows > 0 {
                budget -= if waiting == 1 { 0 } else { rows };
                let bytes = &session.pending[..rows * row];
                let (x, was_finite) = (
                    self.engine.unpack(bytes, self.config.hidden),
                    is_finite(bytes),
                );
                session.pending.drain(..rows * row);
                members.push(Member {
                    id,
                    session,
                    rows,
                    x,
                    was_finite,
                });
            }
        }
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
            let positions =
                Positions::new(&self.config, self.engine, places.map(|place| place as i64));
            let mut x = Tensor::cat(&active.iter().map(|m| &m.x).collect::<Vec<_>>(), 0);
            for (&index, block) in self.blocks.range(stretch[0]..stretch[1]) {
                let mut batch: Vec<_> = active.iter_mut().map(|m| m.segment(index)).collect();
                x = block.forward(&x, &mut batch, &positions);
            }
            let sizes: Vec<_> = active.iter().map(|m| m.rows as i64).collect();
            for (member, x) in active.into_iter().zip(x.split_with_sizes(sizes, 0)) {
                member.x = x;
            }
        }
        self.steps += 1;
        let is_alone = matches!(&members[..], [only] if only.rows == 1);
        let answer = |member: Member| {
            let Member {
                id,
                session,
                rows,
                x,
                was_finite,
            } = member;
            let skipped = if session.mode == Mode::Last {
                rows - 1
            } else {
                0
            };
            let data = pack(&x.slice(0, skipped as i64, None, 1));
            let pace =
                is_alone.then(|| began.elapsed().as_secs_f64() / session.blocks.len() as f64);
            let (position, end) = (session.position, session.position + rows);
            (session.position, session.batch) = (end, (rows == 1).then_some(self.steps));
            FromWorker::Session(
                id,
                match was_finite && !is_finite(&data) {
                    true => refusal(format!("blocks {} gave NaN or infinity", session.blocks)),
                    false => Answer::Rows(
                        Rows {
                            position,
                            end,
                            data: data.into(),
                        },
                        pace,
                    ),
                },
            )
        };
        self.link
            .say(&members.into_iter().map(answer).collect::<Vec<_>>());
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
}

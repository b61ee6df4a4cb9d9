//! The gradients of a span's inputs. Each block is computed again just before its own turn, so that
//! only one block's intermediate values are held.

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::Server;
use crate::model::{Block, Positions, Segment, pack};

impl Server {
    /// For one session that has all its rows.
    pub(super) fn step_backward(&mut self) {
        let (shape, hidden) = (self.config.shape(), self.config.hidden);
        let mut sessions = self
            .sessions
            .iter_mut()
            .filter(|(_, s)| s.mode == Mode::Backward);
        let Some((&id, session)) = sessions.find(|(_, s)| s.is_ready(shape.row_bytes())) else {
            return;
        };
        let (rows, all) = (session.tokens as i64, std::mem::take(&mut session.pending));
        let all = self.engine.unpack(&all, hidden);
        let positions = Positions::new(&self.config, self.engine, 0..rows);
        let forward = |block: &Block, x: &Tensor| {
            let (position, cache) = (0, None);
            block.forward(
                x,
                &mut [Segment {
                    position,
                    rows,
                    cache,
                }],
                &positions,
            )
        };
        let blocks: Vec<_> = self
            .blocks
            .range(session.blocks.range())
            .map(|(_, b)| b)
            .collect();
        let mut inputs = vec![all.narrow(0, 0, rows)];
        for (index, block) in blocks[..blocks.len() - 1].iter().enumerate() {
            inputs.push(forward(block, &inputs[index]));
        }
        let mut gradient = all.narrow(0, rows, rows);
        for (block, x) in blocks.into_iter().zip(inputs).rev() {
            let x = x.detach().set_requires_grad(true);
            (forward(block, &x) * &gradient).sum(None).backward();
            gradient = x.grad();
        }
        let mut position = 0;
        for chunk in gradient.split(shape.chunk_rows() as i64, 0) {
            let (end, data) = (position + chunk.size()[0] as usize, pack(&chunk).into());
            let answer = Answer::Rows(
                Rows {
                    position,
                    end,
                    data,
                },
                None,
            );
            self.link.say(&[FromWorker::Session(id, answer)]);
            position = end;
        }
    }
}

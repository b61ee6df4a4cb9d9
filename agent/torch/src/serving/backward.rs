//! The gradients of a span's inputs. Each block is computed again just before its own turn, so that
//! only one block's intermediate values are held.

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::Server;
use crate::link::refusal;
use crate::model::{Block, Positions, Segment, pack};
use crate::recovery;

impl Server {
    /// For one session that has all its rows.
    pub(super) fn step_backward(&mut self) {
        let shape = self.config.shape();
        let mut sessions = self
            .sessions
            .iter_mut()
            .filter(|(_, s)| s.mode == Mode::Backward);
        let Some((&id, session)) = sessions.find(|(_, s)| s.is_ready(shape.row_bytes())) else {
            return;
        };
        let (span, rows) = (session.blocks.range(), std::mem::take(&mut session.pending));
        let blocks: Vec<_> = self.blocks.range(span).map(|(_, block)| block).collect();
        let gradients = match recovery::within_memory(|| self.gradients(&blocks, &rows)) {
            Ok(gradients) => gradients,
            Err(error) => return self.link.say(&[FromWorker::Session(id, refusal(error))]),
        };
        let mut position = 0;
        for chunk in gradients.chunks(shape.chunk_rows() * shape.row_bytes()) {
            let end = position + chunk.len() / shape.row_bytes();
            let rows = Rows {
                position,
                end,
                data: chunk.to_vec().into(),
            };
            (self.link).say(&[FromWorker::Session(id, Answer::Rows(rows, None))]);
            position = end;
        }
    }

    /// `given` are the inputs' rows, and then those of the outputs' gradients.
    fn gradients(&self, blocks: &[&Block], given: &[u8]) -> Vec<u8> {
        let given = self.engine.unpack(given, self.config.hidden);
        let rows = given.size()[0] / 2;
        let positions = Positions::new(&self.config, self.engine, 0..rows);
        let forward = |block: &Block, x: &Tensor| {
            let segment = Segment {
                position: 0,
                rows,
                cache: None,
            };
            block.forward(x, &mut [segment], &positions)
        };
        let mut inputs = vec![given.narrow(0, 0, rows)];
        for (index, block) in blocks[..blocks.len() - 1].iter().enumerate() {
            inputs.push(forward(block, &inputs[index]));
        }
        let mut gradient = given.narrow(0, rows, rows);
        for (block, x) in blocks.iter().zip(inputs).rev() {
            let x = x.detach().set_requires_grad(true);
            (forward(block, &x) * &gradient).sum(None).backward();
            gradient = x.grad();
        }
        pack(&gradient)
    }
}

//! The backward pass through a span of frozen blocks, which gives the gradients of its inputs.
//!
//! A *row* is one token's hidden state. Start at [`Server::step_backward`].
//!
//! It uses activation checkpointing: each block's forward pass is recomputed just before its
//! backward pass, so only one block's activations are held.

use tch::Tensor;
use zwerm_proto::serving::{Mode, Rows};
use zwerm_proto::worker::{Answer, FromWorker};

use super::Server;
use crate::agent_socket::refusal;
use crate::model::{Block, Positions, Segment, serialize_rows};
use crate::recovery;

impl Server {
    /// Runs the backward pass of one session that has received all its rows, if there is one.
    pub(super) fn step_backward(&mut self) {
        let shape = self.config.shape();
        let mut sessions = self
            .sessions
            .iter_mut()
            .filter(|(_, s)| s.mode == Mode::Backward);
        let Some((&id, session)) = sessions.find(|(_, s)| s.is_ready(shape.row_bytes())) else {
            return;
        };
        let span = session.blocks.range();
        let received = std::mem::take(&mut session.pending);
        let blocks: Vec<_> = self.blocks.range(span).map(|(_, block)| block).collect();
        let gradients = match recovery::catch_out_of_memory(|| {
            self.compute_input_gradients(&blocks, &received)
        }) {
            Ok(gradients) => gradients,
            Err(error) => return self.agent.send(&[FromWorker::Session(id, refusal(error))]),
        };
        let mut position = 0;
        for chunk in gradients.chunks(shape.chunk_rows() * shape.row_bytes()) {
            let end = position + chunk.len() / shape.row_bytes();
            let rows = Rows {
                position,
                end,
                data: chunk.to_vec().into(),
            };
            // Only decode steps are timed.
            let seconds_per_block = None;
            let answer = Answer::Rows(rows, seconds_per_block);
            self.agent.send(&[FromWorker::Session(id, answer)]);
            position = end;
        }
    }

    /// `received` holds the span's input rows, followed by as many rows of output gradients.
    fn compute_input_gradients(&self, blocks: &[&Block], received: &[u8]) -> Vec<u8> {
        let rows = self
            .engine
            .deserialize_rows(received, self.config.hidden_size);
        let row_count = rows.size()[0] / 2;
        let positions = Positions::new(&self.config, self.engine, 0..row_count);
        let forward = |block: &Block, x: &Tensor| {
            let segment = Segment {
                position: 0,
                rows: row_count,
                cache: None,
            };
            block.forward(x, &mut [segment], &positions)
        };
        let mut inputs = vec![rows.narrow(0, 0, row_count)];
        for (index, block) in blocks[..blocks.len() - 1].iter().enumerate() {
            inputs.push(forward(block, &inputs[index]));
        }
        let mut gradient = rows.narrow(0, row_count, row_count);
        for (block, x) in blocks.iter().zip(inputs).rev() {
            let x = x.detach().set_requires_grad(true);
            // This is PyTorch's `output.backward(gradient)`, which `tch` lacks.
            (forward(block, &x) * &gradient).sum(None).backward();
            gradient = x.grad();
        }
        serialize_rows(&gradient)
    }
}

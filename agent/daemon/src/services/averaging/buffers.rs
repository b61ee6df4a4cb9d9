//! What a member brings to one attempt: its shared memory, and its codec's error feedback.

use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::codec::{DenseCodec, Residuals};
use zwerm_core::tensor::Chunk;
use zwerm_local::Buffers;

/// The quantization errors of the last committed round, and of the attempt under way. An attempt
/// that fails has delivered nothing, so its errors are thrown away.
#[derive(Default)]
pub struct Feedback {
    committed_errors: Arc<Residuals>,
    pending_errors: Mutex<Residuals>,
}

impl Feedback {
    /// Encodes a chunk into `frame`, with the last round's quantization error added, and keeps the
    /// new error.
    pub fn encode(&self, codec: DenseCodec, chunk: &Chunk, values: &[u8], frame: &mut Vec<u8>) {
        if !codec.has_feedback() {
            return codec.encode(chunk.dtype, values, &mut [], frame);
        }
        let mut errors = self.committed_errors.recall(chunk);
        codec.encode(chunk.dtype, values, &mut errors, frame);
        self.pending_errors.lock().keep(chunk, errors);
    }

    fn for_next_attempt(&self, committed: bool) -> Self {
        let committed_errors = match committed {
            true => Arc::new(std::mem::take(&mut *self.pending_errors.lock())),
            false => self.committed_errors.clone(),
        };
        Self {
            committed_errors,
            pending_errors: Mutex::default(),
        }
    }
}

/// A member's memory for one attempt.
#[derive(Default)]
pub struct AttemptBuffers {
    /// The trainer's shared memory. An auxiliary member has none.
    pub shared: Option<Arc<Buffers>>,
    /// The error feedback for the parts that it contributes.
    parts: Feedback,
    /// The error feedback for the mean of the slice that it reduces.
    pub means: Feedback,
}

impl AttemptBuffers {
    pub fn new(shared: Option<Arc<Buffers>>) -> Self {
        Self {
            shared,
            ..Self::default()
        }
    }

    /// The same memory, with the errors that apply after this attempt.
    pub fn for_next_attempt(&self, committed: bool) -> Self {
        Self {
            shared: self.shared.clone(),
            parts: self.parts.for_next_attempt(committed),
            means: self.means.for_next_attempt(committed),
        }
    }

    /// A chunk of the member's tensors as it goes on the wire.
    pub fn wire_part<'a>(
        &'a self,
        codec: DenseCodec,
        chunk: &Chunk,
        scratch: &'a mut Vec<u8>,
        frame: &'a mut Vec<u8>,
    ) -> &'a [u8] {
        let values = self.values(chunk, scratch);
        if !codec.applies_to(chunk.dtype) {
            return values;
        }
        self.parts.encode(codec, chunk, values, frame);
        frame
    }

    /// A chunk of the member's tensors as it would come off the wire, so that a result does not
    /// depend on which members share an agent.
    pub fn local_part<'a>(
        &'a self,
        codec: DenseCodec,
        chunk: &Chunk,
        scratch: &'a mut Vec<u8>,
        frame: &mut Vec<u8>,
    ) -> &'a [u8] {
        if !codec.applies_to(chunk.dtype) {
            return self.values(chunk, scratch);
        }
        self.parts
            .encode(codec, chunk, self.values(chunk, &mut Vec::new()), frame);
        scratch.resize(chunk.range.len(), 0);
        codec.decode_own(chunk.dtype, frame, scratch);
        scratch
    }

    fn values<'a>(&'a self, chunk: &Chunk, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let buffers = self
            .shared
            .as_ref()
            .expect("only a member with tensors has a weight");
        buffers.input.read(chunk.range.clone(), scratch)
    }
}

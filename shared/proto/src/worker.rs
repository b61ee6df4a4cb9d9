//! The messages between an agent and a worker that serves blocks or is a model's head. They are
//! frames of CBOR on the worker's standard input, which is a socket. Both programs are of one
//! release, so the format may change freely.
//!
//! After a [`Setup`], the agent sends [`ToWorker`], and the worker sends [`FromWorker`].

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::serving::{Blocks, ModelFingerprint, Precision, Progress, Shape};

use crate::Failure;
use crate::serving::{Generation, Mode, Rows, Token};

/// The first frame to a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub origin: Origin,
    pub precision: Precision,
    pub threads: usize,
    /// A folder in which digests of shards are remembered.
    pub digests: PathBuf,
}

/// Where a model's files come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Origin {
    Folder(PathBuf),
    /// A repository of the Hugging Face Hub.
    Hub {
        name: String,
        revision: Option<String>,
    },
}

/// What a worker has found out about a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub shape: Shape,
    pub fingerprint: ModelFingerprint,
    /// The size of one block's weights.
    pub block_bytes: u64,
    /// The size of one token's KV cache in one block.
    pub token_bytes: u64,
    /// The bytes that the model's head would take of this device.
    pub head_bytes: u64,
    /// The type of the weights in memory.
    pub weights: String,
    /// The UUID of the worker's GPU. `None` on the CPU.
    pub gpu: Option<String>,
    /// The fast paths that the worker does without, each with the cause.
    pub fallbacks: Vec<String>,
}

/// A message from the agent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// Report the device's free memory.
    ReadFree,
    /// Reserve this many bytes of the device, for weights and the KV cache.
    Reserve(u64),
    /// Measure the speed, with at most this many blocks of made-up weights.
    Measure(usize),
    /// Load these spans, and drop the others once no session uses them.
    Hold(Vec<Blocks>),
    /// Begin a session through these blocks, with a KV cache for up to `tokens`.
    Open {
        session: u64,
        blocks: Blocks,
        tokens: usize,
        mode: Mode,
    },
    /// The next input rows of a session.
    Rows {
        session: u64,
        data: ByteBuf,
    },
    Close {
        session: u64,
    },
    /// Begin a generation. This message and the messages below are for a head. `generated` holds the
    /// tokens that an earlier head had generated before it died.
    Begin {
        session: u64,
        generation: Box<Generation>,
        generated: Vec<u32>,
    },
    /// Embed one chunk of the prompt and the generated tokens, from the token at index `position`.
    Embed {
        session: u64,
        position: usize,
    },
    /// Sample the next token. Sessions of one `route` are kept in step, so that every server can
    /// batch them.
    Sample {
        session: u64,
        row: ByteBuf,
        route: u64,
    },
}

/// A message from the worker.
#[derive(Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// What the worker is busy with, for its status.
    Doing(String, Option<Progress>),
    /// The worker has read the model's description. A head is then ready.
    Described(Box<Description>),
    /// The free bytes of the device.
    Free(u64),
    Reserved,
    /// The measured speed, in tokens a second through one block.
    Measured(f64),
    /// The answer to `Hold`: the spans that are now loaded.
    Held(Vec<Blocks>, ModelFingerprint),
    /// The answer to a `Hold` that failed.
    NotHeld(Failure),
    /// The worker has failed, and exits after this.
    Failed(Failure),
    /// An answer within the session of that number.
    Session(u64, Answer),
}

/// A worker's answer within one session.
#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// Output rows. If the step computed one row alone, the seconds that it took for each block
    /// come with it.
    Rows(Rows, Option<f64>),
    Begun {
        prompt_tokens: usize,
        max_tokens: usize,
    },
    /// A sampled token, with its embedding.
    Token(Token, ByteBuf),
    Refused(Failure),
}

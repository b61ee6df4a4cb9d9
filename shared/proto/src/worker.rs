//! An agent's talk with a worker that serves blocks or is a model's head: frames of CBOR on the
//! worker's standard input, which is a socket. Both are of one release, so this is no lasting format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::serving::{Blocks, ModelFingerprint, Precision, Progress, Shape};

use crate::Failure;
use crate::serving::{Generation, Mode, Rows, Token};

/// The first frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setup {
    pub origin: Origin,
    pub precision: Precision,
    pub threads: usize,
    /// A folder in which digests of shards are remembered.
    pub digests: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Origin {
    Folder(PathBuf),
    Hub {
        name: String,
        revision: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub shape: Shape,
    pub fingerprint: ModelFingerprint,
    pub block_bytes: u64,
    pub token_bytes: u64,
    /// What the model's head would take of this device.
    pub head_bytes: u64,
    /// The type of the weights in memory.
    pub weights: String,
    /// The UUID of its GPU.
    pub gpu: Option<String>,
    /// The fast paths that it does without, each with the cause.
    pub fallbacks: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    ReadFree,
    /// Bytes of its device, for its weights and its cache.
    Reserve(u64),
    /// With that many blocks of made-up weights at most.
    Measure(usize),
    /// It loads what it lacks of these, and drops the others once no session uses them.
    Hold(Vec<Blocks>),
    Open {
        session: u64,
        blocks: Blocks,
        tokens: usize,
        mode: Mode,
    },
    /// The next rows.
    Rows {
        session: u64,
        data: ByteBuf,
    },
    Close {
        session: u64,
    },
    /// To a head, as are those below. It is told again the tokens `made` by one that has died.
    Begin {
        session: u64,
        generation: Box<Generation>,
        made: Vec<u32>,
    },
    /// For one chunk of rows, of the prompt and the tokens made.
    Embed {
        session: u64,
        position: usize,
    },
    /// Sessions of one `route` are kept in step, so that every server can batch them.
    Sample {
        session: u64,
        row: ByteBuf,
        route: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromWorker {
    Doing(String, Option<Progress>),
    /// Its first word on the model. A head is ready with it.
    Described(Box<Description>),
    /// Bytes of its device.
    Free(u64),
    Reserved,
    /// Tokens a second through one block.
    Measured(f64),
    Held(Vec<Blocks>, ModelFingerprint),
    NotHeld(Failure),
    /// It ends after this.
    Failed(Failure),
    Session(u64, Answer),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    /// With the seconds that the step took for each block, if it was of this row alone.
    Rows(Rows, Option<f64>),
    Begun {
        prompt_tokens: usize,
        max_tokens: usize,
    },
    /// With its embedding.
    Token(Token, ByteBuf),
    Refused(Failure),
}

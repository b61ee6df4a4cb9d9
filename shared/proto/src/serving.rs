//! Serving: what an operator asks for, what a generation gives, and what passes along a chain.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zwerm_core::cluster::{ModelName, NodeName, RequestId, ServerId, Span};
use zwerm_core::serving::{Blocks, Policy, Precision, Proof, Shape};

pub const DEFAULT_MAX_TOKENS: usize = 1_024;
pub const MAX_DEVICES: usize = 32;
pub const MAX_STOPS: usize = 16;
pub const MAX_STOP_BYTES: usize = 256;
pub const MAX_LOGPROBS: usize = 20;
pub const MAX_PROMPT_BYTES: usize = 4 << 20;

/// How one node is to serve a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServeJob {
    pub model: ModelName,
    pub blocks: Option<usize>,
    pub span: Option<Blocks>,
    pub precision: Precision,
    /// `cpu` or `cuda:N`, one for each server. With none, every GPU, or else the CPU.
    pub devices: Vec<String>,
    /// Bytes for each server: in all, and of those for its cache.
    pub memory: Option<u64>,
    pub cache: Option<u64>,
    pub threads: Option<usize>,
    pub policy: Policy,
    pub quality: f64,
}

impl ServeJob {
    pub fn check(&self) -> Result<(), String> {
        let is_gpu = |device: &str| {
            device
                .strip_prefix("cuda:")
                .is_some_and(|n| n.parse::<u8>().is_ok())
        };
        let is_wrong = |(index, device): &(usize, &String)| {
            *device != "cpu" && (!is_gpu(device) || self.devices[..*index].contains(device))
        };
        if let Some((_, device)) = self.devices.iter().enumerate().find(is_wrong) {
            return Err(format!(
                "\"{device}\" is no device, or a GPU that is named twice"
            ));
        }
        Err(match () {
            () if self.devices.len() > MAX_DEVICES => {
                format!("a node has {MAX_DEVICES} servers of a model at most")
            }
            () if self.blocks == Some(0) || self.span.is_some_and(Blocks::is_empty) => {
                "a server needs at least one block".to_owned()
            }
            () if self
                .threads
                .is_some_and(|threads| !(1..=1_024).contains(&threads)) =>
            {
                "a worker has 1 to 1024 threads".to_owned()
            }
            () if !(self.quality >= 0.0 && self.quality.is_finite()) => {
                "the balance quality must be a number, and not negative".to_owned()
            }
            () if self.precision == Precision::Unknown => {
                "this version does not know that dtype".to_owned()
            }
            () => return Ok(()),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listen {
    pub model: ModelName,
    pub address: String,
    pub key: Option<String>,
    /// Without a key, every user of the node may ask, and not only those who may use its agent.
    #[serde(default)]
    pub all_users: bool,
}

/// What a device could hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub device: String,
    pub shape: Shape,
    /// Bytes: that it may use, of one block's weights, and of one token's cache in one block.
    pub memory: u64,
    pub block_bytes: u64,
    pub token_bytes: u64,
    /// The most blocks that it has room for, and how many it would serve.
    pub room: usize,
    pub length: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub model: ModelName,
    pub prompt: Prompt,
    /// With none, [`DEFAULT_MAX_TOKENS`]. The end of the context also ends an answer.
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    /// How many of the likeliest tokens are listed with each, if any probabilities are wanted.
    pub logprobs: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prompt {
    Raw(String),
    Ids(Vec<u32>),
    Chat(Vec<ChatMessage>),
    /// A user's message if the model has a chat template, and else raw.
    Plain(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatMessage {
    pub role: String,
    pub content: String,
}

/// The default takes the likeliest token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    pub temperature: f64,
    pub top_p: Option<f64>,
    pub top_k: Option<usize>,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub seed: u64,
}

impl Generation {
    /// With the likeliest token each time.
    pub fn plain(model: ModelName, prompt: Prompt) -> Self {
        let (max_tokens, sampling, stop, logprobs) = Default::default();
        Self {
            model,
            prompt,
            max_tokens,
            sampling,
            stop,
            logprobs,
        }
    }

    pub fn check(&self) -> Result<(), String> {
        let sampling = &self.sampling;
        let bytes = match &self.prompt {
            Prompt::Raw(text) | Prompt::Plain(text) => text.len(),
            Prompt::Ids(ids) => 4 * ids.len(),
            Prompt::Chat(all) => all.iter().map(|m| m.role.len() + m.content.len()).sum(),
        };
        let penalties = [sampling.presence_penalty, sampling.frequency_penalty];
        let is_stop = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        Err(match () {
            () if bytes > MAX_PROMPT_BYTES => {
                format!("a prompt has {MAX_PROMPT_BYTES} bytes at most")
            }
            () if self.max_tokens == Some(0) => "max_tokens must be at least 1".to_owned(),
            () if !(0.0..=100.0).contains(&sampling.temperature) => {
                "temperature must be from 0 to 100".to_owned()
            }
            () if sampling.top_p.is_some_and(|p| !(0.0..=1.0).contains(&p)) => {
                "top_p must be from 0 to 1".to_owned()
            }
            () if sampling.top_k == Some(0) => "top_k must be at least 1".to_owned(),
            () if !penalties.iter().all(|p| (-2.0..=2.0).contains(p)) => {
                "a penalty must be from -2 to 2".to_owned()
            }
            () if self.stop.len() > MAX_STOPS || !self.stop.iter().all(is_stop) => {
                format!(
                    "give at most {MAX_STOPS} stop strings, of 1 to {MAX_STOP_BYTES} bytes each"
                )
            }
            () if self.logprobs > Some(MAX_LOGPROBS) => {
                format!("at most {MAX_LOGPROBS} tokens can be listed with their probabilities")
            }
            () => return Ok(()),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: u32,
    /// What it adds to the answer. Half a character, or what may become a stop string, comes later.
    pub text: String,
    pub finish: Option<Finish>,
    /// Its own, and then those of the likeliest.
    #[serde(default)]
    pub logprobs: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    pub token: String,
    pub logprob: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Length,
    #[serde(other)]
    Stop,
}

/// A *session* is one request's use of one server, for as long as its channel lasts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub session: RequestId,
    pub server: ServerId,
    pub blocks: Blocks,
    pub tokens: usize,
    pub mode: Mode,
    /// The outputs before this row are not wanted: the entry node has them.
    pub known: usize,
    /// Of the entry node's head, if it uses one.
    pub proof: Option<Proof>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Forward,
    /// Of each chunk's output, only the last row is sent.
    Last,
    /// All inputs come, then all gradients of the outputs. Those of the inputs go back.
    Backward,
}

/// Rows `position..end` of a sequence. `data` holds the last of them, or all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rows {
    pub position: usize,
    pub end: usize,
    pub data: ByteBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToHop {
    /// They may repeat or overtake others.
    Rows(Rows),
    /// Where its outputs are to go besides, from now on.
    Pass(Option<(NodeName, RequestId)>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromHop {
    Opened,
    /// It has no room now, or no longer has those blocks.
    Busy(String),
    Output {
        rows: Rows,
        /// The session that they were passed to.
        passed: Option<RequestId>,
        seconds: Span,
    },
    /// Twice a second: the inputs that it has had, without a gap.
    Has(usize),
    Lost(String),
}

/// For `RemoteBlocks`. A memory file comes with it: the rows of each sequence, and then, going
/// backward, the gradients of each one's outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub model: ModelName,
    pub blocks: Blocks,
    pub sequences: usize,
    pub tokens: usize,
    pub backward: bool,
    /// Every hop's outputs are wanted, and not only the last one's.
    #[serde(default)]
    pub keep: bool,
}

//! Messages about serving: an operator's requests, generation, and the activations that pass along
//! a chain of servers.
//!
//! Start at [`ServeJob`] for a server, [`Generation`] for a request, and [`SessionRequest`] for one
//! hop. A *position* here is a token's index in its sequence.
//!
//! The messages of one session, between the entry node and a server:
//!
//! - The entry node sends a [`SessionRequest`]. The server answers [`FromHop::Opened`], or refuses
//!   with [`FromHop::Busy`] or [`FromHop::Lost`].
//! - Unless this is the last hop, the entry node names the next hop's session in
//!   [`ToHop::ForwardTo`].
//! - Inputs come as [`ToHop::Rows`], from the previous hop or from the entry node. The server
//!   confirms them with [`FromHop::Received`].
//! - Outputs go to the next hop, and to the entry node as [`FromHop::Output`]. The entry node keeps
//!   that copy, in case the next hop misses the rows or is replaced.
//! - The entry node closes the channel, or the server ends the session with [`FromHop::Lost`].

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::Value;
use zwerm_core::cluster::{Duration, ModelName, NodeName, RequestId, ServerId};
use zwerm_core::serving::{Blocks, ModelFingerprint, Policy, Precision, Shape};

pub const DEFAULT_MAX_TOKENS: usize = 1_024;
/// The most servers of one model on one node.
pub const MAX_DEVICES: usize = 32;
/// The most stop strings of a request. A request beyond this or the limits below is refused.
pub const MAX_STOPS: usize = 16;
pub const MAX_STOP_BYTES: usize = 256;
pub const MAX_STOP_TOKENS: usize = 256;
pub const MAX_LOGPROBS: usize = 20;
pub const MAX_PROMPT_BYTES: usize = 4 << 20;
pub const MAX_TEMPLATE_KWARGS_BYTES: usize = 4 << 10;

/// How one node is to serve a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServeJob {
    pub model: ModelName,
    /// How many blocks each server holds. Without this or `span`, it holds as many as fit.
    pub blocks: Option<usize>,
    /// The exact blocks to serve, in place of those that the planner would choose.
    pub span: Option<Blocks>,
    pub precision: Precision,
    /// `cpu` or `cuda:N` for each server. If the list is empty, every GPU is used, or else the CPU.
    pub devices: Vec<String>,
    /// The bytes that each server may use for weights and KV cache. Without this, it takes most of
    /// the device's free memory.
    pub memory: Option<u64>,
    /// The bytes of `memory` that are for the KV cache. Without this, the server chooses.
    pub cache: Option<u64>,
    /// The threads of each worker. Without this, the node's workers share its cores.
    pub threads: Option<usize>,
    /// The rule that places the model's servers. If the servers differ in this or in `quality`, the
    /// first server's values apply to all.
    pub policy: Policy,
    /// The balance quality: servers move if the bottleneck is below this share of what it could be.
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
            () => return Ok(()),
        })
    }
}

/// A request to open an HTTP endpoint for a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listen {
    pub model: ModelName,
    pub address: String,
    /// The API key that a request must bring.
    pub key: Option<String>,
    /// Without a key, every user of the node may ask, and not only those who may use its agent.
    #[serde(default)]
    pub all_users: bool,
}

/// How much of a model a device could hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    pub device: String,
    pub shape: Shape,
    /// The bytes that the server may use.
    pub memory: u64,
    /// The bytes of `memory` that are for the KV cache.
    #[serde(default)]
    pub cache: u64,
    /// The size of one block's weights.
    pub block_bytes: u64,
    /// The size of one token's KV cache in one block.
    pub token_bytes: u64,
    /// The most blocks that the device has room for.
    pub room: usize,
    /// How many blocks the server would hold.
    pub length: usize,
}

impl Fit {
    /// The bytes that are reserved for the weights and the KV cache.
    pub fn reserved(&self) -> u64 {
        self.block_bytes * self.length as u64 + self.cache
    }
}

/// A request to generate one answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub model: ModelName,
    /// The prompt. It is shared, because one request may ask for many answers to it.
    pub prompt: Arc<Prompt>,
    /// Further variables for the chat template.
    pub template_kwargs: BTreeMap<String, Value>,
    /// The most tokens of the answer. The default is [`DEFAULT_MAX_TOKENS`] or the model's own
    /// limit, whichever is lower. The end of the context also ends an answer.
    pub max_tokens: Option<usize>,
    /// No end token or stop string ends the answer before it has this many tokens.
    pub min_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    /// Tokens that end the answer, as the model's own end tokens do.
    pub stop_token_ids: Vec<u32>,
    /// The model's own end tokens do not end the answer.
    pub ignore_eos: bool,
    /// How many of the likeliest tokens are listed with each token, if log probabilities are
    /// wanted.
    pub logprobs: Option<usize>,
}

/// The forms that a prompt can take.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prompt {
    /// Text that is tokenized as it is, without the chat template.
    Raw(String),
    Ids(Vec<u32>),
    Chat(Vec<ChatMessage>),
    /// A user's message if the model has a chat template, and raw text otherwise.
    Plain(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatMessage {
    pub role: String,
    pub content: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// The sampling parameters. Any that is `None` is taken from the model's `generation_config.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    pub temperature: Option<f64>,
    /// Whether to sample rather than decode greedily, if there is no temperature here and the model
    /// has no `do_sample`.
    pub samples_by_default: bool,
    pub top_p: Option<f64>,
    /// 0 keeps every token.
    pub top_k: Option<usize>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub seed: u64,
}

impl Sampling {
    pub fn check(&self) -> Result<(), String> {
        let ranges = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", Some(self.presence_penalty), -2.0, 2.0),
            ("frequency_penalty", Some(self.frequency_penalty), -2.0, 2.0),
        ];
        for (name, value, least, most) in ranges {
            if value.is_some_and(|value| !(least..=most).contains(&value)) {
                return Err(format!("{name} must be from {least} to {most}"));
            }
        }
        Ok(())
    }
}

pub fn check_stops(stops: &[String]) -> Result<(), String> {
    let is_stop = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
    if stops.len() > MAX_STOPS || !stops.iter().all(is_stop) {
        return Err(format!(
            "give at most {MAX_STOPS} stop strings, of 1 to {MAX_STOP_BYTES} bytes each"
        ));
    }
    Ok(())
}

impl Generation {
    /// A request that uses the model's defaults.
    pub fn plain(model: ModelName, prompt: Prompt) -> Self {
        Self {
            model,
            prompt: prompt.into(),
            template_kwargs: BTreeMap::new(),
            max_tokens: None,
            min_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            logprobs: None,
        }
    }

    pub fn prompt_bytes(&self) -> usize {
        let of_message = |m: &ChatMessage| {
            m.role.len() + m.content.len() + m.name.as_deref().map_or(0, str::len)
        };
        match &*self.prompt {
            Prompt::Raw(text) | Prompt::Plain(text) => text.len(),
            Prompt::Ids(ids) => 4 * ids.len(),
            Prompt::Chat(messages) => messages.iter().map(of_message).sum(),
        }
    }

    pub fn check(&self) -> Result<(), String> {
        self.sampling.check()?;
        check_stops(&self.stop)?;
        let kwargs = &self.template_kwargs;
        let kwargs_bytes = serde_json::to_vec(kwargs).map_or(0, |json| json.len());
        Err(match () {
            () if self.prompt_bytes() > MAX_PROMPT_BYTES => {
                format!("a prompt has {MAX_PROMPT_BYTES} bytes at most")
            }
            () if kwargs_bytes > MAX_TEMPLATE_KWARGS_BYTES => {
                format!("chat_template_kwargs has {MAX_TEMPLATE_KWARGS_BYTES} bytes at most")
            }
            () if kwargs.values().any(|v| v.is_array() || v.is_object()) => {
                "chat_template_kwargs takes only strings, numbers and booleans".to_owned()
            }
            () if self.max_tokens == Some(0) => "max_tokens must be at least 1".to_owned(),
            () if self.max_tokens.is_some() && self.min_tokens > self.max_tokens => {
                "min_tokens must not exceed max_tokens".to_owned()
            }
            () if self.stop_token_ids.len() > MAX_STOP_TOKENS => {
                format!("give at most {MAX_STOP_TOKENS} stop_token_ids")
            }
            () if self.logprobs > Some(MAX_LOGPROBS) => {
                format!("logprobs can list at most {MAX_LOGPROBS} tokens")
            }
            () => return Ok(()),
        })
    }
}

/// One generated token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: u32,
    /// The text that the token adds. Half a character, or what may become a stop string, is held
    /// back for a later token.
    pub text: String,
    /// `None` for every token but the answer's last.
    pub finish: Option<Finish>,
    /// The token's own log probability, and then those of the likeliest tokens.
    #[serde(default)]
    pub logprobs: Vec<Logprob>,
}

/// The log probability of one token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    pub token: String,
    pub logprob: f64,
    /// The token's bytes, which may be part of a character.
    #[serde(default)]
    pub bytes: ByteBuf,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// It reached `max_tokens`, or the end of the context.
    Length,
    /// An end token or a stop string came.
    Stop,
}

/// Opens a *session*: one request's use of one server, for as long as its channel lasts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionRequest {
    /// The id of this session alone. The entry node makes a new id for each session, so it is not
    /// the request's id, although it has the same type.
    pub session: RequestId,
    pub server: ServerId,
    /// The blocks that this hop runs, within the server's span.
    pub blocks: Blocks,
    /// The most tokens of the session, which size its KV cache.
    pub tokens: usize,
    pub mode: Mode,
    /// How many output rows the entry node already has. The server does not send those.
    pub skip_rows: usize,
    /// The fingerprint of the entry node's head, if it uses one.
    pub fingerprint: Option<ModelFingerprint>,
}

/// What a session computes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// A forward pass that sends every row of the output.
    Forward,
    /// A forward pass that sends only the last row of each chunk's output.
    Last,
    /// A backward pass. All inputs come, and then all gradients of the outputs. The gradients of
    /// the inputs go back.
    Backward,
}

/// The activations of the tokens `position..end`, one row each. `data` holds all those rows, or
/// only the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rows {
    pub position: usize,
    pub end: usize,
    pub data: ByteBuf,
}

/// A message to the server of a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToHop {
    /// Input rows, which may be repeated or out of order.
    Rows(Rows),
    /// From now on, also forward the outputs to this session on this node, which is the next hop.
    /// `None` stops the forwarding, and the entry node then feeds the next hop itself.
    ForwardTo(Option<(NodeName, RequestId)>),
}

/// A message from the server of a session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromHop {
    Opened,
    /// The server has no room now, or no longer has those blocks.
    Busy(String),
    Output {
        rows: Rows,
        /// The next hop's session, if the rows were also forwarded to it.
        forwarded_to: Option<RequestId>,
        /// How long the server took from having the input rows to having this output, including the
        /// wait for its worker.
        seconds: Duration,
    },
    /// How many input rows the server has had without a gap. This is sent twice a second.
    Received(usize),
    /// The session has failed, for that reason.
    Lost(String),
}

/// A forward or backward pass through served blocks, for `RemoteBlocks`. A memory file comes with
/// it: the rows of each sequence and then, going backward, the gradients of each one's outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub model: ModelName,
    pub blocks: Blocks,
    pub sequences: usize,
    /// The length of each sequence.
    pub tokens: usize,
    pub backward: bool,
    /// The outputs of every hop are wanted, and not only of the last hop.
    #[serde(default)]
    pub keep: bool,
}

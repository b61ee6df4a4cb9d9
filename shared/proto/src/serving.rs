//! Serving: what an operator asks for, what a generation gives, and what passes along a chain.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::Value;
use zwerm_core::cluster::{Duration, ModelName, NodeName, RequestId, ServerId};
use zwerm_core::serving::{Blocks, ModelFingerprint, Policy, Precision, Shape};

pub const DEFAULT_MAX_TOKENS: usize = 1_024;
pub const MAX_DEVICES: usize = 32;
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
    /// Bytes: that it may use, of its cache, of one block's weights, and of one token's cache in
    /// one block.
    pub memory: u64,
    #[serde(default)]
    pub cache: u64,
    pub block_bytes: u64,
    pub token_bytes: u64,
    /// The most blocks that it has room for, and how many it would serve.
    pub room: usize,
    pub length: usize,
}

impl Fit {
    /// The bytes that are set aside for its weights and its cache.
    pub fn reserved(&self) -> u64 {
        self.block_bytes * self.length as u64 + self.cache
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    pub model: ModelName,
    /// Shared, because one request may ask for many answers to it.
    pub prompt: Arc<Prompt>,
    /// Further variables for the chat template.
    #[serde(default)]
    pub template_kwargs: BTreeMap<String, Value>,
    /// With none, [`DEFAULT_MAX_TOKENS`] or the model's own limit, whichever is lower. The end of
    /// the context also ends an answer.
    pub max_tokens: Option<usize>,
    /// No end token or stop string ends the answer before it has this many tokens.
    #[serde(default)]
    pub min_tokens: Option<usize>,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    /// These end the answer as the model's own end tokens do.
    #[serde(default)]
    pub stop_token_ids: Vec<u32>,
    /// The model's own end tokens do not end the answer.
    #[serde(default)]
    pub ignore_eos: bool,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

/// What is `None` here is taken from the model's `generation_config.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    pub temperature: Option<f64>,
    /// Decides if there is no temperature here and the model has no `do_sample`: whether to sample,
    /// or to take the likeliest token.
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
    /// With the model's defaults.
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
    /// What it adds to the answer's text, which may be part of a character.
    #[serde(default)]
    pub bytes: ByteBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Length,
    Stop,
}

/// A *session* is one request's use of one server, for as long as its channel lasts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionRequest {
    pub session: RequestId,
    pub server: ServerId,
    pub blocks: Blocks,
    pub tokens: usize,
    pub mode: Mode,
    /// The outputs before this row are not wanted: the entry node has them.
    pub known: usize,
    /// Of the entry node's head, if it uses one.
    pub fingerprint: Option<ModelFingerprint>,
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
        seconds: Duration,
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

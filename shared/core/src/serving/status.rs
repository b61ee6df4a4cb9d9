//! What a node announces about its servers, and about the requests that enter by it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Blocks, Policy, Precision, Shape};
use crate::cluster::{Duration, ModelName, NodeName, RequestId, ServerId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub servers: Vec<Server>,
    /// Some of those under way, and the latest that have ended.
    pub requests: Vec<Request>,
    pub endpoints: Vec<Endpoint>,
    /// Round trips to the other nodes of its models.
    pub round_trips: BTreeMap<NodeName, Duration>,
    /// Tokens made a second for the requests that enter here.
    pub rates: BTreeMap<ModelName, f64>,
    /// For the models that it leads: its orders, and each server's `rebalance_requests` that it has dealt with.
    #[serde(rename = "orders")]
    pub assignments: Vec<Assignment>,
    pub answered: BTreeMap<ServerId, u64>,
    /// The models whose requests fail here, through no fault of their clients.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failing: BTreeMap<ModelName, Failing>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<Fallback>,
}

/// A worker of this node that does without a fast path. It is slower, and its answers are right.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    pub model: ModelName,
    /// A server's device, or `head`.
    pub worker: String,
    /// What it does without, and why.
    pub causes: Vec<String>,
}

/// The latest failure.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failing {
    pub cause: String,
    pub hint: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerState {
    /// Its worker reads the model's description, and measures its own speed.
    Starting,
    /// It waits for its span, or loads it.
    Joining,
    Online,
    /// It serves one span while it loads another.
    Moving,
    /// It takes no new request, and stops after the last.
    Draining,
    Frozen,
    /// Its worker has died. The next will load the same span.
    Restarting,
    Failed,
    /// Its node is down. No server says this of itself.
    Offline,
}

impl ServerState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Joining => "joining",
            Self::Online => "online",
            Self::Moving => "moving",
            Self::Draining => "draining",
            Self::Frozen => "frozen",
            Self::Restarting => "restarting",
            Self::Failed => "failed",
            Self::Offline => "offline",
        }
    }

    pub fn serves(self) -> bool {
        matches!(self, Self::Online | Self::Moving)
    }

    /// Whether it can be counted on for its target, now or soon.
    pub fn counts(self) -> bool {
        self.serves() || matches!(self, Self::Starting | Self::Joining | Self::Restarting)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

impl Progress {
    pub fn percent(self) -> u64 {
        (100.0 * self.done as f64 / self.total.max(1) as f64).min(100.0) as u64
    }
}

/// As measured when the server started. Placement stands on these, so they do not drift.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// Tokens a second through one block.
    pub compute: f64,
    /// Tokens a second over its node's link.
    pub network: Option<f64>,
}

impl Speed {
    /// Tokens a second through a span of that length.
    pub fn throughput(self, length: usize) -> f64 {
        (self.compute / length.max(1) as f64).min(self.network.unwrap_or(f64::INFINITY))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    pub id: ServerId,
    pub model: ModelName,
    pub device: String,
    /// The UUID of its GPU, which means the same card to CUDA and to `nvidia-smi`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    pub precision: Precision,
    /// The type of its weights in memory, once it has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
    pub state: ServerState,
    /// What it is busy with, or why it has failed.
    pub text: String,
    pub hint: Option<String>,
    pub progress: Option<Progress>,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// Known once it has started, as is its speed.
    pub shape: Option<Shape>,
    pub speed: Speed,
    /// What it serves, what it is to serve, and what it goes on serving until others do.
    pub span: Option<Blocks>,
    pub target: Option<Blocks>,
    pub former: Option<Blocks>,
    /// The blocks that it is meant to hold, and the most that it could.
    pub length: usize,
    pub room: usize,
    pub pinned: bool,
    pub policy: Policy,
    pub quality: f64,
    /// How many targets it has had, and why it has this one.
    #[serde(rename = "orders")]
    pub assignments: u64,
    pub reason: String,
    /// It has seen every block served.
    pub was_complete: bool,
    /// An operator has asked for a rebalance this many times.
    #[serde(rename = "nudges")]
    pub rebalance_requests: u64,
    /// Bytes: of the cache that one token takes in one block, and of the whole cache.
    pub token_bytes: u64,
    pub cache_used: u64,
    pub cache_total: u64,
    pub requests: usize,
    /// Of late: the seconds that a step took for each block, and the tokens a second that passed.
    pub pace: f64,
    pub rate: f64,
}

impl Server {
    pub fn new(id: ServerId, model: ModelName, precision: Precision) -> Self {
        Self {
            id,
            model,
            device: String::new(),
            gpu: None,
            precision,
            weights: None,
            state: ServerState::Starting,
            text: String::new(),
            hint: None,
            progress: None,
            pid: None,
            restarts: 0,
            shape: None,
            speed: Speed::default(),
            span: None,
            target: None,
            former: None,
            length: 0,
            room: 0,
            pinned: false,
            policy: Policy::default(),
            quality: super::petals::DEFAULT_QUALITY,
            assignments: 0,
            reason: String::new(),
            was_complete: false,
            rebalance_requests: 0,
            token_bytes: 0,
            cache_used: 0,
            cache_total: 0,
            requests: 0,
            pace: 0.0,
            rate: 0.0,
        }
    }

    /// Whether the rules can take its figures as they are. One that is not is passed over.
    pub fn is_sound(&self) -> bool {
        let mut spans = [self.span, self.target, self.former].into_iter().flatten();
        let Some(shape) = &self.shape else {
            return spans.next().is_none() && !self.state.serves();
        };
        let is_rate = |rate: f64| (1e-9..1e15).contains(&rate);
        shape.is_sound()
            && spans.all(|span| shape.all().covers(span))
            && (1..=self.room).contains(&self.length)
            && self.room <= shape.blocks
            && is_rate(self.speed.compute)
            && self.speed.network.is_none_or(is_rate)
            && (0.0..1e9).contains(&self.pace)
    }

    pub fn node(&self) -> &NodeName {
        &self.id.node.name
    }

    /// Its node's name, and its device unless that is the only CPU worker.
    pub fn label(&self) -> String {
        match self.device.as_str() {
            "" | "cpu" => self.node().to_string(),
            device => format!("{}/{}", self.node(), crate::cluster::clean(device)),
        }
    }

    /// The spans that a new request can use.
    pub fn served(&self) -> impl Iterator<Item = Blocks> {
        let spans = self.span.into_iter().chain(self.former);
        spans.filter(|_| self.state.serves())
    }

    /// The type of its weights if that is known, and else what was asked for.
    pub fn dtype(&self) -> String {
        crate::cluster::clean(self.weights.as_deref().unwrap_or(self.precision.as_str()))
    }

    /// Where it is shown.
    pub fn place(&self) -> Option<Blocks> {
        self.span.or(self.target)
    }

    /// Its state, with what it does or what is wrong.
    pub fn describe(&self) -> String {
        let state = self.state.as_str();
        let percent = self
            .progress
            .map_or(String::new(), |p| format!(" ({}%)", p.percent()));
        match self.text.is_empty() || self.state == ServerState::Offline {
            true => state.to_owned(),
            false => format!("{state}: {}{percent}", self.text),
        }
    }

    pub fn throughput(&self) -> f64 {
        let length = self.place().map_or(self.length, Blocks::len);
        self.speed.throughput(length)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub server: ServerId,
    pub label: String,
    pub blocks: Blocks,
    /// What a step has taken there of late, its wait for the worker included.
    #[serde(default)]
    pub seconds: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: RequestId,
    pub model: ModelName,
    pub prompt_tokens: usize,
    pub tokens: usize,
    /// Tokens a second, from its first.
    pub rate: Option<f64>,
    pub route: Vec<Hop>,
    pub failovers: u32,
    /// What it waits for, and for how long nothing has happened.
    pub wait: Option<String>,
    pub waited: Duration,
    /// How it ended.
    pub ending: Option<String>,
}

impl Request {
    pub fn new(id: RequestId, model: ModelName) -> Self {
        Self {
            id,
            model,
            prompt_tokens: 0,
            tokens: 0,
            rate: None,
            route: Vec::new(),
            failovers: 0,
            wait: None,
            waited: Duration::ZERO,
            ending: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub model: ModelName,
    /// `HOST:PORT`.
    pub address: String,
    pub needs_key: bool,
    /// Why it does not listen.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub server: ServerId,
    /// It holds only for a server that has had this many, so a late one does nothing.
    pub after: u64,
    pub span: Blocks,
    pub reason: String,
}

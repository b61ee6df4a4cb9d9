//! What a node announces about its servers, and about the requests for which it is the entry node.
//!
//! [`Status`] is the whole announcement. Its [`Server`]s are the input of placement, which assigns
//! spans to servers, and of routing. For each model, one node does the placement: its *leader*.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Blocks, Policy, Precision, Shape};
use crate::cluster::{Duration, ModelName, NodeName, RequestId, ServerId};

/// One node's announcement about serving.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub servers: Vec<Server>,
    /// Some of the requests under way, and the latest that have ended.
    pub requests: Vec<Request>,
    pub endpoints: Vec<Endpoint>,
    /// The round-trip times to the other nodes that serve this node's models.
    pub round_trips: BTreeMap<NodeName, Duration>,
    /// Each model's generated tokens a second, over the requests that enter here.
    pub rates: BTreeMap<ModelName, f64>,
    /// The assignments in force, for the models whose leader is this node.
    #[serde(rename = "orders")]
    pub assignments: Vec<Assignment>,
    /// For each server of those models, how many of its `rebalance_requests` have been handled.
    pub answered: BTreeMap<ServerId, u64>,
    /// The models whose requests fail here, through no fault of their clients.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub failing: BTreeMap<ModelName, Failing>,
    /// This node's workers that cannot use a fast path.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallbacks: Vec<Fallback>,
}

/// A worker of this node that cannot use a fast path. It is slower, but its results are correct.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fallback {
    pub model: ModelName,
    /// A server's device, or `head`.
    pub worker: String,
    /// Each fast path that the worker cannot use, and why.
    pub causes: Vec<String>,
}

/// The latest failure of a model's requests on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failing {
    pub cause: String,
    pub hint: Option<String>,
}

/// The states of a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerState {
    /// The worker reads the model's description, and measures its own speed.
    Starting,
    /// The server waits for its span, or loads it.
    Joining,
    Online,
    /// The server serves one span while it loads another.
    Moving,
    /// The server takes no new request, and stops after the last.
    Draining,
    Frozen,
    /// The worker has died. Its replacement will load the same span.
    Restarting,
    Failed,
    /// The server's node is down. No server says this of itself.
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

    /// Whether the server takes new requests.
    pub fn serves(self) -> bool {
        matches!(self, Self::Online | Self::Moving)
    }

    /// Whether the server serves its assigned span ([`Server::target`]), or is expected to soon.
    pub fn serves_now_or_soon(self) -> bool {
        self.serves() || matches!(self, Self::Starting | Self::Joining | Self::Restarting)
    }
}

/// How far a worker has got: in blocks when it loads a span, and in bytes when it downloads or
/// checks a file.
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

/// A server's speed, as measured when it started. `compute` is raised if the server proves much
/// faster, and is never lowered, so that placement does not change with the load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speed {
    /// Tokens a second through one block.
    pub compute: f64,
    /// Tokens a second over the node's link.
    pub network: Option<f64>,
}

impl Speed {
    /// Tokens a second through a span of `num_blocks` blocks.
    pub fn throughput(self, num_blocks: usize) -> f64 {
        (self.compute / num_blocks.max(1) as f64).min(self.network.unwrap_or(f64::INFINITY))
    }
}

/// The status of one server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Server {
    pub id: ServerId,
    pub model: ModelName,
    pub device: String,
    /// The UUID of the GPU, which is the same to CUDA and to `nvidia-smi`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    pub precision: Precision,
    /// The type of the weights in memory, once the server has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
    pub state: ServerState,
    /// What the server is busy with, or why it has failed.
    pub text: String,
    pub hint: Option<String>,
    pub progress: Option<Progress>,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// The model's shape. Like `speed`, it is known once the server has started.
    pub shape: Option<Shape>,
    pub speed: Speed,
    /// The blocks that the server serves now.
    pub span: Option<Blocks>,
    /// The blocks that it has been assigned, which differ from `span` while it loads them.
    pub target: Option<Blocks>,
    /// The span that it has moved from, and keeps serving until other servers hold those blocks.
    pub former: Option<Blocks>,
    /// How many blocks the server is meant to hold.
    pub length: usize,
    /// The most blocks that it could hold.
    pub room: usize,
    /// The operator has fixed the server's span, so it never moves.
    pub pinned: bool,
    pub policy: Policy,
    /// Petals' balance quality, from 0 to 1. Servers move if the model's bottleneck throughput is
    /// below this fraction of what a better placement would give.
    pub quality: f64,
    /// How many [`Assignment`]s the server has accepted.
    #[serde(rename = "orders")]
    pub assignments: u64,
    /// Why the server has its present target.
    pub reason: String,
    /// Whether the server has ever seen all the model's blocks served at once. Only then may
    /// placement grow a span beyond `length` to close a hole.
    pub was_complete: bool,
    /// An operator has asked for a rebalance this many times.
    #[serde(rename = "nudges")]
    pub rebalance_requests: u64,
    /// The bytes of KV cache that one token takes in one block.
    pub token_bytes: u64,
    /// The bytes of KV cache that are in use, out of `cache_total`.
    pub cache_used: u64,
    pub cache_total: u64,
    /// How many requests are on the server now.
    pub requests: usize,
    /// The seconds that one token takes through one block, as a moving average.
    pub pace: f64,
    /// The tokens a second that the server has processed recently.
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

    /// Whether the spans, block counts and speeds are within the limits that placement and routing
    /// rely on. A server that fails this check is ignored.
    pub fn is_sound(&self) -> bool {
        let mut spans = [self.span, self.target, self.former].into_iter().flatten();
        let Some(shape) = &self.shape else {
            return spans.next().is_none() && !self.state.serves();
        };
        let is_sound_rate = |rate: f64| (1e-9..1e15).contains(&rate);
        if !shape.is_sound() {
            return false;
        }
        let are_spans_sound = spans.all(|span| shape.all().covers(span));
        let are_lengths_sound = (1..=self.room).contains(&self.length) && self.room <= shape.blocks;
        let are_speeds_sound = is_sound_rate(self.speed.compute)
            && self.speed.network.is_none_or(is_sound_rate)
            && (0.0..1e9).contains(&self.pace);
        are_spans_sound && are_lengths_sound && are_speeds_sound
    }

    pub fn node(&self) -> &NodeName {
        &self.id.node.name
    }

    /// The server's name for people: its node, and its device unless that is the only CPU worker.
    pub fn label(&self) -> String {
        match self.device.as_str() {
            "" | "cpu" => self.node().to_string(),
            device => format!("{}/{}", self.node(), crate::cluster::sanitize(device)),
        }
    }

    /// The spans that a new request can use.
    pub fn served_spans(&self) -> impl Iterator<Item = Blocks> {
        let spans = self.span.into_iter().chain(self.former);
        spans.filter(|_| self.state.serves())
    }

    /// The type of the weights if that is known, and otherwise the precision that was asked for.
    pub fn dtype(&self) -> String {
        crate::cluster::sanitize(self.weights.as_deref().unwrap_or(self.precision.as_str()))
    }

    /// The span to show for the server: the one that it serves, or else the one that it loads.
    pub fn place(&self) -> Option<Blocks> {
        self.span.or(self.target)
    }

    /// The state, with what the server is doing or what is wrong.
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

    /// The tokens a second through the server's span, by its measured speed.
    pub fn throughput(&self) -> f64 {
        let num_blocks = self.place().map_or(self.length, Blocks::len);
        self.speed.throughput(num_blocks)
    }
}

/// One server of a route, and the blocks that it runs for the request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hop {
    pub server: ServerId,
    pub label: String,
    pub blocks: Blocks,
    /// How long recent steps took there, including the wait for the worker.
    #[serde(default)]
    pub seconds: Option<Duration>,
}

/// The status of one request, on its entry node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: RequestId,
    pub model: ModelName,
    pub prompt_tokens: usize,
    /// How many tokens have been generated so far.
    pub tokens: usize,
    /// The tokens a second since the first token.
    pub rate: Option<f64>,
    pub route: Vec<Hop>,
    /// How often the request has had to replace a server.
    pub failovers: u32,
    /// What the request waits for.
    pub wait: Option<String>,
    /// How long the request has made no progress.
    pub waited: Duration,
    /// How the request ended.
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

/// The status of a model's HTTP endpoint on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub model: ModelName,
    /// `HOST:PORT`.
    pub address: String,
    pub needs_key: bool,
    /// Why the endpoint does not listen.
    pub trouble: Option<String>,
}

/// An instruction from a model's leader to one server to take a span.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub server: ServerId,
    /// The assignment applies only while [`Server::assignments`] equals this count, so one that
    /// arrives late does nothing.
    pub after: u64,
    pub span: Blocks,
    pub reason: String,
}

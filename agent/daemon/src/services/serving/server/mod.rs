//! One server of this node: its status, and the sessions that it has admitted to its KV cache.

mod devices;
mod dry_run;
mod fit;
mod lifecycle;
mod moving;
mod reservation;
mod session;
mod starting;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Level, RequestId, ServerId};
use zwerm_core::serving::{
    Blocks, Fallback, ModelFingerprint, Rate, Server, ServerState, Shape, WeightsInfo,
};
use zwerm_proto::Failure;
use zwerm_proto::serving::{FromHop, Mode, ServeJob, SessionRequest};

pub use self::devices::is_cpu;
use self::reservation::Reservation;
pub use self::starting::read_description;
use super::Serving;
use super::worker::Worker;
use crate::node::clock;

/// Further requests are told that it is busy.
const MAX_SESSIONS: usize = 256;
/// A backward pass costs about this many times as much as a forward one.
const BACKWARD_COST: usize = 3;
/// The announced speed is raised once it is below this share of the speed in practice.
const MIN_ANNOUNCED_SPEED_SHARE: f64 = 0.5;
/// The weight of a new step in the moving average of the server's pace.
const SMOOTHING: f64 = 0.05;

/// A server on this node: a span of one model on one device. It outlasts restarts of its worker.
pub struct LocalServer {
    pub id: ServerId,
    pub job: ServeJob,
    pub stop: CancellationToken,
    /// A session notifies this when the worker has stopped answering. `lifecycle.rs` then replaces
    /// the worker.
    hung: Notify,
    state: Mutex<State>,
}

struct State {
    /// What is announced of it.
    status: Server,
    /// The fingerprint of its weights.
    fingerprint: Option<ModelFingerprint>,
    reservation: Option<Reservation>,
    /// The fast paths that its worker does without.
    fallbacks: Vec<String>,
    /// The span that it would resume with after a restart of the agent.
    last_span: Option<Blocks>,
    has_served: bool,
    worker: Option<Arc<Worker>>,
    sessions: HashMap<RequestId, CacheSlot>,
    rate: Rate,
    /// The most rows that its worker may take in one step.
    longest_step: usize,
}

/// A session's room in the KV cache.
struct CacheSlot {
    blocks: Blocks,
    bytes: u64,
    evicted: CancellationToken,
}

/// Holds a session's [`CacheSlot`], which is freed when this is dropped.
struct Admission {
    serving: Arc<Serving>,
    local_server: Arc<LocalServer>,
    session: RequestId,
    worker: Arc<Worker>,
    row_bytes: usize,
    evicted: CancellationToken,
}

impl LocalServer {
    pub fn new(
        id: ServerId,
        job: ServeJob,
        device: String,
        last_span: Option<Blocks>,
    ) -> Arc<Self> {
        let status = Server {
            device,
            text: "starting its worker".to_owned(),
            pinned: job.span.is_some(),
            policy: job.policy,
            quality: job.quality,
            ..Server::new(id.clone(), job.model.clone(), job.precision)
        };
        let state = State {
            status,
            fingerprint: None,
            reservation: None,
            fallbacks: Vec::new(),
            last_span,
            has_served: false,
            worker: None,
            sessions: HashMap::new(),
            rate: Rate::default(),
            longest_step: 0,
        };
        Arc::new(Self {
            id,
            job,
            stop: CancellationToken::new(),
            hung: Notify::new(),
            state: Mutex::new(state),
        })
    }

    /// The server's status, as it is announced.
    pub fn status(&self) -> Server {
        let state = self.state.lock();
        Server {
            cache_used: state.cache_used(),
            requests: state.sessions.len(),
            rate: state.rate.at(clock::now()),
            ..state.status.clone()
        }
    }

    pub fn fingerprint(&self) -> Option<(ServerId, WeightsInfo)> {
        let state = self.state.lock();
        let fingerprint = state.fingerprint.clone()?;
        let has_served = state.has_served;
        Some((
            self.id.clone(),
            WeightsInfo {
                fingerprint,
                has_served,
            },
        ))
    }

    /// The fast paths that its worker cannot use, if there are any.
    pub fn fallback(&self) -> Option<Fallback> {
        let state = self.state.lock();
        (!state.fallbacks.is_empty()).then(|| Fallback {
            model: state.status.model.clone(),
            worker: state.status.device.clone(),
            causes: state.fallbacks.clone(),
        })
    }

    /// Its device and its last span, unless the agent should not start it again after a restart.
    pub fn to_resume(&self) -> Option<(String, Option<Blocks>)> {
        let State {
            status, last_span, ..
        } = &*self.state.lock();
        let has_never_worked = status.state == ServerState::Failed && last_span.is_none();
        (status.state != ServerState::Draining && !has_never_worked)
            .then(|| (status.device.clone(), *last_span))
    }

    pub fn set_device(&self, device: String) {
        self.state.lock().status.device = device;
    }

    pub fn lacks_bandwidth(&self) -> bool {
        let status = &self.state.lock().status;
        status.shape.is_some() && status.speed.network.is_none()
    }

    pub fn set_bandwidth(&self, bandwidth: Option<u64>) {
        let status = &mut self.state.lock().status;
        // Each row leaves twice: for the next server, and as the entry node's copy.
        let rate = |(bytes, shape): (u64, &Shape)| bytes as f64 / (2 * shape.row_bytes()) as f64;
        status.speed.network = bandwidth.zip(status.shape.as_ref()).map(rate);
    }

    pub fn drain(&self) {
        self.state.lock().status.state = ServerState::Draining;
    }

    pub fn request_rebalance(&self) {
        self.state.lock().status.rebalance_requests += 1;
    }

    /// Marks the server as failed for good, and logs why.
    pub fn fail(&self, serving: &Serving, failure: &Failure) {
        self.clear_worker(ServerState::Failed, failure.message.clone());
        let status = &mut self.state.lock().status;
        status.target = None;
        status.hint = failure.hint.clone();
        let text = format!(
            "{} cannot serve {}: {failure}",
            status.label(),
            status.model
        );
        (serving.cluster.events).log(Level::Error, "server_failed", text);
        serving.file.save_soon();
        serving.notify_changed();
    }

    /// Records that the server has lost its worker, ends all its sessions, and puts it in the state
    /// `to`.
    fn clear_worker(&self, to: ServerState, text: String) {
        let state = &mut *self.state.lock();
        state.evict(|_| true);
        state.fallbacks.clear();
        let status = &mut state.status;
        status.state = to;
        status.text = text;
        status.progress = None;
        status.span = None;
        status.former = None;
        status.pid = None;
        state.worker = None;
    }

    /// Gives a new session room in the cache. The error is what its entry node is told.
    fn admit(
        self: &Arc<Self>,
        serving: &Arc<Serving>,
        opening: &SessionRequest,
    ) -> Result<Admission, FromHop> {
        let state = &mut *self.state.lock();
        let status = &state.status;
        let blocks = opening.blocks;
        let tokens = opening.tokens;
        let (Some(worker), Some(shape)) = (state.worker.clone(), &status.shape) else {
            return Err(FromHop::Lost(format!("it is {}", status.state.as_str())));
        };
        let fingerprints = opening.fingerprint.as_ref().zip(state.fingerprint.as_ref());
        if let Some(difference) = fingerprints.and_then(|(theirs, ours)| ours.difference(theirs)) {
            return Err(FromHop::Lost(format!(
                "it has other weights than the entry node: they differ in {difference}"
            )));
        } else if !(1..=shape.context).contains(&tokens) {
            return Err(FromHop::Lost(format!(
                "{tokens} tokens are beyond its context"
            )));
        } else if !status.served_spans().any(|span| span.covers(blocks)) {
            return Err(FromHop::Busy(format!(
                "it takes no request for blocks {blocks} now"
            )));
        }
        let bytes = status.token_bytes * (tokens * blocks.len()) as u64;
        let is_full =
            state.cache_used() + bytes > status.cache_total || state.sessions.len() >= MAX_SESSIONS;
        if is_full || state.sessions.contains_key(&opening.session) {
            return Err(FromHop::Busy("its cache is full".to_owned()));
        }
        let rows = if opening.mode == Mode::Backward {
            BACKWARD_COST * tokens
        } else {
            shape.chunk_rows()
        };
        let evicted = self.stop.child_token();
        let row_bytes = shape.row_bytes();
        state.longest_step = state.longest_step.max(rows);
        let slot = CacheSlot {
            blocks,
            bytes,
            evicted: evicted.clone(),
        };
        state.sessions.insert(opening.session.clone(), slot);
        serving.cluster.announcements.announce_soon();
        Ok(Admission {
            serving: serving.clone(),
            local_server: self.clone(),
            session: opening.session.clone(),
            worker,
            row_bytes,
            evicted,
        })
    }

    /// Updates the server's rate and speed after a step. `pace` is the worker's time for one row
    /// through one block, in seconds, if it measured that.
    fn record_step(&self, rows: usize, pace: Option<f64>) {
        let state = &mut *self.state.lock();
        state.rate.add(clock::now(), rows as f64);
        if let Some(pace) = pace.filter(|pace| (0.0..1e6).contains(pace)) {
            state.status.pace += SMOOTHING * (pace - state.status.pace);
            // The first measurement was made at a busy moment. The speed is only ever raised, so no
            // server flaps.
            if state.status.pace * state.status.speed.compute < MIN_ANNOUNCED_SPEED_SHARE {
                state.status.speed.compute = state.status.pace.recip();
            }
        }
    }
}

impl State {
    fn cache_used(&self) -> u64 {
        self.sessions.values().map(|slot| slot.bytes).sum()
    }

    /// Ends the sessions whose blocks are `chosen`.
    fn evict(&self, chosen: impl Fn(Blocks) -> bool) {
        for slot in self.sessions.values().filter(|slot| chosen(slot.blocks)) {
            slot.evicted.cancel();
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.local_server
            .state
            .lock()
            .sessions
            .remove(&self.session);
        self.serving.session_inputs.lock().remove(&self.session);
        self.serving.notify_changed();
    }
}

//! One server of this node: what is known of it, and the sessions that it has admitted.

mod devices;
mod dry_run;
mod fit;
mod hop;
mod life;
mod moving;
mod reservation;
mod starting;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use zwerm_core::cluster::{Level, RequestId, ServerId};
use zwerm_core::serving::{Blocks, Claim, Fallback, Proof, Rate, Server, ServerState, Shape};
use zwerm_proto::Failure;
use zwerm_proto::serving::{FromHop, Mode, Opening, ServeJob};

pub use self::devices::is_cpu;
use self::reservation::Reservation;
pub use self::starting::described;
use super::Serving;
use super::pipe::Pipe;
use crate::node::clock;

/// Further requests are told that it is busy.
const MAX_SESSIONS: usize = 256;
/// A step's time counts for this share of the pace.
const SMOOTHING: f64 = 0.05;

pub struct Host {
    pub id: ServerId,
    pub job: ServeJob,
    pub stop: CancellationToken,
    /// Its worker is to be replaced.
    hung: Notify,
    state: Mutex<State>,
}

struct State {
    card: Server,
    proof: Option<Proof>,
    reservation: Option<Reservation>,
    /// The fast paths that its worker does without.
    fallbacks: Vec<String>,
    /// The span that a later life of the agent would begin with.
    last_span: Option<Blocks>,
    has_served: bool,
    pipe: Option<Arc<Pipe>>,
    guests: HashMap<RequestId, Guest>,
    rate: Rate,
    /// The most rows that its worker may take in one step.
    longest_step: usize,
}

struct Guest {
    blocks: Blocks,
    bytes: u64,
    evicted: CancellationToken,
}

/// A session's share of the cache, which is free again when this is dropped.
struct Admission {
    serving: Arc<Serving>,
    host: Arc<Host>,
    session: RequestId,
    pipe: Arc<Pipe>,
    row_bytes: usize,
    evicted: CancellationToken,
}

impl Host {
    pub fn new(
        id: ServerId,
        job: ServeJob,
        device: String,
        last_span: Option<Blocks>,
    ) -> Arc<Self> {
        let card = Server {
            device,
            text: "starting its worker".to_owned(),
            pinned: job.span.is_some(),
            policy: job.policy,
            quality: job.quality,
            ..Server::new(id.clone(), job.model.clone(), job.precision)
        };
        let state = State {
            card,
            proof: None,
            reservation: None,
            fallbacks: Vec::new(),
            last_span,
            has_served: false,
            pipe: None,
            guests: HashMap::new(),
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

    pub fn card(&self) -> Server {
        let state = self.state.lock();
        Server {
            cache_used: state.cache_used(),
            requests: state.guests.len(),
            rate: state.rate.at(clock::now()),
            ..state.card.clone()
        }
    }

    pub fn proof(&self) -> Option<(ServerId, Claim)> {
        let state = self.state.lock();
        let (proof, has_served) = (state.proof.clone()?, state.has_served);
        Some((self.id.clone(), Claim { proof, has_served }))
    }

    pub fn fallback(&self) -> Option<Fallback> {
        let state = self.state.lock();
        (!state.fallbacks.is_empty()).then(|| Fallback {
            model: state.card.model.clone(),
            worker: state.card.device.clone(),
            causes: state.fallbacks.clone(),
        })
    }

    /// Its device and its last span, unless a later life of the agent should not start it.
    pub fn to_resume(&self) -> Option<(String, Option<Blocks>)> {
        let State {
            card, last_span, ..
        } = &*self.state.lock();
        let has_never_worked = card.state == ServerState::Failed && last_span.is_none();
        (card.state != ServerState::Draining && !has_never_worked)
            .then(|| (card.device.clone(), *last_span))
    }

    pub fn set_device(&self, device: String) {
        self.state.lock().card.device = device;
    }

    pub fn lacks_bandwidth(&self) -> bool {
        let card = &self.state.lock().card;
        card.shape.is_some() && card.speed.network.is_none()
    }

    pub fn set_bandwidth(&self, bandwidth: Option<u64>) {
        let card = &mut self.state.lock().card;
        // Each row leaves twice: for the next server, and as the entry node's copy.
        let rate = |(bytes, shape): (u64, &Shape)| bytes as f64 / (2 * shape.row_bytes()) as f64;
        card.speed.network = bandwidth.zip(card.shape.as_ref()).map(rate);
    }

    pub fn drain(&self) {
        self.state.lock().card.state = ServerState::Draining;
    }

    pub fn nudge(&self) {
        self.state.lock().card.nudges += 1;
    }

    pub fn fail(&self, serving: &Serving, failure: &Failure) {
        self.retire(ServerState::Failed, failure.message.clone());
        let card = &mut self.state.lock().card;
        (card.target, card.hint) = (None, failure.hint.clone());
        let text = format!("{} cannot serve {}: {failure}", card.label(), card.model);
        (serving.cluster.events).log(Level::Error, "server_failed", text);
        serving.file.save_soon();
        serving.stir();
    }

    /// It has no worker any more.
    fn retire(&self, to: ServerState, text: String) {
        let state = &mut *self.state.lock();
        state.evict(|_| true);
        state.fallbacks.clear();
        let card = &mut state.card;
        (card.state, card.text, card.progress) = (to, text, None);
        (card.span, card.former, card.pid, state.pipe) = (None, None, None, None);
    }

    fn admit(
        self: &Arc<Self>,
        serving: &Arc<Serving>,
        opening: &Opening,
    ) -> Result<Admission, FromHop> {
        let state = &mut *self.state.lock();
        let (card, blocks, tokens) = (&state.card, opening.blocks, opening.tokens);
        let (Some(pipe), Some(shape)) = (state.pipe.clone(), &card.shape) else {
            return Err(FromHop::Lost(format!("it is {}", card.state.as_str())));
        };
        let proofs = opening.proof.as_ref().zip(state.proof.as_ref());
        if let Some(difference) = proofs.and_then(|(theirs, own)| own.difference(theirs)) {
            return Err(FromHop::Lost(format!(
                "it has other weights than the entry node: they differ in {difference}"
            )));
        } else if !(1..=shape.context).contains(&tokens) {
            return Err(FromHop::Lost(format!(
                "{tokens} tokens are beyond its context"
            )));
        } else if !card.served().any(|span| span.covers(blocks)) {
            return Err(FromHop::Busy(format!(
                "it takes no request for blocks {blocks} now"
            )));
        }
        let bytes = card.token_bytes * (tokens * blocks.len()) as u64;
        let is_full =
            state.cache_used() + bytes > card.cache_total || state.guests.len() >= MAX_SESSIONS;
        if is_full || state.guests.contains_key(&opening.session) {
            return Err(FromHop::Busy("its cache is full".to_owned()));
        }
        // Going back costs about three times as much as going forward.
        let rows = if opening.mode == Mode::Backward {
            3 * tokens
        } else {
            shape.chunk_rows()
        };
        let (evicted, row_bytes) = (self.stop.child_token(), shape.row_bytes());
        state.longest_step = state.longest_step.max(rows);
        let guest = Guest {
            blocks,
            bytes,
            evicted: evicted.clone(),
        };
        state.guests.insert(opening.session.clone(), guest);
        serving.cluster.announcements.mark_stale();
        Ok(Admission {
            serving: serving.clone(),
            host: self.clone(),
            session: opening.session.clone(),
            pipe,
            row_bytes,
            evicted,
        })
    }

    fn note_step(&self, rows: usize, pace: Option<f64>) {
        let state = &mut *self.state.lock();
        state.rate.add(clock::now(), rows as f64);
        if let Some(pace) = pace.filter(|pace| (0.0..1e6).contains(pace)) {
            state.card.pace += SMOOTHING * (pace - state.card.pace);
            // It was measured at a busy moment. The figure only rises, so no server flaps.
            if state.card.pace * state.card.speed.compute < 0.5 {
                state.card.speed.compute = state.card.pace.recip();
            }
        }
    }
}

impl State {
    fn cache_used(&self) -> u64 {
        self.guests.values().map(|guest| guest.bytes).sum()
    }

    fn evict(&self, chosen: impl Fn(Blocks) -> bool) {
        let guests = self.guests.values().filter(|guest| chosen(guest.blocks));
        guests.for_each(|guest| guest.evicted.cancel());
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.host.state.lock().guests.remove(&self.session);
        self.serving.inlets.lock().remove(&self.session);
        self.serving.stir();
    }
}

//! `zwerm-torch serve`: holds a span of a model's blocks, and runs sessions' hidden states through
//! them with continuous batching.
//!
//! The main thread computes. Another thread loads blocks, so a server keeps serving while it moves
//! to a new span.

mod backward;
mod loader;
mod measure;
mod step;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use zwerm_core::serving::{Blocks, ModelFingerprint};
use zwerm_proto::Failure;
use zwerm_proto::serving::Mode;
use zwerm_proto::worker::{FromWorker, ToWorker};

use self::loader::Loader;
use crate::agent_socket::{AgentSocket, QUEUE_CAPACITY, refusal};
use crate::devices::Device;
use crate::model::{Block, Config, Engine, KvCache, Role, checked_engine};
use crate::source::Weights;
use crate::{recovery, system};

/// How long a step waits for sessions that were batched with the ready ones last time, and so are
/// probably about to arrive.
const BATCH_WAIT: Duration = Duration::from_millis(3);

/// What the main thread wakes for: a message from the agent, or a result from the loader.
enum Event {
    Message(ToWorker),
    Loaded(usize, Box<Block>, ModelFingerprint),
    NotLoaded(Failure),
}

impl From<ToWorker> for Event {
    fn from(message: ToWorker) -> Self {
        Self::Message(message)
    }
}

/// One request's state on this server.
struct Session {
    /// The blocks that the session runs through.
    blocks: Blocks,
    /// The most tokens that the session will have, which sizes its KV caches.
    tokens: usize,
    mode: Mode,
    /// The number of tokens that have been processed.
    position: usize,
    /// The serialized rows that wait for a step.
    pending: Vec<u8>,
    kv_caches: Vec<KvCache>,
    /// The number of the session's latest step, if that was a decode step (a single row).
    last_decode_step: Option<u64>,
}

struct Server {
    agent: AgentSocket,
    config: Config,
    device: Device,
    engine: Engine,
    loader: Loader,
    fingerprint: ModelFingerprint,
    /// The loaded blocks, by index.
    blocks: BTreeMap<usize, Block>,
    /// The spans that the agent has asked this server to hold.
    wanted: Vec<Blocks>,
    /// Whether the agent still waits to hear that `wanted` is loaded.
    is_hold_pending: bool,
    sessions: BTreeMap<u64, Session>,
    steps: u64,
}

/// Opens the model, checks the device, and then serves the agent until it disconnects.
pub fn run(device: Result<Device, Failure>) -> Result<()> {
    let (events, queue) = sync_channel(QUEUE_CAPACITY);
    AgentSocket::run(events.clone(), |agent, setup| {
        let device = device?;
        let (weights, config) = Weights::open(&setup, agent.reporter())?;
        let fingerprint = weights.fingerprint.clone();
        let (engine, fallbacks) = checked_engine(&device, setup.precision, &config, Role::Server)?;
        agent.describe(&config, &fingerprint, &device, engine, fallbacks);
        let server = Server {
            agent: agent.clone(),
            loader: Loader::start(weights, config.clone(), engine, events),
            config,
            device,
            engine,
            fingerprint,
            blocks: BTreeMap::new(),
            wanted: Vec::new(),
            is_hold_pending: false,
            sessions: BTreeMap::new(),
            steps: 0,
        };
        server.serve(&queue)
    })
}

impl Server {
    /// The main loop: handles the events that have arrived, and then runs one step.
    fn serve(mut self, queue: &Receiver<Event>) -> Result<()> {
        loop {
            if !self.has_work() {
                self.handle(queue.recv()?)?;
            }
            let deadline = Instant::now() + BATCH_WAIT;
            let next = |server: &Self| {
                let remaining = deadline.checked_duration_since(Instant::now());
                match remaining.filter(|_| server.expects_more_rows()) {
                    Some(remaining) => queue.recv_timeout(remaining).ok(),
                    None => queue.try_recv().ok(),
                }
            };
            while let Some(event) = next(&self) {
                self.handle(event)?;
            }
            self.step_forward();
            self.step_backward();
        }
    }

    fn has_work(&self) -> bool {
        let row_bytes = self.config.shape().row_bytes();
        self.sessions
            .values()
            .any(|session| session.is_ready(row_bytes))
    }

    /// Whether a session that was batched with a ready one has yet to send its next row.
    fn expects_more_rows(&self) -> bool {
        let arrived = self.sessions.values().filter(|s| !s.pending.is_empty());
        let decode_steps: Vec<_> = arrived
            .filter_map(|session| session.last_decode_step)
            .collect();
        let mut absent = self.sessions.values().filter(|s| s.pending.is_empty());
        absent.any(|session| {
            session
                .last_decode_step
                .is_some_and(|step| decode_steps.contains(&step))
        })
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Loaded(index, block, fingerprint) => {
                self.loader.is_busy = false;
                self.fingerprint = fingerprint;
                self.blocks.insert(index, *block);
            }
            Event::NotLoaded(failure) => {
                self.loader.is_busy = false;
                self.is_hold_pending = false;
                self.agent.send(&[FromWorker::NotHeld(failure)]);
            }
            Event::Message(ToWorker::ReadFree) => {
                system::release_memory();
                self.agent
                    .send(&[FromWorker::Free(self.device.free_memory()?)]);
            }
            Event::Message(ToWorker::Reserve(bytes)) => {
                self.device.reserve(bytes)?;
                self.agent.send(&[FromWorker::Reserved]);
            }
            Event::Message(ToWorker::Measure(max_blocks)) => {
                let rate = measure::block_rate(&self.config, self.engine, max_blocks)?;
                self.agent.send(&[FromWorker::Measured(rate)]);
            }
            Event::Message(ToWorker::Hold(spans)) => {
                self.wanted = spans;
                self.is_hold_pending = true;
            }
            Event::Message(ToWorker::Open {
                session,
                blocks,
                tokens,
                mode,
            }) => {
                self.open(session, blocks, tokens, mode);
            }
            Event::Message(ToWorker::Rows { session, data }) => {
                if let Some(session) = self.sessions.get_mut(&session) {
                    session.pending.extend_from_slice(&data);
                }
                return Ok(());
            }
            Event::Message(ToWorker::Close { session }) => {
                self.sessions.remove(&session);
            }
            Event::Message(_) => {}
        }
        self.reconcile_blocks();
        Ok(())
    }

    /// Opens a session and allocates its KV caches, or sends the agent a refusal.
    fn open(&mut self, id: u64, blocks: Blocks, tokens: usize, mode: Mode) {
        if !blocks.range().all(|block| self.blocks.contains_key(&block)) {
            let answer = refusal(format!("its worker does not hold blocks {blocks}"));
            return self.agent.send(&[FromWorker::Session(id, answer)]);
        }
        let cached_blocks = if mode == Mode::Backward {
            0
        } else {
            blocks.len()
        };
        let allocate =
            || KvCache::allocate(&self.config, self.engine, cached_blocks, tokens as i64);
        let kv_caches = match recovery::catch_out_of_memory(allocate) {
            Ok(kv_caches) => kv_caches,
            Err(error) => return self.agent.send(&[FromWorker::Session(id, refusal(error))]),
        };
        let session = Session {
            blocks,
            tokens,
            mode,
            position: 0,
            pending: Vec::new(),
            kv_caches,
            last_decode_step: None,
        };
        self.sessions.insert(id, session);
    }

    /// Drops the blocks that are neither wanted nor in use, and starts loading the next missing
    /// one.
    fn reconcile_blocks(&mut self) {
        let used = self.sessions.values().map(|session| session.blocks);
        let needed: Vec<_> = used.chain(self.wanted.clone()).collect();
        let held_before = self.blocks.len();
        (self.blocks).retain(|&block, _| needed.iter().any(|span| span.has(block)));
        if self.blocks.len() < held_before || self.sessions.is_empty() {
            system::release_memory();
        }
        if !self.is_hold_pending || self.loader.is_busy {
            return;
        }
        let all = self.config.shape().all().range();
        let wanted: Vec<_> = all
            .filter(|&b| self.wanted.iter().any(|s| s.has(b)))
            .collect();
        let missing_blocks = || {
            wanted
                .iter()
                .filter(|block| !self.blocks.contains_key(block))
        };
        match missing_blocks().next() {
            Some(&block) => {
                let total = wanted.len() as u64;
                let missing = missing_blocks().count() as u64;
                let progress = zwerm_core::serving::Progress {
                    done: total - missing,
                    total,
                };
                self.agent.send(&[FromWorker::Doing(
                    format!("loading block {block}"),
                    Some(progress),
                )]);
                self.loader.load(block);
            }
            None => {
                self.is_hold_pending = false;
                self.agent.send(&[FromWorker::Held(
                    self.wanted.clone(),
                    self.fingerprint.clone(),
                )]);
            }
        }
    }
}

impl Session {
    /// A backward session needs all its inputs and output gradients. Any other can run on one row.
    fn is_ready(&self, row_bytes: usize) -> bool {
        match self.mode {
            Mode::Backward => self.pending.len() >= 2 * self.tokens * row_bytes,
            _ => !self.pending.is_empty(),
        }
    }
}

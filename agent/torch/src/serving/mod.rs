//! `zwerm-torch serve`: a server's blocks, and the sessions that pass through them.
//!
//! One thread computes. Another loads, so that a server goes on serving while it moves.

mod backward;
mod loader;
mod measure;
mod step;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use zwerm_core::serving::{Blocks, Proof};
use zwerm_proto::Failure;
use zwerm_proto::serving::Mode;
use zwerm_proto::worker::{FromWorker, ToWorker};

use self::loader::Loader;
use crate::devices::Device;
use crate::link::{Link, QUEUE, refusal};
use crate::model::{Block, Cache, Config, Engine, Role, checked_engine};
use crate::source::Weights;
use crate::{recovery, system};

/// A step waits this long for sessions that were in the last batch with its own, and are thus
/// just behind.
const GATHERING: Duration = Duration::from_millis(3);

enum Event {
    Order(ToWorker),
    Loaded(usize, Box<Block>, Proof),
    NotLoaded(Failure),
}

impl From<ToWorker> for Event {
    fn from(order: ToWorker) -> Self {
        Self::Order(order)
    }
}

struct Session {
    blocks: Blocks,
    tokens: usize,
    mode: Mode,
    /// The rows that it has been through, and those that wait.
    position: usize,
    pending: Vec<u8>,
    caches: Vec<Cache>,
    /// The step in which it last had a single row.
    batch: Option<u64>,
}

struct Server {
    link: Link,
    config: Config,
    device: Device,
    engine: Engine,
    loader: Loader,
    proof: Proof,
    blocks: BTreeMap<usize, Block>,
    wanted: Vec<Blocks>,
    /// The agent waits to hear that they are held.
    is_awaited: bool,
    sessions: BTreeMap<u64, Session>,
    steps: u64,
}

pub fn run(device: Result<Device, Failure>) -> Result<()> {
    let (events, queue) = sync_channel(QUEUE);
    Link::run(events.clone(), |link, setup| {
        let device = device?;
        let (weights, config) = Weights::open(&setup, link.report())?;
        let proof = weights.proof.clone();
        let (engine, fallbacks) = checked_engine(&device, setup.precision, &config, Role::Server)?;
        link.describe(&config, &proof, &device, engine, fallbacks);
        let server = Server {
            link: link.clone(),
            loader: Loader::start(weights, config.clone(), engine, events),
            config,
            device,
            engine,
            proof,
            blocks: BTreeMap::new(),
            wanted: Vec::new(),
            is_awaited: false,
            sessions: BTreeMap::new(),
            steps: 0,
        };
        server.serve(&queue)
    })
}

impl Server {
    fn serve(mut self, queue: &Receiver<Event>) -> Result<()> {
        loop {
            if !self.has_work() {
                self.take(queue.recv()?)?;
            }
            let until = Instant::now() + GATHERING;
            let next = |server: &Self| {
                let left = until.checked_duration_since(Instant::now());
                match left.filter(|_| server.expects_more()) {
                    Some(left) => queue.recv_timeout(left).ok(),
                    None => queue.try_recv().ok(),
                }
            };
            while let Some(event) = next(&self) {
                self.take(event)?;
            }
            self.step();
            self.step_backward();
        }
    }

    fn has_work(&self) -> bool {
        let row = self.config.shape().row_bytes();
        self.sessions.values().any(|session| session.is_ready(row))
    }

    fn expects_more(&self) -> bool {
        let here = self.sessions.values().filter(|s| !s.pending.is_empty());
        let batches: Vec<_> = here.filter_map(|session| session.batch).collect();
        let mut absent = self.sessions.values().filter(|s| s.pending.is_empty());
        absent.any(|session| session.batch.is_some_and(|batch| batches.contains(&batch)))
    }

    fn take(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Loaded(index, block, proof) => {
                (self.loader.is_busy, self.proof) = (false, proof);
                self.blocks.insert(index, *block);
            }
            Event::NotLoaded(failure) => {
                (self.loader.is_busy, self.is_awaited) = (false, false);
                self.link.say(&[FromWorker::NotHeld(failure)]);
            }
            Event::Order(ToWorker::ReadFree) => {
                system::release_memory();
                self.link
                    .say(&[FromWorker::Free(self.device.free_memory()?)]);
            }
            Event::Order(ToWorker::Reserve(bytes)) => {
                self.device.reserve(bytes)?;
                self.link.say(&[FromWorker::Reserved]);
            }
            Event::Order(ToWorker::Measure(most)) => {
                let rate = measure::block_rate(&self.config, self.engine, most)?;
                self.link.say(&[FromWorker::Measured(rate)]);
            }
            Event::Order(ToWorker::Hold(spans)) => (self.wanted, self.is_awaited) = (spans, true),
            Event::Order(ToWorker::Open {
                session,
                blocks,
                tokens,
                mode,
            }) => {
                self.open(session, blocks, tokens, mode);
            }
            Event::Order(ToWorker::Rows { session, data }) => {
                if let Some(session) = self.sessions.get_mut(&session) {
                    session.pending.extend_from_slice(&data);
                }
                return Ok(());
            }
            Event::Order(ToWorker::Close { session }) => drop(self.sessions.remove(&session)),
            Event::Order(_) => {}
        }
        self.tend_blocks();
        Ok(())
    }

    fn open(&mut self, id: u64, blocks: Blocks, tokens: usize, mode: Mode) {
        if !blocks.range().all(|block| self.blocks.contains_key(&block)) {
            let answer = refusal(format!("its worker does not hold blocks {blocks}"));
            return self.link.say(&[FromWorker::Session(id, answer)]);
        }
        let cached = if mode == Mode::Backward {
            0
        } else {
            blocks.len()
        };
        let allocate = || Cache::for_span(&self.config, self.engine, cached, tokens as i64);
        let caches = match recovery::within_memory(allocate) {
            Ok(caches) => caches,
            Err(error) => return self.link.say(&[FromWorker::Session(id, refusal(error))]),
        };
        let session = Session {
            blocks,
            tokens,
            mode,
            position: 0,
            pending: Vec::new(),
            caches,
            batch: None,
        };
        self.sessions.insert(id, session);
    }

    /// Drops the blocks that nobody needs, and has the next that is wanted loaded.
    fn tend_blocks(&mut self) {
        let used = self.sessions.values().map(|session| session.blocks);
        let (needed, had): (Vec<_>, _) =
            (used.chain(self.wanted.clone()).collect(), self.blocks.len());
        (self.blocks).retain(|&block, _| needed.iter().any(|span| span.has(block)));
        if self.blocks.len() < had || self.sessions.is_empty() {
            system::release_memory();
        }
        if !self.is_awaited || self.loader.is_busy {
            return;
        }
        let all = self.config.shape().all().range();
        let wanted: Vec<_> = all
            .filter(|&b| self.wanted.iter().any(|s| s.has(b)))
            .collect();
        let lacking = || {
            wanted
                .iter()
                .filter(|block| !self.blocks.contains_key(block))
        };
        match lacking().next() {
            Some(&block) => {
                let (total, left) = (wanted.len() as u64, lacking().count() as u64);
                let progress = zwerm_core::serving::Progress {
                    done: total - left,
                    total,
                };
                self.link.say(&[FromWorker::Doing(
                    format!("loading block {block}"),
                    Some(progress),
                )]);
                self.loader.load(block);
            }
            None => {
                self.is_awaited = false;
                self.link
                    .say(&[FromWorker::Held(self.wanted.clone(), self.proof.clone())]);
            }
        }
    }
}

impl Session {
    fn is_ready(&self, row_bytes: usize) -> bool {
        match self.mode {
            Mode::Backward => self.pending.len() >= 2 * self.tokens * row_bytes,
            _ => !self.pending.is_empty(),
        }
    }
}

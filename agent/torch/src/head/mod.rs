//! `zwerm-torch head`: the two ends of a served model's pipeline.
//!
//! A head tokenizes a prompt and embeds it into rows (hidden states) for the first block. When the
//! last block's output returns, it applies the LM head, samples a token, and embeds that in turn.
//! The agent can rebuild all of this state in another head, so a head may die at any time.

mod detokenizer;
mod python_json;
mod sampler;
mod sequence;
mod template;
mod tokenizer;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_bytes::ByteBuf;
use zwerm_core::serving::{Precision, Shape};
use zwerm_proto::Failure;
use zwerm_proto::serving::{Generation, Rows};
use zwerm_proto::units::show_size;
use zwerm_proto::worker::{Answer, FromWorker, ToWorker};

use self::sequence::Sequence;
use self::tokenizer::Tokenizer;
use crate::agent_socket::{AgentSocket, QUEUE_CAPACITY, failure, refusal};
use crate::devices::Device;
use crate::model::{Config, Engine, OuterLayers, Role, checked_engine, serialize_rows};
use crate::recovery::{self, OutOfMemory};
use crate::source::Weights;
use crate::system;

/// Sessions on one route wait for each other for this fraction of a token's round trip, so that
/// servers can batch them. Being over a half, it lets two groups that are out of phase merge.
const BATCH_WAIT_FRACTION: f64 = 0.6;
/// A batch of this many rows is sampled without waiting for more.
const FULL_BATCH: usize = 16;
const MAX_BATCH_WAIT: Duration = Duration::from_millis(500);
/// Memory to leave free for loading the LM head, and for the logits.
const WORKING_BYTES: u64 = 64 << 20;

/// One request that this head is generating for.
struct Session {
    sequence: Sequence,
    /// Identifies the chain of servers that the session's rows go through.
    route: u64,
    /// The last block's output, from its arrival until it is sampled.
    row: Option<ByteBuf>,
    /// When the latest token was sent to the first block.
    sent_at: Option<Instant>,
    /// How long the previous token took to come back from the last block.
    round_trip: Duration,
}

struct Head {
    agent: AgentSocket,
    config: Config,
    shape: Shape,
    engine: Engine,
    weights: Weights,
    outer_layers: OuterLayers,
    tokenizer: Tokenizer,
    sessions: BTreeMap<u64, Session>,
}

/// Loads the tokenizer and the outer layers, and then serves the agent until it disconnects.
pub fn run(device: Result<Device, Failure>) -> Result<()> {
    let (sender, queue) = sync_channel(QUEUE_CAPACITY);
    AgentSocket::run(sender, |agent, setup| {
        let (mut weights, config) = Weights::open(&setup, agent.reporter())?;
        let tokenizer = Tokenizer::load(&weights.source, config.shape().context)?;
        let (device, engine, fallbacks) = choose_engine(device, setup.precision, &config)?;
        agent.reporter()("loading the output layer".to_owned(), None);
        let outer_layers = OuterLayers::load(&mut weights, &config, engine)?;
        system::release_memory();
        agent.describe(&config, &weights.fingerprint, &device, engine, fallbacks);
        let head = Head {
            agent: agent.clone(),
            shape: config.shape(),
            config,
            engine,
            weights,
            outer_layers,
            tokenizer,
            sessions: BTreeMap::new(),
        };
        head.serve(&queue)
    })
}

/// Uses the given GPU if the LM head works and fits there, and otherwise the CPU. Also returns a
/// description of each fallback that was taken.
fn choose_engine(
    device: Result<Device, Failure>,
    precision: Precision,
    config: &Config,
) -> Result<(Device, Engine, Vec<String>)> {
    let try_device = |device: Device| {
        let (engine, fallbacks) = checked_engine(&device, precision, config, Role::Head)?;
        let needed = engine.lm_head_bytes(config);
        let free = device.free_memory()?;
        ensure!(
            needed + WORKING_BYTES <= free,
            "its output layer needs {} of memory, and {} is free",
            show_size(needed + WORKING_BYTES),
            show_size(free)
        );
        Ok((device, engine, fallbacks))
    };
    if let Ok(Device::Cpu) = device {
        return try_device(Device::Cpu);
    }
    device
        .map_err(Into::into)
        .and_then(try_device)
        .or_else(|error| {
            let (device, engine, mut fallbacks) = try_device(Device::Cpu)?;
            fallbacks.push(format!("it is on the CPU, since on the GPU {error:#}"));
            Ok((device, engine, fallbacks))
        })
}

impl Head {
    fn serve(mut self, queue: &Receiver<ToWorker>) -> Result<()> {
        loop {
            self.handle(queue.recv()?)?;
            let started = Instant::now();
            while let Ok(message) =
                queue.recv_timeout(self.batch_wait().saturating_sub(started.elapsed()))
            {
                self.handle(message)?;
            }
            self.sample()?;
        }
    }

    /// How long the rows that have arrived should wait for other sessions on the same route.
    fn batch_wait(&self) -> Duration {
        let arrived: Vec<_> = self.sessions.values().filter(|s| s.row.is_some()).collect();
        if arrived.len() >= FULL_BATCH {
            return Duration::ZERO;
        }
        let should_wait_for = |ready: &Session, other: &Session| {
            let is_in_flight = other
                .sent_at
                .is_some_and(|sent_at| sent_at.elapsed() < 2 * ready.round_trip);
            other.row.is_none() && other.route == ready.route && is_in_flight
        };
        let waiting = arrived.iter().filter(|ready| {
            self.sessions
                .values()
                .any(|other| should_wait_for(ready, other))
        });
        let shortest = waiting
            .map(|ready| ready.round_trip)
            .min()
            .unwrap_or_default();
        shortest.mul_f64(BATCH_WAIT_FRACTION).min(MAX_BATCH_WAIT)
    }

    /// Handles one message from the agent. An error ends the worker: a bad request is refused
    /// instead.
    fn handle(&mut self, message: ToWorker) -> Result<()> {
        let (id, answer) = match message {
            ToWorker::Begin {
                session,
                generation,
                generated,
            } => {
                let result = self.begin(session, *generation, &generated);
                let answer = result.unwrap_or_else(|error| Answer::Refused(failure(&error)));
                (session, answer)
            }
            ToWorker::Embed {
                session: id,
                position,
            } => {
                let ids = self
                    .sessions
                    .get(&id)
                    .and_then(|s| s.sequence.ids.get(position..));
                let Some(ids) = ids.and_then(|ids| ids.chunks(self.shape.chunk_rows()).next())
                else {
                    return Ok(());
                };
                let end = position + ids.len();
                let answer = match embed(&self.outer_layers, &mut self.weights, ids, position)? {
                    Ok(data) => Answer::Rows(
                        Rows {
                            position,
                            end,
                            data: data.into(),
                        },
                        None,
                    ),
                    Err(error) => refusal(error),
                };
                (id, answer)
            }
            ToWorker::Sample {
                session,
                row,
                route,
            } => {
                if let Some(session) = self.sessions.get_mut(&session) {
                    session.round_trip = session
                        .sent_at
                        .map(|sent_at| sent_at.elapsed())
                        .unwrap_or_default();
                    session.row = Some(row);
                    session.route = route;
                }
                return Ok(());
            }
            ToWorker::Close { session } => {
                self.sessions.remove(&session);
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.agent.send(&[FromWorker::Session(id, answer)]);
        Ok(())
    }

    fn begin(&mut self, id: u64, request: Generation, generated: &[u32]) -> Result<Answer> {
        let sequence = Sequence::new(request, generated, &self.tokenizer, &self.config)?;
        let prompt_tokens = sequence.prompt_tokens;
        let max_tokens = sequence.max_tokens;
        let session = Session {
            sequence,
            route: 0,
            row: None,
            sent_at: None,
            round_trip: Duration::ZERO,
        };
        self.sessions.insert(id, session);
        Ok(Answer::Begun {
            prompt_tokens,
            max_tokens,
        })
    }

    /// Samples a token for every session whose row has arrived, and sends each with its embedding.
    fn sample(&mut self) -> Result<()> {
        let mut ready = Vec::new();
        let mut rows = Vec::new();
        for (&id, session) in &mut self.sessions {
            if let Some(row) = session.row.take() {
                rows.extend_from_slice(&row);
                ready.push((id, session));
            }
        }
        if ready.is_empty() {
            return Ok(());
        }
        let compute_logits = |rows: &[u8]| {
            let logits = || {
                self.outer_layers
                    .logits(&self.engine.deserialize_rows(rows, self.config.hidden_size))
            };
            recovery::catch_out_of_memory(logits)
        };
        // If the whole batch runs out of memory, try each row alone.
        let logits: Vec<_> = match compute_logits(&rows) {
            Ok(all) => all.unbind(0).into_iter().map(Ok).collect(),
            Err(_) => (rows.chunks(self.shape.row_bytes()))
                .map(|row| Ok(compute_logits(row)?.get(0)))
                .collect::<Vec<Result<_>>>(),
        };
        let mut answers = Vec::new();
        for ((id, session), logits) in ready.into_iter().zip(logits) {
            let token =
                logits.and_then(|logits| session.sequence.sample_next(&self.tokenizer, &logits));
            let answer = match token {
                Ok(token) => {
                    let position = session.sequence.ids.len() - 1;
                    match embed(&self.outer_layers, &mut self.weights, &[token.id], position)? {
                        Ok(row) => Answer::Token(token, row.into()),
                        Err(error) => refusal(error),
                    }
                }
                Err(error) => Answer::Refused(failure(&error)),
            };
            session.sent_at = Some(Instant::now());
            answers.push(FromWorker::Session(id, answer));
        }
        self.agent.send(&answers);
        Ok(())
    }
}

/// Embeds tokens, and serializes the rows. The outer error ends the worker, and the inner one only
/// the request.
fn embed(
    outer_layers: &OuterLayers,
    weights: &mut Weights,
    ids: &[u32],
    position: usize,
) -> Result<Result<Vec<u8>, OutOfMemory>> {
    match recovery::catch_out_of_memory(|| {
        outer_layers
            .embed(weights, ids, position)
            .map(|x| serialize_rows(&x))
    }) {
        Ok(rows) => rows.map(Ok),
        Err(error) => Ok(Err(error)),
    }
}

//! `zwerm-torch head`: from a prompt to rows for the first block, and from the last block's to tokens.
//!
//! It keeps nothing that the agent could not tell another head again.

mod decoding;
mod detokenizer;
mod python_json;
mod sampler;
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

use self::decoding::Decoding;
use self::tokenizer::Tokenizer;
use crate::devices::Device;
use crate::link::{Link, QUEUE, failure, refusal};
use crate::model::{Config, Ends, Engine, Role, checked_engine, pack};
use crate::recovery::{self, OutOfMemory};
use crate::source::Weights;
use crate::system;

/// Sessions of one route wait for one another for this share of a round, so one of two groups that
/// are out of step waits long enough. A group of `MAX_GROUP` waits for nobody.
const GATHERING: f64 = 0.6;
const MAX_GROUP: usize = 16;
const MAX_GATHERING: Duration = Duration::from_millis(500);
/// For loading the output layer, and for logits.
const WORKING_BYTES: u64 = 64 << 20;

struct Session {
    decoding: Decoding,
    route: u64,
    /// The last block's output, when it has come.
    row: Option<ByteBuf>,
    /// When its last token left, and how long the one before took to come back.
    left: Option<Instant>,
    round: Duration,
}

struct Head {
    link: Link,
    config: Config,
    shape: Shape,
    engine: Engine,
    weights: Weights,
    ends: Ends,
    tokenizer: Tokenizer,
    sessions: BTreeMap<u64, Session>,
}

pub fn run(device: Result<Device, Failure>) -> Result<()> {
    let (orders, queue) = sync_channel(QUEUE);
    Link::run(orders, |link, setup| {
        let (mut weights, config) = Weights::open(&setup, link.report())?;
        let tokenizer = Tokenizer::load(&weights.source, config.shape().context)?;
        let (device, engine, fallbacks) = choose_engine(device, setup.precision, &config)?;
        link.report()("loading the output layer".to_owned(), None);
        let ends = Ends::load(&mut weights, &config, engine)?;
        system::release_memory();
        link.describe(&config, &weights.proof, &device, engine, fallbacks);
        let head = Head {
            link: link.clone(),
            shape: config.shape(),
            config,
            engine,
            weights,
            ends,
            tokenizer,
            sessions: BTreeMap::new(),
        };
        head.serve(&queue)
    })
}

/// A GPU that cannot take the output layer leaves it to the CPU.
fn choose_engine(
    device: Result<Device, Failure>,
    precision: Precision,
    config: &Config,
) -> Result<(Device, Engine, Vec<String>)> {
    let on = |device: Device| {
        let (engine, fallbacks) = checked_engine(&device, precision, config, Role::Head)?;
        let (needs, free) = (config.output_bytes(engine), device.free_memory()?);
        ensure!(
            needs + WORKING_BYTES <= free,
            "its output layer needs {} of memory, and {} is free",
            show_size(needs + WORKING_BYTES),
            show_size(free)
        );
        Ok((device, engine, fallbacks))
    };
    if let Ok(Device::Cpu) = device {
        return on(Device::Cpu);
    }
    device.map_err(Into::into).and_then(on).or_else(|error| {
        let (device, engine, mut fallbacks) = on(Device::Cpu)?;
        fallbacks.push(format!("it is on the CPU, since on the GPU {error:#}"));
        Ok((device, engine, fallbacks))
    })
}

impl Head {
    fn serve(mut self, queue: &Receiver<ToWorker>) -> Result<()> {
        loop {
            self.take(queue.recv()?)?;
            let began = Instant::now();
            while let Ok(order) =
                queue.recv_timeout(self.patience().saturating_sub(began.elapsed()))
            {
                self.take(order)?;
            }
            self.sample()?;
        }
    }

    /// How long the rows that have come should wait for others.
    fn patience(&self) -> Duration {
        let here: Vec<_> = self.sessions.values().filter(|s| s.row.is_some()).collect();
        let is_due = |own: &Session, other: &Session| {
            let is_under_way = other
                .left
                .is_some_and(|left| left.elapsed() < 2 * own.round);
            other.row.is_none() && other.route == own.route && is_under_way
        };
        let waiting = here
            .iter()
            .filter(|own| self.sessions.values().any(|other| is_due(own, other)));
        let round = waiting
            .map(|own| own.round)
            .min()
            .filter(|_| here.len() < MAX_GROUP);
        round
            .unwrap_or_default()
            .mul_f64(GATHERING)
            .min(MAX_GATHERING)
    }

    /// An error is the head's own. One that a request causes is that request's answer.
    fn take(&mut self, order: ToWorker) -> Result<()> {
        let (id, answer) = match order {
            ToWorker::Begin {
                session,
                generation,
                made,
            } => {
                let begun = self.begin(session, *generation, &made);
                (
                    session,
                    begun.unwrap_or_else(|e| Answer::Refused(failure(&e))),
                )
            }
            ToWorker::Embed {
                session: id,
                position,
            } => {
                let ids = self
                    .sessions
                    .get(&id)
                    .and_then(|s| s.decoding.ids.get(position..));
                let Some(ids) = ids.and_then(|ids| ids.chunks(self.shape.chunk_rows()).next())
                else {
                    return Ok(());
                };
                let end = position + ids.len();
                let answer = match embed(&self.ends, &mut self.weights, ids, position)? {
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
                    session.round = session.left.map(|left| left.elapsed()).unwrap_or_default();
                    (session.row, session.route) = (Some(row), route);
                }
                return Ok(());
            }
            ToWorker::Close { session } => {
                self.sessions.remove(&session);
                return Ok(());
            }
            _ => return Ok(()),
        };
        self.link.say(&[FromWorker::Session(id, answer)]);
        Ok(())
    }

    fn begin(&mut self, id: u64, request: Generation, generated: &[u32]) -> Result<Answer> {
        let decoding = Decoding::begin(request, generated, &self.tokenizer, &self.config)?;
        let (prompt_tokens, max_tokens) = (decoding.prompt_tokens, decoding.max_tokens);
        let session = Session {
            decoding,
            route: 0,
            row: None,
            left: None,
            round: Duration::ZERO,
        };
        self.sessions.insert(id, session);
        Ok(Answer::Begun {
            prompt_tokens,
            max_tokens,
        })
    }

    fn sample(&mut self) -> Result<()> {
        let (mut ready, mut rows) = (Vec::new(), Vec::new());
        for (&id, session) in &mut self.sessions {
            if let Some(row) = session.row.take() {
                rows.extend_from_slice(&row);
                ready.push((id, session));
            }
        }
        if ready.is_empty() {
            return Ok(());
        }
        let attempt = |rows: &[u8]| {
            let logits = || {
                self.ends
                    .logits(&self.engine.unpack(rows, self.config.hidden))
            };
            recovery::within_memory(logits)
        };
        let logits: Vec<_> = match attempt(&rows) {
            Ok(all) => all.unbind(0).into_iter().map(Ok).collect(),
            Err(_) => (rows.chunks(self.shape.row_bytes()))
                .map(|row| Ok(attempt(row)?.get(0)))
                .collect::<Vec<Result<_>>>(),
        };
        let mut answers = Vec::new();
        for ((id, session), logits) in ready.into_iter().zip(logits) {
            let token = logits.and_then(|logits| session.decoding.next(&self.tokenizer, &logits));
            let answer = match token {
                Ok(token) => {
                    let position = session.decoding.ids.len() - 1;
                    match embed(&self.ends, &mut self.weights, &[token.id], position)? {
                        Ok(row) => Answer::Token(token, row.into()),
                        Err(error) => refusal(error),
                    }
                }
                Err(error) => Answer::Refused(failure(&error)),
            };
            session.left = Some(Instant::now());
            answers.push(FromWorker::Session(id, answer));
        }
        self.link.say(&answers);
        Ok(())
    }
}

/// The rows as they travel. The outer error ends the worker, and the inner one only the request.
fn embed(
    ends: &Ends,
    weights: &mut Weights,
    ids: &[u32],
    position: usize,
) -> Result<Result<Vec<u8>, OutOfMemory>> {
    match recovery::within_memory(|| ends.embed(weights, ids, position).map(|x| pack(&x))) {
        Ok(rows) => rows.map(Ok),
        Err(error) => Ok(Err(error)),
    }
}

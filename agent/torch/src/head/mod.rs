//! `zwerm-torch head`: from a prompt to rows for the first block, and from the last block's to tokens.
//!
//! It keeps nothing that the agent could not tell another head again.

mod answer;
mod prompt;
mod sampler;

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_bytes::ByteBuf;
use zwerm_core::serving::Shape;
use zwerm_proto::FailureKind;
use zwerm_proto::serving::{DEFAULT_MAX_TOKENS, Finish, Generation, Logprob, Rows, Token};
use zwerm_proto::worker::{Answer, Description, FromWorker, ToWorker};

use self::answer::Spelling;
use self::prompt::Language;
use crate::link::{Link, QUEUE, failure};
use crate::model::{Config, Ends, Engine, pack};
use crate::source::Weights;
use crate::{devices, system};

/// Sessions of one route wait for one another for this share of a round, so one of two groups that
/// are out of step waits long enough. A group of `MAX_GROUP` waits for nobody.
const GATHERING: f64 = 0.6;
const MAX_GROUP: usize = 16;
const MAX_GATHERING: Duration = Duration::from_millis(500);

struct Session {
    generation: Generation,
    /// The prompt's, and then the answer's.
    ids: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    spelling: Spelling,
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
    language: Language,
    sessions: BTreeMap<u64, Session>,
}

pub fn run() -> Result<()> {
    let (orders, queue) = sync_channel(QUEUE);
    Link::run(orders, |link, setup| {
        let (mut weights, config) = Weights::open(&setup, link.report())?;
        let language = Language::load(&weights.source, &config)?;
        let device = devices::with_room(4 * (config.vocabulary * config.hidden) as u64);
        let engine = Engine::new(device, setup.precision)?;
        link.report()("loading the output layer".to_owned(), None);
        let ends = Ends::load(&mut weights, &config, engine)?;
        system::release_memory();
        link.say(&[FromWorker::Described(Description {
            shape: config.shape(),
            proof: weights.proof.clone(),
            block_bytes: 0,
            token_bytes: 0,
            free: None,
        })]);
        let head = Head {
            link: link.clone(),
            shape: config.shape(),
            config,
            engine,
            weights,
            ends,
            language,
            sessions: BTreeMap::new(),
        };
        head.serve(&queue)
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
                let begun = self.begin(session, *generation, made);
                (
                    session,
                    begun.unwrap_or_else(|e| Answer::Refused(failure(&e))),
                )
            }
            ToWorker::Embed {
                session: id,
                position,
            } => {
                let ids = self.sessions.get(&id).and_then(|s| s.ids.get(position..));
                let Some(ids) = ids.and_then(|ids| ids.chunks(self.shape.chunk_rows()).next())
                else {
                    return Ok(());
                };
                let data = pack(&self.ends.embed(&mut self.weights, ids, position)?).into();
                let end = position + ids.len();
                (
                    id,
                    Answer::Rows(
                        Rows {
                            position,
                            end,
                            data,
                        },
                        None,
                    ),
                )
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

    fn begin(&mut self, id: u64, generation: Generation, made: Vec<u32>) -> Result<Answer> {
        let wrong = |text: String| FailureKind::Usage.because(text);
        let (mut ids, is_chat) = self.language.encode(&generation.prompt)?;
        let (prompt_tokens, context) = (ids.len(), self.shape.context);
        ensure!(
            prompt_tokens > 0,
            wrong("the prompt has no token".to_owned())
        );
        ensure!(
            prompt_tokens < context,
            wrong(format!(
                "the prompt has {prompt_tokens} tokens, and the model's context is {context}, the answer included"
            ))
        );
        if let Some(id) = ids
            .iter()
            .find(|&&id| i64::from(id) >= self.config.vocabulary)
        {
            return Err(wrong(format!("the model has no token {id}")).into());
        }
        let wished = generation.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS);
        let max_tokens = wished.min(context - prompt_tokens);
        let mut spelling = Spelling::new(if is_chat { &[] } else { &ids }, generation.stop.clone());
        for &id in &made {
            spelling.push(&self.language, id)?;
        }
        ids.extend(made);
        let session = Session {
            generation,
            ids,
            prompt_tokens,
            max_tokens,
            spelling,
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
        let logits = self
            .ends
            .logits(&self.engine.unpack(&rows, self.config.hidden));
        let mut answers = Vec::new();
        for ((id, session), logits) in ready.into_iter().zip(logits.unbind(0)) {
            let answer = match session.next(&self.language, &logits) {
                Ok(token) => {
                    let row =
                        self.ends
                            .embed(&mut self.weights, &[token.id], session.ids.len() - 1)?;
                    Answer::Token(token, pack(&row).into())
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

impl Session {
    fn next(&mut self, language: &Language, logits: &tch::Tensor) -> Result<Token> {
        let id = sampler::choose(
            logits,
            &self.generation.sampling,
            &self.ids[self.prompt_tokens..],
        )?;
        self.ids.push(id);
        let is_end = language.is_end(id);
        let mut text = if is_end {
            String::new()
        } else {
            self.spelling.push(language, id)?
        };
        let is_full = self.ids.len() - self.prompt_tokens == self.max_tokens;
        let finish = if is_end || self.spelling.has_stopped() {
            Some(Finish::Stop)
        } else {
            is_full.then_some(Finish::Length)
        };
        if finish.is_some() {
            text += &self.spelling.rest(language)?;
        }
        let listed = self
            .generation
            .logprobs
            .map(|top| sampler::logprobs(logits, id, top));
        let name = |(id, logprob)| Logprob {
            token: language.name(id),
            logprob,
        };
        let logprobs = listed.into_iter().flatten().map(name).collect();
        Ok(Token {
            id,
            text,
            finish,
            logprobs,
        })
    }
}

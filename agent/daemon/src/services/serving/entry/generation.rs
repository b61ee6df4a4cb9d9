//! One answer: the head makes rows of the prompt, the chain carries them, the head makes a token.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::Duration;
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Generation, Mode};
use zwerm_proto::worker::{Answer, Description, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use super::chain::{Break, Chain, Keeping};
use super::requests::Ticket;
use super::seeking::{Gap, Seeker};
use crate::node::clock;
use crate::services::framework::Stream;
use crate::services::serving::Serving;
use crate::services::serving::pipe::Session;

/// A request gives up when the head has died under it this often in a row.
const MAX_HEADS: usize = 3;
const HEAD_LIMIT: Duration = Duration::from_secs(120);
/// A client that has taken no token for this long, with the queue to it full, has left.
const CLIENT_LIMIT: Duration = Duration::from_secs(60);

/// A request's session with the head, which goes on with another head if that one is lost.
struct Voice<'a> {
    ticket: &'a Ticket,
    generation: Generation,
    session: Option<Session>,
    made: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
}

/// The tokens that a slow listener may be behind.
const QUEUE: usize = 16_384;
/// With its probabilities a token takes some fifty times the memory.
const QUEUE_WITH_LOGPROBS: usize = 256;
const LARGE_PROMPT_BYTES: usize = 16 << 10;

impl Serving {
    pub fn generate(self: &Arc<Self>, generation: Generation) -> Stream {
        let ticket = Ticket::new(self, &generation.model);
        let (serving, id) = (self.clone(), ticket.id.clone());
        let wait = move || serving.entry.requests.wait_of(&id);
        let queue = generation.logprobs.map_or(QUEUE, |_| QUEUE_WITH_LOGPROBS);
        Stream::spawn(&self.bulk, queue, wait, async move |said| {
            let result = answer(&ticket, generation, &said).await;
            ticket.end(result)
        })
    }
}

async fn answer(
    ticket: &Ticket,
    generation: Generation,
    said: &mpsc::Sender<Said>,
) -> Result<(), Failure> {
    generation.check().map_err(Failure::usage)?;
    let mut voice = Voice {
        ticket,
        generation,
        session: None,
        made: Vec::new(),
        prompt_tokens: 0,
        max_tokens: 0,
    };
    let Description { shape, proof, .. } = &*voice.begin().await?;
    ticket.update(|request| request.prompt_tokens = voice.prompt_tokens);
    // The last token is never fed back.
    let tokens = voice.prompt_tokens + voice.max_tokens - 1;
    let mut seeker = Seeker::new(ticket, shape.clone(), tokens, Some(proof.clone()));
    let (entry, own) = (&ticket.serving.entry, &ticket.serving.cluster.node.name);
    let gap = Gap {
        blocks: shape.all(),
        ends: (own, own),
        mode: Mode::Last,
        known: 0,
    };
    let mut legs = seeker.admit(&gap).await?;
    loop {
        let kib = u32::try_from((legs.len() * tokens * shape.row_bytes()).div_ceil(1 << 10));
        let permit = kib
            .ok()
            .and_then(|kib| entry.replay.clone().try_acquire_many_owned(kib).ok());
        let keeping = permit.map_or(Keeping::UntilReceived, Keeping::Within);
        let chain = Chain::new(&mut seeker, legs, Mode::Last, keeping);
        match voice.speak(chain, shape.chunk_rows(), said).await {
            Ok(()) => return Ok(()),
            Err(Break::Failed(failure)) => return Err(failure),
            Err(Break::Restart) => legs = seeker.seek(&gap, clock::now()).await?,
        }
    }
}

impl Voice<'_> {
    async fn speak(
        &mut self,
        mut chain: Chain<'_, '_>,
        chunk: usize,
        said: &mpsc::Sender<Said>,
    ) -> Result<(), Break> {
        let strange = || FailureKind::Failed.because("the head gave an answer that does not fit");
        while chain.pushed() < self.prompt_tokens + self.made.len() {
            // A chunk for each hop keeps all busy. More would only fill queues.
            while chain.pushed() - chain.done > chain.legs.len() * chunk {
                chain.next().await?;
            }
            let position = chain.pushed();
            match self
                .ask(|session| ToWorker::Embed { session, position })
                .await?
            {
                Answer::Rows(rows, _) => chain.push(rows.data.into_vec()),
                _ => return Err(strange().into()),
            }
        }
        loop {
            let mut row = Vec::new();
            while chain.done < chain.pushed() {
                row = chain.next().await?;
            }
            let servers: Vec<_> = chain.legs.iter().map(|leg| &leg.hop.server).collect();
            let route = BuildHasherDefault::<DefaultHasher>::default().hash_one(servers);
            let sample = |session| ToWorker::Sample {
                session,
                row: row.clone().into(),
                route,
            };
            let Answer::Token(token, embedding) = self.ask(sample).await? else {
                return Err(strange().into());
            };
            let (is_last, route, prompt_tokens) =
                (token.finish.is_some(), chain.nodes(), self.prompt_tokens);
            if !is_last {
                chain.push(embedding.into_vec());
            }
            self.made.push(token.id);
            self.ticket.count_token();
            let sending = said.send_timeout(
                Said::Token {
                    token,
                    route,
                    prompt_tokens,
                },
                CLIENT_LIMIT.into(),
            );
            (sending.await)
                .map_err(|_| FailureKind::Usage.because("its client has stopped reading"))?;
            if is_last {
                return Ok(());
            }
        }
    }

    async fn begin(&mut self) -> Result<Arc<Description>, Failure> {
        for _ in 0..MAX_HEADS {
            let (pipe, description) = self.ticket.serving.head(self.ticket).await?;
            let ticket = self.ticket;
            let _turn = match self.generation.prompt_bytes() > LARGE_PROMPT_BYTES {
                true => Some(ticket.serving.entry.large_prompts.lock().await),
                false => None,
            };
            let (generation, made) = (self.generation.clone().into(), self.made.clone());
            let session = self.session.insert(pipe.session(2)).id;
            let begun = self
                .exchange(ToWorker::Begin {
                    session,
                    generation,
                    made,
                })
                .await?;
            if let Some(Answer::Begun {
                prompt_tokens,
                max_tokens,
            }) = begun
            {
                (self.prompt_tokens, self.max_tokens) = (prompt_tokens, max_tokens);
                return Ok(description);
            }
        }
        Err(self.lost())
    }

    async fn ask(&mut self, order: impl Fn(u64) -> ToWorker) -> Result<Answer, Failure> {
        for _ in 0..MAX_HEADS {
            let id = self.session.as_ref().map_or(0, |session| session.id);
            if let Some(answer) = self.exchange(order(id)).await? {
                return Ok(answer);
            }
            self.ticket
                .note("failover", "its head was lost, and another goes on");
            self.begin().await?;
        }
        Err(self.lost())
    }

    /// `None` if the head is lost.
    async fn exchange(&mut self, order: ToWorker) -> Result<Option<Answer>, Failure> {
        let Some(session) = &mut self.session else {
            return Ok(None);
        };
        let asking = async {
            session.pipe.tell(order).await;
            session.answers.recv().await
        };
        match tokio::time::timeout(HEAD_LIMIT.into(), asking).await {
            Ok(Some(Answer::Refused(failure))) => Err(failure),
            Ok(answer) => Ok(answer),
            Err(_) => Err(FailureKind::TimedOut.because(format!(
                "the model's head has not answered for {HEAD_LIMIT}"
            ))),
        }
    }

    fn lost(&self) -> Failure {
        let node = &self.ticket.serving.cluster.node.name;
        FailureKind::Failed.because(format!(
            "the model's head on {node} has died {MAX_HEADS} times in a row"
        ))
    }
}

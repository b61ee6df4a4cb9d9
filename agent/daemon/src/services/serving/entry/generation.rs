//! Generates one answer. The head embeds the prompt, the chain of servers computes the blocks, and
//! the head samples each token from the last hidden state.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::Duration;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{Generation, Mode};
use zwerm_proto::worker::{Answer, Description, ToWorker};
use zwerm_proto::{Failure, FailureKind};

use super::chain::{Chain, Interruption, Retention};
use super::requests::RequestHandle;
use super::router::{Router, Segment};
use crate::node::clock;
use crate::services::framework::Stream;
use crate::services::serving::Serving;
use crate::services::serving::worker::Session;

/// A request gives up when the head has died under it this often in a row.
const MAX_HEAD_LOSSES: usize = 3;
const HEAD_TIMEOUT: Duration = Duration::from_secs(120);
/// A client that has taken no token for this long, with the queue to it full, has left.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

/// A request's session with the model's head. If that head is lost, it goes on with a new one.
struct HeadSession<'a> {
    handle: &'a RequestHandle,
    generation: Generation,
    session: Option<Session>,
    /// The tokens that have been generated so far.
    generated: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
}

/// The tokens that a slow listener may be behind.
const QUEUE: usize = 16_384;
/// With its probabilities a token takes some fifty times the memory.
const QUEUE_WITH_LOGPROBS: usize = 256;
/// Prompts above this size are tokenized one at a time.
const LARGE_PROMPT_BYTES: usize = 16 << 10;

impl Serving {
    /// Starts a request in the background, and returns the stream of its tokens.
    pub fn generate(self: &Arc<Self>, generation: Generation) -> Stream {
        let handle = RequestHandle::new(self, &generation.model);
        let serving = self.clone();
        let id = handle.id.clone();
        let wait = move || serving.entry.requests.wait_of(&id);
        let queue = generation.logprobs.map_or(QUEUE, |_| QUEUE_WITH_LOGPROBS);
        Stream::spawn(&self.bulk_runtime, queue, wait, async move |parts| {
            let result = answer(&handle, generation, &parts).await;
            handle.end(result)
        })
    }
}

/// Routes the request, and generates its tokens. It starts over if a hop is lost whose inputs were
/// not kept.
async fn answer(
    handle: &RequestHandle,
    generation: Generation,
    parts: &mpsc::Sender<ReplyPart>,
) -> Result<(), Failure> {
    generation.check().map_err(Failure::usage)?;
    let mut head = HeadSession {
        handle,
        generation,
        session: None,
        generated: Vec::new(),
        prompt_tokens: 0,
        max_tokens: 0,
    };
    let Description {
        shape, fingerprint, ..
    } = &*head.open().await?;
    handle.update(|request| request.prompt_tokens = head.prompt_tokens);
    // The last token is never fed back.
    let tokens = head.prompt_tokens + head.max_tokens - 1;
    let mut router = Router::new(handle, shape.clone(), tokens, Some(fingerprint.clone()));
    let entry = &handle.serving.entry;
    let this_node = &handle.serving.cluster.node.name;
    let segment = Segment {
        blocks: shape.all(),
        ends: (this_node, this_node),
        mode: Mode::Last,
        skip_rows: 0,
    };
    let mut sessions = router.admit(&segment).await?;
    loop {
        let kib = u32::try_from((sessions.len() * tokens * shape.row_bytes()).div_ceil(1 << 10));
        let permit = kib
            .ok()
            .and_then(|kib| entry.replay.clone().try_acquire_many_owned(kib).ok());
        let retention = permit.map_or(Retention::UntilReceived, Retention::Budgeted);
        let chain = Chain::new(&mut router, sessions, Mode::Last, retention);
        match head.generate(chain, shape.chunk_rows(), parts).await {
            Ok(()) => return Ok(()),
            Err(Interruption::Failed(failure)) => return Err(failure),
            Err(Interruption::Restart) => {
                sessions = router.wait_for_route(&segment, clock::now()).await?
            }
        }
    }
}

fn unexpected_answer() -> Failure {
    FailureKind::Failed.because("the head gave an answer that does not fit")
}

impl HeadSession<'_> {
    /// Prefills the prompt and what has been generated so far, and then decodes to the end.
    async fn generate(
        &mut self,
        mut chain: Chain<'_, '_>,
        chunk_rows: usize,
        parts: &mpsc::Sender<ReplyPart>,
    ) -> Result<(), Interruption> {
        self.prefill(&mut chain, chunk_rows).await?;
        self.decode(&mut chain, parts).await
    }

    /// Embeds the prompt and the tokens generated so far, and pushes them into the chain in chunks.
    async fn prefill(
        &mut self,
        chain: &mut Chain<'_, '_>,
        chunk_rows: usize,
    ) -> Result<(), Interruption> {
        while chain.rows_in() < self.prompt_tokens + self.generated.len() {
            // A chunk for each hop keeps all busy. More would only fill queues.
            while chain.rows_in() - chain.rows_out > chain.sessions.len() * chunk_rows {
                chain.next().await?;
            }
            let position = chain.rows_in();
            match self
                .call_head(|session| ToWorker::Embed { session, position })
                .await?
            {
                Answer::Rows(rows, _) => chain.push(rows.data.into_vec()),
                _ => return Err(unexpected_answer().into()),
            }
        }
        Ok(())
    }

    /// Samples one token after another, sends each to the client, and feeds it back into the chain.
    async fn decode(
        &mut self,
        chain: &mut Chain<'_, '_>,
        parts: &mpsc::Sender<ReplyPart>,
    ) -> Result<(), Interruption> {
        loop {
            let mut row = Vec::new();
            while chain.rows_out < chain.rows_in() {
                row = chain.next().await?;
            }
            let servers: Vec<_> = chain
                .sessions
                .iter()
                .map(|session| &session.hop.server)
                .collect();
            let route = BuildHasherDefault::<DefaultHasher>::default().hash_one(servers);
            let sample = |session| ToWorker::Sample {
                session,
                row: row.clone().into(),
                route,
            };
            let Answer::Token(token, embedding) = self.call_head(sample).await? else {
                return Err(unexpected_answer().into());
            };
            let is_last = token.finish.is_some();
            let route = chain.nodes();
            let prompt_tokens = self.prompt_tokens;
            if !is_last {
                chain.push(embedding.into_vec());
            }
            self.generated.push(token.id);
            self.handle.count_token();
            let sending = parts.send_timeout(
                ReplyPart::Token {
                    token,
                    route,
                    prompt_tokens,
                },
                CLIENT_TIMEOUT.into(),
            );
            (sending.await)
                .map_err(|_| FailureKind::Usage.because("its client has stopped reading"))?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// Opens a session on the model's head, which tokenizes the prompt.
    async fn open(&mut self) -> Result<Arc<Description>, Failure> {
        for _ in 0..MAX_HEAD_LOSSES {
            let (worker, description) = self.handle.serving.head(self.handle).await?;
            let handle = self.handle;
            let _turn = match self.generation.prompt_bytes() > LARGE_PROMPT_BYTES {
                true => Some(handle.serving.entry.large_prompts.lock().await),
                false => None,
            };
            let generation = self.generation.clone().into();
            let session = self.session.insert(worker.session(2)).id;
            let begun = self
                .try_call(ToWorker::Begin {
                    session,
                    generation,
                    generated: self.generated.clone(),
                })
                .await?;
            if let Some(Answer::Begun {
                prompt_tokens,
                max_tokens,
            }) = begun
            {
                self.prompt_tokens = prompt_tokens;
                self.max_tokens = max_tokens;
                return Ok(description);
            }
        }
        Err(self.lost())
    }

    /// Sends a request for the session with that id, and fails over to a new head if necessary.
    async fn call_head(&mut self, request: impl Fn(u64) -> ToWorker) -> Result<Answer, Failure> {
        for _ in 0..MAX_HEAD_LOSSES {
            let id = self.session.as_ref().map_or(0, |session| session.id);
            if let Some(answer) = self.try_call(request(id)).await? {
                return Ok(answer);
            }
            self.handle
                .note("failover", "its head was lost, and another goes on");
            self.open().await?;
        }
        Err(self.lost())
    }

    /// Sends one request to the head, and waits for its answer. `None` if the head is lost.
    async fn try_call(&mut self, request: ToWorker) -> Result<Option<Answer>, Failure> {
        let Some(session) = &mut self.session else {
            return Ok(None);
        };
        let asking = async {
            session.worker.send(request).await;
            session.answers.recv().await
        };
        match tokio::time::timeout(HEAD_TIMEOUT.into(), asking).await {
            Ok(Some(Answer::Refused(failure))) => Err(failure),
            Ok(answer) => Ok(answer),
            Err(_) => Err(FailureKind::TimedOut.because(format!(
                "the model's head has not answered for {HEAD_TIMEOUT}"
            ))),
        }
    }

    fn lost(&self) -> Failure {
        let node = &self.handle.serving.cluster.node.name;
        FailureKind::Failed.because(format!(
            "the model's head on {node} has died {MAX_HEAD_LOSSES} times in a row"
        ))
    }
}

//! `RemoteBlocks`: whole sequences through some blocks, forward or backward.
//!
//! The agent keeps nothing between the two. A forward pass hands the script each hop's inputs, and
//! the script brings them back, one hop at a time.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{ModelName, RequestId};
use zwerm_core::serving::{Blocks, Shape};
use zwerm_local::Snapshot;
use zwerm_proto::local::{Reply, Request, WAIT_LIMIT};
use zwerm_proto::serving::{Mode, Pass};
use zwerm_proto::{Failure, FailureKind};

use super::chain::{Break, Chain, Keeping};
use super::requests::Ticket;
use super::seeking::{Gap, Seeker};
use crate::node::clock;
use crate::services::framework::{LocalReply, LocalSession};
use crate::services::serving::Serving;

/// The sequences of a batch that are under way together.
const AT_ONCE: usize = 4;

/// Each is the rows of one sequence at the start of a block.
type Planes = Vec<(usize, Vec<u8>)>;
type Passed = (Vec<Vec<usize>>, Snapshot);

/// A pass under way. It stops when this is dropped.
struct Passing {
    id: RequestId,
    task: AbortOnDropHandle<Result<Passed, Failure>>,
}

fn unusable(error: io::Error) -> Failure {
    FailureKind::Usage.because(format!("the memory file cannot be used: {error}"))
}

impl Serving {
    pub fn shape(&self, model: &ModelName) -> Result<Shape, Failure> {
        Ok(self.exemplar(model)?.shape.unwrap_or_default())
    }

    fn pass(self: &Arc<Self>, pass: Pass, file: Option<OwnedFd>) -> Result<Passing, Failure> {
        let wrong = |text: String| Err(FailureKind::Usage.because(text));
        let (
            shape,
            Pass {
                model,
                blocks,
                tokens,
                ..
            },
        ) = (self.shape(&pass.model)?, &pass);
        let file = file
            .ok_or(io::ErrorKind::NotFound.into())
            .and_then(Snapshot::open);
        let (file, planes) = (file.map_err(unusable)?, 1 + u128::from(pass.backward));
        if !shape.all().covers(*blocks) {
            return wrong(format!("{model} has no blocks {blocks}"));
        } else if !(1..=shape.context).contains(tokens) {
            return wrong(format!(
                "a sequence has {tokens} tokens, and the context of {model} is {}",
                shape.context
            ));
        } else if planes * pass.sequences as u128 * (tokens * shape.row_bytes()) as u128
            != file.bytes().into()
        {
            return wrong(format!("the rows of {model} have {} values", shape.hidden));
        }
        let ticket = Ticket::new(self, model);
        let id = ticket.id.clone();
        let task = self.bulk.spawn(async move {
            ticket.update(|request| request.prompt_tokens = pass.sequences * pass.tokens);
            let result = run(&ticket, &shape, &pass, &file).await;
            ticket.end(result)
        });
        Ok(Passing {
            id,
            task: AbortOnDropHandle::new(task),
        })
    }
}

/// A script's connection to the local socket. It has one pass under way at most.
pub struct ScriptSession {
    serving: Arc<Serving>,
    pass: Option<Passing>,
}

impl LocalSession for ScriptSession {
    fn handles(&self, request: &Request) -> bool {
        matches!(
            request,
            Request::Model { .. } | Request::Pass(_) | Request::Await
        )
    }

    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>> {
        let answering = async move {
            match request {
                Request::Model { model } => {
                    let shape = self.serving.shape(&model)?;
                    Ok(Reply::Model { shape }.into())
                }
                Request::Pass(pass) => {
                    self.pass = Some(self.serving.pass(pass, descriptors.into_iter().next())?);
                    self.wait().await
                }
                _ => self.wait().await,
            }
        };
        answering.boxed()
    }
}

impl ScriptSession {
    pub fn new(serving: Arc<Serving>) -> Self {
        Self {
            serving,
            pass: None,
        }
    }

    /// The pass's result with its memory file or, after [`WAIT_LIMIT`], what it is waiting for.
    async fn wait(&mut self) -> Result<LocalReply, Failure> {
        let none = || FailureKind::Usage.because("no pass is under way");
        let mut pass = self.pass.take().ok_or_else(none)?;
        let Ok(ended) = tokio::time::timeout(WAIT_LIMIT.into(), &mut pass.task).await else {
            let text = self.serving.entry.requests.wait_of(&pass.id);
            self.pass = Some(pass);
            return Ok(Reply::Waiting { text }.into());
        };
        let (planes, file) = ended.map_err(|error| FailureKind::Failed.because(error))??;
        Ok(LocalReply {
            reply: Reply::Passed { planes },
            file: Some(Arc::new(file)),
        })
    }
}

async fn run(
    ticket: &Ticket,
    shape: &Shape,
    pass: &Pass,
    file: &Snapshot,
) -> Result<Passed, Failure> {
    let size = pass.tokens * shape.row_bytes();
    let read = |plane: usize| {
        let mut bytes = vec![0; size];
        file.read((plane * size) as u64, &mut bytes)
            .map(|()| bytes)
            .map_err(unusable)
    };
    let one = |index: usize| async move {
        let (mut seeker, x) = (
            Seeker::new(ticket, shape.clone(), pass.tokens, None),
            read(index)?,
        );
        if pass.backward {
            let gradient =
                backward(&mut seeker, (pass.blocks, x), read(pass.sequences + index)?).await?;
            return Ok(vec![(pass.blocks.start, gradient)]);
        }
        let (inputs, output) = forward(&mut seeker, pass.blocks, &x).await?;
        let kept = inputs.into_iter().skip(1).filter(|_| pass.keep);
        let kept = kept.map(|(blocks, rows)| (blocks.start, rows));
        Ok::<Planes, Failure>(kept.chain([(pass.blocks.end, output)]).collect())
    };
    let mut results = futures::stream::iter(0..pass.sequences)
        .map(one)
        .buffered(AT_ONCE);
    let (mut all, mut out) = (Vec::new(), Snapshot::empty().map_err(unusable)?);
    while let Some(planes) = results.try_next().await? {
        all.push(planes.iter().map(|(block, _)| *block).collect());
        for (_, rows) in planes {
            let end = out.bytes();
            (out.resize(end + size as u64)
                .and_then(|()| out.write(end, &rows)))
            .map_err(unusable)?;
        }
    }
    out.seal().map_err(unusable)?;
    Ok((all, out))
}

fn gap<'a>(seeker: &Seeker<'a>, blocks: Blocks, mode: Mode) -> Gap<'a> {
    let own = &seeker.ticket.serving.cluster.node.name;
    Gap {
        blocks,
        ends: (own, own),
        mode,
        known: 0,
    }
}

async fn through(
    chain: &mut Chain<'_, '_>,
    inputs: &[&[u8]],
    shape: &Shape,
) -> Result<Vec<u8>, Break> {
    let chunks = inputs
        .iter()
        .flat_map(|rows| rows.chunks(shape.chunk_rows() * shape.row_bytes()));
    chunks.for_each(|chunk| chain.push(chunk.to_vec()));
    let mut output = Vec::new();
    while output.len() < inputs[0].len() {
        output.extend(chain.next().await?);
    }
    Ok(output)
}

/// Each hop's inputs, and the last one's outputs.
async fn forward(
    seeker: &mut Seeker<'_>,
    blocks: Blocks,
    x: &[u8],
) -> Result<(Vec<(Blocks, Vec<u8>)>, Vec<u8>), Failure> {
    let (shape, gap) = (seeker.shape.clone(), gap(seeker, blocks, Mode::Forward));
    loop {
        let legs = seeker.admit(&gap).await?;
        let mut chain = Chain::new(seeker, legs, Mode::Forward, Keeping::Always);
        let passing = async {
            let output = through(&mut chain, &[x], &shape).await?;
            Ok((chain.into_inputs().await?, output))
        };
        match passing.await {
            Ok(passed) => return Ok(passed),
            Err(Break::Failed(failure)) => return Err(failure),
            Err(Break::Restart) => {}
        }
    }
}

/// A span that no one server has any more is first passed forward, for the inputs of its parts.
async fn backward(
    seeker: &mut Seeker<'_>,
    whole: (Blocks, Vec<u8>),
    mut gradient: Vec<u8>,
) -> Result<Vec<u8>, Failure> {
    let (shape, mut left) = (seeker.shape.clone(), vec![whole]);
    while let Some((blocks, x)) = left.pop() {
        let legs = seeker
            .seek(&gap(seeker, blocks, Mode::Backward), clock::now())
            .await?;
        if legs.len() > 1 {
            drop(legs);
            left.extend(forward(seeker, blocks, &x).await?.0);
            continue;
        }
        let mut chain = Chain::new(seeker, legs, Mode::Backward, Keeping::UntilReceived);
        match through(&mut chain, &[&x, &gradient], &shape).await {
            Ok(found) => gradient = found,
            Err(Break::Failed(failure)) => return Err(failure),
            Err(Break::Restart) => left.push((blocks, x)),
        }
    }
    Ok(gradient)
}

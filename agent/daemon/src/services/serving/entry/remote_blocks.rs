//! Serves `RemoteBlocks`: forward and backward passes of whole sequences through some blocks.
//!
//! The agent keeps nothing between the two. A forward pass hands the script each hop's inputs, and
//! the script brings them back for the backward pass, one hop at a time.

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

use super::chain::{Chain, Interruption, Retention};
use super::requests::RequestHandle;
use super::router::{Router, Segment};
use crate::node::clock;
use crate::services::framework::{LocalReply, LocalSession};
use crate::services::serving::Serving;

/// The sequences of a batch that are under way together.
const CONCURRENT_SEQUENCES: usize = 4;

/// Each *plane* is one sequence's hidden states at the start of that block.
type Planes = Vec<(usize, Vec<u8>)>;
/// The blocks of each sequence's planes, and the memory file that holds them all.
type Passed = (Vec<Vec<usize>>, Snapshot);

/// A pass under way. It stops when this is dropped.
struct PassTask {
    id: RequestId,
    task: AbortOnDropHandle<Result<Passed, Failure>>,
}

fn unusable(error: io::Error) -> Failure {
    FailureKind::Usage.because(format!("the memory file cannot be used: {error}"))
}

impl Serving {
    pub fn shape(&self, model: &ModelName) -> Result<Shape, Failure> {
        Ok(self.reference_server(model)?.shape.unwrap_or_default())
    }

    /// Checks the request against the model's shape, and starts it. `file` holds the inputs and,
    /// for a backward pass, the gradients after them.
    fn pass(self: &Arc<Self>, pass: Pass, file: Option<OwnedFd>) -> Result<PassTask, Failure> {
        let wrong = |text: String| Err(FailureKind::Usage.because(text));
        let shape = self.shape(&pass.model)?;
        let Pass {
            model,
            blocks,
            tokens,
            ..
        } = &pass;
        let file = file
            .ok_or(io::ErrorKind::NotFound.into())
            .and_then(Snapshot::open);
        let file = file.map_err(unusable)?;
        let planes: u128 = if pass.backward { 2 } else { 1 };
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
        let handle = RequestHandle::new(self, model);
        let id = handle.id.clone();
        let task = self.bulk_runtime.spawn(async move {
            handle.update(|request| request.prompt_tokens = pass.sequences * pass.tokens);
            let result = run_pass(&handle, &shape, &pass, &file).await;
            handle.end(result)
        });
        Ok(PassTask {
            id,
            task: AbortOnDropHandle::new(task),
        })
    }
}

/// A script's connection to the local socket. It has one pass under way at most.
pub struct ScriptSession {
    serving: Arc<Serving>,
    pass: Option<PassTask>,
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

/// Passes each sequence in `file` through the blocks, and gathers the results in a new memory file.
async fn run_pass(
    handle: &RequestHandle,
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
    let run_sequence = |index: usize| async move {
        let mut router = Router::new(handle, shape.clone(), pass.tokens, None);
        let hidden_states = read(index)?;
        if pass.backward {
            let gradient = backward(
                &mut router,
                (pass.blocks, hidden_states),
                read(pass.sequences + index)?,
            )
            .await?;
            return Ok(vec![(pass.blocks.start, gradient)]);
        }
        let (inputs, output) = forward(&mut router, pass.blocks, &hidden_states).await?;
        // The script has the first hop's inputs already.
        let inputs = if pass.keep { inputs } else { Vec::new() };
        let kept = inputs.into_iter().skip(1);
        let kept = kept.map(|(blocks, rows)| (blocks.start, rows));
        Ok::<Planes, Failure>(kept.chain([(pass.blocks.end, output)]).collect())
    };
    let mut results = futures::stream::iter(0..pass.sequences)
        .map(run_sequence)
        .buffered(CONCURRENT_SEQUENCES);
    let mut blocks_of_planes = Vec::new();
    let mut out = Snapshot::empty().map_err(unusable)?;
    while let Some(planes) = results.try_next().await? {
        blocks_of_planes.push(planes.iter().map(|(block, _)| *block).collect());
        for (_, rows) in planes {
            let end = out.bytes();
            (out.resize(end + size as u64)
                .and_then(|()| out.write(end, &rows)))
            .map_err(unusable)?;
        }
    }
    out.seal().map_err(unusable)?;
    Ok((blocks_of_planes, out))
}

fn segment<'a>(router: &Router<'a>, blocks: Blocks, mode: Mode) -> Segment<'a> {
    let this_node = &router.handle.serving.cluster.node.name;
    Segment {
        blocks,
        ends: (this_node, this_node),
        mode,
        skip_rows: 0,
    }
}

/// Pushes all of `inputs` through the chain, and returns its output.
async fn run_chain(
    chain: &mut Chain<'_, '_>,
    inputs: &[&[u8]],
    shape: &Shape,
) -> Result<Vec<u8>, Interruption> {
    let chunks = inputs
        .iter()
        .flat_map(|rows| rows.chunks(shape.chunk_rows() * shape.row_bytes()));
    for chunk in chunks {
        chain.push(chunk.to_vec());
    }
    let mut output = Vec::new();
    while output.len() < inputs[0].len() {
        output.extend(chain.next().await?);
    }
    Ok(output)
}

/// Returns each hop's inputs, and the last hop's outputs.
async fn forward(
    router: &mut Router<'_>,
    blocks: Blocks,
    hidden_states: &[u8],
) -> Result<(Vec<(Blocks, Vec<u8>)>, Vec<u8>), Failure> {
    let shape = router.shape.clone();
    let segment = segment(router, blocks, Mode::Forward);
    loop {
        let sessions = router.admit(&segment).await?;
        let mut chain = Chain::new(router, sessions, Mode::Forward, Retention::Always);
        let passing = async {
            let output = run_chain(&mut chain, &[hidden_states], &shape).await?;
            Ok((chain.into_inputs().await?, output))
        };
        match passing.await {
            Ok(passed) => return Ok(passed),
            Err(Interruption::Failed(failure)) => return Err(failure),
            Err(Interruption::Restart) => {}
        }
    }
}

/// Returns the gradient of the input. A span that no single server holds any more is first passed
/// forward again, for the inputs of its parts.
async fn backward(
    router: &mut Router<'_>,
    whole: (Blocks, Vec<u8>),
    mut gradient: Vec<u8>,
) -> Result<Vec<u8>, Failure> {
    let shape = router.shape.clone();
    let mut remaining = vec![whole];
    while let Some((blocks, hidden_states)) = remaining.pop() {
        let sessions = router
            .wait_for_route(&segment(router, blocks, Mode::Backward), clock::now())
            .await?;
        if sessions.len() > 1 {
            drop(sessions);
            let (inputs_of_hops, _) = forward(router, blocks, &hidden_states).await?;
            remaining.extend(inputs_of_hops);
            continue;
        }
        let mut chain = Chain::new(router, sessions, Mode::Backward, Retention::UntilReceived);
        match run_chain(&mut chain, &[&hidden_states, &gradient], &shape).await {
            Ok(found) => gradient = found,
            Err(Interruption::Failed(failure)) => return Err(failure),
            Err(Interruption::Restart) => remaining.push((blocks, hidden_states)),
        }
    }
    Ok(gradient)
}

//! The demo's served model: a copy of the checkpoint that its trainers write.
//!
//! Start at `serve_when_learnt`.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Serialize;
use zwerm_core::cluster::{ModelName, NodeName};
use zwerm_core::serving::petals::DEFAULT_QUALITY;
use zwerm_core::serving::{Policy, Precision};
use zwerm_proto::command::{Action, ServeAction};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{Generation, Prompt, ServeJob};

use super::training::{self, RUN};
use crate::client::Session;
use crate::commands::serve::{generation_request, serving_nodes, start};
use crate::operation::to_each;

pub const PROMPT: &str = "47+85=";
const ANSWER: &str = "132";
const MAX_SERVERS: usize = 3;
/// Below this loss the model gets nearly every sum right.
const LEARNT_LOSS: f64 = 0.1;

/// A model's answer to the prompt, and the nodes that computed it.
#[derive(Serialize)]
pub struct Answered {
    pub model: ModelName,
    pub prompt: &'static str,
    pub answer: String,
    pub route: Vec<NodeName>,
}

/// Serves successive checkpoints, until the served model answers the prompt correctly.
pub async fn serve_when_learnt(session: &mut Session, data: &Path) -> Result<Answered> {
    let mut version = 1;
    loop {
        let checkpoint = learnt_checkpoint(session, data).await?;
        let model: ModelName = format!("{RUN}-{version}").parse()?;
        serve_copy(session, &checkpoint, data, &model).await?;
        let answered = ask(session, model.clone()).await?;
        if answered.answer.trim() == ANSWER {
            return Ok(answered);
        }
        let nodes = serving_nodes(&session.planner()?, &model, &[])?;
        let drain = Action::Serve {
            action: ServeAction::Drain { model },
        };
        session.send_all(&to_each(nodes, &drain)).await?;
        version += 1;
    }
}

/// Waits until the first node has written a checkpoint with a low loss, and returns its folder.
async fn learnt_checkpoint(session: &mut Session, data: &Path) -> Result<PathBuf> {
    while training::loss(&session.cluster_state).is_none_or(|loss| loss >= LEARNT_LOSS) {
        session.next_cluster_state().await?;
    }
    let learnt_at = SystemTime::now();
    let folder = data.join("n0").join(RUN);
    let written_at = || fs::metadata(folder.join("model.safetensors"))?.modified();
    while !written_at().is_ok_and(|written_at| written_at > learnt_at) {
        session.next_cluster_state().await?;
    }
    Ok(folder)
}

/// Copies the checkpoint, which the trainers keep overwriting, and serves the copy as `model`. Each
/// server holds one of the model's two blocks.
async fn serve_copy(
    session: &mut Session,
    checkpoint: &Path,
    data: &Path,
    model: &ModelName,
) -> Result<()> {
    let copy = data.join(model.as_str());
    fs::create_dir(&copy)?;
    for name in [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ] {
        fs::copy(checkpoint.join(name), copy.join(name)).context("cannot copy the checkpoint")?;
    }
    let job = ServeJob {
        model: model.clone(),
        blocks: Some(1),
        span: None,
        precision: Precision::Auto,
        devices: vec!["cpu".to_owned()],
        memory: None,
        cache: Some(64 << 10),
        threads: Some(1),
        policy: Policy::Planner,
        quality: DEFAULT_QUALITY,
    };
    let cluster_state = &session.cluster_state;
    let nodes: Vec<_> = cluster_state
        .up()
        .filter(|node| !cluster_state.drains.contains_key(&node.name))
        .take(MAX_SERVERS)
        .map(|node| node.name.clone())
        .collect();
    let requests = start::start_requests(&session.planner()?, &job, &nodes)?;
    start::send_and_await(session, model, &requests).await?;
    Ok(())
}

/// Has the model answer `PROMPT`.
pub async fn ask(session: &Session, model: ModelName) -> Result<Answered> {
    let generation = Generation::plain(model.clone(), Prompt::Raw(PROMPT.to_owned()));
    let request = generation_request(&session.planner()?, generation, None)?;
    let mut replies = session.stream(request).await?;
    let mut answered = Answered {
        model,
        prompt: PROMPT,
        answer: String::new(),
        route: Vec::new(),
    };
    while let Some(reply) = replies.next().await? {
        if let ReplyPart::Token { token, route, .. } = reply {
            answered.answer += &token.text;
            answered.route = route;
        }
    }
    Ok(answered)
}

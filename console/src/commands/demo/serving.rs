//! The demo's served model: copies of the checkpoint that its trainers write.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Serialize;
use zwerm_core::cluster::{ModelName, NodeName};
use zwerm_core::serving::petals::DEFAULT_QUALITY;
use zwerm_core::serving::{Policy, Precision};
use zwerm_proto::command::ServeDeed;
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Generation, Prompt, ServeJob};

use super::training::{self, RUN};
use crate::commands::serve;
use crate::commands::session::Session;
use crate::orders::Operation;

pub const QUESTION: &str = "47+85=";
const ANSWER: &str = "132";
const MAX_SERVERS: usize = 3;
/// Below this loss the model gets nearly every sum right.
const LEARNT_LOSS: f64 = 0.1;

#[derive(Serialize)]
pub struct Answered {
    pub model: ModelName,
    pub prompt: &'static str,
    pub answer: String,
    pub route: Vec<NodeName>,
}

/// Returns when a checkpoint is served that answers the question rightly.
pub async fn serve_when_learnt(session: &mut Session, data: &Path) -> Result<Answered> {
    let mut edition = 1;
    loop {
        let checkpoint = learnt_checkpoint(session, data).await?;
        let model: ModelName = format!("{RUN}-{edition}").parse()?;
        publish(session, &checkpoint, data, &model).await?;
        let said = ask(session, model.clone()).await?;
        if said.answer.trim() == ANSWER {
            return Ok(said);
        }
        let orders = session.plan(&Operation::Serve(ServeDeed::Drain { model }, Vec::new()))?;
        session.demand(&orders).await?;
        edition += 1;
    }
}

/// The first node's folder, once it holds a checkpoint that was written with the loss low.
async fn learnt_checkpoint(session: &mut Session, data: &Path) -> Result<PathBuf> {
    while training::loss(&session.cluster_state).is_none_or(|loss| loss >= LEARNT_LOSS) {
        session.next_cluster_state().await?;
    }
    let (folder, learnt) = (data.join("n0").join(RUN), SystemTime::now());
    let written = || fs::metadata(folder.join("model.safetensors"))?.modified();
    while !written().is_ok_and(|written| written > learnt) {
        session.next_cluster_state().await?;
    }
    Ok(folder)
}

/// A server's weights must stay as they are, so it is given a copy. Each has one of the two blocks.
async fn publish(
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
    let nodes = session
        .cluster_state
        .up()
        .filter(|node| !session.cluster_state.drains.contains_key(&node.name))
        .take(MAX_SERVERS)
        .map(|node| node.name.clone());
    let orders = session.plan(&Operation::Serve(ServeDeed::Start(job), nodes.collect()))?;
    serve::serve(session, model, &orders).await?;
    Ok(())
}

pub async fn ask(session: &Session, model: ModelName) -> Result<Answered> {
    let generation = Generation::plain(model.clone(), Prompt::Raw(QUESTION.to_owned()));
    let orders = session.plan(&Operation::Generate(generation.into(), None))?;
    let mut stream = session.stream(&orders[0]).await?;
    let (mut answer, mut nodes) = (String::new(), Vec::new());
    while let Some(said) = stream.next().await? {
        if let Said::Token { token, route, .. } = said {
            (answer, nodes) = (answer + &token.text, route);
        }
    }
    Ok(Answered {
        model,
        prompt: QUESTION,
        answer,
        route: nodes,
    })
}

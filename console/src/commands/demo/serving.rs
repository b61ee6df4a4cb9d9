//! The demo's served model: copies of the checkpoint that its trainers write.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;
use zwerm_core::cluster::{ModelName, NodeName};
use zwerm_core::serving::petals::DEFAULT_QUALITY;
use zwerm_core::serving::{Policy, Precision};
use zwerm_proto::command::ServeDeed;
use zwerm_proto::console::Said;
use zwerm_proto::serving::{Generation, Prompt, ServeJob};

use super::training::RUN;
use crate::commands::serve;
use crate::commands::session::Session;
use crate::orders::Operation;

pub const QUESTION: &str = "47+85=";
const MAX_SERVERS: usize = 3;
/// A newer checkpoint takes the place of the one that is served, this often and this many times.
const RENEWAL: Duration = Duration::from_secs(45);
const EDITIONS: u32 = 5;

#[derive(Serialize)]
pub struct Answered {
    pub model: ModelName,
    pub prompt: &'static str,
    pub answer: String,
    pub route: Vec<NodeName>,
}

/// A server's weights must stay as they are, so it is given a copy. Each has one of the two blocks.
pub async fn publish(session: &mut Session, data: &Path, edition: u32) -> Result<ModelName> {
    let (model, checkpoint): (ModelName, _) = (
        format!("{RUN}-{edition}").parse()?,
        data.join("n0").join(RUN),
    );
    while !checkpoint.join("model.safetensors").exists() {
        session.next_picture().await?;
    }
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
        precision: Precision::F32,
        devices: vec!["cpu".to_owned()],
        memory: None,
        cache: Some(64 << 10),
        threads: Some(1),
        policy: Policy::Planner,
        quality: DEFAULT_QUALITY,
    };
    let nodes = session
        .picture
        .up()
        .filter(|node| !session.picture.drains.contains_key(&node.name))
        .take(MAX_SERVERS)
        .map(|node| node.name.clone());
    let orders = session.plan(&Operation::Serve(ServeDeed::Start(job), nodes.collect()))?;
    serve::serve(session, &model, &orders).await?;
    Ok(model)
}

pub async fn keep_publishing(mut session: Session, data: &Path) -> Result<()> {
    let mut served = publish(&mut session, data, 1).await?;
    for edition in 2..=EDITIONS {
        tokio::time::sleep(RENEWAL).await;
        session.refresh().await?;
        let model = std::mem::replace(&mut served, publish(&mut session, data, edition).await?);
        let orders = session.plan(&Operation::Serve(ServeDeed::Drain { model }, Vec::new()))?;
        session.demand(&orders).await?;
    }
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

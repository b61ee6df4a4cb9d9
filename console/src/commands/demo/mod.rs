//! `zwerm demo`: a local cluster that lives exactly as long as this process.

mod data;
mod fault;
mod gossip;
mod meeting;
mod scaffold;
mod serving;
mod story;
mod trainers;
mod training;

use anyhow::{Result, bail};
use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, count};
use zwerm_proto::{Failure, FailureKind};

use self::scaffold::Scaffold;
use self::story::Story;
use self::trainers::Trainers;
use super::session::Session;
use crate::cli::Global;
use crate::link::Wish;
use crate::{output, ui};

/// Its trainers give way to all else on a busy machine, and the model must have learnt to add.
const HEADLESS_LIMIT: Duration = Duration::from_secs(900);

pub async fn run(global: &Global, nodes: u16, headless: bool) -> Result<()> {
    if headless {
        let text = format!("the demo took over {HEADLESS_LIMIT}");
        let playing = tokio::time::timeout(HEADLESS_LIMIT.into(), play(global, nodes, true));
        playing
            .await
            .map_err(|_| FailureKind::TimedOut.because(text))?
    } else if ui::has_terminal() {
        play(global, nodes, false).await
    } else {
        let failure = FailureKind::Usage.because("the demo's console needs a terminal");
        bail!(failure.hint("try `zwerm demo --headless`"))
    }
}

async fn play(global: &Global, nodes: u16, headless: bool) -> Result<()> {
    let agents = count(nodes.into(), "agent");
    output::note(format!("Starting {agents} on this machine..."));
    let mut scaffold = Scaffold::new(nodes)?;
    scaffold.start().await?;
    let mut session = Session::begin(scaffold.link(Wish::ClusterStates)?).await?;
    for done in data::prepare(&mut session, &scaffold.data).await? {
        (headless && !global.json).then(|| output::line(done));
    }
    let met = meeting::meet(&mut session).await?;
    let missing = training::start(&mut session).await?.err().map(excuse);
    missing.iter().for_each(output::note);
    let sockets = (0..nodes.into()).map(|node| scaffold.cluster.socket(node));
    let sockets: Vec<_> = sockets.collect();
    let mut gossip = gossip::Members::start(&mut session, &sockets).await?;
    let mut trainers = Trainers::start(sockets);
    if headless {
        let story = Story {
            global,
            scaffold: &mut scaffold,
            session,
            trainers,
        };
        return tokio::select! {
            result = story.tell(met, missing) => result,
            failure = gossip.failure() => failure,
        };
    }
    let (has_model, data) = (missing.is_none(), scaffold.data.clone());
    let publish = async {
        if has_model && let Err(error) = serving::serve_when_learnt(&mut session, &data).await {
            tracing::error!("the checkpoint is not served: {error:#}");
        }
    };
    let narrate = async {
        loop {
            let news = tokio::select! {
                checked = trainers.next() => checked,
                failure = gossip.failure() => failure,
            };
            match news {
                Ok(checked) => tracing::info!("{checked}"),
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    };
    let ((victims, named), link) = (mpsc::channel(nodes.into()), scaffold.link(Wish::Screen)?);
    let demo = ui::Demo {
        no_training: missing,
        prompt: serving::QUESTION,
        victims,
        absence: fault::ABSENCE.into(),
    };
    let faults = fault::obey(&mut scaffold, named);
    tokio::select! {
        result = ui::run(global, link, Some(demo)) => result,
        _ = futures::future::join3(publish, narrate, faults) => Ok(()),
    }
}

fn excuse(Failure { message, hint, .. }: Failure) -> String {
    let hint = hint.map_or(String::new(), |hint| format!(" {hint}."));
    format!("No model is trained, and only probes run: {message}.{hint}")
}

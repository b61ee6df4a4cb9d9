//! `zwerm demo`: a local cluster that lives exactly as long as this process.

use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context as _, Result, bail};
use serde_json::json;
use zwerm_core::averaging::{Stage, StepStatus};
use zwerm_core::cluster::{Span, count, list};
use zwerm_proto::FailureKind;
use zwerm_proto::command::Source;

use super::demo_trainers::{AUTOMATIC, Checked, MANUAL, Trainers};
use super::local::LocalCluster;
use super::session::Session;
use super::{allreduce, demo_data, demo_gossip, demo_serving, demo_training, job};
use crate::cli::Global;
use crate::context::{Access, Context};
use crate::link::{Link, Wish};
use crate::orders::{Operation, Selection};
use crate::{output, show, ui};

const HEADLESS_ROUNDS: usize = 3;
const HEADLESS_LIMIT: Span = Span::secs(120);
const PROBE_BYTES: u64 = 16_000_000;

/// A folder and agents that go when this is dropped, and also when this process is killed.
///
/// The agents stop when their input, a pipe from this process, ends. A shell removes the folder
/// when its own input ends, which takes the death of this process and of every agent and worker.
struct Scaffold {
    dir: PathBuf,
    sweeper: Child,
    alive: Option<PipeWriter>,
    agents: Vec<Child>,
}

impl Scaffold {
    fn new() -> Result<Self> {
        let (ended, alive) = io::pipe()?;
        let dir = tempfile::Builder::new()
            .prefix("zwerm-demo-")
            .tempdir()
            .context("cannot make a temporary folder")?;
        let sweeper = Command::new("sh")
            .args(["-c", r#"trap '' HUP INT TERM; read -r _; rm -rf -- "$0""#])
            .arg(dir.path())
            .stdin(ended)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start sh")?;
        Ok(Self {
            dir: dir.keep(),
            sweeper,
            alive: Some(alive),
            agents: Vec::new(),
        })
    }

    async fn start(&mut self, nodes: u16) -> Result<LocalCluster> {
        let cluster = LocalCluster::new(&self.dir)?;
        let tether = |agent: &mut Command| {
            let alive = self.alive.as_ref().map(PipeWriter::try_clone).transpose()?;
            agent
                .arg("--tether")
                .stdin(Stdio::piped())
                .stdout(alive.map_or(Stdio::null(), Stdio::from));
            Ok(())
        };
        (_, self.agents) = cluster.up("demo", Some(nodes), Vec::new(), tether).await?;
        Ok(cluster)
    }
}

impl Drop for Scaffold {
    fn drop(&mut self) {
        self.agents
            .iter_mut()
            .for_each(|agent| _ = agent.kill().and_then(|()| agent.wait()));
        self.alive = None;
        self.sweeper.wait().ok();
    }
}

pub async fn run(global: &Global, nodes: u16, headless: bool) -> Result<()> {
    if !headless && !ui::has_terminal() {
        bail!(
            FailureKind::Usage
                .because("the demo's console needs a terminal")
                .hint("try `zwerm demo --headless`")
        );
    }
    output::note(format!(
        "Starting {} on this machine...",
        count(nodes.into(), "agent")
    ));
    let mut scaffold = Scaffold::new()?;
    let cluster = scaffold.start(nodes).await?;
    let access = || anyhow::Ok(Access::Context(Context::load(&cluster.context())?.into()));
    let mut session = Session::begin(Link::open(access()?, Wish::Pictures)).await?;
    let data = scaffold.dir.join("data");
    for done in demo_data::prepare(&mut session, &data).await? {
        (headless && !global.json).then(|| output::line(done));
    }
    let missing = demo_training::start(&mut session)
        .await?
        .err()
        .map(|failure| {
            let hint = failure
                .hint
                .map_or(String::new(), |hint| format!(" {hint}."));
            format!(
                "No model is trained, and only probes run: {}.{hint}",
                failure.message
            )
        });
    missing.iter().for_each(output::note);
    let sockets: Vec<_> = (0..nodes.into()).map(|node| cluster.socket(node)).collect();
    let mut gossip = demo_gossip::Members::start(&mut session, &sockets).await?;
    let mut trainers = Trainers::start(sockets);
    if headless {
        let story = tokio::time::timeout(
            HEADLESS_LIMIT.into(),
            play(global, session, &mut trainers, missing, &data),
        );
        let too_long =
            || FailureKind::TimedOut.because(format!("the demo took over {HEADLESS_LIMIT}"));
        return tokio::select! {
            result = story => result.map_err(|_| too_long())?,
            failure = gossip.failure() => failure,
        };
    }
    let has_model = missing.is_none();
    let publish = async {
        if has_model && let Err(error) = demo_serving::keep_publishing(session, &data).await {
            tracing::error!("the checkpoint is not served: {error:#}");
        }
        std::future::pending().await
    };
    let narrate = async {
        loop {
            let news = tokio::select! {
                checked = trainers.next() => checked,
                failure = gossip.failure() => failure,
            };
            match news {
                Ok(checked) => tracing::info!("{}", sentence(&checked)),
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    };
    tokio::select! {
        result = ui::run(global, Link::open(access()?, Wish::Screen), missing, demo_serving::QUESTION) => result,
        never = publish => never,
        never = narrate => never,
    }
}

/// Does what an operator would: watches a few rounds, triggers the waiting run, tests the network,
/// looks at the loss and the graph, and asks the model a question.
async fn play(
    global: &Global,
    mut session: Session,
    trainers: &mut Trainers,
    missing: Option<String>,
    data: &Path,
) -> Result<()> {
    let say = |text: String| {
        if !global.json {
            output::line(text)
        }
    };
    let nodes = session.picture.nodes.len();
    let mut rounds = Vec::new();
    while rounds.len() < HEADLESS_ROUNDS {
        rounds.push(trainers.next().await?);
        rounds.last().map(sentence).map(say);
    }
    let waiting = |step: &&StepStatus| step.stage == Stage::AwaitingTrigger;
    while session.picture.steps().filter(waiting).count() < nodes {
        session.next_picture().await?;
    }
    let trigger = Operation::Trigger(Selection::Run(MANUAL.parse()?));
    say(format!("run {MANUAL} waits for its trigger: {trigger}"));
    let orders = session.plan(&trigger)?;
    session
        .execute(&orders)
        .await?
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    while rounds.last().is_none_or(|checked| checked.run == AUTOMATIC) {
        rounds.push(trainers.next().await?);
        rounds.last().map(sentence).map(say);
    }

    let probe = Operation::allreduce(
        Source::Probe { bytes: PROBE_BYTES },
        Vec::new(),
        None,
        rand::random(),
    );
    let Operation::Allreduce { id, .. } = &probe else {
        bail!("a probe is an all-reduce")
    };
    let orders = session.plan(&probe)?;
    say(format!("a network test: {probe}"));
    job::start(&mut session, id, &orders).await?;
    let shares = job::follow(&mut session, id).await?;
    if !global.json {
        allreduce::print(global, id, &shares);
    }
    let training = match missing {
        None => Some(demo_training::watch(&mut session).await?),
        Some(_) => None,
    };
    if let Some(progress) = &training {
        let (from, to) = (
            show::figure(progress.first_loss),
            show::figure(progress.loss),
        );
        say(format!(
            "run {}, round {}: {} train a language model, whose loss fell from {from} to {to}",
            progress.run,
            progress.round,
            count(progress.members, "member")
        ));
    }
    let gossip = demo_gossip::watch(&mut session).await?;
    say(format!(
        "run {}, round {}: {} mix with their neighbours, and their spread fell from {} to {}",
        gossip.run,
        gossip.round,
        count(gossip.members, "member"),
        show::figure(gossip.first_spread),
        show::figure(gossip.spread)
    ));
    let mut serving = None;
    if missing.is_none() {
        let model = demo_serving::publish(&mut session, data, 1).await?;
        let said = serving.insert(demo_serving::ask(&session, model).await?);
        say(format!(
            "its early checkpoint is served as {} by {}, and answers {} with {}",
            said.model,
            list(&said.route),
            said.prompt,
            said.answer.trim()
        ));
    }
    if global.json {
        output::document(json!({
            "ok": true, "nodes": nodes, "rounds": rounds, "probe": shares,
            "training": training, "missing": missing, "gossip": gossip, "serving": serving,
        }));
    }
    Ok(())
}

fn sentence(
    Checked {
        run,
        round,
        members,
        bytes,
        seconds,
    }: &Checked,
) -> String {
    let (members, size) = (count(*members, "member"), show::short_size(*bytes));
    format!("run {run}, round {round}: {members} averaged {size} in {seconds}, checked")
}

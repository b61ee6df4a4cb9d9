//! `zwerm demo`: a local cluster with some of every kind of work on it. The cluster lives exactly
//! as long as this process.

mod averaging;
mod cluster;
mod data;
mod fault;
mod gossip;
mod headless;
mod rendezvous;
mod serving;
mod training;

use anyhow::{Result, bail};
use clap::Args;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, count};
use zwerm_proto::{Failure, FailureKind};

use self::averaging::Trainers;
use self::cluster::DemoCluster;
use self::headless::Headless;
use crate::client::Subscription;
use crate::options::GlobalOptions;
use crate::{output, ui};

/// The time limit of `--headless`. It is long because the model must learn to add, and its trainers
/// run at the lowest priority.
const HEADLESS_LIMIT: Duration = Duration::from_secs(900);

/// Run a local cluster that trains and serves a small model, with the console on top
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm demo --nodes 4")]
pub struct Demo {
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..=32))]
    nodes: u16,
    /// Print the results and exit
    #[arg(long)]
    headless: bool,
}

impl Demo {
    /// Runs the demo: headless with a time limit, or under the UI. `grammar` describes the command
    /// line, for completion at the UI's prompt.
    pub async fn run(self, global: &GlobalOptions, grammar: clap::Command) -> Result<()> {
        global.check_writable()?;
        if self.headless {
            let running = tokio::time::timeout(HEADLESS_LIMIT.into(), self.start(global, grammar));
            let text = format!("the demo took over {HEADLESS_LIMIT}");
            running
                .await
                .map_err(|_| FailureKind::TimedOut.because(text))?
        } else if ui::has_terminal() {
            self.start(global, grammar).await
        } else {
            let failure = Failure::usage("the demo's console needs a terminal");
            bail!(failure.hint("try `zwerm demo --headless`"))
        }
    }

    /// Starts the cluster and its work, and then either checks the results or opens the UI.
    async fn start(&self, global: &GlobalOptions, grammar: clap::Command) -> Result<()> {
        let agents = count(self.nodes.into(), "agent");
        output::note(format!("Starting {agents} on this machine..."));
        let mut cluster = DemoCluster::new(self.nodes)?;
        cluster.start().await?;
        let mut session = cluster.session().await?;
        for report in data::prepare(&mut session, &cluster.data).await? {
            if self.headless && !global.json {
                output::line(report);
            }
        }
        let rendezvous = rendezvous::run(&mut session).await?;
        let no_training = training::start(&mut session)
            .await?
            .err()
            .map(explain_no_training);
        if let Some(explanation) = &no_training {
            output::note(explanation);
        }
        let sockets = cluster.sockets();
        let mut gossip = gossip::Members::start(&mut session, &sockets).await?;
        let mut trainers = Trainers::start(sockets);
        if self.headless {
            let headless = Headless {
                global,
                cluster: &mut cluster,
                session,
                trainers,
            };
            return tokio::select! {
                result = headless.run(rendezvous, no_training) => result,
                failure = gossip.failure() => failure,
            };
        }
        let trains = no_training.is_none();
        let data = cluster.data.clone();
        let serve = async {
            if trains && let Err(error) = serving::serve_when_learnt(&mut session, &data).await {
                tracing::error!("the checkpoint is not served: {error:#}");
            }
        };
        let log_rounds = async {
            loop {
                let round = tokio::select! {
                    round = trainers.next_round() => round,
                    failure = gossip.failure() => failure,
                };
                match round {
                    Ok(round) => tracing::info!("{round}"),
                    Err(error) => tracing::error!("{error:#}"),
                }
            }
        };
        let (kill_requests, nodes_to_kill) = mpsc::channel(self.nodes.into());
        let connection = cluster.connection(Subscription::Screen)?;
        let demo = ui::DemoControls {
            no_training,
            suggested_prompt: serving::PROMPT,
            kill_requests,
            downtime: fault::DOWNTIME.into(),
        };
        let faults = fault::kill_on_request(&mut cluster, nodes_to_kill);
        tokio::select! {
            result = ui::run(global.theme(), grammar, connection, Some(demo)) => result,
            _ = futures::future::join3(serve, log_rounds, faults) => Ok(()),
        }
    }
}

fn explain_no_training(Failure { message, hint, .. }: Failure) -> String {
    let hint = hint.map_or(String::new(), |hint| format!(" {hint}."));
    format!("No model is trained, and only probes run: {message}.{hint}")
}

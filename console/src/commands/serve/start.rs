//! `zwerm serve start`: has nodes load a model's blocks, or with `--dry-run` checks that they fit.

use anyhow::Result;
use clap::{Args, ValueEnum};
use futures::future::join_all;
use serde_json::{Value, json};
use zwerm_core::cluster::{ModelName, NodeId, NodeName, count, list};
use zwerm_core::diagnosis::ServedModel;
use zwerm_core::serving::petals::DEFAULT_QUALITY;
use zwerm_core::serving::{Blocks, Policy, Precision, Server, ServerState};
use zwerm_proto::command::{Action, ServeAction};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{Fit, ServeJob};
use zwerm_proto::units::parse_size;
use zwerm_proto::{Failure, FailureKind};

use super::servers::{Pending, await_servers, servers_on};
use super::status;
use crate::client::{Session, combine_failures};
use crate::commands::parsing::{one_of, parse_model};
use crate::commands::sending::send_and_print;
use crate::operation::{AgentRequest, Planner, to_each};
use crate::options::GlobalOptions;
use crate::{output, show};

/// Have nodes serve a model's blocks; returns when they do. Run again, it adds nodes
#[derive(Args)]
#[command(
    after_help = "Example:\n  zwerm serve start HuggingFaceTB/SmolLM2-135M-Instruct --nodes n0,n1,n2 --blocks 10"
)]
pub struct Start {
    /// A Hugging Face name, or a folder under each node's data.roots; {node} stands for its name
    #[arg(value_parser = parse_model)]
    model: ModelName,
    /// [default: all that are up]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// How many blocks each server holds; more only to close a hole [default: as many as fit]
    #[arg(long, value_name = "K")]
    blocks: Option<usize>,
    /// Hold blocks A up to and without B, and never move
    #[arg(long, value_name = "A:B", conflicts_with = "blocks")]
    span: Option<Blocks>,
    /// Of the weights; auto keeps them as they are stored
    #[arg(long, default_value = "auto", value_parser = one_of(Precision::ALL, Precision::as_str))]
    dtype: Precision,
    /// A server on each: GPUs by nvidia-smi's number, or cpu [default: every GPU, or else the CPU]
    #[arg(long, value_name = "D", value_delimiter = ',', value_parser = parse_device)]
    devices: Vec<String>,
    /// For each server's weights and cache [default: 80% of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// For each server's cache [default: 131,072 tokens, or what its weights leave]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache: Option<u64>,
    /// Of each worker [default: the node's cores, shared among its workers]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Servers move when the bottleneck is below this share of the best possible
    #[arg(long, value_name = "Q", default_value_t = DEFAULT_QUALITY, allow_hyphen_values = true)]
    balance_quality: f64,
    /// The rule that places the servers
    #[arg(long, value_enum, default_value = "planner")]
    policy: PolicyArgument,
    /// Return at once; `zwerm wait --for serving=MODEL` follows it
    #[arg(long)]
    detach: bool,
    /// Only say whether it fits
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PolicyArgument {
    Planner,
    Petals,
}

fn parse_device(text: &str) -> Result<String, String> {
    match text.trim().trim_start_matches("cuda:").parse::<u8>() {
        Ok(number) => Ok(format!("cuda:{number}")),
        Err(_) if text.trim() == "cpu" => Ok("cpu".to_owned()),
        Err(_) => Err("expected a GPU's number, or cpu".to_owned()),
    }
}

impl Start {
    /// Has the nodes start their servers, waits until those serve, and prints the model's status.
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let job = self.job();
        job.check().map_err(Failure::usage)?;
        let mut session = global.session().await?;
        let requests = start_requests(&session.planner()?, &job, &self.nodes)?;
        if self.dry_run {
            return Ok(print_fit(global, &session, &job, &requests).await?);
        }
        if self.detach {
            return send_and_print(global, &mut session, &requests).await;
        }
        for answer in send_and_await(&mut session, &job.model, &requests).await? {
            if answer.contains(" already") {
                output::note(answer);
            }
        }
        self.check_complete(&session.cluster_state.model(&job.model))?;
        status::print(global, &session.cluster_state, Some(&job.model));
        Ok(())
    }

    fn job(&self) -> ServeJob {
        ServeJob {
            model: self.model.clone(),
            blocks: self.blocks,
            span: self.span,
            precision: self.dtype,
            devices: self.devices.clone(),
            memory: self.memory,
            cache: self.cache,
            threads: self.threads,
            policy: match self.policy {
                PolicyArgument::Planner => Policy::Planner,
                PolicyArgument::Petals => Policy::Petals,
            },
            quality: self.balance_quality,
        }
    }

    /// Checks that every block has a server. A lack of room is an error if the whole cluster was
    /// offered. Any other hole is a warning.
    fn check_complete(&self, model: &ServedModel) -> Result<(), Failure> {
        let holes = list(model.holes());
        let offers_everything =
            self.nodes.is_empty() && self.blocks.is_none() && self.span.is_none();
        let held: usize = model
            .servers
            .iter()
            .filter(|server| server.state.serves_now_or_soon())
            .map(|server| server.length)
            .sum();
        let blocks = model.shape().map_or(0, |shape| shape.blocks);
        if offers_everything && held < blocks {
            let text = format!(
                "{} does not fit: all nodes together have room for {held} of its {blocks} blocks, \
                 and {holes} have no server",
                model.name
            );
            let hint = "they go on serving: add nodes, or stop them and try --dtype int8";
            return Err(FailureKind::Failed.because(text).hint(hint));
        }
        if !model.is_complete() {
            output::note(format!("warning: blocks {holes} have no server yet"));
        }
        Ok(())
    }
}

/// Builds the requests that start the job's servers: for each named node, or else for all that can
/// take work.
pub fn start_requests(
    planner: &Planner,
    job: &ServeJob,
    nodes: &[NodeName],
) -> Result<Vec<AgentRequest>, Failure> {
    let action = Action::Serve {
        action: ServeAction::Start(job.clone()),
    };
    Ok(to_each(planner.targets_for_new_work(nodes)?, &action))
}

/// Sends the requests, waits until their servers serve, and returns what each node answered.
/// Servers that fail to start are stopped.
pub async fn send_and_await(
    session: &mut Session,
    model: &ModelName,
    requests: &[AgentRequest],
) -> Result<Vec<String>, Failure> {
    let answers = session.send_all(requests).await?;
    session.refresh().await?;
    await_servers(session, |cluster_state| {
        let has_hole = !cluster_state.model(model).is_complete();
        let is_loading = |state: ServerState| {
            let is_starting = state.serves_now_or_soon() && !state.serves();
            let may_fill_hole = has_hole && state == ServerState::Moving;
            is_starting || may_fill_hole
        };
        let servers = servers_on(cluster_state, model, requests);
        let loading = servers.iter().filter(|server| is_loading(server.state));
        loading
            .min_by_key(|server| server.progress.is_none())
            .map(Pending::of)
    })
    .await?;
    let servers = servers_on(&session.cluster_state, model, requests);
    let failed = servers
        .iter()
        .filter(|server| server.state == ServerState::Failed);
    let mut failures = Vec::new();
    let mut to_stop = Vec::new();
    for AgentRequest { target, .. } in requests {
        if servers.iter().all(|server| server.id.node != *target) {
            let text = format!("{} went down, or was told to stop", target.name);
            failures.push(FailureKind::Failed.because(text));
        }
        for server in failed.clone().filter(|server| server.id.node == *target) {
            let alike = failed.clone().filter(|other| other.text == server.text);
            let labels = list(alike.map(Server::label));
            let text = format!("{labels} cannot serve {model}: {}", server.text);
            failures.push(Failure {
                hint: server.hint.clone(),
                ..FailureKind::Failed.because(text)
            });
            to_stop.push(target.clone());
        }
    }
    let stop = ServeAction::Stop {
        model: model.clone(),
        only_failed: true,
    };
    session
        .send_each(&to_each(to_stop, &Action::Serve { action: stop }))
        .await?;
    combine_failures(failures)?;
    Ok(answers)
}

/// For `--dry-run`: how many blocks each device would hold, and whether that makes a whole model.
async fn print_fit(
    global: &GlobalOptions,
    session: &Session,
    job: &ServeJob,
    requests: &[AgentRequest],
) -> Result<(), Failure> {
    let asking = requests
        .iter()
        .map(|request| ask_fit(session, &request.target, job));
    let results = join_all(asking).await;
    combine_failures(results.iter().filter_map(|result| result.clone().err()))?;
    let fits: Vec<_> = results.into_iter().flatten().flatten().collect();
    // With `--span`, all new servers hold the same blocks, which count once.
    let distinct = if job.span.is_some() { 1 } else { fits.len() };
    let mut held: usize = fits.iter().take(distinct).map(|(_, fit)| fit.length).sum();
    for server in session.cluster_state.model(&job.model).servers {
        let is_replaced = requests
            .iter()
            .any(|request| request.target == server.id.node);
        if server.state.serves_now_or_soon() && !is_replaced {
            held += server.length;
        }
    }
    let blocks = fits.first().map_or(0, |(_, fit)| fit.shape.blocks);
    if global.json {
        let servers = fits.iter().map(|(node, fit)| {
            json!({
                "node": node,
                "device": fit.device,
                "blocks": fit.length,
                "room": fit.room,
                "memory": fit.memory,
                "block_bytes": fit.block_bytes,
            })
        });
        output::print_json(json!({
            "dry_run": true,
            "fits": held >= blocks,
            "blocks": blocks,
            "servers": servers.collect::<Value>(),
        }));
        return Ok(());
    }
    let rows = fits.iter().map(|(node, fit)| {
        [
            node.to_string(),
            fit.device.clone(),
            fit.length.to_string(),
            show::size(fit.block_bytes.saturating_mul(fit.length as u64)),
            show::size(fit.memory),
            fit.room.to_string(),
        ]
    });
    let header = ["NODE", "DEVICE", "BLOCKS", "WEIGHTS", "MEMORY", "ROOM"];
    output::table(header, rows);
    let verdict = if held >= blocks {
        "fits"
    } else {
        "does not fit"
    };
    output::line(format!(
        "{} {verdict}: it has {}, and its servers would hold {held}",
        job.model,
        count(blocks, "block")
    ));
    Ok(())
}

/// What each device of one node could hold.
async fn ask_fit(
    session: &Session,
    node: &NodeId,
    job: &ServeJob,
) -> Result<Vec<(NodeName, Fit)>, Failure> {
    let request = AgentRequest {
        target: node.clone(),
        action: Action::CheckFit(job.clone()),
    };
    let name_the_node = |failure: Failure| Failure {
        message: format!("{} cannot serve {}: {failure}", node.name, job.model),
        ..failure
    };
    let mut replies = session.stream(request).await?;
    let mut fits = Vec::new();
    while let Some(reply) = replies.next().await.map_err(name_the_node)? {
        if let ReplyPart::Fit(fit) = reply {
            fits.push((node.name.clone(), fit));
        }
    }
    Ok(fits)
}

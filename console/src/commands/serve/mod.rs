//! `zwerm serve`: the list of its subcommands, and `stop`, `drain`, `rebalance` and `http`.

mod plan;
mod servers;
pub mod start;
mod status;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::json;
use zwerm_core::cluster::{ModelName, NodeName, count, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::serving::{Placement, Server, ServerState};
use zwerm_local::files;
use zwerm_proto::command::{Action, ServeAction};
use zwerm_proto::serving::Listen;
use zwerm_proto::{Failure, FailureKind};

use self::servers::{Pending, await_servers, not_served, servers_on};
pub use self::servers::{generation_request, serving_nodes};
use super::parsing::parse_model;
use super::sending::{print_dry_run, send_and_print};
use crate::operation::{AgentRequest, Operation, Planner, to_each};
use crate::options::GlobalOptions;
use crate::output;

const MAX_KEY_LENGTH: usize = 512;

/// Serve a language model's blocks across nodes
#[derive(Subcommand)]
pub enum Command {
    Start(start::Start),
    Status(status::Status),
    Stop(Stop),
    Drain(Drain),
    Rebalance(Rebalance),
    Http(Http),
    Plan(plan::Plan),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        match self {
            Self::Start(command) => command.run(global).await,
            Self::Status(command) => command.run(global).await,
            Self::Stop(command) => command.run(global).await,
            Self::Drain(command) => command.run(global).await,
            Self::Rebalance(command) => command.run(global).await,
            Self::Http(command) => command.run(global).await,
            Self::Plan(command) => Ok(command.run(global)?),
        }
    }
}

/// Stop serving at once; requests go on elsewhere if they can
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm serve stop Qwen/Qwen3-8B --nodes n2")]
pub struct Stop {
    #[command(flatten)]
    servers: Servers,
}

impl Stop {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let change = ServeAction::Stop {
            model: self.servers.model.clone(),
            only_failed: false,
        };
        self.servers.end(global, change).await
    }
}

/// Take no new request, and stop after the last
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm serve drain Qwen/Qwen3-8B --nodes n2")]
pub struct Drain {
    #[command(flatten)]
    servers: Servers,
}

impl Drain {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let model = self.servers.model.clone();
        self.servers.end(global, ServeAction::Drain { model }).await
    }
}

// The servers that `stop` or `drain` is for.
#[derive(Args)]
pub struct Servers {
    #[arg(value_parser = parse_model)]
    model: ModelName,
    /// [default: all that serve it]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    nodes: Vec<NodeName>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Servers {
    /// Sends the stop or the drain, and waits until the servers are gone.
    async fn end(self, global: &GlobalOptions, change: ServeAction) -> Result<()> {
        let model = &self.model;
        let mut session = global.session().await?;
        let is_immediate = matches!(change, ServeAction::Stop { .. });
        let targets = serving_nodes(&session.planner()?, model, &self.nodes)?;
        let requests = to_each(targets, &Action::Serve { action: change });
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        let harms = self.harms(&session.cluster_state, &requests, is_immediate);
        if !harms.is_empty() {
            global.confirm(&harms.join(", and "))?;
        }
        session.send_all(&requests).await?;
        await_servers(&mut session, |cluster_state| {
            let server = servers_on(cluster_state, model, &requests)
                .into_iter()
                .next()?;
            let open = count(server.requests, "request");
            Some(Pending::text(format!("{} has {open}", server.label())))
        })
        .await?;
        let nodes: Vec<_> = requests
            .iter()
            .map(|request| &request.target.name)
            .collect();
        match global.json {
            true => output::print_json(json!({ "model": model, "stopped": nodes })),
            false => output::line(format!("{model} is no longer served on {}", list(nodes))),
        }
        for server in session.cluster_state.model(model).servers {
            let name = server.node();
            if session.cluster_state.live().all(|node| node.name != *name) {
                output::note(format!(
                    "{name} is down, and will serve it again when it is back"
                ));
            }
        }
        Ok(())
    }

    /// What ending the servers would break, in words that follow "This will".
    fn harms(
        &self,
        cluster_state: &ClusterState,
        requests: &[AgentRequest],
        is_immediate: bool,
    ) -> Vec<String> {
        let ending = servers_on(cluster_state, &self.model, requests);
        let mut harms = Vec::new();
        let most_open = ending.iter().map(|server| server.requests).max();
        if is_immediate && let Some(open @ 1..) = most_open {
            let open = count(open, "request");
            harms.push(format!("take their server from {open} under way"));
        }
        let mut model = cluster_state.model(&self.model);
        let was_complete = model.is_complete();
        model
            .servers
            .retain(|server| ending.iter().all(|other| other.id != server.id));
        if was_complete && !model.is_complete() && !model.endpoints.is_empty() {
            let nodes = list(model.endpoints.iter().map(|(node, _)| node));
            harms.push(format!(
                "leave the endpoint on {nodes} without a whole model to answer with"
            ));
        }
        harms
    }
}

/// Move servers now, if that raises the bottleneck at all
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm serve rebalance Qwen/Qwen3-8B")]
pub struct Rebalance {
    #[arg(value_parser = parse_model)]
    model: ModelName,
}

impl Operation for Rebalance {
    const COMMAND: &str = "serve rebalance";

    /// One request: to the node that leads the model's placement, if this console may command it.
    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let mut servers = planner.cluster_state.model(&self.model).servers;
        servers.retain(|server| server.state != ServerState::Offline);
        let mut targets = serving_nodes(planner, &self.model, &[])?;
        targets.sort_by_key(|node| Some(&node.name) != Placement::leader(&servers));
        targets.truncate(1);
        let change = ServeAction::Rebalance {
            model: self.model.clone(),
        };
        Ok(to_each(targets, &Action::Serve { action: change }))
    }
}

impl Rebalance {
    pub fn new(model: ModelName) -> Self {
        Self { model }
    }

    /// Asks for a new placement, waits until the servers have moved, and prints where they are.
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let mut session = global.session().await?;
        let requests = self.requests(&session.planner()?)?;
        let before = session.cluster_state.model(&self.model).servers;
        session.send_all(&requests).await?;
        await_servers(&mut session, |cluster_state| {
            self.pending(cluster_state, &requests, &before)
        })
        .await?;
        let mut moved = session.cluster_state.model(&self.model).servers;
        moved.retain(|now| {
            before
                .iter()
                .any(|old| old.id == now.id && old.assignments != now.assignments)
        });
        if moved.is_empty() {
            output::note("No move would raise the bottleneck.");
        }
        for server in moved {
            output::note(format!(
                "{} has blocks {}: {}",
                server.label(),
                server.place().unwrap_or_default(),
                server.reason
            ));
        }
        status::print(global, &session.cluster_state, Some(&self.model));
        Ok(())
    }

    /// What the rebalance still waits for. `None` once the placement's leader has planned, and
    /// every server that it told to move has moved. `before` are the servers as they were before
    /// the request.
    fn pending(
        &self,
        cluster_state: &ClusterState,
        requests: &[AgentRequest],
        before: &[Server],
    ) -> Option<Pending> {
        let servers = cluster_state.model(&self.model).servers;
        let is_moving =
            |server: &&Server| server.state.serves_now_or_soon() && server.span != server.target;
        if let Some(server) = servers.iter().find(is_moving) {
            return Some(Pending::of(server));
        }
        // Each server counts the rebalance requests that it has received. The leader announces, for
        // each server, how many of those requests it has answered with a plan.
        let is_answered = |server: &Server| {
            let earlier = before
                .iter()
                .find(|old| old.id == server.id)
                .map_or(0, |old| old.rebalance_requests);
            cluster_state
                .live()
                .any(|node| node.serving.answered.get(&server.id) > Some(&earlier))
        };
        let asked = servers_on(cluster_state, &self.model, requests);
        let is_planned = asked.iter().any(is_answered)
            || !asked.iter().any(|server| server.state.serves_now_or_soon());
        let has_moves_left = cluster_state
            .live()
            .flat_map(|node| &node.serving.assignments)
            .any(|planned| servers.iter().any(|server| server.id == planned.server));
        (has_moves_left || !is_planned).then(|| Pending::text("planning".to_owned()))
    }
}

/// Open an OpenAI-style endpoint on a node
#[derive(Args)]
#[command(
    after_help = "Example:\n  zwerm serve http Qwen/Qwen3-8B --node n0 --listen 127.0.0.1:8000"
)]
pub struct Http {
    #[arg(value_parser = parse_model)]
    model: ModelName,
    #[arg(long, value_name = "N")]
    node: NodeName,
    /// On that node; an address other than loopback needs a key. Port 0 is any free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    listen: String,
    /// On this machine: the key that clients must show
    #[arg(long, value_name = "F")]
    api_key_file: Option<PathBuf>,
    /// Without a key, admit every user of the node [default: its agent's user, and socket.group]
    #[arg(long, conflicts_with = "api_key_file")]
    all_users: bool,
    /// Close the endpoint instead
    #[arg(long, conflicts_with_all = ["listen", "api_key_file", "all_users"])]
    close: bool,
}

impl Http {
    /// Has the node open the endpoint, and prints its URL. With `--close`, has it close it.
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let key = self.api_key_file.as_deref().map(read_key).transpose()?;
        let mut session = global.session().await?;
        let target = session.planner()?.target(&self.node)?;
        let request = |change| AgentRequest {
            target,
            action: Action::Serve { action: change },
        };
        let model = self.model;
        if self.close {
            let requests = [request(ServeAction::Unlisten { model })];
            return send_and_print(global, &mut session, &requests).await;
        }
        if session.cluster_state.model(&model).servers.is_empty() {
            return Err(not_served(&session.cluster_state, &model, &[]).into());
        }
        let listen = ServeAction::Listen(Listen {
            model,
            address: self.listen,
            key,
            all_users: self.all_users,
        });
        let url = session.send_all(&[request(listen)]).await?.concat();
        match global.json {
            true => output::print_json(json!({ "node": self.node, "url": url })),
            false => output::line(url),
        }
        Ok(())
    }
}

/// Reads an API key from a file, which must hold one word.
fn read_key(path: &Path) -> Result<String, Failure> {
    let invalid = |cause: &dyn std::fmt::Display| {
        FailureKind::Usage.because(format!("cannot use the key in {}: {cause}", path.display()))
    };
    let text = files::read_text(path).map_err(|error| invalid(&error))?;
    let key = text.trim();
    match (1..=MAX_KEY_LENGTH).contains(&key.len())
        && key.bytes().all(|byte| byte.is_ascii_graphic())
    {
        true => Ok(key.to_owned()),
        false => Err(invalid(&format!(
            "it must be one word of 1 to {MAX_KEY_LENGTH} ASCII characters"
        ))),
    }
}

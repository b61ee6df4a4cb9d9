//! `zwerm serve`.

mod plan;
mod report;
mod start;

use std::path::Path;

use anyhow::Result;
use serde_json::json;
use zwerm_core::cluster::{ModelName, count, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::serving::{Progress, Server};
use zwerm_local::files;
use zwerm_proto::command::ServeDeed;
use zwerm_proto::serving::Listen;
use zwerm_proto::{Failure, FailureKind};

pub use self::start::serve;
use super::session::{Session, print_dry_run};
use crate::cli::{Global, ServeCommand, Servers};
use crate::orders::{Operation, Order};
use crate::output;

const MAX_KEY: usize = 512;

/// What a command still waits for.
type Pending = Option<(String, Option<Progress>)>;

pub async fn run(global: &Global, command: ServeCommand) -> Result<()> {
    match command {
        ServeCommand::Plan { file } => plan::run(global, &file)?,
        ServeCommand::Start(arguments) => start::run(global, arguments).await?,
        ServeCommand::Status { model } => report::print(
            global,
            &Session::open(global).await?.cluster_state,
            model.as_ref(),
        ),
        ServeCommand::Stop(servers) => {
            let (model, only_failed) = (servers.model.clone(), false);
            end(global, servers, ServeDeed::Stop { model, only_failed }).await?;
        }
        ServeCommand::Drain(servers) => {
            let model = servers.model.clone();
            end(global, servers, ServeDeed::Drain { model }).await?;
        }
        ServeCommand::Rebalance { model } => rebalance(global, model).await?,
        ServeCommand::Http {
            model,
            node,
            close: true,
            ..
        } => {
            let mut session = Session::open(global).await?;
            let orders =
                session.plan(&Operation::Serve(ServeDeed::Unlisten { model }, vec![node]))?;
            session.perform(global, &orders).await?;
        }
        ServeCommand::Http {
            model,
            node,
            listen: address,
            api_key_file,
            all_users,
            ..
        } => {
            let key = api_key_file.as_deref().map(read_key).transpose()?;
            let mut session = Session::open(global).await?;
            let listen = ServeDeed::Listen(Listen {
                model,
                address,
                key,
                all_users,
            });
            let orders = session.plan(&Operation::Serve(listen, vec![node.clone()]))?;
            let url = session.demand(&orders).await?.concat();
            match global.json {
                true => output::document(json!({ "node": node, "url": url })),
                false => output::line(url),
            }
        }
    }
    Ok(())
}

fn read_key(path: &Path) -> Result<String, Failure> {
    let wrong = |cause: &dyn std::fmt::Display| {
        FailureKind::Usage.because(format!("cannot use the key in {}: {cause}", path.display()))
    };
    let text = files::read_text(path).map_err(|error| wrong(&error))?;
    let key = text.trim();
    match (1..=MAX_KEY).contains(&key.len()) && key.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(key.to_owned()),
        false => Err(wrong(&format!(
            "it must be one word of 1 to {MAX_KEY} ASCII characters"
        ))),
    }
}

/// The model's servers on the nodes of those orders, as long as they are not down.
fn servers_of(cluster_state: &ClusterState, model: &ModelName, orders: &[Order]) -> Vec<Server> {
    let is_live = |server: &Server| cluster_state.live().any(|node| node.name == *server.node());
    let mut servers = cluster_state.model(model).servers;
    servers.retain(|s| is_live(s) && orders.iter().any(|order| order.target == s.id.node));
    servers
}

/// Shows what is pending until nothing is. Each wait behind it has its own limit on the agents.
async fn follow(
    session: &mut Session,
    pending: impl Fn(&ClusterState) -> Pending,
) -> Result<(), Failure> {
    let bar = output::progress_bar();
    while let Some((text, progress)) = pending(&session.cluster_state) {
        let done = progress.map(|progress| progress.percent() as f64 / 100.0);
        output::show_progress(&bar, done, &text);
        session.next_cluster_state().await?;
    }
    bar.finish_and_clear();
    Ok(())
}

async fn end(
    global: &Global,
    Servers {
        model,
        nodes,
        dry_run,
    }: Servers,
    deed: ServeDeed,
) -> Result<()> {
    let mut session = Session::open(global).await?;
    let is_sudden = matches!(deed, ServeDeed::Stop { .. });
    let orders = session.plan(&Operation::Serve(deed, nodes))?;
    if dry_run {
        print_dry_run(global, &orders);
        return Ok(());
    }
    let harms = harms(&session.cluster_state, &model, &orders, is_sudden);
    if !harms.is_empty() {
        output::confirm(global.yes, &harms.join(", and "))?;
    }
    session.demand(&orders).await?;
    let left = |cluster_state: &ClusterState| {
        let server = servers_of(cluster_state, &model, &orders)
            .into_iter()
            .next()?;
        Some((
            format!(
                "{} has {}",
                server.label(),
                count(server.requests, "request")
            ),
            None,
        ))
    };
    follow(&mut session, left).await?;
    let nodes: Vec<_> = orders.iter().map(|order| &order.target.name).collect();
    match global.json {
        true => output::document(json!({ "model": model, "stopped": nodes })),
        false => output::line(format!("{model} is no longer served on {}", list(nodes))),
    }
    let rest = session.cluster_state.model(&model);
    let down = rest
        .servers
        .iter()
        .map(Server::node)
        .filter(|name| session.cluster_state.live().all(|n| n.name != **name));
    down.for_each(|node| {
        output::note(format!(
            "{node} is down, and will serve it again when it is back"
        ))
    });
    Ok(())
}

/// What it would break to end those servers, in words that follow "this will".
fn harms(
    cluster_state: &ClusterState,
    model: &ModelName,
    orders: &[Order],
    is_sudden: bool,
) -> Vec<String> {
    let (ending, mut harms) = (servers_of(cluster_state, model, orders), Vec::new());
    let busiest = ending.iter().map(|server| server.requests).max();
    if let Some(requests) = busiest.filter(|&requests| requests > 0 && is_sudden) {
        harms.push(format!(
            "take their server from {} under way",
            count(requests, "request")
        ));
    }
    let mut served = cluster_state.model(model);
    let was_complete = served.is_complete();
    (served.servers).retain(|server| ending.iter().all(|other| other.id != server.id));
    if was_complete && !served.is_complete() && !served.endpoints.is_empty() {
        let nodes = list(served.endpoints.iter().map(|(node, _)| node));
        harms.push(format!(
            "leave the endpoint on {nodes} without a whole model to answer with"
        ));
    }
    harms
}

async fn rebalance(global: &Global, model: ModelName) -> Result<()> {
    let mut session = Session::open(global).await?;
    let orders = session.plan(&Operation::Serve(
        ServeDeed::Rebalance {
            model: model.clone(),
        },
        Vec::new(),
    ))?;
    let before = session.cluster_state.model(&model).servers;
    session.demand(&orders).await?;
    let pending = |cluster_state: &ClusterState| {
        let (servers, nodes) = (cluster_state.model(&model).servers, || {
            cluster_state.live().map(|node| &node.serving)
        });
        if let Some(moving) = servers
            .iter()
            .find(|s| s.state.counts() && s.span != s.target)
        {
            return Some((
                format!("{}: {}", moving.label(), moving.text),
                moving.progress,
            ));
        }
        let is_answered = |server: &Server| {
            let earlier = before
                .iter()
                .find(|s| s.id == server.id)
                .map_or(0, |s| s.nudges);
            nodes().any(|node| node.answered.get(&server.id) > Some(&earlier))
        };
        let asked = servers_of(cluster_state, &model, &orders);
        let is_ordered = nodes()
            .flat_map(|node| &node.orders)
            .any(|o| servers.iter().any(|s| s.id == o.server));
        let is_planned = asked.iter().any(is_answered) || !asked.iter().any(|s| s.state.counts());
        (is_ordered || !is_planned).then(|| ("planning".to_owned(), None))
    };
    follow(&mut session, pending).await?;
    let mut moved = session.cluster_state.model(&model).servers;
    moved.retain(|now| {
        before
            .iter()
            .any(|old| old.id == now.id && old.orders != now.orders)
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
    report::print(global, &session.cluster_state, Some(&model));
    Ok(())
}

//! `zwerm store open`: opens a store, waits until clients can use it, and prints how to launch a
//! job with it. A new store that cannot be used is closed again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use serde_json::json;
use zwerm_core::cluster::{Duration, NodeName, NodeState, StoreName, list};
use zwerm_core::diagnosis::{NodeInfo, StoreInfo};
use zwerm_core::store::Spec;
use zwerm_proto::command::Action;
use zwerm_proto::store::StoreAction;
use zwerm_proto::units::{parse_duration, parse_size};
use zwerm_proto::{Failure, FailureKind};

use super::home::find_store;
use super::report;
use crate::client::Session;
use crate::commands::sending::print_dry_run;
use crate::operation::{AgentRequest, Planner, find_node};
use crate::options::GlobalOptions;
use crate::output;

/// How long to wait for a change to spread. It is longer than it takes to count a node as down.
const SETTLE_LIMIT: Duration = Duration::from_secs(12);

/// Open a store, and print how to launch a job with it
#[derive(Args)]
#[command(after_help = "\
A key may have 8KiB, a value 8MiB, and a whole request or reply 24MiB.

Example:
  zwerm store open job --home n0 --port 29500")]
pub struct Open {
    name: StoreName,
    /// The node that keeps it. While that is down, the store is unavailable
    #[arg(long, value_name = "NODE")]
    home: NodeName,
    /// The nodes that listen for its clients [default: all]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    on: Vec<NodeName>,
    /// With 0, each node finds a free one, and keeps it
    #[arg(long, value_name = "P", default_value_t = 0)]
    port: u16,
    /// How many CuPy's barrier waits for; PyTorch needs none
    #[arg(long, value_name = "N")]
    world_size: Option<u32>,
    /// Listen on this address and not on loopback. Whoever can reach it may read and write
    #[arg(long, value_name = "ADDRESS")]
    expose: Option<IpAddr>,
    /// Admit every user of a node [default: its agent's user, and socket.group]
    #[arg(long)]
    all_users: bool,
    /// For its keys, values and queues [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The most on each node [default: 4096]
    #[arg(long, value_name = "N")]
    connections: Option<usize>,
    /// How long clients wait for a home that is unavailable [default: 5m]
    #[arg(long, value_name = "T", value_parser = parse_duration)]
    patience: Option<Duration>,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Open {
    /// Opens the store, and prints the variables and flags with which a job uses it.
    pub async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let spec = self.spec();
        spec.check().map_err(Failure::usage)?;
        if self.dry_run {
            print_dry_run(global, &[open_request(&session.planner()?, spec)?]);
            return Ok(());
        }
        open_and_await(session, spec).await?;
        print_launch_help(global, &find_store(&session.cluster_state, &self.name)?);
        Ok(())
    }

    /// The store's settings: the arguments, with defaults for the rest.
    fn spec(&self) -> Spec {
        let default = Spec::new(self.name.clone(), self.home.clone());
        let mut on = self.on.clone();
        on.sort();
        on.dedup();
        Spec {
            on,
            address: self.expose.unwrap_or(default.address),
            all_users: self.all_users || self.expose == Some(default.address),
            port: self.port,
            world_size: self.world_size,
            memory: self.memory.unwrap_or(default.memory),
            connections: self.connections.unwrap_or(default.connections),
            patience: self.patience.unwrap_or(default.patience),
            ..default
        }
    }
}

/// The request that opens a store. It goes to the store's home node.
fn open_request(planner: &Planner, spec: Spec) -> Result<AgentRequest, Failure> {
    for node in &spec.on {
        find_node(planner.cluster_state, node)?;
    }
    Ok(AgentRequest {
        target: planner.target(&spec.home)?,
        action: Action::Store {
            action: StoreAction::Open { spec: spec.into() },
        },
    })
}

/// The request that closes a store. It goes to any agent, so it works even if the store's home is
/// gone for good.
pub fn close_request(planner: &Planner, name: StoreName, id: u32) -> Result<AgentRequest, Failure> {
    Ok(AgentRequest {
        target: planner.any_target()?,
        action: Action::Store {
            action: StoreAction::Close { name, id },
        },
    })
}

/// Opens the store, and returns when clients can use it on every node that is up.
pub async fn open_and_await(session: &mut Session, spec: Spec) -> Result<(), Failure> {
    let name = spec.name.clone();
    let is_new = session.cluster_state.store(&name).is_none();
    let request = open_request(&session.planner()?, spec)?;
    session.send_all(&[request]).await?;
    let began = Instant::now();
    let failure = loop {
        match readiness(session.cluster_state.store(&name)) {
            Readiness::Ready => return Ok(()),
            Readiness::Failed(failure) => break failure,
            Readiness::WaitsFor(what) if Duration::from(began.elapsed()) > SETTLE_LIMIT => {
                let text = format!("store {name} has waited {SETTLE_LIMIT} for {what}");
                break FailureKind::TimedOut.because(text);
            }
            Readiness::WaitsFor(_) => session.next_cluster_state().await?,
        }
    };
    if is_new && let Some(store) = session.cluster_state.store(&name) {
        let id = store.record.id;
        let request = close_request(&session.planner()?, name, id)?;
        session.send_all(&[request]).await?;
        await_closed(session, id).await?;
    }
    Err(failure)
}

/// Whether clients can use a store that is being opened.
enum Readiness {
    Ready,
    /// Not yet. The text completes "has waited for".
    WaitsFor(String),
    Failed(Failure),
}

/// Whether the store's home and every endpoint on a live node can take clients yet.
fn readiness(store: Option<StoreInfo>) -> Readiness {
    let Some(store) = store else {
        return Readiness::WaitsFor("the cluster to hear of it".to_owned());
    };
    let name = &store.record.spec.name;
    let cannot_open =
        |cause: String| FailureKind::Failed.because(format!("cannot open store {name}: {cause}"));
    if let Some(trouble) = store.trouble() {
        return match store.home {
            Some(_) => Readiness::Failed(cannot_open(trouble)),
            None => Readiness::WaitsFor(format!("its home: {trouble}")),
        };
    }
    let endpoints = store
        .endpoints
        .iter()
        .filter(|endpoint| endpoint.node.state != NodeState::Down);
    let starting: Vec<_> = endpoints
        .clone()
        .filter(|endpoint| {
            endpoint.status.is_none_or(|status| {
                let is_apart_from_home = status.apart_for.is_some();
                let is_yet_to_listen = status.port.is_none() && status.fault.is_none();
                is_apart_from_home || is_yet_to_listen
            })
        })
        .map(|endpoint| &endpoint.node.name)
        .collect();
    if !starting.is_empty() {
        return Readiness::WaitsFor(format!("{} to listen and reach its home", list(starting)));
    }
    for endpoint in endpoints {
        if let Some(trouble) = endpoint.trouble() {
            let failure = cannot_open(format!("{} {trouble}", endpoint.node.name));
            let hint = "choose another --port, or leave that out for a free one";
            return Readiness::Failed(failure.hint(hint));
        }
    }
    Readiness::Ready
}

/// Returns when the nodes that are up have released the store's ports.
pub async fn await_closed(session: &mut Session, id: u32) -> Result<(), Failure> {
    let began = Instant::now();
    loop {
        let listens = |node: &&NodeInfo| {
            node.store
                .endpoints
                .iter()
                .any(|endpoint| endpoint.store == id)
        };
        let listening: Vec<_> = session
            .cluster_state
            .up()
            .filter(listens)
            .map(|node| &node.name)
            .collect();
        if listening.is_empty() {
            return Ok(());
        }
        if Duration::from(began.elapsed()) > SETTLE_LIMIT {
            let nodes = list(listening);
            output::note(format!("{nodes} will close it on hearing of this"));
            return Ok(());
        }
        session.next_cluster_state().await?;
    }
}

/// Prints the store's endpoints, and how to point PyTorch, torchrun and CuPy at them.
fn print_launch_help(global: &GlobalOptions, store: &StoreInfo) {
    let spec = &store.record.spec;
    if !spec.address.is_loopback() {
        output::note(format!(
            "warning: whoever can reach {} on these nodes may read and write store {}",
            spec.address, spec.name
        ));
    }
    let host = match spec.address.is_unspecified() {
        true => Ipv4Addr::LOCALHOST.to_string(),
        false => spec.address.to_string(),
    };
    let endpoints = report::endpoint_addresses(store);
    if global.json {
        let mut document = report::summary(store, store.contents());
        document["launch"] = json!({});
        for (node, address) in endpoints {
            let port = address.port().to_string();
            document["launch"][node.as_str()] = json!({
                "variables": BTreeMap::from(environment(&host, &port)),
                "torchrun": torchrun_flags(&spec.name, &host, &port),
            });
        }
        return output::print_json(document);
    }
    output::line(format!(
        "store {} is open, at home on {}",
        spec.name, spec.home
    ));
    report::print_endpoints(store);
    let ports: BTreeSet<_> = endpoints.values().map(SocketAddr::port).collect();
    let common_port = ports.first().filter(|_| ports.len() == 1);
    let port = common_port.map_or("PORT".to_owned(), u16::to_string);
    let [pytorch @ .., cupy_host, cupy_port] =
        environment(&host, &port).map(|(name, value)| format!("{name}={value}"));
    output::verbatim("\nFor PyTorch, beside RANK and WORLD_SIZE:");
    output::verbatim(&format!("  {}", pytorch.join(" ")));
    output::verbatim("For torchrun:");
    output::verbatim(&format!("  {}", torchrun_flags(&spec.name, &host, &port)));
    if spec.world_size.is_some() {
        output::verbatim(&format!("For CuPy:\n  {cupy_host} {cupy_port}"));
    }
    if common_port.is_none() {
        output::verbatim("PORT is that of the rank's own node.");
    }
}

/// The environment variables for a client: PyTorch's three, and then CuPy's two.
fn environment<'a>(host: &'a str, port: &'a str) -> [(&'static str, &'a str); 5] {
    [
        ("MASTER_ADDR", host),
        ("MASTER_PORT", port),
        ("TORCHELASTIC_USE_AGENT_STORE", "True"),
        ("CUPYX_DISTRIBUTED_HOST", host),
        ("CUPYX_DISTRIBUTED_PORT", port),
    ]
}

fn torchrun_flags(store: &StoreName, host: &str, port: &str) -> String {
    let is_ipv6 = host.contains(':');
    let endpoint = match is_ipv6 {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    };
    format!(
        "--rdzv-backend c10d --rdzv-endpoint {endpoint} --rdzv-id {store} --rdzv-conf is_host=0"
    )
}

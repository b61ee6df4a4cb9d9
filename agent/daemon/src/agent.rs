//! Wires the node, the cluster, the services and the API together, and runs them until a signal.
//!
//! One *control* thread runs every service and answers heartbeats. Encryption and arithmetic on
//! tensors run on the *bulk* threads, and disk work on blocking threads. So a busy node still
//! answers heartbeats, and is not mistaken for a dead node.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use zwerm_core::cluster::Level;
use zwerm_local::{Listener, paths};
use zwerm_proto::Failure;
use zwerm_proto::handshake::{Refusal, RefusalKind};

use crate::api::Api;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::hardware::Hardware;
use crate::node::ports;
use crate::node::settings::Settings;
use crate::node::state::StateDir;
use crate::services;
use crate::services::framework::Context;

/// Runs the agent until it is stopped. With `tether`, the end of standard input stops it as a
/// signal does.
pub fn run(settings: Settings, tether: bool) -> Result<()> {
    raise_descriptor_limit();
    let path = settings.state_dir.clone().or_else(paths::default_state_dir);
    let path = path.context("there is no home folder: give --state-dir")?;
    let state_dir = Arc::new(StateDir::lock(&path, settings.socket_group.is_some())?);
    let control = Builder::new_current_thread().enable_all().build()?;
    let bulk_runtime = Builder::new_multi_thread()
        .worker_threads(settings.threads)
        .thread_name("bulk")
        .enable_all()
        .build()?;

    let result = control.block_on(serve(
        settings,
        state_dir.clone(),
        bulk_runtime.handle().clone(),
        tether,
    ));
    state_dir.remove_pid();
    bulk_runtime.shutdown_background();
    control.shutdown_background();
    result
}

/// Starts every part, serves until a signal or a refusal by the cluster, and then stops in order.
async fn serve(
    settings: Settings,
    state_dir: Arc<StateDir>,
    bulk_runtime: Handle,
    tether: bool,
) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let port = ports::listen_for_agents(settings.listen.as_deref()).await?;
    let address = port.local_addr()?;
    let metrics_port = listen_for_metrics(&settings).await?;
    let data_roots = DataRoots::new(&settings.data_roots, state_dir.path())?;

    let (cluster, inbox) =
        Cluster::start(&settings, state_dir.clone(), port, bulk_runtime.clone())?;
    let context = Context::new(
        settings,
        state_dir.clone(),
        data_roots,
        cluster.clone(),
        bulk_runtime,
    );
    let services = services::start(&context)?;
    let mut folders = vec![state_dir.path().to_owned()];
    folders.extend_from_slice(context.data_roots.all());
    cluster.run(
        services.observers(),
        Hardware::start(folders, cluster.drains.subscribe()),
    );
    tokio::spawn(state_dir.clone().watch_faults());
    tokio::spawn(services.clone().follow_drains(cluster.clone()));

    let api = Api::new(&context, services.clone());
    if let Some(port) = metrics_port {
        let text = format!("metrics are at http://{}/metrics", port.local_addr()?);
        cluster.events.log(Level::Info, "metrics", text);
        context.bulk_runtime.spawn(api.clone().serve_metrics(port));
    }
    let is_socket_shared = context.settings.socket_group.is_some();
    let socket = open_local_socket(&context, address)?;

    let mut serving_peers = std::pin::pin!(api.serve_peers(inbox).fuse());
    let refusal = tokio::select! {
        () = signals.next() => None,
        () = end_of_input(), if tether => None,
        refusal = cluster.expelled() => Some(refusal),
        () = &mut serving_peers => None,
        () = api.serve_local(&socket, is_socket_shared) => None,
    };

    // Trainers and peers are served until the services have stopped, or until a second signal.
    cluster.drains.begin_stopping();
    tokio::select! {
        () = services.stop() => {}
        () = signals.next() => {}
        () = serving_peers => {}
        () = api.serve_local(&socket, is_socket_shared) => {}
    }
    drop(socket);
    services.save().await;
    cluster.leave().await;
    match refusal {
        None => Ok(()),
        Some(refusal) => Err(handle_expulsion(refusal, &cluster, &state_dir).into()),
    }
}

/// Opens the port for Prometheus, if the settings ask for one.
async fn listen_for_metrics(settings: &Settings) -> Result<Option<std::net::TcpListener>> {
    let Some(address) = &settings.metrics else {
        return Ok(None);
    };
    let port = ports::listen(address, "metrics.address").await?;
    Ok(Some(port.into_std()?))
}

/// Opens the socket for trainers and local consoles, and logs that the agent has started.
fn open_local_socket(context: &Context, address: SocketAddr) -> Result<Listener> {
    let cluster = &context.cluster;
    let group = context.settings.socket_group;
    let socket_path = context.state_dir.path().join(paths::SOCKET);
    let socket = Listener::bind(&socket_path, group)
        .with_context(|| format!("cannot make the socket {}", socket_path.display()))?;
    let text = format!(
        "{} of cluster \"{}\" listens on {address} and at {}",
        cluster.node.name,
        cluster.credential.identity().cluster,
        socket_path.display()
    );
    cluster.events.log(Level::Info, "agent_started", text);
    Ok(socket)
}

/// Discards a key that the cluster has refused, so that the next start can make a new key. A
/// revoked member keeps its key, or it would rejoin with the token in its settings.
fn handle_expulsion(refusal: Refusal, cluster: &Cluster, state_dir: &StateDir) -> Failure {
    if refusal.kind != RefusalKind::Revoked || cluster.roster.versions().is_empty() {
        state_dir.discard_identity();
    }
    refusal.into()
}

fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).ok();
}

async fn end_of_input() {
    let read_all = || std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    tokio::task::spawn_blocking(read_all).await.ok();
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn listen() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

//! Starts the services, routes what comes from the network to them, and stops them again.
//!
//! One thread runs every service and answers heartbeats. Encryption and arithmetic on tensors run
//! on the `bulk` threads, and disk work on blocking ones, so that a busy node is not a dead one.

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::BufReader;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use zwerm_core::cluster::{Level, NodeId};
use zwerm_local::{Listener, paths};
use zwerm_net::{Channel, Inbox, IncomingChannel, SwarmEvent};
use zwerm_proto::Failure;
use zwerm_proto::frame::{Encoding::Cbor, MAX_FRAME, read_bytes};
use zwerm_proto::handshake::RefusalKind;
use zwerm_proto::peer::{Call, Purpose, Reply, ServiceMessage};

use crate::averaging::AveragingService;
use crate::cluster::{Cluster, Service};
use crate::console::{self, Commands, Seat};
use crate::hardware::Hardware;
use crate::jobs::Jobs;
use crate::local_users::LocalUsers;
use crate::probes::Probes;
use crate::serving::Serving;
use crate::settings::Settings;
use crate::sharing::SharingService;
use crate::state::StateDir;
use crate::stores::Stores;
use crate::training::{Builtins, Training};
use crate::{drain, metrics, ports, socket};

/// How many of a peer's messages are handled before other work gets a turn.
const MESSAGES_AT_ONCE: usize = 256;

/// Every service of one agent.
pub struct Agent {
    pub cluster: Arc<Cluster>,
    pub averaging: Arc<AveragingService>,
    pub sharing: Arc<SharingService>,
    pub jobs: Arc<Jobs>,
    pub training: Arc<Training>,
    pub serving: Arc<Serving>,
    pub stores: Arc<Stores>,
    pub probes: Arc<Probes>,
    pub commands: Commands,
}

/// With `tether`, the end of standard input stops the agent as a signal does.
pub fn run(settings: Settings, tether: bool) -> Result<()> {
    let limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )
    .ok();
    let folder = settings.state_dir.clone().or_else(paths::default_state_dir);
    let folder = folder.context("there is no home folder: give --state-dir")?;
    let state = Arc::new(StateDir::lock(&folder, settings.socket_group.is_some())?);

    let control = Builder::new_current_thread().enable_all().build()?;
    let bulk = Builder::new_multi_thread()
        .worker_threads(settings.threads)
        .thread_name("bulk")
        .enable_all()
        .build()?;
    let result = control.block_on(serve(
        settings,
        state.clone(),
        bulk.handle().clone(),
        tether,
    ));
    state.remove_pid();
    bulk.shutdown_background();
    control.shutdown_background();
    result
}

async fn serve(settings: Settings, state: Arc<StateDir>, bulk: Handle, tether: bool) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let port = ports::agents_port(settings.listen.as_deref()).await?;
    let metrics = match &settings.metrics {
        Some(address) => Some(
            ports::listen(address, "metrics.address")
                .await?
                .into_std()?,
        ),
        None => None,
    };
    let address = port.local_addr()?;
    let path = state.path().join(paths::SOCKET);
    let roots = crate::jobs::Roots::new(&settings.data_roots, state.path())?;

    let (cluster, inbox) = Cluster::start(&settings, state.clone(), port, bulk.clone())?;
    let averaging = AveragingService::start(cluster.clone(), &state, &settings, bulk.clone())?;
    let sharing =
        SharingService::start(cluster.clone(), averaging.clone(), &settings, bulk.clone());
    let builtins = Builtins::new(
        cluster.clone(),
        (&state, roots.clone()),
        path.clone(),
        settings.worker.clone(),
    )?;
    let (places, surveyor) = ((state.clone(), roots.clone()), averaging.surveyor.clone());
    let serving = Serving::start(cluster.clone(), places, surveyor, &settings, bulk.clone())?;
    let places = (&state, roots.clone());
    let training = Training::start(
        cluster.clone(),
        averaging.clone(),
        places,
        builtins,
        &settings,
        bulk.clone(),
    )?;
    let users = LocalUsers {
        group: settings.socket_group,
    };
    let stores = Stores::new(cluster.clone(), &state, users, bulk.clone())?;
    let jobs = Jobs::new(
        cluster.clone(),
        averaging.clone(),
        (state.clone(), roots.clone()),
        &settings,
        bulk.clone(),
    )?;
    let probes = Probes::new(cluster.clone(), averaging.surveyor.clone(), bulk.clone());
    let folders = [state.path().to_owned()]
        .into_iter()
        .chain(roots.all().to_vec());
    let services: Vec<Arc<dyn Service>> = vec![
        averaging.clone(),
        sharing.clone(),
        jobs.clone(),
        training.clone(),
        training.checkpoints.clone(),
        serving.clone(),
        stores.clone(),
        probes.clone(),
        averaging.timekeeper.clone(),
    ];
    cluster.serve(services, Hardware::start(folders, cluster.drained()));
    let agent = Arc::new(Agent {
        cluster: cluster.clone(),
        averaging,
        sharing,
        jobs,
        training,
        serving,
        stores,
        probes,
        commands: Commands::new(roots),
    });
    tokio::spawn(drain::follow_orders(agent.clone()));
    if let Some(port) = metrics {
        let text = format!("metrics are at http://{}/metrics", port.local_addr()?);
        cluster.events.log(Level::Info, "metrics", text);
        bulk.spawn(metrics::serve(agent.clone(), port));
    }
    let local = Listener::bind(&path, settings.socket_group)
        .with_context(|| format!("cannot make the socket {}", path.display()))?;

    let (name, of) = (&cluster.node.name, &cluster.credential.identity().cluster);
    let text = format!(
        "{name} of cluster \"{of}\" listens on {address} and at {}",
        path.display()
    );
    cluster.events.log(Level::Info, "agent_started", text);
    let mut signalled = async || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let mut routing = std::pin::pin!(route(&agent, inbox).fuse());
    let refusal = tokio::select! {
        () = signalled() => None,
        () = end_of_input(), if tether => None,
        refusal = cluster.turned_away() => Some(refusal),
        () = &mut routing => None,
        () = socket::serve(&agent, &local, settings.socket_group.is_some()) => None,
    };
    // Trainers and peers are served until the members have left, and a second signal cuts that short.
    tokio::select! {
        () = agent.averaging.leave() => {}
        () = signalled() => {}
        () = routing => {}
        () = socket::serve(&agent, &local, settings.socket_group.is_some()) => {}
    }
    drop(local);
    agent.training.save_curves().await;
    cluster.leave().await;
    match refusal {
        None => Ok(()),
        Some(refusal) => {
            // With no key, a revoked node would make a new one from the token in its settings.
            if refusal.kind != RefusalKind::Revoked || cluster.roster.versions().is_empty() {
                state.discard_identity();
            }
            Err(Failure::from(refusal).into())
        }
    }
}

async fn end_of_input() {
    let drain = || std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    tokio::task::spawn_blocking(drain).await.ok();
}

async fn route(agent: &Arc<Agent>, mut inbox: Inbox) {
    loop {
        tokio::select! {
            Some(event) = inbox.events.recv() => match event {
                SwarmEvent::Connected(peer) => agent.cluster.connected(&peer),
                SwarmEvent::Disconnected(node) => agent.cluster.disconnected(&node),
                SwarmEvent::News(facts) => agent.cluster.learn(facts),
                SwarmEvent::Call { call: Call::Command { signed }, responder, .. } => {
                    let result = agent.commands.signed(agent, &signed);
                    tokio::spawn(result.map(|result| responder.send(Reply::Command { result })));
                }
                SwarmEvent::Call { from, call: Call::Messages { frames, stuck }, responder } => {
                    responder.send(Reply::Done);
                    deliver(agent, &from, &frames, stuck).await;
                }
                SwarmEvent::Call { from, call: Call::DialBack { class }, responder } => {
                    let cluster = agent.cluster.clone();
                    tokio::spawn(async move { responder.send(cluster.dial_back(&from.name, class).await) });
                }
                SwarmEvent::Call { from, call, responder } => {
                    responder.send(agent.cluster.answer(&from, call));
                }
            },
            Some(incoming) = inbox.channels.recv() => accept(agent, incoming),
            else => return,
        }
    }
}

/// A channel whose purpose is unknown, or is not for that kind of peer, is closed.
fn accept(
    agent: &Arc<Agent>,
    IncomingChannel {
        peer,
        purpose,
        channel,
    }: IncomingChannel,
) {
    match (purpose, peer.node()) {
        (Purpose::Console, _) => {
            tracing::debug!("a console of {} connected from afar", peer.identity.name);
            agent.cluster.enrol(&peer);
            tokio::spawn(console::serve(agent.clone(), channel.lane, Seat::Remote));
        }
        (Purpose::Messages, Some(from)) => {
            drop(tokio::spawn(read_messages(agent.clone(), from, channel)))
        }
        (Purpose::State(wish), Some(from)) => agent.training.accept(&from, wish, channel),
        (Purpose::Checkpoint(id), Some(_)) => agent.training.checkpoints.accept(id, channel),
        (Purpose::Share(request), Some(from)) => agent.sharing.accept(&from, request, channel),
        (Purpose::Hop(opening), Some(from)) => agent.serving.accept_hop(&from, *opening, channel),
        (Purpose::Feed { session }, Some(_)) => agent.serving.accept_feed(&session, channel),
        (Purpose::Scatter { job }, Some(from)) => agent.jobs.accept(&from.name, &job, channel),
        (Purpose::Store(hello), Some(from)) => agent.stores.accept(from.name, hello, channel),
        (purpose, Some(from)) => agent.averaging.accept(from, purpose, channel),
        (_, None) => {}
    }
}

async fn read_messages(agent: Arc<Agent>, from: NodeId, channel: Channel) {
    let mut lane = BufReader::new(channel.lane);
    while let Ok(batch) = read_bytes(&mut lane, MAX_FRAME).await {
        deliver(&agent, &from, &batch, false).await;
    }
}

/// Hands a batch of frames to the services. It yields now and then, so that heartbeats are answered.
async fn deliver(agent: &Agent, from: &NodeId, mut batch: &[u8], stuck: bool) {
    agent.cluster.heard_on_lane(from);
    agent.cluster.messages_arrived(&from.name, stuck);
    loop {
        let mut for_averaging = Vec::new();
        for _ in 0..MESSAGES_AT_ONCE {
            let Ok(frame) = read_bytes(&mut batch, MAX_FRAME).await else {
                return agent.averaging.receive(from, for_averaging);
            };
            match Cbor.decode(&frame) {
                Ok(ServiceMessage::Averaging(message)) => for_averaging.push(message),
                Ok(ServiceMessage::Sharing(message)) => agent.sharing.receive(from, message),
                Ok(ServiceMessage::Unknown) => {}
                Err(error) => {
                    tracing::debug!("a message from {} cannot be read: {error}", from.name)
                }
            }
        }
        agent.averaging.receive(from, for_averaging);
        tokio::task::yield_now().await;
    }
}

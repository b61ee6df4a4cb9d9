//! Finding a model's servers and their nodes, and waiting for them to change.

use zwerm_core::cluster::{ModelName, NodeId, NodeName, list};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::serving::{Progress, Server, ServerState};
use zwerm_proto::command::Action;
use zwerm_proto::serving::Generation;
use zwerm_proto::{Failure, FailureKind};

use crate::client::Session;
use crate::operation::{AgentRequest, Planner};
use crate::output;

/// The nodes that serve the model: among those named, or all. Fails if there is none.
pub fn serving_nodes(
    planner: &Planner,
    model: &ModelName,
    named: &[NodeName],
) -> Result<Vec<NodeId>, Failure> {
    let servers = planner.cluster_state.model(model).servers;
    let mut targets = planner.targets(named)?;
    targets.retain(|node| {
        servers
            .iter()
            .any(|server| server.id.node == *node && server.state != ServerState::Offline)
    });
    if targets.is_empty() {
        return Err(not_served(planner.cluster_state, model, named));
    }
    Ok(targets)
}

/// The request for a generation, addressed to its entry node. That is `via` if given, or else a
/// node that has answered before and so has the model's head loaded, or else a node that holds the
/// model's first blocks.
pub fn generation_request(
    planner: &Planner,
    generation: Generation,
    via: Option<&NodeName>,
) -> Result<AgentRequest, Failure> {
    let model = planner.cluster_state.model(&generation.model);
    let candidates = planner.targets_for_new_work(via.cloned().as_slice())?;
    if model.servers.is_empty() {
        return Err(not_served(planner.cluster_state, &generation.model, &[]));
    }
    let have_answered = model
        .requests
        .iter()
        .filter(|request| request.tokens > 0)
        .map(|request| &request.id.node);
    let hold_blocks = model
        .servers
        .iter()
        .filter(|server| server.state.serves_now_or_soon())
        .map(|server| &server.id.node);
    let entry = have_answered
        .chain(hold_blocks)
        .find(|node| candidates.contains(node))
        .unwrap_or(&candidates[0]);
    Ok(AgentRequest {
        target: entry.clone(),
        action: Action::Generate(generation.into()),
    })
}

/// The failure for a model with no server on the `named` nodes, or if none is named, on any.
pub fn not_served(cluster_state: &ClusterState, model: &ModelName, named: &[NodeName]) -> Failure {
    let place = if named.is_empty() {
        "any node that is up".to_owned()
    } else {
        list(named)
    };
    let failure = FailureKind::Failed.because(format!("{model} is not served on {place}"));
    match cluster_state.models() {
        models if models.iter().all(|other| other.name == model) => {
            failure.hint("see `zwerm serve status`, and `zwerm serve start`")
        }
        models => failure.hint(format!(
            "the models are {}",
            list(models.iter().map(|other| other.name))
        )),
    }
}

/// The model's servers on the requests' nodes, leaving out nodes that are down.
pub fn servers_on(
    cluster_state: &ClusterState,
    model: &ModelName,
    requests: &[AgentRequest],
) -> Vec<Server> {
    let is_live = |server: &Server| cluster_state.live().any(|node| node.name == *server.node());
    let is_target = |server: &Server| {
        requests
            .iter()
            .any(|request| request.target == server.id.node)
    };
    let mut servers = cluster_state.model(model).servers;
    servers.retain(|server| is_live(server) && is_target(server));
    servers
}

/// What a command is still waiting for, as its progress bar shows it.
pub struct Pending {
    text: String,
    progress: Option<Progress>,
}

impl Pending {
    pub fn text(text: String) -> Self {
        Self {
            text,
            progress: None,
        }
    }

    /// A server that is loading or moving.
    pub fn of(server: &Server) -> Self {
        Self {
            text: format!("{}: {}", server.label(), server.text),
            progress: server.progress,
        }
    }
}

/// Shows progress until `pending` returns `None`. There is no time limit here, since the agents put
/// their own limit on everything that a caller waits for.
pub async fn await_servers(
    session: &mut Session,
    pending: impl Fn(&ClusterState) -> Option<Pending>,
) -> Result<(), Failure> {
    let bar = output::progress_bar();
    while let Some(Pending { text, progress }) = pending(&session.cluster_state) {
        let done = progress.map(|progress| progress.percent() as f64 / 100.0);
        output::show_progress(&bar, done, &text);
        session.next_cluster_state().await?;
    }
    bar.finish_and_clear();
    Ok(())
}

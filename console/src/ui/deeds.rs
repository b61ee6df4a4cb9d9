//! The keys that command the cluster.

use zwerm_core::cluster::{NodeName, RunName, count, list};
use zwerm_proto::command::{NodeDeed, ServeDeed};
use zwerm_proto::store::StoreDeed;
use zwerm_proto::{Failure, FailureKind};

use super::model::{Model, Overlay, Tab};
use super::theme::Tone;
use super::update::{Effect, tell};
use crate::heat::Kind;
use crate::orders::{Operation, Order, Selection, find_node};
use crate::show;

type Outcome = Result<Effect, Failure>;

fn cannot(text: &str) -> Failure {
    FailureKind::Failed.because(text)
}

/// It is sent at once, and its line for a shell is shown.
pub fn send(model: &mut Model, operation: Operation) -> Outcome {
    let orders = operation.orders(model.live_cluster_state()?, model.reach)?;
    tell(model, Tone::Busy, &operation.to_string());
    Ok(Effect::Send(orders))
}

/// Its targets are fixed now, and it is sent after a yes.
pub fn ask(
    model: &mut Model,
    operation: Operation,
    question: impl FnOnce(&[Order]) -> Vec<String>,
) -> Outcome {
    let orders = operation.orders(model.live_cluster_state()?, model.reach)?;
    model.open(Overlay::Confirm {
        question: question(&orders),
        operation: operation.into(),
        orders,
    });
    Ok(Effect::None)
}

pub fn targets(orders: &[Order]) -> String {
    list(orders.iter().map(|order| &order.target.name))
}

fn shown_run(model: &Model) -> Option<RunName> {
    let shows_runs = matches!(
        model.tab,
        Tab::Overview | Tab::Steps | Tab::Training | Tab::Graph
    );
    model.selected_run().filter(|_| shows_runs)
}

pub fn trigger(model: &mut Model) -> Outcome {
    let run = model.run_to_trigger();
    let run = run.ok_or_else(|| cannot("select a run that is waiting for its trigger"))?;
    send(model, Operation::Trigger(Selection::Run(run)))
}

pub fn cancel(model: &mut Model) -> Outcome {
    let run =
        shown_run(model).ok_or_else(|| cannot("select a run in Overview, or a step in Steps"))?;
    let which = match model.tab {
        Tab::Steps => {
            let step = model.selected_member().and_then(|member| member.step());
            let step = step.ok_or_else(|| cannot("that member has no step under way"))?;
            Selection::Steps(vec![step.id.clone()])
        }
        _ => Selection::Run(run.clone()),
    };
    ask(model, Operation::Cancel(which), |orders| {
        let steps = count(orders.len(), "step");
        vec![format!(
            "Cancel {steps} of run {run}, on {}?",
            targets(orders)
        )]
    })
}

pub fn average(model: &mut Model) -> Outcome {
    match shown_run(model) {
        Some(run) => send(model, Operation::Request(run)),
        None => probe(model),
    }
}

pub fn probe(model: &mut Model) -> Outcome {
    let (_, probe) = Operation::usual_probe(model.next_nonce());
    send(model, probe)
}

pub fn probe_links(model: &mut Model) -> Outcome {
    model.lens.kind = Kind::Links;
    send(model, Operation::ProbeLinks(Vec::new()))
}

pub fn rebalance(model: &mut Model) -> Outcome {
    let name = model
        .served
        .clone()
        .ok_or_else(|| cannot("no model is served"))?;
    send(
        model,
        Operation::Serve(ServeDeed::Rebalance { model: name }, Vec::new()),
    )
}

pub fn reset_store(model: &mut Model) -> Outcome {
    let cluster_state = model.live_cluster_state()?;
    let store = model
        .shelf
        .store
        .as_ref()
        .and_then(|name| cluster_state.store(name));
    let store = store.ok_or_else(|| cannot("no store is open"))?;
    let deed = StoreDeed::Reset {
        name: store.record.spec.name.clone(),
        id: store.record.id,
    };
    let question = format!("This will {}.", show::store_deed(&deed, &store));
    ask(model, Operation::Store(deed), |_| vec![question])
}

pub fn drain_or_resume(model: &mut Model) -> Outcome {
    let name = model.node.clone().ok_or_else(|| cannot("select a node"))?;
    let cluster_state = model.live_cluster_state()?;
    if cluster_state.drains.contains_key(&name) {
        let question = format!("Have {name} take work again?");
        return ask(model, Operation::Node(NodeDeed::Resume, name), |_| {
            vec![question]
        });
    }
    let costs = cluster_state.cost_of_draining(find_node(cluster_state, &name)?);
    let costs = costs
        .iter()
        .take(8)
        .map(|cost| format!("  {}", show::cost(cost)));
    let question = [format!("Drain {name}?")]
        .into_iter()
        .chain(costs)
        .collect();
    ask(model, Operation::Node(NodeDeed::Drain, name), |_| question)
}

pub fn forget(model: &mut Model) -> Outcome {
    let name = model.node.clone().ok_or_else(|| cannot("select a node"))?;
    let question = format!("Remove {name} from the cluster?");
    ask(model, Operation::Node(NodeDeed::Forget, name), |_| {
        vec![question]
    })
}

/// In Nodes the one that is selected, and elsewhere the last that is up.
pub fn kill(model: &mut Model) -> Outcome {
    let absence = model
        .absence
        .ok_or_else(|| cannot("K kills a node only in `zwerm demo`"))?;
    let is_meant = |name: &NodeName| model.tab != Tab::Nodes || model.node.as_ref() == Some(name);
    let up = model
        .live_cluster_state()?
        .up()
        .map(|node| node.name.clone());
    let node = up.filter(is_meant).last();
    let node = node.ok_or_else(|| cannot("select a node that is up"))?;
    let text = format!("{node} is killed, and will be started again in {absence}");
    tell(model, Tone::Warning, &text);
    Ok(Effect::Kill(node))
}

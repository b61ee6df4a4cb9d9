//! Setting aside the work that this agent runs itself while it is drained, and taking it up again.
//! Trainers are sent away by the socket that they came in by.

use std::sync::Arc;

use zwerm_core::cluster::Level;
use zwerm_proto::command::{Action, ServeDeed};
use zwerm_proto::data::Task;
use zwerm_proto::{Failure, FailureKind};

use crate::agent::Agent;

pub async fn follow_orders(agent: Arc<Agent>) {
    let (mut drained, mut was_drained) = (agent.cluster.drained(), false);
    loop {
        let (agent, is_drained) = (agent.clone(), *drained.borrow_and_update());
        if std::mem::replace(&mut was_drained, is_drained) != is_drained {
            let (kind, state) = match is_drained {
                true => ("drained", "is drained: it finishes what is under way"),
                false => ("resumed", "takes work again"),
            };
            let text = format!("{} {state}", agent.cluster.node.name);
            agent.cluster.events.log(Level::Info, kind, text);
        }
        if is_drained {
            agent.training.builtins.set_aside();
            agent.serving.set_aside();
        } else {
            agent.training.builtins.until_set_aside().await;
            // Starting looks at paths, and a mount may hang.
            (tokio::task::spawn_blocking(move || take_up(&agent)).await).ok();
        }
        drained.changed().await.ok();
    }
}

fn take_up(agent: &Agent) {
    let failures = agent.training.builtins.take_up().into_iter();
    for failure in failures.chain(agent.serving.take_up()) {
        let text =
            format!("work from before the drain or the restart cannot be taken up: {failure}");
        agent
            .cluster
            .events
            .log(Level::Error, "resume_failed", text);
    }
}

/// A scatter is let through, since it is how data leaves a node.
pub fn check_admits(agent: &Agent, action: &Action) -> Result<(), Failure> {
    let is_new_work = match action {
        Action::Data(job) => !matches!(job.task, Task::Scatter(_)),
        Action::Serve { deed } => matches!(deed, ServeDeed::Start(_)),
        Action::Allreduce(_) | Action::StartTraining(_) => true,
        _ => false,
    };
    match agent.cluster.check_undrained() {
        Err(failure) if is_new_work => Err(Failure {
            kind: FailureKind::Failed,
            ..failure
        }),
        _ => Ok(()),
    }
}

//! Operators' commands about graphs, and about sharing's own steps and members.

use std::sync::Arc;

use zwerm_core::cluster::{MemberId, MemberName, RunName, StepId};
use zwerm_proto::FailureKind;
use zwerm_proto::command::Action;

use super::{SharingService, to_failure};
use crate::services::framework::{Caller, Handler};

/// Chooses how a sharing command runs. `None` if it is not about a graph, or one of sharing's
/// members or steps: averaging has the same commands for its own.
pub fn handler(service: Arc<SharingService>, action: Action, caller: Caller) -> Option<Handler> {
    let failed = |text: String| Err(FailureKind::Failed.because(text));
    Some(match action {
        Action::SetGraph { run, topology } => {
            Handler::blocking(move || service.graphs.set(&run, topology, &caller.name))
                .beyond_this_node("and a graph is the whole cluster's".to_owned())
        }
        Action::RequestAverage { member } if service.has_member(&member) => {
            Handler::immediate(move || {
                let name = service
                    .drive_machine(|machine, now| machine.request(now, &member))
                    .map_err(to_failure)?;
                Ok(format!("asked {name} to mix at its next safe point"))
            })
        }
        Action::CancelStep { step, .. } if service.has_step(&step) => {
            Handler::immediate(move || {
                match service.drive_machine(|machine, now| machine.cancel(now, &step, &caller.name))
                {
                    Ok(true) => Ok(format!("cancelled step {step}")),
                    _ => failed(format!("it is too late to cancel step {step}")),
                }
            })
        }
        Action::TriggerStep { step } | Action::SetStep { step, .. } if service.has_step(&step) => {
            Handler::immediate(move || {
                failed(format!(
                    "step {step} mixes with its neighbours, and has no trigger, weight or schedule"
                ))
            })
        }
        Action::Evict { run, member: name } => {
            let (member, step) = service.find_member(&run, &name)?;
            Handler::immediate(move || {
                service.drive_machine(|machine, now| {
                    if let Some(step) = step {
                        machine.cancel(now, &step, &caller.name).ok();
                    }
                    // An evicted member is treated as a frozen one.
                    let is_frozen = true;
                    machine.trainer_frozen(now, &member, is_frozen);
                });
                Ok(service.round_log.evicted((&run, &name), &caller.name))
            })
        }
        _ => return None,
    })
}

impl SharingService {
    fn has_member(&self, member: &MemberId) -> bool {
        self.state.lock().local_members.contains_key(member)
    }

    fn has_step(&self, step: &StepId) -> bool {
        let local_members = &self.state.lock().local_members;
        local_members
            .values()
            .any(|local_member| local_member.step.as_ref() == Some(step))
    }

    /// The id of that member, and its step if one is under way.
    fn find_member(&self, run: &RunName, name: &MemberName) -> Option<(MemberId, Option<StepId>)> {
        let local_members = &self.state.lock().local_members;
        let (id, local_member) = local_members
            .iter()
            .find(|(_, each)| each.run == *run && each.name == *name)?;
        Some((id.clone(), local_member.step.clone()))
    }
}

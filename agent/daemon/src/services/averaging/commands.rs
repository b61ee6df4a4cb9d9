//! Operators' commands about averaging's steps and members.

use std::sync::Arc;

use zwerm_core::averaging::{CancelScope, StepChange};
use zwerm_core::cluster::{MemberName, RunName, StepId};
use zwerm_proto::FailureKind;
use zwerm_proto::command::{Action, CommandResult};

use super::AveragingService;
use crate::services::framework::{Caller, Handler};

/// Chooses how an averaging command runs. `None` if the command is not about averaging.
pub fn handler(service: Arc<AveragingService>, action: Action, caller: Caller) -> Option<Handler> {
    Some(match action {
        Action::TriggerStep { step } => Handler::immediate(move || {
            let brings_tensors = false;
            service.apply_request(|machine, now| machine.trigger(now, &step, brings_tensors))?;
            Ok(format!("triggered step {step}"))
        }),
        Action::CancelStep { step, scope } => {
            // A user of the local socket may not cancel the steps of other nodes.
            let scope = if caller.signed.is_some() {
                scope
            } else {
                CancelScope::Step
            };
            Handler::immediate(move || cancel(&service, &step, scope, &caller.name))
        }
        Action::SetStep { step, change } => {
            Handler::immediate(move || set(&service, &step, change))
        }
        Action::RequestAverage { member } => Handler::immediate(move || {
            let status = service.apply_request(|machine, now| {
                machine.request(now, &member)?;
                machine.member(now, &member)
            })?;
            Ok(format!(
                "asked {} to average at its next safe point",
                status.name
            ))
        }),
        Action::Evict { run, member } => {
            let is_elsewhere = member.node() != service.cluster.node.name;
            let beyond = is_elsewhere.then(|| format!("not {}", member.node()));
            Handler::immediate(move || evict(&service, &run, &member, &caller.name))
                .beyond_this_node(beyond)
        }
        _ => return None,
    })
}

fn cancel(
    service: &AveragingService,
    step: &StepId,
    scope: CancelScope,
    by: &str,
) -> CommandResult {
    match service.apply_request(|machine, now| machine.cancel(now, step, scope, by))? {
        true => Ok(format!("cancelled step {step}")),
        false => Err(FailureKind::Failed.because(format!("it is too late to cancel step {step}"))),
    }
}

fn set(service: &AveragingService, step: &StepId, change: StepChange) -> CommandResult {
    let status = service.apply_request(|machine, now| {
        machine.change(now, step, change)?;
        machine.step(now, step)
    })?;
    let warnings = status
        .warnings
        .iter()
        .map(|warning| format!("; warning: {warning}"));
    Ok(format!(
        "changed step {step}{}",
        warnings.collect::<String>()
    ))
}

/// Lets a run go on without a member. How depends on where the member is: here, on another node, or
/// gone.
fn evict(
    service: &AveragingService,
    run: &RunName,
    member: &MemberName,
    by: &str,
) -> CommandResult {
    let failed = |text: String| Err(FailureKind::Failed.because(text));
    if stop_waiting_for(service, run, member, by) {
        let answer = service.round_log.evicted((run, member), by);
        service.drive_machine(|machine, now| {
            if machine.holds_proxy(run, member) {
                machine.dismiss(now, run, member);
            }
        });
        Ok(answer)
    } else if member.node() != service.cluster.node.name {
        match service.drive_machine(|machine, now| machine.dismiss(now, run, member)) {
            true => Ok(format!("run {run} goes on without {member}")),
            false => failed(format!("{member} was not in the last round of run {run}")),
        }
    } else if service.round_log.accept_loss((run, member)) {
        Ok(format!("run {run} no longer misses {member}"))
    } else {
        failed(format!("run {run} has no member {member}"))
    }
}

/// Has the run go on without that member until it steps again. Returns whether it is attached here.
fn stop_waiting_for(
    service: &AveragingService,
    run: &RunName,
    name: &MemberName,
    by: &str,
) -> bool {
    let evicted = service.apply_request(|machine, now| {
        let mut members = machine.infos().into_iter();
        let Some(member) = members.find(|member| member.run == *run && member.name == *name) else {
            return Ok(false);
        };
        // A step that has no tensors yet is not cancelled, and goes on if they come.
        let step = machine.member(now, &member.id)?.step;
        if let Some(step) = step.filter(|step| step.loaded) {
            machine.cancel(now, &step.id, CancelScope::Step, by)?;
        }
        // An evicted member is treated as a frozen one.
        let is_frozen = true;
        machine.trainer_frozen(now, &member.id, is_frozen);
        Ok(true)
    });
    evicted.unwrap_or(false)
}

//! Puts each symptom under its cause, so that one cause is reported once.
//!
//! Start at [`fold`].

use super::FindingKind::{self, *};
use super::{Finding, Severity};

/// The most findings that are considered as causes.
const MAX_CAUSES: usize = 64;

fn is_wait(kind: FindingKind) -> bool {
    matches!(
        kind,
        NoQuorum | LongWait | Retrying | RequestWaiting | StoreWait | JobStalled
    )
}

/// Whether a finding of the kind `cause` can bring about a finding of the kind `effect`.
fn can_cause(cause: FindingKind, effect: FindingKind) -> bool {
    let of_absence = is_wait(effect)
        || matches!(
            effect,
            GraphSplit | VertexVacant | EdgeOneSided | BlocksMissing | StepFailed
        );
    match cause {
        NodeDown | NodeSuspect | NodeFlapping | LinkCut => {
            of_absence
                || matches!(
                    effect,
                    GangIncomplete | LinkCut | StoreUnavailable | SlowLink | MemberBehind
                )
        }
        GpuFault => {
            matches!(effect, GpuUnusable | WorkerFailed | ServerFailed | LongWait)
                || matches!(effect, RunVanished | TrainerGone | BlocksMissing)
                || matches!(effect, TrainerHung | TaskFailed | TaskRestarted)
        }
        DiskHung => matches!(effect, JobStalled | StoreUnavailable),
        DiskFull => matches!(effect, StoreUnavailable | StateUnsaved | CheckpointFailed),
        DescriptorsLow => matches!(effect, StoreUnavailable | StoreRefused),
        TrainerFrozen | TrainerHung => of_absence && !matches!(effect, BlocksMissing | StepFailed),
        TaskFailed | TaskRestarted => matches!(effect, RunVanished | TrainerGone | VertexVacant),
        NotFinite | StepFailed | WorkerFailed => {
            matches!(effect, RunVanished | TrainerGone | VertexVacant)
                || (cause == NotFinite && effect == GraphSplit)
        }
        ServerFailed => matches!(effect, BlocksMissing | RequestWaiting),
        GpuThrottled => effect == SlowCompute,
        _ => false,
    }
}

/// Whether `effect` is a symptom of `cause`: their kinds fit, and they concern the same run and
/// nodes.
fn explains(cause: &Finding, effect: &Finding) -> bool {
    let shares_run = cause.run.is_none() || effect.run.is_none() || cause.run == effect.run;
    let is_blamed = |node| cause.nodes.contains(node);
    let has_its_nodes = match (cause.kind, effect.kind) {
        // These effects name the node that suffers as well as the node at fault.
        (NodeDown | NodeSuspect, LinkCut | EdgeOneSided | BlocksMissing) => {
            effect.nodes.iter().any(is_blamed)
        }
        // One member's fault raises an exception in every trainer of the run.
        (StepFailed, RunVanished) => effect.nodes.iter().any(is_blamed),
        // A task explains only the run that it has lost a trainer of.
        (TaskFailed | TaskRestarted, _) if cause.run != effect.run => false,
        (DiskFull | DiskHung, StoreUnavailable) if !effect.id.ends_with(":home") => false,
        // A cut link does not explain these: the fault may lie in the node's own process.
        (LinkCut, LongWait | StepFailed | StoreWait | BlocksMissing) => false,
        _ => !effect.nodes.is_empty() && effect.nodes.iter().all(is_blamed),
    };
    // A hole in a model explains that model's waiting or failing requests, whichever node they
    // name.
    let model = match effect.kind {
        RequestWaiting => effect.id.strip_prefix("requests:"),
        RequestsFailing => effect.id.strip_prefix("failing:"),
        _ => None,
    };
    let is_starved = model.is_some() && cause.id.strip_prefix("blocks:") == model;
    let is_symptom = can_cause(cause.kind, effect.kind) && shares_run && has_its_nodes;
    is_starved || is_symptom
}

/// Moves each symptom into the `effects` of the finding that explains it, and returns the remaining
/// findings.
///
/// Sorting by kind puts causes before their symptoms, so one pass is enough. A cause then takes on
/// the severity of its gravest effect, if that is graver than its own.
pub(super) fn fold(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by_key(|finding| finding.kind);
    let mut causes: Vec<Finding> = Vec::new();
    for finding in findings {
        let is_cause = |cause: &&mut Finding| {
            explains(cause, &finding) || cause.effects.iter().any(|own| explains(own, &finding))
        };
        match causes.iter_mut().take(MAX_CAUSES).find(is_cause) {
            Some(cause) => cause.effects.push(finding),
            None => causes.push(finding),
        }
    }
    for cause in &mut causes {
        cause.effects.sort_by_key(|effect| effect.severity);
        if let Some(gravest) = cause.effects.first() {
            cause.severity = cause.severity.min(gravest.severity);
            if gravest.severity == Severity::Grave {
                cause.text += &format!("; so {}", gravest.text);
            } else if gravest.kind == RunVanished {
                cause.text += &format!("; and {}", gravest.text);
            }
        }
    }
    causes
}

//! Tasks and their output as text.

use zwerm_core::cluster::redact;
use zwerm_core::diagnosis::TaskPart;
use zwerm_core::tasks::TaskState;

use super::values::or_dash;

pub const TASK_COLUMNS: [&str; 8] = [
    "TASK", "NODE", "STATE", "FOR", "PID", "RESTARTS", "GPUS", "DETAILS",
];

pub fn task_row(part: &TaskPart) -> [String; TASK_COLUMNS.len()] {
    let status = part.status;
    let is_unknown = part.is_lost() && !status.state.has_ended();
    let gpus: Vec<_> = status.gpus.iter().map(u32::to_string).collect();
    let details = match (&status.last_crash, &status.waiting_for) {
        _ if is_unknown => format!("its node is down; it was {}", status.state.as_str()),
        (Some(crash), _) if status.state == TaskState::Failed => crash.cause.clone(),
        (_, Some(what)) => format!("waits for {what}"),
        _ => status.command.clone(),
    };
    [
        status.name.to_string(),
        part.node.name.to_string(),
        if is_unknown {
            "?"
        } else {
            status.state.as_str()
        }
        .to_owned(),
        or_dash((!is_unknown).then(|| part.age())),
        or_dash(status.pid.filter(|_| !is_unknown)),
        status.restarts.to_string(),
        or_dash((!gpus.is_empty()).then(|| gpus.join(","))),
        details,
    ]
}

/// A line of a task's output, at its full length, without zwerm's own secrets.
pub fn task_line(line: &str) -> String {
    redact(line).into_owned()
}

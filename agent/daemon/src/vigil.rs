//! Keeping an eye on a trainer's process. A stopped one is given as long as a silent node.

use zwerm_core::cluster::{Duration, Level, MemberName, Moment, RunName};
use zwerm_local::{Condition, Process};

use crate::clock;
use crate::cluster::Cluster;
use crate::logbook::Timekeeper;

pub const TRAINER_GONE: &str = "left: its trainer is gone";
pub const TRAINER_CLOSED: &str = "was closed by its trainer";
pub const DRAINED: &str = "left: its node is drained";
pub const AGENT_STOPPED: &str = "left: its agent was stopped";
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Tells `judge` at each look whether the trainer is frozen, as which one that is evicted counts
/// too. Returns when it is gone.
pub async fn keep(
    (cluster, timekeeper): (&Cluster, &Timekeeper),
    (run, name): (&RunName, &MemberName),
    mut process: Process,
    judge: impl Fn(bool),
) {
    let (mut ran, mut frozen): (Moment, _) = (clock::now(), false);
    loop {
        clock::sleep(LOOK_EVERY).await;
        match process.condition() {
            Condition::Gone => return,
            Condition::Running => ran = clock::now(),
            Condition::Stopped => {}
        }
        let was_frozen = frozen;
        frozen = clock::now() - ran >= cluster.down_after();
        judge(frozen || timekeeper.is_evicted((run, name)));
        let (level, kind, news) = match frozen {
            _ if frozen == was_frozen => continue,
            true => (
                Level::Warning,
                "member_lost",
                "was lost: its trainer is frozen",
            ),
            false => (
                Level::Info,
                "member_back",
                "is back: its trainer runs again",
            ),
        };
        cluster
            .events
            .log(level, kind, format!("run {run}: {name} {news}"));
    }
}

//! Watches a trainer's process, so that its run does not wait for a trainer that is frozen or gone.

use zwerm_core::cluster::{Duration, Level, MemberName, RunName};
use zwerm_local::Process;

use super::round_log::RoundLog;
use crate::cluster::Cluster;
use crate::node::clock;
use crate::node::supervisor::{FreezeDetector, Liveness};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Returns when the process is gone. Until then, it tells `set_frozen` at each check whether the
/// member is frozen or evicted. A stopped process counts as frozen after `net.down_after`.
pub async fn watch_trainer(
    cluster: &Cluster,
    round_log: &RoundLog,
    (run, member): (&RunName, &MemberName),
    process: Process,
    set_frozen: impl Fn(bool),
) {
    let mut detector = FreezeDetector::new(process, cluster.health.down_after());
    let mut was_frozen = false;
    loop {
        clock::sleep(CHECK_INTERVAL).await;
        let is_frozen = match detector.check() {
            Liveness::Gone => return,
            liveness => liveness == Liveness::Frozen,
        };
        set_frozen(is_frozen || round_log.is_evicted((run, member)));
        if is_frozen != was_frozen {
            let (level, kind, news) = match is_frozen {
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
                .log(level, kind, format!("run {run}: {member} {news}"));
            was_frozen = is_frozen;
        }
    }
}

//! The training service. It keeps checkpoints and loss curves, runs the built-in trainer, and
//! carries a snapshot of a run's state from a member that has it (the *donor*) to one that lacks it
//! (the *joiner*).
//!
//! Start at `trainer`, which answers the trainers' requests. The averaging service runs the rounds,
//! and decides who must catch up, and from whom. A snapshot is opaque bytes to the agent.

mod builtin;
mod checkpoints;
mod commands;
mod curves;
mod donor;
mod fetch;
mod service;
mod trainer;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use zwerm_core::averaging::MemberInfo;
use zwerm_core::cluster::MemberId;
use zwerm_core::training::Loading;
use zwerm_local::Snapshot;
use zwerm_proto::peer::StateRequest;

use self::builtin::Builtins;
use self::checkpoints::Checkpoints;
use self::curves::Curves;
use self::fetch::Fetch;
use super::framework::handles::RunTracker;
use super::framework::{Context, RoundLog};
use crate::cluster::Cluster;
use crate::node::supervisor::Workers;

pub struct TrainingService {
    cluster: Arc<Cluster>,
    runs: Arc<dyn RunTracker>,
    round_log: Arc<RoundLog>,
    workers: Arc<Workers>,
    bulk_runtime: Handle,
    builtins: Arc<Builtins>,
    checkpoints: Arc<Checkpoints>,
    curves: Arc<Curves>,
    members: Mutex<HashMap<MemberId, MemberState>>,
    /// Wakes the joiners' requests that wait for a snapshot.
    snapshot_offered: Notify,
}

/// What is kept for one training member of this agent.
#[derive(Default)]
struct MemberState {
    /// A snapshot of the state that the member last declared.
    snapshot: Option<Arc<Snapshot>>,
    /// Snapshots of its earlier states. An entry dies when no joiner reads it any more.
    outdated_snapshots: Vec<Weak<Snapshot>>,
    /// The joiners that wait for a snapshot. An entry dies when its joiner stops waiting.
    joiners: Vec<Weak<StateRequest>>,
    /// The member's own download, while it is catching up.
    fetch: Option<Fetch>,
}

pub fn start(context: &Context, runs: Arc<dyn RunTracker>) -> anyhow::Result<Arc<TrainingService>> {
    Ok(Arc::new(TrainingService {
        builtins: Builtins::load(context)?,
        checkpoints: Checkpoints::start(context, runs.clone())?,
        curves: Curves::load(&context.state_dir)?,
        cluster: context.cluster.clone(),
        runs,
        round_log: context.round_log.clone(),
        workers: context.workers.clone(),
        bulk_runtime: context.bulk_runtime.clone(),
        members: Mutex::default(),
        snapshot_offered: Notify::new(),
    }))
}

impl TrainingService {
    fn with_member<T>(&self, id: &MemberId, access: impl FnOnce(&mut MemberState) -> T) -> T {
        access(self.members.lock().entry(id.clone()).or_default())
    }

    /// Drops the state of members that have left. Returns the progress of the others' fetches.
    fn retain_members(&self, attached: &[MemberInfo]) -> Vec<Loading> {
        let members = &mut *self.members.lock();
        let before = members.len();
        members.retain(|id, _| attached.iter().any(|member| member.id == *id));
        if members.len() < before {
            self.curves.save_soon();
        }
        let fetches = members.values().filter_map(|member| member.fetch.as_ref());
        fetches.map(Fetch::progress).collect()
    }
}

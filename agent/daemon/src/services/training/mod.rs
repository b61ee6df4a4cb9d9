//! The training service. It keeps checkpoints and loss curves, runs the built-in trainer, and
//! carries a snapshot of a run's state from a member that has it (the *donor*) to one that lacks it
//! (the *joiner*).
//!
//! Averaging decides who must catch up, and from whom. Only trainers know what a snapshot holds.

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
    snapshot_offered: Notify,
}

/// What is kept for one training member of this agent.
#[derive(Default)]
struct MemberState {
    /// Of the state that it last declared.
    snapshot: Option<Arc<Snapshot>>,
    /// Each lasts as long as a joiner is still reading it.
    outdated_snapshots: Vec<Weak<Snapshot>>,
    /// Each lasts as long as that joiner waits for a snapshot.
    joiners: Vec<Weak<StateRequest>>,
    /// While it is a joiner itself.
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

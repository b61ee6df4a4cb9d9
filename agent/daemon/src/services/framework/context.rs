//! What a service is given when it starts. Each service keeps only the handles that it needs.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::round_log::RoundLog;
use crate::cluster::Cluster;
use crate::node::data_roots::DataRoots;
use crate::node::local_users::LocalUsers;
use crate::node::settings::Settings;
use crate::node::state::StateDir;
use crate::node::supervisor::Workers;

pub struct Context {
    pub settings: Settings,
    pub state_dir: Arc<StateDir>,
    pub data_roots: DataRoots,
    pub local_users: LocalUsers,
    pub workers: Arc<Workers>,
    pub cluster: Arc<Cluster>,
    pub round_log: Arc<RoundLog>,
    /// The runtime for encryption and for arithmetic on tensors.
    pub bulk_runtime: Handle,
}

impl Context {
    pub fn new(
        settings: Settings,
        state_dir: Arc<StateDir>,
        data_roots: DataRoots,
        cluster: Arc<Cluster>,
        bulk_runtime: Handle,
    ) -> Self {
        let node = cluster.node.name.clone();
        let workers = Workers::new(settings.worker.clone(), node, cluster.events.clone());
        Self {
            local_users: LocalUsers {
                group: settings.socket_group,
            },
            workers: Arc::new(workers),
            round_log: Arc::new(RoundLog::new(cluster.clone())),
            settings,
            state_dir,
            data_roots,
            cluster,
            bulk_runtime,
        }
    }
}

//! The ways into the agent: other agents, consoles, the local socket and the metrics endpoint.
//! Each passes its requests on to the cluster and the services.

mod cluster_state;
mod commands;
mod console;
mod local_socket;
mod metrics;
mod peers;
mod replays;

use std::sync::Arc;

use tokio::runtime::Handle;

use self::commands::Commands;
use crate::cluster::Cluster;
use crate::services::framework::{Context, Services};

/// The handles that all entry points share. Its methods are in the file of each entry point.
pub struct Api {
    cluster: Arc<Cluster>,
    services: Services,
    commands: Arc<Commands>,
    bulk_runtime: Handle,
}

impl Api {
    pub fn new(context: &Context, services: Services) -> Arc<Self> {
        Arc::new(Self {
            cluster: context.cluster.clone(),
            commands: Arc::new(Commands::new(context, services.clone())),
            services,
            bulk_runtime: context.bulk_runtime.clone(),
        })
    }
}

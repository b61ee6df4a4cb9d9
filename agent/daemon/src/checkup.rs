//! This agent's part in `zwerm doctor`.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join, join_all};
use tokio::runtime::Handle;
use zwerm_core::cluster::NodeName;
use zwerm_net::Route;
use zwerm_proto::checkup::{Checkup, Detour, Way};
use zwerm_proto::command::MAX_PROBED;
use zwerm_proto::console::Said;
use zwerm_proto::peer::Call;

use crate::agent::Agent;
use crate::cluster::Cluster;
use crate::stream::Stream;

const CALL_LIMIT: Duration = Duration::from_secs(3);

pub fn stream(agent: Arc<Agent>, peers: Vec<NodeName>) -> Stream {
    let wait = || "its peers and its worker".to_owned();
    Stream::spawn(&Handle::current(), 2, wait, async move |said| {
        let ways = (peers.into_iter().take(MAX_PROBED)).map(|to| way(&agent.cluster, to));
        let (ways, worker) = join(join_all(ways), agent.training.builtins.try_worker()).await;
        let checkup = Checkup { ways, worker };
        said.send(Said::Checkup { checkup }).await.ok();
        Ok(())
    })
}

async fn way(cluster: &Cluster, to: NodeName) -> Way {
    let (mut lanes, node) = (Vec::new(), &to);
    for address in cluster.addresses(node) {
        lanes.push(async move {
            let failure = cluster.endpoint.try_address(node, &address).await.err();
            (address, failure.map(|error| error.to_string()))
        });
    }
    let (reply, lanes) = join(cluster.call(node, Call::Ping, CALL_LIMIT), join_all(lanes)).await;
    let detour = match lanes.iter().all(|(_, failure)| failure.is_some()) {
        true => detour(cluster, node).await,
        false => None,
    };
    Way {
        detour,
        call_failure: reply.err().map(|error| error.to_string()),
        lanes,
        to,
    }
}

async fn detour(cluster: &Cluster, to: &NodeName) -> Option<Detour> {
    for route in cluster.routes(to).await {
        let detour = match &route {
            Route::Direct(_) => continue,
            Route::Back => Detour::Back,
            Route::Relayed(through) => Detour::Relayed {
                relay: through.relay.clone(),
            },
        };
        if cluster.endpoint.try_route(to, &route).await.is_ok() {
            return Some(detour);
        }
    }
    None
}

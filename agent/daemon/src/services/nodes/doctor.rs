//! This agent's part in `zwerm doctor`: it tests its connections to other nodes, and its worker.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join, join_all};
use tokio::runtime::Handle;
use zwerm_core::cluster::NodeName;
use zwerm_net::Route;
use zwerm_proto::command::MAX_PROBED;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::doctor::{Detour, DoctorReport, PathCheck};
use zwerm_proto::peer::Call;

use crate::cluster::{Cluster, Network};
use crate::node::supervisor::Workers;
use crate::services::framework::Stream;

const CALL_TIMEOUT: Duration = Duration::from_secs(3);

/// Tests the paths to `peers` and this node's worker, and streams one report of both.
pub fn examine(cluster: Arc<Cluster>, workers: Arc<Workers>, peers: Vec<NodeName>) -> Stream {
    let waiting_for = || "its peers and its worker".to_owned();
    let capacity = 2;
    Stream::spawn(
        &Handle::current(),
        capacity,
        waiting_for,
        async move |parts| {
            let peers = peers.into_iter().take(MAX_PROBED);
            let tests = join_all(peers.map(|peer| test_peer(&cluster.network, peer)));
            let (paths, worker) = join(tests, workers.probe()).await;
            cluster.announcements.announce_soon();
            let report = DoctorReport { paths, worker };
            parts.send(ReplyPart::Doctor { report }).await.ok();
            Ok(())
        },
    )
}

/// Tries a call, and a new lane to each of the peer's addresses. If no address works, it tries the
/// routes for nodes behind NAT.
async fn test_peer(network: &Network, to: NodeName) -> PathCheck {
    let peer = &to;
    let lanes = network
        .addresses(peer)
        .into_iter()
        .map(|address| async move {
            let failure = network.endpoint().try_address(peer, &address).await.err();
            (address, failure.map(|error| error.to_string()))
        });
    let (reply, lanes) = join(
        network.call(peer, Call::Ping, CALL_TIMEOUT),
        join_all(lanes),
    )
    .await;
    let detour = match lanes.iter().all(|(_, failure)| failure.is_some()) {
        true => working_detour(network, peer).await,
        false => None,
    };
    PathCheck {
        detour,
        call_failure: reply.err().map(|error| error.to_string()),
        lanes,
        to,
    }
}

/// The first route other than a direct one that reaches the peer.
async fn working_detour(network: &Network, peer: &NodeName) -> Option<Detour> {
    for route in network.routes(peer).await {
        let detour = match &route {
            Route::Direct(_) => continue,
            Route::DialBack => Detour::Back,
            Route::Relayed(through) => Detour::Relayed {
                relay: through.relay.clone(),
            },
        };
        if network.endpoint().try_route(peer, &route).await.is_ok() {
            return Some(detour);
        }
    }
    None
}

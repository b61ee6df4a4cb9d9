//! Dials the addresses that `zwerm up` has found for the other hosts, by way of the local socket.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use zwerm_proto::Failure;
use zwerm_proto::host::Dial;
use zwerm_proto::local::{Reply, Request};

use crate::cluster::Cluster;
use crate::services::framework::{LocalReply, LocalSession, unknown_request};

/// Further addresses are not dialled. The nodes that are met tell of the rest.
const MAX_ADDRESSES: usize = 128;

pub struct Introductions {
    pub cluster: Arc<Cluster>,
}

impl LocalSession for Introductions {
    fn handles(&self, request: &Request) -> bool {
        matches!(request, Request::Introduce { .. })
    }

    fn answer(
        &mut self,
        request: Request,
        _: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>> {
        let answering = async move {
            let Request::Introduce { addresses } = request else {
                return Err(unknown_request());
            };
            let dial = async |address: String| {
                let result = self.cluster.network.meet(&address).await;
                Dial { address, result }
            };
            let dials = join_all(addresses.into_iter().take(MAX_ADDRESSES).map(dial)).await;
            Ok(Reply::Introduced {
                listening: self.cluster.listening.to_string(),
                dials,
            }
            .into())
        };
        answering.boxed()
    }
}

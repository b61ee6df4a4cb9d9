//! A service's side of one connection to the local socket, which trainers and scripts use.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use zwerm_local::Snapshot;
use zwerm_proto::Failure;
use zwerm_proto::local::{Reply, Request};

/// One service's state for one connection. It is dropped when the connection closes.
pub trait LocalSession: Send {
    fn handles(&self, request: &Request) -> bool;

    /// Answers a request that it `handles`. `descriptors` came with the request.
    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>>;

    /// Returns when a drain has detached this session's member. The connection is then closed.
    fn drained(&mut self) -> BoxFuture<'_, ()> {
        std::future::pending().boxed()
    }
}

pub struct LocalReply {
    pub reply: Reply,
    /// A memory file whose descriptor goes with the reply.
    pub file: Option<Arc<Snapshot>>,
}

impl From<Reply> for LocalReply {
    fn from(reply: Reply) -> Self {
        Self { reply, file: None }
    }
}

pub fn unknown_request() -> Failure {
    Failure::usage("this agent does not know that request")
}

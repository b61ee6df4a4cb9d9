//! Answers a Python process that offers its stacks, or reports its exception.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use zwerm_proto::Failure;
use zwerm_proto::local::{Reply, Request};

use super::InspectionService;
use crate::services::framework::{LocalReply, LocalSession, unknown_request};

pub struct InspectionSession {
    pub service: Arc<InspectionService>,
    /// `None` for a process in a pid namespace that the agent cannot see into.
    pub pid: Option<i32>,
}

impl LocalSession for InspectionSession {
    fn handles(&self, request: &Request) -> bool {
        matches!(request, Request::Inspectable(_) | Request::Raised { .. })
    }

    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
    ) -> BoxFuture<'_, Result<LocalReply, Failure>> {
        let result = self.note(request, descriptors);
        ready(result.map(|()| Reply::Noted.into())).boxed()
    }
}

impl InspectionSession {
    fn note(&self, request: Request, descriptors: Vec<OwnedFd>) -> Result<(), Failure> {
        let InspectionService {
            processes,
            round_log,
            ..
        } = &*self.service;
        let pid = self
            .pid
            .ok_or_else(|| Failure::usage("the agent cannot see this process"))?;
        match request {
            Request::Inspectable(offer) => processes
                .add(pid, offer, descriptors)
                .map_err(Failure::usage),
            Request::Raised { exception } => {
                round_log
                    .trainers
                    .raised(processes.leader_of(pid), &exception);
                Ok(())
            }
            _ => Err(unknown_request()),
        }
    }
}

//! One connection to a node, for one request about a task after another.

use std::sync::Arc;
use std::time::Duration;

use zwerm_core::cluster::{NodeId, NodeName};
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::task::TaskAction;
use zwerm_proto::{Failure, FailureKind};

use crate::client::{Access, ReplyStream, Session, StreamRequest};
use crate::operation::AgentRequest;

/// How long one request may take. A stop takes 10 s if a process ignores SIGTERM.
const TIMEOUT: Duration = Duration::from_secs(300);
/// Files may take this long to leave the socket's buffer on a slow link, and no part comes meanwhile.
const UPLOAD_SILENCE_LIMIT: Duration = Duration::from_secs(120);

pub struct Channel {
    access: Arc<Access>,
    target: NodeId,
    address: Option<String>,
    replies: Option<ReplyStream>,
}

impl Channel {
    /// It connects with its first request.
    pub fn new(session: &Session, target: NodeId) -> Self {
        Self {
            access: session.connection.access.clone(),
            address: StreamRequest::address_of(&session.cluster_state, &target.name),
            target,
            replies: None,
        }
    }

    pub fn node(&self) -> &NodeName {
        &self.target.name
    }

    /// Sends a request, and returns the last part of its answer that holds something.
    pub async fn ask(&mut self, action: TaskAction) -> Result<Option<ReplyPart>, Failure> {
        let timed_out = format!("{} has not managed to {action} in {TIMEOUT:?}", self.node());
        let asking = tokio::time::timeout(TIMEOUT, self.exchange(action)).await;
        asking.unwrap_or_else(|_| Err(FailureKind::TimedOut.because(timed_out)))
    }

    pub fn unexpected(&self) -> Failure {
        FailureKind::Failed.because(format!("{} gave an answer to another request", self.node()))
    }

    async fn exchange(&mut self, action: TaskAction) -> Result<Option<ReplyPart>, Failure> {
        let is_large = matches!(
            action,
            TaskAction::Upload { .. } | TaskAction::Prepare(_) | TaskAction::Launch(_)
        );
        let request = AgentRequest {
            target: self.target.clone(),
            action: Action::Task { action },
        };
        let request = StreamRequest::command_at(self.address.clone(), request);
        let mut replies = match self.replies.take() {
            Some(replies) => replies.reuse(&self.access, request).await?,
            None => ReplyStream::open(&self.access, request).await?,
        };
        if is_large {
            replies.allow_silence_before_first_part(UPLOAD_SILENCE_LIMIT);
        }
        let mut answer = None;
        while let Some(part) = replies.next().await? {
            if !matches!(part, ReplyPart::Waiting { .. }) {
                answer = Some(part);
            }
        }
        self.replies = Some(replies);
        Ok(answer)
    }
}

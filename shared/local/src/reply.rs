//! How the Rust clients of the agent's socket wait for a reply, and report an unexpected reply.

use std::time::Duration;

use zwerm_proto::local::Reply;
use zwerm_proto::{Failure, FailureKind};

/// How long a client waits for a reply. An agent answers within seconds, unless it is frozen.
const REPLY_TIMEOUT: Duration = Duration::from_secs(15);

/// Waits for a reply. An error reply, a broken socket and a timeout all become a [`Failure`].
pub(crate) async fn await_reply(
    request: impl Future<Output = std::io::Result<Reply>>,
) -> Result<Reply, Failure> {
    match tokio::time::timeout(REPLY_TIMEOUT, request).await {
        Ok(Ok(Reply::Error(failure))) => Err(failure),
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(error)) => {
            Err(FailureKind::Unreachable.because(format!("the agent is gone: {error}")))
        }
        Err(_) => Err(FailureKind::Unreachable.because("the agent does not answer")),
    }
}

/// The failure for a reply of the wrong type.
pub(crate) fn unexpected(reply: &Reply) -> Failure {
    FailureKind::Failed.because(format!("the agent answered out of turn: {reply:?}"))
}

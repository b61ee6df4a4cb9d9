//! A connection as a command uses it: it sends requests and waits for their results, each time with
//! a time limit.
//!
//! A command gets one from `Session::begin`, chooses its targets with `planner`, and sends with
//! `send_all`.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use zwerm_core::cluster::NodeName;
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::CommandResult;
use zwerm_proto::console::Request;
use zwerm_proto::{Failure, FailureKind};

use super::connection::{Connection, Incoming, Subscription};
use super::reply_stream::{ReplyStream, StreamRequest};
use crate::operation::{AgentRequest, Planner};

/// How long a command waits for a result, or looks for another agent after losing its own.
const TIMEOUT: Duration = Duration::from_secs(20);

/// A connection, with the latest cluster state that it has received.
pub struct Session {
    pub connection: Connection,
    /// Changes only in [`Self::next_cluster_state`] and [`Self::refresh`].
    pub cluster_state: ClusterState,
}

impl Session {
    /// Waits for the first cluster state. Fails if no agent answers.
    pub async fn begin(mut connection: Connection) -> Result<Self, Failure> {
        loop {
            match connection.next().await {
                Incoming::ClusterState(cluster_state) => {
                    return Ok(Self {
                        connection,
                        cluster_state,
                    });
                }
                Incoming::Lost(_) if connection.is_reused => connection.is_reused = false,
                Incoming::Lost(failure) => return Err(failure),
                _ => {}
            }
        }
    }

    /// Waits for the next update of `self.cluster_state`, which comes at least twice a second.
    pub async fn next_cluster_state(&mut self) -> Result<(), Failure> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            match self.connection.next().await {
                Incoming::ClusterState(cluster_state) => {
                    self.cluster_state = cluster_state;
                    return Ok(());
                }
                Incoming::Lost(failure) if Instant::now() > deadline => return Err(failure),
                _ => {}
            }
        }
    }

    /// Fetches a fresh state, which shows the effects of all requests so far.
    pub async fn refresh(&mut self) -> Result<(), Failure> {
        *self = Self::begin(self.connection.resubscribe(Subscription::StateOnly)).await?;
        Ok(())
    }

    /// Returns a planner for requests that change something. Fails if this console may not send
    /// any.
    pub fn planner(&self) -> Result<Planner<'_>, Failure> {
        Planner::for_change(&self.cluster_state, self.connection.permission)
    }

    /// Returns a planner for requests that only read.
    pub fn query_planner(&self) -> Result<Planner<'_>, Failure> {
        Planner::for_query(&self.cluster_state, self.connection.permission)
    }

    /// Sends all the requests at once, and returns a result for each.
    pub async fn send_each(
        &mut self,
        requests: &[AgentRequest],
    ) -> Result<Vec<CommandResult>, Failure> {
        let ids = requests
            .iter()
            .map(|request| self.connection.send(request.clone()))
            .collect::<Result<Vec<_>, _>>()?;
        let mut results = vec![None; ids.len()];
        let deadline = Instant::now() + TIMEOUT;
        while results.contains(&None)
            && let Ok(incoming) = timeout_at(deadline, self.connection.next()).await
        {
            if let Incoming::Result(id, result) = incoming
                && let Some(index) = ids.iter().position(|sent| *sent == id)
            {
                results[index] = Some(result);
            }
        }
        let unanswered = |AgentRequest { target, action }: &AgentRequest| {
            let text = format!("{} did not say whether it would {action}", target.name);
            Err(FailureKind::TimedOut.because(text))
        };
        Ok(results
            .into_iter()
            .zip(requests)
            .map(|(result, request)| result.unwrap_or_else(|| unanswered(request)))
            .collect())
    }

    /// As [`Self::send_each`], but fails if any request does. Returns what each agent answered.
    pub async fn send_all(&mut self, requests: &[AgentRequest]) -> Result<Vec<String>, Failure> {
        let results = self.send_each(requests).await?;
        combine_failures(results.iter().filter_map(|result| result.clone().err()))?;
        Ok(results.into_iter().flatten().collect())
    }

    /// Sends a command whose reply comes in parts.
    pub async fn stream(&self, request: AgentRequest) -> Result<ReplyStream, Failure> {
        let request = StreamRequest::command(&self.cluster_state, request);
        ReplyStream::open(&self.connection.access, request).await
    }

    /// As [`Self::stream`], for a request that a viewer may send too.
    pub async fn stream_unsigned(
        &self,
        node: &NodeName,
        request: Request,
    ) -> Result<ReplyStream, Failure> {
        let request = StreamRequest::unsigned(&self.cluster_state, node, request);
        ReplyStream::open(&self.connection.access, request).await
    }
}

/// Merges failures into a single failure that names each distinct cause once. `Ok` if there are
/// none.
pub fn combine_failures(failures: impl IntoIterator<Item = Failure>) -> Result<(), Failure> {
    let combined = failures.into_iter().reduce(|mut all, next| {
        if !all.message.contains(&next.message) {
            all.message += &format!("; {}", next.message);
        }
        all
    });
    combined.map_or(Ok(()), Err)
}

//! A command whose answer comes in parts. It has a connection of its own, so dropping it ends the work.

use std::time::{Duration, Instant};

use tokio::io::BufReader;
use tokio::time::timeout;
use zwerm_core::cluster::NodeName;
use zwerm_core::diagnosis::ClusterState;
use zwerm_net::dial_as_console;
use zwerm_proto::console::{LogLevel, Request, Said, Update};
use zwerm_proto::data::Answer;
use zwerm_proto::frame::Encoding;
use zwerm_proto::{Failure, FailureKind};

use crate::context::Access;
use crate::link::{self, Connected};
use crate::orders::Order;
use crate::output;

/// The agent says something every second.
const SILENCE: Duration = Duration::from_secs(10);
/// For the answer to a question about data.
const DISK_LIMIT: Duration = Duration::from_secs(120);
/// After this, the target is reached through another agent.
const DIRECT_LIMIT: Duration = Duration::from_secs(1);

pub struct Stream {
    connection: BufReader<Box<dyn Connected>>,
    encoding: Encoding,
    target: NodeName,
}

/// What to ask, of which node, and where that can be dialled.
#[derive(Debug, PartialEq)]
pub struct Question {
    pub node: NodeName,
    pub about: About,
    addresses: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum About {
    Order(Box<Order>),
    Logs { level: LogLevel, follow: bool },
    Holders,
    PastRuns,
}

impl Question {
    pub fn order(cluster_state: &ClusterState, order: Order) -> Self {
        Self::new(
            cluster_state,
            &order.target.name.clone(),
            About::Order(order.into()),
        )
    }

    pub fn logs(
        cluster_state: &ClusterState,
        node: &NodeName,
        level: LogLevel,
        follow: bool,
    ) -> Self {
        Self::new(cluster_state, node, About::Logs { level, follow })
    }

    pub fn holders(cluster_state: &ClusterState) -> Self {
        Self::new(cluster_state, &cluster_state.via, About::Holders)
    }

    pub fn past_runs(cluster_state: &ClusterState, node: &NodeName) -> Self {
        Self::new(cluster_state, node, About::PastRuns)
    }

    fn new(cluster_state: &ClusterState, node: &NodeName, about: About) -> Self {
        let summary = cluster_state
            .node(node)
            .and_then(|node| node.summary.as_ref());
        Self {
            node: node.clone(),
            about,
            addresses: summary.map(|s| s.addresses.clone()).unwrap_or_default(),
        }
    }
}

impl Stream {
    /// It goes straight to the node if it can, so that no other agent's loss ends it.
    pub async fn open(access: &Access, question: Question) -> Result<Self, Failure> {
        let Question {
            node,
            about,
            addresses,
        } = question;
        let direct = match (access, addresses.first()) {
            (Access::Context(context), Some(address)) if context.tunnel.is_none() => {
                timeout(DIRECT_LIMIT, dial_as_console(&context.credential, address))
                    .await
                    .ok()
            }
            _ => None,
        };
        let (connection, encoding): (Box<dyn Connected>, _) = match direct {
            Some(Ok((lane, _))) => (Box::new(lane), Encoding::Cbor),
            _ => link::connect(access)
                .await
                .map(|(stream, encoding, _)| (stream, encoding))?,
        };
        let request = Box::new(match about {
            About::Order(order) => link::request(access, &link::issue(*order)),
            About::Holders => Request::Holders,
            About::PastRuns => Request::PastRuns { node: node.clone() },
            About::Logs { level, follow } => {
                let node = node.clone();
                Request::Logs {
                    node,
                    level,
                    follow,
                }
            }
        });
        let mut stream = Self {
            connection: BufReader::new(connection),
            encoding,
            target: node,
        };
        let sent = encoding
            .write(&mut stream.connection, &Request::Stream { request })
            .await;
        sent.map_err(|error| stream.lost(&error))?;
        Ok(stream)
    }

    /// `None` when the work is done. Nothing must be asked after that, or after an error.
    pub async fn next(&mut self) -> Result<Option<Said>, Failure> {
        loop {
            let update = timeout(SILENCE, self.encoding.read(&mut self.connection)).await;
            let update = update.map_err(|_| self.lost(&"it has stopped answering"))?;
            match update.map_err(|_| self.lost(&"its connection closed"))? {
                Update::Said { said: Said::Done } => return Ok(None),
                Update::Said {
                    said: Said::Failed(failure),
                } => return Err(failure),
                Update::Said { said } => return Ok(Some(said)),
                _ => {}
            }
        }
    }

    pub async fn next_answer(&mut self) -> Result<Option<Answer>, Failure> {
        let (bar, began) = (output::progress_bar(), Instant::now());
        let answer = loop {
            match self.next().await {
                Ok(Some(Said::Data { answer })) => break Ok(Some(*answer)),
                Ok(Some(Said::Waiting { text })) if began.elapsed() > DISK_LIMIT => {
                    let text = format!("{} has waited {DISK_LIMIT:?} for {text}", self.target);
                    break Err(FailureKind::TimedOut.because(text));
                }
                Ok(Some(Said::Waiting { text })) => {
                    output::show_progress(&bar, None, &format!("{} waits for {text}", self.target))
                }
                Ok(Some(_)) => {}
                ended => break ended.map(|_| None),
            }
        };
        bar.finish_and_clear();
        answer
    }

    fn lost(&self, cause: &dyn std::fmt::Display) -> Failure {
        FailureKind::Unreachable.because(format!("lost {}: {cause}", self.target))
    }
}

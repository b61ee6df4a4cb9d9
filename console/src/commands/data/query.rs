//! Asking agents about their datasets. Such a query changes nothing, and starts no job.
//!
//! `address_query` addresses a query to nodes, and `ask_each` sends it.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use zwerm_core::cluster::NodeName;
use zwerm_core::jobs::{JobState, JobStatus};
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::data::{Answer, Query, Report};
use zwerm_proto::{Failure, FailureKind};

use crate::client::{ReplyStream, Session};
use crate::operation::{AgentRequest, Planner, to_each};
use crate::output;

/// How many nodes are asked at once.
const CONCURRENCY: usize = 32;
/// How long a node may wait for its disk before the query fails.
const DISK_TIMEOUT: Duration = Duration::from_secs(120);

/// The query for each named node. With none named, it goes to all that are up.
pub fn address_query(
    planner: &Planner,
    query: Query,
    nodes: &[NodeName],
) -> Result<Vec<AgentRequest>, Failure> {
    Ok(to_each(planner.targets(nodes)?, &Action::AskData { query }))
}

/// Turns a request for a dataset job into the query for its dry run. `None` for any other request.
pub fn dry_run_query(request: &AgentRequest) -> Option<Query> {
    match &request.action {
        Action::Data(job) => Some(Query::DryRun {
            task: job.task.clone().into(),
        }),
        _ => None,
    }
}

/// Sends each query, and returns each node's first answer.
pub async fn ask_each(
    session: &Session,
    requests: Vec<AgentRequest>,
) -> Result<Vec<(NodeName, Answer)>, Failure> {
    let ask = async |request: AgentRequest| {
        let node = request.target.name.clone();
        let answering = async {
            let answer = next_answer(&mut session.stream(request).await?).await?;
            answer.ok_or_else(|| FailureKind::Failed.because("its agent gave no answer"))
        };
        match answering.await {
            Ok(answer) => Ok((node, answer)),
            Err(mut failure) => {
                failure.message.insert_str(0, &format!("on {node}: "));
                Err(failure)
            }
        }
    };
    futures::stream::iter(requests)
        .map(ask)
        .buffered(CONCURRENCY)
        .try_collect()
        .await
}

/// The next answer to a query. Meanwhile a progress bar says what the node is waiting for.
pub async fn next_answer(replies: &mut ReplyStream) -> Result<Option<Answer>, Failure> {
    let node = replies.node().clone();
    let bar = output::progress_bar();
    let began = Instant::now();
    let answer = loop {
        match replies.next().await {
            Ok(Some(ReplyPart::Data { answer })) => break Ok(Some(*answer)),
            Ok(Some(ReplyPart::Waiting { text })) if began.elapsed() > DISK_TIMEOUT => {
                let text = format!("{node} has waited {DISK_TIMEOUT:?} for {text}");
                break Err(FailureKind::TimedOut.because(text));
            }
            Ok(Some(ReplyPart::Waiting { text })) => {
                output::show_progress(&bar, None, &format!("{node} waits for {text}"))
            }
            Ok(Some(_)) => {}
            Ok(None) => break Ok(None),
            Err(failure) => break Err(failure),
        }
    };
    bar.finish_and_clear();
    answer
}

/// Fetches one node's report of a job. `None` unless it is a dataset job that is done, and this
/// console may query that node.
pub async fn fetch_report(session: &Session, status: &JobStatus) -> Option<Report> {
    if status.state != JobState::Done || status.is_allreduce() {
        return None;
    }
    let query = Query::Report {
        job: status.id.clone(),
    };
    let planner = session.query_planner().ok()?;
    let requests = address_query(&planner, query, std::slice::from_ref(&status.node)).ok()?;
    match ask_each(session, requests).await.ok()?.pop()? {
        (_, Answer::Report(report)) => Some(report),
        _ => None,
    }
}

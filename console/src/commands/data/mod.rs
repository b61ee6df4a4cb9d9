//! `zwerm data`: in this process, or on the nodes that are named.

mod local;
pub mod report;

use std::io::IsTerminal;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use zwerm_core::cluster::NodeName;
use zwerm_dataset::jobs;
use zwerm_proto::FailureKind;
use zwerm_proto::command::Action;
use zwerm_proto::data::{Answer, Printing, Query, Task};

use super::job;
use super::session::Session;
use crate::cli::{DataCommand, Global, Manner};
use crate::orders::{Operation, Order};
use crate::output;

/// The nodes that are asked at once.
const AT_ONCE: usize = 32;

pub async fn run(global: &Global, command: DataCommand) -> Result<()> {
    match command {
        DataCommand::Job(job) => match job.into_task(rand::random())? {
            (task, None, manner) => {
                let done = local::run(move |control| jobs::run(&task, manner.dry_run, control));
                report::done_here(global, &done.await?, manner.dry_run);
            }
            (task, Some(nodes), manner) => on_nodes(global, task, nodes, manner).await?,
        },
        DataCommand::Info {
            folder,
            world_size,
            nodes,
        } => match nodes.chosen() {
            None => report::info_here(
                global,
                &jobs::info(&folder, world_size, &Default::default())?,
            ),
            Some(nodes) => ask_and_print(global, Query::Info { folder, world_size }, nodes).await?,
        },
        DataCommand::List(nodes) => {
            ask_and_print(global, Query::Datasets, nodes.chosen().unwrap_or_default()).await?
        }
        DataCommand::Cat {
            folder,
            limit,
            serializer,
            node,
        } => {
            let printing = Printing {
                folder,
                limit,
                serializer,
                for_terminal: std::io::stdout().is_terminal(),
                width: None,
            };
            cat(global, printing, node).await?;
        }
    }
    Ok(())
}

async fn cat(global: &Global, printing: Printing, node: Option<NodeName>) -> Result<()> {
    let Some(node) = node else {
        let print = |text: &str| {
            output::raw(text);
            true
        };
        return Ok(jobs::print(&printing, &Default::default(), print)?);
    };
    let session = Session::open(global).await?;
    let orders = session.plan(&Operation::Ask(Query::Records(printing), vec![node]))?;
    let mut stream = session.stream(&orders[0]).await?;
    while let Some(answer) = stream.next_answer().await? {
        if let Answer::Text { text } = answer {
            output::raw(&text);
        }
    }
    Ok(())
}

async fn on_nodes(global: &Global, task: Task, nodes: Vec<NodeName>, manner: Manner) -> Result<()> {
    let takes_all = match &task {
        Task::Scatter(scatter) => scatter.to.is_empty(),
        _ => nodes.is_empty(),
    };
    if serde_json::to_value(&task).is_err() {
        bail!(FailureKind::Usage.because("a path on a node must be UTF-8"));
    }
    let (id, operation) = Operation::data(task, nodes, rand::random());
    let mut session = Session::open(global).await?;
    let mut orders = session.plan(&operation)?;
    if takes_all && manner.dry_run {
        job::warn_of_absent(&session.cluster_state);
    } else if takes_all {
        job::confirm_absent(global, &session.cluster_state)?;
    }
    if manner.dry_run {
        for order in &mut orders {
            if let Action::Data(job) = &order.action {
                let task = job.task.clone().into();
                order.action = Action::AskData {
                    query: Query::DryRun { task },
                };
            }
        }
        report::answers(
            global,
            &ask(&session, &orders).await?,
            json!({ "dry_run": true }),
        );
        return Ok(());
    }
    job::start(&mut session, &id, &orders).await?;
    if manner.detach {
        job::print_id(global, &id);
        return Ok(());
    }
    output::note(format!(
        "job {id} goes on if you leave; `zwerm job cancel {id}` stops it"
    ));
    Ok(job::await_and_print(global, &mut session, &id).await?)
}

async fn ask_and_print(global: &Global, query: Query, nodes: Vec<NodeName>) -> Result<()> {
    let session = Session::open(global).await?;
    if nodes.is_empty() {
        job::warn_of_absent(&session.cluster_state);
    }
    let orders = session.plan(&Operation::Ask(query, nodes))?;
    report::answers(global, &ask(&session, &orders).await?, json!({}));
    Ok(())
}

/// Each node's one answer.
pub async fn ask(
    session: &Session,
    orders: &[Order],
) -> Result<Vec<(NodeName, Answer)>, zwerm_proto::Failure> {
    let one = async |order: &Order| {
        let node = order.target.name.clone();
        match async { session.stream(order).await?.next_answer().await }.await {
            Ok(answer) => Ok((node, answer.unwrap_or(Answer::Unknown))),
            Err(mut failure) => {
                failure.message.insert_str(0, &format!("on {node}: "));
                Err(failure)
            }
        }
    };
    futures::stream::iter(orders)
        .map(one)
        .buffered(AT_ONCE)
        .try_collect()
        .await
}

//! A link as a command uses it: one thing after another, and never waiting for ever.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::time::{Instant, timeout_at};
use zwerm_core::diagnosis::ClusterState;
use zwerm_proto::command::CommandResult;
use zwerm_proto::{Failure, FailureKind};

use crate::cli::Global;
use crate::link::{Link, News, Wish};
use crate::orders::{Operation, Order};
use crate::output;
use crate::stream::{Question, Stream};

/// How long a command that is under way waits for an answer, or looks for another agent.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Session {
    pub link: Link,
    pub cluster_state: ClusterState,
}

impl Session {
    pub async fn open(global: &Global) -> Result<Self> {
        Ok(Self::begin(Link::of(global, Wish::ClusterStates)?).await?)
    }

    pub async fn begin(mut link: Link) -> Result<Self, Failure> {
        loop {
            match link.next().await {
                News::ClusterState(cluster_state) => {
                    return Ok(Self {
                        link,
                        cluster_state,
                    });
                }
                News::Lost(_) if std::mem::take(&mut link.is_second_hand) => {}
                News::Lost(failure) => return Err(failure),
                _ => {}
            }
        }
    }

    pub async fn next_cluster_state(&mut self) -> Result<(), Failure> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.link.next().await {
                News::ClusterState(cluster_state) => {
                    self.cluster_state = cluster_state;
                    return Ok(());
                }
                News::Lost(failure) if Instant::now() > deadline => return Err(failure),
                _ => {}
            }
        }
    }

    /// A fresh cluster state shows all that the commands so far have done.
    pub async fn refresh(&mut self) -> Result<(), Failure> {
        *self = Self::begin(self.link.again(Wish::ClusterStates)).await?;
        Ok(())
    }

    pub async fn stream(&self, order: &Order) -> Result<Stream, Failure> {
        let question = Question::order(&self.cluster_state, order.clone());
        Stream::open(&self.link.access, question).await
    }

    /// As `execute`, but it fails if any of them does.
    pub async fn demand(&mut self, orders: &[Order]) -> Result<Vec<String>, Failure> {
        let results = self.execute(orders).await?;
        let failures = results.iter().filter_map(|result| result.clone().err());
        combine(failures.collect()).map_or(Ok(results.into_iter().flatten().collect()), Err)
    }

    pub fn plan(&self, operation: &Operation) -> Result<Vec<Order>, Failure> {
        operation.orders(&self.cluster_state, self.link.reach)
    }

    /// Sends all at once, and returns a result for each.
    pub async fn execute(&mut self, orders: &[Order]) -> Result<Vec<CommandResult>, Failure> {
        let ids = orders
            .iter()
            .map(|order| self.link.send(order.clone()))
            .collect::<Result<Vec<_>, _>>()?;
        let mut results = vec![None; ids.len()];
        let deadline = Instant::now() + PATIENCE;
        while results.contains(&None)
            && let Ok(news) = timeout_at(deadline, self.link.next()).await
        {
            if let News::Result(id, result) = news
                && let Some(index) = ids.iter().position(|sent| *sent == id)
            {
                results[index] = Some(result);
            }
        }
        let unanswered = |order: &Order| {
            let text = format!(
                "{} did not say whether it would {}",
                order.target.name, order.action
            );
            Err(FailureKind::TimedOut.because(text))
        };
        Ok(results
            .into_iter()
            .zip(orders)
            .map(|(result, order)| result.unwrap_or_else(|| unanswered(order)))
            .collect())
    }

    /// Carries out the orders and prints what was done. It fails if any of them did.
    pub async fn perform(&mut self, global: &Global, orders: &[Order]) -> Result<(), Failure> {
        let (mut done, mut failures) = (Vec::new(), Vec::new());
        for (order, result) in orders.iter().zip(self.execute(orders).await?) {
            match result {
                Ok(text) => done.push((&order.target.name, text)),
                Err(failure) => failures.push(failure),
            }
        }
        match (global.json, failures.is_empty()) {
            (true, true) => {
                let results: Vec<_> = done
                    .iter()
                    .map(|(node, text)| json!({ "node": node, "text": text }))
                    .collect();
                output::document(json!({ "results": results }));
            }
            (true, false) => done.iter().for_each(|(_, text)| output::note(text)),
            (false, _) => done.iter().for_each(|(_, text)| output::line(text)),
        }
        combine(failures).map_or(Ok(()), Err)
    }
}

/// One failure that tells of all, each cause once.
pub fn combine(failures: Vec<Failure>) -> Option<Failure> {
    failures.into_iter().reduce(|mut all, next| {
        if !all.message.contains(&next.message) {
            all.message += &format!("; {}", next.message);
        }
        all
    })
}

pub fn print_dry_run(global: &Global, orders: &[Order]) {
    if global.json {
        let order = |order: &Order| json!({ "node": order.target.name, "action": order.action });
        output::document(
            json!({ "dry_run": true, "orders": orders.iter().map(order).collect::<Vec<_>>() }),
        );
    } else {
        orders.iter().for_each(|order| {
            output::line(format!(
                "would ask {} to {}",
                order.target.name, order.action
            ))
        });
    }
}

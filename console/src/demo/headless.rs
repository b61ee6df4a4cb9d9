//! `zwerm demo --headless`: does what an operator would do, and checks and prints each result.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use zwerm_core::averaging::{Stage, StepStatus};
use zwerm_core::cluster::{Duration, NodeName, count, list};

use super::averaging::{AUTOMATIC, CheckedRound, MANUAL, Trainers};
use super::cluster::DemoCluster;
use super::rendezvous::Rendezvous;
use super::serving::Answered;
use super::{fault, gossip, serving, training};
use crate::client::Session;
use crate::commands::allreduce::{self, Allreduce, Overwrite};
use crate::commands::following;
use crate::commands::step::Trigger;
use crate::operation::Operation;
use crate::options::GlobalOptions;
use crate::{output, show};

/// How many rounds of the automatic run are shown.
const ROUNDS: usize = 3;

/// The running demo, as the checks need it.
pub struct Headless<'a> {
    pub global: &'a GlobalOptions,
    pub cluster: &'a mut DemoCluster,
    pub session: Session,
    pub trainers: Trainers,
}

impl Headless<'_> {
    /// Checks each kind of work in turn, and then the loss of a node. `no_training` says why no
    /// model is trained, if none is.
    pub async fn run(mut self, rendezvous: Rendezvous, no_training: Option<String>) -> Result<()> {
        let clients = count(rendezvous.clients, "client");
        self.print(format!(
            "store {}: {clients} met at a barrier, and none passed early",
            rendezvous.store
        ));
        let rounds = self.average().await?;
        let probe = self.probe().await?;
        let training = match no_training {
            None => Some(self.train().await?),
            Some(_) => None,
        };
        let gossip = self.gossip().await?;
        let serving = match no_training {
            None => Some(self.serve().await?),
            Some(_) => None,
        };
        let fault = self.lose_a_node(serving.as_ref()).await?;
        if self.global.json {
            output::print_json(json!({
                "ok": true,
                "nodes": self.node_count(),
                "rounds": rounds,
                "probe": probe,
                "training": training,
                "missing": no_training,
                "gossip": gossip,
                "serving": serving,
                "store": rendezvous,
                "fault": fault,
            }));
        }
        Ok(())
    }

    fn print(&self, text: impl std::fmt::Display) {
        if !self.global.json {
            output::line(text)
        }
    }

    fn node_count(&self) -> usize {
        self.session.cluster_state.nodes.len()
    }

    async fn print_next_round(&mut self) -> Result<CheckedRound> {
        let round = self.trainers.next_round().await?;
        self.print(&round);
        Ok(round)
    }

    /// Shows some rounds of the automatic run, and then triggers a round of the manual run.
    async fn average(&mut self) -> Result<Vec<CheckedRound>> {
        let mut rounds = Vec::new();
        while rounds.len() < ROUNDS {
            rounds.push(self.print_next_round().await?);
        }
        let is_waiting = |step: &&StepStatus| step.stage == Stage::AwaitingTrigger;
        while self
            .session
            .cluster_state
            .steps()
            .filter(is_waiting)
            .count()
            < self.node_count()
        {
            self.session.next_cluster_state().await?;
        }
        let trigger = Trigger::of_run(MANUAL.parse()?);
        let line = trigger.shell_line();
        self.print(format!("run {MANUAL} waits for its trigger: {line}"));
        let requests = trigger.requests(&self.session.planner()?)?;
        self.session.send_all(&requests).await?;
        while rounds.last().is_none_or(|round| round.run == AUTOMATIC) {
            rounds.push(self.print_next_round().await?);
        }
        Ok(rounds)
    }

    async fn probe(&mut self) -> Result<Value> {
        let probe = Allreduce::default_probe();
        let (id, requests) = probe.plan_job(&self.session.planner()?, Overwrite::default())?;
        self.print(format!("a network test: {}", probe.shell_line()));
        following::start(&mut self.session, &id, &requests).await?;
        let shares = following::follow(&mut self.session, &id).await?;
        if !self.global.json {
            allreduce::print_result(self.global, &id, &shares);
        }
        Ok(json!(shares))
    }

    async fn train(&mut self) -> Result<training::Progress> {
        let progress = training::await_progress(&mut self.session).await?;
        self.print(format!(
            "run {}, round {}: {} train a language model, whose loss fell from {} to {}",
            progress.run,
            progress.round,
            count(progress.members, "member"),
            show::figure(progress.first_loss),
            show::figure(progress.loss)
        ));
        Ok(progress)
    }

    async fn gossip(&mut self) -> Result<gossip::Progress> {
        let progress = gossip::await_progress(&mut self.session).await?;
        self.print(format!(
            "run {}, round {}: {} mix with their neighbours, and their spread fell from {} to {}",
            progress.run,
            progress.round,
            count(progress.members, "member"),
            show::figure(progress.first_spread),
            show::figure(progress.spread)
        ));
        Ok(progress)
    }

    async fn serve(&mut self) -> Result<Answered> {
        let answered = serving::serve_when_learnt(&mut self.session, &self.cluster.data).await?;
        self.print(format!(
            "its checkpoint is served as {} by {}, and answers {} with {}",
            answered.model,
            list(&answered.route),
            answered.prompt,
            answered.answer.trim()
        ));
        Ok(answered)
    }

    /// Kills the last node and restarts it. Rounds must go on meanwhile, and afterwards the model
    /// must give the answer that it gave `before`.
    async fn lose_a_node(&mut self, before: Option<&Answered>) -> Result<Value> {
        let nodes = self.node_count();
        let node: NodeName = format!("n{}", nodes - 1).parse()?;
        let killed_at = Instant::now();
        self.cluster.kill(&node)?;
        let finding = fault::await_finding(&mut self.session, &node).await?;
        let seconds = Duration::from(killed_at.elapsed());
        self.print(format!(
            "{node} is killed; {seconds} later, `zwerm why` says: {}",
            finding.text
        ));
        // A round needs at least two members.
        if nodes > 2 {
            self.await_round_of(nodes - 1, killed_at).await?;
        }
        fault::restart(self.cluster).await?;
        self.print(format!(
            "{node} is started again, and the cluster is healthy"
        ));
        self.await_round_of(nodes, Instant::now()).await?;
        if let Some(before) = before {
            self.session.refresh().await?;
            let model = &before.model;
            let answer = serving::ask(&self.session, model.clone()).await?.answer;
            ensure!(
                answer == before.answer,
                "{model} now answers {}",
                answer.trim()
            );
            self.print(format!("{model} gives the same answer as before"));
        }
        Ok(json!({ "node": node, "seconds": seconds, "finding": finding }))
    }

    /// Waits for a round with `members` members that ends later than `after`, and prints it.
    async fn await_round_of(&mut self, members: usize, after: Instant) -> Result<()> {
        loop {
            let round = self.trainers.next_round().await?;
            if round.members == members && round.at > after {
                self.print(round);
                return Ok(());
            }
        }
    }
}

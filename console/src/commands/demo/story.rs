//! The headless demo: it does what an operator would, and checks each result.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use zwerm_core::averaging::{Stage, StepStatus};
use zwerm_core::cluster::{Duration, NodeName, count, list};

use super::meeting::Met;
use super::scaffold::Scaffold;
use super::serving::Answered;
use super::trainers::{AUTOMATIC, Checked, MANUAL, Trainers};
use super::{fault, gossip, serving, training};
use crate::cli::Global;
use crate::commands::session::Session;
use crate::commands::{allreduce, job};
use crate::orders::{Operation, Selection};
use crate::{output, show};

const ROUNDS: usize = 3;

pub struct Story<'a> {
    pub global: &'a Global,
    pub scaffold: &'a mut Scaffold,
    pub session: Session,
    pub trainers: Trainers,
}

impl Story<'_> {
    /// `missing` says why no model is trained.
    pub async fn tell(mut self, met: Met, missing: Option<String>) -> Result<()> {
        let clients = count(met.clients, "client");
        self.say(format!(
            "store {}: {clients} met at a barrier, and none passed early",
            met.store
        ));
        let (rounds, probe) = (self.average().await?, self.probe().await?);
        let (mut training, mut serving) = (None, None);
        if missing.is_none() {
            training = Some(self.train().await?);
        }
        let gossip = self.gossip().await?;
        if missing.is_none() {
            serving = Some(self.serve().await?);
        }
        let fault = self.lose_a_node(serving.as_ref()).await?;
        if self.global.json {
            output::document(json!({
                "ok": true, "nodes": self.nodes(), "rounds": rounds, "probe": probe,
                "training": training, "missing": missing, "gossip": gossip, "serving": serving,
                "store": met, "fault": fault,
            }));
        }
        Ok(())
    }

    fn say(&self, text: impl std::fmt::Display) {
        if !self.global.json {
            output::line(text)
        }
    }

    fn nodes(&self) -> usize {
        self.session.cluster_state.nodes.len()
    }

    async fn next_round(&mut self) -> Result<Checked> {
        self.trainers.next().await.inspect(|round| self.say(round))
    }

    async fn average(&mut self) -> Result<Vec<Checked>> {
        let mut rounds = Vec::new();
        while rounds.len() < ROUNDS {
            rounds.push(self.next_round().await?);
        }
        let waiting = |step: &&StepStatus| step.stage == Stage::AwaitingTrigger;
        while self.session.cluster_state.steps().filter(waiting).count() < self.nodes() {
            self.session.next_cluster_state().await?;
        }
        let trigger = Operation::Trigger(Selection::Run(MANUAL.parse()?));
        self.say(format!("run {MANUAL} waits for its trigger: {trigger}"));
        let orders = self.session.plan(&trigger)?;
        self.session.demand(&orders).await?;
        while rounds.last().is_none_or(|checked| checked.run == AUTOMATIC) {
            rounds.push(self.next_round().await?);
        }
        Ok(rounds)
    }

    async fn probe(&mut self) -> Result<Value> {
        let (id, probe) = &Operation::usual_probe(rand::random());
        let orders = self.session.plan(probe)?;
        self.say(format!("a network test: {probe}"));
        job::start(&mut self.session, id, &orders).await?;
        let shares = job::follow(&mut self.session, id).await?;
        if !self.global.json {
            allreduce::print(self.global, id, &shares);
        }
        Ok(json!(shares))
    }

    async fn train(&mut self) -> Result<training::Progress> {
        let progress = training::watch(&mut self.session).await?;
        self.say(format!(
            "run {}, round {}: {} train a language model, whose loss fell from {} to {}",
            progress.run,
            progress.round,
            count(progress.members, "member"),
            show::figure(progress.first_loss),
            show::figure(progress.loss),
        ));
        Ok(progress)
    }

    async fn gossip(&mut self) -> Result<gossip::Progress> {
        let progress = gossip::watch(&mut self.session).await?;
        self.say(format!(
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
        let said = serving::serve_when_learnt(&mut self.session, &self.scaffold.data).await?;
        self.say(format!(
            "its checkpoint is served as {} by {}, and answers {} with {}",
            said.model,
            list(&said.route),
            said.prompt,
            said.answer.trim()
        ));
        Ok(said)
    }

    async fn lose_a_node(&mut self, before: Option<&Answered>) -> Result<Value> {
        let (nodes, killed) = (self.nodes(), Instant::now());
        let node: NodeName = format!("n{}", nodes - 1).parse()?;
        fault::kill(self.scaffold, &node)?;
        let finding = fault::diagnosis(&mut self.session, &node).await?;
        let seconds = Duration::from(killed.elapsed());
        self.say(format!(
            "{node} is killed; {seconds} later, `zwerm why` says: {}",
            finding.text
        ));
        // One member alone is no group.
        if nodes > 2 {
            self.round_of(nodes - 1, killed).await?;
        }
        fault::revive(self.scaffold).await?;
        self.say(format!(
            "{node} is started again, and the cluster is healthy"
        ));
        self.round_of(nodes, Instant::now()).await?;
        if let Some(before) = before {
            self.session.refresh().await?;
            let after = serving::ask(&self.session, before.model.clone()).await?;
            let (model, answer) = (&after.model, after.answer.trim());
            ensure!(
                after.answer == before.answer,
                "{model} now answers {answer}"
            );
            self.say(format!("{model} gives the same answer as before"));
        }
        Ok(json!({ "node": node, "seconds": seconds, "finding": finding }))
    }

    async fn round_of(&mut self, members: usize, after: Instant) -> Result<()> {
        loop {
            let round = self.trainers.next().await?;
            if round.members == members && round.at > after {
                self.say(round);
                return Ok(());
            }
        }
    }
}

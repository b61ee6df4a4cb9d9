//! The demo's gossip run: two members on each agent fit one vector, each to data of its own.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::task::JoinSet;
use zwerm_core::cluster::RunName;
use zwerm_core::sharing::{Kind, Token, Vertex, Wiring};
use zwerm_local::Sharer;

use super::trainers::outlast_agent;
use crate::commands::graph;
use crate::commands::session::Session;
use crate::orders::Operation;

pub const RUN: &str = "gossip";
const PER_AGENT: usize = 2;
const ELEMENTS: usize = 50_000;
const COMPUTE: Duration = Duration::from_millis(250);

#[derive(Serialize)]
pub struct Progress {
    pub run: &'static str,
    pub round: u64,
    pub members: usize,
    pub first_spread: f64,
    pub spread: f64,
}

pub struct Members(JoinSet<Result<()>>);

impl Members {
    pub async fn start(session: &mut Session, sockets: &[PathBuf]) -> Result<Self> {
        let (run, size): (RunName, _) = (RUN.parse()?, PER_AGENT * sockets.len());
        let wiring = Wiring::Generated {
            kind: Kind::Regular,
            degree: 3,
            seed: 0,
            size: Some(size as u32),
        };
        let orders = session.plan(&Operation::SetGraph(run.clone(), Some(wiring.clone())))?;
        graph::store(session, &run, Some(&wiring), &orders).await?;
        let mut tasks = JoinSet::new();
        for (rank, socket) in (0..).zip(sockets.iter().cycle().take(size)) {
            let fitting = fit(socket.clone(), run.clone(), rank);
            tasks
                .spawn(async move { fitting.await.context(format!("member {rank} of run {RUN}")) });
        }
        Ok(Self(tasks))
    }

    /// Returns only the error that ended a member.
    pub async fn failure<T>(&mut self) -> Result<T> {
        match self.0.join_next().await {
            Some(ended) => ended?.and_then(|()| bail!("a member of run {RUN} stopped")),
            None => std::future::pending().await,
        }
    }
}

/// Gradient descent on the squared distance from its own data, with a falling rate. Only by mixing
/// do the members come to agree, on the mean of all their data.
async fn fit(socket: PathBuf, run: RunName, rank: Vertex) -> Result<()> {
    let data: Vec<f32> = (0..ELEMENTS)
        .map(|_| rand::random_range(-1.0..1.0))
        .collect();
    let mut model = data.clone();
    loop {
        let fitting = async {
            let token = Token(rand::random::<u32>().into());
            let mut sharer = Sharer::join(&socket, run.clone(), token, rank, ELEMENTS).await?;
            loop {
                if let Ok(round) = sharer.step(&mut model).await? {
                    let rate = 1.0 / (1.0 + round as f32);
                    let pairs = model.iter_mut().zip(&data);
                    pairs.for_each(|(value, own)| *value += rate * (own - *value));
                }
                tokio::time::sleep(COMPUTE).await;
            }
        };
        outlast_agent(fitting.await).await?;
    }
}

/// Returns when the members' models have come closer.
pub async fn watch(session: &mut Session) -> Result<Progress> {
    let name = RUN.parse()?;
    loop {
        let run = session.cluster_state.run_graph(&name);
        if let [first, .., last] = run.spread
            && last.spread < 0.8 * first.spread
        {
            return Ok(Progress {
                run: RUN,
                round: last.round,
                members: run.seats().len(),
                first_spread: first.spread,
                spread: last.spread,
            });
        }
        session.next_cluster_state().await?;
    }
}

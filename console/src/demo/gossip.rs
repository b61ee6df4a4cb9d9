//! The demo's gossip run: two members on each agent fit one vector, each to data of its own.
//!
//! Start at `Members::start`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::task::JoinSet;
use zwerm_core::cluster::RunName;
use zwerm_core::sharing::{Kind, Topology, TrainerToken, Vertex};
use zwerm_local::Sharer;

use super::averaging::pause_if_agent_lost;
use crate::client::Session;
use crate::commands::graph;

const RUN: &str = "gossip";
const MEMBERS_PER_AGENT: usize = 2;
const ELEMENTS: usize = 50_000;
/// How long a member pretends to compute between two rounds.
const COMPUTE_TIME: Duration = Duration::from_millis(250);

/// How far the run has come, and how its spread has fallen: how far apart the members' models are.
#[derive(Serialize)]
pub struct Progress {
    pub run: &'static str,
    pub round: u64,
    pub members: usize,
    pub first_spread: f64,
    pub spread: f64,
}

/// A task for each member.
pub struct Members(JoinSet<Result<()>>);

impl Members {
    /// Sets the run's graph, and starts the members on the agents' sockets.
    pub async fn start(session: &mut Session, sockets: &[PathBuf]) -> Result<Self> {
        let run: RunName = RUN.parse()?;
        let size = MEMBERS_PER_AGENT * sockets.len();
        let topology = Topology::Generated {
            kind: Kind::Regular,
            degree: 3,
            seed: 0,
            size: Some(size as u32),
        };
        let request = graph::set_graph_request(&session.planner()?, &run, Some(&topology))?;
        graph::send_and_settle(session, request, &run, Some(&topology)).await?;
        let mut tasks = JoinSet::new();
        for (rank, socket) in (0..).zip(sockets.iter().cycle().take(size)) {
            let member = run_member(socket.clone(), run.clone(), rank);
            tasks.spawn(async move { member.await.context(format!("member {rank} of run {RUN}")) });
        }
        Ok(Self(tasks))
    }

    /// Waits for a member to fail, and returns its error. It never returns `Ok`.
    pub async fn failure<T>(&mut self) -> Result<T> {
        match self.0.join_next().await {
            Some(ended) => ended?.and_then(|()| bail!("a member of run {RUN} stopped")),
            None => std::future::pending().await,
        }
    }
}

/// Runs one member, on the vertex `rank`. It does gradient descent on the squared distance from its
/// own data, with a falling learning rate. Only mixing makes the members agree, on the mean of all
/// their data.
async fn run_member(socket: PathBuf, run: RunName, rank: Vertex) -> Result<()> {
    let data: Vec<f32> = (0..ELEMENTS)
        .map(|_| rand::random_range(-1.0..1.0))
        .collect();
    let mut model = data.clone();
    loop {
        let training = async {
            let token = TrainerToken(rand::random::<u32>().into());
            let mut sharer = Sharer::join(&socket, run.clone(), token, rank, ELEMENTS).await?;
            loop {
                if let Ok(round) = sharer.step(&mut model).await? {
                    let learning_rate = 1.0 / (1.0 + round as f32);
                    for (value, target) in model.iter_mut().zip(&data) {
                        *value += learning_rate * (target - *value);
                    }
                }
                tokio::time::sleep(COMPUTE_TIME).await;
            }
        };
        pause_if_agent_lost(training.await).await?;
    }
}

/// Returns when the members' models have come closer.
pub async fn await_progress(session: &mut Session) -> Result<Progress> {
    let name = RUN.parse()?;
    loop {
        let run = session.cluster_state.run_graph(&name);
        if let [first, .., last] = run.spread
            && last.spread < 0.8 * first.spread
        {
            return Ok(Progress {
                run: RUN,
                round: last.round,
                members: run.active_vertices().len(),
                first_spread: first.spread,
                spread: last.spread,
            });
        }
        session.next_cluster_state().await?;
    }
}

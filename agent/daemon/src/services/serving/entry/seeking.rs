//! Finding servers for some blocks and opening a session on each, or waiting until that can be done.

use std::collections::BTreeMap;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, Moment, NodeName, NodeState, ServerId, list};
use zwerm_core::serving::{Blocks, Hop, Need, Obstacle, Proof, Server, ServerState, Shape, route};
use zwerm_proto::serving::{FromHop, Mode, Opening};
use zwerm_proto::{Failure, FailureKind};

use super::leg::Leg;
use super::requests::Ticket;
use crate::node::clock;

/// How long a request waits: for cache, for a hole that may yet be closed, and for blocks to load.
const QUEUE_LIMIT: Duration = Duration::from_secs(120);
const HOLE_LIMIT: Duration = Duration::from_secs(10);
const LOAD_LIMIT: Duration = Duration::from_secs(600);
/// A server that has failed it is left out for this long, by when the announcements tell the rest.
const AVOIDANCE: Duration = Duration::from_secs(2);
const BUSY: Duration = Duration::from_millis(200);
/// It gives up when servers have failed it this often with no progress in between.
const MAX_LOSSES: u32 = 8;

/// What is the same for all of a request's sessions.
pub struct Seeker<'a> {
    pub ticket: &'a Ticket,
    pub shape: Shape,
    pub tokens: usize,
    proof: Option<Proof>,
    /// Until when, and whether it was only busy.
    avoided: BTreeMap<ServerId, (Moment, bool)>,
    pub losses: u32,
    last_loss: Option<String>,
}

/// A part of a chain that needs servers.
pub struct Gap<'a> {
    pub blocks: Blocks,
    pub ends: (&'a NodeName, &'a NodeName),
    /// Of its last hop, as in [`Opening`].
    pub mode: Mode,
    pub known: usize,
}

impl<'a> Seeker<'a> {
    pub fn new(ticket: &'a Ticket, shape: Shape, tokens: usize, proof: Option<Proof>) -> Self {
        Self {
            ticket,
            shape,
            tokens,
            proof,
            avoided: BTreeMap::new(),
            losses: 0,
            last_loss: None,
        }
    }

    pub fn blame(&mut self, hop: &Hop, cause: &str) -> Result<(), Failure> {
        let text = format!(
            "{}, with blocks {}, was lost: {cause}",
            hop.label, hop.blocks
        );
        self.avoided
            .insert(hop.server.clone(), (clock::now() + AVOIDANCE, false));
        self.losses += 1;
        let failure = FailureKind::Failed.because(self.last_loss.insert(text));
        (self.losses < MAX_LOSSES).then_some(()).ok_or(failure)
    }

    /// A new request, which takes its turn behind those that wait already.
    pub async fn admit(&mut self, gap: &Gap<'_>) -> Result<Vec<Leg>, Failure> {
        let (entry, model) = (&self.ticket.serving.entry, &self.ticket.model);
        let has_line = || {
            entry
                .lines
                .lock()
                .get(model)
                .is_some_and(|line| std::sync::Arc::strong_count(line) > 1)
        };
        if !has_line()
            && let Ok(legs) = self.attempt(gap).await?
        {
            return Ok(legs);
        }
        let line = entry.lines.lock().entry(model.clone()).or_default().clone();
        // The map has one, and this request another.
        if std::sync::Arc::strong_count(&line) - 2 >= entry.queue {
            let text = format!(
                "{model} is overloaded: its caches are full, and {} requests wait already",
                entry.queue
            );
            return Err(FailureKind::Busy
                .because(text)
                .hint("try again later, or add servers"));
        }
        let began = clock::now();
        self.ticket.wait_for("its turn in the queue".to_owned());
        let _turn = line.lock().await;
        self.seek(gap, began).await
    }

    pub async fn seek(&mut self, gap: &Gap<'_>, began: Moment) -> Result<Vec<Leg>, Failure> {
        let (serving, model) = (&self.ticket.serving, &self.ticket.model);
        let (mut changes, mut missing_since) = (serving.changed.subscribe(), None);
        loop {
            let obstacle = match self.attempt(gap).await? {
                Ok(legs) => return Ok(legs),
                Err(obstacle) => obstacle,
            };
            let (now, wait) = (clock::now(), obstacle.describe());
            let is_missing = matches!(obstacle, Obstacle::Missing(_));
            missing_since = is_missing.then(|| missing_since.unwrap_or(now));
            let is_hopeless = || {
                missing_since.is_some_and(|since| now - since >= HOLE_LIMIT)
                    || !may_mend(&serving.servers(model), gap.blocks, &self.shape)
            };
            match obstacle {
                Obstacle::Missing(holes) if is_hopeless() => {
                    let cause = self.last_loss.iter().map(|loss| format!(" ({loss})"));
                    let text = format!(
                        "no server has blocks {} of {model}{}",
                        list(holes),
                        cause.collect::<String>()
                    );
                    return Err(FailureKind::Failed
                        .because(text)
                        .hint("add one with `zwerm serve start`"));
                }
                Obstacle::Full(_) if now - began >= QUEUE_LIMIT => {
                    let text = format!(
                        "{model} is overloaded: the request waited {QUEUE_LIMIT} for {wait}"
                    );
                    return Err(FailureKind::Busy.because(text));
                }
                _ if now - began >= LOAD_LIMIT => {
                    return Err(FailureKind::TimedOut
                        .because(format!("the request waited {LOAD_LIMIT} for {wait}")));
                }
                _ => self.ticket.wait_for(wait),
            }
            tokio::time::timeout(BUSY.into(), changes.changed())
                .await
                .ok();
        }
    }

    /// Among the servers that are up and have not just failed it.
    pub fn route(&self, gap: &Gap) -> Result<Vec<Hop>, Obstacle> {
        let (serving, now) = (&self.ticket.serving, clock::now());
        let mut servers = serving.servers(&self.ticket.model);
        servers.retain_mut(|server| {
            match self
                .avoided
                .get(&server.id)
                .filter(|(until, _)| now < *until)
            {
                Some((_, true)) => server.cache_used = server.cache_total,
                Some((_, false)) if server.state.serves() => return false,
                _ => {}
            }
            server.shape.as_ref() == Some(&self.shape)
                && serving.state_of(&server.id.node) == NodeState::Up
        });
        let (from, to) = gap.ends;
        route(
            &servers,
            &Need {
                blocks: gap.blocks,
                tokens: self.tokens,
                from,
                to,
            },
            serving.delays(),
        )
    }

    /// It goes on for as long as there is a route to try. It holds no session while it waits, so two
    /// requests never wait for each other.
    async fn attempt(&mut self, gap: &Gap<'_>) -> Result<Result<Vec<Leg>, Obstacle>, Failure> {
        loop {
            match self.route(gap) {
                Ok(hops) => match self.open(hops, gap).await? {
                    Some(legs) => return Ok(Ok(legs)),
                    None => tokio::task::yield_now().await,
                },
                Err(Obstacle::TooLong(who)) => {
                    let text = format!(
                        "the request's {} tokens would not fit in the cache of {}",
                        self.tokens,
                        list(who)
                    );
                    return Err(FailureKind::Usage
                        .because(text)
                        .hint("ask for fewer tokens, or serve with a larger --cache"));
                }
                Err(obstacle) => return Ok(Err(obstacle)),
            }
        }
    }

    pub async fn open(
        &mut self,
        hops: Vec<Hop>,
        gap: &Gap<'_>,
    ) -> Result<Option<Vec<Leg>>, Failure> {
        let serving = &self.ticket.serving;
        let open = |hop: &Hop| {
            let is_last = hop.blocks.end == gap.blocks.end;
            let opening = Opening {
                session: serving.request_id(),
                server: hop.server.clone(),
                blocks: hop.blocks,
                tokens: self.tokens,
                mode: if is_last { gap.mode } else { Mode::Forward },
                known: if is_last { gap.known } else { 0 },
                proof: self.proof.clone(),
            };
            Leg::open(serving, hop.clone(), opening)
        };
        self.ticket.wait_for(format!(
            "{} to take it",
            list(hops.iter().map(|hop| &hop.label))
        ));
        let mut legs = Vec::new();
        for (result, hop) in join_all(hops.iter().map(open)).await.into_iter().zip(&hops) {
            match result {
                Ok(leg) => legs.push(leg),
                Err(FromHop::Lost(cause)) => self.blame(hop, &cause)?,
                Err(_) => drop(
                    self.avoided
                        .insert(hop.server.clone(), (clock::now() + BUSY, true)),
                ),
            }
        }
        Ok((legs.len() == hops.len()).then_some(legs))
    }
}

/// Whether those blocks could have servers soon, with no help from an operator.
fn may_mend(servers: &[Server], blocks: Blocks, shape: &Shape) -> bool {
    let alive = || {
        servers
            .iter()
            .filter(|s| s.state.counts() || s.state == ServerState::Frozen)
    };
    let is_held = |block, only_pinned: bool| {
        alive().any(|s| (s.pinned || !only_pinned) && s.target.is_some_and(|t| t.has(block)))
    };
    let free = alive().filter(|server| !server.pinned);
    let room: usize = free
        .map(|s| if s.was_complete { s.room } else { s.length })
        .sum();
    alive().any(|server| server.target.is_none())
        || blocks.range().all(|block| is_held(block, false))
        || room
            >= shape
                .all()
                .range()
                .filter(|&block| !is_held(block, true))
                .count()
}

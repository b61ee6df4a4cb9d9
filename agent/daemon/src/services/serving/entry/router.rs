//! Routes one request: it finds servers for some blocks and opens a session on each, or waits until
//! that can be done.

use std::collections::BTreeMap;

use futures::future::join_all;
use zwerm_core::cluster::{Duration, Moment, NodeName, NodeState, ServerId, list};
use zwerm_core::serving::{
    Blocks, Hop, ModelFingerprint, Need, Obstacle, Server, ServerState, Shape, route,
};
use zwerm_proto::serving::{FromHop, Mode, SessionRequest};
use zwerm_proto::{Failure, FailureKind};

use super::hop::HopSession;
use super::requests::RequestHandle;
use crate::node::clock;

/// How long a request waits: for room in a KV cache, for blocks that no server has, and for blocks
/// to load.
const CACHE_TIMEOUT: Duration = Duration::from_secs(120);
const HOLE_TIMEOUT: Duration = Duration::from_secs(10);
const LOAD_TIMEOUT: Duration = Duration::from_secs(600);
/// A server that has failed the request is avoided this long. By then, the announcements tell its
/// state.
const AVOID_LOST: Duration = Duration::from_secs(2);
const AVOID_BUSY: Duration = Duration::from_millis(200);
/// A request gives up when servers have failed it this often with no progress in between.
const MAX_LOSSES: u32 = 8;

/// A server that is left out of the request's routes for a while.
struct Avoided {
    until: Moment,
    reason: AvoidReason,
}

enum AvoidReason {
    Busy,
    Lost,
}

/// What is the same for all sessions of one request, and which servers have failed it.
pub struct Router<'a> {
    pub handle: &'a RequestHandle,
    pub shape: Shape,
    /// The most tokens that the request can have.
    pub tokens: usize,
    fingerprint: Option<ModelFingerprint>,
    avoided: BTreeMap<ServerId, Avoided>,
    pub losses: u32,
    last_loss: Option<String>,
}

/// A run of blocks that needs servers: a whole model, or what a lost hop held.
pub struct Segment<'a> {
    pub blocks: Blocks,
    /// The nodes before and after it.
    pub ends: (&'a NodeName, &'a NodeName),
    /// `mode` and `skip_rows` are for its last hop: see [`SessionRequest`].
    pub mode: Mode,
    pub skip_rows: usize,
}

impl<'a> Router<'a> {
    pub fn new(
        handle: &'a RequestHandle,
        shape: Shape,
        tokens: usize,
        fingerprint: Option<ModelFingerprint>,
    ) -> Self {
        Self {
            handle,
            shape,
            tokens,
            fingerprint,
            avoided: BTreeMap::new(),
            losses: 0,
            last_loss: None,
        }
    }

    /// Avoids that hop's server for a while. It fails once too many have been lost.
    pub fn report_loss(&mut self, hop: &Hop, cause: &str) -> Result<(), Failure> {
        let text = format!(
            "{}, with blocks {}, was lost: {cause}",
            hop.label, hop.blocks
        );
        self.avoid(hop, AvoidReason::Lost, AVOID_LOST);
        self.losses += 1;
        let failure = FailureKind::Failed.because(self.last_loss.insert(text));
        if self.losses < MAX_LOSSES {
            Ok(())
        } else {
            Err(failure)
        }
    }

    fn avoid(&mut self, hop: &Hop, reason: AvoidReason, duration: Duration) {
        let until = clock::now() + duration;
        self.avoided
            .insert(hop.server.clone(), Avoided { until, reason });
    }

    /// Routes a new request. If it must wait, it queues behind those that wait already.
    pub async fn admit(&mut self, segment: &Segment<'_>) -> Result<Vec<HopSession>, Failure> {
        let entry = &self.handle.serving.entry;
        let model = &self.handle.model;
        let has_queue = || {
            entry
                .queues
                .lock()
                .get(model)
                .is_some_and(|model_queue| std::sync::Arc::strong_count(model_queue) > 1)
        };
        if !has_queue()
            && let Ok(sessions) = self.try_route(segment).await?
        {
            return Ok(sessions);
        }
        let model_queue = entry
            .queues
            .lock()
            .entry(model.clone())
            .or_default()
            .clone();
        // The map holds one reference, and this request another. The rest are waiting requests.
        if std::sync::Arc::strong_count(&model_queue) - 2 >= entry.max_queued {
            let text = format!(
                "{model} is overloaded: its caches are full, and {} requests wait already",
                entry.max_queued
            );
            return Err(FailureKind::Busy
                .because(text)
                .hint("try again later, or add servers"));
        }
        let began = clock::now();
        self.handle
            .show_waiting_for("its turn in the queue".to_owned());
        let _turn = model_queue.lock().await;
        self.wait_for_route(segment, began).await
    }

    /// Tries whenever the servers change, until there is a route or a timeout from `began` has
    /// passed.
    pub async fn wait_for_route(
        &mut self,
        segment: &Segment<'_>,
        began: Moment,
    ) -> Result<Vec<HopSession>, Failure> {
        let serving = &self.handle.serving;
        let model = &self.handle.model;
        let mut changes = serving.changed.subscribe();
        let mut missing_since = None;
        loop {
            let obstacle = match self.try_route(segment).await? {
                Ok(sessions) => return Ok(sessions),
                Err(obstacle) => obstacle,
            };
            let now = clock::now();
            let wait = obstacle.describe();
            let is_missing = matches!(obstacle, Obstacle::Missing(_));
            missing_since = is_missing.then(|| missing_since.unwrap_or(now));
            let is_hopeless = || {
                missing_since.is_some_and(|since| now - since >= HOLE_TIMEOUT)
                    || !may_be_covered_soon(&serving.servers(model), segment.blocks, &self.shape)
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
                Obstacle::Full(_) if now - began >= CACHE_TIMEOUT => {
                    let text = format!(
                        "{model} is overloaded: the request waited {CACHE_TIMEOUT} for {wait}"
                    );
                    return Err(FailureKind::Busy.because(text));
                }
                _ if now - began >= LOAD_TIMEOUT => {
                    return Err(FailureKind::TimedOut
                        .because(format!("the request waited {LOAD_TIMEOUT} for {wait}")));
                }
                _ => self.handle.show_waiting_for(wait),
            }
            tokio::time::timeout(AVOID_BUSY.into(), changes.changed())
                .await
                .ok();
        }
    }

    /// The best chain among the servers that are up, and have not just failed this request.
    pub fn route(&self, segment: &Segment) -> Result<Vec<Hop>, Obstacle> {
        let serving = &self.handle.serving;
        let now = clock::now();
        let mut servers = serving.servers(&self.handle.model);
        servers.retain_mut(|server| {
            if let Some(avoided) = self.avoided.get(&server.id)
                && now < avoided.until
            {
                match avoided.reason {
                    // It counts as full, so the request waits for room.
                    AvoidReason::Busy => server.cache_used = server.cache_total,
                    AvoidReason::Lost if server.state.serves() => return false,
                    AvoidReason::Lost => {}
                }
            }
            server.shape.as_ref() == Some(&self.shape)
                && serving.state_of(&server.id.node) == NodeState::Up
        });
        let (from, to) = segment.ends;
        route(
            &servers,
            &Need {
                blocks: segment.blocks,
                tokens: self.tokens,
                from,
                to,
            },
            serving.delays(),
        )
    }

    /// Tries one route after another, until one opens or none is left. It holds no session when it
    /// fails, so two requests never wait for each other.
    async fn try_route(
        &mut self,
        segment: &Segment<'_>,
    ) -> Result<Result<Vec<HopSession>, Obstacle>, Failure> {
        loop {
            match self.route(segment) {
                Ok(hops) => match self.open(hops, segment).await? {
                    Some(sessions) => return Ok(Ok(sessions)),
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

    /// Opens a session on each hop. `None` if any refuses.
    pub async fn open(
        &mut self,
        hops: Vec<Hop>,
        segment: &Segment<'_>,
    ) -> Result<Option<Vec<HopSession>>, Failure> {
        let serving = &self.handle.serving;
        let open = |hop: &Hop| {
            let is_last = hop.blocks.end == segment.blocks.end;
            let opening = SessionRequest {
                session: serving.request_id(),
                server: hop.server.clone(),
                blocks: hop.blocks,
                tokens: self.tokens,
                mode: if is_last { segment.mode } else { Mode::Forward },
                skip_rows: if is_last { segment.skip_rows } else { 0 },
                fingerprint: self.fingerprint.clone(),
            };
            HopSession::open(serving, hop.clone(), opening)
        };
        self.handle.show_waiting_for(format!(
            "{} to take it",
            list(hops.iter().map(|hop| &hop.label))
        ));
        let mut sessions = Vec::new();
        for (result, hop) in join_all(hops.iter().map(open)).await.into_iter().zip(&hops) {
            match result {
                Ok(session) => sessions.push(session),
                Err(FromHop::Lost(cause)) => self.report_loss(hop, &cause)?,
                Err(_) => self.avoid(hop, AvoidReason::Busy, AVOID_BUSY),
            }
        }
        Ok((sessions.len() == hops.len()).then_some(sessions))
    }
}

/// Whether those blocks could have servers soon, with no help from an operator.
fn may_be_covered_soon(servers: &[Server], blocks: Blocks, shape: &Shape) -> bool {
    let alive = || {
        servers
            .iter()
            .filter(|s| s.state.serves_now_or_soon() || s.state == ServerState::Frozen)
    };
    let is_target = |s: &Server, block| s.target.is_some_and(|t| t.has(block));
    let is_assigned = |block| alive().any(|s| is_target(s, block));
    let is_pinned = |block| alive().any(|s| s.pinned && is_target(s, block));
    let movable = alive().filter(|server| !server.pinned);
    let room: usize = movable
        .map(|s| if s.was_complete { s.room } else { s.length })
        .sum();
    let unpinned_blocks = shape.all().range().filter(|&block| !is_pinned(block));
    let awaits_span = alive().any(|server| server.target.is_none());
    awaits_span || blocks.range().all(is_assigned) || room >= unpinned_blocks.count()
}

//! Routing: finds the quickest chain of servers for a request, or says why there is none.
//!
//! Start at [`route`].

use super::{Blocks, Hop, Server};
use crate::cluster::{NodeName, list};

/// What passing a token on costs besides the network, in seconds.
const HANDOVER: f64 = 2e-4;
/// Steps are batched, so each request on a server slows the others by only this share.
const CROWDING: f64 = 0.2;
/// A full cache counts as this share slower, which spreads requests over equal servers.
const FULLNESS: f64 = 0.1;

/// What a request needs of its route.
pub struct Need<'a> {
    pub blocks: Blocks,
    /// The most tokens that the request will pass through the blocks.
    pub tokens: usize,
    /// The node from which the first hop's inputs come.
    pub from: &'a NodeName,
    /// The node to which the last hop's outputs go.
    pub to: &'a NodeName,
}

/// Why a request has no route.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    /// No server holds these blocks, or is about to.
    Missing(Vec<Blocks>),
    /// These servers are still loading these blocks.
    Loading(Vec<Blocks>, Vec<String>),
    /// The KV caches of these servers are full.
    Full(Vec<String>),
    /// The request would not fit even in the empty caches of these servers.
    TooLong(Vec<String>),
}

impl Obstacle {
    /// What the request waits for.
    pub fn describe(&self) -> String {
        match self {
            Self::Missing(holes) => format!("a server for blocks {}", list(holes)),
            Self::Loading(holes, who) => format!("{} to load blocks {}", list(who), list(holes)),
            Self::Full(who) | Self::TooLong(who) => format!("room in the cache of {}", list(who)),
        }
    }
}

/// Finds the quickest chain of servers that have room for the request in their KV caches. If there
/// is none, works out the [`Obstacle`]. `delay` gives the seconds from one node to another.
pub fn route(
    servers: &[Server],
    need: &Need,
    delay: impl Fn(&NodeName, &NodeName) -> f64,
) -> Result<Vec<Hop>, Obstacle> {
    let fit = |server: &Server, bytes: u64| {
        let each = server.token_bytes.saturating_mul(need.tokens as u64);
        usize::try_from(bytes / each.max(1)).unwrap_or(usize::MAX)
    };
    let free = |server: &Server| fit(server, server.cache_total.saturating_sub(server.cache_used));
    if let Some(hops) = quickest(servers, need, free, &delay) {
        return Ok(hops);
    }
    let is_served = |block| {
        servers
            .iter()
            .flat_map(Server::served)
            .any(|s| s.has(block))
    };
    let holes = need.blocks.runs(|block| !is_served(block));
    let will_serve = |server: &Server, block| {
        server.state.counts() && server.target.is_some_and(|target| target.has(block))
    };
    let is_coming = |block| servers.iter().any(|server| will_serve(server, block));
    let missing = need
        .blocks
        .runs(|block| !is_served(block) && !is_coming(block));
    let labels = |chosen: &dyn Fn(&Server) -> bool| {
        let chosen = servers.iter().filter(|server| chosen(server));
        chosen.map(Server::label).collect()
    };
    let is_short = |server: &Server, fits: usize| {
        let mut used = server.served().filter_map(|span| span.overlap(need.blocks));
        used.any(|span| fits < span.len())
    };
    let empty = |server: &Server| fit(server, server.cache_total);
    Err(if !missing.is_empty() {
        Obstacle::Missing(missing)
    } else if !holes.is_empty() {
        let blocks = || holes.iter().flat_map(|hole| hole.range());
        let who = labels(&|server| blocks().any(|block| will_serve(server, block)));
        Obstacle::Loading(holes, who)
    } else if quickest(servers, need, empty, &delay).is_some() {
        Obstacle::Full(labels(&|server| is_short(server, free(server))))
    } else {
        Obstacle::TooLong(labels(&|server| is_short(server, empty(server))))
    })
}

/// The quickest known way to reach a block, with one span of one server as the last hop.
#[derive(Clone, Copy)]
struct Arrival {
    /// The time of one token along the chain so far.
    seconds: f64,
    /// The block at which the last hop starts.
    since: usize,
    /// The hop before it, as an index into the served spans, or `None` if there is none.
    before: Option<usize>,
}

/// Finds the quickest chain by dynamic programming over the blocks. `fits` says for how many blocks
/// a server has room in its cache.
fn quickest(
    servers: &[Server],
    need: &Need,
    fits: impl Fn(&Server) -> usize,
    delay: &impl Fn(&NodeName, &NodeName) -> f64,
) -> Option<Vec<Hop>> {
    let spans = servers
        .iter()
        .flat_map(|s| s.served().map(move |span| (s, span)));
    let spans: Vec<_> = spans.collect();
    let mut arrivals = vec![vec![None::<Arrival>; spans.len()]; need.blocks.end + 1];
    let nearest = |here: &[Option<Arrival>], node: &NodeName, except: Option<usize>| {
        let ways = here.iter().enumerate().filter(|(i, _)| Some(*i) != except);
        let ways = ways.filter_map(|(i, way)| {
            Some((
                way.as_ref()?.seconds + delay(spans[i].0.node(), node),
                Some(i),
            ))
        });
        ways.min_by(|a, b| a.0.total_cmp(&b.0))
    };
    for block in need.blocks.range() {
        for (index, (server, span)) in spans.iter().enumerate().filter(|(_, s)| s.1.has(block)) {
            let entry = match block == need.blocks.start {
                true => Some((delay(need.from, server.node()), None)),
                false => nearest(&arrivals[block], server.node(), Some(index)),
            };
            let Some((so_far, before)) = entry else {
                continue;
            };
            let handover = HANDOVER + server.speed.network.map_or(0.0, f64::recip);
            // A chain may come back to a server, whose cache must then hold both hops.
            let mut room = fits(server);
            let mut end = block;
            let mut last = before;
            while let Some((hop, way)) = last.and_then(|i| Some((spans[i].0, arrivals[end][i]?))) {
                room = room.saturating_sub(if hop.id == server.id {
                    end - way.since
                } else {
                    0
                });
                end = way.since;
                last = way.before;
            }
            let reach = (span.end.min(need.blocks.end) - block).min(room);
            for length in 1..=reach {
                let seconds = so_far + handover + length as f64 * block_seconds(server);
                let known = &mut arrivals[block + length][index];
                if known.is_none_or(|known| seconds < known.seconds) {
                    *known = Some(Arrival {
                        seconds,
                        since: block,
                        before,
                    });
                }
            }
        }
    }
    let mut end = need.blocks.end;
    let mut hops = Vec::new();
    let (_, mut last) = nearest(&arrivals[end], need.to, None)?;
    while let Some(index) = last {
        let Arrival { since, before, .. } = arrivals[end][index]?;
        let server = spans[index].0;
        hops.push(Hop {
            server: server.id.clone(),
            label: server.label(),
            blocks: Blocks { start: since, end },
            seconds: None,
        });
        end = since;
        last = before;
    }
    hops.reverse();
    Some(hops)
}

/// The expected seconds of one step through one block, under the server's present load.
fn block_seconds(server: &Server) -> f64 {
    let fullness = server.cache_used as f64 / server.cache_total.max(1) as f64;
    let alone = server.pace.max(server.speed.compute.recip());
    alone * (1.0 + CROWDING * server.requests as f64 + FULLNESS * fullness.min(1.0))
}

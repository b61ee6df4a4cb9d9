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
    let free = |server: &Server| blocks_in_free_cache(server, need);
    let chain = quickest(servers, need, free, &delay)
        .ok_or_else(|| find_obstacle(servers, need, &delay))?;
    let hop = |(server, blocks): Leg| Hop {
        server: server.id.clone(),
        label: server.label(),
        blocks,
        seconds: None,
    };
    Ok(without_detours(chain, free).into_iter().map(hop).collect())
}

/// One hop of a chain that is being planned.
type Leg<'a> = (&'a Server, Blocks);

/// Merges two hops in a row where one of their servers can compute the blocks of both as quickly.
/// Such a pair wins only by its measured delays, which one late ping can spoil, and it would depend
/// on one more server for the whole request.
fn without_detours(mut chain: Vec<Leg>, fits: impl Fn(&Server) -> usize) -> Vec<Leg> {
    let mut index = 0;
    while index + 1 < chain.len() {
        match merge_with_next(&chain, index, &fits) {
            Some(merged) => {
                chain.splice(index..index + 2, [merged]);
                index = index.saturating_sub(1);
            }
            None => index += 1,
        }
    }
    chain
}

/// The one hop that can replace the hop at `index` and the next, if there is any.
fn merge_with_next<'a>(
    chain: &[Leg<'a>],
    index: usize,
    fits: impl Fn(&Server) -> usize,
) -> Option<Leg<'a>> {
    let (first, first_blocks) = chain[index];
    let (second, second_blocks) = chain[index + 1];
    let both = Blocks::at(first_blocks.start, first_blocks.len() + second_blocks.len());
    let can_take_both = |server: &&Server| {
        let other_hops = chain[..index].iter().chain(&chain[index + 2..]).copied();
        server.served_spans().any(|span| span.covers(both))
            && blocks_on(server, other_hops) + both.len() <= fits(server)
    };
    let alone = |server: &Server| hop_seconds(server, both.len());
    let apart = hop_seconds(first, first_blocks.len()) + hop_seconds(second, second_blocks.len());
    let able = [first, second].into_iter().filter(can_take_both);
    let quicker = able.min_by(|a, b| alone(a).total_cmp(&alone(b)))?;
    (alone(quicker) <= apart).then_some((quicker, both))
}

/// How many blocks of these hops that server computes.
fn blocks_on<'a>(server: &Server, hops: impl Iterator<Item = Leg<'a>>) -> usize {
    let own = hops.filter(|(other, _)| other.id == server.id);
    own.map(|(_, blocks)| blocks.len()).sum()
}

/// For how many blocks the request's KV cache fits into `bytes` of that server.
fn blocks_that_fit(server: &Server, need: &Need, bytes: u64) -> usize {
    let block_bytes = server.token_bytes.saturating_mul(need.tokens as u64);
    usize::try_from(bytes / block_bytes.max(1)).unwrap_or(usize::MAX)
}

fn blocks_in_free_cache(server: &Server, need: &Need) -> usize {
    let free = server.cache_total.saturating_sub(server.cache_used);
    blocks_that_fit(server, need, free)
}

/// Works out why a request has no route.
fn find_obstacle(
    servers: &[Server],
    need: &Need,
    delay: &impl Fn(&NodeName, &NodeName) -> f64,
) -> Obstacle {
    let is_served = |block| {
        servers
            .iter()
            .flat_map(Server::served_spans)
            .any(|s| s.has(block))
    };
    let holes = need.blocks.runs(|block| !is_served(block));
    let will_serve = |server: &Server, block| {
        server.state.serves_now_or_soon() && server.target.is_some_and(|target| target.has(block))
    };
    let is_coming = |block| servers.iter().any(|server| will_serve(server, block));
    let missing = need
        .blocks
        .runs(|block| !is_served(block) && !is_coming(block));
    let labels = |chosen: &dyn Fn(&Server) -> bool| {
        let chosen = servers.iter().filter(|server| chosen(server));
        chosen.map(Server::label).collect()
    };
    let lacks_room = |server: &Server, fits: usize| {
        let mut used = server
            .served_spans()
            .filter_map(|span| span.overlap(need.blocks));
        used.any(|span| fits < span.len())
    };
    let fits_now = |server: &Server| blocks_in_free_cache(server, need);
    let fits_if_empty = |server: &Server| blocks_that_fit(server, need, server.cache_total);
    if !missing.is_empty() {
        Obstacle::Missing(missing)
    } else if !holes.is_empty() {
        let blocks = || holes.iter().flat_map(|hole| hole.range());
        let who = labels(&|server| blocks().any(|block| will_serve(server, block)));
        Obstacle::Loading(holes, who)
    } else if quickest(servers, need, fits_if_empty, delay).is_some() {
        Obstacle::Full(labels(&|server| lacks_room(server, fits_now(server))))
    } else {
        Obstacle::TooLong(labels(&|server| lacks_room(server, fits_if_empty(server))))
    }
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
fn quickest<'a>(
    servers: &'a [Server],
    need: &Need,
    fits: impl Fn(&Server) -> usize,
    delay: &impl Fn(&NodeName, &NodeName) -> f64,
) -> Option<Vec<Leg<'a>>> {
    let spans = servers
        .iter()
        .flat_map(|s| s.served_spans().map(move |span| (s, span)));
    let spans: Vec<_> = spans.collect();
    // `arrivals[block][index]` is the quickest chain up to `block` that ends in `spans[index]`.
    let mut arrivals = vec![vec![None::<Arrival>; spans.len()]; need.blocks.end + 1];
    // Of the chains that end at one block, the first to get to `node`: its time and last span.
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
            // A chain may come back to a server, whose cache must then hold both hops.
            let earlier_hops = hops_backwards(&spans, &arrivals, block, before);
            let room = fits(server).saturating_sub(blocks_on(server, earlier_hops));
            let reach = (span.end.min(need.blocks.end) - block).min(room);
            for length in 1..=reach {
                let seconds = so_far + hop_seconds(server, length);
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
    let end = need.blocks.end;
    let (_, last) = nearest(&arrivals[end], need.to, None)?;
    let mut hops: Vec<_> = hops_backwards(&spans, &arrivals, end, last).collect();
    hops.reverse();
    Some(hops)
}

/// The hops, last first, of the chain that reaches block `end` through the span at index `last`.
fn hops_backwards<'a>(
    spans: &[(&'a Server, Blocks)],
    arrivals: &[Vec<Option<Arrival>>],
    mut end: usize,
    mut last: Option<usize>,
) -> impl Iterator<Item = Leg<'a>> {
    std::iter::from_fn(move || {
        let index = last?;
        let Arrival { since, before, .. } = arrivals[end][index]?;
        let blocks = Blocks { start: since, end };
        end = since;
        last = before;
        Some((spans[index].0, blocks))
    })
}

/// The expected seconds of one step through that many blocks of a server, and of passing it on.
fn hop_seconds(server: &Server, blocks: usize) -> f64 {
    let handover = HANDOVER + server.speed.network.map_or(0.0, f64::recip);
    handover + blocks as f64 * block_seconds(server)
}

/// The expected seconds of one step through one block, under the server's present load.
fn block_seconds(server: &Server) -> f64 {
    let fullness = server.cache_used as f64 / server.cache_total.max(1) as f64;
    let alone = server.pace.max(server.speed.compute.recip());
    alone * (1.0 + CROWDING * server.requests as f64 + FULLNESS * fullness.min(1.0))
}

//! Keeps the nodes' answers to queries about their datasets, and collects the answer that is on its
//! way. One query is sent at a time.
//!
//! A query goes through `QueryCache::begin`, `on_reply` and `insert`. `get` looks up its answer.

use zwerm_core::cluster::{Duration, NodeName};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::data::{Answer, Query};

use crate::ui::view::Reply;

/// An answer is fetched again after this long, so that changes made without a job show too.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);
const FAILURE_LIFETIME: Duration = Duration::from_secs(3);
/// Beyond about this many answers, the oldest are dropped.
const MAX_ENTRIES: usize = 64;

/// A query, and the node that it is for. It is the cache's key.
#[derive(Clone, PartialEq)]
pub struct NodeQuery {
    pub node: NodeName,
    pub query: Query,
}

/// An answer, or why there is none.
pub type QueryResult = Result<Answer, String>;

#[derive(Default)]
pub struct QueryCache {
    /// Oldest first.
    entries: Vec<CachedQuery>,
    in_flight: Option<InFlight>,
}

struct CachedQuery {
    query: NodeQuery,
    result: QueryResult,
    /// `None` after [`QueryCache::expire_all`].
    expires_at: Option<Duration>,
}

struct InFlight {
    query: NodeQuery,
    /// The part of the answer that has arrived so far.
    answer: Answer,
    /// The path that the node is waiting for, if its disk is slow.
    waits_for: Option<String>,
}

/// What the cache has for a query.
pub enum Lookup<'a> {
    Answer(&'a Answer),
    Failed(&'a str),
    /// The node is waiting for this path.
    Slow(&'a str),
    NotYet,
}

impl QueryCache {
    /// Looks up a query. An answer that has expired is still given, until a new one has come.
    pub fn get(&self, query: &NodeQuery) -> Lookup<'_> {
        if let Some(in_flight) = &self.in_flight
            && in_flight.query == *query
            && let Some(path) = &in_flight.waits_for
        {
            return Lookup::Slow(path);
        }
        match self.entry(query).map(|entry| &entry.result) {
            Some(Ok(answer)) => Lookup::Answer(answer),
            Some(Err(cause)) => Lookup::Failed(cause),
            None => Lookup::NotYet,
        }
    }

    pub fn is_fresh(&self, query: &NodeQuery, now: Duration) -> bool {
        let expires_at = self.entry(query).and_then(|entry| entry.expires_at);
        expires_at.is_some_and(|expires_at| now <= expires_at)
    }

    /// Marks every answer as stale, and abandons the query in flight, so that all are sent again.
    pub fn expire_all(&mut self) {
        for entry in &mut self.entries {
            entry.expires_at = None;
        }
        self.in_flight = None;
    }

    /// Notes that this query is being sent, in place of any other. Returns false if it is already
    /// on its way.
    pub fn begin(&mut self, query: &NodeQuery) -> bool {
        if matches!(&self.in_flight, Some(in_flight) if in_flight.query == *query) {
            return false;
        }
        self.in_flight = Some(InFlight {
            query: query.clone(),
            answer: Answer::Text {
                text: String::new(),
            },
            waits_for: None,
        });
        true
    }

    /// Takes the next part of the reply. After the last, it returns the query and its result.
    pub fn on_reply(&mut self, reply: Reply) -> Option<(NodeQuery, QueryResult)> {
        match reply {
            Ok(Some(part)) => {
                self.in_flight.as_mut()?.add(part);
                None
            }
            Ok(None) => {
                let InFlight { query, answer, .. } = self.in_flight.take()?;
                Some((query, Ok(answer)))
            }
            Err(failure) => Some((self.in_flight.take()?.query, Err(failure.message))),
        }
    }

    /// Stores a query's result, in place of any earlier one.
    pub fn insert(&mut self, query: NodeQuery, result: QueryResult, now: Duration) {
        let lifetime = match result {
            Ok(_) => ANSWER_LIFETIME,
            Err(_) => FAILURE_LIFETIME,
        };
        self.entries.retain(|entry| entry.query != query);
        self.entries
            .drain(..self.entries.len().saturating_sub(MAX_ENTRIES));
        self.entries.push(CachedQuery {
            query,
            result,
            expires_at: Some(now + lifetime),
        });
    }

    fn entry(&self, query: &NodeQuery) -> Option<&CachedQuery> {
        self.entries.iter().find(|entry| entry.query == *query)
    }
}

impl InFlight {
    /// Text comes in parts, which are joined. Any other answer comes whole.
    fn add(&mut self, part: ReplyPart) {
        match part {
            ReplyPart::Waiting { text } => self.waits_for = Some(text),
            ReplyPart::Data { answer } => match (&mut self.answer, *answer) {
                (Answer::Text { text }, Answer::Text { text: more }) => *text += &more,
                (earlier, answer) => *earlier = answer,
            },
            _ => {}
        }
    }
}

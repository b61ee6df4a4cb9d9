//! The store's state machine: what each input and each request does.
//!
//! Start at [`Store::apply`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytesize::ByteSize;

use super::barriers::Barriers;
use super::jobs::Jobs;
use super::links::Links;
use super::messages::{ClientId, weight};
use super::table::{Archived, KeyEntry, Table};
use super::waits::{Goal, Wait, Waits};
use super::{
    Blob, Client, ClientNo, Input, MAX_CLIENTS, MAX_MESSAGE, Process, Protocol, Reply, Request,
    Spec, Store,
};
use crate::cluster::{Duration, NodeName};

impl Store {
    pub fn new(spec: Spec) -> Self {
        Self {
            table: Table::new(spec.memory),
            spec,
            waits: Waits::default(),
            barriers: Barriers::default(),
            clients: BTreeMap::new(),
            links: Links::new(),
            empty_since: None,
            jobs: Jobs::separated(),
            leftover_used: None,
            local: VecDeque::new(),
            nodes_with_replies: BTreeSet::new(),
        }
    }

    /// Applies an input, and returns whether the state has changed. If so, the input must be in the
    /// journal before any reply leaves.
    pub fn apply(&mut self, now: Duration, input: &Input) -> bool {
        match input {
            Input::Local { client, request } => {
                return self.take(now, &ClientId(self.spec.home.clone(), *client), request);
            }
            Input::Remote {
                node,
                first,
                requests,
                heard,
            } => return self.take_batch(now, node, (*first, *heard), requests),
            Input::Attach { node, resume } => self.attach(now, node, *resume),
            Input::Detach { node } => self.detach(now, node),
            Input::Restart => self.restart(now),
            Input::Tick => {
                let has_ended = self.end_job_if_idle(now);
                return self.drop_lost_endpoints(now) || has_ended;
            }
            Input::SeparateJobs => return self.jobs.separate(),
            Input::JobEnded => self.end_job(),
            Input::Set { key, value } => {
                let entry = KeyEntry {
                    value: value.clone(),
                    is_integer: false,
                    era: self.era_of_operators_key(),
                };
                return self
                    .table
                    .insert(key, entry)
                    .map(|()| self.written(key))
                    .is_ok();
            }
            Input::Reset => self.reset(now),
        }
        true
    }

    /// The next reply for the home's own endpoint.
    pub fn poll_local(&mut self) -> Option<(ClientNo, Reply)> {
        self.local.pop_front()
    }

    /// The next node whose endpoint has new replies to fetch.
    pub fn poll_node_with_replies(&mut self) -> Option<NodeName> {
        self.nodes_with_replies.pop_first()
    }

    /// A key's value as the operator sees it: the present job's, or else an earlier job's.
    pub fn value(&self, key: &Blob) -> Option<&Blob> {
        match self.table.archive.get(key) {
            Some(Archived::Value(value)) => Some(value),
            _ => self.table.value(key),
        }
    }

    pub fn has_waiters(&self) -> bool {
        self.waits.len() > 0
    }

    /// The memory that the keys, values and queues take.
    pub fn bytes(&self) -> u64 {
        self.table.bytes
    }

    /// Handles one client's request, and returns whether the state has changed.
    pub(super) fn take(&mut self, now: Duration, client: &ClientId, request: &Request) -> bool {
        let result = match request {
            Request::Open { protocol } => self.open(client, *protocol).map(|()| true),
            _ if !self.clients.contains_key(client) => Ok(false),
            _ if request.may_wait() && self.waits.has(client) => {
                Err("it began a wait while in another".to_owned())
            }
            _ => {
                let is_first_use = self.note_leftover(request);
                self.carry_out(now, client, request)
                    .map(|has_changed| has_changed || is_first_use)
            }
        };
        result.unwrap_or_else(|cause| {
            self.refuse(now, client, cause);
            true
        })
    }

    /// Executes a request. Returns whether the state has changed, or why the client is refused.
    fn carry_out(
        &mut self,
        now: Duration,
        client: &ClientId,
        request: &Request,
    ) -> Result<bool, String> {
        let (reply, has_changed) = match request {
            Request::Identify { process } => {
                self.clients
                    .entry(client.clone())
                    .and_modify(|own| own.process = *process);
                (None, true)
            }
            Request::Close => {
                self.close(now, client);
                (None, true)
            }
            Request::Set { pairs } => {
                self.table.check_room(
                    pairs
                        .iter()
                        .map(|(key, value)| self.table.growth(key, value))
                        .sum(),
                )?;
                for (key, value) in pairs {
                    self.set(key, value, false)?;
                }
                (None, true)
            }
            Request::Put {
                key,
                value,
                is_integer,
            } => {
                self.set(key, value, *is_integer)?;
                (Some(Reply::Stored), true)
            }
            Request::CompareSet {
                key,
                expected,
                value,
            } => {
                let old = self.table.value(key).cloned();
                let agrees = old
                    .as_ref()
                    .map_or(expected.is_empty(), |old| old == expected);
                if agrees {
                    self.set(key, value, false)?;
                }
                let shown = if agrees {
                    value.clone()
                } else {
                    old.unwrap_or_else(|| expected.clone())
                };
                (
                    Some(Reply::Values {
                        values: vec![shown],
                    }),
                    agrees,
                )
            }
            Request::Add { key, amount } => {
                let number = self.table.add(key, *amount)?;
                self.written(key);
                (Some(Reply::Number { number }), true)
            }
            Request::Append { key, value } => {
                self.table.append(key, value)?;
                self.written(key);
                (None, true)
            }
            Request::Delete { key } => {
                let existed = self.table.remove(key).is_some();
                if existed {
                    self.barriers.forget_key(key);
                }
                (
                    Some(Reply::Number {
                        number: existed.into(),
                    }),
                    existed,
                )
            }
            Request::Push { key, value } => {
                self.table.push(key, value.clone())?;
                self.wake_queue_waiter(key);
                (None, true)
            }
            Request::Pop { key } => {
                self.take_woken_for(client);
                let length = self.table.queue_length(key) as i64;
                let value = self.table.pop(key);
                (Some(Reply::Popped { length, value }), true)
            }
            Request::Wait { keys } => match self.wait(now, client, keys)? {
                true => (None, true),
                false => (Some(Reply::Released), false),
            },
            Request::CancelWait => {
                self.stop_waiting(client);
                (Some(Reply::Cancelled), true)
            }
            Request::Barrier { key, size } => self
                .arrive(now, client, key, *size)
                .map(|()| (None, true))?,
            Request::Gather => self.gather(now, client).map(|()| (None, true))?,
            question => (Some(self.answer(question)?), false),
        };
        if let Some(reply) = reply {
            self.reply(client, reply);
        }
        Ok(has_changed)
    }

    /// Answers a request that only reads.
    fn answer(&self, question: &Request) -> Result<Reply, String> {
        let table = &self.table;
        let bounded =
            |blobs: Vec<Blob>| match blobs.iter().map(|blob| 8 + blob.len()).sum::<usize>()
                > MAX_MESSAGE + 8
            {
                true => Err(format!(
                    "its reply would be longer than {}",
                    ByteSize(MAX_MESSAGE as u64)
                )),
                false => Ok(blobs),
            };
        Ok(match question {
            Request::Get { keys } => Reply::Values {
                values: bounded(
                    keys.iter()
                        .map(|key| table.value(key).cloned().unwrap_or_default())
                        .collect(),
                )?,
            },
            Request::Fetch { key } => match table.entries.get(key) {
                Some(entry) => Reply::Found {
                    value: entry.value.clone(),
                    is_integer: entry.is_integer,
                },
                None => Reply::Missing { key: key.clone() },
            },
            Request::Check { keys } => Reply::Checked {
                is_ready: keys.iter().all(|key| table.has(key)),
            },
            Request::CountKeys => Reply::Number {
                number: table.entries.len() as i64,
            },
            Request::QueueLength { key } => Reply::Number {
                number: table.queue_length(key) as i64,
            },
            Request::ListKeys => Reply::Keys {
                keys: bounded(table.entries.keys().cloned().collect())?,
            },
            Request::Ping { nonce } => Reply::Pong { nonce: *nonce },
            _ => return Err("that request is not a query".to_owned()),
        })
    }

    fn open(&mut self, client: &ClientId, protocol: Protocol) -> Result<(), String> {
        if self.clients.len() >= MAX_CLIENTS {
            return Err(format!(
                "the store has {MAX_CLIENTS} connections, which is its limit"
            ));
        }
        self.join_job(protocol);
        self.clients.insert(
            client.clone(),
            Client {
                protocol,
                process: Process::default(),
                woken_for: None,
            },
        );
        Ok(())
    }

    /// Removes a client. If it was the last, a PyTorch job ends, and a CuPy job begins its idle
    /// time.
    pub(super) fn close(&mut self, now: Duration, client: &ClientId) {
        match self
            .remove_client(client)
            .filter(|_| self.clients.is_empty())
        {
            Some(last) if last.protocol == Protocol::Pytorch => self.end_job(),
            Some(_) => self.empty_since = Some(now),
            None => {}
        }
    }

    pub(super) fn remove_client(&mut self, client: &ClientId) -> Option<Client> {
        self.stop_waiting(client);
        self.barriers.leave(client);
        self.clients.remove(client)
    }

    /// Tells a client why its request was refused, and closes its connection.
    fn refuse(&mut self, now: Duration, client: &ClientId, cause: String) {
        self.reply(client, Reply::Refused { cause });
        self.close(now, client);
    }

    /// Notes the first use of an earlier job's key, and returns whether this request is that use.
    fn note_leftover(&mut self, request: &Request) -> bool {
        let keys = match request {
            _ if self.leftover_used.is_some() => return false,
            Request::Get { keys } | Request::Check { keys } | Request::Wait { keys } => {
                keys.as_slice()
            }
            Request::Add { key, .. }
            | Request::Append { key, .. }
            | Request::Barrier { key, .. }
            | Request::CompareSet { key, .. }
            | Request::Fetch { key }
            | Request::Pop { key } => std::slice::from_ref(key),
            _ => &[],
        };
        self.leftover_used = keys.iter().find(|key| self.table.is_leftover(key)).cloned();
        self.leftover_used.is_some()
    }

    fn set(&mut self, key: &Blob, value: &Blob, is_integer: bool) -> Result<(), String> {
        self.table.set(key, value.clone(), is_integer)?;
        self.written(key);
        Ok(())
    }

    /// Releases the clients for which `key` was the last missing key.
    pub(super) fn written(&mut self, key: &Blob) {
        for client in self
            .waits
            .reach(&Goal::Key { key: key.clone() }, usize::MAX)
        {
            self.reply(&client, Reply::Released);
        }
    }

    /// Wakes one waiter of a queue.
    fn wake_queue_waiter(&mut self, key: &Blob) {
        for client in self.waits.reach(&Goal::Key { key: key.clone() }, 1) {
            self.reply(&client, Reply::Released);
            self.clients
                .entry(client)
                .and_modify(|own| own.woken_for = Some(key.clone()));
        }
    }

    /// Clears and returns the queue that the client was woken for.
    fn take_woken_for(&mut self, client: &ClientId) -> Option<Blob> {
        self.clients.get_mut(client)?.woken_for.take()
    }

    /// Makes the client wait for the missing keys, and returns whether there are any.
    fn wait(&mut self, now: Duration, client: &ClientId, keys: &[Blob]) -> Result<bool, String> {
        let missing = || keys.iter().filter(|key| !self.table.has(key));
        if missing().next().is_none() {
            return Ok(false);
        }
        self.table
            .check_room(self.waits.bytes() + weight(missing()))?;
        let goals = missing()
            .map(|key| Goal::Key { key: key.clone() })
            .collect();
        self.waits.insert(Wait {
            client: client.clone(),
            since: now,
            goals,
            size: 0,
        });
        Ok(true)
    }

    /// Ends a client's wait. If a push had just woken it, the next waiter of that queue is woken
    /// instead.
    fn stop_waiting(&mut self, client: &ClientId) {
        self.waits.remove(client);
        if let Some(key) = self
            .take_woken_for(client)
            .filter(|key| self.table.queue_length(key) > 0)
        {
            self.wake_queue_waiter(&key);
        }
    }

    /// Empties the store. Clients at a barrier are refused, since its count is gone. Clients that
    /// wait for keys keep waiting.
    fn reset(&mut self, now: Duration) {
        let is_at_barrier = |wait: &&Wait| !matches!(wait.goals.first(), Some(Goal::Key { .. }));
        let stranded: Vec<_> = self
            .waits
            .all()
            .filter(is_at_barrier)
            .map(|wait| wait.client.clone())
            .collect();
        for client in stranded {
            self.refuse(
                now,
                &client,
                "the store was reset while it waited at a barrier".to_owned(),
            );
        }
        self.table = Table::new(self.spec.memory);
        self.barriers = Barriers::default();
        self.leftover_used = None;
    }
}

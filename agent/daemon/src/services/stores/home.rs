//! A store at its home node: its state machine, its journal, and the links from other nodes'
//! endpoints.
//!
//! `Home::apply` gives an input to the state machine, and `commit` writes the journal and then
//! releases the replies. So no reply leaves before its inputs are in the journal. While the journal
//! cannot be written, no request is accepted or answered.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;
use zwerm_core::cluster::{Duration, Level, NodeName};
use zwerm_core::store::{Blob, Contents, Detail, Input, Resume, Store, StoreRecord};
use zwerm_net::{Channel, lane};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::store::{Batch, Requests, Welcome};

use super::clients::Clients;
use super::context::StoreContext;
use super::journal::{self, Journal};
use super::{link, processes};
use crate::node::clock;

pub struct Home {
    context: Arc<StoreContext>,
    clients: Rc<Clients>,
    /// The wall clock when the agent started. The store's time is this plus the uptime.
    started_at: Duration,
    state: RefCell<State>,
    /// Wakes the task that writes the journal.
    uncommitted: Notify,
}

struct State {
    store: Store,
    journal: Journal,
    /// Why the journal cannot be written, while that is so.
    fault: Option<String>,
    /// Wakes the writer of each endpoint's newest link.
    links: BTreeMap<NodeName, Rc<Notify>>,
    /// The background sync of the journal that was started last.
    syncing: Option<JoinHandle<()>>,
    /// The background compaction of the journal that was started last.
    compacting: Option<JoinHandle<()>>,
}

fn is_idle(work: Option<&JoinHandle<()>>) -> bool {
    work.is_none_or(JoinHandle::is_finished)
}

impl Home {
    /// Replays the store's journal, or creates one for a new store.
    pub fn open(context: Arc<StoreContext>, clients: Rc<Clients>) -> Result<Self> {
        context.make_folder()?;
        let StoreRecord { id, spec, .. } = &context.record;
        match context.homes.has(*id) {
            true => journal::check_not_emptied(&context.folder)?,
            false => journal::create_if_missing(&context.folder, spec)?,
        }
        let (journal, store, lost) = Journal::open(&context.folder)?;
        context.homes.add(*id);
        if lost > 0 {
            let text = format!(
                "has a journal whose last {lost} bytes are a write that was cut short; it goes on with all before them"
            );
            context.log(Level::Warning, "store_journal_torn", &text);
        }
        let started_at =
            Duration::from_millis(jiff::Timestamp::now().as_millisecond().unsigned_abs())
                - clock::uptime();
        let state = State {
            store,
            journal,
            fault: None,
            links: BTreeMap::new(),
            syncing: None,
            compacting: None,
        };
        let home = Self {
            context,
            clients,
            started_at,
            state: state.into(),
            uncommitted: Notify::new(),
        };
        home.apply(&Input::SeparateJobs);
        home.apply(&Input::Restart);
        home.look_for_end_of_job();
        // On a full disk it opens all the same, and shows that as its fault.
        home.sync().ok();
        Ok(home)
    }

    fn now(&self) -> Duration {
        self.started_at + clock::uptime()
    }

    pub fn fault(&self) -> Option<String> {
        self.state.borrow().fault.clone()
    }

    pub fn report(&self, detail: Detail) -> Contents {
        let store = &self.state.borrow().store;
        let nodes = if store.has_waiters() {
            self.context.cluster.roster.nodes()
        } else {
            Vec::new()
        };
        store.report(self.now(), &nodes, detail)
    }

    /// A key's value. A key that has no prefix, such as `init/`, is found by its name too.
    pub fn value(&self, key: &Blob) -> Option<Blob> {
        let store = &self.state.borrow().store;
        store
            .value(key)
            .or_else(|| store.value(&key.name().into()))
            .cloned()
    }

    /// Applies an input, and commits it. Returns whether it changed the store.
    pub fn apply(&self, input: &Input) -> bool {
        let has_changed = self.apply_uncommitted(input);
        self.commit();
        has_changed
    }

    /// Blocks until every input so far would survive a power cut.
    pub fn sync(&self) -> Result<(), String> {
        self.fault().map_or(Ok(()), Err)?;
        let sync = self.state.borrow_mut().journal.prepare_sync();
        sync().map_err(|error| format!("cannot sync its journal: {error}"))
    }

    /// Applies an input, and commits it a moment later: the changes of all clients that are ready
    /// now then share one write to the journal.
    pub fn apply_soon(&self, input: &Input) {
        self.apply_uncommitted(input);
        let has_unwritten = self.state.borrow().journal.has_unwritten();
        if has_unwritten {
            self.uncommitted.notify_one()
        } else {
            self.commit()
        }
    }

    /// The task that commits the inputs of `apply_soon`.
    pub async fn keep_committing(self: Rc<Self>) {
        loop {
            self.uncommitted.notified().await;
            self.commit();
        }
    }

    fn apply_uncommitted(&self, input: &Input) -> bool {
        let now = self.now();
        let state = &mut *self.state.borrow_mut();
        let has_changed = state.store.apply(now, input);
        if has_changed {
            state.journal.push(now, input);
        }
        has_changed
    }

    /// Writes the journal, and then releases the replies.
    pub fn commit(&self) {
        let state = &mut *self.state.borrow_mut();
        if let Err(error) = state.journal.write() {
            let fault = format!(
                "cannot write its journal in {}: {error}",
                self.context.folder.display()
            );
            if state.fault.replace(fault.clone()).is_none() {
                self.context.log(Level::Error, "store_failed", &fault);
            }
            return;
        }
        if state.fault.take().is_some() {
            self.context
                .log(Level::Info, "store_recovered", "writes its journal again");
            self.clients.room.notify_waiters();
        }
        while let Some((client, reply)) = state.store.poll_local() {
            self.clients.deliver(client, reply);
        }
        while let Some(node) = state.store.poll_node_with_replies() {
            if let Some(has_output) = state.links.get(&node) {
                has_output.notify_one();
            }
        }
    }

    /// Ends the clients' job if all processes that the agent's last stop disconnected have since
    /// exited.
    fn look_for_end_of_job(&self) {
        let pids: Vec<_> = self.state.borrow().store.cut_off_processes().collect();
        if !pids.is_empty() && !pids.into_iter().any(processes::is_alive) {
            self.apply(&Input::JobEnded);
        }
    }

    /// Periodic work: expires waits, and syncs or compacts the journal in the background.
    pub fn tick(&self) {
        self.look_for_end_of_job();
        self.apply(&Input::Tick);
        let state = &mut *self.state.borrow_mut();
        if is_idle(state.syncing.as_ref()) && !state.journal.is_synced() {
            state.syncing = Some(self.in_background("sync", state.journal.prepare_sync()));
        }
        if state.journal.needs_compaction(&state.store) && is_idle(state.compacting.as_ref()) {
            let work = state.journal.compact(state.store.clone());
            state.compacting = Some(self.in_background("compact", move || work?()));
        }
    }

    /// Runs slow work on the journal on a blocking thread, and logs its failure.
    fn in_background(
        &self,
        action: &'static str,
        work: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> JoinHandle<()> {
        let context = self.context.clone();
        spawn_blocking(move || {
            if let Err(error) = work() {
                context.log(
                    Level::Error,
                    "store_not_saved",
                    &format!("cannot {action} its journal: {error}"),
                );
            }
        })
    }

    /// Serves another node's endpoint, until its lane fails or a newer link from that node replaces
    /// it.
    pub async fn serve_link(self: Rc<Self>, node: NodeName, resume: Resume, channel: Channel) {
        let has_output = Rc::new(Notify::new());
        let older = self
            .state
            .borrow_mut()
            .links
            .insert(node.clone(), has_output.clone());
        if let Some(older) = older {
            // Its writer wakes, finds that it is no longer the newest, and ends.
            older.notify_one();
        }
        self.apply(&Input::Attach {
            node: node.clone(),
            resume,
        });
        if let Err(error) = self
            .run_link(&node, resume.heard, &has_output, channel)
            .await
        {
            tracing::debug!(
                "the link from {node} to store {} has ended: {error}",
                self.context.record.spec.name
            );
        }
        if self.is_newest(&node, &has_output) {
            self.state.borrow_mut().links.remove(&node);
            self.apply(&Input::Detach { node });
        }
    }

    fn is_newest(&self, node: &NodeName, link: &Rc<Notify>) -> bool {
        self.state
            .borrow()
            .links
            .get(node)
            .is_some_and(|newest| Rc::ptr_eq(newest, link))
    }

    /// Welcomes an endpoint, and then applies its requests and sends their replies. `heard` is how
    /// many replies it has had.
    async fn run_link(
        &self,
        node: &NodeName,
        heard: u64,
        has_output: &Rc<Notify>,
        mut channel: Channel,
    ) -> io::Result<()> {
        let applied = || match self.fault() {
            Some(fault) => Err(io::Error::other(fault)),
            None if !self.is_newest(node, has_output) => {
                Err(io::Error::other("a newer one has taken its place"))
            }
            None => Ok(self.state.borrow().store.applied(node)),
        };
        lane::move_to(&mut channel.lane, &tokio::runtime::Handle::current())?;
        timeout(
            link::IDLE_TIMEOUT.into(),
            Cbor.write(
                &mut channel.lane,
                &Welcome {
                    applied: applied()?,
                },
            ),
        )
        .await??;
        let requests_applied =
            || applied()?.ok_or_else(|| io::Error::other("its clients have been given up"));
        let next = |first| {
            self.commit();
            Ok(Batch {
                first,
                had: requests_applied()?,
                messages: self.state.borrow().store.unheard(node, first),
            })
        };
        let receive = |Requests {
                           first,
                           messages,
                           had: heard,
                       }| {
            if first != requests_applied()? {
                return Err(io::Error::other("its requests are out of order"));
            }
            self.apply(&Input::Remote {
                node: node.clone(),
                first,
                requests: messages,
                heard,
            });
            Ok(())
        };
        link::run_link(&mut channel.lane, heard, has_output, next, receive).await
    }
}

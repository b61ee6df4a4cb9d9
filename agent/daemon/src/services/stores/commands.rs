//! Operators' commands about stores: opening and closing one, and reading or changing its keys.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::timeout;
use zwerm_core::cluster::{Duration, StoreName};
use zwerm_core::store::{Blob, Input, MAX_KEY, MAX_VALUE, Spec, StoreRecord};
use zwerm_proto::command::{Action, CommandResult};
use zwerm_proto::console::ReplyPart;
use zwerm_proto::store::{StoreAction, StoreAnswer, StoreQuestion};
use zwerm_proto::{Failure, FailureKind};

use super::StoreService;
use super::thread::HomeRequest;
use crate::services::framework::{Caller, Handler, Stream};

/// The most stores that a cluster may have open.
const MAX_STORES: usize = 64;
/// How long a store's thread has to answer. It is shorter than a console's timeout.
const THREAD_TIMEOUT: Duration = Duration::from_secs(4);
/// A value goes to a console in parts of this size.
const VALUE_PART_BYTES: usize = 1 << 20;

/// Chooses how a store command runs. `None` if the command is not about stores.
pub fn handler(stores: Arc<StoreService>, action: Action, caller: Caller) -> Option<Handler> {
    let change = match action {
        Action::Store { action } => action,
        Action::AskStore(question) => return Some(Handler::streamed(move || stores.ask(question))),
        _ => return None,
    };
    Some(match change {
        StoreAction::Open { spec } => {
            let beyond = stores.beyond_this_node(&spec);
            Handler::blocking(move || stores.open(*spec, caller.name)).beyond_this_node(beyond)
        }
        StoreAction::Close { name, id } => {
            let beyond = stores
                .find(&name)
                .and_then(|store| stores.beyond_this_node(&store.spec));
            Handler::blocking(move || stores.close(&name, id)).beyond_this_node(beyond)
        }
        StoreAction::Set {
            name,
            id,
            key,
            value,
        } => Handler::future(async move { stores.set(&name, id, key, value).await }),
        StoreAction::Reset { name, id } => Handler::future(async move {
            stores
                .ask_home(&name, id, |answer| HomeRequest::Apply(Input::Reset, answer))
                .await?;
            Ok(format!("reset store {name}"))
        }),
    })
}

impl StoreService {
    /// Writes the record of a new store. Opening one again with the same settings changes nothing.
    fn open(&self, spec: Spec, by: String) -> CommandResult {
        spec.check().map_err(Failure::usage)?;
        let name = spec.name.clone();
        match self.find(&name) {
            Some(store) if store.spec == spec => Ok(format!("store {name} was open already")),
            Some(_) => Err(FailureKind::Failed
                .because(format!("store {name} is open already, with other settings"))
                .hint(format!(
                    "`zwerm store show {name}` gives them; close it, or take another name"
                ))),
            None if self.open_stores().len() >= MAX_STORES => Err(FailureKind::Failed
                .because(format!("a cluster has {MAX_STORES} stores at most"))
                .hint("`zwerm store close NAME` removes one")),
            None => {
                let id = rand::random();
                self.write_record(&name, Some(&StoreRecord { id, spec, by }))?;
                Ok(format!("opened store {name}"))
            }
        }
    }

    fn close(&self, name: &StoreName, id: u32) -> CommandResult {
        if self.find(name).is_none_or(|store| store.id != id) {
            return Err(
                FailureKind::Failed.because(format!("store {name} has been closed already"))
            );
        }
        let tombstone = None;
        self.write_record(name, tombstone)?;
        Ok(format!("closed store {name}"))
    }

    /// Sets a key, and returns once that is synced to the store's journal.
    async fn set(&self, name: &StoreName, id: u32, key: Blob, value: Blob) -> CommandResult {
        if key.len() > MAX_KEY || value.len() > MAX_VALUE {
            let text = format!("a key may have {MAX_KEY} bytes, and a value {MAX_VALUE}");
            return Err(FailureKind::Usage.because(text));
        }
        let done = format!("set \"{key}\" in store {name}");
        self.ask_home(name, id, |answer| {
            HomeRequest::Apply(Input::Set { key, value }, answer)
        })
        .await?;
        Ok(done)
    }

    /// Streams one key's value or, with no key, a report of the whole store.
    fn ask(self: Arc<Self>, StoreQuestion { name, id, key }: StoreQuestion) -> Stream {
        let waiting_for = format!("store {name}");
        let bulk_runtime = self.bulk_runtime.clone();
        let capacity = 1;
        Stream::spawn(
            &bulk_runtime,
            capacity,
            move || waiting_for.clone(),
            async move |parts| {
                let answers = match key {
                    None => vec![StoreAnswer::Contents(
                        self.ask_home(&name, id, HomeRequest::Report).await?,
                    )],
                    Some(key) => {
                        let value = self
                            .ask_home(&name, id, |answer| HomeRequest::Get(key, answer))
                            .await?;
                        let chunks = value.chunks(VALUE_PART_BYTES);
                        chunks
                            .map(|chunk| StoreAnswer::Value {
                                bytes: chunk.into(),
                            })
                            .collect()
                    }
                };
                for answer in answers {
                    let answer = Box::new(answer);
                    parts.send(ReplyPart::Store { answer }).await.ok();
                }
                Ok(())
            },
        )
    }

    /// Sends a request to the thread of a store whose home is this node, and awaits its answer.
    async fn ask_home<T>(
        &self,
        name: &StoreName,
        id: u32,
        request: impl FnOnce(oneshot::Sender<Result<T, String>>) -> HomeRequest,
    ) -> Result<T, Failure> {
        let node = &self.cluster.node.name;
        let gone =
            || FailureKind::Failed.because(format!("store {name} is no longer at home on {node}"));
        let timed_out = |_| {
            FailureKind::TimedOut.because(format!(
                "store {name} has not answered in {THREAD_TIMEOUT}: the disk of {node} may hang"
            ))
        };
        let home = self.home(name, id).ok_or_else(gone)?;
        let (sender, answer) = oneshot::channel();
        let asking = async {
            home.send(request(sender)).await.ok()?;
            answer.await.ok()
        };
        let answer = timeout(THREAD_TIMEOUT.into(), asking)
            .await
            .map_err(timed_out)?;
        answer
            .ok_or_else(gone)?
            .map_err(|cause| FailureKind::Failed.because(format!("store {name}: {cause}")))
    }

    fn find(&self, name: &StoreName) -> Option<StoreRecord> {
        self.records().remove(name).flatten()
    }

    /// Why the local socket may not open or close that store, if it may not.
    fn beyond_this_node(&self, spec: &Spec) -> Option<String> {
        let this_node = &self.cluster.node.name;
        let is_only_here = spec.home == *this_node && spec.on == std::slice::from_ref(this_node);
        (!is_only_here).then(|| "and that store is on other nodes too".to_owned())
    }
}

//! Rendezvous stores. Each is a record, and each node that is its home or has an endpoint for it
//! gives it a thread.

mod clients;
mod cupy;
mod endpoint;
mod home;
mod homes;
mod journal;
mod linger;
mod link;
mod post;
mod processes;
mod pytorch;
mod records;
mod uplink;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use zwerm_core::cluster::{Duration, Level, NodeName, StoreName};
use zwerm_core::store::{Input, MAX_KEY, MAX_VALUE, Spec, Status, StoreRecord};
use zwerm_net::Channel;
use zwerm_proto::command::CommandResult;
use zwerm_proto::console::Said;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::peer::topic;
use zwerm_proto::store::{Hello, StoreAnswer, StoreDeed, StoreQuestion};
use zwerm_proto::{Failure, FailureKind};

use self::homes::Homes;
use self::post::{Errand, Post};
use crate::cluster::{Cluster, Service};
use crate::local_users::LocalUsers;
use crate::state::StateDir;
use crate::stream::Stream;

const KIND: &str = "store/";
const FOLDER: &str = "stores";
/// A further one is refused.
const MAX_STORES: usize = 64;
/// For a store's thread to answer. It is less than a console waits.
const ERRAND_LIMIT: Duration = Duration::from_secs(4);
/// A value goes to a console in parts of this size.
const PART: usize = 1 << 20;

pub struct Stores {
    cluster: Arc<Cluster>,
    folder: PathBuf,
    homes: Arc<Homes>,
    users: LocalUsers,
    bulk: Handle,
    posts: Mutex<BTreeMap<StoreName, Post>>,
}

fn folder_of(folder: &Path, record: &StoreRecord) -> PathBuf {
    folder.join(format!("{}.{:08x}", record.spec.name, record.id))
}

impl Stores {
    pub fn new(
        cluster: Arc<Cluster>,
        state: &Arc<StateDir>,
        users: LocalUsers,
        bulk: Handle,
    ) -> anyhow::Result<Arc<Self>> {
        let stores = Self {
            cluster,
            folder: state.path().join(FOLDER),
            homes: Homes::load(state)?,
            users,
            bulk,
            posts: Mutex::default(),
        };
        stores.sweep();
        Ok(Arc::new(stores))
    }

    /// A closed store is `None`. A record that this version cannot read is left out.
    fn records(&self) -> BTreeMap<StoreName, Option<StoreRecord>> {
        let records = self.cluster.roster.of_kind(KIND, |_| true).into_iter();
        let read = records.filter_map(|record| {
            let name: StoreName = record.key.strip_prefix(KIND)?.parse().ok()?;
            let store: Option<StoreRecord> = record
                .value
                .map(|value| Cbor.decode(&value))
                .transpose()
                .ok()?;
            let is_sound = store
                .as_ref()
                .is_none_or(|store| store.spec.name == name && store.spec.check().is_ok());
            is_sound.then_some((name, store))
        });
        read.collect()
    }

    pub fn all(&self) -> Vec<StoreRecord> {
        self.records().into_values().flatten().collect()
    }

    /// Removes the folders of stores that were closed just as this agent last stopped.
    fn sweep(&self) {
        let records = self.records();
        for path in fs::read_dir(&self.folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
        {
            let record = path
                .file_stem()
                .and_then(|name| records.get(&name.to_str()?.parse().ok()?));
            if record.is_some_and(|record| {
                record
                    .as_ref()
                    .is_none_or(|open| folder_of(&self.folder, open) != path)
            }) {
                fs::remove_dir_all(path).ok();
            }
        }
    }

    /// Whether it would make another node do something.
    pub fn concerns_others(&self, deed: &StoreDeed) -> bool {
        let own = std::slice::from_ref(&self.cluster.node.name);
        let reaches_out = |spec: &Spec| spec.home != own[0] || spec.on != own;
        match deed {
            StoreDeed::Open { spec } => reaches_out(spec),
            StoreDeed::Close { name, .. } => self
                .all()
                .iter()
                .any(|store| store.spec.name == *name && reaches_out(&store.spec)),
            _ => false,
        }
    }

    /// It waits for the disk.
    pub fn open_or_close(&self, deed: StoreDeed, by: &str) -> CommandResult {
        match deed {
            StoreDeed::Open { spec } => self.open(*spec, by.to_owned()),
            StoreDeed::Close { name, id } => {
                if !self
                    .all()
                    .iter()
                    .any(|store| store.spec.name == name && store.id == id)
                {
                    return Err(FailureKind::Failed
                        .because(format!("store {name} has been closed already")));
                }
                self.write(&name, None)
                    .map(|()| format!("closed store {name}"))
            }
            _ => Err(self.unknown_deed()),
        }
    }

    /// The store's own thread carries it out, and syncs its journal.
    pub async fn change_keys(self: Arc<Self>, deed: StoreDeed) -> CommandResult {
        match deed {
            StoreDeed::Set { key, value, .. } if key.len() > MAX_KEY || value.len() > MAX_VALUE => {
                Err(FailureKind::Usage.because(format!(
                    "a key may have {MAX_KEY} bytes, and a value {MAX_VALUE}"
                )))
            }
            StoreDeed::Set {
                name,
                id,
                key,
                value,
            } => {
                let done = format!("set \"{key}\" in store {name}");
                self.errand(&name, id, |result| {
                    Errand::Apply(Input::Set { key, value }, result)
                })
                .await
                .map(|()| done)
            }
            StoreDeed::Reset { name, id } => {
                let done = format!("reset store {name}");
                self.errand(&name, id, |result| Errand::Apply(Input::Reset, result))
                    .await
                    .map(|()| done)
            }
            _ => Err(self.unknown_deed()),
        }
    }

    fn unknown_deed(&self) -> Failure {
        let node = &self.cluster.node.name;
        FailureKind::Failed.because(format!("{node} is too old for that command"))
    }

    fn open(&self, spec: Spec, by: String) -> CommandResult {
        spec.check().map_err(Failure::usage)?;
        let (name, all) = (spec.name.clone(), self.all());
        match all.iter().find(|store| store.spec.name == name) {
            Some(store) if store.spec == spec => Ok(format!("store {name} was open already")),
            Some(_) => Err(FailureKind::Failed
                .because(format!("store {name} is open already, with other settings"))
                .hint(format!(
                    "`zwerm store show {name}` gives them; close it, or take another name"
                ))),
            None if all.len() >= MAX_STORES => Err(FailureKind::Failed
                .because(format!("a cluster has {MAX_STORES} stores at most"))
                .hint("`zwerm store close NAME` removes one")),
            None => {
                let record = StoreRecord {
                    id: rand::random(),
                    spec,
                    by,
                };
                self.write(&name, Some(&record))
                    .map(|()| format!("opened store {name}"))
            }
        }
    }

    fn write(&self, name: &StoreName, record: Option<&StoreRecord>) -> Result<(), Failure> {
        let value = record.map(|record| Cbor.encode(record));
        self.cluster.write_record(format!("{KIND}{name}"), value)
    }

    pub fn ask(self: &Arc<Self>, StoreQuestion { name, id, key }: StoreQuestion) -> Stream {
        let (stores, wait) = (self.clone(), format!("store {name}"));
        Stream::spawn(
            &self.bulk,
            1,
            move || wait.clone(),
            async move |said| {
                let answers = match key {
                    None => vec![StoreAnswer::Contents(
                        stores.errand(&name, id, Errand::Report).await?,
                    )],
                    Some(key) => {
                        let value = stores
                            .errand(&name, id, |result| Errand::Get(key, result))
                            .await?;
                        value
                            .chunks(PART)
                            .map(|part| StoreAnswer::Value { bytes: part.into() })
                            .collect()
                    }
                };
                for answer in answers {
                    said.send(Said::Store {
                        answer: answer.into(),
                    })
                    .await
                    .ok();
                }
                Ok(())
            },
        )
    }

    /// A channel for a store that is not at home here is closed, and its endpoint tries again.
    pub fn accept(&self, from: NodeName, hello: Hello, channel: Channel) {
        if let Some(errands) = self.home(&hello.name, hello.id) {
            errands
                .try_send(Errand::Link(from, hello.resume, channel))
                .ok();
        }
    }

    fn home(&self, name: &StoreName, id: u32) -> Option<mpsc::Sender<Errand>> {
        let is_it =
            |post: &&Post| post.record.id == id && post.record.spec.home == self.cluster.node.name;
        self.posts
            .lock()
            .get(name)
            .filter(is_it)
            .map(|post| post.errands.clone())
    }

    async fn errand<T>(
        &self,
        name: &StoreName,
        id: u32,
        errand: impl FnOnce(oneshot::Sender<Result<T, String>>) -> Errand,
    ) -> Result<T, Failure> {
        let node = &self.cluster.node.name;
        let gone =
            || FailureKind::Failed.because(format!("store {name} is no longer at home on {node}"));
        let (errands, (sender, result)) =
            (self.home(name, id).ok_or_else(gone)?, oneshot::channel());
        let asking = async {
            errands.send(errand(sender)).await.ok()?;
            result.await.ok()
        };
        let late = |_| {
            FailureKind::TimedOut.because(format!(
                "store {name} has not answered in {ERRAND_LIMIT}: the disk of {node} may hang"
            ))
        };
        let result = timeout(ERRAND_LIMIT.into(), asking)
            .await
            .map_err(late)?
            .ok_or_else(gone)?;
        result.map_err(|cause| FailureKind::Failed.because(format!("store {name}: {cause}")))
    }
}

impl Service for Stores {
    fn announce(&self) {
        let mut status = Status::default();
        for post in self.posts.lock().values() {
            let (home, endpoint) = post.status();
            status.homes.extend(home);
            status.endpoints.extend(endpoint);
        }
        self.cluster.announce(topic::STORES, &status);
    }

    fn records_changed(&self) {
        let (own, posts) = (&self.cluster.node.name, &mut *self.posts.lock());
        for (name, record) in self.records() {
            let wanted = record.filter(|store| store.spec.home == *own || store.spec.is_on(own));
            if posts.get(&name).map(|post| post.record.id) == wanted.as_ref().map(|store| store.id)
            {
                continue;
            }
            posts.remove(&name).into_iter().for_each(Post::close);
            self.cluster.mark_stale();
            let started = wanted.map(|record| {
                Post::start(
                    self.cluster.clone(),
                    (self.homes.clone(), self.users),
                    folder_of(&self.folder, &record),
                    record,
                )
            });
            match started {
                Some(Ok(post)) => _ = posts.insert(name, post),
                Some(Err(error)) => self.cluster.events.log(
                    Level::Error,
                    "store_failed",
                    format!("store {name} cannot start: {error}"),
                ),
                None => {}
            }
        }
    }
}

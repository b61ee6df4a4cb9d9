//! The training service: it keeps the curves, and carries snapshots from donors to joiners.
//!
//! Who must catch up, and from whom, is averaging's to say. What a snapshot holds is the trainers'.

mod builtin;
mod donor;
mod fetch;

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use zwerm_core::averaging::MemberStatus;
use zwerm_core::cluster::{MemberId, Moment, RunName, Span};
use zwerm_core::training::{Recorder, Status};
use zwerm_local::Snapshot;
use zwerm_proto::local::{Deed, News};
use zwerm_proto::peer::{Wish, topic};
use zwerm_proto::{Failure, FailureKind};

pub use self::builtin::Builtins;
use self::fetch::Fetch;
use crate::averaging::{AveragingService, to_failure};
use crate::clock;
use crate::cluster::{Cluster, Service};

/// The most runs with a curve. The one that has been still for longest makes room.
const MAX_CURVES: usize = 16;
/// A curve outlasts its node's part in the run by this long.
const CURVE_LIFE: Span = Span::secs(3_600);
/// The most snapshots of one member that joiners may hold at once. Further joiners wait.
const MAX_SNAPSHOTS: usize = 2;

/// What is kept for one training member of this agent.
#[derive(Default)]
struct Trainee {
    /// Of the state that it last declared.
    snapshot: Option<Arc<Snapshot>>,
    earlier: Vec<Weak<Snapshot>>,
    /// Each lasts as long as its joiner waits.
    wishes: Vec<Weak<Wish>>,
    fetch: Option<Fetch>,
}

#[derive(Default)]
struct Inner {
    trainees: HashMap<MemberId, Trainee>,
    recorders: BTreeMap<RunName, Recorder>,
    curves_due: Moment,
}

pub struct Training {
    cluster: Arc<Cluster>,
    averaging: Arc<AveragingService>,
    bulk: Handle,
    pub builtins: Arc<Builtins>,
    inner: Mutex<Inner>,
    offered: Notify,
}

impl Training {
    pub fn new(
        cluster: Arc<Cluster>,
        averaging: Arc<AveragingService>,
        bulk: Handle,
        builtins: Arc<Builtins>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cluster,
            averaging,
            bulk,
            builtins,
            inner: Mutex::default(),
            offered: Notify::new(),
        })
    }

    /// With the news comes the snapshot that a fetch has just finished loading.
    pub async fn answer(
        self: &Arc<Self>,
        id: &MemberId,
        deed: Deed,
        descriptors: Vec<OwnedFd>,
    ) -> Result<(News, Option<Arc<Snapshot>>), Failure> {
        let member = self.averaging.look(|machine, now| machine.member(now, id));
        let member = member.map_err(to_failure)?;
        let mut loaded = None;
        match deed {
            Deed::Look { fresh: false } => {}
            Deed::Look { fresh: true } => self.cluster.poll_peers().await,
            Deed::Report {
                samples,
                seconds,
                loss,
            } => self.record(&member.run, seconds, samples, loss),
            Deed::Declare { lineage } => {
                let follows = lineage.follows;
                (self.averaging).command(|machine, now| machine.declare(now, id, lineage))?;
                self.with_trainee(id, |trainee| {
                    let earlier = trainee.snapshot.take();
                    trainee.earlier.extend(earlier.as_ref().map(Arc::downgrade));
                    trainee.fetch.take_if(|_| !follows);
                });
            }
            Deed::Offer => {
                let file = descriptors.into_iter().next();
                let file = file.ok_or_else(|| Failure::usage("no snapshot came with the offer"))?;
                let snapshot = Arc::new(Snapshot::open(file).map_err(Failure::usage)?);
                self.with_trainee(id, |trainee| trainee.snapshot = Some(snapshot));
                self.offered.notify_waiters();
            }
            Deed::Fetch => loaded = self.fetch(&member)?,
            Deed::Unknown => return Err(Failure::usage("this agent is too old for that request")),
        }
        let news = News {
            loaded: loaded.is_some(),
            ..self.news(&member)?
        };
        Ok((news, loaded))
    }

    fn news(&self, member: &MemberStatus) -> Result<News, Failure> {
        let id = &member.id;
        let outlook = self.averaging.look(|machine, _| machine.outlook(id));
        let outlook = outlook.map_err(to_failure)?;
        let (wishes, loading) = self.with_trainee(id, |trainee| {
            trainee.earlier.retain(|held| held.strong_count() > 0);
            trainee.wishes.retain(|wish| wish.strong_count() > 0);
            let has_room = trainee.snapshot.is_none() && trainee.earlier.len() < MAX_SNAPSHOTS;
            let wishes = trainee.wishes.iter().filter(|_| has_room);
            let wishes: Vec<_> = wishes.filter_map(Weak::upgrade).collect();
            (wishes, trainee.fetch.as_ref().map(Fetch::progress))
        });
        let triggered = member.step.as_ref().is_some_and(|step| step.triggered);
        Ok(News {
            footing: outlook.footing,
            members: outlook.members,
            followers: outlook.followers,
            requested: member.requested || triggered,
            wanted: wishes.iter().any(|wish| self.can_grant(wish) == Some(true)),
            loading,
            loaded: false,
        })
    }

    fn fetch(self: &Arc<Self>, member: &MemberStatus) -> Result<Option<Arc<Snapshot>>, Failure> {
        if !member.lineage.as_ref().is_some_and(|own| own.follows) {
            return Err(Failure::usage(
                "only a member that follows its run can fetch a state",
            ));
        }
        self.cluster.mark_stale();
        self.with_trainee(&member.id, |trainee| {
            let fetch = (trainee.fetch).get_or_insert_with(|| Fetch::start(self.clone(), member));
            let ended = (&mut fetch.task).now_or_never()?;
            trainee.fetch = None;
            Some(ended.unwrap_or_else(|error| Err(FailureKind::Failed.because(error))))
        })
        .transpose()
    }

    pub fn record(&self, run: &RunName, seconds: Span, samples: f64, loss: Option<f64>) {
        let (now, recorders) = (clock::now(), &mut self.inner.lock().recorders);
        if !recorders.contains_key(run) && recorders.len() >= MAX_CURVES {
            let stillest = recorders.values().map(|recorder| recorder.last).min();
            recorders.retain(|_, recorder| Some(recorder.last) != stillest);
        }
        match recorders.get_mut(run) {
            Some(recorder) => recorder.record(now, seconds, samples, loss),
            None => drop(recorders.insert(run.clone(), Recorder::new(now))),
        }
    }

    fn with_trainee<T>(&self, id: &MemberId, act: impl FnOnce(&mut Trainee) -> T) -> T {
        act(self.inner.lock().trainees.entry(id.clone()).or_default())
    }
}

impl Service for Training {
    fn announce(&self) {
        let cards = self.averaging.look(|machine, _| machine.cards());
        let (now, interval) = (clock::now(), self.cluster.summary_interval());
        let (builtin, devices) = self.builtins.status();
        let (loading, curves) = {
            let inner = &mut *self.inner.lock();
            (inner.trainees).retain(|id, _| cards.iter().any(|card| card.id == *id));
            inner.recorders.retain(|run, recorder| {
                now - recorder.last < CURVE_LIFE || cards.iter().any(|card| card.run == *run)
            });
            let fetches = inner.trainees.values().filter_map(|t| t.fetch.as_ref());
            let curves = (now >= inner.curves_due).then(|| {
                inner.curves_due = now + interval * 0.9;
                let recorders = inner.recorders.iter();
                let curves = recorders.map(|(run, recorder)| recorder.curve(now, run.clone()));
                curves.collect::<Vec<_>>()
            });
            (fetches.map(Fetch::progress).collect(), curves)
        };
        let status = Status {
            loading,
            builtin,
            devices,
        };
        self.cluster.announce(topic::TRAINING, &status);
        curves.inspect(|curves| self.cluster.announce(topic::CURVES, curves));
    }
}

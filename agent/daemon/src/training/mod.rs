//! The training service: it keeps curves and checkpoints, and carries snapshots from donors to joiners.
//!
//! Who must catch up, and from whom, is averaging's to say. What a snapshot holds is the trainers'.

mod builtin;
mod checkpoints;
mod curves;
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
use zwerm_core::cluster::{Duration, Level, MemberId, MishapKind, Moment, Position, RunName};
use zwerm_core::training::Status;
use zwerm_local::Snapshot;
use zwerm_proto::command::CommandResult;
use zwerm_proto::local::{Deed, News};
use zwerm_proto::peer::{Wish, topic};
use zwerm_proto::training::PastRun;
use zwerm_proto::{Failure, FailureKind};

pub use self::builtin::Builtins;
use self::checkpoints::Checkpoints;
use self::curves::Curves;
use self::fetch::Fetch;
use crate::averaging::{AveragingService, to_failure};
use crate::clock;
use crate::cluster::{Cluster, Service};
use crate::jobs::Roots;
use crate::settings::Settings;
use crate::state::StateDir;

/// How long a stopping agent waits for its disk.
const SAVE_LIMIT: Duration = Duration::from_secs(2);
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
    curves_due: Moment,
}

pub struct Training {
    cluster: Arc<Cluster>,
    averaging: Arc<AveragingService>,
    bulk: Handle,
    pub builtins: Arc<Builtins>,
    pub checkpoints: Arc<Checkpoints>,
    curves: Arc<Curves>,
    inner: Mutex<Inner>,
    offered: Notify,
}

impl Training {
    pub fn start(
        cluster: Arc<Cluster>,
        averaging: Arc<AveragingService>,
        (state, roots): (&Arc<StateDir>, Roots),
        builtins: Arc<Builtins>,
        settings: &Settings,
        bulk: Handle,
    ) -> anyhow::Result<Arc<Self>> {
        // Nodes may share a file system, and each must keep to its own files.
        let given = settings.checkpoints_dir.as_ref();
        let folder = given.map(|dir| dir.join(cluster.node.name.as_str()));
        let places = (
            folder.unwrap_or_else(|| state.path().join("checkpoints")),
            roots,
        );
        Ok(Arc::new(Self {
            checkpoints: Checkpoints::start(
                averaging.clone(),
                cluster.clone(),
                places,
                settings,
                bulk.clone(),
            )?,
            curves: Curves::load(state)?,
            cluster,
            averaging,
            bulk,
            builtins,
            inner: Mutex::default(),
            offered: Notify::new(),
        }))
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
        let (run, mut loaded, mut supposed, mut keeping) = (&member.run, None, None, None);
        let snapshot = || {
            let file = descriptors.into_iter().next();
            let file = file.ok_or_else(|| Failure::usage("no snapshot came with the request"))?;
            Snapshot::open(file).map_err(Failure::usage)
        };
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
                if lineage.position.run.as_ref() == Some(run) {
                    self.curves.set_history(run, lineage.position.history);
                }
                (self.averaging).command(|machine, now| machine.declare(now, id, lineage))?;
                self.with_trainee(id, |trainee| {
                    let earlier = trainee.snapshot.take();
                    trainee.earlier.extend(earlier.as_ref().map(Arc::downgrade));
                    trainee.fetch.take_if(|_| !follows);
                });
            }
            Deed::Offer => {
                let snapshot = Arc::new(snapshot()?);
                self.with_trainee(id, |trainee| trainee.snapshot = Some(snapshot));
                self.offered.notify_waiters();
            }
            Deed::Fetch => loaded = self.fetch(&member)?,
            Deed::Compare { position } => {
                self.cluster.poll_peers().await;
                supposed = Some(position);
            }
            Deed::Checkpoint(deposit) => self.checkpoints.deposit(run, Ok((*deposit, snapshot()?))),
            Deed::CheckpointFailed { text } => self.checkpoints.deposit(run, Err(text)),
            Deed::End => {
                let position = member.lineage.clone().unwrap_or_default().position;
                (self.averaging).drive(|machine, now| machine.end_run(now, run, &position));
                keeping = Some(self.checkpoints.keeping(run, &position));
            }
            Deed::LeftOut { text } => {
                let timekeeper = &self.averaging.timekeeper;
                timekeeper.failed((run, &member.name), MishapKind::LeftOut, &text);
                let text = format!("run {run}: {text}");
                (self.cluster.events).log(Level::Warning, "contribution_left_out", text);
            }
            Deed::Unknown => return Err(Failure::usage("this agent is too old for that request")),
        }
        let news = News {
            loaded: loaded.is_some(),
            keeping,
            ..self.news(&member, supposed)?
        };
        Ok((news, loaded))
    }

    /// With a position, as if the member were at that.
    fn news(&self, member: &MemberStatus, supposed: Option<Position>) -> Result<News, Failure> {
        let id = &member.id;
        let outlook = self
            .averaging
            .look(|machine, _| machine.outlook_at(id, supposed));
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
            working: outlook.working,
            leading_round: outlook.leading.round,
            has_ended: outlook.has_ended,
            reached: outlook.reached,
            gives_checkpoints: outlook.is_senior && !self.checkpoints.is_writing(&member.run),
            checkpoint_wanted: self.checkpoints.is_wanted(&member.run),
            keeping: None,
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

    pub fn record(&self, run: &RunName, seconds: Duration, samples: f64, loss: Option<f64>) {
        self.curves.record(run, seconds, samples, loss);
    }

    pub async fn save_curves(&self) {
        let curves = self.curves.clone();
        let saving = tokio::task::spawn_blocking(move || curves.save());
        tokio::time::timeout(SAVE_LIMIT.into(), saving).await.ok();
    }

    pub fn past_runs(&self) -> Vec<PastRun> {
        let records = self.averaging.look(|machine, _| machine.records().to_vec());
        let past = |run: &RunName, tip: &Position, ended| PastRun {
            run: run.clone(),
            tip: tip.without_voters(),
            ended,
            curves: Vec::new(),
        };
        let mut runs: BTreeMap<_, _> = (records.iter())
            .map(|own| (own.run.clone(), past(&own.run, &own.tip, own.ended)))
            .collect();
        for (history, curve) in self.curves.all() {
            let unknown = || past(&curve.run, &Position::default(), false);
            let run = runs.entry(curve.run.clone()).or_insert_with(unknown);
            run.curves.push((history, curve));
        }
        runs.into_values().collect()
    }

    /// Blocks.
    pub fn forget(&self, run: &RunName, only_set_aside: bool) -> CommandResult {
        if !only_set_aside {
            self.averaging
                .drive(|machine, now| machine.forget_run(now, run));
            self.averaging.save_records()?;
            self.curves.forget(run)?;
        }
        self.checkpoints.forget(run, only_set_aside)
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
            let before = inner.trainees.len();
            (inner.trainees).retain(|id, _| cards.iter().any(|card| card.id == *id));
            if inner.trainees.len() < before {
                self.curves.save_soon();
            }
            let fetches = inner.trainees.values().filter_map(|t| t.fetch.as_ref());
            let curves = (now >= inner.curves_due).then(|| {
                inner.curves_due = now + interval * 0.9;
                self.curves
                    .live(|run| cards.iter().any(|card| card.run == *run))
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

//! Loads a run's newest state for a joiner, which is a member that is catching up. Start at
//! `Loader::run`.
//!
//! Two donors are asked. The first to have a snapshot sends it, and the second keeps its own in
//! reserve. Both snapshots are usually of the same round, so if the first donor dies, the second
//! sends only the missing blocks. A state that no member holds comes from a checkpoint.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::averaging::{MemberInfo, MemberRole, MemberStatus};
use zwerm_core::cluster::{Duration, Level, MemberId, MemberName, list};
use zwerm_core::training::{BLOCK, Blocks, Loading};
use zwerm_local::Snapshot;
use zwerm_local::memory::check_room;
use zwerm_net::{Channel, Lane};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Offer, Purpose, StateRequest, topic};
use zwerm_proto::training::CheckpointId;
use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

use super::TrainingService;
use super::checkpoints::THREADS;
use crate::node::clock;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
const DONORS_ASKED: usize = 2;

/// A load that is under way. Dropping it stops the load.
pub(super) struct Fetch {
    pub task: AbortOnDropHandle<Result<Arc<Snapshot>, Failure>>,
    progress: Arc<Mutex<Loading>>,
}

impl Fetch {
    /// Starts loading the leading state of the member's run in the background.
    pub fn start(service: Arc<TrainingService>, member: &MemberStatus) -> Self {
        let progress = Arc::new(Mutex::new(Loading {
            run: member.run.clone(),
            member: member.name.clone(),
            from: Vec::new(),
            bytes: 0,
            total: None,
            rate: None,
            trouble: None,
        }));
        let loader = Loader {
            service: service.clone(),
            asker: member.id.clone(),
            progress: progress.clone(),
            blocks: Blocks::default(),
            received: 0,
        };
        let task = AbortOnDropHandle::new(service.bulk_runtime.spawn(loader.run()));
        Self { task, progress }
    }

    pub fn progress(&self) -> Loading {
        self.progress.lock().clone()
    }
}

/// A donor's snapshot, ready to be read.
enum Source {
    /// From a member of this agent.
    Local(Arc<Snapshot>),
    Remote {
        channel: Box<Channel>,
        bytes: u64,
    },
}

struct Loader {
    service: Arc<TrainingService>,
    /// The joiner.
    asker: MemberId,
    progress: Arc<Mutex<Loading>>,
    /// The hashes of the blocks that have arrived so far, from any donor.
    blocks: Blocks,
    /// The bytes received over the network, from all donors.
    received: u64,
}

impl Loader {
    /// Loads the whole state, and logs where it came from.
    async fn run(mut self) -> Result<Arc<Snapshot>, Failure> {
        let began = clock::now();
        let (donor, state) = self.load_from_any_source().await?;
        let Loading { run, member, .. } = self.progress.lock().clone();
        let size = show_size(state.bytes());
        let received = show_size(self.received);
        let text = format!(
            "run {run}: {member} loaded {size} from {donor} in {}, receiving {received}",
            clock::now() - began
        );
        let events = &self.service.cluster.events;
        events.log(Level::Info, "state_loaded", text);
        Ok(state)
    }

    /// Tries checkpoints and donors in turn until one gives the whole state. Returns it with a
    /// description of its source.
    async fn load_from_any_source(&mut self) -> Result<(String, Arc<Snapshot>), Failure> {
        let cluster = self.service.cluster.clone();
        // What one donor has sent is kept for the next.
        let mut state = Snapshot::empty().map_err(|error| self.fatal(error))?;
        let mut asked = JoinSet::new();
        cluster.announcements.push_topic(topic::MEMBERS).await;
        let mut tries = 0;
        let mut pause = Duration::ZERO;
        loop {
            clock::sleep(pause).await;
            cluster.heartbeats.poll_peers().await;
            if let Some(loaded) = self.load_checkpoint(tries).await? {
                return Ok(loaded);
            }
            self.ask_donors(&mut asked, tries);
            while let Some(Ok((donor, source))) = asked.join_next().await {
                let loaded = match source {
                    Ok(Source::Local(state)) => return Ok((donor.to_string(), state)),
                    Ok(Source::Remote { mut channel, bytes }) => {
                        let missing_bytes = bytes.saturating_sub(state.bytes());
                        check_room(missing_bytes).map_err(|error| self.fatal(error))?;
                        self.progress.lock().from = vec![donor.clone()];
                        self.load(&mut channel.lane, &mut state, bytes).await
                    }
                    Err(error) => Err(error),
                };
                match loaded {
                    Ok(()) => return Ok((donor.to_string(), Arc::new(state))),
                    Err(error) => self.note_failure(&donor, &error),
                }
            }
            tries += 1;
            pause = RETRY_INTERVAL;
        }
    }

    /// Loads the leading state from a checkpoint, and returns it with a description of its source.
    /// `None` if a member holds that state, or if this attempt has failed.
    async fn load_checkpoint(
        &mut self,
        tries: usize,
    ) -> Result<Option<(String, Arc<Snapshot>)>, Failure> {
        let supposed_position = None;
        let run_view = self.service.runs.run_view(&self.asker, supposed_position);
        let run_view = run_view.unwrap_or_default();
        let run = self.progress.lock().run.clone();
        let checkpoints = self.service.checkpoints.clone();
        let leading =
            (!run_view.replicas.is_empty()).then(|| checkpoints.find(&run, &run_view.leading));
        let Some(leading) = leading.flatten() else {
            return Ok(None);
        };
        let id = CheckpointId::from(&leading);
        let bytes = leading.bytes;
        let holders = checkpoints.holders(&id);
        let Some(node) = holders.iter().cycle().nth(tries).cloned() else {
            return Ok(None);
        };
        check_room(bytes).map_err(|error| self.fatal(error))?;
        let name = MemberName::nth(&node, 1);
        // A thread cannot be aborted, so the read stops when it finds the progress dropped.
        let progress = Arc::downgrade(&self.progress);
        self.progress.lock().from = vec![name.clone()];
        let read = move || -> std::io::Result<Snapshot> {
            let mut state = Snapshot::empty()?;
            state.resize(bytes)?;
            checkpoints.read_from(&node, &id, |offset, block, total| {
                let progress = progress
                    .upgrade()
                    .ok_or_else(|| std::io::Error::other("the member has left"))?;
                state.write(offset, block)?;
                let progress = &mut *progress.lock();
                progress.bytes = offset + block.len() as u64;
                progress.total = Some(total);
                Ok(())
            })?;
            state.seal().map(|()| state)
        };
        match THREADS.run(move || Ok(read())).await? {
            Ok(state) => {
                if name.node() != self.asker.node.name {
                    self.received += bytes;
                }
                let round = leading.position.round;
                Ok(Some((
                    format!("the checkpoint of round {round} on {name}"),
                    Arc::new(state),
                )))
            }
            Err(error) => {
                self.note_failure(&name, &error.into());
                Ok(None)
            }
        }
    }

    /// Asks two donors, those on this agent first. Each attempt starts one further down the list.
    fn ask_donors(&self, asked: &mut JoinSet<(MemberName, Result<Source>)>, tries: usize) {
        let supposed_position = None;
        let run_view = self.service.runs.run_view(&self.asker, supposed_position);
        let is_local = |donor: &MemberInfo| donor.id.node == self.asker.node;
        let (mut donors, clients): (Vec<_>, Vec<_>) = (run_view.unwrap_or_default().donors)
            .into_iter()
            .partition(|donor| is_local(donor) || donor.role != MemberRole::Client);
        donors.sort_by_key(|donor| !is_local(donor));
        let first = tries.checked_rem(donors.len()).unwrap_or(0);
        donors.rotate_left(first);
        donors.truncate(DONORS_ASKED);
        let progress = &mut *self.progress.lock();
        progress.from = donors.iter().map(|donor| donor.name.clone()).collect();
        if donors.is_empty() && !clients.is_empty() {
            let clients = list(clients.iter().map(|client| &client.name));
            progress.trouble = Some(format!("only clients hold the state: {clients}"));
        }
        for donor in donors {
            let service = self.service.clone();
            let asker = self.asker.clone();
            let request = StateRequest {
                run: donor.run,
                donor: donor.id,
                asker,
            };
            asked.spawn(async move { (donor.name, request_snapshot(&service, request).await) });
        }
    }

    /// Reads a snapshot into `state`, skipping the blocks that an earlier donor has already sent.
    async fn load(&mut self, lane: &mut Lane, state: &mut Snapshot, bytes: u64) -> Result<()> {
        state.resize(bytes)?;
        self.blocks.resize(bytes);
        let began = clock::now();
        let before = self.received;
        let silence = self.service.cluster.health.down_after();
        Cbor.write(lane, &self.blocks.hashes()).await?;
        let mut buffer = vec![0; BLOCK];
        for (index, range) in Blocks::of(bytes).enumerate() {
            let mut hash = [0; 8];
            self.read(lane, &mut hash, silence).await?;
            let hash = u64::from_be_bytes(hash);
            if self.blocks.hashes().get(index) != Some(&hash) {
                let block = &mut buffer[..(range.end - range.start) as usize];
                self.read(lane, block, silence).await?;
                ensure!(Blocks::hash(block) == hash, "block {index} arrived damaged");
                state.write(range.start, block)?;
                self.blocks.written(index, hash);
            }
            let seconds = (clock::now() - began).as_secs_f64().max(1e-3);
            let progress = &mut *self.progress.lock();
            progress.bytes = range.end;
            progress.total = Some(bytes);
            progress.trouble = None;
            progress.rate = Some(((self.received - before) as f64 / seconds) as u64);
        }
        Ok(state.seal()?)
    }

    /// Fills `unfilled`, however slowly the bytes come. It fails only if none comes for `silence`.
    async fn read(
        &mut self,
        lane: &mut Lane,
        mut unfilled: &mut [u8],
        silence: Duration,
    ) -> Result<()> {
        while !unfilled.is_empty() {
            let read = timeout(silence.into(), lane.read(unfilled)).await;
            let read = read
                .ok()
                .with_context(|| format!("it was silent for {silence}"))??;
            ensure!(read > 0, "it closed the lane");
            self.received += read as u64;
            unfilled = &mut unfilled[read..];
        }
        Ok(())
    }

    fn note_failure(&self, donor: &MemberName, error: &anyhow::Error) {
        let progress = &mut *self.progress.lock();
        let trouble = format!("{donor} failed as a donor: {error}");
        if progress.total.take().is_some() {
            let text = format!("run {}: {trouble}", progress.run);
            (self.service.cluster.events).log(Level::Warning, "donor_lost", text);
        }
        progress.from.retain(|asked| asked != donor);
        progress.trouble = Some(trouble);
        progress.rate = None;
    }

    fn fatal(&self, cause: impl std::fmt::Display) -> Failure {
        let Loading { run, member, .. } = &*self.progress.lock();
        FailureKind::Failed.because(format!(
            "{member} cannot load the state of run {run}: {cause}"
        ))
    }
}

/// Asks a donor for its state, and waits until it has a snapshot.
async fn request_snapshot(service: &TrainingService, request: StateRequest) -> Result<Source> {
    const DECLINED: &str = "it gave no snapshot";
    let cluster = &service.cluster;
    let node = request.donor.node.name.clone();
    if node == cluster.node.name {
        let snapshot = service.snapshot_for(&request).await;
        return snapshot.map(Source::Local).context(DECLINED);
    }
    let purpose = Purpose::State(request);
    let opening = cluster.network.open(&node, LaneClass::Bulk, &purpose);
    let mut channel = Box::new(opening.await?);
    loop {
        let offer = timeout(
            cluster.health.down_after().into(),
            Cbor.read(&mut channel.lane),
        )
        .await;
        match offer.ok().context("it does not answer")? {
            Ok(Offer { bytes: Some(bytes) }) => return Ok(Source::Remote { channel, bytes }),
            Ok(Offer { bytes: None }) => {}
            Err(_) => bail!(DECLINED),
        }
    }
}

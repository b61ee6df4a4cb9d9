//! Operators' commands about checkpoints: taking one now, saving the model in one, and deleting
//! them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Position, RunName, count};
use zwerm_core::training::{Checkpoint, newest};
use zwerm_local::ModelFolder;
use zwerm_proto::command::CommandResult;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::peer::topic;
use zwerm_proto::training::SaveModel;
use zwerm_proto::{Failure, FailureKind};

use super::export::{MAX_SHARD_BYTES, export};
use super::{Checkpoints, THREADS};
use crate::node::clock;
use crate::services::framework::Stream;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The bytes of a file in one part of an answer.
const PART_BYTES: usize = 256 << 10;
/// How many parts may wait for the console. A checkpoint's description is a single part.
const QUEUED_DESCRIPTIONS: usize = 1;
/// How many parts of files may wait for the console, which bounds the memory of an export.
const QUEUED_FILE_PARTS: usize = 4;

impl Checkpoints {
    /// Asks a member on this agent for a checkpoint, and streams its description once it is on
    /// disk. If the member's current round has a checkpoint already, that is returned at once.
    pub fn take_now(self: &Arc<Self>, run: RunName) -> Stream {
        let checkpoints = self.clone();
        let node = self.cluster.node.name.clone();
        let wait = format!("the trainer on {node} to step, and for its checkpoint to be written");
        let waiting_for = move || wait.clone();
        let work = |parts: mpsc::Sender<ReplyPart>| async move {
            let wanted = checkpoints.position_here(&run);
            let wanted = wanted.ok_or_else(|| checkpoints.no_member(&run))?;
            // The list holds a weak reference, so the request is withdrawn when this task ends or
            // is aborted, as when the console leaves.
            let request = Arc::new(run.clone());
            checkpoints.requests.lock().push(Arc::downgrade(&request));
            let checkpoint = Box::new(checkpoints.await_written(&run, &wanted).await?);
            checkpoints.announce();
            let announcements = &checkpoints.cluster.announcements;
            announcements.push_topic(topic::CHECKPOINTS).await;
            parts.send(ReplyPart::Checkpoint { checkpoint }).await.ok();
            Ok(())
        };
        Stream::spawn(&self.bulk_runtime, QUEUED_DESCRIPTIONS, waiting_for, work)
    }

    /// Waits until this node holds a checkpoint that includes `wanted`. Fails once none can come.
    async fn await_written(&self, run: &RunName, wanted: &Position) -> Result<Checkpoint, Failure> {
        let node = &self.cluster.node.name;
        loop {
            // Read this before the store, so that a write that ends in between is not missed.
            let is_pending = self.is_requested(run) || self.is_writing(run);
            let held = self.store.held();
            if let Some(latest) = newest(held.iter().filter(|checkpoint| checkpoint.run == *run))
                && latest.position.includes(wanted)
            {
                return Ok(latest.clone());
            }
            if !is_pending && let Some(trouble) = self.store.troubles().get(run) {
                return Err(FailureKind::Failed.because(format!("{node}: {trouble}")));
            }
            let has_member_left = || self.position_here(run).is_none() && !self.is_writing(run);
            if !is_pending || has_member_left() {
                return Err(self.no_member(run));
            }
            clock::sleep(POLL_INTERVAL).await;
        }
    }

    fn no_member(&self, run: &RunName) -> Failure {
        let node = &self.cluster.node.name;
        FailureKind::Failed.because(format!("run {run} has no member on {node}"))
    }

    /// Exports a checkpoint's model to the request's folder on this node. If the request has no
    /// folder, the files are streamed to the console.
    pub fn save_model(self: &Arc<Self>, request: SaveModel) -> Stream {
        let checkpoints = self.clone();
        let wait = || "the checkpoint to be fetched and the model written".to_owned();
        let work = |parts| async move {
            THREADS
                .run(move || checkpoints.save(&request, &parts))
                .await
        };
        Stream::spawn(&self.bulk_runtime, QUEUED_FILE_PARTS, wait, work)
    }

    /// Deletes this node's checkpoints of a run, or only those that are set aside.
    pub fn delete_run(&self, run: &RunName, only_set_aside: bool) -> CommandResult {
        let node = &self.cluster.node.name;
        let is_chosen = |checkpoint: &Checkpoint| {
            let is_spared = only_set_aside && !checkpoint.set_aside;
            checkpoint.run == *run && !is_spared
        };
        // Other nodes delete theirs at the same time, and a copy may be on its way here.
        for (_, checkpoint) in self
            .all()
            .iter()
            .filter(|(_, checkpoint)| is_chosen(checkpoint))
        {
            self.store.note_dropped(checkpoint);
        }
        let deleted = self.store.forget(run, is_chosen);
        self.publish_change();
        Ok(format!(
            "{node} deleted {} of run {run}",
            count(deleted, "checkpoint")
        ))
    }

    /// Fetches the checkpoint if necessary, and exports its model.
    fn save(&self, request: &SaveModel, parts: &mpsc::Sender<ReplyPart>) -> Result<(), Failure> {
        let node = &self.cluster.node.name;
        let id = &request.checkpoint;
        let cannot = |error: io::Error| {
            FailureKind::Failed.because(format!(
                "{node} cannot save the model of run {}: {error}",
                id.run
            ))
        };
        let send =
            |part| (parts.blocking_send(part)).map_err(|_| io::Error::other("the console left"));
        let path = request
            .folder
            .as_ref()
            .map(|given| self.target(given, request.replace))
            .transpose()?;
        let mut folder = path
            .as_deref()
            .map(ModelFolder::create)
            .transpose()
            .map_err(cannot)?;
        self.fetch_copy(id).map_err(cannot)?;
        let put = |name: &str, bytes: &[u8]| match &mut folder {
            Some(_) if parts.is_closed() => Err(io::Error::other("the console left")),
            Some(folder) => folder.append(name, bytes).map_err(io::Error::other),
            None => bytes.chunks(PART_BYTES).try_for_each(|piece| {
                send(ReplyPart::File {
                    name: name.to_owned(),
                    bytes: piece.to_vec().into(),
                })
            }),
        };
        let exported = self
            .store
            .read(id, |reader| export(reader, MAX_SHARD_BYTES, put));
        self.publish_change();
        exported.map_err(cannot)?;
        if let Some((folder, path)) = folder.zip(path) {
            let files = folder.commit().map_err(cannot)?;
            let folder = path.display().to_string();
            send(ReplyPart::Saved { folder, files }).ok();
        }
        Ok(())
    }

    /// Resolves the folder to save to. Fails if it holds a model, unless `replace` is set.
    fn target(&self, given: &str, replace: bool) -> Result<PathBuf, Failure> {
        let node = &self.cluster.node.name;
        let path = self.roots.resolve(given, node)?;
        if !replace && ModelFolder::holds_model(&path) {
            let text = format!("{} on {node} holds a model already", path.display());
            return Err(FailureKind::Failed
                .because(text)
                .hint("add --yes to replace it"));
        }
        Ok(path)
    }
}

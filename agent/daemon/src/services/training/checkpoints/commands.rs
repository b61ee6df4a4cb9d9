//! Operators' commands about checkpoints: taking one now, saving the model in one, and deleting
//! them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, RunName, count};
use zwerm_core::training::{Checkpoint, newest};
use zwerm_local::ModelFolder;
use zwerm_proto::command::CommandResult;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::training::SaveModel;
use zwerm_proto::{Failure, FailureKind};

use super::export::{SHARD, export};
use super::{Checkpoints, THREADS};
use crate::node::clock;
use crate::services::framework::Stream;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The bytes of a file in one part of an answer.
const PART_BYTES: usize = 256 << 10;

impl Checkpoints {
    /// Asks a member on this agent for a checkpoint, and streams its description once it is on
    /// disk. If the member's current round has a checkpoint already, that is returned at once.
    pub fn take_now(self: &Arc<Self>, run: RunName) -> Stream {
        let checkpoints = self.clone();
        let node = self.cluster.node.name.clone();
        let wait = format!("the trainer on {node} to step, and for its checkpoint to be written");
        Stream::spawn(
            &self.bulk_runtime,
            1,
            move || wait.clone(),
            |parts| async move {
                let gone =
                    || FailureKind::Failed.because(format!("run {run} has no member on {node}"));
                let wanted = checkpoints.position_here(&run).ok_or_else(gone)?;
                let request = Arc::new(run.clone());
                checkpoints.requests.lock().push(Arc::downgrade(&request));
                loop {
                    let is_awaited = checkpoints.is_requested(&run) || checkpoints.is_writing(&run);
                    let held = checkpoints.store.held();
                    if let Some(latest) =
                        newest(held.iter().filter(|checkpoint| checkpoint.run == run))
                        && latest.position.includes(&wanted)
                    {
                        checkpoints.announce();
                        checkpoints
                            .cluster
                            .announcements
                            .push_topic(zwerm_proto::peer::topic::CHECKPOINTS)
                            .await;
                        let checkpoint = Box::new(latest.clone());
                        parts.send(ReplyPart::Checkpoint { checkpoint }).await.ok();
                        return Ok(());
                    }
                    if !is_awaited && let Some(trouble) = checkpoints.store.troubles().get(&run) {
                        return Err(FailureKind::Failed.because(format!("{node}: {trouble}")));
                    }
                    let has_left = || {
                        checkpoints.position_here(&run).is_none() && !checkpoints.is_writing(&run)
                    };
                    if !is_awaited || has_left() {
                        return Err(gone());
                    }
                    clock::sleep(POLL_INTERVAL).await;
                }
            },
        )
    }

    /// Exports a checkpoint's model to the request's folder on this node. If the request has no
    /// folder, the files are streamed to the console.
    pub fn save_model(self: &Arc<Self>, request: SaveModel) -> Stream {
        let checkpoints = self.clone();
        let wait = || "the checkpoint to be fetched and the model written".to_owned();
        Stream::spawn(&self.bulk_runtime, 4, wait, |parts| async move {
            THREADS
                .run(move || checkpoints.save(&request, &parts))
                .await
        })
    }

    /// Deletes this node's checkpoints of a run, or only those that are set aside.
    pub fn delete_run(&self, run: &RunName, only_set_aside: bool) -> CommandResult {
        let node = &self.cluster.node.name;
        let is_chosen = |checkpoint: &Checkpoint| {
            checkpoint.run == *run && (checkpoint.set_aside || !only_set_aside)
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
        let exported = self.store.read(id, |reader| export(reader, SHARD, put));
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

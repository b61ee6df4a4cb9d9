//! This node's credential, and its incarnation, which counts the agent's starts.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Incarnation, NodeName, Role, StateFaultKind};
use zwerm_local::paths;
use zwerm_net::{Credential, Identity, Invitation};
use zwerm_proto::handshake::RefusalKind;
use zwerm_proto::{Failure, FailureKind};

use super::{RECORDS_FILE, Reading, StateDir, StateFile};

const IDENTITY: &str = "identity.json";
/// The prefix of an empty file whose name holds the incarnation. It is used if the disk is too full
/// to rewrite the identity file.
const COUNTER: &str = "incarnation-";

#[derive(Serialize, Deserialize)]
struct IdentityFile {
    credential: String,
    incarnation: Incarnation,
}

/// Whose state folder that is, whether or not its agent runs.
pub fn stored_identity(folder: &Path) -> Option<Identity> {
    let file: IdentityFile = serde_json::from_slice(&fs::read(folder.join(IDENTITY)).ok()?).ok()?;
    Some(
        Credential::from_text(&file.credential)
            .ok()?
            .identity()
            .clone(),
    )
}

impl StateDir {
    /// Returns this node's credential and its new incarnation, once both are on disk. At the first
    /// start, the credential is made from `token`.
    pub fn identity(
        self: &Arc<Self>,
        name: Option<&NodeName>,
        token: Option<&str>,
    ) -> Result<(Credential, Incarnation)> {
        let file = StateFile::new(self, IDENTITY, "the node's key");
        let (credential, stored) = match file.read::<IdentityFile>()? {
            Reading::Valid(stored) => (self.resume(&stored.credential, name, token)?, Some(stored)),
            Reading::Missing => (self.join(name, token)?, None),
            Reading::Damaged(cause) => bail!(self.damaged_identity(cause)),
        };
        let counters = self.counters()?;
        let counted = counters.iter().map(|(count, _)| *count);
        let last = counted.chain(stored.as_ref().map(|stored| stored.incarnation.0));
        let incarnation = Incarnation(last.max().unwrap_or(0) + 1);
        let contents = || IdentityFile {
            credential: credential.to_text(),
            incarnation,
        };
        let is_key_stored = stored.is_some_and(|stored| stored.credential == credential.to_text());
        if let Err(failure) = file.save(contents) {
            if !is_key_stored || self.count_start(incarnation).is_err() {
                bail!(
                    failure.hint("make room on that disk, or mend it, and start the agent again")
                );
            }
            self.set_fault(file.path(), StateFaultKind::Unsaved, None);
        }
        for (_, path) in counters {
            fs::remove_file(path).ok();
        }
        Ok((credential, incarnation))
    }

    /// Drops a credential that the cluster refused, so that the next start can make another.
    pub fn discard_identity(&self) {
        fs::remove_file(self.path.join(IDENTITY)).ok();
    }

    /// The starts that were counted in file names, each with its file.
    fn counters(&self) -> Result<Vec<(u64, PathBuf)>> {
        let count = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            Some((name.strip_prefix(COUNTER)?.parse().ok()?, entry.path()))
        };
        let entries = fs::read_dir(&self.path)
            .with_context(|| format!("cannot list {}", self.path.display()))?;
        Ok(entries.flatten().filter_map(count).collect())
    }

    fn count_start(&self, Incarnation(count): Incarnation) -> io::Result<()> {
        File::create(self.path.join(format!("{COUNTER}{count}")))?;
        File::open(&self.path)?.sync_all()
    }

    fn damaged_identity(&self, cause: impl std::fmt::Display) -> Failure {
        let path = self.path.join(IDENTITY);
        let text = format!("{} is damaged: {cause}", path.display());
        FailureKind::Failed.because(text).hint(
            "restore it from a backup; or delete it, `zwerm node forget` this node, and join with a token",
        )
    }

    /// Makes a new credential from an invitation's token.
    fn join(&self, name: Option<&NodeName>, token: Option<&str>) -> Result<Credential, Failure> {
        let token = token.ok_or_else(|| {
            let text = format!(
                "the state folder {} belongs to no cluster yet",
                self.path.display()
            );
            (FailureKind::Usage.because(text))
                .hint("start it once with --join TOKEN, from `zwerm cluster invite --role node`")
        })?;
        let name = name
            .cloned()
            .or_else(|| paths::name_from(&paths::host_name()))
            .ok_or_else(|| {
                FailureKind::Usage
                    .because("the host name makes no node name")
                    .hint("give one with --name")
            })?;
        let credential = Invitation::from_token(token)?.accept(&name);
        let identity = credential.identity();
        if identity.role != Role::Node {
            let text = format!(
                "that token is for the role {}, not for a node",
                identity.role
            );
            return Err(RefusalKind::Role.because(text).into());
        }
        identity.check_expiry()?;
        Ok(credential)
    }

    /// Reads the stored credential, and checks that the settings do not contradict it.
    fn resume(
        &self,
        stored: &str,
        name: Option<&NodeName>,
        token: Option<&str>,
    ) -> Result<Credential> {
        let folder = self.path.display();
        let credential =
            Credential::from_text(stored).map_err(|cause| self.damaged_identity(cause))?;
        let ours = credential.identity();
        let clash = |text: String| {
            FailureKind::Usage
                .because(text)
                .hint("use another --state-dir")
        };
        if let Some(name) = name.filter(|name| **name != ours.name) {
            bail!(clash(format!(
                "{folder} belongs to node {}, not to {name}",
                ours.name
            )));
        }
        if let Some(token) = token {
            let offered = Invitation::from_token(token)
                .map_err(Failure::from)?
                .accept(&ours.name);
            if offered.identity().authority != ours.authority {
                let text = format!(
                    "{folder} belongs to cluster \"{}\", and the token to another",
                    ours.cluster
                );
                bail!(clash(text));
            }
            // A node that has met nobody yet may have outlived its first invitation.
            let has_met_others = self.path.join(RECORDS_FILE).exists();
            if !has_met_others
                && ours.check_expiry().is_err()
                && offered.identity().invitation != ours.invitation
            {
                return Ok(self.join(Some(&ours.name), Some(token))?);
            }
        }
        Ok(credential)
    }
}

//! The state folder: locked by one agent at a time, and holding what outlasts it.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Incarnation, NodeName, Role};
use zwerm_local::{files, paths};
use zwerm_net::{Credential, Invitation};
use zwerm_proto::handshake::RefusalKind;
use zwerm_proto::{Failure, FailureKind};

/// The version of every file in the folder.
pub const FORMAT: u32 = 1;
const IDENTITY: &str = "identity.json";

#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    pub version: u32,
    #[serde(flatten)]
    pub contents: T,
}

#[derive(Serialize, Deserialize)]
struct IdentityFile {
    credential: String,
    incarnation: Incarnation,
}

pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// With `shared`, others may pass through the folder to the socket. Its files stay private.
    pub fn lock(path: &Path, shared: bool) -> Result<Self> {
        let place = || format!("cannot use the state folder {}", path.display());
        let mode = if shared { 0o711 } else { 0o700 };
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(path)
            .with_context(place)?;
        let lock = File::create(path.join(paths::LOCK)).with_context(place)?;
        // `zwerm local` holds the lock for an instant to see whether an agent is running.
        let mut tries = 0;
        while let Err(error) = lock.try_lock() {
            tries += 1;
            match error {
                TryLockError::WouldBlock if tries < 10 => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                TryLockError::WouldBlock => return Err(in_use(path).into()),
                TryLockError::Error(error) => return Err(error).with_context(place),
            }
        }
        let pid = format!("{}\n", std::process::id());
        files::replace(&path.join(paths::PID), files::ORDINARY, pid.as_bytes())
            .with_context(place)?;
        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let place = || format!("cannot read {}", path.display());
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes.with_context(place)?,
        };
        #[derive(Deserialize)]
        struct Anything {}
        let version = serde_json::from_slice::<Versioned<Anything>>(&bytes)
            .with_context(place)?
            .version;
        if version > FORMAT {
            bail!(
                "{} is of format {version}, and this zwermd reads only {FORMAT}",
                path.display()
            );
        }
        Ok(Some(
            serde_json::from_slice::<Versioned<T>>(&bytes)
                .with_context(place)?
                .contents,
        ))
    }

    /// It waits for the disk, so it is not for the thread that answers heartbeats.
    pub fn write(&self, name: &str, contents: impl Serialize) -> Result<()> {
        let path = self.path.join(name);
        let bytes = serde_json::to_vec(&Versioned {
            version: FORMAT,
            contents,
        })?;
        files::replace(&path, files::SECRET, &bytes)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// This node's credential, made from `token` if it has none, and the number of this start.
    pub fn identity(
        &self,
        name: Option<&NodeName>,
        token: Option<&str>,
    ) -> Result<(Credential, Incarnation)> {
        let (credential, last) = match self.read::<IdentityFile>(IDENTITY)? {
            Some(stored) => (
                self.resume(&stored.credential, name, token)?,
                stored.incarnation,
            ),
            None => (self.join(name, token)?, Incarnation(0)),
        };
        let incarnation = Incarnation(last.0 + 1);
        self.write(
            IDENTITY,
            IdentityFile {
                credential: credential.to_text(),
                incarnation,
            },
        )?;
        Ok((credential, incarnation))
    }

    /// The lock itself goes with the process.
    pub fn remove_pid(&self) {
        fs::remove_file(self.path.join(paths::PID)).ok();
    }

    /// Drops a credential that the cluster refused, so that the next start can make another.
    pub fn discard_identity(&self) {
        fs::remove_file(self.path.join(IDENTITY)).ok();
    }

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

    fn resume(
        &self,
        stored: &str,
        name: Option<&NodeName>,
        token: Option<&str>,
    ) -> Result<Credential> {
        let folder = self.path.display();
        let credential =
            Credential::from_text(stored).with_context(|| format!("{folder}/{IDENTITY}"))?;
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
            let has_met_others = self.path.join(crate::cluster::RECORDS).exists();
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

fn in_use(path: &Path) -> Failure {
    let pid = fs::read_to_string(path.join(paths::PID)).unwrap_or_default();
    let text = format!(
        "the state folder {} is in use by the agent with pid {}",
        path.display(),
        pid.trim()
    );
    FailureKind::Failed
        .because(text)
        .hint("stop that agent, or give this one another --state-dir")
}

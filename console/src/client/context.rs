//! The context file: one person's credential for one cluster, and the addresses of its agents.
//!
//! `Context::load` reads it, and `all_addresses` says where to dial.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;
use zwerm_local::{files, paths};
use zwerm_net::{Authority, Credential};
use zwerm_proto::units::parse_address;
use zwerm_proto::{Failure, FailureKind};

const FORMAT: u32 = 1;
/// The most addresses of agents that are remembered.
pub const MAX_REMEMBERED: usize = 16;

/// The context file as it is stored, in TOML.
#[derive(Serialize, Deserialize)]
struct ContextFile {
    version: u32,
    addresses: Vec<String>,
    credential: String,
    authority: Option<String>,
}

/// The addresses at which agents were last seen. They have a file of their own beside the context,
/// so that the file with the secrets is not rewritten at every connection.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct AgentsFile {
    version: u32,
    authority: String,
    addresses: Vec<String>,
}

/// A context file, loaded.
pub struct Context {
    pub path: PathBuf,
    /// The agents' addresses, from `cluster init` or the invitation.
    pub addresses: Vec<String>,
    pub credential: Credential,
    /// The key that signs invitations. Only the operator who made the cluster has it.
    pub authority: Option<Authority>,
    /// From `--connect`: the only address that is dialled, such as the near end of a tunnel.
    pub tunnel: Option<String>,
}

impl Context {
    /// Makes a new authority, with this user as its first operator. Nothing is written yet.
    pub fn for_new_cluster(path: &Path, cluster: &str, addresses: Vec<String>) -> Self {
        let authority = Authority::new(cluster);
        let invitation = authority.invite_launcher(None, &[]);
        Self {
            path: path.to_owned(),
            addresses,
            credential: invitation.accept(&Self::user_name()),
            authority: Some(authority),
            tunnel: None,
        }
    }

    /// The name that a new context gets by default.
    pub fn user_name() -> NodeName {
        let from_env = ["USER", "LOGNAME"]
            .into_iter()
            .find_map(|name| paths::name_from(&std::env::var(name).ok()?));
        from_env.unwrap_or_else(|| {
            let numbered = format!("user-{}", rustix::process::getuid().as_raw());
            numbered.parse().expect("a word and a number")
        })
    }

    /// Reads and validates a context file.
    pub fn load(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| format!("cannot read the context {}", path.display()))
    }

    fn read(path: &Path) -> Result<Self, Failure> {
        let file: ContextFile = files::read_toml(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Failure::usage("there is no such file")
                .hint("`zwerm up`, `zwerm cluster join` and `zwerm local up` write one"),
            _ => Failure::usage(error),
        })?;
        if file.version > FORMAT {
            let text = format!("it is of format {}, from a later zwerm", file.version);
            return Err(Failure::usage(text));
        }
        let addresses = file
            .addresses
            .iter()
            .map(|address| parse_address(address).map_err(Failure::usage));
        let authority = file.authority.as_deref().map(Authority::from_text);
        Ok(Self {
            path: path.to_owned(),
            addresses: addresses.collect::<Result<_, _>>()?,
            credential: Credential::from_text(&file.credential)?,
            authority: authority.transpose()?,
            tunnel: None,
        })
    }

    /// Writes the file, readable only by its owner, in place of any that exists.
    pub fn save(&self) -> Result<()> {
        let identity = self.credential.identity();
        let file = ContextFile {
            version: FORMAT,
            addresses: self.addresses.clone(),
            credential: self.credential.to_text(),
            authority: self.authority.as_ref().map(Authority::to_text),
        };
        let text = format!(
            "# {} ({}) in the zwerm cluster \"{}\". Keep this file secret.\n{}",
            identity.name,
            identity.role,
            identity.cluster,
            toml::to_string(&file)?
        );
        let cannot_write = || format!("cannot write the context {}", self.path.display());
        if let Some(folder) = self.path.parent() {
            std::fs::create_dir_all(folder).with_context(cannot_write)?;
        }
        files::replace(&self.path, files::SECRET, text.as_bytes()).with_context(cannot_write)
    }

    /// The key that signs invitations, or the denial for a context that lacks it.
    pub fn authority(&self) -> Result<&Authority, Failure> {
        self.authority.as_ref().ok_or_else(|| {
            let text = format!(
                "denied: the context {} does not hold the cluster's authority key",
                self.path.display()
            );
            FailureKind::Denied
                .because(text)
                .hint("only the operator who made the cluster can invite or add hosts")
        })
    }

    /// The addresses to dial: the context's own, then those of agents seen earlier.
    pub fn all_addresses(&self) -> Vec<String> {
        if let Some(tunnel) = &self.tunnel {
            return vec![tunnel.clone()];
        }
        let remembered = self.remembered().into_iter().take(MAX_REMEMBERED);
        let others = remembered.filter(|address| !self.addresses.contains(address));
        self.addresses.iter().cloned().chain(others).collect()
    }

    /// Saves the addresses at which agents were seen, if any is new and the folder is writable.
    pub fn remember(&self, seen: &BTreeSet<String>) {
        if self.tunnel.is_some() {
            return;
        }
        let mut earlier = self.remembered();
        let valid = seen
            .iter()
            .filter_map(|address| parse_address(address).ok());
        let mut addresses: Vec<_> = valid.take(MAX_REMEMBERED).collect();
        if addresses.iter().all(|address| earlier.contains(address)) {
            return;
        }
        earlier.retain(|address| !addresses.contains(address));
        addresses.extend(earlier);
        addresses.truncate(MAX_REMEMBERED);
        let file = AgentsFile {
            version: FORMAT,
            authority: self.credential.identity().authority.clone(),
            addresses,
        };
        if let Ok(bytes) = serde_json::to_vec(&file) {
            files::replace(&self.agents_path(), files::SECRET, &bytes).ok();
        }
    }

    /// The addresses that `remember` has saved. There are none if their file is missing, damaged,
    /// or of another cluster.
    fn remembered(&self) -> Vec<String> {
        let bytes = std::fs::read(self.agents_path()).unwrap_or_default();
        match serde_json::from_slice::<AgentsFile>(&bytes) {
            Ok(file) if file.authority == self.credential.identity().authority => file.addresses,
            _ => Vec::new(),
        }
    }

    fn agents_path(&self) -> PathBuf {
        self.path.with_extension("agents.json")
    }
}

//! A context: one person's key to one cluster, and where that cluster's agents are.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use zwerm_local::{files, paths};
use zwerm_net::{Authority, Credential};
use zwerm_proto::units::parse_address;
use zwerm_proto::{Failure, FailureKind};

use crate::cli::Global;

const FORMAT: u32 = 1;
/// The most addresses of agents that are remembered.
pub const MAX_REMEMBERED: usize = 16;

#[derive(Serialize, Deserialize)]
struct ContextFile {
    version: u32,
    addresses: Vec<String>,
    credential: String,
    authority: Option<String>,
}

/// Kept beside the context, so that a file with secrets in it is never rewritten.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct AgentsFile {
    version: u32,
    authority: String,
    addresses: Vec<String>,
}

pub struct Context {
    pub path: PathBuf,
    pub addresses: Vec<String>,
    pub credential: Credential,
    /// Only the operator who made the cluster has it.
    pub authority: Option<Authority>,
    /// The only address that is dialled, such as the near end of a tunnel.
    pub tunnel: Option<String>,
}

/// How a console reaches its cluster.
pub enum Access {
    Context(Box<Context>),
    Socket(PathBuf),
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn usual_context() -> Option<PathBuf> {
    Some(paths::config_dir()?.join("context.toml"))
}

impl Access {
    /// What to call the cluster before an agent has named it.
    pub fn cluster(&self) -> String {
        match self {
            Self::Context(context) => context.credential.identity().cluster.clone(),
            Self::Socket(path) => path.display().to_string(),
        }
    }

    /// The options that give another console the same.
    pub fn options(&self) -> Vec<std::ffi::OsString> {
        match self {
            Self::Socket(path) => vec!["--agent".into(), path.into()],
            Self::Context(context) => {
                let tunnel = context
                    .tunnel
                    .iter()
                    .map(|at| format!("--connect={at}").into());
                ["--context".into(), (&context.path).into()]
                    .into_iter()
                    .chain(tunnel)
                    .collect()
            }
        }
    }

    /// Flags come first, then variables, then the usual places; a context before a socket.
    pub fn choose(global: &Global) -> Result<Self> {
        if let Some(socket) = &global.agent {
            return Ok(Self::Socket(socket.clone()));
        }
        let usual_socket = || Some(paths::default_state_dir()?.join(paths::SOCKET));
        let open = |path: PathBuf| {
            let tunnel = global.connect.clone();
            Context::load(&path).map(|context| Self::Context(Context { tunnel, ..context }.into()))
        };
        (global
            .context
            .clone()
            .or_else(|| variable("ZWERM_CONTEXT"))
            .map(open))
        .or_else(|| global.connect.as_ref().and(usual_context()).map(open))
        .or_else(|| variable("ZWERM_AGENT").map(|socket| Ok(Self::Socket(socket))))
        .or_else(|| usual_context().filter(|path| path.exists()).map(open))
        .or_else(|| {
            usual_socket()
                .filter(|path| path.exists())
                .map(|path| Ok(Self::Socket(path)))
        })
        .unwrap_or_else(|| {
            let failure = FailureKind::Unreachable
                .because("there is no context, and no agent on this machine");
            Err(failure
                .hint(
                    "give --context FILE, make one with `zwerm cluster init`, or try `zwerm demo`",
                )
                .into())
        })
    }
}

impl Context {
    /// Where a context is, or is to be written.
    pub fn path(global: &Global) -> Result<PathBuf> {
        let path = global
            .context
            .clone()
            .or_else(|| variable("ZWERM_CONTEXT"))
            .or_else(usual_context);
        path.context("there is no home folder: give --context FILE")
    }

    pub fn load(path: &Path) -> Result<Self> {
        let place = || format!("cannot read the context {}", path.display());
        let wrong = |cause: String| FailureKind::Usage.because(cause);
        let file: ContextFile = (files::read_toml(path))
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound => wrong("there is no such file".to_owned()).hint(
                    "`zwerm cluster init`, `zwerm cluster join` and `zwerm local up` write one",
                ),
                _ => wrong(error.to_string()),
            })
            .with_context(place)?;
        if file.version > FORMAT {
            return Err(wrong(format!(
                "it is of format {}, from a later zwerm",
                file.version
            )))
            .with_context(place);
        }
        let addresses = file
            .addresses
            .iter()
            .map(|address| parse_address(address).map_err(wrong));
        let authority = file
            .authority
            .as_deref()
            .map(Authority::from_text)
            .transpose();
        Ok(Self {
            path: path.to_owned(),
            addresses: addresses.collect::<Result<_, _>>().with_context(place)?,
            credential: Credential::from_text(&file.credential)
                .map_err(Failure::from)
                .with_context(place)?,
            authority: authority.map_err(Failure::from).with_context(place)?,
            tunnel: None,
        })
    }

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
        (self.path.parent().map_or(Ok(()), std::fs::create_dir_all))
            .and_then(|()| files::replace(&self.path, files::SECRET, text.as_bytes()))
            .with_context(|| format!("cannot write the context {}", self.path.display()))
    }

    /// The context's own addresses, then those of agents seen earlier.
    pub fn all_addresses(&self) -> Vec<String> {
        if let Some(tunnel) = &self.tunnel {
            return vec![tunnel.clone()];
        }
        let remembered = self.remembered().addresses.into_iter().take(MAX_REMEMBERED);
        let others = remembered.filter(|address| !self.addresses.contains(address));
        self.addresses.iter().cloned().chain(others).collect()
    }

    /// Notes where the agents are, if the folder can be written to.
    pub fn remember(&self, seen: &BTreeSet<String>) {
        let earlier = self.remembered();
        let seen = seen.iter().filter(|_| self.tunnel.is_none());
        let seen = seen.filter_map(|address| parse_address(address).ok());
        let mut addresses: Vec<_> = seen.take(MAX_REMEMBERED).collect();
        if addresses
            .iter()
            .all(|address| earlier.addresses.contains(address))
        {
            return;
        }
        let older: Vec<_> = earlier
            .addresses
            .into_iter()
            .filter(|a| !addresses.contains(a))
            .collect();
        addresses.extend(older);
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

    fn remembered(&self) -> AgentsFile {
        let bytes = std::fs::read(self.agents_path()).unwrap_or_default();
        let file = serde_json::from_slice::<AgentsFile>(&bytes).ok();
        file.filter(|file| file.authority == self.credential.identity().authority)
            .unwrap_or_default()
    }

    fn agents_path(&self) -> PathBuf {
        self.path.with_extension("agents.json")
    }
}

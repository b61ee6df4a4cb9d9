//! The hosts that `zwerm up` has installed an agent on. The list lies beside the context.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use zwerm_core::cluster::NodeName;
use zwerm_local::files;

use super::context::Context;
use super::ssh::Ssh;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Host {
    pub node: NodeName,
    pub ssh: Ssh,
    /// The name of its state folder.
    pub folder: String,
    /// The agent's address, as its own host dials it.
    pub local_address: String,
    /// Where the other hosts may be able to dial it.
    pub addresses: Vec<String>,
    /// This machine could dial it without ssh.
    pub is_direct: bool,
    /// The nodes to whose hosts it keeps ssh tunnels.
    pub gateways: Vec<NodeName>,
}

#[derive(Serialize, Deserialize)]
pub struct HostList {
    version: u32,
    /// Tells apart clusters that have used the same context path.
    authority: String,
    pub hosts: Vec<Host>,
    /// The last ssh config that led to a host. A new host is looked up in it too.
    pub ssh_config: Option<PathBuf>,
}

impl HostList {
    pub fn load(context: &Context) -> Result<Self> {
        let path = path(context);
        let empty = Self {
            version: FORMAT,
            authority: context.credential.identity().authority.clone(),
            hosts: Vec::new(),
            ssh_config: None,
        };
        if !path.exists() {
            return Ok(empty);
        }
        let read = || anyhow::Ok(serde_json::from_str::<Self>(&files::read_text(&path)?)?);
        let stored =
            read().with_context(|| format!("cannot read the list of hosts, {}", path.display()))?;
        anyhow::ensure!(
            stored.version <= FORMAT,
            "{} is from a later zwerm",
            path.display()
        );
        Ok(if stored.authority == empty.authority {
            stored
        } else {
            empty
        })
    }

    /// Changes the stored list. Another console that does so at the same time waits.
    pub fn update(context: &Context, change: impl FnOnce(&mut Vec<Host>)) -> Result<()> {
        let path = path(context);
        let turn = std::fs::File::open(&context.path)?;
        turn.lock()?;
        let mut host_list = Self::load(context)?;
        change(&mut host_list.hosts);
        let latest = host_list
            .hosts
            .iter()
            .rev()
            .find_map(|host| host.ssh.config.clone());
        host_list.ssh_config = latest.or(host_list.ssh_config);
        let written = files::replace(
            &path,
            files::SECRET,
            &serde_json::to_vec_pretty(&host_list)?,
        );
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// Adds a host, in place of any with its folder. That one's tunnels are still open.
    pub fn put(context: &Context, host: &Host) -> Result<()> {
        Self::update(context, |hosts| {
            match hosts.iter_mut().find(|other| other.folder == host.folder) {
                Some(known) => {
                    *known = Host {
                        gateways: std::mem::take(&mut known.gateways),
                        ..host.clone()
                    }
                }
                None => hosts.push(host.clone()),
            }
        })
    }
}

fn path(context: &Context) -> PathBuf {
    context.path.with_extension("hosts.json")
}

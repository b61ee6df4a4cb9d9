//! From the hosts that a user types to their nodes' names, and to how ssh reaches them.

use std::path::Path;

use anyhow::{Context as _, Result, bail};
use zwerm_core::cluster::NodeName;
use zwerm_local::paths;
use zwerm_proto::Failure;

use crate::client::{Context, Host, HostList, Ssh};

/// A host that a command is about.
#[derive(Clone)]
pub struct Target {
    pub node: NodeName,
    pub ssh: Ssh,
    /// The name of its state folder. It is the node's and the cluster's, and not the host's, since
    /// hosts may share a home, and a container gets a new host name.
    pub folder: String,
}

impl From<&Host> for Target {
    fn from(host: &Host) -> Self {
        Self {
            node: host.node.clone(),
            ssh: host.ssh.clone(),
            folder: host.folder.clone(),
        }
    }
}

/// The hosts that are named, or with none all on the list. A listed host may be named by its node.
pub fn targets(
    context: &Context,
    list: &HostList,
    named: &[String],
    config: Option<&Path>,
) -> Result<Vec<Target>> {
    let known = &list.hosts;
    let resolve = |path: &Path| {
        path.canonicalize()
            .with_context(|| format!("cannot read {}", path.display()))
    };
    let config = config
        .map(resolve)
        .transpose()
        .map_err(|error| Failure::usage(format!("{error:#}")))?;
    let authority = &context.credential.identity().authority;
    let mut targets: Vec<Target> = Vec::new();
    if named.is_empty() {
        targets.extend(known.iter().map(Target::from));
    }
    for text in named {
        let (node, destination) = parse(text)?;
        let folder = format!("{node}.{}", &authority[authority.len() - 8..]);
        let by_name = known.iter().find(|host| host.node.as_str() == text);
        let by_folder = known.iter().find(|host| host.folder == folder);
        let config = by_folder
            .map_or(&list.ssh_config, |host| &host.ssh.config)
            .clone();
        let target = by_name.map_or(
            Target {
                node,
                ssh: Ssh {
                    destination,
                    config,
                },
                folder,
            },
            Target::from,
        );
        match targets.iter().find(|other| other.folder == target.folder) {
            Some(other) if other.ssh == target.ssh => {}
            Some(other) => {
                let text = format!(
                    "{} and {text} would both be the node {}",
                    other.ssh.destination, other.node
                );
                bail!(
                    Failure::usage(text).hint("give one of them another name in your ssh config")
                );
            }
            None => targets.push(target),
        }
    }
    for target in &mut targets {
        target.ssh.config = config.clone().or(target.ssh.config.take());
    }
    Ok(targets)
}

/// Reads `[USER@]HOST[:PORT]`. Returns the node's name, and the destination for ssh.
fn parse(text: &str) -> Result<(NodeName, String), Failure> {
    let bare = text.strip_prefix("ssh://").unwrap_or(text);
    let host = bare.rsplit('@').next().unwrap_or(bare);
    let has_port = host.matches(':').count() == 1 || host.contains("]:");
    let is_plain = |c: char| c.is_alphanumeric() || "._-@:[]%+".contains(c);
    let name = paths::name_from(&host.replace(['[', ']'], ""));
    match name
        .filter(|_| bare.chars().all(is_plain) && !bare.starts_with('-') && !host.starts_with('-'))
    {
        Some(node) if has_port => Ok((node, format!("ssh://{bare}"))),
        Some(node) => Ok((node, bare.to_owned())),
        None => Err(Failure::usage(format!("\"{text}\" is not a host"))
            .hint("write [USER@]HOST[:PORT], or a name from your ssh config")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_named_after_its_host() {
        for (text, node, destination) in [
            ("ada@gpu1", "gpu1", "ada@gpu1"),
            (
                "root@10.0.0.5:2222",
                "10.0.0.5-2222",
                "ssh://root@10.0.0.5:2222",
            ),
            ("fd00::1", "fd00--1", "fd00::1"),
            ("ssh://[fd00::1]:22", "fd00--1-22", "ssh://[fd00::1]:22"),
        ] {
            assert_eq!(
                parse(text).unwrap(),
                (node.parse().unwrap(), destination.to_owned())
            );
        }
        for text in [
            "",
            "-oProxyCommand=x",
            "a@-x",
            "a b",
            "a;b",
            "$(a)",
            "..",
            "a,b",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}

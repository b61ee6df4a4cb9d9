//! ssh tunnels from host to host, for a cluster in which no agent can be dialled.
//!
//! Each host has a key of its own, which can do nothing but reach the other host's agent. That
//! agent proves who it is inside the tunnel, so ssh need not check the host's key.

use std::fs::{self, DirBuilder};
use std::net::TcpListener;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use zwerm_core::cluster::NodeName;
use zwerm_local::files;
use zwerm_proto::host::Tunnel;

use super::installation::Installation;

const KEY_FILE: &str = "tunnel-key";

/// Makes the host's key if it has none, and returns the public half.
pub fn public_key(installation: &Installation) -> Result<String> {
    let path = installation.folder.join(KEY_FILE);
    if !path.exists() {
        let mut command = std::process::Command::new("ssh-keygen");
        command
            .args(["-q", "-t", "ed25519", "-N", "", "-C", "", "-f"])
            .arg(&path)
            .stdin(Stdio::null());
        let made = command
            .output()
            .context("it needs an ssh client for a tunnel, and has no ssh-keygen")?;
        ensure!(
            made.status.success(),
            "ssh-keygen failed: {}",
            String::from_utf8_lossy(&made.stderr)
        );
    }
    Ok(fs::read_to_string(path.with_extension("pub"))?
        .trim()
        .to_owned())
}

/// Lets that key open tunnels to `target`, the address of this host's agent.
pub fn authorize(
    installation: &Installation,
    owner: &NodeName,
    key: &str,
    target: &str,
) -> Result<()> {
    let is_base64 = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c))
    };
    ensure!(
        key.strip_prefix("ssh-ed25519 ").is_some_and(is_base64),
        "that is no Ed25519 key"
    );
    // Port 1 is privileged, and so stands for no port at all.
    let limits = format!(
        r#"restrict,port-forwarding,permitopen="{target}",permitlisten="1",command="false""#
    );
    let mark = mark(installation, Some(owner));
    edit_authorized_keys(|lines| {
        lines.retain(|other| !other.ends_with(&mark));
        lines.push(format!("{limits} {key}{mark}"));
    })
}

/// How the lines of that node's key end, or with `None` those of all that [`authorize`] has added.
fn mark(installation: &Installation, owner: Option<&NodeName>) -> String {
    let owner = owner.map_or(String::new(), |owner| format!(" {owner}"));
    format!("{owner} {}", installation.label())
}

pub fn delete_key(installation: &Installation) {
    let path = installation.folder.join(KEY_FILE);
    fs::remove_file(path.with_extension("pub")).ok();
    fs::remove_file(path).ok();
}

/// Removes that node's key, or with `None` every key that [`authorize`] has added.
pub fn unauthorize(installation: &Installation, owner: Option<&NodeName>) -> Result<()> {
    let mark = mark(installation, owner);
    let text = fs::read(authorized_keys()?).unwrap_or_default();
    if !String::from_utf8_lossy(&text).contains(&mark) {
        return Ok(());
    }
    edit_authorized_keys(|lines| lines.retain(|line| !line.ends_with(&mark)))
}

/// The command that listens on that loopback port, and passes each connection through the tunnel.
pub fn command(installation: &Installation, port: u16, tunnel: &Tunnel) -> Command {
    let options = [
        "BatchMode=yes",
        "IdentitiesOnly=yes",
        "StrictHostKeyChecking=no",
        "UserKnownHostsFile=/dev/null",
        "ExitOnForwardFailure=yes",
        "ConnectTimeout=10",
        "ServerAliveInterval=3",
        "LogLevel=ERROR",
    ];
    let mut command = Command::new("ssh");
    command
        .args(["-F", "/dev/null", "-N", "-i", KEY_FILE])
        .args(options.iter().flat_map(|option| ["-o", option]))
        .args(["-L", &format!("127.0.0.1:{port}:{}", tunnel.target)])
        .args([
            "-p",
            &tunnel.login.port.to_string(),
            "-l",
            &tunnel.login.user,
            "--",
            &tunnel.login.host,
        ])
        .current_dir(&installation.folder);
    command
}

/// A loopback port below those that the kernel hands out, so that it is still free after a reboot.
pub fn free_port() -> Result<u16> {
    let mut ports = (0..1_000).map(|_| rand::random_range(10_000..32_000));
    ports
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .context("no loopback port is free")
}

fn authorized_keys() -> Result<PathBuf> {
    let path = std::env::home_dir()
        .context("there is no home folder")?
        .join(".ssh/authorized_keys");
    // A link stays a link.
    Ok(path.canonicalize().unwrap_or(path))
}

/// The file is replaced whole, since a half-written one would lock the user out.
fn edit_authorized_keys(edit: impl FnOnce(&mut Vec<String>)) -> Result<()> {
    let path = authorized_keys()?;
    let rewrite = || {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.with_file_name(""))?;
        let text = if path.exists() {
            fs::read_to_string(&path)?
        } else {
            String::new()
        };
        let mut lines = text.lines().map(str::to_owned).collect();
        edit(&mut lines);
        let text: String = lines.into_iter().map(|line| line + "\n").collect();
        files::replace(&path, files::SECRET, text.as_bytes())
    };
    rewrite().with_context(|| format!("cannot change {}", path.display()))
}

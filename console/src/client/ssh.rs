//! A host as the user's own `ssh` reaches it, with their config, keys and jump hosts.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use tokio::process::Command;
use zwerm_net::{ConnectError, Credential, Lane, Peer, tunnel_as_console};

/// For ssh to log in, and for the agent to admit the console.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ssh {
    /// As ssh takes it: `[USER@]HOST`, or an `ssh://` URL.
    pub destination: String,
    /// In place of `~/.ssh/config`.
    pub config: Option<PathBuf>,
}

impl Ssh {
    /// ssh with those options, to which a remote command may be added. The user's own forwardings
    /// and remote command are left out.
    pub fn command(&self, options: &[&str]) -> Command {
        let mut command = Command::new("ssh");
        if let Some(config) = &self.config {
            command.arg("-F").arg(config);
        }
        let fixed = [
            "ConnectTimeout=15",
            "ServerAliveInterval=10",
            "ClearAllForwardings=yes",
            "RemoteCommand=none",
            "ForwardAgent=no",
        ];
        command
            .args(options)
            .args(["-T", "-x"])
            .args(fixed.iter().flat_map(|option| ["-o", option]));
        command.args(["--", &self.destination]).kill_on_drop(true);
        command
    }

    /// As [`Self::command`], for an ssh that fails rather than ask a question.
    pub fn batch_command(&self, options: &[&str]) -> Command {
        self.command(&[&["-o", "BatchMode=yes"], options].concat())
    }

    /// Opens a console's channel to the agent at `address`, as that host dials it.
    pub async fn dial(
        &self,
        credential: &Credential,
        address: &str,
    ) -> Result<(Lane, Peer), ConnectError> {
        let (near, far) = std::os::unix::net::UnixStream::pair()?;
        near.set_nonblocking(true)?;
        let ssh = self
            .batch_command(&["-W", address])
            .stdin(OwnedFd::from(far.try_clone()?))
            .stdout(OwnedFd::from(far))
            .stderr(Stdio::piped())
            .spawn()?;
        let opening = tunnel_as_console(credential, UnixStream::from_std(near)?);
        match tokio::time::timeout(TUNNEL_TIMEOUT, opening)
            .await
            .map_err(|_| ConnectError::TimedOut)?
        {
            Ok(opened) => {
                // ssh ends when the lane is closed.
                tokio::spawn(ssh.wait_with_output());
                Ok(opened)
            }
            Err(ConnectError::Io(error)) => {
                let ended =
                    tokio::time::timeout(Duration::from_secs(1), ssh.wait_with_output()).await;
                let said = ended
                    .ok()
                    .and_then(Result::ok)
                    .and_then(|output| complaint(&output.stderr));
                Err(said.map_or(error, std::io::Error::other).into())
            }
            Err(error) => Err(error),
        }
    }
}

/// The last two lines that ssh or the remote command wrote to standard error.
pub fn complaint(stderr: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(stderr);
    let is_cause =
        |line: &&str| !line.is_empty() && !line.starts_with("Warning: Permanently added");
    let lines: Vec<_> = text.lines().map(str::trim).filter(is_cause).collect();
    Some(lines[lines.len().saturating_sub(2)..].join(" ")).filter(|text| !text.is_empty())
}

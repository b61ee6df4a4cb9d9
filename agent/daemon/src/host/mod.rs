//! `zwermd host`: the far side of `zwerm up` and `zwerm down`. It installs an agent for an
//! unprivileged user, keeps it running, and takes it down again.
//!
//! Start at `Command::run`.

mod autostart;
mod install;
mod installation;
mod login;
mod tunnels;
mod watchdog;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Subcommand;
use zwerm_local::paths;
use zwerm_proto::host::{HostAction, HostReply, HostRequest, REPLY_MARK};
use zwerm_proto::{Failure, FailureKind};

use self::installation::Installation;
use crate::services::tasks;

#[derive(Subcommand)]
pub enum Command {
    /// Answer one request of `zwerm up`, from standard input
    Request,
    /// Run the agent of that state folder, and restart it when it ends
    Run { state_dir: PathBuf },
    /// Stop that agent and its tasks, for good
    Stop {
        state_dir: PathBuf,
        /// Refuse if a task has a process
        #[arg(long)]
        if_idle: bool,
    },
}

impl Command {
    pub fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let result = match self {
            Self::Run { state_dir } => {
                return runtime.block_on(watchdog::run(Installation::at(&state_dir)?));
            }
            Self::Request => runtime.block_on(answer()),
            Self::Stop {
                state_dir,
                if_idle: true,
            } if tasks::has_processes(&state_dir) => Ok(HostReply::Failed(
                FailureKind::Unconfirmed.because("it has running tasks"),
            )),
            Self::Stop { state_dir, .. } => {
                Installation::at(&state_dir).and_then(|it| install::take_down(&it))
            }
        };
        let reply =
            result.unwrap_or_else(|error| HostReply::Failed(Failure::from_chain(error.as_ref())));
        writeln!(
            std::io::stdout(),
            "\n{REPLY_MARK}{}",
            serde_json::to_string(&reply)?
        )?;
        // A lookup of a host name may still be running.
        runtime.shutdown_background();
        Ok(())
    }
}

async fn answer() -> Result<HostReply> {
    let request: HostRequest = serde_json::from_reader(std::io::stdin().lock())?;
    let default_dir = paths::default_state_dir().context("there is no home folder")?;
    let path = default_dir.with_file_name(&request.folder);
    let installation = Installation::at(&path);
    Ok(match request.action {
        HostAction::Start {
            node,
            token,
            settings,
        } => {
            HostReply::Started(install::start(&path, &default_dir, &node, &token, settings).await?)
        }
        HostAction::Introduce { mut addresses } => {
            let installation = installation?;
            addresses.splice(..0, installation.config()?.tunnel_addresses());
            let (_, dials) = installation.introduce(addresses).await?;
            HostReply::Introduced { dials }
        }
        HostAction::TunnelKey => HostReply::TunnelKey {
            key: tunnels::public_key(&installation?)?,
        },
        HostAction::Authorize { owner, key } => {
            let installation = installation?;
            let _turn = installation.take_turn()?;
            let target = installation.local_address().await?;
            tunnels::authorize(&installation, &owner, &key, &target)?;
            HostReply::Done
        }
        HostAction::Unauthorize { owner } => {
            let installation = installation?;
            let _turn = installation.take_turn()?;
            tunnels::unauthorize(&installation, Some(&owner))?;
            HostReply::Done
        }
        HostAction::OpenTunnels { tunnels } => {
            install::open_tunnels(&installation?, tunnels).await?;
            HostReply::Done
        }
    })
}

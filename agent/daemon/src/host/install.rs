//! Enrols a node and starts its agent, and takes it down again.

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use sysinfo::Networks;
use zwerm_core::cluster::NodeName;
use zwerm_local::paths;
use zwerm_net::Invitation;
use zwerm_proto::host::{Autostart, Change, HostReply, Started, Tunnel};
use zwerm_proto::{DEFAULT_PORT, Failure, FailureKind};

use super::installation::{HostConfig, Installation, POLL_INTERVAL};
use super::{autostart, tunnels, watchdog};
use crate::node::settings::Settings;
use crate::node::state::{StateDir, stored_identity};
use crate::services::tasks;

const START_TIMEOUT: Duration = Duration::from_secs(60);
/// Programs that no installation uses are deleted after this long. Newer ones may be another's.
const UNUSED_PROGRAMS_LIFETIME: Duration = Duration::from_secs(3_600);
/// The interfaces of containers and virtual machines. Every host has the same addresses on them.
const PRIVATE_INTERFACES: [&str; 4] = ["docker", "br-", "virbr", "veth"];

/// Has the node's agent run with this program. `default_dir` is where trainers look for an agent.
pub async fn start(
    path: &Path,
    default_dir: &Path,
    node: &NodeName,
    token: &str,
    settings: Vec<String>,
) -> Result<Started> {
    // Wrong settings are refused before anything is changed.
    Settings::load(None, [], &settings, [])?;
    let installation = enrol(path, default_dir, node, token)?;
    let _turn = installation.take_turn()?;
    let old = installation.config()?;
    let program = std::env::current_exe()?;
    let mut new = HostConfig {
        programs: program
            .parent()
            .context("this program has no folder")?
            .to_owned(),
        ..old.clone()
    };
    let key = |setting: &str| {
        setting
            .split('=')
            .next()
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    new.settings
        .retain(|earlier| settings.iter().all(|given| key(given) != key(earlier)));
    new.settings.extend(settings);

    let was_running = installation.has_watchdog();
    let is_well = was_running && new == old && installation.local_address().await.is_ok();
    let (change, autostart) = if is_well {
        (Change::Unchanged, autostart::enable(&installation))
    } else {
        installation.stop()?;
        if Settings::load(None, [], &new.settings, [])?
            .listen
            .is_none()
        {
            new.settings
                .extend(other_port()?.map(|address| format!("listen={address}")));
        }
        let autostart = run_or_revert(&installation, &old, &new, was_running).await?;
        (
            if was_running {
                Change::Restarted
            } else {
                Change::Started
            },
            autostart,
        )
    };
    link_for_users(&installation, default_dir);
    delete_unused_programs(&installation, &new.programs);

    let (listening, _) = installation.introduce(Vec::new()).await?;
    let advertised = Settings::load(None, [], &new.settings, [])?.advertise;
    Ok(Started {
        node: stored_identity(&installation.folder).map_or(node.clone(), |identity| identity.name),
        change,
        autostart,
        state_dir: installation.folder.display().to_string(),
        local_address: installation.local_address().await?,
        addresses: advertised
            .into_iter()
            .chain(addresses_of(listening))
            .collect(),
    })
}

pub async fn open_tunnels(installation: &Installation, tunnels: Vec<Tunnel>) -> Result<()> {
    let _turn = installation.take_turn()?;
    let old = installation.config()?;
    let mut new = HostConfig {
        tunnels: Vec::new(),
        ..old.clone()
    };
    for tunnel in tunnels {
        let same = old.tunnels.iter().find(|(_, earlier)| *earlier == tunnel);
        let port = same.map_or_else(tunnels::free_port, |(port, _)| Ok(*port))?;
        new.tunnels.push((port, tunnel));
    }
    if new != old {
        installation.stop()?;
        let was_running = true;
        run_or_revert(installation, &old, &new, was_running).await?;
    }
    Ok(())
}

/// Stops the agent and its tasks, and removes its unit, its links and its tunnels' keys.
pub fn take_down(installation: &Installation) -> Result<HostReply> {
    let turn = installation.take_turn()?;
    autostart::disable(installation);
    let unauthorized = tunnels::unauthorize(installation, None);
    drop(turn);
    installation.stop()?;
    let is_shared = false;
    let tasks = tasks::stop_all(&StateDir::lock(&installation.folder, is_shared)?.into())?;
    for link in [paths::default_state_dir(), console_link()]
        .into_iter()
        .flatten()
    {
        if fs::read_link(&link).is_ok_and(|target| target.starts_with(&installation.folder)) {
            fs::remove_file(link).ok();
        }
    }
    unauthorized?;
    tunnels::delete_key(installation);
    let config = installation.config()?;
    if !config.tunnels.is_empty() {
        installation.save_config(&HostConfig {
            tunnels: Vec::new(),
            ..config
        })?;
    }
    Ok(HostReply::Stopped { tasks })
}

/// Gives the node its key, unless it has one. A node of this cluster that was set up by hand in
/// the default folder is taken over.
fn enrol(path: &Path, default_dir: &Path, node: &NodeName, token: &str) -> Result<Installation> {
    let authority = Invitation::from_token(token)
        .map_err(Failure::from)?
        .accept(node)
        .identity()
        .authority
        .clone();
    let is_ours = |folder: &Path| {
        stored_identity(folder).is_some_and(|identity| identity.authority == authority)
    };
    if !path.exists() && !default_dir.is_symlink() && is_ours(default_dir) {
        symlink(default_dir, path)?;
    }
    if !is_ours(path) {
        let is_shared = false;
        let state_dir = Arc::new(StateDir::lock(path, is_shared)?);
        state_dir.remove_pid();
        state_dir.identity(Some(node), Some(token))?;
    }
    let installation = Installation::at(path)?;
    if installation.has_agent() && !installation.has_watchdog() {
        let text = format!(
            "an agent that `zwerm up` did not start runs in {}",
            installation.folder.display()
        );
        bail!(
            FailureKind::Failed
                .because(text)
                .hint("stop it, and `zwerm up` takes it over; give its settings with --set")
        );
    }
    Ok(installation)
}

/// Runs the agent as `new` says. If it does not start, an agent that was running is put back.
async fn run_or_revert(
    installation: &Installation,
    old: &HostConfig,
    new: &HostConfig,
    was_running: bool,
) -> Result<Autostart> {
    let result = run(installation, new).await;
    if result.is_err() {
        installation.stop()?;
        if was_running {
            run(installation, old).await?;
        } else {
            autostart::disable(installation);
            installation.save_config(&HostConfig {
                programs: new.programs.clone(),
                ..old.clone()
            })?;
        }
    }
    result
}

/// Starts the watchdog, and returns when its agent answers.
async fn run(installation: &Installation, config: &HostConfig) -> Result<Autostart> {
    installation.save_config(config)?;
    let log = installation.log();
    let log_offset = log.end();
    let autostart = autostart::enable(installation);
    if autostart != Autostart::Systemd || !autostart::start_unit(installation) {
        watchdog::start_detached(installation)?;
    }
    let began = Instant::now();
    while installation.local_address().await.is_err() {
        let lines = log.read(log_offset)?.lines;
        let after = |mark: &str| lines.iter().find_map(|line| line.strip_prefix(mark));
        let see_log = format!("see its log in {}/log", installation.folder.display());
        if let Some(error) = after("error: ") {
            let failure = FailureKind::Failed.because(format!("its agent does not start: {error}"));
            bail!(failure.hint(after("hint: ").unwrap_or(&see_log)));
        }
        if began.elapsed() > START_TIMEOUT {
            bail!(
                FailureKind::TimedOut
                    .because("its agent does not start")
                    .hint(see_log)
            );
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(autostart)
}

/// An address to listen on, if another program has the default port.
fn other_port() -> Result<Option<SocketAddr>> {
    let any = match TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)) {
        Ok(_) => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        Err(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
    };
    let mut candidates = (DEFAULT_PORT..DEFAULT_PORT + 100).map(|port| SocketAddr::new(any, port));
    let free = candidates.find(|address| TcpListener::bind(address).is_ok());
    Ok(Some(free.context("no port is free for its agent")?)
        .filter(|free| free.port() != DEFAULT_PORT))
}

/// Where other hosts may be able to dial an agent that listens there, IPv4 first.
fn addresses_of(listening: SocketAddr) -> Vec<String> {
    if !listening.ip().is_unspecified() {
        return vec![listening.to_string()];
    }
    let Ok(networks) = Networks::new_with_refreshed_list() else {
        return Vec::new();
    };
    let is_shared = |name: &OsStr| {
        !PRIVATE_INTERFACES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    };
    let shared = networks.iter().filter(|(name, _)| is_shared(name));
    let mut ips: Vec<_> = shared
        .flat_map(|(_, network)| network.ip_networks())
        .map(|it| it.addr)
        .collect();
    ips.retain(|ip| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    ips.sort();
    ips.into_iter()
        .map(|ip| SocketAddr::new(ip, listening.port()).to_string())
        .collect()
}

fn console_link() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".local/bin/zwerm"))
}

/// Lets `zwerm`, and a script that is started by hand, find this agent. Nothing is replaced.
fn link_for_users(installation: &Installation, default_dir: &Path) {
    symlink(&installation.folder, default_dir).ok();
    if let Some(link) = console_link() {
        fs::create_dir_all(link.with_file_name("")).ok();
        symlink(installation.programs_link().join("zwerm"), link).ok();
    }
}

fn delete_unused_programs(installation: &Installation, programs: &Path) {
    let entries = |folder: Option<&Path>| {
        let listed = folder
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        listed.map(|entry| entry.path()).collect::<Vec<_>>()
    };
    let root = paths::data_dir().and_then(|data| data.join("programs").canonicalize().ok());
    let others = entries(installation.folder.parent());
    // A keeper may run an older build, and on a shared home it would crash without the file.
    if others.iter().any(|folder| tasks::has_processes(folder)) {
        return;
    }
    let used: Vec<_> = others
        .into_iter()
        .filter_map(|folder| fs::read_link(Installation { folder }.programs_link()).ok())
        .collect();
    for folder in entries(
        root.as_deref()
            .filter(|root| programs.parent() == Some(root)),
    ) {
        let age = fs::metadata(&folder)
            .ok()
            .and_then(|it| it.modified().ok()?.elapsed().ok());
        if !used.contains(&folder) && age.is_some_and(|age| age > UNUSED_PROGRAMS_LIFETIME) {
            fs::remove_dir_all(folder).ok();
        }
    }
}

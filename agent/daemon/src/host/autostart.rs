//! Has the agent start after a reboot, as far as the host lets an unprivileged user: by a systemd
//! user unit, or else by cron.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use zwerm_core::cluster::shell_word;
use zwerm_local::{paths, procfs};
use zwerm_proto::host::Autostart;

use super::installation::Installation;

pub fn enable(installation: &Installation) -> Autostart {
    if enable_unit(installation).is_some() {
        set_cron_line(installation, None);
        Autostart::Systemd
    } else if is_cron_running()
        && set_cron_line(installation, Some(cron_line(installation))).is_some()
    {
        Autostart::Cron
    } else {
        Autostart::None
    }
}

pub fn disable(installation: &Installation) {
    if let Some(path) = unit_path(installation).filter(|path| path.exists()) {
        systemctl(&["disable", &unit_name(installation)]);
        fs::remove_file(path).ok();
        systemctl(&["daemon-reload"]);
    }
    set_cron_line(installation, None);
}

/// Starts the watchdog under systemd, where a logout cannot end it. Returns whether that worked.
pub fn start_unit(installation: &Installation) -> bool {
    systemctl(&["restart", &unit_name(installation)]).is_some()
}

/// Without lingering, systemd would end the unit at the user's last logout.
fn enable_unit(installation: &Installation) -> Option<()> {
    systemctl(&["show-environment"])?;
    let user = rustix::process::getuid().as_raw().to_string();
    let lingers = || {
        succeed("loginctl", &["show-user", &user, "--property=Linger"])
            .filter(|said| said.trim() == "Linger=yes")
    };
    lingers().or_else(|| {
        succeed("loginctl", &["--no-ask-password", "enable-linger"]).and_then(|_| lingers())
    })?;
    let path = unit_path(installation)?;
    fs::create_dir_all(path.parent()?).ok()?;
    fs::write(&path, unit(installation)).ok()?;
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", &unit_name(installation)]).map(drop)
}

fn unit(installation: &Installation) -> String {
    let quoted = |path: PathBuf| {
        let escaped = path
            .display()
            .to_string()
            .replace('\\', "\\\\")
            .replace('"', "\\\"");
        format!("\"{}\"", escaped.replace('%', "%%"))
    };
    let program = quoted(installation.programs_link().join("zwermd"));
    let folder = quoted(installation.folder.clone()).replace('$', "$$");
    let host = paths::host_name();
    format!(
        "\
# Written by `zwerm up`, and removed by `zwerm down`.
[Unit]
Description=zwerm agent
# Other hosts may share this home.
ConditionHost={host}

[Service]
ExecStart={program} host run {folder}
Restart=on-failure
# Tasks outlive a restart of their agent, and one that runs out of memory does not end it.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"
    )
}

fn unit_name(installation: &Installation) -> String {
    format!("{}.service", installation.label())
}

fn unit_path(installation: &Installation) -> Option<PathBuf> {
    Some(
        paths::config_dir()?
            .with_file_name("systemd/user")
            .join(unit_name(installation)),
    )
}

/// Many containers have `crontab`, and nothing that reads it.
fn is_cron_running() -> bool {
    procfs::all_pids().into_iter().any(|pid| {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        matches!(name.trim(), "cron" | "crond")
    })
}

fn cron_line(installation: &Installation) -> String {
    let word = |path: PathBuf| shell_word(&path.to_string_lossy()).replace('%', "\\%");
    let program = word(installation.programs_link().join("zwermd"));
    format!(
        "@reboot {program} host run {}",
        word(installation.folder.clone())
    )
}

/// Replaces this installation's line in the user's crontab. One that cannot be read is left alone.
fn set_cron_line(installation: &Installation, line: Option<String>) -> Option<()> {
    let listed = run("crontab", &["-l"], "")?;
    if !listed.status.success() && !String::from_utf8_lossy(&listed.stderr).contains("no crontab") {
        return None;
    }
    let old = String::from_utf8(listed.stdout).ok()?;
    let mark = format!(" # {}", installation.label());
    let others = old
        .lines()
        .filter(|line| !line.ends_with(&mark))
        .map(str::to_owned);
    let new: String = others
        .chain(line.map(|line| line + &mark))
        .map(|line| line + "\n")
        .collect();
    (new == old || run("crontab", &["-"], &new)?.status.success()).then_some(())
}

fn systemctl(arguments: &[&str]) -> Option<String> {
    succeed("systemctl", &[&["--user"], arguments].concat())
}

/// The program's output, if it succeeds.
fn succeed(program: &str, arguments: &[&str]) -> Option<String> {
    let output = run(program, arguments, "").filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

fn run(program: &str, arguments: &[&str], input: &str) -> Option<Output> {
    let mut command = Command::new(program);
    command.args(arguments).env("LC_ALL", "C");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .ok()?;
    child.stdin.take()?.write_all(input.as_bytes()).ok();
    child.wait_with_output().ok()
}

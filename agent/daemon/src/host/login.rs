//! The environment that the user gets when they log in, which the agent passes on to tasks.
//!
//! ssh, systemd and cron give a command a bare one. It lacks the conda or virtual environment that
//! a rented machine activates in `.bashrc`, and so often lacks `python`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nix::unistd::{User, getuid};
use tokio::process::Command;

type Variables = BTreeMap<OsString, OsString>;

const TIMEOUT: Duration = Duration::from_secs(15);
const FILE_VARIABLE: &str = "ZWERM_LOGIN_FILE";
/// These belong to one login, or would steer the agent away from its own settings.
const DROPPED: [&str; 7] = [
    "SSH_",
    "XDG_SESSION_",
    FILE_VARIABLE,
    "ZWERM_JOIN",
    "ZWERM_STATE_DIR",
    "OLDPWD",
    "SHLVL",
];

/// This process's environment, with the login's on top. `scratch` is a private folder.
pub async fn environment(scratch: &Path) -> Variables {
    let mut variables: Variables = std::env::vars_os().collect();
    let own_path = std::env::var_os("PATH").unwrap_or_default();
    // Most .bashrc files act only in an interactive shell. Some then replace it, as with tmux.
    let login = match of_shell(scratch, &["-l", "-i"]).await {
        Some(login) => Some(login),
        None => of_shell(scratch, &["-l"]).await,
    };
    variables.extend(login.unwrap_or_default());
    variables.retain(|name, _| {
        !DROPPED
            .iter()
            .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
    });

    // /etc/profile may replace the PATH that sshd or a container's image has set.
    let login_path = variables
        .get(OsStr::new("PATH"))
        .cloned()
        .unwrap_or_default();
    let mut folders: Vec<_> = std::env::split_paths(&login_path).collect();
    let lost: Vec<_> = std::env::split_paths(&own_path)
        .filter(|folder| !folders.contains(folder))
        .collect();
    folders.extend(lost);
    variables.extend(
        std::env::join_paths(folders)
            .ok()
            .map(|path| ("PATH".into(), path)),
    );
    variables
}

/// The shell writes to a file, since its start-up scripts may print, or leave daemons on a pipe.
async fn of_shell(scratch: &Path, flags: &[&str]) -> Option<Variables> {
    let shell = User::from_uid(getuid()).ok()??.shell;
    let file = tempfile::Builder::new().tempfile_in(scratch).ok()?;
    let mut command = Command::new(shell);
    command
        .args(flags)
        .args(["-c", &format!("env -0 >> \"${FILE_VARIABLE}\"")])
        .env(FILE_VARIABLE, file.path());
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true);
    tokio::time::timeout(TIMEOUT, command.status())
        .await
        .ok()?
        .ok()?;

    let bytes = std::fs::read(file.path()).ok()?;
    let entries = bytes.split(|byte| *byte == 0).filter_map(|entry| {
        let mut parts = entry.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        Some((parts.next()?.to_owned(), parts.next()?.to_owned()))
    });
    Some(entries.collect::<Variables>()).filter(|variables| !variables.is_empty())
}

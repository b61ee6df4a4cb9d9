//! Runs `zwermd host` on a host, and copies the programs there.
//!
//! The scripts are single lines without single quotes, backslashes or `!`, so that any login shell
//! passes them on to `sh` as they are.

use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use zwerm_core::cluster::show_size;
use zwerm_proto::host::{HostAction, HostReply, HostRequest, Login, REPLY_MARK};
use zwerm_proto::{Failure, FailureKind};

use super::names::Target;
use super::programs::Programs;
use super::progress::HostLine;
use crate::client::{Ssh, complaint};

/// How many hosts are worked on at once.
pub const CONCURRENCY: usize = 32;
/// How long a host may take over a request, or take no more of its input.
const TIMEOUT: Duration = Duration::from_secs(180);
/// Starts the line by which a script says that the program is not there.
const ABSENT_MARK: &str = "zwerm-absent ";
const LOGIN_TRIES: usize = 4;
const PROGRAMS: &str = "${XDG_DATA_HOME:-$HOME/.local/share}/zwerm/programs";
const STATE: &str = "${XDG_STATE_HOME:-$HOME/.local/state}/zwerm";
/// The exit status of ssh itself, when it cannot connect or log in.
const SSH_FAILED: i32 = 255;

/// Sends a request, and first copies the programs if the host lacks them.
pub async fn ask(
    target: &Target,
    programs: &Programs,
    action: HostAction,
    line: Option<&HostLine>,
) -> Result<HostReply> {
    let request = serde_json::to_vec(&HostRequest {
        folder: target.folder.clone(),
        action,
    })?;
    let script = format!(
        r#"p="{PROGRAMS}/{}/zwermd"; if "$p" --version >/dev/null 2>&1; then exec "$p" host request; fi; echo; echo "{ABSENT_MARK}$(uname -sm)""#,
        programs.id
    );
    let mut output = run(&target.ssh, &script, &request, |_| {}).await?;
    if let Some(system) = marked_line(&output, ABSENT_MARK) {
        let ours = format!("Linux {}", std::env::consts::ARCH);
        if system != ours {
            bail!(FailureKind::Failed.because(format!(
                "it runs {system}, and these programs are for {ours}"
            )));
        }
        copy_programs(&target.ssh, programs, line).await?;
        line.inspect(|line| line.stage("starting its agent"));
        output = run(&target.ssh, &script, &request, |_| {}).await?;
    }
    reply(&output)
}

/// Stops the host's agent with the programs that it runs. `None` if it has never had one.
/// With `if_idle`, a host that runs a task refuses.
pub async fn stop(target: &Target, if_idle: bool) -> Result<Option<HostReply>> {
    let flag = if if_idle { "--if-idle" } else { "" };
    let script = format!(
        r#"s="{STATE}/{}"; if test -e "$s/host.json"; then exec "$s/bin/zwermd" host stop {flag} "$s"; fi; echo; echo "{ABSENT_MARK}""#,
        target.folder
    );
    let output = run(&target.ssh, &script, &[], |_| {}).await?;
    match marked_line(&output, ABSENT_MARK) {
        Some(_) => Ok(None),
        None => reply(&output).map(Some),
    }
}

/// Where the user's ssh config leads for that host.
pub async fn login(ssh: &Ssh) -> Result<Login> {
    let output = ssh
        .batch_command(&["-G"])
        .stdin(Stdio::null())
        .output()
        .await
        .context("cannot run ssh")?;
    let value = |key: &str| marked_line(&output, key).ok_or_else(|| failure(&output));
    Ok(Login {
        user: value("user ")?,
        host: value("hostname ")?,
        port: value("port ")?.parse()?,
    })
}

/// Whether ssh has refused a host only because it does not know its key.
pub fn is_unknown_host(error: &anyhow::Error) -> bool {
    let text = error.to_string();
    text.contains("Host key verification failed") && !text.contains("has changed")
}

/// Logs in on the terminal, so that ssh can ask whether to trust the host.
pub async fn log_in_once(ssh: &Ssh) {
    ssh.command(&[])
        .arg("true")
        .stdout(Stdio::null())
        .status()
        .await
        .ok();
}

/// The programs get their folder's name only once they are whole and have been seen to run.
async fn copy_programs(ssh: &Ssh, programs: &Programs, line: Option<&HostLine>) -> Result<()> {
    let archive = programs.archive().await?;
    let stage = format!("copying the programs, {}", show_size(archive.len() as u64));
    line.inspect(|line| line.stage(&stage));
    let script = format!(
        r#"set -e; d="{PROGRAMS}/{}"; mkdir -p "{PROGRAMS}"; t=$(mktemp -d "$d.XXXXXX"); clean() {{ rm -rf "$t"; }}; trap clean EXIT; tar -xmzf - -C "$t"; "$t/zwermd" --version; "$d/zwermd" --version 2>/dev/null || {{ rm -rf "$d"; mv -T "$t" "$d" || test -x "$d/zwermd"; }}"#,
        programs.id
    );
    let show = |sent: usize| {
        line.inspect(|line| line.detail(&format!("{stage}: {}%", 100 * sent / archive.len())));
    };
    let output = run(ssh, &script, &archive, show).await?;
    if !output.status.success() {
        bail!(failure(&output));
    }
    Ok(())
}

/// Runs a script with that input, and tells `on_sent` how many bytes have gone.
///
/// An sshd, such as a jump host's, drops connections while ten others are logging in. Nothing has
/// run then, so such a connection is made again.
async fn run(ssh: &Ssh, script: &str, input: &[u8], on_sent: impl Fn(usize)) -> Result<Output> {
    for _ in 1..LOGIN_TRIES {
        let output = run_once(ssh, script, input, &on_sent).await?;
        if !String::from_utf8_lossy(&output.stderr).contains("kex_exchange_identification") {
            return Ok(output);
        }
        tokio::time::sleep(Duration::from_millis(rand::random_range(500..3_000))).await;
    }
    run_once(ssh, script, input, on_sent).await
}

async fn run_once(
    ssh: &Ssh,
    script: &str,
    input: &[u8],
    on_sent: impl Fn(usize),
) -> Result<Output> {
    let mut command = ssh.batch_command(&[]);
    command
        .arg(format!("sh -c '{script}'"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot run ssh")?;
    let mut stdin = child.stdin.take().context("ssh has no input")?;
    let timed_out =
        || anyhow!(FailureKind::TimedOut.because(format!("it has not answered for {TIMEOUT:?}")));
    let sending = async {
        let mut sent = 0;
        for piece in input.chunks(256 << 10) {
            // A script that has failed takes no more, and its output says why.
            if timeout(TIMEOUT, stdin.write_all(piece))
                .await
                .map_or(true, |written| written.is_err())
            {
                break;
            }
            sent += piece.len();
            on_sent(sent);
        }
        drop(stdin);
        tokio::time::sleep(TIMEOUT).await;
    };
    tokio::select! {
        output = child.wait_with_output() => Ok(output?),
        () = sending => Err(timed_out()),
    }
}

fn marked_line(output: &Output, mark: &str) -> Option<String> {
    let text = String::from_utf8_lossy(&output.stdout);
    text.lines()
        .find_map(|line| line.strip_prefix(mark))
        .map(str::to_owned)
}

fn reply(output: &Output) -> Result<HostReply> {
    let line = marked_line(output, REPLY_MARK).ok_or_else(|| failure(output))?;
    match serde_json::from_str(&line)? {
        HostReply::Failed(failure) => Err(failure.into()),
        reply => Ok(reply),
    }
}

fn failure(output: &Output) -> Failure {
    let said = complaint(&output.stderr)
        .unwrap_or_else(|| format!("its shell gave no answer ({})", output.status));
    if output.status.code() == Some(SSH_FAILED) {
        let hint = "`ssh HOST true` must work without a password or a question; --ssh-config names a config";
        return FailureKind::Unreachable.because(said).hint(hint);
    }
    match said.contains("GLIBC_") {
        true => FailureKind::Failed
            .because(format!(
                "these programs need a newer glibc than it has: {said}"
            ))
            .hint("use those of `make dist`, which need 2.28"),
        false => FailureKind::Failed.because(said),
    }
}

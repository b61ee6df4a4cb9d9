//! Delivers alarms to a shell command or a webhook. Text from nodes reaches the command only as
//! input and environment variables, never as part of the command line.
//!
//! `Delivery::start` starts the threads, and `send` queues an alarm for all of them. An alarm is the
//! JSON object that `zwerm watch --json` prints.

use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use ureq::http::StatusCode;
use ureq::tls::{RootCerts, TlsConfig};

use crate::output;

/// The time limit of one command or one POST.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(30);
/// The backoff between tries of a webhook grows fourfold, from the first to the longest.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// The most alarms that may wait for a destination. Further alarms are only printed.
const MAX_QUEUED: usize = 1_024;

/// A thread and a queue for each destination, so that a stuck command and a dead webhook do not delay
/// each other.
pub struct Delivery {
    queues: Vec<SyncSender<Value>>,
}

impl Delivery {
    pub fn start(command: Option<String>, webhook: Option<String>) -> Self {
        let queues = [
            command.map(|command| spawn_delivery_thread(command, run_once)),
            webhook.map(|url| spawn_delivery_thread(url, post_with_retries)),
        ];
        Self {
            queues: queues.into_iter().flatten().collect(),
        }
    }

    /// Queues an alarm for each destination. It never waits: a full queue drops the alarm, with a
    /// warning.
    pub fn send(&self, alarm: &Value) {
        for queue in &self.queues {
            if queue.try_send(alarm.clone()).is_err() {
                output::note(format!(
                    "warning: an alarm was dropped: {MAX_QUEUED} are queued already"
                ));
            }
        }
    }
}

/// Starts a thread that calls `deliver` for each queued alarm, and returns its queue.
fn spawn_delivery_thread(target: String, deliver: fn(&str, &Value)) -> SyncSender<Value> {
    let (queue, alarms) = mpsc::sync_channel(MAX_QUEUED);
    std::thread::spawn(move || {
        for alarm in alarms {
            deliver(&target, &alarm);
        }
    });
    queue
}

/// Runs the shell command for an alarm. One that fails is not run again, since it may have done
/// half its work.
fn run_once(command: &str, alarm: &Value) {
    if let Err(error) = execute(command, alarm) {
        output::note(format!("warning: the command for an alarm failed: {error}"));
    }
}

/// Posts an alarm to the webhook, and retries with backoff until it is accepted or refused.
fn post_with_retries(url: &str, alarm: &Value) {
    let mut backoff = FIRST_BACKOFF;
    loop {
        let trouble = match post(url, alarm) {
            Ok(status) if status.is_success() => return,
            Ok(status) if !is_temporary(status) => {
                return output::note(format!("warning: the webhook refused an alarm: {status}"));
            }
            Ok(status) => format!("it answered {status}"),
            Err(error) => error.to_string(),
        };
        output::note(format!(
            "warning: the webhook failed: {trouble}; next try in {backoff:?}"
        ));
        std::thread::sleep(backoff);
        backoff = LONGEST_BACKOFF.min(4 * backoff);
    }
}

fn is_temporary(status: StatusCode) -> bool {
    status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}

/// Runs `command` with sh, with the alarm as its input and in its environment. It is killed after
/// `ATTEMPT_TIMEOUT`.
fn execute(command: &str, alarm: &Value) -> Result<()> {
    let mut input = tempfile::tempfile()?;
    writeln!(input, "{alarm}")?;
    input.rewind()?;
    let text = |value: &Value| value.as_str().unwrap_or("").to_owned();
    let finding = &alarm["finding"];
    let nodes = finding["nodes"].as_array().into_iter().flatten().map(text);
    let mut child = Command::new("sh")
        .args(["-c", command])
        .env("ZWERM_EVENT", text(&alarm["event"]))
        .env("ZWERM_TEXT", text(&alarm["text"]))
        .env("ZWERM_SEVERITY", text(&finding["severity"]))
        .env("ZWERM_KIND", text(&finding["kind"]))
        .env("ZWERM_REMEDY", text(&finding["remedy"]))
        .env("ZWERM_NODES", nodes.collect::<Vec<_>>().join(","))
        .stdin(input)
        .stdout(std::io::stderr())
        .process_group(0)
        .spawn()?;
    let began = Instant::now();
    loop {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "it ended with {status}");
            return Ok(());
        }
        if began.elapsed() > ATTEMPT_TIMEOUT {
            kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
            child.wait()?;
            bail!("it took over {ATTEMPT_TIMEOUT:?}, and was killed");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn post(url: &str, alarm: &Value) -> Result<StatusCode> {
    let roots = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = ureq::Agent::config_builder()
        .timeout_global(Some(ATTEMPT_TIMEOUT))
        .max_redirects(0)
        .http_status_as_error(false)
        .tls_config(roots.build());
    let request = config.build().new_agent().post(url);
    let answer = request
        .content_type("application/json")
        .send(alarm.to_string())?;
    Ok(answer.status())
}

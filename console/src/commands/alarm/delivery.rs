//! Handing alarms to a command or a webhook. What a node said goes as data, never as a shell's words.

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

use crate::cli::Alarm;
use crate::output;

const LIMIT: Duration = Duration::from_secs(30);
/// The pause before a webhook is tried again grows fourfold, from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Further alarms are only printed, until the receiver has caught up.
pub const QUEUE: usize = 1_024;

/// A queue for each receiver, so that one that is down does not hold up the other.
pub fn start(alarm: Alarm) -> Vec<SyncSender<Value>> {
    let start_one = |target: Option<String>, deliver: fn(&str, &Value)| {
        let target = target?;
        let (queue, documents) = mpsc::sync_channel(QUEUE);
        std::thread::spawn(move || {
            for document in documents {
                deliver(&target, &document);
            }
        });
        Some(queue)
    };
    let queues = [
        start_one(alarm.exec, run_once),
        start_one(alarm.webhook, post_until_answered),
    ];
    queues.into_iter().flatten().collect()
}

/// A command that has failed may have done half its work.
fn run_once(line: &str, document: &Value) {
    if let Err(error) = execute(line, document) {
        output::note(format!("warning: the command for an alarm failed: {error}"));
    }
}

fn post_until_answered(url: &str, document: &Value) {
    let mut pause = FIRST_PAUSE;
    loop {
        let trouble = match post(url, document) {
            Ok(status) if status.is_success() => return,
            Ok(status) if !is_temporary(status) => {
                return output::note(format!("warning: the webhook refused an alarm: {status}"));
            }
            Ok(status) => format!("it answered {status}"),
            Err(error) => error.to_string(),
        };
        output::note(format!(
            "warning: the webhook failed: {trouble}; next try in {pause:?}"
        ));
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(4 * pause);
    }
}

fn is_temporary(status: StatusCode) -> bool {
    status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status)
}

fn execute(line: &str, document: &Value) -> Result<()> {
    let mut input = tempfile::tempfile()?;
    writeln!(input, "{document}").and_then(|()| input.rewind())?;
    let (finding, text) = (&document["finding"], |v: &Value| {
        v.as_str().unwrap_or("").to_owned()
    });
    let nodes = finding["nodes"].as_array().into_iter().flatten().map(text);
    let mut child = Command::new("sh")
        .args(["-c", line])
        .env("ZWERM_EVENT", text(&document["event"]))
        .env("ZWERM_TEXT", text(&document["text"]))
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
        } else if began.elapsed() > LIMIT {
            kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
            child.wait()?;
            bail!("it took over {LIMIT:?}, and was killed");
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn post(url: &str, document: &Value) -> Result<StatusCode> {
    let roots = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = ureq::Agent::config_builder()
        .timeout_global(Some(LIMIT))
        .max_redirects(0)
        .http_status_as_error(false)
        .tls_config(roots.build());
    let request = config.build().new_agent().post(url);
    let answer = request
        .content_type("application/json")
        .send(document.to_string())?;
    Ok(answer.status())
}

//! Handing alarms to a command or a webhook. What a node said goes as data, never as a shell's words.

use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use ureq::tls::{RootCerts, TlsConfig};

use crate::cli::Alarm;
use crate::output;

const LIMIT: Duration = Duration::from_secs(30);
/// Before each further try of a webhook. A command is run once: it may have done half its work.
const PAUSES: [u64; 4] = [1, 4, 15, 60];

pub fn deliver_all(alarm: &Alarm, documents: Receiver<Value>) {
    for document in documents {
        if let Some(Err(error)) = alarm.exec.as_ref().map(|line| execute(line, &document)) {
            output::note(format!("warning: the command for an alarm failed: {error}"));
        }
        let mut pauses = PAUSES.into_iter();
        while let Some(Err(error)) = alarm.webhook.as_ref().map(|url| post(url, &document)) {
            let Some(pause) = pauses.next() else {
                output::note(format!("warning: the webhook missed an alarm: {error}"));
                break;
            };
            output::note(format!(
                "warning: the webhook failed: {error}; next try in {pause}s"
            ));
            std::thread::sleep(Duration::from_secs(pause));
        }
    }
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

fn post(url: &str, document: &Value) -> Result<()> {
    let roots = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = ureq::Agent::config_builder()
        .timeout_global(Some(LIMIT))
        .max_redirects(0)
        .tls_config(roots.build());
    let request = config.build().new_agent().post(url);
    let answer = request
        .content_type("application/json")
        .send(document.to_string())?;
    ensure!(
        answer.status().is_success(),
        "it answered {}",
        answer.status()
    );
    Ok(())
}

//! Runs a line of the prompt as another process of this program. So the line does exactly what it
//! would do in a shell, and cannot hold up the screen.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::sync::mpsc;

use super::command_output::CommandEvent;
use crate::client::Connection;
use crate::operation::Permission;
use crate::output::{FROM_PROMPT, QUESTION};
use crate::theme::Theme;

/// How often to check for the exit of a process that has closed its output.
const EXIT_POLL: Duration = Duration::from_millis(10);

/// A running command of the prompt. Dropping it kills the process, as Ctrl-C would in a shell. A
/// job that it follows goes on.
pub struct Subprocess {
    child: io::Result<Child>,
    events: mpsc::Receiver<CommandEvent>,
    has_exited: bool,
}

impl Subprocess {
    /// Starts `zwerm` with `words`, and threads that forward its output. It gets the same cluster
    /// and permission as `connection`. A failure to start comes from `next`.
    pub fn start(connection: &Connection, theme: Theme, words: &[String]) -> Self {
        // This path works even if the program's file has been replaced since it started.
        let mut child = Command::new("/proc/self/exe")
            .arg0("zwerm")
            .args(connection.access.to_options())
            .args((connection.permission == Permission::ReadOnly).then_some("--read-only"))
            .args((!theme.unicode).then_some("--ascii"))
            .args(words)
            .env(FROM_PROMPT, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let (sender, events) = mpsc::channel(16);
        if let Ok(child) = &mut child
            && let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take())
        {
            let stderr_sender = sender.clone();
            std::thread::spawn(move || forward_stdout(stdout, &sender));
            std::thread::spawn(move || forward_stderr(stderr, &stderr_sender));
        }
        Self {
            child,
            events,
            has_exited: false,
        }
    }

    /// The next event. After `Exited` it waits for ever.
    pub async fn next(&mut self) -> CommandEvent {
        if let Some(event) = self.events.recv().await {
            return event;
        }
        if self.has_exited {
            return std::future::pending().await;
        }
        let result = loop {
            match self.child.as_mut().map(Child::try_wait) {
                Ok(Ok(None)) => tokio::time::sleep(EXIT_POLL).await,
                Ok(Ok(Some(status))) if status.success() => break Ok(()),
                Ok(Ok(Some(status))) => break Err(status.to_string()),
                Ok(Err(error)) => break Err(error.to_string()),
                Err(error) => break Err(format!("it cannot start: {error}")),
            }
        };
        self.has_exited = true;
        CommandEvent::Exited(result)
    }

    /// Answers the question that the command has asked.
    pub fn answer(&mut self, is_yes: bool) {
        if let Ok(child) = &mut self.child
            && let Some(stdin) = &mut child.stdin
        {
            stdin.write_all(if is_yes { b"y\n" } else { b"n\n" }).ok();
        }
    }
}

impl Drop for Subprocess {
    fn drop(&mut self) {
        let placeholder = Err(io::ErrorKind::Other.into());
        if let Ok(mut child) = std::mem::replace(&mut self.child, placeholder) {
            child.kill().ok();
            // A process that is stuck on a disk dies late, so another thread reaps it.
            std::thread::spawn(move || child.wait());
        }
    }
}

fn forward_stdout(mut stdout: impl Read, events: &mpsc::Sender<CommandEvent>) {
    let mut buffer = [0; 8_192];
    while let Ok(length @ 1..) = stdout.read(&mut buffer) {
        let event = CommandEvent::Printed(buffer[..length].to_vec());
        if events.blocking_send(event).is_err() {
            return;
        }
    }
}

fn forward_stderr(stderr: impl Read, events: &mpsc::Sender<CommandEvent>) {
    for line in BufReader::new(stderr).lines().map_while(Result::ok) {
        let event = match line.strip_prefix(QUESTION) {
            Some(question) => CommandEvent::Asked(question.to_owned()),
            None => CommandEvent::Printed((line + "\n").into_bytes()),
        };
        events.blocking_send(event).ok();
    }
}

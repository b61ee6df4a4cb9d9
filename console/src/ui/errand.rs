//! Running a line of the prompt. It is this very program that is run, so the line does exactly what
//! it would do in a shell, and nothing that it does can hold up the screen.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tokio::sync::mpsc;
use zwerm_local::{files, paths};

use super::prompt::Printed;
use super::theme::Theme;
use crate::link::Link;
use crate::orders::Reach;
use crate::output::{FROM_PROMPT, QUESTION};

/// Dropping it ends the command, as Ctrl-C would: a job that it follows goes on.
pub struct Errand {
    child: std::io::Result<Child>,
    printed: mpsc::Receiver<Printed>,
    has_ended: bool,
}

impl Errand {
    pub fn start(link: &Link, theme: Theme, words: &[String]) -> Self {
        let (sender, printed) = mpsc::channel(16);
        // This path holds even if the program's file has been replaced since.
        let mut child = Command::new("/proc/self/exe")
            .arg0("zwerm")
            .args(link.access.options())
            .args((link.reach == Reach::ReadOnly).then_some("--read-only"))
            .args((!theme.unicode).then_some("--ascii"))
            .args(words)
            .env(FROM_PROMPT, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        if let Ok(child) = &mut child
            && let Some((out, errors)) = child.stdout.take().zip(child.stderr.take())
        {
            let second = sender.clone();
            std::thread::spawn(move || pass_output(out, &sender));
            std::thread::spawn(move || pass_errors(errors, &second));
        }
        let has_ended = false;
        Self {
            child,
            printed,
            has_ended,
        }
    }

    pub async fn next(&mut self) -> Printed {
        if let Some(printed) = self.printed.recv().await {
            return printed;
        } else if self.has_ended {
            return std::future::pending().await;
        }
        let status = loop {
            match self.child.as_mut().map(Child::try_wait) {
                Ok(Ok(None)) => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
                Ok(Ok(Some(status))) => break (!status.success()).then(|| status.to_string()),
                Ok(Err(error)) => break Some(error.to_string()),
                Err(error) => break Some(format!("it cannot start: {error}")),
            }
        };
        self.has_ended = true;
        Printed::End(status)
    }

    pub fn answer(&mut self, is_yes: bool) {
        if let Ok(Child {
            stdin: Some(input), ..
        }) = &mut self.child
        {
            input.write_all(if is_yes { b"y\n" } else { b"n\n" }).ok();
        }
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        if let Ok(mut child) =
            std::mem::replace(&mut self.child, Err(std::io::ErrorKind::Other.into()))
        {
            child.kill().ok();
            // It may be stuck on a disk.
            std::thread::spawn(move || child.wait());
        }
    }
}

fn pass_output(mut from: impl Read, to: &mpsc::Sender<Printed>) {
    let mut bytes = [0; 8_192];
    while let Ok(count @ 1..) = from.read(&mut bytes)
        && to
            .blocking_send(Printed::Bytes(bytes[..count].to_vec()))
            .is_ok()
    {}
}

fn pass_errors(from: impl Read, to: &mpsc::Sender<Printed>) {
    for line in BufReader::new(from).lines().map_while(Result::ok) {
        let printed = match line.strip_prefix(QUESTION) {
            Some(question) => Printed::Question(question.to_owned()),
            None => Printed::Bytes((line + "\n").into_bytes()),
        };
        to.blocking_send(printed).ok();
    }
}

/// The prompt's past lines, in a file. Without one, they last as long as the console.
pub struct History(Option<PathBuf>);

impl History {
    pub fn usual() -> Self {
        let folder = paths::default_state_dir();
        Self(folder.and_then(|own| Some(own.parent()?.join("console.history"))))
    }

    pub fn load(&self) -> Vec<String> {
        let text = self
            .0
            .as_ref()
            .and_then(|path| std::fs::read_to_string(path).ok());
        text.unwrap_or_default()
            .lines()
            .map(str::to_owned)
            .collect()
    }

    pub fn save(&self, lines: &[String]) {
        let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
        if let Some(path) = self.0.clone() {
            tokio::task::spawn_blocking(move || {
                path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
                files::replace(&path, files::SECRET, text.as_bytes())
            });
        }
    }
}

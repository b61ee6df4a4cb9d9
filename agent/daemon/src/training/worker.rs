//! One process of `zwerm-torch`: finding the program, hearing its lines, and ending it.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;
use zwerm_core::cluster::{Span, clean};

use crate::clock;

const PROGRAM: &str = "zwerm-torch";
/// A longer line counts as several.
const MAX_LINE: u64 = 4_096;
const POLL: Span = Span::millis(20);

/// Beside this program, or on the `PATH`, unless the settings say where it is.
pub fn find(configured: Option<&Path>) -> Result<PathBuf, String> {
    if let Some(path) = configured {
        let missing = || format!("there is no {}", path.display());
        return path.is_file().then(|| path.to_owned()).ok_or_else(missing);
    }
    let beside = std::env::current_exe().map(|own| own.with_file_name(PROGRAM));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|folder| folder.join(PROGRAM));
    let found = beside
        .into_iter()
        .chain(on_path)
        .find(|path| path.is_file());
    found.ok_or_else(|| format!("{PROGRAM} is neither beside zwermd nor on its PATH"))
}

/// Its input is a pipe from the agent, so it ends when the agent does.
pub struct Worker {
    child: Child,
    said: BufReader<Receiver>,
    line: Vec<u8>,
}

impl Worker {
    /// Only its standard error is heard, unless it `answers`. Otherwise it shares the agent's
    /// output, so that whoever waits for the end of that waits for the workers too.
    pub fn start(program: &Path, arguments: &[OsString], answers: bool) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let said = BufReader::new(Receiver::from_owned_fd(reader.into())?);
        let child = Command::new(program)
            .args(arguments)
            .env("RUST_BACKTRACE", "0")
            .stdin(Stdio::piped())
            .stdout(if answers {
                writer.try_clone()?.into()
            } else {
                Stdio::inherit()
            })
            .stderr(writer)
            .process_group(0)
            .spawn()?;
        let line = Vec::new();
        Ok(Self { child, said, line })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// `None` when it has no more to say. Nothing is lost if the wait is given up.
    pub async fn next_line(&mut self) -> Option<String> {
        let mut limited = (&mut self.said).take(MAX_LINE.saturating_sub(self.line.len() as u64));
        limited.read_until(b'\n', &mut self.line).await.ok()?;
        let line = std::mem::take(&mut self.line);
        (!line.is_empty()).then(|| clean(String::from_utf8_lossy(&line).trim_end()))
    }

    /// Asks it to save its work and end.
    pub fn release(&mut self) {
        self.child.stdin = None;
    }

    /// Kills it unless it ends within `grace`.
    pub async fn end(mut self, grace: Span) -> io::Result<ExitStatus> {
        let until = clock::now() + grace;
        loop {
            match self.child.try_wait()? {
                Some(status) => return Ok(status),
                None if clock::now() >= until => self.child.kill()?,
                None => {}
            }
            clock::sleep(POLL).await;
        }
    }
}

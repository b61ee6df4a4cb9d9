//! `zwerm script`: runs a file of commands over one connection.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use zwerm_proto::text::decode_text;
use zwerm_proto::{Failure, FailureKind};

use super::{Cli, Command};
use crate::commands::parsing::{clap_error_line, split_words};
use crate::options::GlobalOptions;
use crate::output;

const MAX_BYTES: u64 = 16 << 20;

/// Run a file of commands over one connection, and stop at the first that fails
#[derive(Args)]
#[command(after_help = "\
It has a command a line, quoted as in a shell; # starts a comment. All are checked before one is run.

Example:
  zwerm script nightly.zwerm --yes")]
pub struct Script {
    /// Or - for standard input
    file: PathBuf,
}

impl Script {
    /// Parses every line first, and then runs them in order until one fails.
    pub async fn run(self, global: &GlobalOptions) -> Result<ExitCode> {
        let path = &self.file;
        let location = |number: usize| format!("{}:{number}", path.display());
        let text = read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut commands = Vec::new();
        for (number, line) in join_continued_lines(&text) {
            if let Some(cli) = parse(&line).with_context(|| location(number))? {
                commands.push((number, cli));
            }
        }
        let shared_connection = Some(Arc::default());
        for (number, mut cli) in commands {
            // A line's own flags add to those of the script.
            cli.global = GlobalOptions {
                json: global.json || cli.global.json,
                yes: global.yes || cli.global.yes,
                read_only: global.read_only || cli.global.read_only,
                ascii: global.ascii || cli.global.ascii,
                shared_connection: shared_connection.clone(),
                ..global.clone()
            };
            let status = Box::pin(cli.run())
                .await
                .with_context(|| location(number))?;
            if status != ExitCode::SUCCESS {
                output::note(format!(
                    "error: {}: the script stops here",
                    location(number)
                ));
                return Ok(status);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Reads the script from a file, or for `-` from standard input.
fn read(path: &Path) -> Result<String, Failure> {
    if path == Path::new("-") && output::is_from_prompt() {
        return Err(FailureKind::Usage.because("the prompt has no input to give: name a file"));
    }
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes),
        false => std::fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)),
    };
    let text = match read.map_err(|error| error.to_string()) {
        Ok(length) if length as u64 > MAX_BYTES => Err("a script may have 16MiB".to_owned()),
        read => read.and_then(|_| decode_text(&bytes)),
    };
    text.map_err(|cause| FailureKind::Usage.because(cause))
}

/// Joins each line that ends in a backslash with the next. Each result has its first line's number.
fn join_continued_lines(text: &str) -> Vec<(usize, String)> {
    let mut joined: Vec<(usize, String)> = Vec::new();
    let mut continues = false;
    for (line, number) in text.lines().zip(1..) {
        if !continues {
            joined.push((number, String::new()));
        }
        let is_comment = line.trim_start().starts_with('#');
        let before_backslash = line.trim_end().strip_suffix('\\').filter(|_| !is_comment);
        continues = before_backslash.is_some();
        if let Some((_, whole)) = joined.last_mut() {
            *whole += before_backslash.unwrap_or(line);
        }
    }
    joined
}

/// Parses one line as a `zwerm` command. Returns `None` if the line has no command.
fn parse(line: &str) -> Result<Option<Cli>, Failure> {
    let invalid = |cause: &str| FailureKind::Usage.because(cause).hint("no command was run");
    let words = split_words(line).ok_or_else(|| invalid("a quote is not closed"))?;
    if words.is_empty() {
        return Ok(None);
    }
    let cli = Cli::try_parse_from(["zwerm".to_owned()].into_iter().chain(words));
    let cli = cli.map_err(|error| match error.use_stderr() {
        true => invalid(&clap_error_line(&error)),
        false => invalid("--help and --version are not commands"),
    })?;
    let global = &cli.global;
    match &cli.command {
        _ if global.context.is_some() || global.agent.is_some() || global.connect.is_some() => {
            Err(invalid("a script has one cluster: name it before `script`"))
        }
        None | Some(Command::Script { .. } | Command::Demo { .. }) => Err(invalid(
            "a script cannot open the UI, the demo or another script",
        )),
        _ => Ok(Some(cli)),
    }
}

//! `zwerm script`: many commands over one connection.

use std::io::Read;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use zwerm_proto::text::decode_text;
use zwerm_proto::{Failure, FailureKind};

use crate::cli::{Cli, Command, Global, complaint, split};
use crate::output;

const MAX_BYTES: u64 = 16 << 20;

pub async fn run(global: &Global, path: &Path) -> Result<ExitCode> {
    let place = |line: usize| format!("{}:{line}", path.display());
    let text = read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut commands = Vec::new();
    for (line, words) in join_lines(&text) {
        let parsed = parse(&words).with_context(|| place(line))?;
        commands.extend(parsed.map(|cli| (line, cli)));
    }
    let kept = Some(std::sync::Arc::default());
    for (
        line,
        Cli {
            global: own,
            command,
        },
    ) in commands
    {
        let global = Global {
            json: global.json || own.json,
            yes: global.yes || own.yes,
            read_only: global.read_only || own.read_only,
            ascii: global.ascii || own.ascii,
            kept: kept.clone(),
            ..global.clone()
        };
        let ran = Box::pin(super::run(Cli { global, command })).await;
        let status = ran.with_context(|| place(line))?;
        if status != ExitCode::SUCCESS {
            output::note(format!("error: {}: the script stops here", place(line)));
            return Ok(status);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn read(path: &Path) -> Result<String, Failure> {
    if path == Path::new("-") && output::is_from_prompt() {
        return Err(FailureKind::Usage.because("the prompt has no input to give: name a file"));
    }
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes),
        false => {
            std::fs::File::open(path).and_then(|f| f.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        }
    };
    let text = match read.map_err(|error| error.to_string()) {
        Ok(length) if length as u64 > MAX_BYTES => Err("a script may have 16MiB".to_owned()),
        read => read.and_then(|_| decode_text(&bytes)),
    };
    text.map_err(|cause| FailureKind::Usage.because(cause))
}

/// Each with the number of the line that it starts on. One that ends in a backslash goes on.
fn join_lines(text: &str) -> Vec<(usize, String)> {
    let (mut joined, mut goes_on) = (Vec::<(usize, String)>::new(), false);
    for (line, number) in text.lines().zip(1..) {
        if !goes_on {
            joined.push((number, String::new()));
        }
        let start = line.trim_end().strip_suffix('\\');
        let start = start.filter(|_| !line.trim_start().starts_with('#'));
        goes_on = start.is_some();
        if let Some((_, words)) = joined.last_mut() {
            *words += start.unwrap_or(line);
        }
    }
    joined
}

/// `None` for a line with no command.
fn parse(line: &str) -> Result<Option<Cli>, Failure> {
    let wrong = |cause: &str| FailureKind::Usage.because(cause).hint("no command was run");
    let words = split(line).ok_or_else(|| wrong("a quote is not closed"))?;
    if words.is_empty() {
        return Ok(None);
    }
    let cli = Cli::try_parse_from(["zwerm".to_owned()].into_iter().chain(words));
    let cli = cli.map_err(|error| match error.use_stderr() {
        true => wrong(&complaint(&error)),
        false => wrong("--help and --version are not commands"),
    })?;
    let own = &cli.global;
    match &cli.command {
        _ if own.context.is_some() || own.agent.is_some() || own.connect.is_some() => {
            Err(wrong("a script has one cluster: name it before `script`"))
        }
        None | Some(Command::Script { .. } | Command::Demo { .. }) => Err(wrong(
            "a script cannot open the UI, the demo or another script",
        )),
        _ => Ok(Some(cli)),
    }
}

//! Says why a task's process has failed, from how it ended and from its last output.

use zwerm_core::cluster::{sanitize, shorten};
use zwerm_proto::task::Environment;

use crate::node::supervisor::keeper::{Report, Termination};
use crate::node::supervisor::log_file::LogFolder;
use crate::services::framework::MAX_EXCEPTION_CHARS;

/// How much of the log's end is searched for a traceback.
const TAIL_BYTES: u64 = 200_000;

/// The cause in one line, without the values of the environment.
pub fn cause(
    report: &Report,
    is_setup: bool,
    log: &LogFolder,
    environment: &Environment,
) -> String {
    let subject = if is_setup { "its setup" } else { "it" };
    let cause = match &report.termination {
        None => format!("{subject} vanished, as happens when its machine restarts"),
        Some(Termination::Stopped) => {
            format!("{subject} was stopped from outside, as happens at a shutdown")
        }
        Some(termination @ Termination::Status(_)) => {
            let lines = tail(log, report.log_offset);
            let last_line = lines
                .iter()
                .rfind(|line| !line.trim().is_empty() && !line.starts_with("zwerm: "));
            match (exception(&lines), last_line) {
                (Some(exception), _) if !is_setup => exception.to_owned(),
                (_, Some(line)) => {
                    format!("{subject} {termination}, after printing: {}", line.trim())
                }
                (_, None) => format!("{subject} {termination}"),
            }
        }
        Some(termination) => format!("{subject} {termination}"),
    };
    shorten(&sanitize(&environment.mask(&cause)), MAX_EXCEPTION_CHARS)
}

/// The last whole lines that follow `start`.
fn tail(log: &LogFolder, start: u64) -> Vec<String> {
    let from = start.max(log.end().saturating_sub(TAIL_BYTES));
    let mut lines = Vec::new();
    let mut offset = from;
    while let Some(read) = log.read(offset).ok().filter(|read| !read.lines.is_empty()) {
        lines.extend(read.lines);
        offset = read.next;
    }
    // A line that is cut could show the end of a secret, which would not be masked.
    if from > start && !lines.is_empty() {
        lines.remove(0);
    }
    lines
}

/// The exception of the last Python traceback. torchrun's own report of its ranks does not count.
fn exception(lines: &[String]) -> Option<&str> {
    let mut found = None;
    let mut is_in_traceback = false;
    for line in lines {
        let after_rank = line
            .strip_prefix("[rank")
            .and_then(|rest| rest.split_once("]: "));
        let line = after_rank.map_or(line.as_str(), |(_, rest)| rest);
        if line.starts_with("Traceback (most recent call last)") {
            is_in_traceback = true;
        } else if is_in_traceback && line.starts_with(char::is_alphabetic) {
            is_in_traceback = false;
            if !line.starts_with("torch.distributed.elastic.") {
                found = Some(line);
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ranks_exception_is_found_behind_torchruns() {
        let output = "\
[rank1]: Traceback (most recent call last):
[rank1]:   File \"train.py\", line 3, in <module>
[rank1]: KeyError: 'text'
Traceback (most recent call last):
  File \"torchrun\", line 8, in <module>
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
train.py FAILED";
        let lines: Vec<_> = output.lines().map(str::to_owned).collect();
        assert_eq!(exception(&lines), Some("KeyError: 'text'"));
        assert_eq!(exception(&lines[3..]), None);
    }
}

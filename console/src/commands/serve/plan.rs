//! `zwerm serve plan`: what Petals' rule and the planner would do with some servers.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use zwerm_core::serving::petals::{self, DEFAULT_QUALITY, Placed};
use zwerm_core::serving::planner::{Piece, Problem};
use zwerm_core::serving::{Blocks, MAX_BLOCKS};
use zwerm_proto::text::decode_text;
use zwerm_proto::{Failure, FailureKind};

use crate::cli::Global;
use crate::output;

const MAX_SERVERS: usize = 4_096;
const MAX_FILE: u64 = 256 << 20;
const MAX_THROUGHPUT: f64 = 1e15;

#[derive(Deserialize)]
struct Question {
    blocks: usize,
    servers: Vec<Given>,
    num_blocks: Option<usize>,
    local: Option<Id>,
    balance_quality: Option<f64>,
}

#[derive(Deserialize)]
struct Given {
    id: Option<Id>,
    start: Option<usize>,
    end: Option<usize>,
    num_blocks: Option<usize>,
    throughput: f64,
    state: Option<State>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(untagged, expecting = "an id must be a string or a whole number")]
enum Id {
    Number(i64),
    Name(String),
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum State {
    Online,
    Joining,
    Offline,
}

/// Nothing is printed unless every line can be answered.
pub fn run(global: &Global, path: &Path) -> Result<(), Failure> {
    let wrong = |cause: &dyn std::fmt::Display| {
        FailureKind::Usage.because(format!("{}: {cause}", path.display()))
    };
    let (mut bytes, mut answers) = (Vec::new(), Vec::new());
    let read = match path == "-" {
        true => std::io::stdin().take(MAX_FILE).read_to_end(&mut bytes),
        false => {
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes))
        }
    };
    if read.map_err(|error| wrong(&error))? as u64 == MAX_FILE {
        return Err(wrong(&format!("it must be under {MAX_FILE} bytes")));
    }
    let text = decode_text(&bytes).map_err(|cause| wrong(&cause))?;
    let mut values = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
    while let Some(value) = values.next() {
        let line = || text[..values.byte_offset()].lines().count();
        let questions = match value.map_err(|error| wrong(&error))? {
            Value::Array(several) => several,
            one => vec![one],
        };
        for question in questions {
            let answered = read_question(question).and_then(answer);
            answers.push(answered.map_err(|cause| wrong(&format!("line {}: {cause}", line())))?);
        }
    }
    if answers.is_empty() {
        return Err(wrong(&"it has no question"));
    }
    for answer in answers {
        match global.json {
            true => output::document(answer),
            false => output::verbatim(&answer.to_string()),
        }
    }
    Ok(())
}

fn read_question(question: Value) -> Result<Question, String> {
    check_spelling(
        &question,
        &[
            "blocks",
            "servers",
            "num_blocks",
            "local",
            "balance_quality",
        ],
    )?;
    for server in question["servers"].as_array().into_iter().flatten() {
        check_spelling(
            server,
            &["id", "start", "end", "num_blocks", "throughput", "state"],
        )?;
    }
    let plain = |error: serde_json::Error| {
        error
            .to_string()
            .replace("usize", "a whole number")
            .replace("f64", "a number")
    };
    serde_json::from_value(question).map_err(plain)
}

/// Other keys may be notes or earlier answers, so only one that is nearly ours is an error.
fn check_spelling(object: &Value, known: &[&str]) -> Result<(), String> {
    let keys = object
        .as_object()
        .into_iter()
        .flat_map(|object| object.keys());
    for key in keys.filter(|key| !known.contains(&key.as_str())) {
        if let Some(meant) = known
            .iter()
            .find(|own| strsim::damerau_levenshtein(own, &key.to_lowercase()) <= 1 && key != "pid")
        {
            return Err(format!(
                "there is no key \"{key}\": did you mean \"{meant}\"?"
            ));
        }
    }
    Ok(())
}

fn answer(
    Question {
        blocks,
        servers,
        num_blocks,
        local,
        balance_quality,
    }: Question,
) -> Result<Value, String> {
    if !(1..=MAX_BLOCKS).contains(&blocks) || servers.len() > MAX_SERVERS {
        return Err(format!(
            "a model has 1 to {MAX_BLOCKS} blocks, and {MAX_SERVERS} servers at most"
        ));
    }
    let (mut placed, mut pieces) = (Vec::new(), Vec::new());
    for (number, server) in (1..).zip(&servers) {
        let (span, throughput) = (
            span_of(server, blocks).map_err(|cause| format!("server {number}: {cause}"))?,
            server.throughput,
        );
        match server.start {
            None if server.state == Some(State::Offline) => {
                return Err(format!(
                    "server {number} is offline, and so cannot be placed"
                ));
            }
            None => pieces.push(Piece {
                length: span.len(),
                throughput,
            }),
            Some(_) if server.state == Some(State::Offline) => {}
            Some(_) => placed.push((&server.id, Placed { span, throughput })),
        }
    }
    placed.sort_by_key(|(id, _)| *id);
    let (ids, placed): (Vec<_>, Vec<_>) = placed.into_iter().unzip();
    let base = &petals::capacities(blocks, &placed);
    match (num_blocks, local, pieces.is_empty()) {
        (Some(length), None, true) if (1..=blocks).contains(&length) => {
            Ok(json!({ "best_start": petals::best_window(base, length) }))
        }
        (Some(length), None, true) => Err(format!(
            "num_blocks is {length}, and the model has {blocks}"
        )),
        (None, local @ Some(_), true) => {
            let own = ids
                .iter()
                .position(|id| **id == local)
                .ok_or("local is none of the servers, or an offline one")?;
            let quality = balance_quality.unwrap_or(DEFAULT_QUALITY);
            Ok(
                json!({ "should_move": petals::should_move(blocks, &placed, own, quality).is_some() }),
            )
        }
        (None, None, false) => {
            let problem = Problem {
                base,
                pieces: &pieces,
            };
            let planned = problem.join();
            let mut new = planned.iter().copied();
            let starts: Vec<_> = servers
                .iter()
                .filter_map(|s| s.start.or_else(|| new.next()))
                .collect();
            Ok(
                json!({ "starts": starts, "bottleneck": problem.bottleneck(&planned), "bound": problem.bound() }),
            )
        }
        _ => {
            Err("give exactly one of: num_blocks, local, or servers that have no start".to_owned())
        }
    }
}

/// One that has no start is given as if it started at 0.
fn span_of(server: &Given, blocks: usize) -> Result<Blocks, String> {
    let start = server.start.unwrap_or(0);
    let end = server
        .end
        .filter(|_| server.start.is_some())
        .or(server.num_blocks.map(|length| start.saturating_add(length)));
    let span = Blocks {
        start,
        end: end.ok_or("it needs start and end, or num_blocks")?,
    };
    if !(0.0..=MAX_THROUGHPUT).contains(&server.throughput) {
        return Err(format!(
            "its throughput is {}, and must be from 0 to {MAX_THROUGHPUT:e}",
            server.throughput
        ));
    }
    match Blocks::at(0, blocks).covers(span) {
        true => Ok(span),
        false => Err(format!(
            "its span {span} is empty, or beyond the model's {blocks} blocks"
        )),
    }
}

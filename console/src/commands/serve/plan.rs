//! `zwerm serve plan`: answers what-if questions about where servers' blocks would go, by Petals'
//! rule or by our planner. It needs no cluster.
//!
//! `Plan::run` reads the file, and `answer` answers each `Question`.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};
use zwerm_core::serving::petals::{self, DEFAULT_QUALITY, Placed};
use zwerm_core::serving::planner::{Piece, Problem};
use zwerm_core::serving::{Blocks, MAX_BLOCKS};
use zwerm_proto::Failure;
use zwerm_proto::text::decode_text;

use crate::options::GlobalOptions;
use crate::output;

const MAX_SERVERS: usize = 4_096;
const MAX_FILE: u64 = 256 << 20;
const MAX_THROUGHPUT: f64 = 1e15;

/// Answer what-if questions about placement, a JSON line for each; needs no cluster
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm serve plan questions.jsonl")]
pub struct Plan {
    /// JSON Lines, or - for standard input
    file: PathBuf,
}

impl Plan {
    /// Reads the questions, and prints an answer to each. It prints nothing unless all can be
    /// answered.
    pub fn run(self, global: &GlobalOptions) -> Result<(), Failure> {
        let answers = read(&self.file)
            .and_then(|text| answer_all(&text))
            .map_err(|cause| Failure::usage(format!("{}: {cause}", self.file.display())))?;
        for answer in answers {
            match global.json {
                true => output::print_json(answer),
                false => output::verbatim(&answer.to_string()),
            }
        }
        Ok(())
    }
}

/// One question about a model of `blocks` blocks. It is of one of three kinds:
/// - with `num_blocks`: where would Petals put a new server of that size?
/// - with `local`: would Petals move that server?
/// - with servers that have no `start`: where would the planner put them?
#[derive(Deserialize)]
struct Question {
    blocks: usize,
    servers: Vec<GivenServer>,
    num_blocks: Option<usize>,
    /// The id of the server that considers moving.
    local: Option<Id>,
    /// Petals' threshold: a server moves if the bottleneck is below this share of what moving would
    /// reach.
    balance_quality: Option<f64>,
}

/// A server as a question describes it. One with no `start` is yet to be placed.
#[derive(Deserialize)]
struct GivenServer {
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

fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = match path == "-" {
        true => std::io::stdin().take(MAX_FILE).read_to_end(&mut bytes),
        false => {
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes))
        }
    };
    if read.map_err(|error| error.to_string())? as u64 == MAX_FILE {
        return Err(format!("it must be under {MAX_FILE} bytes"));
    }
    decode_text(&bytes)
}

/// Answers every question in `text`: a sequence of JSON values, each a question or an array of
/// questions.
fn answer_all(text: &str) -> Result<Vec<Value>, String> {
    let mut answers = Vec::new();
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    while let Some(value) = values.next() {
        let line = || text[..values.byte_offset()].lines().count();
        let questions = match value.map_err(|error| error.to_string())? {
            Value::Array(several) => several,
            one => vec![one],
        };
        for question in questions {
            let answered = parse_question(question).and_then(answer);
            answers.push(answered.map_err(|cause| format!("line {}: {cause}", line()))?);
        }
    }
    if answers.is_empty() {
        return Err("it has no question".to_owned());
    }
    Ok(answers)
}

fn parse_question(question: Value) -> Result<Question, String> {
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
    let in_plain_words = |error: serde_json::Error| {
        error
            .to_string()
            .replace("usize", "a whole number")
            .replace("f64", "a number")
    };
    serde_json::from_value(question).map_err(in_plain_words)
}

/// Fails if a key looks like a typo of a `known` one. Other unknown keys may be notes or earlier
/// answers.
fn check_spelling(object: &Value, known: &[&str]) -> Result<(), String> {
    let Some(object) = object.as_object() else {
        return Ok(());
    };
    for key in object.keys() {
        // `zwerm serve status --json` gives each server a "pid", which is one letter from "id".
        if known.contains(&key.as_str()) || key == "pid" {
            continue;
        }
        let is_close = |name: &&&str| strsim::damerau_levenshtein(name, &key.to_lowercase()) <= 1;
        if let Some(meant) = known.iter().find(is_close) {
            return Err(format!(
                "there is no key \"{key}\": did you mean \"{meant}\"?"
            ));
        }
    }
    Ok(())
}

/// Checks one question, and answers it by the rule for its kind.
fn answer(question: Question) -> Result<Value, String> {
    let Question {
        blocks, servers, ..
    } = &question;
    let blocks = *blocks;
    if !(1..=MAX_BLOCKS).contains(&blocks) || servers.len() > MAX_SERVERS {
        return Err(format!(
            "a model has 1 to {MAX_BLOCKS} blocks, and {MAX_SERVERS} servers at most"
        ));
    }
    let mut placed = Vec::new();
    let mut unplaced = Vec::new();
    for (number, server) in (1..).zip(servers) {
        let span = span_of(server, blocks).map_err(|cause| format!("server {number}: {cause}"))?;
        let throughput = server.throughput;
        let is_offline = server.state == Some(State::Offline);
        match server.start {
            None if is_offline => {
                return Err(format!(
                    "server {number} is offline, and so cannot be placed"
                ));
            }
            None => unplaced.push(Piece {
                length: span.len(),
                throughput,
            }),
            Some(_) if is_offline => {}
            Some(_) => placed.push((&server.id, Placed { span, throughput })),
        }
    }
    placed.sort_by_key(|(id, _)| *id);
    let (ids, placed): (Vec<_>, Vec<_>) = placed.into_iter().unzip();
    let capacities = petals::capacities(blocks, &placed);
    match (question.num_blocks, &question.local, unplaced.is_empty()) {
        (Some(length), None, true) if (1..=blocks).contains(&length) => {
            Ok(json!({ "best_start": petals::best_window(&capacities, length) }))
        }
        (Some(length), None, true) => Err(format!(
            "num_blocks is {length}, and the model has {blocks}"
        )),
        (None, local @ Some(_), true) => {
            let index = ids
                .iter()
                .position(|id| *id == local)
                .ok_or("local is none of the servers, or an offline one")?;
            let quality = question.balance_quality.unwrap_or(DEFAULT_QUALITY);
            let better_place = petals::should_move(blocks, &placed, index, quality);
            Ok(json!({ "should_move": better_place.is_some() }))
        }
        (None, None, false) => Ok(place_all(servers, &capacities, &unplaced)),
        _ => {
            Err("give exactly one of: num_blocks, local, or servers that have no start".to_owned())
        }
    }
}

/// Answers where the servers without a start should go, given the others' `capacities`.
fn place_all(servers: &[GivenServer], capacities: &[f64], unplaced: &[Piece]) -> Value {
    let problem = Problem {
        base: capacities,
        pieces: unplaced,
    };
    let planned = problem.join();
    let mut new_starts = planned.iter().copied();
    let starts: Vec<_> = servers
        .iter()
        .filter_map(|server| server.start.or_else(|| new_starts.next()))
        .collect();
    json!({
        "starts": starts,
        "bottleneck": problem.bottleneck(&planned),
        "bound": problem.bound(),
    })
}

/// A server's blocks, checked. A server with no `start` is taken to start at block 0.
fn span_of(server: &GivenServer, blocks: usize) -> Result<Blocks, String> {
    let start = server.start.unwrap_or(0);
    let end = match (server.start, server.end, server.num_blocks) {
        (Some(_), Some(end), _) => end,
        (_, _, Some(length)) => start.saturating_add(length),
        _ => return Err("it needs start and end, or num_blocks".to_owned()),
    };
    if !(0.0..=MAX_THROUGHPUT).contains(&server.throughput) {
        return Err(format!(
            "its throughput is {}, and must be from 0 to {MAX_THROUGHPUT:e}",
            server.throughput
        ));
    }
    let span = Blocks { start, end };
    match Blocks::at(0, blocks).covers(span) {
        true => Ok(span),
        false => Err(format!(
            "its span {span} is empty, or beyond the model's {blocks} blocks"
        )),
    }
}

//! The arguments of the commands for looking after a cluster: nodes, heatmaps, logs, waits, alarms
//! and replays.

use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand};
use zwerm_core::cluster::{Duration, Event, JobId, Level, ModelName, NodeName, RunName};
use zwerm_core::diagnosis::Severity;
use zwerm_proto::console::LogLevel;
use zwerm_proto::units::parse_span;

use super::{among, serve};
use crate::heat::{Kind, Share};
use crate::ui::Tab;

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Show a node's agent, work, disks and GPUs
    #[command(after_help = "Example:\n  zwerm node show n2")]
    Show { node: NodeName },
    /// Take a node out of its runs, models and jobs; returns when it has finished what it had
    #[command(after_help = "Example:\n  zwerm node drain n2 --dry-run")]
    Drain {
        node: NodeName,
        /// Only say what it would cost
        #[arg(long)]
        dry_run: bool,
        /// Return at once
        #[arg(long, conflicts_with = "dry_run")]
        detach: bool,
        /// Stop waiting after this long; the drain goes on
        #[arg(long, value_name = "T", default_value = "10m", value_parser = parse_span)]
        timeout: Duration,
    },
    /// Undo a drain: its trainers rejoin, and it serves again
    #[command(after_help = "Example:\n  zwerm node resume n2")]
    Resume(Named),
    /// Remove a node that is down and will not come back, and free its name
    #[command(after_help = "Example:\n  zwerm node forget n2 --yes")]
    Forget(Named),
}

#[derive(Args)]
pub struct Named {
    pub node: NodeName,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  zwerm heat links --probe\n  zwerm heat rounds --run gpt --part wait"
)]
pub struct Heat {
    /// [default: all of them]
    pub map: Option<Kind>,
    /// First measure the links between all pairs, each for under two seconds
    #[arg(long)]
    pub probe: bool,
    /// Only these
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    pub nodes: Vec<NodeName>,
    /// For rounds [default: every run]
    #[arg(long, value_name = "R")]
    pub run: Option<RunName>,
    /// For rounds
    #[arg(long, value_enum, default_value_t)]
    pub part: Share,
}

#[derive(Args)]
#[command(after_help = "Example:\n  zwerm events --level warning --follow")]
pub struct Events {
    /// Go on printing new ones
    #[arg(long, short)]
    pub follow: bool,
    /// Only those that these nodes logged
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    pub nodes: Vec<NodeName>,
    /// The least grave to show
    #[arg(long, default_value = "info", value_parser = among([Level::Error, Level::Warning, Level::Info], Level::as_str))]
    pub level: Level,
    /// Only operators' commands
    #[arg(long)]
    pub commands: bool,
}

impl Events {
    pub fn wants(&self, event: &Event) -> bool {
        (self.nodes.is_empty() || self.nodes.contains(&event.node))
            && event.level.is_at_least(self.level)
            && (event.by.is_some() || !self.commands)
    }
}

#[derive(Args)]
#[command(after_help = "Example:\n  zwerm logs n2 --level warning --follow")]
pub struct Logs {
    pub node: NodeName,
    /// The least grave lines to show, whatever the agent's log.level
    #[arg(long, default_value = "info", value_parser = among(LogLevel::ALL, LogLevel::as_str))]
    pub level: LogLevel,
    /// Go on printing new ones
    #[arg(long, short)]
    pub follow: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("whom").multiple(true)), after_help = "\
Each alarm is also printed. A command has it as JSON on its standard input, and in ZWERM_EVENT \
(opened, cleared, unreachable or reachable), ZWERM_SEVERITY, ZWERM_KIND, ZWERM_NODES, ZWERM_TEXT and \
ZWERM_REMEDY.

Examples:
  zwerm watch --exec 'mail -s \"$ZWERM_TEXT\" ops@example.org' --for 30s
  zwerm watch --webhook https://chat.example.org/hook --severity grave")]
pub struct Alarm {
    /// Run this with sh
    #[arg(long, value_name = "CMD", group = "whom")]
    pub exec: Option<String>,
    /// POST the JSON there
    #[arg(long, value_name = "URL", group = "whom", value_parser = parse_url)]
    pub webhook: Option<String>,
    /// How long something must last before it fires
    #[arg(long = "for", value_name = "T", default_value = "2s", value_parser = parse_span)]
    pub lasting: Duration,
    /// The least that is worth waking someone for
    #[arg(long, default_value = "warning", value_parser = among([Severity::Grave, Severity::Warning, Severity::Note], Severity::as_str))]
    pub severity: Severity,
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  zwerm snapshot overview\n  zwerm snapshot nodes --from night.jsonl --at 2h"
)]
pub struct Snapshot {
    #[arg(default_value = "overview")]
    pub view: Tab,
    #[arg(long, value_name = "COLUMNSxROWS", default_value = "100x30", value_parser = parse_screen)]
    pub size: (u16, u16),
    /// As `/` does
    #[arg(long, value_name = "TEXT")]
    pub filter: Option<String>,
    /// For the heat view [default: time]
    #[arg(long)]
    pub map: Option<Kind>,
    /// From this recording
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// That long after it began [default: at its end]
    #[arg(long, value_name = "T", requires = "from", value_parser = parse_span)]
    pub at: Option<Duration>,
}

#[derive(Args)]
#[command(
    after_help = "Without a terminal, or with --json, it prints the recording's timeline.\n\n\
Example:\n  zwerm replay night.jsonl --at 2h --speed 8"
)]
pub struct Replay {
    pub file: PathBuf,
    /// Start that long after it began
    #[arg(long, value_name = "T", default_value = "0s", value_parser = parse_span)]
    pub at: Duration,
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = parse_speed)]
    pub speed: f64,
}

#[derive(Clone)]
pub enum Condition {
    Nodes(usize),
    Healthy,
    Job(JobId),
    Serving(ModelName),
}

pub fn parse_condition(text: &str) -> Result<Condition, String> {
    let condition = match text.split_once('=') {
        None if text == "healthy" => Some(Condition::Healthy),
        Some(("nodes", number)) => number.parse().ok().map(Condition::Nodes),
        Some(("job", id)) => id.parse().ok().map(Condition::Job),
        Some(("serving", model)) => serve::parse_model(model).ok().map(Condition::Serving),
        _ => None,
    };
    condition.ok_or_else(|| "expected nodes=N, healthy, job=ID or serving=MODEL".to_owned())
}

fn parse_screen(text: &str) -> Result<(u16, u16), String> {
    let side = |text: &str| text.parse().ok().filter(|side| *side <= 2_000);
    let sides = text.split_once('x').and_then(|(x, y)| side(x).zip(side(y)));
    sides.ok_or_else(|| "expected two numbers up to 2000, as in 80x24".to_owned())
}

fn parse_speed(text: &str) -> Result<f64, String> {
    let speed = text.trim_end_matches('x').parse().ok();
    (speed.filter(|speed| (0.125..=256.0).contains(speed)))
        .ok_or_else(|| "expected a number from 0.125 to 256".to_owned())
}

fn parse_url(text: &str) -> Result<String, String> {
    let url = text.parse::<ureq::http::Uri>().ok();
    let is_web = url.is_some_and(|url| matches!(url.scheme_str(), Some("http" | "https")));
    (is_web.then(|| text.to_owned())).ok_or_else(|| "expected http://... or https://...".to_owned())
}

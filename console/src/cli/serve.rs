//! The arguments of `zwerm serve` and `zwerm generate`.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use zwerm_core::cluster::{ModelName, NodeName};
use zwerm_core::serving::petals::DEFAULT_QUALITY;
use zwerm_core::serving::{Blocks, Policy, Precision};
use zwerm_proto::serving::ServeJob;
use zwerm_proto::units::parse_size;

use super::among;

#[derive(Subcommand)]
pub enum ServeCommand {
    /// Have nodes serve a model's blocks; returns when they do. Run again, it adds nodes
    Start(ServeStart),
    /// Show the models, their servers and their requests
    #[command(after_help = "Example:\n  zwerm serve status --json")]
    Status {
        /// Only this one
        #[arg(value_parser = parse_model)]
        model: Option<ModelName>,
    },
    /// Stop serving at once; requests go on elsewhere if they can
    #[command(after_help = "Example:\n  zwerm serve stop Qwen/Qwen3-8B --nodes n2")]
    Stop(Servers),
    /// Take no new request, and stop after the last
    #[command(after_help = "Example:\n  zwerm serve drain Qwen/Qwen3-8B --nodes n2")]
    Drain(Servers),
    /// Move servers now, if that raises the bottleneck at all
    #[command(after_help = "Example:\n  zwerm serve rebalance Qwen/Qwen3-8B")]
    Rebalance {
        #[arg(value_parser = parse_model)]
        model: ModelName,
    },
    /// Open an OpenAI-style endpoint on a node
    #[command(
        after_help = "Example:\n  zwerm serve http Qwen/Qwen3-8B --node n0 --listen 127.0.0.1:8000"
    )]
    Http {
        #[arg(value_parser = parse_model)]
        model: ModelName,
        #[arg(long, value_name = "N")]
        node: NodeName,
        /// On that node; an address other than loopback needs a key. Port 0 is any free one
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
        listen: String,
        /// On this machine: the key that clients must show
        #[arg(long, value_name = "F")]
        api_key_file: Option<PathBuf>,
        /// Without a key, admit every user of the node [default: its agent's user, and socket.group]
        #[arg(long, conflicts_with = "api_key_file")]
        all_users: bool,
        /// Close the endpoint instead
        #[arg(long, conflicts_with_all = ["listen", "api_key_file", "all_users"])]
        close: bool,
    },
    /// Answer what-if questions about placement, a JSON line for each; needs no cluster
    #[command(after_help = "Example:\n  zwerm serve plan questions.jsonl")]
    Plan {
        /// JSON Lines, or - for standard input
        file: PathBuf,
    },
}

#[derive(Args)]
#[command(
    after_help = "Example:\n  zwerm serve start HuggingFaceTB/SmolLM2-135M-Instruct --nodes n0,n1,n2 --blocks 10"
)]
pub struct ServeStart {
    /// A Hugging Face name, or a folder under each node's data.roots; {node} stands for its name
    #[arg(value_parser = parse_model)]
    model: ModelName,
    /// [default: all that are up]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    pub nodes: Vec<NodeName>,
    /// How many blocks each server holds; more only to close a hole [default: as many as fit]
    #[arg(long, value_name = "K")]
    blocks: Option<usize>,
    /// Hold blocks A up to and without B, and never move
    #[arg(long, value_name = "A:B", conflicts_with = "blocks")]
    span: Option<Blocks>,
    /// Of the weights; auto keeps them as they are stored
    #[arg(long, default_value = "auto", value_parser = among(Precision::ALL, Precision::as_str))]
    dtype: Precision,
    /// A server on each: GPUs by nvidia-smi's number, or cpu [default: every GPU, or else the CPU]
    #[arg(long, value_name = "D", value_delimiter = ',', value_parser = parse_device)]
    devices: Vec<String>,
    /// For each server's weights and cache [default: 80% of what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// For each server's cache [default: 131,072 tokens, or what its weights leave]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache: Option<u64>,
    /// Of each worker [default: the node's cores, shared among its workers]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Servers move when the bottleneck is below this share of the best possible
    #[arg(long, value_name = "Q", default_value_t = DEFAULT_QUALITY, allow_hyphen_values = true)]
    balance_quality: f64,
    /// The rule that places the servers
    #[arg(long, value_enum, default_value = "planner")]
    policy: PolicyArgument,
    /// Return at once; `zwerm wait --for serving=MODEL` follows it
    #[arg(long)]
    pub detach: bool,
    /// Only say whether it fits
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PolicyArgument {
    Planner,
    Petals,
}

#[derive(Args)]
pub struct Servers {
    #[arg(value_parser = parse_model)]
    pub model: ModelName,
    /// [default: all that serve it]
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    pub nodes: Vec<NodeName>,
    /// Only say what would be done
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Generate {
    #[arg(value_parser = parse_model)]
    pub model: ModelName,
    /// The text, or - for standard input
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    pub prompt: String,
    /// Go on from the prompt as it is, without the model's chat template
    #[arg(long)]
    pub raw: bool,
    /// A system message before the prompt
    #[arg(long, value_name = "S", conflicts_with = "raw")]
    pub system: Option<String>,
    /// [default: 1024, or the model's own limit if that is lower]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// 0 takes the likeliest token [default: the model's if it asks for sampling, or else 0]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub temperature: Option<f64>,
    /// When sampling, draw among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P")]
    pub top_p: Option<f64>,
    /// When sampling, draw among this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// When sampling, leave out tokens with less than this share of the likeliest's probability
    #[arg(long, value_name = "P")]
    pub min_p: Option<f64>,
    /// Above 1, tokens of the prompt and the answer are less likely to come again
    #[arg(long, value_name = "R")]
    pub repetition_penalty: Option<f64>,
    /// [default: at random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// End before this text; it may be given several times
    #[arg(long, value_name = "S", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// The node that drives the answer [default: one that serves the model]
    #[arg(long, value_name = "NODE")]
    pub via: Option<NodeName>,
}

impl ServeStart {
    pub fn job(&self) -> ServeJob {
        ServeJob {
            model: self.model.clone(),
            blocks: self.blocks,
            span: self.span,
            precision: self.dtype,
            devices: self.devices.clone(),
            memory: self.memory,
            cache: self.cache,
            threads: self.threads,
            policy: match self.policy {
                PolicyArgument::Planner => Policy::Planner,
                PolicyArgument::Petals => Policy::Petals,
            },
            quality: self.balance_quality,
        }
    }
}

/// A folder that starts with a dot is from here. It may be gone, as when its servers are stopped.
pub fn parse_model(text: &str) -> Result<ModelName, String> {
    let is_from_here = matches!(text.split('/').next(), Some("." | ".."));
    let whole = is_from_here
        .then(|| std::fs::canonicalize(text).or_else(|_| std::path::absolute(text)))
        .transpose();
    let whole = whole
        .map_err(|error| error.to_string())?
        .map(|path| path.display().to_string());
    let name = whole.as_deref().unwrap_or(text).trim_end_matches('/');
    name.parse().map_err(|error| format!("{error}"))
}

fn parse_device(text: &str) -> Result<String, String> {
    match text.trim().trim_start_matches("cuda:").parse::<u8>() {
        Ok(number) => Ok(format!("cuda:{number}")),
        Err(_) if text.trim() == "cpu" => Ok("cpu".to_owned()),
        Err(_) => Err("expected a GPU's number, or cpu".to_owned()),
    }
}

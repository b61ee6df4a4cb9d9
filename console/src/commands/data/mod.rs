//! `zwerm data`: the list of its subcommands, and the read-only `info`, `cat` and `list`. The other
//! subcommands start a job, and are in `jobs`.

mod arguments;
mod in_process;
mod jobs;
mod query;
mod report;
mod rewrite;

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use zwerm_core::cluster::NodeName;
use zwerm_proto::data::{Answer, Query, RecordQuery, Serializer};

use self::arguments::{Nodes, serializer_parser};
pub use self::jobs::{DatasetFile, JobCommand, Mask, Unmask, plan_job, print_job_result};
pub use self::query::{address_query, dry_run_query, fetch_report};
pub use self::report::print_report;
use super::following;
use crate::options::GlobalOptions;
use crate::output;

/// Convert, shuffle, merge, scatter and inspect datasets, here or on nodes
#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Job(Box<JobCommand>),
    Info(Inspect),
    Cat(Cat),
    List(List),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        match self {
            Self::Job(command) => command.run(global).await,
            Self::Info(command) => command.run(global).await,
            Self::Cat(command) => command.run(global).await,
            Self::List(command) => command.run(global).await,
        }
    }
}

/// Show a dataset's files, masks and record sizes
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm data info corpus --world-size 8")]
pub struct Inspect {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Also count the records of each of that many ranks
    #[arg(long, value_name = "N")]
    world_size: Option<usize>,
    #[command(flatten)]
    nodes: Nodes,
}

impl Inspect {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let Self {
            folder,
            world_size,
            nodes,
        } = self;
        if let Some(nodes) = nodes.chosen() {
            return ask_and_print(global, Query::Info { folder, world_size }, &nodes).await;
        }
        let info = zwerm_dataset::jobs::info(&folder, world_size, &Default::default())?;
        match global.json {
            true => output::print_json(json!(info)),
            false => report::print_info("", &info),
        }
        Ok(())
    }
}

/// Print a dataset's records as JSON Lines; nothing in a pickle is run
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm data cat corpus --limit 3")]
pub struct Cat {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// How to read the records [default: as the first ones look]
    #[arg(long, value_parser = serializer_parser(&["pickle", "json", "raw"]))]
    serializer: Option<Serializer>,
    /// Read it on that node
    #[arg(long)]
    node: Option<NodeName>,
}

impl Cat {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let printing = RecordQuery {
            folder: self.folder,
            limit: self.limit,
            serializer: self.serializer,
            for_terminal: std::io::stdout().is_terminal(),
            width: None,
        };
        let Some(node) = self.node else {
            let print_and_go_on = |text: &str| {
                output::raw(text);
                true
            };
            zwerm_dataset::jobs::print(&printing, &Default::default(), print_and_go_on)?;
            return Ok(());
        };
        let session = global.session().await?;
        let query = Query::Records(printing);
        let request = address_query(&session.query_planner()?, query, &[node])?.remove(0);
        let mut replies = session.stream(request).await?;
        while let Some(answer) = query::next_answer(&mut replies).await? {
            if let Answer::Text { text } = answer {
                output::raw(&text);
            }
        }
        Ok(())
    }
}

/// List the datasets under the data roots of the nodes
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm data list --node all")]
pub struct List {
    #[command(flatten)]
    nodes: Nodes,
}

impl List {
    async fn run(self, global: &GlobalOptions) -> Result<()> {
        let nodes = self.nodes.chosen().unwrap_or_default();
        ask_and_print(global, Query::Datasets, &nodes).await
    }
}

/// Sends a query to the named nodes, or else to all that are up, and prints their answers.
async fn ask_and_print(global: &GlobalOptions, query: Query, nodes: &[NodeName]) -> Result<()> {
    let session = global.session().await?;
    if nodes.is_empty() {
        following::warn_of_absent_nodes(&session.cluster_state);
    }
    let requests = address_query(&session.query_planner()?, query, nodes)?;
    report::print_answers(
        global,
        &query::ask_each(&session, requests).await?,
        json!({}),
    );
    Ok(())
}

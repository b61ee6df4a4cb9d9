//! `zwerm nodes`: a line for each node.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::node::node_document;
use crate::options::GlobalOptions;
use crate::{output, show};

/// List the nodes
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm nodes --json")]
pub struct Nodes {}

impl Nodes {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let cluster_state = global.session().await?.cluster_state;
        let nodes = cluster_state.nodes.iter();
        if global.json {
            let nodes: Value = nodes
                .map(|node| node_document(&cluster_state, node))
                .collect();
            output::print_json(json!({ "nodes": nodes }));
        } else {
            let rows = nodes.map(|node| show::node_row(&cluster_state, node));
            output::table(show::NODE_COLUMNS, rows);
        }
        Ok(())
    }
}

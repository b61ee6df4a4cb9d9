//! `zwerm members`: a line for each member of each run.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use zwerm_core::averaging::MemberRole;
use zwerm_core::cluster::{RunName, list, shorten};
use zwerm_core::diagnosis::{Run, RunMember};

use crate::options::GlobalOptions;
use crate::{output, show};

const COLUMNS: [&str; 12] = [
    "RUN", "MEMBER", "ROLE", "TENSORS", "CODEC", "ROUND", "LINK", "REDUCES", "CUT FROM", "PID",
    "MEMORY", "COMMAND",
];
const COMMAND_WIDTH: usize = 60;

/// List the members of runs, with their links and their share of the work
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm members --run gpt")]
pub struct Members {
    /// Only those of this run
    #[arg(long, value_name = "R")]
    run: Option<RunName>,
}

impl Members {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let cluster_state = global.session().await?.cluster_state;
        let mut runs = cluster_state.runs();
        runs.retain(|run| self.run.as_ref().is_none_or(|only| run.name == only));
        let members: Vec<_> = runs.iter().flat_map(Run::live).collect();
        if global.json {
            let members: Value = members.into_iter().map(document).collect();
            output::print_json(json!({ "members": members }));
        } else if members.is_empty() {
            output::line("no member is attached");
        } else {
            output::table(COLUMNS, members.into_iter().map(row));
        }
        Ok(())
    }
}

fn row(member: &RunMember) -> [String; COLUMNS.len()] {
    let trainer = member.trainer();
    let member = member.status;
    let has_tensors = member.role != MemberRole::Auxiliary;
    [
        member.run.to_string(),
        member.name.to_string(),
        member.role.as_str().to_owned(),
        show::or_dash(has_tensors.then(|| show::size(member.bytes))),
        show::or_dash(has_tensors.then(|| show::codec(member))),
        member.round.to_string(),
        show::or_dash(show::bandwidth(member)),
        show::or_dash(show::reduced_share(member)),
        show::or_dash((!member.cuts.is_empty()).then(|| list(member.cuts.keys()))),
        show::or_dash(trainer.map(|trainer| trainer.pid)),
        show::or_dash(trainer.and_then(|trainer| trainer.memory).map(show::size)),
        show::or_dash(trainer.map(|trainer| shorten(&trainer.command, COMMAND_WIDTH))),
    ]
}

fn document(member: &RunMember) -> Value {
    let status = member.status;
    let trainer = member.trainer();
    json!({
        "run": status.run,
        "name": status.name,
        "node": member.node.name,
        "role": status.role,
        "codec": show::codec(status),
        "shares": status.shares.is_some(),
        "bytes": status.bytes,
        "round": status.round,
        "bandwidth": status.bandwidth,
        "bandwidth_declared": status.bandwidth_declared,
        "share": status.share,
        "behind": status.is_outcome_unknown,
        "catching_up": status.lineage.as_ref().is_some_and(|lineage| lineage.follows),
        "frozen": status.frozen && !member.is_evicted(),
        "evicted": member.is_evicted(),
        "cuts": status.cuts,
        "pid": trainer.map(|trainer| trainer.pid),
        "command": trainer.map(|trainer| &trainer.command),
        "memory": trainer.and_then(|trainer| trainer.memory),
        "task": trainer.and_then(|trainer| trainer.task.as_ref()),
        "step_seconds": trainer.and_then(|trainer| trainer.usual_step),
    })
}

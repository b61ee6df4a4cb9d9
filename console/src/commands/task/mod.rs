//! `zwerm task`: the list of its subcommands, and `list`.

mod channel;
mod control;
pub mod logs;
pub mod selection;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use zwerm_core::diagnosis::TaskPart;

pub use self::channel::Channel;
use crate::client::Session;
use crate::options::GlobalOptions;
use crate::{output, show};

/// List, restart and stop the tasks that `zwerm launch` has started, and read their output
#[derive(Subcommand)]
pub enum Command {
    List(List),
    Logs(logs::Logs),
    Restart(control::Restart),
    Stop(control::Stop),
    Remove(control::Remove),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        match self {
            Self::List(command) => command.run(global, session),
            Self::Logs(command) => command.run(global, session).await?,
            Self::Restart(command) => command.run(global, session).await?,
            Self::Stop(command) => command.run(global, session).await?,
            Self::Remove(command) => command.run(global, session).await?,
        }
        Ok(())
    }
}

/// List each task on each of its nodes
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm task list")]
pub struct List {}

impl List {
    fn run(self, global: &GlobalOptions, session: &Session) {
        let parts = session.cluster_state.tasks();
        if global.json {
            output::print_json(json!({ "tasks": parts.iter().map(document).collect::<Value>() }));
        } else if parts.is_empty() {
            output::line("there is no task");
        } else {
            output::table(show::TASK_COLUMNS, parts.iter().map(show::task_row));
        }
    }
}

fn document(part: &TaskPart) -> Value {
    let status = part.status;
    json!({
        "name": status.name,
        "node": part.node.name,
        "node_down": part.is_lost(),
        "state": status.state,
        "seconds": part.age(),
        "waiting_for": status.waiting_for,
        "pid": status.pid,
        "restart": status.restart,
        "restarts": status.restarts,
        "error": status.last_crash.as_ref().map(|crash| &crash.cause),
        "command": status.command,
        "by": status.by,
        "folder": status.folder,
        "gpus": status.gpus,
    })
}

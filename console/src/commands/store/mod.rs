//! `zwerm store`: the list of its subcommands, and `list`, `get`, `set`, `reset` and `close`.

mod home;
pub mod open;
mod report;

use std::ffi::OsString;
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{Args, Subcommand};
use serde::Serialize;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, StoreName};
use zwerm_core::diagnosis::ClusterState;
use zwerm_core::store::Blob;
use zwerm_proto::Failure;
use zwerm_proto::command::Action;
use zwerm_proto::store::{StoreAction, StoreAnswer};

pub use self::home::find_store;
use self::home::{ask_home, request_to_home};
use super::sending::{print_dry_run, send_and_print};
use crate::client::Session;
use crate::operation::{AgentRequest, Operation, Planner};
use crate::options::GlobalOptions;
use crate::{output, show};

/// The largest value for `set`. A command is one message, which may pass through other agents.
const MAX_VALUE: u64 = 1 << 20;

/// Open and inspect the stores at which PyTorch and CuPy jobs meet
#[derive(Subcommand)]
pub enum Command {
    Open(open::Open),
    List(List),
    Show(Show),
    Get(Get),
    Set(Set),
    Reset(Reset),
    Close(Close),
}

impl Command {
    pub async fn run(self, global: &GlobalOptions) -> Result<()> {
        let session = &mut global.session().await?;
        match self {
            Self::Open(command) => command.run(global, session).await?,
            Self::List(command) => command.run(global, &session.cluster_state),
            Self::Show(command) => command.run(global, session).await?,
            Self::Get(command) => command.run(global, session).await?,
            Self::Set(command) => command.run(global, session).await?,
            Self::Reset(command) => command.run(global, session).await?,
            Self::Close(command) => command.run(global, session).await?,
        }
        Ok(())
    }
}

/// List the stores
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm store list")]
pub struct List {}

impl List {
    fn run(self, global: &GlobalOptions, cluster_state: &ClusterState) {
        let stores = cluster_state.all_stores();
        if global.json {
            let stores: Value = stores
                .iter()
                .map(|store| report::summary(store, store.contents()))
                .collect();
            output::print_json(json!({ "stores": stores }));
        } else if stores.is_empty() {
            output::note("no store is open; `zwerm store open NAME --home NODE` opens one");
        } else {
            output::table(show::STORE_COLUMNS, stores.iter().map(show::store_row));
        }
    }
}

/// Show who waits for what, the endpoints and the keys
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm store show job")]
pub struct Show {
    name: StoreName,
}

impl Show {
    async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let store = find_store(&session.cluster_state, &self.name)?;
        // If this console may not ask the home node, or cannot, it shows that node's last report.
        let answers = ask_home(session, &self.name, None).await;
        let (contents, age) = match answers.as_deref() {
            Ok([StoreAnswer::Contents(fresh), ..]) => (Some(fresh), Duration::ZERO),
            _ => (store.contents(), store.age),
        };
        let contents = contents.filter(|_| store.trouble().is_none());
        match global.json {
            true => output::print_json(report::details(&store, contents, age)),
            false => report::print_details(&store, contents, age),
        }
        Ok(())
    }
}

/// Print a key's value
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm store get job go")]
pub struct Get {
    name: StoreName,
    key: OsString,
}

impl Get {
    async fn run(self, global: &GlobalOptions, session: &Session) -> Result<()> {
        let key = Blob::key_named(self.key.as_bytes());
        let mut value = Vec::new();
        for answer in ask_home(session, &self.name, Some(key.clone())).await? {
            if let StoreAnswer::Value { bytes } = answer {
                value.extend_from_slice(&bytes);
            }
        }
        let text = std::str::from_utf8(&value).ok();
        if global.json {
            let base64 = BASE64_STANDARD.encode(&value);
            output::print_json(json!({ "key": key.to_string(), "value": text, "base64": base64 }));
        } else if std::io::stdout().is_terminal() {
            let shown = text.map_or_else(|| value.escape_ascii().to_string(), str::to_owned);
            output::piece(&format!("{shown}\n"));
        } else {
            output::raw(&value);
        }
        Ok(())
    }
}

/// Set a key, which releases those who wait for it
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm store set job go 1")]
pub struct Set {
    name: StoreName,
    key: OsString,
    #[arg(required_unless_present = "file", allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Take the value from this file, of 1MiB at most
    #[arg(long, value_name = "F", conflicts_with = "value")]
    file: Option<PathBuf>,
}

impl Set {
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let change = StoreAction::Set {
            name: self.name.clone(),
            id: find_store(&session.cluster_state, &self.name)?.record.id,
            key: Blob::key_named(self.key.as_bytes()),
            value: self.read_value()?,
        };
        let action = Action::Store { action: change };
        let request = request_to_home(&session.planner()?, &self.name, action)?;
        send_and_print(global, session, &[request]).await
    }

    fn read_value(&self) -> Result<Blob> {
        let mut bytes = self.value.clone().unwrap_or_default().into_vec();
        if let Some(path) = &self.file {
            File::open(path)
                .and_then(|file| file.take(MAX_VALUE + 1).read_to_end(&mut bytes))
                .with_context(|| format!("cannot read {}", path.display()))?;
        }
        if bytes.len() as u64 > MAX_VALUE {
            bail!(Failure::usage("this command sets values of 1MiB at most"));
        }
        Ok(bytes.into())
    }
}

/// Delete every key and queue; clients at a barrier get an error
#[derive(Args, Debug, PartialEq, Serialize)]
#[command(after_help = "Example:\n  zwerm store reset job --yes")]
pub struct Reset {
    name: StoreName,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Operation for Reset {
    const COMMAND: &str = "store reset";

    fn requests(&self, planner: &Planner) -> Result<Vec<AgentRequest>, Failure> {
        let change = StoreAction::Reset {
            name: self.name.clone(),
            id: find_store(planner.cluster_state, &self.name)?.record.id,
        };
        let action = Action::Store { action: change };
        Ok(vec![request_to_home(planner, &self.name, action)?])
    }
}

impl Reset {
    pub fn new(name: StoreName) -> Self {
        Self {
            name,
            dry_run: false,
        }
    }

    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let store = find_store(&session.cluster_state, &self.name)?;
        let requests = self.requests(&session.planner()?)?;
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        global.confirm(&show::store_loss("reset", &store))?;
        send_and_print(global, session, &requests).await
    }
}

/// Delete a store, and end its connections
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm store close job")]
pub struct Close {
    name: StoreName,
    /// Only say what would be done
    #[arg(long)]
    dry_run: bool,
}

impl Close {
    async fn run(self, global: &GlobalOptions, session: &mut Session) -> Result<()> {
        let store = find_store(&session.cluster_state, &self.name)?;
        let id = store.record.id;
        let requests = [open::close_request(&session.planner()?, self.name, id)?];
        if self.dry_run {
            print_dry_run(global, &requests);
            return Ok(());
        }
        global.confirm(&show::store_loss("close", &store))?;
        send_and_print(global, session, &requests).await?;
        Ok(open::await_closed(session, id).await?)
    }
}

//! The options that every command takes, and what follows from them: which cluster to connect to,
//! which theme to draw in, and whether to ask before doing harm.
//!
//! Most commands begin with `GlobalOptions::session`.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result};
use clap::Args;
use zwerm_local::paths;
use zwerm_proto::units::parse_address;
use zwerm_proto::{Failure, FailureKind};

use crate::client::{Access, Connection, Context, Session, Subscription};
use crate::operation::{Permission, read_only_denial};
use crate::output;
use crate::theme::{Palette, Theme};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Global options")]
pub struct GlobalOptions {
    /// The cluster and who you are in it [env: ZWERM_CONTEXT; default: ~/.config/zwerm/context.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub context: Option<PathBuf>,
    /// Use this agent's socket instead: it shows the cluster, and commands that node [env: ZWERM_AGENT]
    #[arg(long, global = true, value_name = "SOCKET", conflicts_with = "context")]
    pub agent: Option<PathBuf>,
    /// Dial only this address, such as the near end of `ssh -L`
    #[arg(long, global = true, value_name = "HOST:PORT", conflicts_with = "agent", value_parser = parse_address)]
    pub connect: Option<String>,
    /// Print one JSON document, or one a line for a stream
    #[arg(long, global = true)]
    pub json: bool,
    /// Answer yes to any question
    #[arg(long, short, global = true)]
    pub yes: bool,
    /// Refuse whatever would change anything
    #[arg(long, global = true, env = "ZWERM_READ_ONLY", hide_env_values = true, value_parser = clap::builder::FalseyValueParser::new())]
    pub read_only: bool,
    /// Colours for the terminal's background [default: by NO_COLOR and COLORFGBG, or dark]
    #[arg(long, global = true, env = "ZWERM_THEME", hide_env_values = true)]
    pub theme: Option<Palette>,
    /// Draw in ASCII [default: unless the locale is UTF-8]
    #[arg(long, global = true)]
    pub ascii: bool,
    /// Set by `zwerm script`: its first command opens this connection, and the others reuse it.
    #[arg(skip)]
    pub shared_connection: Option<Arc<OnceLock<Connection>>>,
}

impl GlobalOptions {
    /// Connects to the cluster, and waits for its first state.
    pub async fn session(&self) -> Result<Session> {
        Ok(Session::begin(self.connection(Subscription::StateOnly)?).await?)
    }

    /// Starts to connect to the cluster in the background.
    pub fn connection(&self, subscription: Subscription) -> Result<Connection> {
        let shared = self.shared_connection.as_deref();
        let mut connection = match shared.and_then(OnceLock::get) {
            Some(earlier) => earlier.resubscribe(subscription),
            None => Connection::open(self.access()?, subscription),
        };
        if let Some(shared) = shared {
            shared.get_or_init(|| connection.clone());
        }
        if self.read_only {
            connection.permission = Permission::ReadOnly;
        }
        Ok(connection)
    }

    /// Where the context file is, or is to be written.
    pub fn context_path(&self) -> Result<PathBuf> {
        let path = self.named_context().or_else(default_context);
        path.context("there is no home folder: give --context FILE")
    }

    pub fn theme(&self) -> Theme {
        Theme::detect(self.theme, self.ascii)
    }

    /// Asks "This will `consequence`. Go ahead?", unless `--yes` was given.
    pub fn confirm(&self, consequence: &str) -> Result<(), Failure> {
        if self.yes {
            return Ok(());
        }
        output::confirm(consequence)
    }

    /// Fails under `--read-only`. A command calls it before it changes something on this machine.
    /// Requests to agents are checked by the `Planner`.
    pub fn check_writable(&self) -> Result<(), Failure> {
        if self.read_only {
            return Err(read_only_denial());
        }
        Ok(())
    }

    fn named_context(&self) -> Option<PathBuf> {
        self.context
            .clone()
            .or_else(|| path_from_env("ZWERM_CONTEXT"))
    }

    /// Chooses the context or the socket through which to reach the cluster. Flags come first, then
    /// environment variables, then the default paths. Within each of these, a context comes before
    /// a socket.
    fn access(&self) -> Result<Access> {
        let load = |path: PathBuf| {
            let mut context = Context::load(&path)?;
            context.tunnel = self.connect.clone();
            Ok(Access::Context(context.into()))
        };
        if let Some(socket) = &self.agent {
            return Ok(Access::Socket(socket.clone()));
        }
        if let Some(path) = self.named_context() {
            return load(path);
        }
        if self.connect.is_some()
            && let Some(path) = default_context()
        {
            return load(path);
        }
        if let Some(socket) = path_from_env("ZWERM_AGENT") {
            return Ok(Access::Socket(socket));
        }
        if let Some(path) = default_context().filter(|path| path.exists()) {
            return load(path);
        }
        if let Some(socket) = default_socket().filter(|path| path.exists()) {
            return Ok(Access::Socket(socket));
        }
        let failure =
            FailureKind::Unreachable.because("there is no context, and no agent on this machine");
        let hint =
            "give --context FILE, make a cluster with `zwerm up HOST...`, or try `zwerm demo`";
        Err(failure.hint(hint).into())
    }
}

fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn default_context() -> Option<PathBuf> {
    Some(paths::config_dir()?.join("context.toml"))
}

fn default_socket() -> Option<PathBuf> {
    Some(paths::default_state_dir()?.join(paths::SOCKET))
}

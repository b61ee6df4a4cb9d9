//! Operators' commands about serving.

use std::sync::Arc;

use zwerm_proto::Failure;
use zwerm_proto::command::{Action, CommandResult, ServeAction};

use super::Serving;
use crate::services::framework::Handler;

/// Chooses how a serving command runs. `None` if the command is not about serving.
pub fn handler(serving: Arc<Serving>, action: Action) -> Option<Handler> {
    let change = match action {
        Action::Serve { action } => action,
        Action::Generate(generation) => {
            return Some(Handler::streamed(move || serving.generate(*generation)));
        }
        Action::CheckFit(job) => return Some(Handler::streamed(move || serving.check_fit(job))),
        _ => return None,
    };
    Some(match change {
        ServeAction::Start(job) => {
            let paths = vec![job.model.to_string()];
            let start = move || serving.begin_durably(|| serving.start_model(job));
            Handler::blocking_on(paths, start).refused_when_drained()
        }
        ServeAction::Listen(listen) => {
            Handler::blocking(move || serving.begin_durably(|| serving.listen(listen)))
        }
        ServeAction::Stop { model, only_failed } => Handler::blocking(move || {
            serving.apply_durably(|| serving.stop_model(&model, only_failed))
        }),
        ServeAction::Drain { model } => {
            Handler::blocking(move || serving.apply_durably(|| serving.drain_model(&model)))
        }
        ServeAction::Unlisten { model } => {
            Handler::blocking(move || serving.apply_durably(|| serving.unlisten(&model)))
        }
        ServeAction::Rebalance { model } => {
            Handler::immediate(move || serving.apply(|| serving.request_rebalance(&model)))
                .beyond_this_node("and a rebalance moves others".to_owned())
        }
    })
}

impl Serving {
    /// As `apply_durably`, but nothing is started while the disk takes no write. A change that
    /// ends something is never held up like that.
    fn begin_durably(&self, change: impl FnOnce() -> CommandResult) -> CommandResult {
        self.save_state()?;
        self.apply_durably(change)
    }

    /// Makes the change, and blocks until it is on disk.
    fn apply_durably(&self, change: impl FnOnce() -> CommandResult) -> CommandResult {
        let done = self.apply(change)?;
        self.save_state().map_err(|failure| Failure {
            message: format!("{done}, but a restart would undo that: {failure}"),
            hint: Some("make room on that disk: the agent then stores it by itself".to_owned()),
            ..failure
        })?;
        Ok(done)
    }
}

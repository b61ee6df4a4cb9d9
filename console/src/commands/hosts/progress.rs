//! Shows what is being done on each host: a line that changes on a terminal, and else one a stage.

use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use zwerm_core::cluster::{NodeName, sanitize};

use crate::output;

#[derive(Default)]
pub struct Progress {
    lines: MultiProgress,
}

impl Progress {
    pub fn line(&self, node: &NodeName) -> HostLine {
        let style = ProgressStyle::with_template("{prefix} {elapsed:>3} {wide_msg}");
        let bar = ProgressBar::no_length()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        let bar = self.lines.add(bar.with_prefix(format!("{node:12}")));
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(500));
        }
        HostLine {
            node: node.clone(),
            bar,
        }
    }
}

/// The line goes when this is dropped.
pub struct HostLine {
    node: NodeName,
    bar: ProgressBar,
}

impl HostLine {
    pub fn stage(&self, text: &str) {
        match self.bar.is_hidden() {
            true => output::note(format!("{}: {text}", self.node)),
            false => self.detail(text),
        }
    }

    /// As [`Self::stage`], for what is worth showing only on a terminal.
    pub fn detail(&self, text: &str) {
        self.bar.set_message(sanitize(text));
    }
}

impl Drop for HostLine {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

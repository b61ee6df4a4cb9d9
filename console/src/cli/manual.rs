//! `zwerm completions` and `zwerm man`, which clap generates from the command line's description.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use serde_json::json;

use super::Cli;
use crate::options::GlobalOptions;
use crate::output;

/// Print the completions for a shell
#[derive(Args)]
#[command(
    after_help = "Example:\n  zwerm completions bash > ~/.local/share/bash-completion/completions/zwerm"
)]
pub struct Completions {
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, global: &GlobalOptions) {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "zwerm", &mut script);
        print(global, &script);
    }
}

/// Print the man page, or write one for each command
#[derive(Args)]
#[command(after_help = "Example:\n  zwerm man ~/.local/share/man/man1")]
pub struct Man {
    folder: Option<PathBuf>,
}

impl Man {
    pub fn run(self, global: &GlobalOptions) -> Result<()> {
        let Some(folder) = &self.folder else {
            let mut page = Vec::new();
            clap_mangen::Man::new(Cli::command()).render(&mut page)?;
            print(global, &page);
            return Ok(());
        };
        std::fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
            .with_context(|| format!("cannot write to {}", folder.display()))?;
        match global.json {
            true => output::print_json(json!({ "folder": folder.to_string_lossy() })),
            false => output::line(format!(
                "wrote a page for each command to {}",
                folder.display()
            )),
        }
        Ok(())
    }
}

fn print(global: &GlobalOptions, text: &[u8]) {
    match global.json {
        true => output::print_json(json!({ "text": String::from_utf8_lossy(text) })),
        false => output::raw(text),
    }
}

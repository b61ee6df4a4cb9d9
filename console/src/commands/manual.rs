//! `zwerm completions` and `zwerm man`, made from the command line's own description.

use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::cli::{Cli, Global};
use crate::output;

pub fn completions(global: &Global, shell: Shell) {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "zwerm", &mut script);
    print(global, &script);
}

pub fn man(global: &Global, folder: Option<&Path>) -> Result<()> {
    let Some(folder) = folder else {
        let mut page = Vec::new();
        clap_mangen::Man::new(Cli::command()).render(&mut page)?;
        print(global, &page);
        return Ok(());
    };
    (std::fs::create_dir_all(folder))
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    match global.json {
        true => output::document(json!({ "folder": folder.to_string_lossy() })),
        false => output::line(format!(
            "wrote a page for each command to {}",
            folder.display()
        )),
    }
    Ok(())
}

fn print(global: &Global, text: &[u8]) {
    match global.json {
        true => output::document(json!({ "text": String::from_utf8_lossy(text) })),
        false => output::raw(text),
    }
}

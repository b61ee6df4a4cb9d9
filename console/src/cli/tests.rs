//! What every command must have.

use clap::{CommandFactory, Parser};

use super::{Cli, split};

fn leaves(command: &clap::Command, path: String) -> Vec<(String, String)> {
    let deeper = |sub: &clap::Command| leaves(sub, format!("{path} {}", sub.get_name()));
    match command.has_subcommands() {
        true => command.get_subcommands().flat_map(deeper).collect(),
        false => vec![(
            path,
            command
                .get_after_help()
                .map(ToString::to_string)
                .unwrap_or_default(),
        )],
    }
}

#[test]
fn every_command_has_an_example_that_parses() {
    let all = leaves(&Cli::command(), "zwerm".to_owned());
    assert!(all.len() > 50);
    for (path, help) in all {
        let shown = help.lines().filter(|line| line.starts_with("  "));
        let examples: Vec<_> = shown.filter_map(|l| Some(&l[l.find(&path)?..])).collect();
        assert!(!examples.is_empty(), "{path} has no example");
        for example in examples {
            let words = split(example)
                .unwrap()
                .into_iter()
                .take_while(|word| word != ">");
            if let Err(error) = Cli::try_parse_from(["zwerm".to_owned()].into_iter().chain(words)) {
                panic!("{example}: {error}");
            }
        }
    }
}

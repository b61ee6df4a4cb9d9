//! What Tab makes of a line at the prompt: commands and options from the command line's own
//! description, and names from the cluster state.

use std::collections::BTreeSet;

use clap::{Arg, Command, CommandFactory};
use zwerm_core::cluster::shell_word;
use zwerm_core::diagnosis::ClusterState;

use crate::cli::{Cli, split};

/// The line with its last word taken as far as it can be, and the choices if there are several.
pub fn complete(line: &str, cluster_state: Option<&ClusterState>) -> (String, Vec<String>) {
    let start = line.rfind(' ').map_or(0, |at| at + 1);
    let Some(words) = split(&line[..start]) else {
        return (line.to_owned(), Vec::new());
    };
    // In a list of nodes, it is the last that is being typed.
    let (before, begun) =
        line.split_at(line[start..].rfind(',').map_or(start, |at| start + at + 1));
    let all = candidates(&words, begun.starts_with('-'), cluster_state).into_iter();
    let fitting = all.filter(|word| word.starts_with(begun) || shell_word(word).starts_with(begun));
    let choices = Vec::from_iter(
        fitting
            .map(|word| shell_word(&word))
            .collect::<BTreeSet<_>>(),
    );
    match &choices[..] {
        [] => (line.to_owned(), choices),
        [only] => (format!("{before}{only} "), Vec::new()),
        [first, .., last] => {
            let alike = first.chars().zip(last.chars()).take_while(|(a, b)| a == b);
            let common: String = alike.map(|(a, _)| a).collect();
            let word = if common.len() > begun.len() {
                &common
            } else {
                begun
            };
            (format!("{before}{word}"), choices)
        }
    }
}

fn candidates(
    words: &[String],
    is_option: bool,
    cluster_state: Option<&ClusterState>,
) -> Vec<String> {
    let mut root = Cli::command();
    root.build();
    let (mut command, mut path, mut given) = (&root, Vec::new(), 0);
    let mut open: Option<&Arg> = None;
    for word in words {
        if let Some(long) = word.strip_prefix("--") {
            open = command
                .get_arguments()
                .find(|arg| arg.get_long() == Some(long));
            open = open.filter(|arg| arg.get_action().takes_values());
        } else if open.take().is_none() {
            match command.find_subcommand(word) {
                Some(deeper) => (command, _) = (deeper, path.push(deeper.get_name())),
                None => given += 1,
            }
        }
    }
    let options = || {
        let longs = command.get_arguments().filter_map(Arg::get_long);
        longs.map(|long| format!("--{long}")).collect()
    };
    let positional = command.get_positionals().take(given + 1).last();
    match open.or(positional) {
        _ if is_option => options(),
        Some(arg) => values(
            arg,
            path.first().copied().unwrap_or_default(),
            cluster_state,
        ),
        None if command.has_subcommands() => (command
            .get_subcommands()
            .map(Command::get_name)
            .map(str::to_owned))
        .collect(),
        None => options(),
    }
}

fn values(arg: &Arg, command: &str, cluster_state: Option<&ClusterState>) -> Vec<String> {
    fn texts<T: ToString>(names: impl Iterator<Item = T>) -> Vec<String> {
        names.map(|name| name.to_string()).collect()
    }
    let fixed = arg.get_possible_values();
    let Some(cluster_state) = cluster_state.filter(|_| fixed.is_empty()) else {
        return texts(fixed.iter().map(|value| value.get_name()));
    };
    let is_node = (arg.get_value_names().into_iter().flatten()).any(|name| name == "NODE");
    match (arg.get_id().as_str(), command) {
        (id, _) if is_node || id == "node" => {
            texts(cluster_state.nodes.iter().map(|node| &node.name))
        }
        ("run", _) => {
            let graphs = cluster_state.graphs.iter().map(|graph| &graph.run);
            texts(
                cluster_state
                    .runs()
                    .iter()
                    .map(|run| run.name)
                    .chain(graphs),
            )
        }
        ("model", _) => texts(cluster_state.models().iter().map(|model| model.name)),
        ("name", "store") => texts(cluster_state.stores.iter().map(|store| &store.spec.name)),
        ("id" | "ids", "step") => texts(cluster_state.steps().map(|step| &step.id)),
        ("id", "job") => texts(cluster_state.shares().iter().map(|(job, _)| &job.id)),
        _ => Vec::new(),
    }
}

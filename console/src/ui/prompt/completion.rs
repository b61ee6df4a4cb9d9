//! Tab completion at the prompt. Commands and options come from clap's description of the command
//! line, and names from the cluster's state.

use std::collections::BTreeSet;

use clap::{Arg, Command};
use zwerm_core::cluster::shell_word;
use zwerm_core::diagnosis::ClusterState;

use crate::commands::parsing::split_words;
use crate::ui::widgets::common_prefix;

/// Completes the line's last word as far as it is unambiguous. Also returns the choices, if there
/// are several. `grammar` must have been built.
pub fn complete(
    grammar: &Command,
    line: &str,
    cluster_state: Option<&ClusterState>,
) -> (String, Vec<String>) {
    let word_start = line.rfind(' ').map_or(0, |at| at + 1);
    let Some(earlier_words) = split_words(&line[..word_start]) else {
        return (line.to_owned(), Vec::new());
    };
    // In a list such as `n0,n1`, only the last item is completed.
    let item_start = word_start + line[word_start..].rfind(',').map_or(0, |at| at + 1);
    let (before, prefix) = line.split_at(item_start);
    let choices: BTreeSet<_> = candidates(
        grammar,
        &earlier_words,
        prefix.starts_with('-'),
        cluster_state,
    )
    .iter()
    .filter(|word| word.starts_with(prefix) || shell_word(word).starts_with(prefix))
    .map(|word| shell_word(word))
    .collect();
    let choices = Vec::from_iter(choices);
    match &choices[..] {
        [] => (line.to_owned(), choices),
        [only] => (format!("{before}{only} "), Vec::new()),
        [first, .., last] => {
            let common = common_prefix(first, last);
            let word = if common.len() > prefix.len() {
                &common
            } else {
                prefix
            };
            (format!("{before}{word}"), choices)
        }
    }
}

/// The words that may follow `earlier_words`.
fn candidates(
    grammar: &Command,
    earlier_words: &[String],
    wants_option: bool,
    cluster_state: Option<&ClusterState>,
) -> Vec<String> {
    let mut command = grammar;
    let mut top_command = None;
    let mut positionals_given = 0;
    let mut awaiting_value: Option<&Arg> = None;
    for word in earlier_words {
        if let Some(long) = word.strip_prefix("--") {
            awaiting_value = command
                .get_arguments()
                .find(|arg| arg.get_long() == Some(long) && arg.get_action().takes_values());
        } else if awaiting_value.is_some() {
            awaiting_value = None;
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
            top_command.get_or_insert(subcommand.get_name());
        } else {
            positionals_given += 1;
        }
    }
    let options = || {
        let longs = command.get_arguments().filter_map(Arg::get_long);
        longs.map(|long| format!("--{long}")).collect()
    };
    let positional = command.get_positionals().take(positionals_given + 1).last();
    match awaiting_value.or(positional) {
        _ if wants_option => options(),
        Some(arg) => values(arg, top_command.unwrap_or_default(), cluster_state),
        None if command.has_subcommands() => {
            texts(command.get_subcommands().map(Command::get_name))
        }
        None => options(),
    }
}

/// The candidate values of an argument: its fixed choices, or else the cluster's nodes, runs,
/// models, stores, steps or jobs, depending on the argument's name.
fn values(arg: &Arg, top_command: &str, cluster_state: Option<&ClusterState>) -> Vec<String> {
    let fixed = arg.get_possible_values();
    let Some(cluster_state) = cluster_state.filter(|_| fixed.is_empty()) else {
        return texts(fixed.iter().map(|value| value.get_name()));
    };
    let value_names = arg.get_value_names().unwrap_or_default();
    let takes_node = arg.get_id() == "node" || value_names.iter().any(|name| name == "NODE");
    match (arg.get_id().as_str(), top_command) {
        _ if takes_node => texts(cluster_state.nodes.iter().map(|node| &node.name)),
        ("run", _) => {
            let with_graph = cluster_state.graphs.iter().map(|graph| &graph.run);
            texts(
                cluster_state
                    .runs()
                    .iter()
                    .map(|run| run.name)
                    .chain(with_graph),
            )
        }
        ("task", _) => texts(cluster_state.tasks().iter().map(|part| &part.status.name)),
        ("model", _) => texts(cluster_state.models().iter().map(|model| model.name)),
        ("name", "store") => texts(cluster_state.stores.iter().map(|store| &store.spec.name)),
        ("id" | "ids", "step") => texts(cluster_state.steps().map(|step| &step.id)),
        ("id", "job") => texts(cluster_state.shares().iter().map(|(job, _)| &job.id)),
        _ => Vec::new(),
    }
}

fn texts<T: ToString>(names: impl Iterator<Item = T>) -> Vec<String> {
    names.map(|name| name.to_string()).collect()
}

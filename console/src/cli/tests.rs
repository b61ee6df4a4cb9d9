//! What must hold for every command, and for every command line that the console shows.

use std::fmt::Debug;

use clap::{CommandFactory, Parser};
use zwerm_core::diagnosis::Remedy;

use super::Cli;
use crate::commands::parsing::split_words;
use crate::commands::{allreduce, data, heat, job, node, serve, step, store};
use crate::operation::Operation;

/// Each command that has no subcommands: its words, and the text after its help.
fn leaves(command: &clap::Command, path: String) -> Vec<(String, String)> {
    let of_subcommand = |sub: &clap::Command| leaves(sub, format!("{path} {}", sub.get_name()));
    match command.has_subcommands() {
        true => command.get_subcommands().flat_map(of_subcommand).collect(),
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
        let examples: Vec<_> = shown
            .filter_map(|line| Some(&line[line.find(&path)?..]))
            .collect();
        assert!(!examples.is_empty(), "{path} has no example");
        for example in examples {
            let words = split_words(example)
                .unwrap()
                .into_iter()
                .take_while(|word| word != ">");
            if let Err(error) = Cli::try_parse_from(["zwerm".to_owned()].into_iter().chain(words)) {
                panic!("{example}: {error}");
            }
        }
    }
}

#[test]
fn every_remedy_is_a_command_even_with_an_odd_name() {
    use Remedy::*;
    let run = || name("a run's");
    let model = || name("org/m 1");
    let node = || name("n1");
    let store = || name("s");
    let members = || vec![name("n1"), name("n1#2")];
    for remedy in [
        Evict(run(), members()),
        EvictMany(run(), members()),
        AcceptLoss(run(), members()),
        Trigger(run()),
        RequestRound(run()),
        CancelSteps(run()),
        ShowMembers(run()),
        ShowRounds(run()),
        ShowTraining(run()),
        StopTraining(run(), node()),
        ShowCheckpoints(run()),
        ForgetSetAside(run()),
        ShowGraph(run()),
        RewireAsRing(run()),
        ShowEvents(Vec::new()),
        ShowEvents(vec![node(), node()]),
        ShowNodes,
        ShowNode(node()),
        Drain(node()),
        Resume(node()),
        Forget(node()),
        Doctor,
        ProbeLinks,
        ShowServing(model()),
        TryModel(model(), node()),
        StopServing(model(), node()),
        CloseEndpoint(model(), node()),
        ShowStore(store()),
        ResetStore(store()),
        CloseStore(store()),
        ShowJobs,
        CancelJob("file-1".parse().unwrap()),
    ] {
        assert_eq!(split_words(&remedy.line()), Some(remedy.command()));
        let words = ["zwerm".to_owned()].into_iter().chain(remedy.command());
        if let Err(error) = Cli::try_parse_from(words) {
            panic!("{remedy:?}: {error}");
        }
    }
}

/// Checks an operation's shell line, and that the whole command line parses it to the same.
fn check<T: Operation + PartialEq + Debug>(operation: T, expected: &str) {
    let line = operation.shell_line();
    assert_eq!(line, expected);
    let words = shlex::split(&line).unwrap();
    let mut matches = Cli::command().try_get_matches_from(words).unwrap();
    while let Some((_, inner)) = matches.remove_subcommand() {
        matches = inner;
    }
    assert_eq!(T::from_arg_matches(&matches).unwrap(), operation);
}

/// Parses a name or an id of any type.
fn name<T: std::str::FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

#[test]
fn the_shell_line_of_each_key_parses_back_to_its_operation() {
    check(
        step::Trigger::of_run(name("gpt")),
        "zwerm step trigger --run gpt",
    );
    check(
        step::Cancel::of_run(name("gpt")),
        "zwerm step cancel --run gpt",
    );
    check(
        step::Cancel::of_step(name("n1:1:3")),
        "zwerm step cancel n1:1:3",
    );
    check(
        allreduce::Allreduce::of_run(name("gpt")),
        "zwerm allreduce --run gpt",
    );
    check(
        allreduce::Allreduce::default_probe(),
        "zwerm allreduce --probe 16MB",
    );
    check(heat::Heat::probe_links(), "zwerm heat links --probe");
    check(node::Drain::new(name("n1")), "zwerm node drain n1");
    check(node::Resume::new(name("n1")), "zwerm node resume n1");
    check(node::Forget::new(name("n1")), "zwerm node forget n1");
    check(
        serve::Rebalance::new(name("org/m")),
        "zwerm serve rebalance org/m",
    );
    check(store::Reset::new(name("job")), "zwerm store reset job");
    check(job::Cancel::new(name("file-1")), "zwerm job cancel file-1");
    let file = || data::DatasetFile::new(name("n0"), "books", "extra");
    check(
        data::Mask { file: file() },
        "zwerm data mask books extra --node n0",
    );
    check(
        data::Unmask { file: file() },
        "zwerm data unmask books extra --node n0",
    );
}

#[test]
fn a_shell_line_keeps_names_with_quotes_spaces_or_a_leading_dash() {
    check(
        step::Trigger::of_run(name("a run's")),
        r"zwerm step trigger --run 'a run'\''s'",
    );
    check(
        step::Trigger::of_run(name("-x")),
        "zwerm step trigger --run=-x",
    );
    let file = data::DatasetFile::new(name("n0"), "-my books", "extra");
    check(
        data::Mask { file },
        "zwerm data mask --node n0 -- '-my books' extra",
    );
}

#[test]
fn a_shell_line_keeps_lists_sizes_and_durations_exactly() {
    let line = "zwerm allreduce --probe 1234567 --nodes n0,n1 --timeout 90.5s --detach";
    let matches = Cli::command().get_matches_from(line.split(' '));
    let (_, arguments) = matches.subcommand().unwrap();
    let operation: allreduce::Allreduce =
        clap::FromArgMatches::from_arg_matches(arguments).unwrap();
    check(operation, line);
}

//! What every command must have.

use clap::{CommandFactory, Parser};
use zwerm_core::diagnosis::Remedy;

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

#[test]
fn every_remedy_is_a_command_even_with_an_odd_name() {
    use Remedy::*;
    let (run, model) = (|| "a run's".parse().unwrap(), || "org/m 1".parse().unwrap());
    let (node, store) = (|| "n1".parse().unwrap(), || "s".parse().unwrap());
    let members = || vec!["n1".parse().unwrap(), "n1#2".parse().unwrap()];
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
        assert_eq!(split(&remedy.line()), Some(remedy.command()));
        let words = ["zwerm".to_owned()].into_iter().chain(remedy.command());
        if let Err(error) = Cli::try_parse_from(words) {
            panic!("{remedy:?}: {error}");
        }
    }
}

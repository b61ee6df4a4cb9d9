//! `zwerm demo`, and that it leaves nothing behind.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::golden::{covers, is_same_type, lines};
use crate::harness::{Ran, Sandbox, signal, until, until_within};
use crate::pty::Terminal;

/// The model is served once it has learnt to add, and its trainers yield to all other work.
const LEARNING_LIMIT: Duration = Duration::from_secs(600);

/// The processes whose command line names the sandbox, which is their temporary folder.
fn processes(sandbox: &Sandbox) -> usize {
    let folder = sandbox.path("zwerm-demo-").display().to_string();
    let lines = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
    lines
        .filter(|line| String::from_utf8_lossy(line).contains(&folder))
        .count()
}

fn is_clean(sandbox: &Sandbox) -> bool {
    processes(sandbox) == 0 && fs::read_dir(sandbox.path("")).unwrap().count() == 0
}

#[test]
fn the_headless_demo_checks_its_results() {
    let sandbox = Sandbox::new();
    let printed = sandbox.zwerm("demo --headless --nodes 3").ok();
    for words in [
        "run auto, round 3: 3 members",
        "run manual, round 1: 3 members",
        "the same mean on 3 nodes",
        "3 members train a language model, whose loss fell",
        "6 members mix with their neighbours, and their spread fell",
        "its checkpoint is served as sums-",
        "and answers 47+85= with 132",
        "3 clients met at a barrier",
        "`zwerm why` says: n2 is down",
        ": 2 members averaged",
        " gives the same answer as before",
    ] {
        assert!(printed.contains(words), "{printed}");
    }
    assert!(is_clean(&sandbox));
}

#[test]
fn without_a_worker_the_demo_probes_and_says_what_is_missing() {
    let sandbox = Sandbox::new();
    let mut demo = sandbox.command("zwerm", "--json demo --headless --nodes 2");
    let printed = Ran::of(demo.env("ZWERM_WORKER_PROGRAM", sandbox.path("zwerm-torch"))).ok();
    let printed: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(printed["probe"].as_array().unwrap().len(), 2);
    assert!(printed["training"].is_null());
    let golden = &lines("demo.json")[0];
    assert!(covers(&printed, golden, is_same_type), "{printed}");
    let missing = printed["missing"].as_str().unwrap();
    assert!(
        missing.contains("zwerm-torch") && missing.contains("make build"),
        "{missing}"
    );
}

#[test]
fn the_demo_says_which_key_to_press_and_cleans_up_however_it_ends() {
    for killed in [false, true] {
        let sandbox = Sandbox::new();
        let mut terminal = Terminal::open(&sandbox, "demo");
        terminal.shows("demo 4/4 up");
        terminal.shows("Press t to trigger run manual");
        assert!(processes(&sandbox) >= 4);
        if killed {
            signal(terminal.child.process_id().unwrap(), Signal::KILL);
            until("nothing is left", || is_clean(&sandbox));
        } else {
            terminal.shows("awaiting trigger 4/4");
            terminal.press("t");
            terminal.shows("manual 1 ");
            terminal.press("5");
            terminal.shows("Run sums: loss");
            terminal.press("6");
            terminal.shows("Run gossip: regular, 8 members");
            terminal.press("7");
            until_within(LEARNING_LIMIT, "the model is served", || {
                terminal.text().contains("2 blocks, complete")
            });
            terminal.press("g\r");
            terminal.shows("> 47+85=");
            terminal.shows("132");
            terminal.shows("done; n");
            terminal.press("1K");
            terminal.shows("n3 is down");
            terminal.shows("demo 3/4 up");
            terminal.shows("demo 4/4 up");
            terminal.press("q");
            assert_eq!(terminal.exit_code(), 0);
            assert!(is_clean(&sandbox));
        }
    }
}

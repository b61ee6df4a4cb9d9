//! Screens by snapshot, and the keys, with no terminal and no cluster.

mod graph;
mod handling;
mod heat;
mod jobs;
mod log;
mod serving;
mod stores;

use crossterm::event::KeyCode;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use zwerm_core::cluster::{Duration, Role};
use zwerm_proto::FailureKind;
use zwerm_proto::command::Action;

use super::model::Model;
use super::theme::{Palette, Theme};
use super::update::{Effect, Message, update};
use crate::link::News;
use crate::orders::{Order, Reach};
use crate::stream::{About, Question};

fn step(node: &str, run: &str, stage: &str, wait: (&str, &str), from: &[&str]) -> Value {
    let exchanging = stage == "running_allreduce";
    json!({
        "id": format!("{node}:1:{}", run.len()), "run": run, "node": node, "member": node,
        "stage": stage, "waiting_for": from, "wait": { "kind": wait.0, "text": wait.1, "seconds": if exchanging { 0.1 } else { 41.0 } },
        "weight": 32.0, "triggered": wait.0 != "trigger", "loaded": wait.0 != "trigger",
        "began_allreduce": exchanging, "allow_retries": true, "retries": 0, "elapsed": 41.0,
        "time_left": 19.0, "has_deadline": true, "bytes_moved": if exchanging { 180_000_000 } else { 0 },
        "bytes_expected": 300_000_000, "rate": exchanging.then_some(118_000_000), "warnings": [],
    })
}

fn member(node: &str, run: &str, step: Value) -> Value {
    json!({
        "id": format!("{node}:1:{}", 100 + run.len()), "name": node, "run": run, "bytes": 100_000_000,
        "round": 212, "round_ago": 43.0, "round_seconds": 1.3, "behind": false, "requested": false, "step": step,
    })
}

fn node(name: &str, members: Vec<Value>) -> Value {
    let readings = json!({
        "cores": 64, "cpu_percent": 37.0, "memory_used": 41e9 as u64, "memory_total": 512e9 as u64,
        "disks": [{
            "mount": "/data", "free": 1.8e12 as u64, "least_free": 1.8e12 as u64, "total": 4e12 as u64,
            "inodes_free": 90, "inodes_total": 100,
        }],
        "gpus": { "driver": "580.1", "devices": [{
            "name": "H100", "load_percent": 97, "memory_used": 61e9 as u64, "memory_total": 80e9 as u64,
            "celsius": 71, "watts": 640, "watts_limit": 700,
        }] },
        "disk_free": 1.8e12 as u64, "receive_rate": 118_000_000, "send_rate": 97_000_000,
    });
    json!({
        "name": name, "state": "up", "silent_for": 0.2, "incarnation": 1, "summary_age": 1.0,
        "summary": {
            "addresses": [format!("{name}.lab:7411")], "version": "1.2.3", "host": name, "pid": 4242,
            "uptime": 90_000.0, "readings": readings,
        },
        "averaging": { "members": members, "recent": [] },
    })
}

/// One run exchanges, one awaits a trigger, one waits for a silent trainer, and a node is down.
fn cluster_state(third_run: &str) -> Value {
    let busy = |name, other| {
        let text = format!("tensors from {other}");
        let gpt = step(name, "gpt", "running_allreduce", ("parts", &text), &[other]);
        let tune = step(
            name,
            "tune",
            "awaiting_trigger",
            ("trigger", "its trigger"),
            &["n0", "n1"],
        );
        vec![member(name, "gpt", gpt), member(name, "tune", tune)]
    };
    let mut second = busy("n1", "n0");
    let looking = step(
        "n1",
        third_run,
        "looking_for_group",
        ("members", "n2 to step (has 1 of 2)"),
        &["n2"],
    );
    second.push(member("n1", third_run, looking));
    let mut lost = node("n3", vec![member("n3", "gpt", Value::Null)]);
    (lost["state"], lost["reason"], lost["silent_for"]) =
        (json!("down"), json!("its agent was stopped"), json!(75.0));
    lost["summary_age"] = json!(76.0);
    let nodes = [
        node("n0", busy("n0", "n1")),
        node("n1", second),
        node("n2", vec![member("n2", third_run, Value::Null)]),
        lost,
    ];
    json!({ "cluster": "lab", "via": "n0", "nodes": nodes })
}

fn model_of(cluster_state: Value, event: &str) -> Model {
    let theme = Theme {
        palette: Palette::Dark,
        unicode: true,
    };
    let mut model = Model::new(Reach::Role(Role::Operator), theme, TimeZone::UTC, 0);
    update(
        &mut model,
        Message::Time {
            now: Duration::ZERO,
            clock: "14:02:11".to_owned(),
        },
    );
    show(&mut model, cluster_state);
    let events = json!([
        { "node": "n0", "seq": 1, "unix_ms": 50_455_000, "level": "error", "kind": "node_down", "text": event },
        { "node": "n1", "seq": 1, "unix_ms": 50_400_000, "level": "info", "kind": "command", "text": "ada asked to trigger step n1:1:2" },
    ]);
    update(
        &mut model,
        Message::News(News::Events(serde_json::from_value(events).unwrap())),
    );
    model
}

fn model() -> Model {
    model_of(cluster_state("vision"), "n3 is down: its agent was stopped")
}

fn show(model: &mut Model, cluster_state: Value) {
    update(
        model,
        Message::News(News::ClusterState(
            serde_json::from_value(cluster_state).unwrap(),
        )),
    );
}

fn key(model: &mut Model, key: KeyCode) -> Effect {
    update(model, Message::Key(key.into()))
}

/// Returns the effect of the last key.
fn press(model: &mut Model, keys: &str) -> Effect {
    keys.chars()
        .fold(Effect::None, |_, own| key(model, KeyCode::Char(own)))
}

fn screen(model: &Model, width: u16, height: u16) -> String {
    super::snapshot::screen(model, (width, height)).join("\n")
}

fn order_of(question: Question) -> Order {
    match question.about {
        About::Order(order) => *order,
        other => panic!("{other:?}"),
    }
}

fn actions(effect: Effect) -> Vec<String> {
    match effect {
        Effect::Send(orders) => orders
            .iter()
            .map(|order| Action::to_string(&order.action))
            .collect(),
        _ => Vec::new(),
    }
}

/// Run gpt trains: n0 and n1 have curves, and n2 is catching up.
fn training_cluster_state() -> Value {
    let trainee = |name: &str, since: u32| {
        let mut status = member(name, "gpt", Value::Null);
        status["lineage"] = json!({ "round": 212, "follows": since == 100 });
        let point =
            |at: u32| json!({ "samples": 4_000.0, "loss": 2.0 + 60.0 / f64::from(at + 10) });
        let mut node = node(name, vec![status]);
        node["curves"] = json!([{
            "run": "gpt", "width": 8.0, "ended_ago": 3.0, "loss": 2.55, "rate": 500.0,
            "points": (since..100).map(point).collect::<Vec<_>>(),
        }]);
        node
    };
    let mut joiner = trainee("n2", 100);
    joiner["curves"] = json!([]);
    joiner["training"] = json!({ "loading": [{
        "run": "gpt", "member": "n2", "from": ["n0"], "bytes": 180_000_000,
        "total": 400_000_000, "rate": 118_000_000,
    }] });
    json!({ "cluster": "lab", "via": "n0", "nodes": [trainee("n0", 0), trainee("n1", 40), joiner] })
}

#[test]
fn a_run_that_trains_is_plotted_with_its_joiner() {
    for (name, keys) in [("training_overview", "1"), ("training", "5")] {
        let mut model = model_of(training_cluster_state(), "n3 is down");
        press(&mut model, keys);
        insta::assert_snapshot!(name, screen(&model, 80, 24));
        model.theme.unicode = false;
        for (width, height) in (0..40).flat_map(|width| (0..18).map(move |h| (width, h))) {
            assert!(screen(&model, width, height).is_ascii());
        }
    }
}

const SCREENS: [(&str, &str); 6] = [
    ("overview", "1"),
    ("steps", "2"),
    ("nodes", "3jjj"),
    ("log", "4"),
    ("confirm", "jc"),
    ("help", "?"),
];

#[test]
fn screens_at_80_by_24() {
    for (name, keys) in SCREENS {
        let mut model = model();
        press(&mut model, keys);
        insta::assert_snapshot!(name, screen(&model, 80, 24));
    }
}

#[test]
fn a_lost_agent_leaves_the_cluster_state_with_its_age() {
    let mut model = model_of(
        json!({ "cluster": "lab", "via": "n0", "nodes": [node("n0", Vec::new())] }),
        "n3 is down",
    );
    model.theme = Theme {
        palette: Palette::None,
        unicode: false,
    };
    update(
        &mut model,
        Message::News(News::Lost(
            FailureKind::Unreachable.because("lost the agent of n0"),
        )),
    );
    update(
        &mut model,
        Message::Time {
            now: Duration::from_secs(12),
            clock: "14:02:23".to_owned(),
        },
    );
    insta::assert_snapshot!("lost_in_ascii", screen(&model, 80, 24));
    assert!(screen(&model, 80, 24).is_ascii());
    assert_eq!(press(&mut model, "p"), Effect::None);
}

#[test]
fn t_triggers_the_only_waiting_run_whatever_is_selected() {
    assert_eq!(
        actions(press(&mut model(), "t")),
        ["trigger step n0:1:4", "trigger step n1:1:4"]
    );
}

#[test]
fn a_cancel_defaults_to_no_and_keeps_the_targets_that_it_showed() {
    let mut model = model();
    assert_eq!(press(&mut model, "2cn"), Effect::None);
    assert_eq!(press(&mut model, "yjc"), Effect::None);
    show(
        &mut model,
        serde_json::from_str(
            &cluster_state("vision")
                .to_string()
                .replace("n1:1:3", "n1:1:99"),
        )
        .unwrap(),
    );
    assert_eq!(actions(press(&mut model, "y")), ["cancel step n1:1:3"]);
}

#[test]
fn the_selection_stays_on_its_row_when_others_come_and_go() {
    let mut model = model();
    key(&mut model, KeyCode::End);
    press(&mut model, "k");
    show(&mut model, cluster_state("aardvark"));
    assert_eq!(
        actions(press(&mut model, "a")),
        [
            "ask member n0:1:104 to average",
            "ask member n1:1:104 to average"
        ]
    );
}

#[test]
fn a_step_that_keeps_failing_is_a_finding_with_its_cause() {
    let mut cluster_state = cluster_state("vision");
    let step = &mut cluster_state["nodes"][0]["averaging"]["members"][0]["step"];
    step["retries"] = json!(9);
    step["last_fault"] = json!({ "kind": "transfer", "member": "n1", "text": "the lane failed" });
    let shown = screen(&model_of(cluster_state, ""), 80, 24);
    assert!(
        shown.contains("run gpt has failed 9 attempts in 41s: the lane failed"),
        "{shown}"
    );
}

#[test]
fn a_viewer_is_told_that_it_may_not() {
    let mut model = model();
    model.reach = Reach::Role(Role::Viewer);
    assert_eq!(press(&mut model, "t"), Effect::None);
    assert!(
        screen(&model, 80, 24).contains("denied") && !screen(&model, 80, 24).contains("Press t")
    );
}

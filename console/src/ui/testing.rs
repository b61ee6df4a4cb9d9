//! For the UI's tests: cluster states to show, and ways to press keys and read the screen. They
//! need no terminal and no cluster.

use clap::CommandFactory;
use crossterm::event::KeyCode;
use jiff::tz::TimeZone;
use serde_json::{Value, json};
use zwerm_core::cluster::Role;

use super::app::{App, Effect, Message};
use super::screenshot::render;
use super::shared::Shared;
use super::view::{Reply, StreamChange};
use crate::cli::Cli;
use crate::client::{Incoming, StreamRequest};
use crate::operation::Permission;
use crate::theme::{Palette, Theme};

/// A step's status as JSON. `wait` is the kind and the text of its wait, and `from` the members
/// that it waits for.
fn step(node: &str, run: &str, stage: &str, wait: (&str, &str), from: &[&str]) -> Value {
    let exchanging = stage == "running_allreduce";
    json!({
        "id": format!("{node}:1:{}", run.len()), "run": run, "node": node, "member": node,
        "stage": stage, "waiting_for": from,
        "wait": { "kind": wait.0, "text": wait.1, "seconds": if exchanging { 0.1 } else { 41.0 } },
        "weight": 32.0, "triggered": wait.0 != "trigger", "loaded": wait.0 != "trigger",
        "began_allreduce": exchanging, "allow_retries": true, "retries": 0, "elapsed": 41.0,
        "time_left": 19.0, "has_deadline": true,
        "bytes_moved": if exchanging { 180_000_000 } else { 0 },
        "bytes_expected": 300_000_000, "rate": exchanging.then_some(118_000_000), "warnings": [],
    })
}

/// A member's status as JSON. `step` may be null.
pub fn member(node: &str, run: &str, step: Value) -> Value {
    json!({
        "id": format!("{node}:1:{}", 100 + run.len()), "name": node, "run": run,
        "bytes": 100_000_000,
        "round": 212, "round_ago": 43.0, "round_seconds": 1.3, "behind": false,
        "requested": false, "step": step,
    })
}

/// A healthy node with one GPU.
pub fn node(name: &str, members: Vec<Value>) -> Value {
    let readings = json!({
        "cores": 64, "cpu_percent": 37.0, "memory_used": 41e9 as u64, "memory_total": 512e9 as u64,
        "disks": [{
            "mount": "/data", "free": 1.8e12 as u64, "least_free": 1.8e12 as u64,
            "total": 4e12 as u64,
            "inodes_free": 90, "inodes_total": 100,
        }],
        "gpus": { "driver": "580.1", "devices": [{
            "name": "H100", "load_percent": 97, "memory_used": 61e9 as u64,
            "memory_total": 80e9 as u64,
            "celsius": 71, "watts": 640, "watts_limit": 700,
        }] },
        "disk_free": 1.8e12 as u64, "receive_rate": 118_000_000, "send_rate": 97_000_000,
    });
    json!({
        "name": name, "state": "up", "silent_for": 0.2, "incarnation": 1, "summary_age": 1.0,
        "summary": {
            "addresses": [format!("{name}.lab:7411")], "version": "1.2.3", "host": name,
            "pid": 4242,
            "uptime": 90_000.0, "readings": readings,
        },
        "averaging": { "members": members, "recent": [] },
    })
}

/// Run `gpt` is exchanging, `tune` awaits its trigger, the third run waits for a silent trainer,
/// and node n3 is down.
pub fn busy_cluster(third_run: &str) -> Value {
    let two_members = |name, other| {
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
    let mut on_n1 = two_members("n1", "n0");
    let looking = step(
        "n1",
        third_run,
        "looking_for_group",
        ("members", "n2 to step (has 1 of 2)"),
        &["n2"],
    );
    on_n1.push(member("n1", third_run, looking));
    let mut lost = node("n3", vec![member("n3", "gpt", Value::Null)]);
    lost["state"] = json!("down");
    lost["reason"] = json!("its agent was stopped");
    lost["silent_for"] = json!(75.0);
    lost["summary_age"] = json!(76.0);
    let nodes = [
        node("n0", two_members("n0", "n1")),
        node("n1", on_n1),
        node("n2", vec![member("n2", third_run, Value::Null)]),
        lost,
    ];
    json!({ "cluster": "lab", "via": "n0", "nodes": nodes })
}

/// Run gpt trains: n0 and n1 have curves, and n2 is catching up.
pub fn training_cluster() -> Value {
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

/// A cluster of that size, with measured links, traffic and rounds. The last node but one has slow
/// links, and computes slowly too.
pub fn measured_cluster(size: usize) -> Value {
    let name = |index: usize| format!("n{index:0width$}", width = (size - 1).to_string().len());
    let measured_node = |index: usize| {
        let is_slow = index == size - 2;
        let own_name = name(index);
        let mut node = node(&own_name, vec![member(&own_name, "gpt", Value::Null)]);
        let peers = (1..=2).map(|by| (index + by) % size);
        let rate = |peer| match is_slow || peer == size - 2 {
            true => 24_000_000,
            false => 118_000_000,
        };
        let link = |peer| json!({ "to": rate(peer), "from": rate(peer), "at": 89_990.0 });
        node["links"] = peers.clone().map(|peer| (name(peer), link(peer))).collect();
        let to: Value = peers
            .map(|peer| (name(peer), json!(rate(peer) / 2)))
            .collect();
        node["summary"]["traffic"] = json!({ "to": to, "at": 90_000.0 });
        node["throughput"] = (0..30)
            .map(|at| json!([2.0, at % 10 * rate(0) / 10]))
            .collect();
        let (compute, wait) = if is_slow { (3.0, 0.0) } else { (1.0, 2.0) };
        let timings: Vec<_> = (200..212)
            .map(|round| json!([round, compute, wait, 0.5]))
            .collect();
        node["logbook"] =
            json!({ "timed": [{ "run": "gpt", "member": own_name, "laps": timings }] });
        node
    };
    let nodes: Value = (0..size).map(measured_node).collect();
    json!({ "cluster": "lab", "via": name(0), "nodes": nodes })
}

/// An operator's UI that shows `cluster_state` and two events, of which the newer has the text
/// `event`.
pub fn app_of(cluster_state: Value, event: &str) -> App {
    let theme = Theme {
        palette: Palette::Dark,
        unicode: true,
    };
    let mut shared = Shared::new(Permission::Role(Role::Operator), theme, TimeZone::UTC);
    shared.clock = "14:02:11".to_owned();
    let mut app = App::new(shared, Cli::command());
    set_cluster_state(&mut app, cluster_state);
    let events = json!([
        {
            "node": "n0", "seq": 1, "unix_ms": 50_455_000,
            "level": "error", "kind": "node_down", "text": event,
        },
        {
            "node": "n1", "seq": 1, "unix_ms": 50_400_000,
            "level": "info", "kind": "command", "text": "ada asked to trigger step n1:1:2",
        },
    ]);
    app.receive(Incoming::Events(serde_json::from_value(events).unwrap()));
    app
}

pub fn busy_app() -> App {
    app_of(busy_cluster("vision"), "n3 is down: its agent was stopped")
}

pub fn set_cluster_state(app: &mut App, cluster_state: Value) {
    app.receive(Incoming::ClusterState(
        serde_json::from_value(cluster_state).unwrap(),
    ));
}

pub fn key(app: &mut App, key: KeyCode) -> Effect {
    app.update(Message::Key(key.into()))
}

/// Presses the key of each character. Returns the effect of the last.
pub fn press(app: &mut App, keys: &str) -> Effect {
    let mut effect = Effect::None;
    for letter in keys.chars() {
        effect = key(
            app,
            match letter {
                '\n' => KeyCode::Enter,
                '\t' => KeyCode::Tab,
                _ => KeyCode::Char(letter),
            },
        );
    }
    effect
}

pub fn screen(app: &mut App, width: u16, height: u16) -> String {
    render(app, (width, height)).join("\n")
}

/// The request of the stream that a view wants opened now, if one does.
pub fn opened_stream(app: &mut App) -> Option<StreamRequest> {
    app.poll_streams()
        .into_iter()
        .find_map(|(_, change)| match change {
            StreamChange::Open(request) => Some(*request),
            StreamChange::Close => None,
        })
}

/// Gives the view that is shown a reply from its stream.
pub fn reply(app: &mut App, reply: Reply) {
    app.update(Message::Reply(app.tabs.shown_index(), reply.into()));
}

/// The requests that an effect sends, in words.
pub fn sent(effect: Effect) -> Vec<String> {
    let Effect::Send(requests) = effect else {
        return Vec::new();
    };
    requests
        .iter()
        .map(|request| request.action.to_string())
        .collect()
}

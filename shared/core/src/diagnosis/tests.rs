//! Findings from constructed cluster states, for what real processes are slow to show or cannot.

use serde_json::{Value, json};

use super::FindingKind::*;
use super::{ClusterState, Effect, Finding, Patch, Severity, diagnose};

fn node(index: usize) -> Value {
    json!({
        "name": format!("n{index}"), "state": "up", "silent_for": 0.1, "incarnation": 1, "summary_age": 1.0,
        "summary": { "version": "1.0.0", "host": format!("h{index}"), "uptime": 500.0, "unix_ms": 99_000, "readings": {} },
    })
}

fn cluster_of(size: usize) -> Value {
    let nodes: Vec<_> = (0..size).map(node).collect();
    json!({ "cluster": "lab", "via": "n0", "unix_ms": 100_000, "nodes": nodes })
}

fn findings(cluster: &Value) -> Vec<Finding> {
    let findings = diagnose(&serde_json::from_value(cluster.clone()).unwrap());
    for finding in findings.iter().flat_map(|f| f.effects.iter().chain([f])) {
        assert!(finding.actions[0].effect() <= Effect::Shows, "{finding:#?}");
    }
    findings
}

#[track_caller]
fn only(cluster: &Value) -> Finding {
    let all = findings(cluster);
    assert_eq!(all.len(), 1, "{all:#?}");
    all[0].clone()
}

/// Three members of run r compute for a second, but n2 for `own` of each round.
fn timed(own: &[f64]) -> Value {
    let mut cluster = cluster_of(3);
    for index in 0..3 {
        let name = format!("n{index}");
        let node = &mut cluster["nodes"][index];
        let timing = |(round, late): (usize, &f64)| match index {
            2 => json!([round, late, 0.0, 0.1]),
            _ => json!([round, 1.0, late - 1.0, 0.1]),
        };
        let timings: Vec<_> = own.iter().enumerate().map(timing).collect();
        node["logbook"] = json!({ "timed": [{ "run": "r", "member": name, "laps": timings }] });
        node["averaging"] = json!({ "recent": [], "members": [{
            "id": format!("{name}:1:1"), "name": name, "run": "r", "bytes": 8, "round": own.len(),
            "round_ago": 1.0, "round_seconds": 0.1, "behind": false, "requested": false,
        }] });
    }
    cluster
}

fn wait_for_n2(cluster: &mut Value, seconds: f64) {
    cluster["nodes"][0]["averaging"]["members"][0]["step"] = json!({
        "id": "n0:1:2", "run": "r", "node": "n0", "member": "n0", "stage": "looking_for_group",
        "waiting_for": ["n2"], "wait": { "kind": "members", "text": "n2 to step", "seconds": seconds },
        "weight": 1.0, "triggered": true, "loaded": true, "began_allreduce": false, "allow_retries": true,
        "retries": 0, "elapsed": seconds, "has_deadline": false, "bytes_moved": 0, "bytes_expected": 0, "warnings": [],
    });
}

#[test]
fn a_straggler_takes_a_streak_to_be_named_and_another_to_be_cleared() {
    let computes = [1, 3, 3, 3, 1, 3, 3, 3, 3, 1, 1, 1, 3, 1, 1, 1, 1, 3].map(f64::from);
    let is_named = |rounds| {
        findings(&timed(&computes[..rounds]))
            .iter()
            .any(|f| f.kind == SlowCompute)
    };
    let named: Vec<_> = (1..=computes.len())
        .filter(|rounds| is_named(*rounds))
        .collect();
    assert_eq!(named, Vec::from_iter(9..=16));
}

#[test]
fn a_straggler_is_not_called_hung_until_it_is_overdue() {
    let mut cluster = timed(&[8.0; 6]);
    wait_for_n2(&mut cluster, 6.0);
    assert_eq!(only(&cluster).kind, SlowCompute);
    wait_for_n2(&mut cluster, 30.0);
    assert!(findings(&cluster).iter().any(|f| f.kind == LongWait));
}

#[test]
fn a_run_is_held_against_its_own_past() {
    let mut cluster = timed(&[1.0; 12]);
    assert_eq!(findings(&cluster), []);
    for node in cluster["nodes"].as_array_mut().unwrap() {
        for round in 8..12 {
            node["logbook"]["timed"][0]["laps"][round][1] = json!(2.5);
        }
    }
    assert_eq!(
        only(&cluster).text,
        "run r has slowed: a round takes 2.6s, and took 1.1s"
    );
    for node in cluster["nodes"].as_array_mut().unwrap() {
        node["averaging"]["members"][0]["round_ago"] = json!(400.0);
    }
    let stalled = only(&cluster);
    assert_eq!(
        (stalled.kind, stalled.severity),
        (RunStalled, Severity::Warning)
    );
}

#[test]
fn a_wait_goes_under_the_silent_node_that_it_is_for_and_lends_it_its_severity() {
    let mut cluster = timed(&[1.0]);
    wait_for_n2(&mut cluster, 200.0);
    cluster["nodes"][2]["state"] = json!("suspect");
    let cause = only(&cluster);
    assert_eq!((cause.kind, cause.severity), (NodeSuspect, Severity::Grave));
    assert_eq!(cause.effects[0].kind, LongWait);
}

#[test]
fn a_probe_that_failed_is_no_slow_link() {
    let mut cluster = cluster_of(3);
    cluster["nodes"][0]["links"] = json!({
        "n1": { "to": 0, "from": 0, "at": 490.0 },
        "n2": { "to": 1e9 as u64, "from": 1e9 as u64, "at": 490.0 },
    });
    assert_eq!(
        only(&cluster).text,
        "a probe could move no bytes from n0 to n1"
    );
}

#[test]
fn a_rack_that_is_down_is_one_finding() {
    let mut cluster = cluster_of(9);
    for index in 3..9 {
        cluster["nodes"][index]["state"] = json!("down");
    }
    assert_eq!(only(&cluster).nodes.len(), 6);
}

#[test]
fn only_the_minority_is_named_for_a_difference() {
    let cases = [
        (
            "version",
            json!("0.9.0"),
            "version is 0.9.0 on n3, and 1.0.0 on the other 4",
        ),
        (
            "settings",
            json!({ "net.lanes": "plain" }),
            "net.lanes is plain on n3, and the default on the other 4",
        ),
        ("unix_ms", json!(9_000), "clocks differ: n3 is 90s behind"),
    ];
    for (field, value, text) in cases {
        let mut cluster = cluster_of(5);
        cluster["nodes"][3]["summary"][field] = value;
        let finding = only(&cluster);
        assert_eq!((&finding.text[..], finding.nodes.len()), (text, 1));
    }
}

#[test]
fn hardware_is_judged_by_its_readings() {
    let gpu = |fields: Value| json!({ "gpus": { "driver": "580", "devices": [fields] } });
    let disk = |free: f64, least: f64, more: Value| {
        let mut disk = json!({ "mount": "/d", "free": free as u64, "least_free": least as u64, "total": 1e11 as u64 });
        (disk.as_object_mut().unwrap()).extend(more.as_object().unwrap().clone());
        json!({ "disks": [disk] })
    };
    let cases = [
        (
            gpu(json!({ "load_percent": 100, "ecc_corrected": 4, "ecc_uncorrected": 0 })),
            "",
        ),
        (
            gpu(json!({ "xids": [79, 31], "lost": true })),
            "grave GPU 0 of n1 has had Xid 79",
        ),
        (
            gpu(json!({ "xids": [31] })),
            "warning GPU 0 of n1 has had Xid 31",
        ),
        (gpu(json!({ "lost": true })), "grave GPU 0 of n1 is missing"),
        (
            gpu(json!({ "ecc_uncorrected": 2 })),
            "grave GPU 0 of n1 has had 2 uncorrected",
        ),
        (
            gpu(json!({ "throttled": "heat" })),
            "warning GPU 0 of n1 is slowed by heat",
        ),
        (
            json!({ "gpus": { "trouble": "a mismatch" } }),
            "warning the GPU driver of n1 cannot be read",
        ),
        (disk(11e9, 11e9, json!({})), ""),
        (
            disk(11e9, 9e9, json!({})),
            "warning the disk /d of n1 is nearly full",
        ),
        (disk(60e9, 0.0, json!({})), ""),
        (disk(5e7, 5e7, json!({})), "grave the disk /d of n1 is full"),
        (
            disk(15e9, 15e9, json!({ "fill_rate": 100_000_000 })),
            "warning the disk /d of n1 is filling: 15 GB of 100 GB free, and none in 2m30s",
        ),
        (
            disk(60e9, 60e9, json!({ "inodes_free": 1, "inodes_total": 100 })),
            "warning the disk /d of n1 is nearly out of inodes",
        ),
        (
            json!({ "descriptors": [1_000, 1_024] }),
            "warning the agent of n1 uses 1000",
        ),
    ];
    for (readings, start) in cases {
        let mut cluster = cluster_of(2);
        cluster["nodes"][1]["summary"]["readings"] = readings;
        let reported =
            |finding: &Finding| format!("{} {}", finding.severity.as_str(), finding.text);
        let all: String = findings(&cluster).iter().map(reported).collect();
        assert!(
            all.starts_with(start) && all.is_empty() == start.is_empty(),
            "{all}"
        );
    }
}

#[test]
fn a_patch_replaces_its_parts_and_ages_the_rest() {
    let mut cluster: ClusterState = serde_json::from_value(timed(&[1.0])).unwrap();
    let patch: Patch = serde_json::from_value(json!({
        "elapsed": 2.0, "heard": { "n0": 0.5 },
        "nodes": [{ "node": { "name": "n1", "state": "suspect", "silent_for": 3.0 }, "parts": ["members"] }],
    }))
    .unwrap();
    cluster.apply(patch);
    let facts = cluster.nodes.iter().map(|node| {
        let silence = node.silent_for.unwrap();
        let age = node.summary_age.unwrap();
        format!(
            "{} {silence} {age} {}",
            node.state.as_str(),
            node.averaging.members.len()
        )
    });
    assert_eq!(
        Vec::from_iter(facts),
        ["up 500ms 3s 1", "suspect 3s 3s 0", "up 2.1s 3s 1"]
    );
}

/// Frames of `train.py` with those functions, below its main loop.
fn stack(functions: &[&str]) -> Value {
    let frame = |function: &&str| json!({ "function": function, "file": "/n/train.py", "line": 7 });
    ["main"].iter().chain(functions).map(frame).collect()
}

/// Three members of task t. n0 waits in a round, and each of `pauses` is a node's index, the
/// seconds that it has paused, and where.
fn with_pauses(restart: &str, is_still: bool, pauses: &[(usize, f64, &str)]) -> Value {
    let mut cluster = timed(&[1.0; 6]);
    wait_for_n2(&mut cluster, 1.0);
    for index in 0..3 {
        let pause = pauses.iter().find(|pause| pause.0 == index).map(|(_, seconds, function)| {
            json!({ "since": 501.0 - seconds, "pid": 9, "frames": stack(&[function]), "is_still": is_still })
        });
        let node = &mut cluster["nodes"][index];
        node["trainers"] = json!([{
            "run": "r", "member": format!("n{index}"), "pid": 9, "command": "python", "task": "t",
            "usual_step": 1.0, "stack": if pause.is_some() { json!([]) } else { stack(&["step"]) },
            "pause": pause, "past_pauses": [],
        }]);
        node["tasks"] = json!([{
            "name": "t", "launch": "1", "state": "running", "since_unix_ms": 0, "restarts": 0,
            "restart": restart, "command": "python", "by": "ada", "folder": "/n", "gpus": [],
            "gang": [], "generation": 0, "is_ready": true, "stops": {},
        }]);
    }
    cluster
}

/// The first action of the finding about a hang, if there is one.
fn first_action_on_hang(cluster: &Value) -> Option<String> {
    let hang = findings(cluster)
        .into_iter()
        .find(|it| it.kind == TrainerHung)?;
    Some(hang.actions[0].line())
}

#[test]
fn a_hang_is_restarted_first_only_if_it_is_certain_and_nobody_else_ends() {
    let action = |restart, is_still, seconds| {
        first_action_on_hang(&with_pauses(restart, is_still, &[(2, seconds, "load")]))
    };
    assert_eq!(action("member", true, 9.9), None);
    assert_eq!(
        action("member", true, 10.0).unwrap(),
        "task restart t --nodes n2"
    );
    assert_eq!(action("member", false, 10.0).unwrap(), "evict --run r n2");
    assert_eq!(action("gang", true, 10.0).unwrap(), "evict --run r n2");
}

#[test]
fn what_most_members_do_is_no_hang_and_two_hangs_are_one_finding() {
    let action = |pauses: &[_]| first_action_on_hang(&with_pauses("member", true, pauses));
    assert_eq!(
        action(&[(1, 60.0, "evaluate"), (2, 60.0, "evaluate")]),
        None
    );
    assert_eq!(
        action(&[
            (0, 60.0, "save"),
            (1, 60.0, "evaluate"),
            (2, 60.0, "evaluate")
        ]),
        None
    );
    assert_eq!(
        action(&[(1, 60.0, "load"), (2, 60.0, "decode")]).unwrap(),
        "task restart t --nodes 'n1,n2'"
    );
}

#[test]
fn a_pause_that_another_member_came_back_from_excuses_five_times_its_length() {
    let is_hang = |seconds, earlier: &str| {
        let mut cluster = with_pauses("member", true, &[(2, seconds, "evaluate")]);
        cluster["nodes"][0]["trainers"][0]["past_pauses"] =
            json!([{ "length": 20.0, "visited": stack(&[earlier]) }]);
        first_action_on_hang(&cluster).is_some()
    };
    assert!(!is_hang(99.0, "evaluate"));
    assert!(is_hang(100.0, "evaluate"));
    assert!(is_hang(10.0, "save"));
}

//! The Heat view.

use serde_json::{Value, json};

use super::{actions, member, model_of, node, press, screen};

/// The last node but one has a slow link, and computes slowly too.
pub fn cluster_state(size: usize) -> Value {
    let name = |index: usize| format!("n{index:0width$}", width = (size - 1).to_string().len());
    let own = |index: usize| {
        let (is_slow, called) = (index == size - 2, name(index));
        let mut node = node(&called, vec![member(&called, "gpt", Value::Null)]);
        let next = (1..=2).map(|by| (index + by) % size);
        let rate = |other| {
            if is_slow || other == size - 2 {
                24_000_000
            } else {
                118_000_000
            }
        };
        let link = |other| {
            (
                name(other),
                json!({ "to": rate(other), "from": rate(other), "at": 89_990.0 }),
            )
        };
        node["links"] = next.clone().map(link).collect();
        let to: Value = next
            .map(|other| (name(other), json!(rate(other) / 2)))
            .collect();
        node["summary"]["traffic"] = json!({ "to": to, "at": 90_000.0 });
        node["throughput"] = (0..30)
            .map(|at| json!([2.0, at % 10 * rate(0) / 10]))
            .collect();
        let (compute, wait) = if is_slow { (3.0, 0.0) } else { (1.0, 2.0) };
        let laps: Vec<_> = (200..212)
            .map(|round| json!([round, compute, wait, 0.5]))
            .collect();
        node["logbook"] = json!({ "timed": [{ "run": "gpt", "member": called, "laps": laps }] });
        node
    };
    json!({ "cluster": "lab", "via": name(0), "nodes": (0..size).map(own).collect::<Vec<_>>() })
}

#[test]
fn each_map_has_its_legend_and_the_value_under_its_cursor() {
    let mut model = model_of(cluster_state(4), "");
    for (name, keys) in [
        ("time", "0h"),
        ("rounds", "mjj"),
        ("links", "m"),
        ("traffic", "m"),
    ] {
        press(&mut model, keys);
        insta::assert_snapshot!(name, screen(&model, 80, 24));
    }
}

#[test]
fn the_cursor_is_never_on_the_link_from_a_node_to_itself() {
    let mut model = model_of(cluster_state(4), "");
    for (keys, link) in [
        ("0mm", "n0 to n1"),
        ("h", "n0 to n1"),
        ("j", "n1 to n0"),
        ("l", "n1 to n2"),
        ("h", "n1 to n0"),
        ("jjllll", "n3 to n2"),
        ("h", "n3 to n1"),
    ] {
        press(&mut model, keys);
        let shown = screen(&model, 80, 24);
        assert!(shown.contains(&format!("{link}: ")), "{link}\n{shown}");
    }
}

#[test]
fn a_thousand_nodes_are_binned_and_the_straggler_still_shows() {
    let mut model = model_of(cluster_state(1_000), "");
    press(&mut model, "0m");
    screen(&model, 80, 24);
    press(&mut model, &"j".repeat(20));
    let shown = screen(&model, 80, 24);
    assert!(
        shown.contains("n998 in round 211: 2s; compute 3s, wait 0s, transfer 500ms"),
        "{shown}"
    );
    insta::assert_snapshot!("binned", shown);
}

#[test]
fn a_key_has_each_pair_probed_once() {
    let asked = actions(press(&mut model_of(cluster_state(4), ""), "0p"));
    let peers = ["n1 and n2", "n2 and n3", "n3", "n0"];
    assert_eq!(asked, peers.map(|own| format!("probe its links to {own}")));
}

//! Tests of the Graph view.

use serde_json::{Value, json};
use zwerm_core::sharing::Topology;

use crate::ui::testing::{app_of, node, press, screen, set_cluster_state};

/// Members on four nodes. Member 1 is late, its neighbours wait, and the last has NaN. Edges at the
/// lower half of the vertices carry more.
fn gossip(kind: &str, size: u32) -> Value {
    let topology =
        json!({ "type": "generated", "kind": kind, "degree": 4, "seed": 1, "size": null });
    let vertices: Vec<_> = (0..size).collect();
    let graph = serde_json::from_value::<Topology>(topology.clone())
        .unwrap()
        .graph(&vertices, 1);
    let name = |at: u32| match at / 4 {
        0 => format!("n{at}"),
        nth => format!("n{}#{}", at % 4, nth + 1),
    };
    let member = |at: u32| {
        let edge = |&to: &u32| {
            let rate = if at.max(to) <= size / 2 {
                59_000_000
            } else {
                12_000_000
            };
            json!({
                "vertex": to, "member": name(to), "state": "used", "weight": graph.weight(at, to),
                "sent": 9e9 as u64, "received": 9e9 as u64, "rate": rate,
            })
        };
        let step = |wait: Value| {
            json!({
                "id": format!("n{}:1:{}", at % 4, 900 + at), "wait": wait, "elapsed": 7.0,
                "still_for": 7.0, "time_left": 593.0, "has_deadline": false, "bytes_moved": 0,
            })
        };
        let wait =
            json!({ "kind": "neighbours", "who": ["n1"], "text": "n1 to step into round 9040" });
        let text = format!("{} has NaN or infinity in tensor w, at element 7", name(at));
        let ending = json!({ "kind": "not_finite", "round": 9_041, "text": text });
        let waits = graph.neighbours(1).contains(&at);
        json!({
            "id": format!("n{}:1:{at}", at % 4), "name": name(at), "vertex": at, "method": "none",
            "bytes": 100_000_000, "trains": false, "requested": false, "sent": 18e9 as u64,
            "round": if waits || at == 1 { 9_040 } else { 9_041 }, "round_ago": 7.0,
            "round_seconds": 0.2, "step": waits.then(|| step(wait)), "unsettled": [],
            "last": (at + 1 == size).then(|| json!({
                "step": step(Value::Null), "ending": ending, "ended_ago": 7.0,
            })),
            "edges": graph.neighbours(at).iter().map(edge).collect::<Vec<_>>(),
        })
    };
    let host = |index: u32| {
        let members: Vec<_> = (index..size).step_by(4).map(member).collect();
        let mut host = node(&format!("n{index}"), Vec::new());
        let run = json!({
            "run": "vision", "version": 1, "from": 1, "started": true, "members": members,
        });
        host["sharing"] = json!({ "runs": [run] });
        host
    };
    let point = |at: i32| json!({ "round": 1 + 90 * at, "spread": 3e-4 + 0.8 * 0.9f64.powi(at) });
    json!({
        "cluster": "lab", "via": "n0", "nodes": (0..4).map(host).collect::<Vec<_>>(),
        "graphs": [{ "run": "vision", "version": 1, "wiring": topology, "by": "ada" }],
        "spreads": { "vision": { "points": (0..100).map(point).collect::<Vec<_>>() } },
    })
}

const GRAPHS: [(&str, u32); 5] = [
    ("ring", 4),
    ("star", 9),
    ("ring", 16),
    ("regular", 16),
    ("small-world", 96),
];

#[test]
fn graphs_at_80_by_24() {
    for (kind, size) in GRAPHS {
        let mut app = app_of(gossip(kind, size), "");
        press(&mut app, "6jj");
        let shown = screen(&mut app, 80, 24);
        insta::assert_snapshot!(format!("{kind}_{size}"), shown);
        // No label hides another.
        for vertex in (0..size).filter(|_| size <= 16) {
            let is_labelled = |row: &str| {
                let drawing: String = row.chars().take(49).collect();
                let mut words = drawing.split(['●', '○', '!', '×']).skip(1);
                words.any(|word| {
                    word.split(|c: char| !c.is_ascii_digit()).next() == Some(&vertex.to_string())
                })
            };
            assert!(
                shown.lines().any(is_labelled),
                "{vertex} is missing:\n{shown}"
            );
        }
    }
}

#[test]
fn the_drawing_and_the_matrix_fit_any_screen_in_ascii() {
    for ((kind, size), keys) in GRAPHS.into_iter().zip(["6", "6m", "6", "6", "6"]) {
        let mut app = app_of(gossip(kind, size), "");
        app.shared.theme.unicode = false;
        press(&mut app, keys);
        for (width, height) in (0..40)
            .chain([80, 200])
            .flat_map(|w| (0..16).chain([24]).map(move |h| (w, h)))
        {
            assert!(screen(&mut app, width, height).is_ascii());
        }
        if size == 4 {
            insta::assert_snapshot!("ring_4_in_ascii", screen(&mut app, 80, 24));
        }
    }
}

#[test]
fn the_selection_stays_on_its_vertex_when_the_graph_is_rewired() {
    let mut app = app_of(gossip("ring", 16), "");
    press(&mut app, "6jjjjj");
    set_cluster_state(&mut app, gossip("star", 9));
    let shown = screen(&mut app, 80, 24);
    assert!(
        shown.contains("Vertex 5: n1#2") && shown.contains("diameter 2"),
        "{shown}"
    );
}

//! Tests of the Stores view.

use crossterm::event::KeyCode;
use serde_json::{Value, json};
use zwerm_core::store::Spec;

use crate::ui::app::App;
use crate::ui::testing::{app_of, key, node, press, screen, sent};

fn cluster_with_stores() -> Value {
    let record = |id: u32, name: &str, home: &str| {
        json!({
            "id": id, "by": "ops", "spec": Spec::new(name.parse().unwrap(), home.parse().unwrap()),
        })
    };
    let waiter = |node: &str, rank: u32, seconds: f64| {
        json!({
            "node": node, "rank": rank, "pid": 4100 + rank, "protocol": "pytorch",
            "seconds": seconds, "reachable": true,
        })
    };
    let mut nodes = ["n0", "n1", "n2", "n3"].map(|name| node(name, Vec::new()));
    for node in &mut nodes {
        node["store"] = json!({ "endpoints": [{ "store": 1, "port": 29500, "clients": 1 }] });
    }
    nodes[0]["store"]["homes"] = json!([{ "store": 1, "fault": null, "contents": {
        "keys": 2, "queues": 1, "bytes": 900, "clients": 3, "waiting": 2, "leftovers": 1,
        "gatherings": [{
            "for": "barrier", "key": "init", "size": 3, "arrived": 2, "missing": ["n2"],
            "waiters": [waiter("n0", 0, 41.0), waiter("n1", 1, 12.0)],
            "absent": [{ "node": "n2", "rank": 2, "pid": 4102 }],
        }],
        "listed": [
            { "key": "work", "bytes": 40, "length": 5, "is_leftover": false },
            { "key": "default_pg/0//cpu//0/1", "bytes": 144, "length": null, "is_leftover": true },
            { "key": "\u{1b}[2Jinit", "bytes": 1, "length": null, "is_leftover": false },
        ],
    } }]);
    nodes[3]["state"] = json!("down");
    json!({
        "cluster": "lab", "via": "n0", "nodes": nodes,
        "stores": [record(1, "job", "n0"), record(2, "old", "n3")],
    })
}

fn stores_app() -> App {
    let mut app = app_of(cluster_with_stores(), "");
    press(&mut app, "9");
    app
}

#[test]
fn a_barrier_shows_who_has_arrived_and_who_is_missing() {
    let mut app = stores_app();
    insta::assert_snapshot!("barrier", screen(&mut app, 80, 24));
    press(&mut app, "j");
    assert!(screen(&mut app, 80, 24).contains("Unknown: its home n3 is down"));
    let wait = app
        .shared
        .findings
        .iter()
        .find(|finding| finding.id == "store:job:wait")
        .unwrap();
    assert_eq!(
        wait.text,
        "store job has waited 41s for n2 (rank 2, pid 4102): 2 of 3 arrived at barrier \"init\""
    );
}

#[test]
fn each_list_scrolls_to_its_end_and_no_further() {
    let mut cluster_state = cluster_with_stores();
    let contents = &mut cluster_state["nodes"][0]["store"]["homes"][0]["contents"];
    for (list, count) in [("listed", 30), ("gatherings", 6)] {
        let numbered = |number| {
            let mut one = contents[list][0].clone();
            one["key"] = json!(format!("{list}-{number}"));
            one
        };
        contents[list] = (0..count).map(numbered).collect();
    }
    let more = (10..30).map(|number| node(&format!("x{number}"), Vec::new()));
    cluster_state["nodes"].as_array_mut().unwrap().extend(more);
    let mut app = app_of(cluster_state, "");
    press(&mut app, "9");
    for last in ["gatherings-5", "listed-29", "x29"] {
        key(&mut app, KeyCode::Enter);
        assert!(!screen(&mut app, 80, 24).contains(last), "{last}");
        key(&mut app, KeyCode::End);
        let at_end = screen(&mut app, 80, 24);
        assert!(at_end.contains(last), "{at_end}");
        press(&mut app, "k");
        assert_ne!(screen(&mut app, 80, 24), at_end);
    }
    key(&mut app, KeyCode::Enter);
    press(&mut app, "j");
    assert!(screen(&mut app, 80, 24).contains("Waiting in old"));
}

#[test]
fn a_reset_is_sent_only_after_a_yes() {
    let mut app = stores_app();
    assert!(sent(press(&mut app, "rn")).is_empty());
    assert_eq!(sent(press(&mut app, "ry")), ["reset store job"]);
}

#[test]
fn the_view_is_drawn_at_every_small_size() {
    let mut app = stores_app();
    app.shared.theme.unicode = false;
    for (width, height) in (0..40).flat_map(|width| (0..18).map(move |height| (width, height))) {
        assert!(!screen(&mut app, width, height).contains('\u{1b}'));
    }
}

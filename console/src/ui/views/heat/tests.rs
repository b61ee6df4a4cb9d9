//! Tests of the Heat view.

use crate::ui::testing::{app_of, measured_cluster, press, screen, sent};

#[test]
fn each_map_has_its_legend_and_the_value_under_its_cursor() {
    let mut app = app_of(measured_cluster(4), "");
    for (name, keys) in [
        ("time", "0h"),
        ("rounds", "mjj"),
        ("links", "m"),
        ("traffic", "m"),
    ] {
        press(&mut app, keys);
        insta::assert_snapshot!(name, screen(&mut app, 80, 24));
    }
}

#[test]
fn the_cursor_is_never_on_the_link_from_a_node_to_itself() {
    let mut app = app_of(measured_cluster(4), "");
    for (keys, link) in [
        ("0mm", "n0 to n1"),
        ("h", "n0 to n1"),
        ("j", "n1 to n0"),
        ("l", "n1 to n2"),
        ("h", "n1 to n0"),
        ("jjllll", "n3 to n2"),
        ("h", "n3 to n1"),
    ] {
        press(&mut app, keys);
        let shown = screen(&mut app, 80, 24);
        assert!(shown.contains(&format!("{link}: ")), "{link}\n{shown}");
    }
}

#[test]
fn a_thousand_nodes_are_binned_and_the_straggler_still_shows() {
    let mut app = app_of(measured_cluster(1_000), "");
    press(&mut app, "0m");
    screen(&mut app, 80, 24);
    press(&mut app, &"j".repeat(20));
    let shown = screen(&mut app, 80, 24);
    assert!(
        shown.contains("n998 in round 211: 2s; compute 3s, wait 0s, transfer 500ms"),
        "{shown}"
    );
    insta::assert_snapshot!("binned", shown);
}

#[test]
fn a_key_has_each_pair_probed_once() {
    let asked = sent(press(&mut app_of(measured_cluster(4), ""), "0p"));
    let peers = ["n1 and n2", "n2 and n3", "n3", "n0"];
    assert_eq!(
        asked,
        peers.map(|peers| format!("probe its links to {peers}"))
    );
}

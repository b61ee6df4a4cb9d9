//! Tests of the Log view's timeline.

use serde_json::json;

use crate::client::Incoming;
use crate::ui::app::App;
use crate::ui::testing::{busy_app, press, screen};

/// Each is a node, the seconds since 14:01:00, and a text.
fn add_events(app: &mut App, events: &[(&str, i64, &str)]) {
    let event = |(node, second, text): &(&str, i64, &str)| {
        let unix_ms = 50_460_000 + 1_000 * second;
        json!({
            "node": node, "seq": 2, "unix_ms": unix_ms, "level": "info", "kind": "any",
            "text": text,
        })
    };
    let events = serde_json::from_value(events.iter().map(event).collect()).unwrap();
    app.receive(Incoming::Events(events));
}

fn entries(app: &mut App) -> Vec<String> {
    let shown = screen(app, 80, 24);
    let lines = shown
        .lines()
        .filter_map(|line| line.strip_prefix("│ 14:01:"));
    lines
        .map(|line| line.trim_end_matches([' ', '│']).to_owned())
        .collect()
}

fn filter(app: &mut App, words: &str) {
    press(app, &format!("/{words}\n"));
}

#[test]
fn what_several_nodes_see_together_is_one_line_that_a_filter_for_any_of_them_finds() {
    let mut app = busy_app();
    press(&mut app, "4");
    add_events(&mut app, &[("n1", 1, "x is up"), ("n1", 2, "x is up")]);
    add_events(&mut app, &[("n0", 0, "x is up"), ("n0", 9, "x is up")]);
    add_events(&mut app, &[("n2", 1, "x is up"), ("n0", 1, "y is up")]);
    let all = [
        "01   n1+2: x is up",
        "01   n0: y is up",
        "02   n1: x is up",
        "09   n0: x is up",
    ];
    assert_eq!(entries(&mut app), all);
    filter(&mut app, "n2");
    assert_eq!(entries(&mut app), all[..1]);
}

#[test]
fn a_log_that_is_scrolled_back_stays_put_whatever_is_folded_or_filtered_out() {
    let mut app = busy_app();
    add_events(
        &mut app,
        &[("n0", 0, "red 1"), ("n0", 1, "red 2"), ("n0", 2, "red 3")],
    );
    press(&mut app, "4");
    filter(&mut app, "red");
    press(&mut app, "k3");
    add_events(
        &mut app,
        &[("n0", 3, "blue"), ("n0", 4, "red 4"), ("n1", 4, "red 4")],
    );
    press(&mut app, "4");
    assert_eq!(entries(&mut app), ["00   n0: red 1", "01   n0: red 2"]);
}

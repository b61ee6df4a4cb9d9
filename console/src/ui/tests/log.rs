//! The Log view's timeline.

use serde_json::json;

use super::{key, model, press, screen};
use crate::link::News;
use crate::ui::model::Model;
use crate::ui::update::{Message, update};

/// Each is a node, the seconds since 14:01:00, and a text.
fn tell(model: &mut Model, events: &[(&str, i64, &str)]) {
    let event = |(node, second, text): &(&str, i64, &str)| {
        let unix_ms = 50_460_000 + 1_000 * second;
        json!({ "node": node, "seq": 2, "unix_ms": unix_ms, "level": "info", "kind": "any", "text": text })
    };
    let events = serde_json::from_value(events.iter().map(event).collect()).unwrap();
    update(model, Message::News(News::Events(events)));
}

fn entries(model: &Model) -> Vec<String> {
    let shown = screen(model, 80, 24);
    let lines = shown
        .lines()
        .filter_map(|line| line.strip_prefix("│ 14:01:"));
    lines
        .map(|line| line.trim_end_matches([' ', '│']).to_owned())
        .collect()
}

fn filter(model: &mut Model, words: &str) {
    press(model, &format!("/{words}"));
    key(model, crossterm::event::KeyCode::Enter);
}

#[test]
fn what_several_nodes_see_together_is_one_line_that_a_filter_for_any_of_them_finds() {
    let mut model = model();
    press(&mut model, "4");
    tell(&mut model, &[("n1", 1, "x is up"), ("n1", 2, "x is up")]);
    tell(&mut model, &[("n0", 0, "x is up"), ("n0", 9, "x is up")]);
    tell(&mut model, &[("n2", 1, "x is up"), ("n0", 1, "y is up")]);
    let all = [
        "01   n1+2: x is up",
        "01   n0: y is up",
        "02   n1: x is up",
        "09   n0: x is up",
    ];
    assert_eq!(entries(&model), all);
    filter(&mut model, "n2");
    assert_eq!(entries(&model), all[..1]);
}

#[test]
fn a_log_that_is_scrolled_back_stays_put_whatever_is_folded_or_filtered_out() {
    let mut model = model();
    tell(
        &mut model,
        &[("n0", 0, "red 1"), ("n0", 1, "red 2"), ("n0", 2, "red 3")],
    );
    press(&mut model, "4");
    filter(&mut model, "red");
    press(&mut model, "k3");
    tell(
        &mut model,
        &[("n0", 3, "blue"), ("n0", 4, "red 4"), ("n1", 4, "red 4")],
    );
    press(&mut model, "4");
    assert_eq!(entries(&model), ["00   n0: red 1", "01   n0: red 2"]);
}

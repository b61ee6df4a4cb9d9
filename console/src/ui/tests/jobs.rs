//! The Jobs view, its questions and its form.

use crossterm::event::KeyCode;
use serde_json::{Value, json};
use zwerm_core::cluster::Role;
use zwerm_proto::command::Action;
use zwerm_proto::console::Said;
use zwerm_proto::data::{Query, Task};

use super::{actions, key, model_of, node, press, screen, show};
use crate::orders::Reach;
use crate::ui::desk::next_question;
use crate::ui::model::Model;
use crate::ui::update::{Effect, Message, update};

fn cluster_state(first_state: &str) -> Value {
    let job = |id: &str, state: &str, text: &str| {
        json!({
            "id": id, "node": "n0", "nodes": ["n0"], "state": state, "text": text,
            "kind": "shuffle", "title": "shuffle books to mixed",
        })
    };
    let mut first = job("shuffle-00000003", first_state, "running");
    first["progress"] = json!({
        "phase": "writing", "done": 620_000_000, "total": 1_000_000_000, "rate": 310_000_000, "left": 1.2,
    });
    let mut nodes = [node("n0", Vec::new()), node("n1", Vec::new())];
    nodes[0]["jobs"] = json!([
        job(
            "convert-00000001",
            "failed",
            "a.jsonl, line 7, column 3: expected a value"
        ),
        job("verify-00000002", "queued", "waiting for its turn"),
        first,
    ]);
    json!({ "cluster": "lab", "via": "n0", "nodes": nodes })
}

fn asked(model: &mut Model) -> Option<Query> {
    match super::order_of(next_question(model)?).action {
        Action::AskData { query } => Some(query),
        other => panic!("{other}"),
    }
}

fn reply(model: &mut Model, answer: Value) {
    let answer = serde_json::from_value(answer).unwrap();
    update(model, Message::Replied(Ok(Some(Said::Data { answer }))));
    update(model, Message::Replied(Ok(None)));
}

fn answer_all(model: &mut Model) -> usize {
    let answer = |query| match query {
        Query::Datasets => json!({ "type": "datasets", "is_whole": true, "datasets": [
            { "path": "books", "files": 2, "records": 480_000, "payload_bytes": 1_000_000_000 },
            { "path": "old", "trouble": "it has the legacy layout" },
        ] }),
        Query::Info { .. } => json!({
            "type": "info", "records": 480_000, "payload_bytes": 1_000_000_000, "blocks": 60, "serializer": "pickle",
            "files": [{ "name": "data", "records": 480_000 }, { "name": "extra", "records": 90, "masked": true }],
        }),
        _ => json!({ "type": "text", "text": "{\"text\": \"Call me\"}\n\"\u{1b}[2J数据\"\n" }),
    };
    std::iter::from_fn(|| asked(model).map(|query| reply(model, answer(query)))).count()
}

fn model() -> Model {
    let mut model = model_of(cluster_state("running"), "");
    assert_eq!(asked(&mut model), None);
    press(&mut model, "8");
    assert_eq!(answer_all(&mut model), 3);
    model
}

#[test]
fn jobs_datasets_and_the_form_fit_any_screen() {
    let mut model = model();
    insta::assert_snapshot!("jobs", screen(&model, 80, 24));
    for keys in ["", "s"] {
        press(&mut model, keys);
        for (width, height) in (0..50).flat_map(|width| (0..26).map(move |h| (width, h))) {
            assert!(!screen(&model, width, height).contains('\x1b'));
        }
    }
    insta::assert_snapshot!("form", screen(&model, 80, 24));
}

#[test]
fn keys_cancel_and_mask_what_is_selected() {
    let mut model = model();
    assert_eq!(press(&mut model, "mjc"), Effect::None);
    assert_eq!(
        actions(press(&mut model, "y")),
        ["cancel job verify-00000002"]
    );
    for _ in 0..2 {
        key(&mut model, KeyCode::Enter);
    }
    assert_eq!(
        actions(press(&mut model, "ju")),
        ["unmask extra in books as job unmask-00000001"]
    );
    assert_eq!(press(&mut model, "cy"), Effect::None);
}

#[test]
fn a_node_is_asked_again_when_a_job_ends_and_says_what_it_waits_for() {
    let mut model = model();
    show(&mut model, cluster_state("running"));
    assert_eq!(answer_all(&mut model), 0);
    show(&mut model, cluster_state("done"));
    assert_eq!(
        (asked(&mut model), asked(&mut model)),
        (Some(Query::Datasets), None)
    );
    let text = "/mnt/nfs".to_owned();
    update(
        &mut model,
        Message::Replied(Ok(Some(Said::Waiting { text }))),
    );
    assert!(screen(&model, 80, 24).contains("Waiting for /mnt/nfs."));
    press(&mut model, "n");
    assert_eq!(next_question(&mut model).unwrap().node.as_str(), "n1");
    model.reach = Reach::Role(Role::Viewer);
    press(&mut model, "r");
    assert_eq!(asked(&mut model), None);
    assert!(screen(&model, 80, 24).contains("denied"));
}

#[test]
fn the_form_completes_paths_and_takes_the_shells_options() {
    let mut model = model();
    press(&mut model, "s/q");
    key(&mut model, KeyCode::Tab);
    let prefix = "books/q".to_owned();
    assert_eq!(asked(&mut model), Some(Query::Paths { prefix }));
    reply(
        &mut model,
        json!({ "type": "paths", "paths": ["books/q 1/", "books/q 2/"] }),
    );
    assert!(screen(&model, 80, 24).contains("q 1/  q 2/"));
    press(&mut model, "1");
    for _ in 0..3 {
        key(&mut model, KeyCode::Down);
    }
    press(&mut model, "--seed 7x");
    assert_eq!(key(&mut model, KeyCode::Enter), Effect::None);
    assert!(screen(&model, 80, 24).contains("invalid value '7x'"));
    key(&mut model, KeyCode::Backspace);
    let Effect::Send(orders) = key(&mut model, KeyCode::Enter) else {
        panic!("nothing was sent");
    };
    let Action::Data(job) = &orders[0].action else {
        panic!("{orders:?}")
    };
    assert_eq!(job.task.to_string(), "shuffle books/q 1 to books-shuffled");
    assert!(matches!(&job.task, Task::Shuffle(job) if job.seed == Some(7)));

    press(&mut model, "s");
    for _ in 0..2 {
        key(&mut model, KeyCode::Up);
    }
    press(&mut model, " --dry-run");
    assert_eq!(key(&mut model, KeyCode::Enter), Effect::None);
    assert!(matches!(asked(&mut model), Some(Query::DryRun { .. })));
}

//! Tests of the Jobs view, its queries and its form.

use crossterm::event::KeyCode;
use serde_json::{Value, json};
use zwerm_core::cluster::Role;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::data::{Query, Task};

use crate::operation::Permission;
use crate::ui::app::{App, Effect};
use crate::ui::testing::{
    app_of, key, node, opened_stream, press, reply, screen, sent, set_cluster_state,
};

fn cluster_with_jobs(first_state: &str) -> Value {
    let job = |id: &str, state: &str, text: &str| {
        json!({
            "id": id, "node": "n0", "nodes": ["n0"], "state": state, "text": text,
            "kind": "shuffle", "title": "shuffle books to mixed",
        })
    };
    let mut first = job("shuffle-00000003", first_state, "running");
    first["progress"] = json!({
        "phase": "writing", "done": 620_000_000, "total": 1_000_000_000, "rate": 310_000_000,
        "left": 1.2,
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

/// The query that the view sends now, if any.
fn asked(app: &mut App) -> Option<Query> {
    match opened_stream(app)?.action() {
        Some(Action::AskData { query }) => Some(query.clone()),
        other => panic!("{other:?}"),
    }
}

fn answer_with(app: &mut App, answer: Value) {
    let answer = serde_json::from_value(answer).unwrap();
    reply(app, Ok(Some(ReplyPart::Data { answer })));
    reply(app, Ok(None));
}

/// Answers queries until the view has no more, and returns how many there were.
fn answer_all(app: &mut App) -> usize {
    let answer = |query| match query {
        Query::Datasets => json!({ "type": "datasets", "is_whole": true, "datasets": [
            { "path": "books", "files": 2, "records": 480_000, "payload_bytes": 1_000_000_000 },
            { "path": "old", "trouble": "it has the legacy layout" },
        ] }),
        Query::Info { .. } => json!({
            "type": "info", "records": 480_000, "payload_bytes": 1_000_000_000, "blocks": 60,
            "serializer": "pickle",
            "files": [
                { "name": "data", "records": 480_000 },
                { "name": "extra", "records": 90, "masked": true },
            ],
        }),
        _ => json!({ "type": "text", "text": "{\"text\": \"Call me\"}\n\"\u{1b}[2J数据\"\n" }),
    };
    std::iter::from_fn(|| asked(app).map(|query| answer_with(app, answer(query)))).count()
}

fn jobs_app() -> App {
    let mut app = app_of(cluster_with_jobs("running"), "");
    assert_eq!(asked(&mut app), None);
    press(&mut app, "8");
    assert_eq!(answer_all(&mut app), 3);
    app
}

#[test]
fn jobs_datasets_and_the_form_fit_any_screen() {
    let mut app = jobs_app();
    insta::assert_snapshot!("jobs", screen(&mut app, 80, 24));
    for keys in ["", "s"] {
        press(&mut app, keys);
        for (width, height) in (0..50).flat_map(|width| (0..26).map(move |h| (width, h))) {
            assert!(!screen(&mut app, width, height).contains('\x1b'));
        }
    }
    insta::assert_snapshot!("form", screen(&mut app, 80, 24));
}

#[test]
fn keys_cancel_and_mask_what_is_selected() {
    let mut app = jobs_app();
    assert_eq!(press(&mut app, "mjc"), Effect::None);
    assert_eq!(sent(press(&mut app, "y")), ["cancel job verify-00000002"]);
    for _ in 0..2 {
        key(&mut app, KeyCode::Enter);
    }
    let [unmask] = &sent(press(&mut app, "ju"))[..] else {
        panic!("not one request");
    };
    assert!(unmask.starts_with("unmask extra in books as job unmask-"));
    assert_eq!(press(&mut app, "cy"), Effect::None);
}

#[test]
fn a_node_is_asked_again_when_a_job_ends_and_says_what_it_waits_for() {
    let mut app = jobs_app();
    set_cluster_state(&mut app, cluster_with_jobs("running"));
    assert_eq!(answer_all(&mut app), 0);
    set_cluster_state(&mut app, cluster_with_jobs("done"));
    assert_eq!(
        (asked(&mut app), asked(&mut app)),
        (Some(Query::Datasets), None)
    );
    let text = "/mnt/nfs".to_owned();
    reply(&mut app, Ok(Some(ReplyPart::Waiting { text })));
    assert!(screen(&mut app, 80, 24).contains("Waiting for /mnt/nfs."));
    press(&mut app, "n");
    assert_eq!(opened_stream(&mut app).unwrap().node.as_str(), "n1");
    app.shared.permission = Permission::Role(Role::Viewer);
    press(&mut app, "r");
    assert_eq!(asked(&mut app), None);
    assert!(screen(&mut app, 80, 24).contains("denied"));
}

#[test]
fn the_form_completes_paths_and_takes_the_shells_options() {
    let mut app = jobs_app();
    press(&mut app, "s/q");
    key(&mut app, KeyCode::Tab);
    let prefix = "books/q".to_owned();
    assert_eq!(asked(&mut app), Some(Query::Paths { prefix }));
    answer_with(
        &mut app,
        json!({ "type": "paths", "paths": ["books/q 1/", "books/q 2/"] }),
    );
    assert!(screen(&mut app, 80, 24).contains("q 1/  q 2/"));
    press(&mut app, "1");
    for _ in 0..3 {
        key(&mut app, KeyCode::Down);
    }
    press(&mut app, "--seed 7x");
    assert_eq!(key(&mut app, KeyCode::Enter), Effect::None);
    assert!(screen(&mut app, 80, 24).contains("invalid value '7x'"));
    key(&mut app, KeyCode::Backspace);
    let Effect::Send(requests) = key(&mut app, KeyCode::Enter) else {
        panic!("nothing was sent");
    };
    let Action::Data(job) = &requests[0].action else {
        panic!("{requests:?}")
    };
    assert_eq!(job.task.to_string(), "shuffle books/q 1 to books-shuffled");
    assert!(matches!(&job.task, Task::Shuffle(job) if job.seed == Some(7)));

    press(&mut app, "s");
    for _ in 0..2 {
        key(&mut app, KeyCode::Up);
    }
    press(&mut app, " --dry-run");
    assert_eq!(key(&mut app, KeyCode::Enter), Effect::None);
    assert!(matches!(asked(&mut app), Some(Query::DryRun { .. })));
}

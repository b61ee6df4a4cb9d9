//! Tests of what works alike in every view: the prompt, filters, navigation, commands, and any size
//! or text.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::json;
use unicode_width::UnicodeWidthStr;
use zwerm_core::cluster::{Duration, Role};
use zwerm_core::diagnosis::FindingKind;
use zwerm_proto::FailureKind;
use zwerm_proto::console::ReplyPart;

use super::{App, Effect, Message};
use crate::client::Incoming;
use crate::operation::Permission;
use crate::theme::{Palette, Theme};
use crate::ui::prompt::CommandEvent;
use crate::ui::testing::{
    app_of, busy_app, busy_cluster, key, measured_cluster, node, press, reply, screen, sent,
    set_cluster_state, training_cluster,
};

/// Each snapshot's name, and the keys that lead to it.
const SCREENS: [(&str, &str); 6] = [
    ("overview", "1"),
    ("steps", "2"),
    ("nodes", "3jjj"),
    ("log", "4"),
    ("confirm", "jc"),
    ("help", "?"),
];

#[test]
fn screens_at_80_by_24() {
    for (name, keys) in SCREENS {
        let mut app = busy_app();
        press(&mut app, keys);
        insta::assert_snapshot!(name, screen(&mut app, 80, 24));
    }
}

#[test]
fn a_lost_agent_leaves_the_cluster_state_with_its_age() {
    let mut app = app_of(
        json!({ "cluster": "lab", "via": "n0", "nodes": [node("n0", Vec::new())] }),
        "n3 is down",
    );
    app.shared.theme = Theme {
        palette: Palette::None,
        unicode: false,
    };
    app.receive(Incoming::Lost(
        FailureKind::Unreachable.because("lost the agent of n0"),
    ));
    app.update(Message::Time {
        now: Duration::from_secs(12),
        clock: "14:02:23".to_owned(),
    });
    insta::assert_snapshot!("lost_in_ascii", screen(&mut app, 80, 24));
    assert!(screen(&mut app, 80, 24).is_ascii());
    assert_eq!(press(&mut app, "p"), Effect::None);
}

#[test]
fn t_triggers_the_only_waiting_run_whatever_is_selected() {
    assert_eq!(
        sent(press(&mut busy_app(), "t")),
        ["trigger step n0:1:4", "trigger step n1:1:4"]
    );
}

#[test]
fn a_cancel_defaults_to_no_and_keeps_the_targets_that_it_showed() {
    let mut app = busy_app();
    assert_eq!(press(&mut app, "2cn"), Effect::None);
    assert_eq!(press(&mut app, "yjc"), Effect::None);
    set_cluster_state(
        &mut app,
        serde_json::from_str(
            &busy_cluster("vision")
                .to_string()
                .replace("n1:1:3", "n1:1:99"),
        )
        .unwrap(),
    );
    assert_eq!(sent(press(&mut app, "y")), ["cancel step n1:1:3"]);
}

#[test]
fn the_selection_stays_on_its_row_when_others_come_and_go() {
    let mut app = busy_app();
    key(&mut app, KeyCode::End);
    press(&mut app, "k");
    set_cluster_state(&mut app, busy_cluster("aardvark"));
    assert_eq!(
        sent(press(&mut app, "a")),
        [
            "ask member n0:1:104 to average",
            "ask member n1:1:104 to average"
        ]
    );
}

#[test]
fn a_step_that_keeps_failing_is_a_finding_with_its_cause() {
    let mut cluster_state = busy_cluster("vision");
    let step = &mut cluster_state["nodes"][0]["averaging"]["members"][0]["step"];
    step["retries"] = json!(9);
    step["last_fault"] = json!({ "kind": "transfer", "member": "n1", "text": "the lane failed" });
    let shown = screen(&mut app_of(cluster_state, ""), 80, 24);
    assert!(
        shown.contains("run gpt has failed 9 attempts in 41s: the lane failed"),
        "{shown}"
    );
}

#[test]
fn a_viewer_who_presses_t_is_told_that_it_is_denied() {
    let mut app = busy_app();
    app.shared.permission = Permission::Role(Role::Viewer);
    assert_eq!(press(&mut app, "t"), Effect::None);
    assert!(
        screen(&mut app, 80, 24).contains("denied")
            && !screen(&mut app, 80, 24).contains("Press t")
    );
}

fn shown_title(app: &App) -> &'static str {
    app.tabs.shown().view.title()
}

fn typed(app: &App) -> &str {
    app.prompt.input.as_ref().unwrap().value()
}

#[test]
fn the_prompt_completes_commands_options_and_names() {
    let cases = [
        ("st", "st"),
        ("node dr", "node drain "),
        ("node drain n3", "node drain n3 "),
        ("step cancel --r", "step cancel --r"),
        ("step cancel --run v", "step cancel --run vision "),
        ("zwerm step trigger n0:1:4", "zwerm step trigger n0:1:4 "),
        ("heat --part tr", "heat --part transfer "),
        ("allreduce --nodes n0,", "allreduce --nodes n0,n"),
    ];
    for (begun, completed) in cases {
        let mut app = busy_app();
        press(&mut app, &format!(":{begun}"));
        key(&mut app, KeyCode::Tab);
        assert_eq!(typed(&app), completed);
    }
}

#[test]
fn the_prompt_runs_a_line_passes_on_its_question_and_recalls_it_without_secrets() {
    let mut app = busy_app();
    press(&mut app, ":step cancel --run 'a b'");
    let words = ["step", "cancel", "--run", "a b"].map(str::to_owned);
    assert_eq!(
        key(&mut app, KeyCode::Enter),
        Effect::RunCommand(words.into())
    );
    app.update(Message::Command(CommandEvent::Asked(
        "This will cancel.".to_owned(),
    )));
    assert!(screen(&mut app, 80, 24).contains("This will cancel."));
    assert_eq!(key(&mut app, KeyCode::Enter), Effect::AnswerCommand(false));
    let token = format!("zwerm1-{}", "A".repeat(200));
    for secret in ["join secret", &format!("revoke {token}")] {
        press(&mut app, &format!(":cluster {secret}"));
        key(&mut app, KeyCode::Enter);
    }
    press(&mut app, ":");
    key(&mut app, KeyCode::Up);
    assert_eq!(typed(&app), "step cancel --run 'a b'");
}

#[test]
fn a_finding_opens_offers_its_remedy_and_leads_to_its_place() {
    let mut app = busy_app();
    press(&mut app, "jj");
    key(&mut app, KeyCode::Enter);
    insta::assert_snapshot!("finding", screen(&mut app, 80, 24));
    press(&mut app, "x");
    assert_eq!(typed(&app), "members --run vision");
    let mut trail = Vec::new();
    key(&mut app, KeyCode::Esc);
    for code in [[KeyCode::Enter; 4], [KeyCode::Esc; 4]].concat() {
        key(&mut app, code);
        trail.push(shown_title(&app));
    }
    assert_eq!(
        trail.join(" "),
        "Overview Steps Nodes Log Nodes Steps Overview Overview"
    );
    press(&mut app, "3");
    assert!(screen(&mut app, 80, 24).contains("┌ n2 ─"));
}

#[test]
fn each_kind_of_finding_leads_to_the_view_that_shows_its_cause() {
    let cases = [
        (FindingKind::SlowLink, true, "Heat"),
        (FindingKind::RunStalled, true, "Heat"),
        (FindingKind::GraphSplit, true, "Graph"),
        (FindingKind::BlocksMissing, false, "Serving"),
        (FindingKind::StoreWait, false, "Stores"),
        (FindingKind::JobStalled, false, "Jobs"),
        (FindingKind::TrainerGone, true, "Log"),
        (FindingKind::AwaitingTrigger, true, "Steps"),
        (FindingKind::NodeDown, false, "Nodes"),
    ];
    for (kind, has_run, title) in cases {
        let mut app = busy_app();
        let finding = &mut app.shared.findings[0];
        finding.kind = kind;
        finding.run = has_run.then(|| "gpt".parse().unwrap());
        press(&mut app, "\n\n");
        assert_eq!(shown_title(&app), title, "{kind:?}");
    }
}

#[test]
fn rows_are_filtered_and_sorted_and_a_key_hits_only_what_is_shown() {
    let mut app = busy_app();
    let names = |app: &mut App| -> String {
        let shown = screen(app, 80, 24);
        let rows = shown.lines().filter_map(|line| line.strip_prefix("│ n"));
        rows.map(|row| format!("n{}", &row[..1])).collect()
    };
    press(&mut app, "3O");
    assert_eq!(names(&mut app), "n3n2n1n0");
    press(&mut app, "/UP !n2");
    key(&mut app, KeyCode::Enter);
    assert_eq!(names(&mut app), "n1n0");
    assert!(screen(&mut app, 80, 24).contains("/UP !n2; by NODE, falling"));
    assert_eq!(sent(press(&mut app, "kdy")), ["drain node n1"]);
    key(&mut app, KeyCode::Esc);
    assert_eq!(names(&mut app), "n3n2n1n0");
    assert_eq!(shown_title(&app), "Nodes");
}

#[test]
fn no_request_is_sent_by_a_paste_a_late_escape_or_a_read_only_console() {
    let mut app = busy_app();
    assert_eq!(app.update(Message::Paste("2cyt".to_owned())), Effect::None);
    assert_eq!(shown_title(&app), "Overview");
    press(&mut app, "2c");
    let late = KeyEvent::new(KeyCode::Char('y'), KeyModifiers::ALT);
    assert_eq!(app.update(Message::Key(late)), Effect::None);
    app.shared.permission = Permission::ReadOnly;
    for keys in ["t", "2cy", "1a", "p", "3dy", "0p"] {
        assert_eq!(press(&mut app, keys), Effect::None, "{keys}");
    }
}

#[test]
fn without_colour_no_cell_has_any() {
    let mut app = app_of(measured_cluster(4), "");
    app.shared.theme.palette = Palette::None;
    let backend = ratatui::backend::TestBackend::new(80, 24);
    let mut terminal = ratatui::Terminal::new(backend).unwrap();
    for tab in 0..app.tabs.all.len() {
        app.tabs.switch_to(tab);
        let frame = terminal.draw(|frame| app.draw(frame)).unwrap();
        let plain = (ratatui::style::Color::Reset, ratatui::style::Color::Reset);
        assert!(
            frame
                .buffer
                .content
                .iter()
                .all(|cell| (cell.fg, cell.bg) == plain),
            "{tab:?}"
        );
    }
}

#[test]
fn every_view_keeps_hostile_text_as_text_at_every_size() {
    let hostile = format!("\x1b[2J\x07\r\n\u{202e}{}", "长".repeat(900));
    let mut odd = busy_cluster(&"数据".repeat(20));
    odd["cluster"] = json!(hostile);
    odd["nodes"][3]["reason"] = json!(hostile);
    odd["nodes"][0]["summary"]["host"] = json!(hostile);
    odd["nodes"][0]["summary"]["readings"]["gpus"]["devices"][0]["name"] = json!(hostile);
    let nobody = json!({ "cluster": "lab", "via": "n0", "nodes": [] });
    let every = [
        "1", "2", "3", "4", "5", "6", "7", "8", "9", "0", "?", "2c", "3d", "1\n", "3\n", ":why\n",
        ":s\t", "s",
    ];
    let cases = [
        (odd, &every[..]),
        (nobody, &every[..10]),
        (measured_cluster(40), &["0", "0m", "0mm", "0mmm"]),
        (training_cluster(), &["1", "5"]),
    ];
    for (cluster_state, keys) in cases
        .iter()
        .flat_map(|(state, all)| all.iter().map(move |keys| (state, keys)))
    {
        let mut app = app_of(cluster_state.clone(), &hostile);
        press(&mut app, keys);
        app.poll_streams();
        let lines = json!([{ "unix_ms": i64::MAX, "level": "error", "text": hostile }]);
        let lines = serde_json::from_value(lines).unwrap();
        reply(&mut app, Ok(Some(ReplyPart::Log { lines, skipped: 3 })));
        app.update(Message::Command(CommandEvent::Printed(
            hostile.clone().into(),
        )));
        for width in (0..24).chain([41, 79, 80, 250]) {
            for height in (0..16).chain([24, 90]) {
                let shown = screen(&mut app, width, height);
                assert!(
                    !shown.contains(['\x1b', '\x07', '\r', '\u{202e}']),
                    "{keys:?}"
                );
                assert!(
                    shown.lines().all(|line| line.width() <= width.into()),
                    "{shown}"
                );
            }
        }
    }
}

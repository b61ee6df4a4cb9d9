//! What works alike in every view: the prompt, filters, going in and back, and any size or text.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::json;
use unicode_width::UnicodeWidthStr;
use zwerm_proto::console::Said;

use super::{
    actions, cluster_state, heat, key, model, model_of, press, screen, training_cluster_state,
};
use crate::orders::Reach;
use crate::ui::model::{Model, Tab};
use crate::ui::prompt::Printed;
use crate::ui::theme::Palette;
use crate::ui::update::{Effect, Message, update};
use crate::ui::{tail, views};

fn typed(model: &Model) -> &str {
    model.prompt.input.as_ref().unwrap().value()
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
        let mut model = model();
        press(&mut model, &format!(":{begun}"));
        key(&mut model, KeyCode::Tab);
        assert_eq!(typed(&model), completed);
    }
}

#[test]
fn the_prompt_runs_a_line_passes_on_its_question_and_recalls_it_without_secrets() {
    let mut model = model();
    press(&mut model, ":step cancel --run 'a b'");
    let words = ["step", "cancel", "--run", "a b"].map(str::to_owned);
    assert_eq!(key(&mut model, KeyCode::Enter), Effect::Run(words.into()));
    update(
        &mut model,
        Message::Printed(Printed::Question("This will cancel.".to_owned())),
    );
    assert!(screen(&model, 80, 24).contains("This will cancel."));
    assert_eq!(key(&mut model, KeyCode::Enter), Effect::Answer(false));
    let token = format!("zwerm1-{}", "A".repeat(200));
    for secret in ["join secret", &format!("revoke {token}")] {
        press(&mut model, &format!(":cluster {secret}"));
        key(&mut model, KeyCode::Enter);
    }
    press(&mut model, ":");
    key(&mut model, KeyCode::Up);
    assert_eq!(typed(&model), "step cancel --run 'a b'");
}

#[test]
fn a_finding_opens_offers_its_remedy_and_leads_to_its_place() {
    let mut model = model();
    press(&mut model, "jj");
    key(&mut model, KeyCode::Enter);
    insta::assert_snapshot!("finding", screen(&model, 80, 24));
    press(&mut model, "x");
    assert_eq!(typed(&model), "members --run vision");
    let mut trail = Vec::new();
    key(&mut model, KeyCode::Esc);
    for code in [[KeyCode::Enter; 4], [KeyCode::Esc; 4]].concat() {
        key(&mut model, code);
        trail.push(format!("{:?}", model.tab));
    }
    assert_eq!(
        trail.join(" "),
        "Overview Steps Nodes Log Nodes Steps Overview Overview"
    );
    assert_eq!(model.node.unwrap().as_str(), "n2");
}

#[test]
fn rows_are_filtered_and_sorted_and_a_key_hits_only_what_is_shown() {
    let mut model = model();
    let names = |model: &Model| {
        let nodes = views::nodes(model, model.cluster_state.as_ref().unwrap());
        nodes.iter().map(|n| n.name.as_str()).collect::<String>()
    };
    press(&mut model, "3O");
    assert_eq!(names(&model), "n3n2n1n0");
    press(&mut model, "/UP !n2");
    key(&mut model, KeyCode::Enter);
    assert_eq!(names(&model), "n1n0");
    assert!(screen(&model, 80, 24).contains("/UP !n2; by NODE, falling"));
    assert_eq!(actions(press(&mut model, "kdy")), ["drain node n1"]);
    key(&mut model, KeyCode::Esc);
    assert_eq!((names(&model).len(), model.tab), (8, Tab::Nodes));
}

#[test]
fn neither_a_paste_nor_a_late_escape_nor_a_read_only_console_commands() {
    let mut model = model();
    assert_eq!(
        update(&mut model, Message::Paste("2cyt".to_owned())),
        Effect::None
    );
    assert_eq!(model.tab, Tab::Overview);
    press(&mut model, "2c");
    let late = KeyEvent::new(KeyCode::Char('y'), KeyModifiers::ALT);
    assert_eq!(update(&mut model, Message::Key(late)), Effect::None);
    model.reach = Reach::ReadOnly;
    for keys in ["t", "2cy", "1a", "p", "3dy", "0p"] {
        assert_eq!(press(&mut model, keys), Effect::None, "{keys}");
    }
}

#[test]
fn without_colour_no_cell_has_any() {
    let mut model = model_of(heat::cluster_state(4), "");
    model.theme.palette = Palette::None;
    let backend = ratatui::backend::TestBackend::new(80, 24);
    let mut terminal = ratatui::Terminal::new(backend).unwrap();
    for tab in Tab::ALL {
        model.switch(tab);
        let frame = terminal.draw(|frame| views::draw(frame, &model)).unwrap();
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
    let mut odd = cluster_state(&"数据".repeat(20));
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
        (heat::cluster_state(40), &["0", "0m", "0mm", "0mmm"]),
        (training_cluster_state(), &["1", "5"]),
    ];
    for (cluster_state, keys) in cases
        .iter()
        .flat_map(|(p, all)| all.iter().map(move |k| (p, k)))
    {
        let mut model = model_of(cluster_state.clone(), &hostile);
        for letter in keys.chars() {
            let special = [('\n', KeyCode::Enter), ('\t', KeyCode::Tab)].into_iter();
            let mut codes = special.filter_map(|(own, code)| (own == letter).then_some(code));
            key(&mut model, codes.next().unwrap_or(KeyCode::Char(letter)));
        }
        tail::next_question(&mut model);
        let lines = json!([{ "unix_ms": i64::MAX, "level": "error", "text": hostile }]);
        let (lines, skipped) = (serde_json::from_value(lines).unwrap(), 3);
        update(
            &mut model,
            Message::Logged(Ok(Some(Said::Log { lines, skipped }))),
        );
        update(
            &mut model,
            Message::Printed(Printed::Bytes(hostile.clone().into())),
        );
        for width in (0..24).chain([41, 79, 80, 250]) {
            for height in (0..16).chain([24, 90]) {
                let shown = screen(&model, width, height);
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

//! Tests of the Serving view and its prompt.

use crossterm::event::KeyCode;
use serde_json::{Value, json};
use zwerm_core::cluster::Duration;
use zwerm_core::serving::{Blocks, Hop, Precision, Request, Server, ServerState, Shape};
use zwerm_proto::FailureKind;
use zwerm_proto::command::Action;
use zwerm_proto::console::ReplyPart;
use zwerm_proto::serving::{Finish, Prompt, Token};

use crate::theme::{Palette, Theme};
use crate::ui::app::{App, Effect};
use crate::ui::testing::{app_of, key, node, opened_stream, press, reply, screen, sent};

fn server(index: usize, span: Blocks, blocks: usize, throughput: f64) -> Server {
    let id = format!("n{index}:1:1").parse().unwrap();
    let mut server = Server::new(id, "acme/chat".parse().unwrap(), Precision::Bf16);
    server.shape = Some(Shape {
        family: "llama".to_owned(),
        blocks,
        hidden: 4_096,
        context: 8_192,
    });
    server.state = ServerState::Online;
    server.span = Some(span);
    server.target = Some(span);
    server.length = span.len();
    server.room = span.len();
    server.speed.compute = throughput * span.len() as f64;
    server.rate = 31.0;
    server.cache_used = 1 << 28;
    server.cache_total = 1 << 31;
    server.reason = "it joined".to_owned();
    server
}

fn servers() -> Vec<Server> {
    let spans = [(0, 200.0), (10, 60.0), (20, 120.0), (20, 90.0)].into_iter();
    let one = |(index, (start, speed))| server(index, Blocks::at(start, 10), 30, speed);
    spans.enumerate().map(one).collect()
}

/// One request has passed the first three servers.
fn serving(servers: &[Server], down: Option<usize>) -> App {
    let hop = |server: &Server| Hop {
        server: server.id.clone(),
        label: server.label(),
        blocks: server.span.unwrap(),
        seconds: Some(Duration::from(1.0 / server.throughput())),
    };
    let request = Request {
        prompt_tokens: 40,
        tokens: 112,
        rate: Some(31.0),
        route: servers.iter().take(3).map(hop).collect(),
        ..Request::new("n0:1:7".parse().unwrap(), servers[0].model.clone())
    };
    let holder = |server: &Server| {
        let mut node = node(server.node().as_str(), Vec::new());
        node["serving"] = json!({ "servers": [server] });
        node
    };
    let mut nodes: Vec<Value> = servers.iter().map(holder).collect();
    nodes[0]["serving"]["requests"] = json!([request]);
    nodes[0]["serving"]["rates"] = json!({ "acme/chat": 31.0 });
    if let Some(index) = down {
        nodes[index]["state"] = json!("down");
    }
    let mut app = app_of(json!({ "cluster": "lab", "via": "n0", "nodes": nodes }), "");
    press(&mut app, "7");
    app
}

fn send_token(app: &mut App, text: &str, finish: Option<Finish>) {
    let token = Token {
        id: 1,
        text: text.to_owned(),
        finish,
        logprobs: Vec::new(),
    };
    let part = ReplyPart::Token {
        token,
        route: Vec::new(),
        prompt_tokens: 1,
    };
    reply(app, Ok(Some(part)));
}

#[test]
fn the_heatmap_marks_the_bottleneck() {
    insta::assert_snapshot!("whole", screen(&mut serving(&servers(), None), 80, 24));
}

#[test]
fn a_hole_and_the_move_that_closes_it_read_without_colour() {
    let mut servers = servers();
    servers[3].state = ServerState::Moving;
    servers[3].target = Some(Blocks::at(10, 10));
    let mut app = serving(&servers, Some(1));
    app.shared.theme = Theme {
        palette: Palette::None,
        unicode: false,
    };
    let shown = screen(&mut app, 80, 24);
    assert!(shown.is_ascii());
    insta::assert_snapshot!("hole_in_ascii", shown);
}

#[test]
fn many_servers_scroll_and_a_hole_of_one_block_still_shows() {
    let span = |index: usize| Blocks::at(index % 21 * 6, if index % 21 == 9 { 5 } else { 6 });
    let one = |index| server(index, span(index), 126, 10.0 + index as f64);
    let mut app = serving(&(0..200).map(one).collect::<Vec<_>>(), None);
    press(&mut app, &"j".repeat(90));
    insta::assert_snapshot!("many", screen(&mut app, 80, 24));
}

#[test]
fn a_prompt_takes_every_key_and_its_answer_stays_text_at_every_size() {
    let mut app = serving(&servers(), None);
    assert_eq!(sent(press(&mut app, "r")), ["rebalance acme/chat"]);
    assert_eq!(press(&mut app, "gq? 1 数据"), Effect::None);
    key(&mut app, KeyCode::Enter);
    let request = opened_stream(&mut app).unwrap();
    let Some(Action::Generate(generation)) = request.action() else {
        panic!("{request:?}");
    };
    assert_eq!(*generation.prompt, Prompt::Plain("q? 1 数据".to_owned()));

    send_token(&mut app, "\x1b[2J\x07\rParis", None);
    assert!(screen(&mut app, 80, 24).contains("Paris"));
    send_token(&mut app, &"长".repeat(900), Some(Finish::Length));
    reply(&mut app, Ok(None));
    assert!(screen(&mut app, 80, 24).contains("(cut off at the token limit)"));
    let lost = FailureKind::Failed.because("no server has blocks 10:20");
    reply(&mut app, Err(lost));
    assert!(screen(&mut app, 80, 24).contains("error: no server has blocks 10:20"));
    for keys in ["", "g"] {
        press(&mut app, keys);
        for (width, height) in (0..50).flat_map(|width| (0..20).map(move |h| (width, h))) {
            assert!(!screen(&mut app, width, height).contains(['\x1b', '\x07', '\r']));
        }
    }
}

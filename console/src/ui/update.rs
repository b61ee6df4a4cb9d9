//! How the model changes with each key and each piece of news.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use zwerm_core::cluster::{Span, clean, count, list};
use zwerm_core::diagnosis::{Picture, diagnose};
use zwerm_proto::command::{ServeDeed, Source};
use zwerm_proto::serving::Said;
use zwerm_proto::store::StoreDeed;
use zwerm_proto::{Failure, FailureKind};

use super::desk;
use super::model::{Drawn, Model, Notice, Overlay, Tab};
use super::talk::{self, State};
use super::theme::Tone;
use crate::graph_facts::Facts;
use crate::link::News;
use crate::orders::{Operation, Order, Selection};
use crate::show;

/// The most events that are kept. The oldest go first.
const MAX_EVENTS: usize = 5_000;
const NOTICE_LIFE: Span = Span::secs(6);
const PAGE: isize = 10;
/// A changing graph that is larger keeps the facts of an earlier round, which are much the same.
const QUICK_FACTS: usize = 128;
const PROBE_BYTES: u64 = 16_000_000;

/// Of a streamed answer. With none, that has ended.
pub type Part = Result<Option<Said>, Failure>;

pub enum Message {
    Time {
        now: Span,
        clock: String,
    },
    Key(KeyEvent),
    News(News),
    Unsent(Failure),
    /// To the prompt.
    Said(Part),
    /// To the question about data.
    Replied(Part),
    HangUp,
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    None,
    Send(Vec<Order>),
    /// Starts an answer, with its node's addresses, in place of any that is under way.
    Ask(Box<Order>, Vec<String>),
    Hush,
    Quit,
    Fail(Failure),
}

pub fn update(model: &mut Model, message: Message) -> Effect {
    match message {
        Message::Time { now, clock } => {
            (model.now, model.clock) = (now, clock);
            model.notice.take_if(|notice| now - notice.at > NOTICE_LIFE);
        }
        Message::Key(key) => return press(model, key),
        Message::Said(part) => talk::hear(&mut model.talk, part),
        Message::Replied(part) => desk::hear(model, part),
        Message::HangUp => return Effect::Quit,
        Message::News(News::Picture(picture)) => take_picture(model, picture),
        Message::News(News::Events(events)) => {
            model.log_back += if model.log_back > 0 { events.len() } else { 0 };
            model.events.extend(events);
            model
                .events
                .make_contiguous()
                .sort_by_key(|event| event.unix_ms);
            model
                .events
                .drain(..model.events.len().saturating_sub(MAX_EVENTS));
        }
        // One failure is not hidden by the successes that arrive with it.
        Message::News(News::Result(_, Ok(text))) => {
            if model
                .notice
                .as_ref()
                .is_none_or(|notice| notice.tone != Tone::Bad)
            {
                tell(model, Tone::Good, &text);
            }
        }
        Message::News(News::Result(_, Err(failure))) | Message::Unsent(failure) => {
            tell(model, Tone::Bad, &failure.message);
        }
        Message::News(News::Lost(failure))
            if failure.kind == FailureKind::Denied && model.picture.is_none() =>
        {
            return Effect::Fail(failure);
        }
        Message::News(News::Lost(failure)) => model.lost = Some(clean(&failure.message)),
    }
    Effect::None
}

fn take_picture(model: &mut Model, picture: Picture) {
    model.findings = diagnose(&picture);
    (model.picture, model.picture_at, model.lost) = (Some(picture), model.now, None);
    for tab in Tab::ALL {
        select(model, tab, 0);
    }
}

pub fn tell(model: &mut Model, tone: Tone, text: &str) {
    model.notice = Some(Notice {
        text: clean(text),
        tone,
        at: model.now,
    });
}

fn press(model: &mut Model, key: KeyEvent) -> Effect {
    match (key.modifiers.contains(KeyModifiers::CONTROL), key.code) {
        (true, KeyCode::Char('c')) => return Effect::Quit,
        _ if model.talk.is_typing => return talk::edit(model, key),
        _ if model.desk.form.is_open => return desk::edit(model, key),
        (true, _) => return Effect::None,
        (false, _) => {}
    }
    model.notice = None;
    match (model.overlay.take(), key.code) {
        (Some(Overlay::Confirm { orders, .. }), KeyCode::Char('y' | 'Y')) => {
            return Effect::Send(orders);
        }
        (Some(_), _) => return Effect::None,
        (None, _) => {}
    }
    let tab = Tab::ALL
        .iter()
        .position(|tab| *tab == model.tab)
        .unwrap_or_default();
    match key.code {
        KeyCode::Char('q') => return Effect::Quit,
        KeyCode::Char('?') => model.overlay = Some(Overlay::Help),
        KeyCode::Char(digit @ '1'..='9') => model.tab = Tab::ALL[digit as usize - '1' as usize],
        KeyCode::Tab | KeyCode::Right => model.tab = Tab::ALL[(tab + 1) % Tab::ALL.len()],
        KeyCode::BackTab | KeyCode::Left => {
            model.tab = Tab::ALL[(tab + Tab::ALL.len() - 1) % Tab::ALL.len()]
        }
        KeyCode::Down | KeyCode::Char('j') => select(model, model.tab, 1),
        KeyCode::Up | KeyCode::Char('k') => select(model, model.tab, -1),
        KeyCode::PageDown => select(model, model.tab, PAGE),
        KeyCode::PageUp => select(model, model.tab, -PAGE),
        KeyCode::End => select(model, model.tab, isize::MAX),
        KeyCode::Home => select(model, model.tab, -isize::MAX),
        KeyCode::Char('n' | 's' | 'm' | 'u' | 'c' | 'r') | KeyCode::Enter
            if model.tab == Tab::Jobs =>
        {
            return desk::press(model, key.code).unwrap_or_else(|failure| refuse(model, &failure));
        }
        KeyCode::Char('n') if model.tab == Tab::Graph => next_graph(model),
        KeyCode::Char('m') if model.tab == Tab::Graph => model.flipped ^= true,
        KeyCode::Char('n') if model.tab == Tab::Serving => next_model(model),
        KeyCode::Char('g') | KeyCode::Enter if model.tab == Tab::Serving => {
            model.talk.is_typing = model.served.is_some();
        }
        KeyCode::Char('c') if model.tab == Tab::Serving => {
            if let Some(state @ State::Running(_)) = &mut model.talk.state {
                *state = State::Done;
            }
            return Effect::Hush;
        }
        KeyCode::Char('r') if model.tab == Tab::Stores => {
            return reset_store(model).unwrap_or_else(|failure| refuse(model, &failure));
        }
        KeyCode::Char('r') if model.tab != Tab::Serving => {}
        KeyCode::Enter if model.tab == Tab::Overview => {
            let first = model
                .members()
                .into_iter()
                .find(|member| Some(&member.status.run) == model.run.as_ref());
            (model.member, model.tab) = (first.map(|member| member.status.id.clone()), Tab::Steps);
        }
        KeyCode::Esc => model.tab = Tab::Overview,
        KeyCode::Char(key @ ('t' | 'c' | 'a' | 'p' | 'r')) => {
            return command(model, key).unwrap_or_else(|failure| refuse(model, &failure));
        }
        _ => {}
    }
    select(model, Tab::Graph, 0);
    Effect::None
}

fn refuse(model: &mut Model, failure: &Failure) -> Effect {
    tell(model, Tone::Bad, &failure.message);
    Effect::None
}

fn reset_store(model: &mut Model) -> Result<Effect, Failure> {
    let picture = model.live_picture()?;
    let store = model.store.as_ref().and_then(|name| picture.store(name));
    let store = store.ok_or_else(|| FailureKind::Failed.because("no store is open"))?;
    let deed = StoreDeed::Reset {
        name: store.record.spec.name.clone(),
        id: store.record.id,
    };
    let question = format!("This will {}.", show::store_deed(&deed, &store));
    let operation = Box::new(Operation::Store(deed));
    let orders = operation.orders(picture, model.reach)?;
    model.overlay = Some(Overlay::Confirm {
        question,
        operation,
        orders,
    });
    Ok(Effect::None)
}

fn next_graph(model: &mut Model) {
    let runs: Vec<_> = model.picture.iter().flat_map(Picture::run_graphs).collect();
    let now = runs
        .iter()
        .position(|run| Some(run.name) == model.graph_run.as_ref());
    let next = now.and_then(|now| runs.get(now + 1)).or(runs.first());
    (model.graph_run, model.vertex) = (next.map(|run| run.name.clone()), None);
}

fn next_model(model: &mut Model) {
    let models: Vec<_> = model.picture.iter().flat_map(Picture::models).collect();
    let next = models
        .iter()
        .find(|other| Some(other.name) > model.served.as_ref());
    model.served = next.or(models.first()).map(|next| next.name.clone());
    select(model, Tab::Serving, 0);
}

fn redraw_graph(model: &mut Model) {
    let earlier = model.drawn.take();
    model.drawn = model.selected_graph().map(|run| {
        let graph = run.graph();
        let working = run.working(&graph);
        let is_slow = run.wiring().changes_each_round() && graph.size() > QUICK_FACTS;
        let still_holds = |earlier: &Drawn| match is_slow {
            true => earlier.working.vertices().eq(working.vertices()),
            false => (&earlier.graph, &earlier.working) == (&graph, &working),
        };
        let facts = earlier.filter(still_holds).map(|earlier| earlier.facts);
        Drawn {
            facts: facts.unwrap_or_else(|| Facts::of(&working, &graph)),
            graph,
            working,
        }
    });
}

fn command(model: &mut Model, key: char) -> Result<Effect, Failure> {
    let cannot = |text: &str| FailureKind::Failed.because(text);
    model.live_picture()?;
    let run = model.selected_run().filter(|_| {
        matches!(
            model.tab,
            Tab::Overview | Tab::Steps | Tab::Training | Tab::Graph
        )
    });
    let operation = match (key, run) {
        ('t', _) => Operation::Trigger(Selection::Run(
            model
                .run_to_trigger()
                .ok_or_else(|| cannot("select a run that is waiting for its trigger"))?,
        )),
        ('c', Some(_)) if model.tab == Tab::Steps => {
            let step = model.selected_member().and_then(|member| member.step());
            let step = step.ok_or_else(|| cannot("that member has no step under way"))?;
            Operation::Cancel(Selection::Steps(vec![step.id.clone()]))
        }
        ('c', Some(run)) => Operation::Cancel(Selection::Run(run)),
        ('c', None) => return Err(cannot("select a run in Overview, or a step in Steps")),
        ('r', _) => {
            let model = model
                .served
                .clone()
                .ok_or_else(|| cannot("no model is served"))?;
            Operation::Serve(ServeDeed::Rebalance { model }, Vec::new())
        }
        ('a', Some(run)) => Operation::Request(run),
        _ => Operation::allreduce(
            Source::Probe { bytes: PROBE_BYTES },
            Vec::new(),
            None,
            model.next_nonce(),
        ),
    };
    let orders = operation.orders(model.live_picture()?, model.reach)?;
    if let (Operation::Cancel(_), Some(run)) = (&operation, model.selected_run()) {
        let nodes = list(orders.iter().map(|order| &order.target.name));
        let question = format!(
            "Cancel {} of run {run}, on {nodes}?",
            count(orders.len(), "step")
        );
        model.overlay = Some(Overlay::Confirm {
            question,
            operation: operation.into(),
            orders,
        });
        return Ok(Effect::None);
    }
    tell(model, Tone::Busy, &operation.to_string());
    Ok(Effect::Send(orders))
}

/// Moves a tab's selection, or puts it on the first row if what it was on has gone.
fn select(model: &mut Model, tab: Tab, by: isize) {
    let Some(picture) = &model.picture else {
        return;
    };
    match tab {
        Tab::Overview => {
            model.run = moved(
                picture.runs().iter().map(|run| run.name).collect(),
                model.run.as_ref(),
                by,
            )
        }
        Tab::Steps => {
            model.member = moved(
                model.members().iter().map(|m| &m.status.id).collect(),
                model.member.as_ref(),
                by,
            );
        }
        Tab::Training => {
            let runs = model.training_runs();
            let names = runs.iter().map(|run| run.name).collect();
            model.training_run = moved(names, model.training_run.as_ref(), by);
        }
        Tab::Graph if model.tab == Tab::Graph => {
            let runs = picture.run_graphs();
            let names = runs.iter().map(|run| run.name).collect();
            model.graph_run = moved(names, model.graph_run.as_ref(), 0);
            redraw_graph(model);
            let vertices: Vec<_> = model
                .drawn
                .iter()
                .flat_map(|d| d.graph.vertices())
                .collect();
            model.vertex = moved(vertices.iter().collect(), model.vertex.as_ref(), by);
        }
        Tab::Graph => {}
        Tab::Serving => {
            let models = picture.models();
            model.served = moved(
                models.iter().map(|m| m.name).collect(),
                model.served.as_ref(),
                0,
            );
            let chosen = models
                .iter()
                .filter(|m| Some(m.name) == model.served.as_ref());
            let servers = chosen.flat_map(|m| &m.servers).map(|server| &server.id);
            model.server = moved(servers.collect(), model.server.as_ref(), by);
        }
        Tab::Jobs => desk::select(model, by),
        Tab::Stores => {
            model.store = moved(
                picture
                    .stores
                    .iter()
                    .map(|store| &store.spec.name)
                    .collect(),
                model.store.as_ref(),
                by,
            )
        }
        Tab::Nodes => {
            model.node = moved(
                picture.nodes.iter().map(|node| &node.name).collect(),
                model.node.as_ref(),
                by,
            )
        }
        Tab::Log => {
            model.log_back = model
                .log_back
                .saturating_add_signed(-by)
                .min(model.events.len().saturating_sub(1))
        }
    }
}

/// The row that is `by` further on, or the first if `from` has gone.
pub fn moved<T: PartialEq + Clone>(rows: Vec<&T>, from: Option<&T>, by: isize) -> Option<T> {
    let index = rows
        .iter()
        .position(|row| Some(*row) == from)
        .unwrap_or(0)
        .saturating_add_signed(by);
    rows.get(index).or(rows.last()).map(|&row| row.clone())
}

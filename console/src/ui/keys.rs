//! What each key does.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use zwerm_core::diagnosis::{Finding, FindingKind};
use zwerm_proto::Failure;
use zwerm_proto::console::LogLevel;

use super::model::{Model, Overlay, Tab};
use super::selection::{self, select};
use super::talk::{self, State};
use super::theme::Tone;
use super::update::{Effect, tell};
use super::{deeds, desk, lens, prompt, views};
use crate::heat::Kind;

const PAGE: isize = 10;

pub fn press(model: &mut Model, key: KeyEvent) -> Effect {
    // A slow link delivers Esc together with the next key, which then reads as Alt and that key.
    if key.modifiers.contains(KeyModifiers::ALT) {
        let effect = press(model, KeyCode::Esc.into());
        let next = press(model, key.code.into());
        return if next == Effect::None { effect } else { next };
    }
    let is_sideways = model.tab == Tab::Heat && matches!(key.code, KeyCode::Char('h' | 'l'));
    let only_moves = !model.is_typing() && (is_sideways || distance(key.code).is_some());
    let effect = match (key.modifiers.contains(KeyModifiers::CONTROL), key.code) {
        (true, KeyCode::Char('c')) => return interrupt(model),
        _ if model.prompt.input.is_some() => Ok(prompt::edit(model, key)),
        _ if model.is_filtering => Ok(filter(model, key)),
        _ if model.talk.is_typing => Ok(talk::edit(model, key)),
        _ if model.desk.form.is_open => Ok(desk::edit(model, key)),
        (true, _) => return Effect::None,
        (false, code) => {
            model.notice = None;
            match model.overlay.take() {
                Some(overlay) => Ok(over(model, overlay, code)),
                None => of_view(model, code).unwrap_or_else(|| anywhere(model, code)),
            }
        }
    };
    if !only_moves {
        select(model, 0);
    }
    effect.unwrap_or_else(|failure| {
        tell(model, Tone::Bad, &failure.message);
        Effect::None
    })
}

/// It ends a command that is running, or else the console.
fn interrupt(model: &mut Model) -> Effect {
    let is_running = |own: &mut Overlay| matches!(own, Overlay::Output(o) if o.end.is_none());
    match model.overlay.take_if(is_running) {
        Some(_) => Effect::Abandon,
        None => Effect::Quit,
    }
}

fn distance(key: KeyCode) -> Option<isize> {
    Some(match key {
        KeyCode::Down | KeyCode::Char('j') => 1,
        KeyCode::Up | KeyCode::Char('k') => -1,
        KeyCode::PageDown => PAGE,
        KeyCode::PageUp => -PAGE,
        KeyCode::End => isize::MAX,
        KeyCode::Home => -isize::MAX,
        _ => return None,
    })
}

fn filter(model: &mut Model, key: KeyEvent) -> Effect {
    match key.code {
        KeyCode::Esc => model.arrangement_mut().filter.reset(),
        _ => prompt::type_into(&mut model.arrangement_mut().filter, key),
    }
    model.is_filtering = !matches!(key.code, KeyCode::Esc | KeyCode::Enter);
    Effect::None
}

/// The overlay has been taken off, and is put back if it stays.
fn over(model: &mut Model, mut overlay: Overlay, key: KeyCode) -> Effect {
    let is_yes = matches!(key, KeyCode::Char('y' | 'Y'));
    let effect = match (&mut overlay, distance(key), key) {
        (Overlay::Confirm { orders, .. }, ..) if is_yes => return Effect::Send(orders.clone()),
        (Overlay::Confirm { .. }, ..) => return Effect::None,
        (Overlay::Output(output), ..) if output.question.is_some() => {
            output.question = None;
            Effect::Answer(is_yes)
        }
        (_, Some(by), _) => {
            let (top, last) = model.scrolled.get();
            model.scroll = Some(top.saturating_add_signed(by).min(last));
            model.scrolled.set((model.scroll.unwrap_or(top), last));
            Effect::None
        }
        (Overlay::Finding(finding), _, KeyCode::Enter) => {
            visit(model, finding);
            return Effect::None;
        }
        (Overlay::Finding(finding), _, KeyCode::Char('x')) => {
            offer(model, finding);
            return Effect::None;
        }
        (_, _, KeyCode::Char(':')) => {
            model.prompt.open("");
            return Effect::Abandon;
        }
        (Overlay::Output(_), _, KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q')) => {
            return Effect::Abandon;
        }
        (Overlay::Output(_), ..) => Effect::None,
        _ => return Effect::None,
    };
    model.overlay = Some(overlay);
    effect
}

/// Goes to where a finding can be seen.
fn visit(model: &mut Model, finding: &Finding) {
    use FindingKind::*;
    model.node = finding.nodes.first().cloned().or(model.node.take());
    let tab = match finding.kind {
        SlowCompute | RunSlowed | RunStalled => {
            model.lens.show_run(finding.run.clone());
            Tab::Heat
        }
        SlowLink => {
            model.lens.kind = Kind::Links;
            Tab::Heat
        }
        GraphSplit | VertexVacant | EdgeOneSided | NotFinite => {
            model.graph_run = finding.run.clone();
            Tab::Graph
        }
        ServerFailed | BlocksMissing | RequestsFailing | EndpointClosed | RequestWaiting => {
            Tab::Serving
        }
        StoreUnavailable | StoreRefused | StoreLeftovers | StoreWait => Tab::Stores,
        JobStalled | JobInterrupted => Tab::Jobs,
        RunVanished | TrainerGone => Tab::Log,
        _ if finding.run.is_some() => {
            selection::member_of(model, finding.run.as_ref(), finding.nodes.first());
            Tab::Steps
        }
        _ => Tab::Nodes,
    };
    model.descend(tab);
}

/// Puts its least harmful action at the prompt, where Enter runs it.
fn offer(model: &mut Model, finding: &Finding) {
    if let Some(action) = finding.actions.first() {
        model.prompt.open(&action.line());
    }
}

/// `None` for a key that the view has no use of its own for.
fn of_view(model: &mut Model, key: KeyCode) -> Option<Result<Effect, Failure>> {
    use KeyCode::{Char, Enter, Left, Right};
    if let (Some(playback), Char(key)) = (&mut model.playback, key)
        && let Some(effect) = playback.press(key)
    {
        return Some(Ok(effect));
    }
    match (model.tab, key) {
        (Tab::Overview, Enter) => match model.selected_finding() {
            Some(finding) => model.open(Overlay::Finding(finding.clone().into())),
            None => {
                selection::member_of(model, model.run.clone().as_ref(), None);
                model.descend(Tab::Steps);
            }
        },
        (Tab::Overview, Char('x')) => offer(model, &model.selected_finding()?.clone()),
        (Tab::Steps, Enter) => {
            model.node = Some(model.selected_member()?.node.name.clone());
            model.descend(Tab::Nodes);
        }
        (Tab::Nodes, Enter) => {
            (model.tail.node, model.log_back) = (model.node.clone(), 0);
            model.descend(Tab::Log);
        }
        (Tab::Nodes, Char('d')) => return Some(deeds::drain_or_resume(model)),
        (Tab::Nodes, Char('X')) => return Some(deeds::forget(model)),
        (Tab::Log, Char('n')) => selection::next_log(model),
        (Tab::Log, Char('l')) => {
            let mut later = LogLevel::ALL
                .into_iter()
                .skip_while(|l| *l <= model.tail.level);
            (model.tail.level, model.log_back) = (later.next().unwrap_or(LogLevel::Error), 0);
        }
        (Tab::Training, Enter) => {
            model.lens.show_run(model.training_run.clone());
            model.descend(Tab::Heat);
        }
        (Tab::Graph, Char('n')) => selection::next_graph(model),
        (Tab::Graph, Char('m')) => model.is_graph_flipped ^= true,
        (Tab::Serving, Char('n')) => selection::next_model(model),
        (Tab::Serving, Char('g') | Enter) => model.talk.is_typing = model.served.is_some(),
        (Tab::Serving, Char('c')) => {
            if let Some(state @ State::Running(_)) = &mut model.talk.state {
                *state = State::Done;
            }
            return Some(Ok(Effect::Hush));
        }
        (Tab::Serving, Char('r')) => return Some(deeds::rebalance(model)),
        (Tab::Jobs, Char('n' | 's' | 'm' | 'u' | 'c' | 'r') | Enter) => {
            return Some(desk::press(model, key));
        }
        (Tab::Stores, Enter) => model.shelf.next_pane(),
        (Tab::Stores, Char('r')) => return Some(deeds::reset_store(model)),
        (Tab::Heat, Char('m')) => model.lens.kind = lens::following(model.lens.kind),
        (Tab::Heat, Char('v')) => model.lens.share = lens::following(model.lens.share),
        (Tab::Heat, Char('n')) => model.lens.next_run(model.cluster_state.as_ref()?),
        (Tab::Heat, Char('p')) => return Some(deeds::probe_links(model)),
        (Tab::Heat, Left | Char('h')) => drop(lens::shift(model, (0, -1))),
        (Tab::Heat, Right | Char('l')) => drop(lens::shift(model, (0, 1))),
        (Tab::Heat, Enter) => {
            model.node = Some(lens::shift(model, (0, 0))?);
            model.descend(Tab::Nodes);
        }
        _ => return None,
    }
    Some(Ok(Effect::None))
}

fn anywhere(model: &mut Model, key: KeyCode) -> Result<Effect, Failure> {
    let (tab, tabs) = (model.tab as usize, Tab::ALL.len());
    let columns = views::columns(model.tab).len();
    let can_filter = columns > 0 || matches!(model.tab, Tab::Log | Tab::Heat);
    match key {
        KeyCode::Char('q') => return Ok(Effect::Quit),
        KeyCode::Char('?') => model.open(Overlay::Help),
        KeyCode::Char(':') => model.prompt.open(""),
        KeyCode::Char(digit @ '0'..='9') => {
            model.switch(Tab::ALL[(digit as usize - '0' as usize + tabs - 1) % tabs])
        }
        KeyCode::Tab | KeyCode::Right => model.switch(Tab::ALL[(tab + 1) % tabs]),
        KeyCode::BackTab | KeyCode::Left => model.switch(Tab::ALL[(tab + tabs - 1) % tabs]),
        KeyCode::Char('/') if can_filter => model.is_filtering = true,
        KeyCode::Char('f') if can_filter => model.arrangement_mut().only_faults ^= true,
        KeyCode::Char('o') if columns > 0 => {
            let order = &mut model.arrangement_mut().order;
            let next = order.map_or(0, |(column, _)| column + 1);
            *order = (next < columns).then_some((next, false));
        }
        KeyCode::Char('O') if columns > 0 => {
            model.arrangement_mut().order.get_or_insert((0, false)).1 ^= true
        }
        KeyCode::Char('/' | 'f' | 'o' | 'O') => {
            tell(model, Tone::Plain, "this view has no list for that")
        }
        KeyCode::Esc if model.arrangement().hides_rows() => {
            model.arrangement_mut().filter.reset();
            model.arrangement_mut().only_faults = false;
        }
        KeyCode::Esc => model.ascend(),
        KeyCode::Char('s') => {
            model.descend(Tab::Jobs);
            select(model, 0);
            return desk::press(model, key);
        }
        KeyCode::Char('K') => return deeds::kill(model),
        KeyCode::Char('t') => return deeds::trigger(model),
        KeyCode::Char('c') => return deeds::cancel(model),
        KeyCode::Char('a') => return deeds::average(model),
        KeyCode::Char('p') => return deeds::probe(model),
        _ => distance(key).into_iter().for_each(|by| select(model, by)),
    }
    Ok(Effect::None)
}

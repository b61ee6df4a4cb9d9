//! The Stores view: every store, and for the selected one who waits, its keys and its endpoints.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::list;
use zwerm_core::diagnosis::{Picture, StorePicture};
use zwerm_core::store::{Gathering, Waiter};

use super::widgets::{Table, Text, lines, panel, prose, wrap};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::{Theme, Tone};

const HOW_TO: &str = "No store is open. Open one with: zwerm store open NAME --home NODE";

pub fn stores<'a>(model: &Model, picture: &'a Picture) -> Vec<StorePicture<'a>> {
    model.arrangement().apply(picture.all_stores(), row)
}

fn row(store: &StorePicture) -> [Text; show::STORE_COLUMNS.len()] {
    show::store_row(store).map(|text| (text, tone(store)))
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, picture: &Picture) {
    let (theme, stores) = (model.theme, stores(model, picture));
    let Some(chosen) = stores
        .iter()
        .position(|store| Some(&store.record.spec.name) == model.store.as_ref())
    else {
        let inside = panel(frame, area, theme, "Stores");
        let text = if picture.stores.is_empty() {
            HOW_TO
        } else {
            "The filter hides them all."
        };
        return prose(frame, inside, theme, &[(text.to_owned(), Tone::Faint)]);
    };
    let store = &stores[chosen];
    let waits = waits(store, usize::from(area.width.saturating_sub(4)));
    let rows = |count: usize, most: u16| Constraint::Length((count.min(1_000) as u16).min(most));
    let heights = [
        rows(stores.len() + 3, (area.height / 4).max(4)),
        rows(waits.len() + 2, area.height * 3 / 7),
        Constraint::Fill(1),
    ];
    let [top, middle, bottom] = Layout::vertical(heights).areas(area);

    let inside = panel(frame, top, theme, "Stores");
    let table = Table {
        columns: show::STORE_COLUMNS.map(|heading| (heading, 0)),
        items: &stores,
        selected: Some(chosen),
    };
    table.draw(frame, inside, theme, row);
    let inside = panel(
        frame,
        middle,
        theme,
        &format!("Waiting in {}", store.record.spec.name),
    );
    lines(frame, inside, theme, &waits);
    let [left, right] =
        Layout::horizontal([Constraint::Fill(5), Constraint::Fill(4)]).areas(bottom);
    keys(frame, left, theme, store);
    let inside = panel(frame, right, theme, "Endpoints");
    let table = Table {
        columns: [("NODE", 0), ("CLIENTS", 0), ("ADDRESS", 0)],
        items: &store.endpoints,
        selected: None,
    };
    table.draw(frame, inside, theme, |endpoint| {
        let is_sound = endpoint.address.is_some()
            && endpoint
                .status
                .is_some_and(|status| status.apart_for.is_none());
        show::store_endpoint(endpoint)
            .map(|text| (text, if is_sound { Tone::Plain } else { Tone::Bad }))
    });
}

pub fn tone(store: &StorePicture) -> Tone {
    match store.contents().filter(|_| store.trouble().is_none()) {
        None => Tone::Bad,
        Some(contents) if contents.waiting > 0 => Tone::Warning,
        Some(_) => Tone::Plain,
    }
}

fn waits(store: &StorePicture, width: usize) -> Vec<Text> {
    let describe = |gathering: &Gathering| {
        let waiter = |waiter: &Waiter| {
            let [node, waited, process] = show::store_waiter(waiter, store.age);
            format!("{node} ({process}) {waited}")
        };
        let unlisted = gathering.arrived.saturating_sub(gathering.waiters.len());
        let arrived = gathering
            .waiters
            .iter()
            .map(waiter)
            .chain(std::iter::repeat_n(String::new(), unlisted));
        [
            (
                format!(
                    "{} at {gathering}, for {}",
                    gathering.tally(),
                    gathering.longest() + store.age
                ),
                Tone::Busy,
            ),
            (
                format!("  missing: {}", gathering.latecomers()),
                Tone::Warning,
            ),
            (format!("  arrived: {}", list(arrived)), Tone::Plain),
        ]
    };
    let texts: Vec<_> = match (store.trouble(), store.contents()) {
        (Some(trouble), _) => vec![(format!("Unknown: {trouble}."), Tone::Bad)],
        (_, Some(contents)) if !contents.gatherings.is_empty() => {
            contents.gatherings.iter().flat_map(describe).collect()
        }
        _ => vec![("Nobody waits.".to_owned(), Tone::Faint)],
    };
    let wrapped = |(text, tone): Text| {
        wrap(&text, width, "           ")
            .into_iter()
            .map(move |line| (line, tone))
    };
    texts.into_iter().flat_map(wrapped).collect()
}

fn keys(frame: &mut Frame, area: Rect, theme: Theme, store: &StorePicture) {
    let (total, items) = store
        .contents()
        .map_or((0, &[][..]), |c| (c.keys + c.queues, &c.listed));
    let title = match store.contents().map_or(0, |contents| contents.leftovers) {
        0 if items.len() < total => format!("Keys: the first {} of {total}", items.len()),
        0 => "Keys".to_owned(),
        left => format!("Keys: {left} of {total} left by an earlier job"),
    };
    let inside = panel(frame, area, theme, &title);
    let table = Table {
        columns: [("SIZE", 0), ("NOTE", 0), ("KEY", 0)],
        items,
        selected: None,
    };
    table.draw(frame, inside, theme, |key| {
        show::store_key(key).map(|text| {
            (
                text,
                if key.is_leftover {
                    Tone::Warning
                } else {
                    Tone::Plain
                },
            )
        })
    });
}

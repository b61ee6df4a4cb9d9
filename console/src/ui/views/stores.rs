//! The Stores view: every store, and for the selected one who waits, its keys and its endpoints.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::list;
use zwerm_core::diagnosis::{ClusterState, StoreInfo};
use zwerm_core::store::{Gathering, Waiter};

use super::widgets::{
    Table, Text, edge_note, lines, list_panel, panel, prose, table_rows, wrap_toned,
};
use crate::show;
use crate::ui::model::Model;
use crate::ui::shelf::Pane;
use crate::ui::theme::Tone;

const HOW_TO: &str = "No store is open. Open one with: zwerm store open NAME --home NODE";

pub fn stores<'a>(model: &Model, cluster_state: &'a ClusterState) -> Vec<StoreInfo<'a>> {
    model.arrangement().apply(cluster_state.all_stores(), row)
}

fn row(store: &StoreInfo) -> [Text; show::STORE_COLUMNS.len()] {
    show::store_row(store).map(|text| (text, tone(store)))
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (theme, shelf, stores) = (model.theme, &model.shelf, stores(model, cluster_state));
    let Some(chosen) = stores
        .iter()
        .position(|store| Some(&store.record.spec.name) == shelf.store.as_ref())
    else {
        let inside = panel(frame, area, theme, "Stores");
        let text = if cluster_state.stores.is_empty() {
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

    let inside = list_panel(frame, top, theme, shelf.pane == Pane::Stores, "Stores");
    let table = Table {
        columns: show::STORE_COLUMNS.map(|heading| (heading, 0)),
        items: &stores,
        selected: Some(chosen),
    };
    table.draw(frame, inside, theme, row);

    let title = format!("Waiting in {}", store.record.spec.name);
    let inside = list_panel(frame, middle, theme, shelf.pane == Pane::Waiting, &title);
    let room = usize::from(inside.height);
    let first = shelf.first_row(Pane::Waiting, waits.len(), room);
    let shown = first..waits.len().min(first + room);
    lines(frame, inside, theme, &waits[shown.clone()]);
    edge_note(frame, inside, shown, waits.len());

    let [left, right] =
        Layout::horizontal([Constraint::Fill(5), Constraint::Fill(4)]).areas(bottom);
    keys(frame, left, model, store);
    endpoints(frame, right, model, store);
}

pub fn tone(store: &StoreInfo) -> Tone {
    match store.contents().filter(|_| store.trouble().is_none()) {
        None => Tone::Bad,
        Some(contents) if contents.waiting > 0 => Tone::Warning,
        Some(_) => Tone::Plain,
    }
}

fn waits(store: &StoreInfo, width: usize) -> Vec<Text> {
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
    wrap_toned(texts, width, "           ")
}

fn keys(frame: &mut Frame, area: Rect, model: &Model, store: &StoreInfo) {
    let (total, items) = store
        .contents()
        .map_or((0, &[][..]), |c| (c.keys + c.queues, &c.listed));
    let title = match store.contents().map_or(0, |contents| contents.leftovers) {
        0 if items.len() < total => format!("Keys: the first {} of {total}", items.len()),
        0 => "Keys".to_owned(),
        left => format!("Keys: {left} of {total} left by an earlier job"),
    };
    let (theme, shelf) = (model.theme, &model.shelf);
    let inside = list_panel(frame, area, theme, shelf.pane == Pane::Keys, &title);
    let table = Table {
        columns: [("SIZE", 0), ("NOTE", 0), ("KEY", 0)],
        items,
        selected: None,
    };
    let first = shelf.first_row(Pane::Keys, items.len(), table_rows(inside));
    table.draw_from(first, frame, inside, theme, |key| {
        let tone = match key.is_leftover {
            true => Tone::Warning,
            false => Tone::Plain,
        };
        show::store_key(key).map(|text| (text, tone))
    });
}

fn endpoints(frame: &mut Frame, area: Rect, model: &Model, store: &StoreInfo) {
    let (theme, shelf, items) = (model.theme, &model.shelf, &store.endpoints);
    let inside = list_panel(
        frame,
        area,
        theme,
        shelf.pane == Pane::Endpoints,
        "Endpoints",
    );
    let table = Table {
        columns: [("NODE", 0), ("CLIENTS", 0), ("ADDRESS", 0)],
        items,
        selected: None,
    };
    let first = shelf.first_row(Pane::Endpoints, items.len(), table_rows(inside));
    table.draw_from(first, frame, inside, theme, |endpoint| {
        let has_home = endpoint.status.is_some_and(|own| own.apart_for.is_none());
        let tone = match endpoint.address.is_some() && has_home {
            true => Tone::Plain,
            false => Tone::Bad,
        };
        show::store_endpoint(endpoint).map(|text| (text, tone))
    });
}

//! The Stores view: every store, and for the selected one its waiting clients, its keys and its
//! endpoints.
//!
//! Start at `StoresView::draw`.

#[cfg(test)]
mod tests;

use crossterm::event::KeyCode;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use zwerm_core::cluster::{Duration, StoreName, list};
use zwerm_core::diagnosis::{ClusterState, FindingKind, StoreInfo};
use zwerm_core::store::{WaitGroup, Waiter};

use crate::commands::store::Reset;
use crate::show;
use crate::theme::{Theme, Tone};
use crate::ui::actions;
use crate::ui::rows::move_selection;
use crate::ui::shared::Shared;
use crate::ui::view::{KeyHint, KeyResult, Outcome, Subject, View, ViewContext};
use crate::ui::widgets::{
    Table, Text, edge_note, lines, list_panel, panel, paragraph, plain, table_rows, wrap_toned,
};

const HOW_TO_START: &str = "No store is open. Open one with: zwerm store open NAME --home NODE";

#[derive(Default)]
pub struct StoresView {
    selected: Option<StoreName>,
    focus: Pane,
    /// The first row that is shown of the pane with the focus.
    scroll: usize,
}

/// One of the view's lists. The arrow keys move in the list that has the focus.
#[derive(Clone, Copy, Default, PartialEq)]
enum Pane {
    #[default]
    Stores,
    Waiting,
    Keys,
    Endpoints,
}

impl StoresView {
    fn focus_next_pane(&mut self) {
        self.scroll = 0;
        self.focus = match self.focus {
            Pane::Stores => Pane::Waiting,
            Pane::Waiting => Pane::Keys,
            Pane::Keys => Pane::Endpoints,
            Pane::Endpoints => Pane::Stores,
        }
    }

    fn reset(&self, shared: &Shared) -> KeyResult {
        let cluster_state = shared.live_cluster_state()?;
        let store = self
            .selected
            .as_ref()
            .and_then(|name| cluster_state.store(name));
        let store = store.ok_or_else(|| actions::cannot("no store is open"))?;
        let question = format!("This will {}.", show::store_loss("reset", &store));
        let plan = shared.plan(&Reset::new(store.record.spec.name.clone()))?;
        Ok(Outcome::Confirm(vec![question], plan))
    }

    /// The first row to show of a pane that has `total` rows and space for `room` of them. Also
    /// clamps the scroll position to the pane's end.
    fn first_row(&mut self, pane: Pane, total: usize, room: usize) -> usize {
        if pane != self.focus {
            return 0;
        }
        self.scroll = self.scroll.min(total.saturating_sub(room));
        self.scroll
    }

    fn draw_keys(&mut self, frame: &mut Frame, area: Rect, theme: Theme, store: &StoreInfo) {
        let (keys, total, leftovers) = match store.contents() {
            Some(contents) => (
                &contents.listed[..],
                contents.keys + contents.queues,
                contents.leftovers,
            ),
            None => (&[][..], 0, 0),
        };
        let title = match leftovers {
            0 if keys.len() < total => format!("Keys: the first {} of {total}", keys.len()),
            0 => "Keys".to_owned(),
            _ => format!("Keys: {leftovers} of {total} left by an earlier job"),
        };
        let inside = list_panel(frame, area, theme, self.focus == Pane::Keys, &title);
        let table = Table {
            columns: [("SIZE", 0), ("NOTE", 0), ("KEY", 0)],
            items: keys,
            selected: None,
        };
        let first = self.first_row(Pane::Keys, keys.len(), table_rows(inside));
        table.draw_from(first, frame, inside, theme, |key| {
            let tone = match key.is_leftover {
                true => Tone::Warning,
                false => Tone::Plain,
            };
            show::store_key(key).map(|text| (text, tone))
        });
    }

    fn draw_endpoints(&mut self, frame: &mut Frame, area: Rect, theme: Theme, store: &StoreInfo) {
        let has_focus = self.focus == Pane::Endpoints;
        let inside = list_panel(frame, area, theme, has_focus, "Endpoints");
        let table = Table {
            columns: [("NODE", 0), ("CLIENTS", 0), ("ADDRESS", 0)],
            items: &store.endpoints,
            selected: None,
        };
        let first = self.first_row(Pane::Endpoints, store.endpoints.len(), table_rows(inside));
        table.draw_from(first, frame, inside, theme, |endpoint| {
            let reaches_home = endpoint
                .status
                .is_some_and(|status| status.apart_for.is_none());
            let tone = match endpoint.address.is_some() && reaches_home {
                true => Tone::Plain,
                false => Tone::Bad,
            };
            show::store_endpoint(endpoint).map(|text| (text, tone))
        });
    }
}

impl View for StoresView {
    fn title(&self) -> &'static str {
        "Stores"
    }

    fn help(&self) -> &'static [&'static str] {
        &["r resets the selected store, Enter the next list to scroll"]
    }

    fn key_hints(&self, _: &ViewContext) -> &'static [KeyHint] {
        &[
            ("r", "reset"),
            ("Enter", "list"),
            ("/", "filter"),
            ("o", "sort"),
            ("j/k", "select"),
        ]
    }

    fn sort_columns(&self) -> Vec<&'static str> {
        show::STORE_COLUMNS.into()
    }

    fn move_selection(&mut self, by: isize, context: &ViewContext, cluster_state: &ClusterState) {
        let stores = shown_stores(context, cluster_state);
        let names = stores.iter().map(|store| &store.record.spec.name);
        if self.focus == Pane::Stores {
            move_selection(&mut self.selected, names, by);
        } else {
            move_selection(&mut self.selected, names, 0);
            self.scroll = self.scroll.saturating_add_signed(by);
        }
    }

    fn select(&mut self, subject: &Subject, _: &ViewContext) -> bool {
        use FindingKind::{StoreLeftovers, StoreRefused, StoreUnavailable, StoreWait};
        let Subject::Finding(finding) = subject else {
            return false;
        };
        matches!(
            finding.kind,
            StoreUnavailable | StoreRefused | StoreLeftovers | StoreWait
        )
    }

    fn on_key(&mut self, key: KeyCode, context: &ViewContext) -> KeyResult {
        match key {
            KeyCode::Enter => {
                self.focus_next_pane();
                Ok(Outcome::Handled)
            }
            KeyCode::Char('r') => self.reset(context),
            _ => Ok(Outcome::Ignored),
        }
    }

    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    ) {
        let theme = context.theme;
        let stores = shown_stores(context, cluster_state);
        let is_selected =
            |store: &StoreInfo| Some(&store.record.spec.name) == self.selected.as_ref();
        let Some(selected) = stores.iter().position(is_selected) else {
            let inside = panel(frame, area, theme, "Stores");
            let text = match cluster_state.stores.is_empty() {
                true => HOW_TO_START,
                false => "The filter hides them all.",
            };
            return paragraph(frame, inside, theme, text, Tone::Faint);
        };
        let store = &stores[selected];
        let waiting = waiting_lines(store, usize::from(area.width.saturating_sub(4)));
        let height =
            |wanted: usize, most: u16| Constraint::Length((wanted.min(1_000) as u16).min(most));
        let [top, middle, bottom] = Layout::vertical([
            height(stores.len() + 3, (area.height / 4).max(4)),
            height(waiting.len() + 2, area.height * 3 / 7),
            Constraint::Fill(1),
        ])
        .areas(area);
        let inside = list_panel(frame, top, theme, self.focus == Pane::Stores, "Stores");
        let table = Table {
            columns: show::STORE_COLUMNS.map(|heading| (heading, 0)),
            items: &stores,
            selected: Some(selected),
        };
        table.draw(frame, inside, theme, row);
        let title = format!("Waiting in {}", store.record.spec.name);
        let inside = list_panel(frame, middle, theme, self.focus == Pane::Waiting, &title);
        let room = usize::from(inside.height);
        let first = self.first_row(Pane::Waiting, waiting.len(), room);
        let shown = first..waiting.len().min(first + room);
        lines(frame, inside, theme, &waiting[shown.clone()]);
        edge_note(frame, inside, shown, waiting.len());
        let [left, right] =
            Layout::horizontal([Constraint::Fill(5), Constraint::Fill(4)]).areas(bottom);
        self.draw_keys(frame, left, theme, store);
        self.draw_endpoints(frame, right, theme, store);
    }
}

fn shown_stores<'a>(context: &ViewContext, cluster_state: &'a ClusterState) -> Vec<StoreInfo<'a>> {
    context.filter.apply(cluster_state.all_stores(), row)
}

fn row(store: &StoreInfo) -> [Text; show::STORE_COLUMNS.len()] {
    show::store_row(store).map(|text| (text, store_tone(store)))
}

/// Bad if the store is unavailable, and a warning if clients are waiting at it.
pub fn store_tone(store: &StoreInfo) -> Tone {
    match store.contents().filter(|_| store.trouble().is_none()) {
        None => Tone::Bad,
        Some(contents) if contents.waiting > 0 => Tone::Warning,
        Some(_) => Tone::Plain,
    }
}

/// For each barrier or key that clients wait at: who has arrived, and who is missing.
fn waiting_lines(store: &StoreInfo, width: usize) -> Vec<Text> {
    let texts = match (store.trouble(), store.contents()) {
        (Some(trouble), _) => vec![(format!("Unknown: {trouble}."), Tone::Bad)],
        (_, Some(contents)) if !contents.wait_groups.is_empty() => contents
            .wait_groups
            .iter()
            .flat_map(|group| describe_waiters(group, store.age))
            .collect(),
        _ => vec![("Nobody waits.".to_owned(), Tone::Faint)],
    };
    wrap_toned(texts, width, "           ")
}

/// The lines for one barrier or key: the tally, who is missing, and who has arrived. The store's
/// report is `age` old.
fn describe_waiters(group: &WaitGroup, age: Duration) -> [Text; 3] {
    let describe = |waiter: &Waiter| {
        let [node, waited, process] = show::store_waiter(waiter, age);
        format!("{node} ({process}) {waited}")
    };
    // A report names only the first waiters. Empty names make `list` count the rest.
    let unnamed = group.arrived.saturating_sub(group.waiters.len());
    let arrived = group
        .waiters
        .iter()
        .map(describe)
        .chain(std::iter::repeat_n(String::new(), unnamed));
    let waited = group.longest() + age;
    [
        (
            format!("{} at {group}, for {waited}", group.tally()),
            Tone::Busy,
        ),
        (format!("  missing: {}", group.latecomers()), Tone::Warning),
        plain(format!("  arrived: {}", list(arrived))),
    ]
}

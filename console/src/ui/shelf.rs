//! What the Stores view has selected, and how far its lists are scrolled.

use std::cell::Cell;

use zwerm_core::cluster::StoreName;

use super::model::Model;
use super::selection::moved;
use super::views;

/// The list that the arrows move in.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pane {
    #[default]
    Stores,
    Waiting,
    Keys,
    Endpoints,
}

#[derive(Default)]
pub struct Shelf {
    pub store: Option<StoreName>,
    pub pane: Pane,
    /// The first row of the present list. Drawing holds it to what the list and the screen allow.
    top: Cell<usize>,
}

impl Shelf {
    pub fn next_pane(&mut self) {
        self.top.set(0);
        self.pane = match self.pane {
            Pane::Stores => Pane::Waiting,
            Pane::Waiting => Pane::Keys,
            Pane::Keys => Pane::Endpoints,
            Pane::Endpoints => Pane::Stores,
        }
    }

    /// The first row to show of a list of `total`, where there is `room` for that many.
    pub fn first_row(&self, pane: Pane, total: usize, room: usize) -> usize {
        if pane != self.pane {
            return 0;
        }
        self.top.update(|top| top.min(total.saturating_sub(room)));
        self.top.get()
    }
}

pub fn select(model: &mut Model, by: isize) {
    let Some(cluster_state) = &model.cluster_state else {
        return;
    };
    let stores = views::stores(model, cluster_state);
    let names = stores.iter().map(|store| &store.record.spec.name).collect();
    let shelf = &mut model.shelf;
    let (among_stores, within_list) = match shelf.pane {
        Pane::Stores => (by, 0),
        _ => (0, by),
    };
    shelf.store = moved(names, shelf.store.as_ref(), among_stores);
    shelf
        .top
        .update(|top| top.saturating_add_signed(within_list));
}

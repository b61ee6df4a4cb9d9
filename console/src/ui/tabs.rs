//! The row of tabs: which view is shown, and the way back to the views that led to it.

use zwerm_core::diagnosis::Finding;

use super::rows::RowFilter;
use super::shared::Shared;
use super::view::{Subject, View, ViewContext};
use super::views;

/// The first tab, where the UI starts and where Esc leads in the end.
const HOME: usize = 0;

/// A view, with the filter that the user has set on it.
pub struct Tab {
    pub view: Box<dyn View>,
    pub filter: RowFilter,
}

impl Tab {
    pub fn context<'a>(&'a self, shared: &'a Shared) -> ViewContext<'a> {
        ViewContext {
            shared,
            filter: &self.filter,
        }
    }

    /// Borrows the view mutably, together with the context to call it with.
    pub fn split<'a>(&'a mut self, shared: &'a Shared) -> (&'a mut dyn View, ViewContext<'a>) {
        let filter = &self.filter;
        (self.view.as_mut(), ViewContext { shared, filter })
    }
}

/// All views, and which of them is shown.
pub struct Tabs {
    pub all: Vec<Tab>,
    /// The index of the tab that is shown.
    shown: usize,
    /// The tabs that led to the shown tab, the latest last. Esc goes back through them.
    history: Vec<usize>,
}

impl Tabs {
    pub fn new() -> Self {
        let tab = |view| Tab {
            view,
            filter: RowFilter::default(),
        };
        Self {
            all: views::all().into_iter().map(tab).collect(),
            shown: HOME,
            history: Vec::new(),
        }
    }

    pub fn shown_index(&self) -> usize {
        self.shown
    }

    pub fn shown(&self) -> &Tab {
        &self.all[self.shown]
    }

    pub fn shown_mut(&mut self) -> &mut Tab {
        &mut self.all[self.shown]
    }

    pub fn home(&self) -> &Tab {
        &self.all[HOME]
    }

    pub fn is_home_shown(&self) -> bool {
        self.shown == HOME
    }

    /// Shows that tab, if there is one, and forgets the way back.
    pub fn switch_to(&mut self, index: usize) {
        if index < self.all.len() {
            self.shown = index;
            self.history.clear();
        }
    }

    /// Switches to a tab further right, or left if negative, and wraps round at the ends.
    pub fn cycle(&mut self, by: isize) {
        let index = (self.shown as isize + by).rem_euclid(self.all.len() as isize);
        self.switch_to(index as usize);
    }

    /// Has the view that shows `subject` select it. Returns that view's index, if there is one.
    pub fn select(&mut self, subject: &Subject, shared: &Shared) -> Option<usize> {
        self.all.iter_mut().position(|tab| {
            let (view, context) = tab.split(shared);
            view.select(subject, &context)
        })
    }

    /// As [`Self::select`], and also shows that view. Returns false if no view shows `subject`.
    pub fn open(&mut self, subject: &Subject, shared: &Shared) -> bool {
        let Some(index) = self.select(subject, shared) else {
            return false;
        };
        self.history.retain(|earlier| *earlier != self.shown);
        self.history.push(self.shown);
        self.shown = index;
        true
    }

    /// Goes to where a finding can be seen: a view that handles its kind, or else its run's
    /// members, or else its node. The Nodes view selects that node in any case.
    pub fn open_finding(&mut self, finding: Box<Finding>, shared: &Shared) {
        let node = finding.nodes.first().cloned();
        self.select(&Subject::Node(node.clone()), shared);
        let fallback = match finding.run.clone() {
            None => Subject::Node(node),
            run => Subject::Member { run, node },
        };
        if !self.open(&Subject::Finding(finding), shared) {
            self.open(&fallback, shared);
        }
    }

    pub fn go_back(&mut self) {
        self.shown = self.history.pop().unwrap_or(HOME);
    }
}

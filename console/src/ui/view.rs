//! The [`View`] trait, which each tab of the UI implements, and the types of its methods.

use std::ops::Deref;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::Frame;
use ratatui::layout::Rect;
use zwerm_core::cluster::{NodeName, RunName};
use zwerm_core::diagnosis::{ClusterState, Finding};
use zwerm_proto::Failure;
use zwerm_proto::console::ReplyPart;

use super::rows::RowFilter;
use super::shared::{Plan, Shared};
use super::widgets::{panel, paragraph};
use crate::client::StreamRequest;
use crate::heatmap::MapKind;
use crate::theme::Tone;

/// One tab of the UI. A view owns its selection and other state, its keys, their help, and its
/// drawing. It does no I/O: it asks for effects through [`Outcome`] and [`StreamChange`].
///
/// Only `title`, `key_hints` and `draw` have no default.
pub trait View {
    /// The tab's label. In lower case, it is the view's name in `zwerm snapshot`.
    fn title(&self) -> &'static str;

    /// The tab's label on a narrow screen.
    fn short_title(&self) -> &'static str {
        self.title()
    }

    /// The view's lines in the `?` overlay.
    fn help(&self) -> &'static [&'static str] {
        &[]
    }

    /// The key hints for the bottom line, the most important first: a narrow screen drops the last.
    fn key_hints(&self, context: &ViewContext) -> &'static [KeyHint];

    /// Draws the view in `area`. It may note what it learns of the layout, such as how far a list
    /// can scroll.
    fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        context: &ViewContext,
        cluster_state: &ClusterState,
    );
    /// Draws in place of `draw` until the first cluster state has come.
    fn draw_unconnected(&mut self, frame: &mut Frame, area: Rect, context: &ViewContext) {
        let inside = panel(frame, area, context.theme, "Connecting");
        let text = context.lost.as_deref().unwrap_or("Looking for an agent.");
        paragraph(frame, inside, context.theme, text, Tone::Plain);
    }

    /// Draws over everything else in `area`, whether connected or not.
    fn draw_popup(&self, _frame: &mut Frame, _area: Rect, _context: &ViewContext) {}

    /// The headings of the columns that `o` sorts by.
    fn sort_columns(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Whether the view applies `context.filter`, which `/` and `f` set.
    fn can_filter(&self) -> bool {
        !self.sort_columns().is_empty()
    }

    /// Moves the selection down by that many rows, or up if negative. It is called with 0 whenever
    /// the rows may have changed, to put the selection back on a row that exists.
    fn move_selection(
        &mut self,
        _by: isize,
        _context: &ViewContext,
        _cluster_state: &ClusterState,
    ) {
    }

    /// Gets each key before the keys that work in every view.
    fn on_key(&mut self, _key: KeyCode, _context: &ViewContext) -> KeyResult {
        Ok(Outcome::Ignored)
    }

    /// Whether a text field has the focus. All keys then go to `on_typed_key`.
    fn is_typing(&self) -> bool {
        false
    }

    fn on_typed_key(&mut self, _key: KeyEvent, _context: &ViewContext) -> KeyResult {
        Ok(Outcome::Ignored)
    }

    /// Whether the view is about runs. The keys `t`, `c` and `a` then act on its `selected_run`.
    fn lists_runs(&self) -> bool {
        false
    }

    fn selected_run(&self, _context: &ViewContext) -> Option<RunName> {
        None
    }

    /// If this view can show `subject`, selects it and returns true.
    fn select(&mut self, _subject: &Subject, _context: &ViewContext) -> bool {
        false
    }

    /// Asks to open or close the view's one stream of replies from an agent. Returns `None` to
    /// leave the stream as it is. Called after every message, even while the view is hidden.
    fn poll_stream(&mut self, _is_shown: bool, _context: &ViewContext) -> Option<StreamChange> {
        None
    }

    /// Gets each part of the reply on the stream that `poll_stream` has opened.
    fn on_reply(&mut self, _reply: Reply, _context: &ViewContext) {}

    /// Called just before new events are added to `context.timeline`.
    fn before_events(&mut self, _context: &ViewContext) {}

    /// Called just after new events have been added to `context.timeline`.
    fn after_events(&mut self, _context: &ViewContext) {}
}

/// What a view may read: everything in [`Shared`], and its own tab's filter.
pub struct ViewContext<'a> {
    pub shared: &'a Shared,
    pub filter: &'a RowFilter,
}

impl Deref for ViewContext<'_> {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.shared
    }
}

/// A key, and what it does in a word or two.
pub type KeyHint = (&'static str, &'static str);

/// A failure is shown on the bottom line.
pub type KeyResult = Result<Outcome, Failure>;

/// What a view wants done after a key.
pub enum Outcome {
    /// The view has no use for this key.
    Ignored,
    Handled,
    /// Go to the view that shows this. Esc comes back.
    Open(Subject),
    /// Go back to the view that led here.
    Back,
    /// Show a finding's details over the view.
    ShowFinding(Box<Finding>),
    /// Open the `:` prompt with this line, for the user to edit and run.
    Suggest(String),
    Send(Plan),
    /// Ask, and send after a yes. The question may have several lines.
    Confirm(Vec<String>, Plan),
    /// Kill one of the demo's agents.
    KillNode(NodeName),
}

/// Something that a view can show. A view links to another by naming a subject, so views need not
/// know each other.
pub enum Subject {
    /// The place where a finding's cause can be seen.
    Finding(Box<Finding>),
    /// A member of `run`, preferably on `node`.
    Member {
        run: Option<RunName>,
        node: Option<NodeName>,
    },
    /// With `None`, whichever node is selected.
    Node(Option<NodeName>),
    /// An agent's own log, or with `None` the timeline.
    Log(Option<NodeName>),
    /// The times of a run's rounds.
    Rounds(Option<RunName>),
    Heatmap(MapKind),
    /// The form that starts a dataset job.
    NewJob,
    Tasks,
}

/// What a view wants done with its stream of replies.
pub enum StreamChange {
    /// Open this stream, in place of any that the view has open.
    Open(Box<StreamRequest>),
    Close,
}

/// The next part from a view's stream. `Ok(None)` or an error is the last.
pub type Reply = Result<Option<ReplyPart>, Failure>;

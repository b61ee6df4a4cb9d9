//! The data that the Graph view's drawing, matrix and member panel share: a status mark for each
//! vertex, and a rate for each edge.

use std::collections::BTreeMap;

use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use zwerm_core::diagnosis::RunGraph;
use zwerm_core::sharing::{Graph, Vertex};

use crate::theme::{Theme, Tone};

/// The state of a vertex, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Fine,
    /// Its member waits for a neighbour.
    Waits,
    /// It has no member.
    Vacant,
    /// Others wait for its member.
    Late,
    /// Its member is lost, or has NaN or infinite values.
    Out,
}

impl Mark {
    const IN_LEGEND_ORDER: [Self; 5] =
        [Self::Fine, Self::Waits, Self::Late, Self::Out, Self::Vacant];

    pub fn tone(self) -> Tone {
        match self {
            Self::Fine => Tone::Good,
            Self::Waits => Tone::Busy,
            Self::Late => Tone::Warning,
            Self::Out => Tone::Bad,
            Self::Vacant => Tone::Faint,
        }
    }

    pub fn sign(self, theme: Theme) -> &'static str {
        let (unicode, ascii) = match self {
            Self::Fine => ("●", "*"),
            Self::Waits => ("○", "o"),
            Self::Late => ("!", "!"),
            Self::Out => ("×", "x"),
            Self::Vacant => ("?", "?"),
        };
        if theme.unicode { unicode } else { ascii }
    }

    /// The sign, in its colour.
    pub fn span(self, theme: Theme) -> Span<'static> {
        Span::styled(self.sign(theme), theme.style(self.tone()))
    }

    fn word(self) -> &'static str {
        match self {
            Self::Fine => "ok",
            Self::Waits => "waits",
            Self::Late => "late",
            Self::Out => "out",
            Self::Vacant => "vacant",
        }
    }
}

/// One frame's view of a run's graph.
pub struct Scene<'a> {
    pub run: &'a RunGraph<'a>,
    pub graph: &'a Graph,
    pub selected: Option<Vertex>,
    pub theme: Theme,
    /// Each vertex's mark, and how many rounds its member lags behind.
    pub marks: BTreeMap<Vertex, (Mark, u64)>,
    /// Bytes a second in both directions together, for the edges that carry any.
    pub rates: BTreeMap<(Vertex, Vertex), u64>,
}

impl<'a> Scene<'a> {
    /// Works out each vertex's mark and each edge's rate, from the run's members.
    pub fn new(
        run: &'a RunGraph<'a>,
        graph: &'a Graph,
        selected: Option<Vertex>,
        theme: Theme,
    ) -> Self {
        let awaited = run.awaited();
        let mark_and_lag = |vertex| {
            let Some(member) = run.at(vertex) else {
                return (Mark::Vacant, 0);
            };
            let mark = if member.active_vertex().is_none() || member.is_not_finite() {
                Mark::Out
            } else if awaited.contains(&member.status.name) {
                Mark::Late
            } else if member.wait().is_some() {
                Mark::Waits
            } else {
                Mark::Fine
            };
            (mark, run.lag(member))
        };
        Self {
            run,
            graph,
            selected,
            theme,
            marks: graph
                .vertices()
                .map(|vertex| (vertex, mark_and_lag(vertex)))
                .collect(),
            rates: run.rates(),
        }
    }

    pub fn rate(&self, a: Vertex, b: Vertex) -> u64 {
        self.rates.get(&(a.min(b), a.max(b))).copied().unwrap_or(0)
    }

    pub fn mark(&self, vertex: Vertex) -> Mark {
        self.marks
            .get(&vertex)
            .map_or(Mark::Vacant, |(mark, _)| *mark)
    }

    pub fn is_neighbour_of_selected(&self, vertex: Vertex) -> bool {
        self.selected
            .is_some_and(|selected| self.graph.neighbours(selected).contains(&vertex))
    }

    /// The sign before the number of rounds that a member is behind.
    pub fn lag_sign(&self) -> char {
        if self.theme.unicode { '↓' } else { 'v' }
    }

    pub fn legend(&self) -> Line<'static> {
        let mut line = Line::default();
        for mark in Mark::IN_LEGEND_ORDER {
            line.push_span(" ");
            line.push_span(mark.span(self.theme));
            line.push_span(format!(" {}", mark.word()));
        }
        line.push_span(format!(" {}lag ", self.lag_sign()));
        line.not_dim()
    }
}

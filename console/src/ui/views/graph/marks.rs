//! What the drawing, the matrix and the member's panel all show: a mark for each vertex, and a
//! rate for each edge.

use std::collections::BTreeMap;

use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use zwerm_core::diagnosis::RunGraph;
use zwerm_core::sharing::{Graph, Vertex};

use crate::ui::theme::{Theme, Tone};

/// The worst is the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Fine,
    Waits,
    Vacant,
    Late,
    Out,
}

impl Mark {
    const ALL: [Self; 5] = [Self::Fine, Self::Waits, Self::Late, Self::Out, Self::Vacant];

    /// Its sign, the same in ASCII, its word and its tone.
    fn look(self) -> (&'static str, &'static str, &'static str, Tone) {
        match self {
            Self::Fine => ("●", "*", "ok", Tone::Good),
            Self::Waits => ("○", "o", "waits", Tone::Busy),
            Self::Late => ("!", "!", "late", Tone::Warning),
            Self::Out => ("×", "x", "out", Tone::Bad),
            Self::Vacant => ("?", "?", "vacant", Tone::Faint),
        }
    }

    pub fn tone(self) -> Tone {
        self.look().3
    }

    pub fn sign(self, theme: Theme) -> &'static str {
        if theme.unicode {
            self.look().0
        } else {
            self.look().1
        }
    }
}

pub struct Scene<'a> {
    pub run: &'a RunGraph<'a>,
    pub graph: &'a Graph,
    pub selected: Option<Vertex>,
    pub theme: Theme,
    /// Each with its member's lag.
    pub marks: BTreeMap<Vertex, (Mark, u64)>,
    /// Bytes a second in both directions together, for the edges that carry any.
    pub rates: BTreeMap<(Vertex, Vertex), u64>,
}

impl<'a> Scene<'a> {
    pub fn new(
        run: &'a RunGraph<'a>,
        graph: &'a Graph,
        selected: Option<Vertex>,
        theme: Theme,
    ) -> Self {
        let awaited = run.awaited();
        let mark = |vertex| {
            let Some(member) = run.at(vertex) else {
                return (vertex, (Mark::Vacant, 0));
            };
            let mark = match member.seat() {
                Some(_) if member.is_not_finite() => Mark::Out,
                Some(_) if awaited.contains(&member.status.name) => Mark::Late,
                Some(_) if member.wait().is_some() => Mark::Waits,
                Some(_) => Mark::Fine,
                None => Mark::Out,
            };
            (vertex, (mark, run.lag(member)))
        };
        Self {
            run,
            graph,
            selected,
            theme,
            marks: graph.vertices().map(mark).collect(),
            rates: run.rates(),
        }
    }

    pub fn rate(&self, a: Vertex, b: Vertex) -> u64 {
        self.rates.get(&(a.min(b), a.max(b))).copied().unwrap_or(0)
    }

    pub fn mark(&self, vertex: Vertex) -> Mark {
        self.marks.get(&vertex).map_or(Mark::Vacant, |mark| mark.0)
    }

    pub fn is_neighbour(&self, vertex: Vertex) -> bool {
        (self.selected).is_some_and(|at| self.graph.neighbours(at).contains(&vertex))
    }

    /// It stands before the number of rounds that a member is behind.
    pub fn lag_sign(&self) -> char {
        if self.theme.unicode { '↓' } else { 'v' }
    }

    pub fn legend(&self) -> Line<'static> {
        let entry = |mark: Mark| {
            let sign = Span::styled(mark.sign(self.theme), self.theme.style(mark.tone()));
            [
                Span::raw(" "),
                sign,
                Span::raw(format!(" {}", mark.look().2)),
            ]
        };
        let entries = Mark::ALL.into_iter().flat_map(entry);
        entries
            .chain([Span::raw(format!(" {}lag ", self.lag_sign()))])
            .collect::<Line>()
            .not_dim()
    }
}

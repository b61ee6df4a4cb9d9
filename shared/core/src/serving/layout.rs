//! Proposes new spans for a model's servers, with few blocks to load on the way.
//!
//! Start at [`PlacementInput::propose`]. A *layout* here is the spans of all of a model's servers.

use super::petals::{self, Placed, min_capacity};
use super::planner::{Piece, Problem};
use super::{Blocks, Policy, Speed};
use crate::cluster::list;

/// The least relative gain for which a server is moved.
const LEAST_GAIN: f64 = 0.01;

/// All that one server's span depends on. Its fields are those of [`super::Server`].
#[derive(Clone, Debug, PartialEq)]
pub struct ServerSpec {
    pub target: Option<Blocks>,
    pub length: usize,
    pub room: usize,
    pub pinned: bool,
    pub speed: Speed,
}

/// All that the placement of one model depends on.
#[derive(Clone, Debug, PartialEq)]
pub struct PlacementInput {
    /// The number of the model's blocks.
    pub blocks: usize,
    pub specs: Vec<ServerSpec>,
    pub policy: Policy,
    /// The balance quality: servers move if the bottleneck is below this share of what it could be.
    pub quality: f64,
    /// Spans may be longer than they are meant to be, if a hole could not be closed otherwise.
    pub may_grow: bool,
}

/// Some moves, and the reason for them.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    /// Each server that moves, by its index, with its new span.
    pub moves: Vec<(usize, Blocks)>,
    pub reason: String,
    /// The moves place a new server or close a hole, so they are made without the usual wait.
    pub is_urgent: bool,
}

impl PlacementInput {
    /// The moves to make, if any. With `eager`, any gain is worth a move.
    pub fn propose(&self, eager: bool) -> Option<Proposal> {
        let proposal = match self.policy {
            _ if self.specs.iter().any(|spec| spec.target.is_none()) => self.place_joiners(),
            Policy::Petals => self.move_as_petals(eager)?,
            Policy::Planner => self.replan(eager)?,
        };
        (!proposal.moves.is_empty()).then_some(proposal)
    }

    /// The span and the throughput of each `chosen` server that has a target.
    fn placed(&self, chosen: impl Fn(&ServerSpec) -> bool) -> Vec<Placed> {
        let place = |spec: &ServerSpec| {
            let span = spec.target?;
            let speed = spec.speed;
            let throughput = speed.throughput(span.len());
            Some(Placed { span, throughput })
        };
        let specs = self.specs.iter().filter(|spec| chosen(spec));
        specs.filter_map(place).collect()
    }

    fn capacities(&self, chosen: impl Fn(&ServerSpec) -> bool) -> Vec<f64> {
        petals::capacities(self.blocks, &self.placed(chosen))
    }

    fn indices(&self, chosen: impl Fn(&ServerSpec) -> bool) -> Vec<usize> {
        let all = 0..self.specs.len();
        all.filter(|&index| chosen(&self.specs[index])).collect()
    }

    fn pieces(&self, indices: &[usize]) -> Vec<Piece> {
        let specs = indices.iter().map(|&index| &self.specs[index]);
        specs.map(|spec| spec.piece(spec.length)).collect()
    }

    /// The servers among `indices` whose span would change, each with its new span. `pieces` and
    /// `starts` are in the order of `indices`.
    fn moves(&self, indices: &[usize], pieces: &[Piece], starts: &[usize]) -> Vec<(usize, Blocks)> {
        let spans = pieces
            .iter()
            .zip(starts)
            .map(|(p, &s)| Blocks::at(s, p.length));
        let moves = indices.iter().copied().zip(spans);
        (moves.filter(|(index, span)| self.specs[*index].target != Some(*span))).collect()
    }

    /// Gives a span to each server that has none, and moves no other.
    fn place_joiners(&self) -> Proposal {
        let joiners = self.indices(|spec| spec.target.is_none());
        let base = &self.capacities(|_| true);
        let pieces = &self.pieces(&joiners);
        let starts = match self.policy {
            Policy::Planner => Problem { base, pieces }.join(),
            Policy::Petals => Problem { base, pieces }.fill_weakest(),
        };
        Proposal {
            moves: self.moves(&joiners, pieces, &starts),
            reason: "it joined".to_owned(),
            is_urgent: true,
        }
    }

    /// Moves the first server that Petals' rule would move.
    fn move_as_petals(&self, eager: bool) -> Option<Proposal> {
        let placed = self.placed(|_| true);
        let bottleneck = min_capacity(&self.capacities(|_| true));
        let quality = if eager { 1.0 } else { self.quality };
        let wanted_move = |index: usize| {
            let start = petals::should_move(self.blocks, &placed, index, quality)?;
            let span = Blocks::at(start, placed[index].span.len());
            (span != placed[index].span).then_some((index, span))
        };
        let movable = self.indices(|spec| !spec.pinned);
        Some(Proposal {
            moves: vec![movable.into_iter().find_map(wanted_move)?],
            reason: format!("Petals' rule, with a bottleneck of {bottleneck:.1} tokens/s"),
            is_urgent: bottleneck == 0.0,
        })
    }

    /// Plans the best layout. If the present bottleneck is too far below that layout's, proposes
    /// the cheapest moves that close most of the gap.
    fn replan(&self, eager: bool) -> Option<Proposal> {
        let movable = self.indices(|s| !s.pinned);
        let capacities = self.capacities(|_| true);
        let base = &self.capacities(|spec| spec.pinned);
        let (pieces, best) = self.fitting_plan(base, &movable)?;
        let problem = Problem {
            base,
            pieces: &pieces,
        };
        let bottleneck = min_capacity(&capacities);
        let possible = problem.bottleneck(&best);
        let spans: Vec<_> = movable
            .iter()
            .filter_map(|&i| self.specs[i].target)
            .collect();
        let has_grown = |(span, &index): (&Blocks, &usize)| span.len() > self.specs[index].length;
        // A span that grew to close a hole shrinks again as soon as the plan does without that.
        let needs_no_growth = pieces == self.pieces(&movable);
        let can_shrink = needs_no_growth && spans.iter().zip(&movable).any(has_grown);
        let quality = if eager {
            1.0 - LEAST_GAIN
        } else {
            self.quality.min(1.0 - LEAST_GAIN)
        };
        let is_good_enough = bottleneck >= quality * possible;
        if is_good_enough && !can_shrink {
            return None;
        }
        // Aim well above the quality threshold, so that the next review finds nothing to do.
        let floor = possible * (1.0 + quality) / 2.0;
        let starts = cheapest(problem, &spans, best, floor);
        let holes = Blocks::at(0, self.blocks).runs(|block| capacities[block] == 0.0);
        let after = problem.bottleneck(&starts);
        Some(Proposal {
            moves: self.moves(&movable, &pieces, &starts),
            reason: match can_shrink {
                _ if !holes.is_empty() => format!("blocks {} had no server", list(&holes)),
                true => "the blocks that were taken over have servers again".to_owned(),
                false => {
                    format!("the bottleneck rises from {bottleneck:.1} to {after:.1} tokens/s")
                }
            },
            is_urgent: !holes.is_empty(),
        })
    }

    /// The best layout with no hole. Spans grow beyond their intended length only as far as that
    /// needs.
    fn fitting_plan(&self, base: &[f64], movable: &[usize]) -> Option<(Vec<Piece>, Vec<usize>)> {
        let mut pieces = self.pieces(movable);
        let holes = base.iter().filter(|&&c| c == 0.0).count();
        loop {
            let problem = Problem {
                base,
                pieces: &pieces,
            };
            let is_enough = pieces.iter().map(|piece| piece.length).sum::<usize>() >= holes;
            let solved = is_enough.then(|| problem.solve());
            if let Some(starts) = solved.filter(|starts| problem.bottleneck(starts) > 0.0) {
                return Some((pieces, starts));
            }
            let (at, piece) = self.best_growth(movable, &pieces)?;
            pieces[at] = piece;
        }
    }

    /// The piece that is fastest once it is one block longer: its index in `pieces`, and the longer
    /// piece. Returns `None` if none may grow.
    fn best_growth(&self, movable: &[usize], pieces: &[Piece]) -> Option<(usize, Piece)> {
        let specs = movable.iter().map(|&index| &self.specs[index]);
        let grown = specs
            .zip(pieces)
            .enumerate()
            .filter_map(|(at, (spec, piece))| {
                let can_grow = self.may_grow && piece.length < spec.room;
                can_grow.then(|| (at, spec.piece(piece.length + 1)))
            });
        grown.max_by(|a, b| a.1.throughput.total_cmp(&b.1.throughput))
    }
}

impl ServerSpec {
    fn piece(&self, length: usize) -> Piece {
        let throughput = self.speed.throughput(length);
        Piece { length, throughput }
    }
}

/// A layout that reaches `floor` with few blocks to load. The candidates are the present layout
/// after hill climbing, `best`, and `best` mirrored, each with its needless moves undone.
fn cheapest(problem: Problem, spans: &[Blocks], best: Vec<usize>, floor: f64) -> Vec<usize> {
    let last_start = |piece: &Piece| problem.base.len() - piece.length;
    let pairs = || spans.iter().zip(problem.pieces);
    let original_starts: Vec<_> = pairs()
        .map(|(s, piece)| s.start.min(last_start(piece)))
        .collect();
    let blocks_to_load = |starts: &Vec<usize>| {
        let new = pairs().zip(starts).map(|((span, piece), &start)| {
            let kept = span.overlap(Blocks::at(start, piece.length));
            piece.length - kept.map_or(0, Blocks::len)
        });
        new.sum::<usize>()
    };
    let mirrored = problem
        .pieces
        .iter()
        .zip(&best)
        .map(|(p, s)| last_start(p) - s);
    let layouts = [
        problem.climb(original_starts.clone(), floor),
        mirrored.collect(),
        best.clone(),
    ];
    let sound = layouts
        .into_iter()
        .filter(|l| problem.bottleneck(l) >= floor);
    let settled = sound.map(|layout| problem.restore_starts(layout, &original_starts, floor));
    settled.min_by_key(blocks_to_load).unwrap_or(best)
}

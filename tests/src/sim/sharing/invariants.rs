//! Runs one seed from start to end, and checks that the mean is kept and the members converge.
//!
//! Start at [`World::run`].

use rand::RngExt;
use zwerm_core::cluster::Duration;
use zwerm_core::codec::Codec;
use zwerm_core::sharing::Graph;

use super::trainer::Trainer;
use super::{Coverage, VALUES, World};

/// The largest rounding error that is accepted. Values start within ±100, and are f64.
const TOLERANCE: f64 = 1e-9;
/// The time that a run gets to recover, which is longer than any member avoids a neighbour.
const RECOVERY: Duration = Duration::from_secs(45);
/// The rounds after the recovery, in which the members must come closer together.
const FURTHER_ROUNDS: u64 = 40;

impl World {
    pub fn run(mut self) -> Result<Coverage, String> {
        let start = self.total();
        let is_calm = self.rng.random_bool(0.25);
        let deadly = !is_calm && self.rng.random_bool(0.3);
        self.more_rounds(1, Duration::from_secs(10))?;
        if !is_calm {
            self.is_unreliable = true;
            self.loss = self.rng.random_range(0.0..0.1);
            self.breakage = self.rng.random_range(0.0..0.05);
        }
        for _ in 0..self.rng.random_range(1..12) {
            let longest = if self.rng.random_bool(0.3) {
                9_000
            } else {
                700
            };
            let pause = self.up_to(Duration::from_millis(longest));
            self.pass(pause, |_| false)?;
            match is_calm {
                true => self.set_random_graph(),
                false => self.inject(deadly),
            }
        }
        if !is_calm {
            self.heal();
            self.is_unreliable = false;
            self.loss = 0.0;
            self.breakage = 0.0;
            self.pass(RECOVERY, |_| false)?;
        }
        let settled = self.rest(5)?;
        let apart = self.distance();
        let end = self.rest(FURTHER_ROUNDS)?;
        // Top-k does not send a new neighbour what has stopped changing, while other values change.
        if self.method.keeps_the_mean() && self.distance() > 0.999 * apart && apart > 5.0 {
            return Err(format!(
                "with {}, the members stay {apart} apart",
                self.method
            ));
        }
        if is_calm {
            self.compare_with_the_matrix()?;
        }
        if self.method.keeps_the_mean() {
            same("the mean after the faults", &settled, &end)?;
            if !deadly && !self.written_off {
                same("the mean since the start", &start, &end)?;
                self.coverage.kept += u64::from(!is_calm);
            }
        }
        Ok(self.coverage)
    }

    fn living(&self) -> impl Iterator<Item = &Trainer> {
        self.trainers.iter().filter(|trainer| !trainer.is_dead)
    }

    /// The sum of the living trainers' values.
    fn total(&self) -> Vec<f64> {
        (0..VALUES)
            .map(|at| self.living().map(|t| t.values[at]).sum())
            .collect()
    }

    /// How far apart the two ends of an edge in use are, at most.
    fn distance(&self) -> f64 {
        let last = |t: &'_ Trainer| {
            t.history
                .last_key_value()
                .map(|(_, record)| (record.vertex, record.neighbours.clone()))
        };
        let mut distance: f64 = 0.0;
        for (one, other) in self
            .living()
            .flat_map(|one| self.living().map(move |o| (one, o)))
        {
            if last(one)
                .zip(last(other))
                .is_some_and(|(a, b)| a.1.contains(&b.0))
            {
                let gaps = one
                    .values
                    .iter()
                    .zip(&other.values)
                    .map(|(a, b)| (a - b).abs());
                distance = gaps.fold(distance, f64::max);
            }
        }
        distance
    }

    /// Runs until every trainer has had `rounds` more steps, or fails after `limit`.
    fn more_rounds(&mut self, rounds: u64, limit: Duration) -> Result<(), String> {
        let goals: Vec<_> = self.trainers.iter().map(|t| t.steps + rounds).collect();
        let have_stepped = |world: &Self| {
            let has_stepped = |(t, goal): (&Trainer, &u64)| {
                t.is_dead || t.steps >= *goal || t.round >= t.last_round
            };
            world.trainers.iter().zip(&goals).all(has_stepped)
        };
        if self.pass(limit, have_stepped)? {
            return Ok(());
        }
        let runs = self
            .agents
            .iter_mut()
            .flat_map(|a| a.machine.status(self.now));
        let members = runs.flat_map(|run| run.members);
        let waits = members.map(|m| (m.id, m.round, m.step.and_then(|step| step.wait)));
        Err(format!("the run is stuck: {:?}", waits.collect::<Vec<_>>()))
    }

    /// Stops all trainers after the same round, checks that nothing is left to settle, and returns
    /// the total.
    fn rest(&mut self, rounds: u64) -> Result<Vec<f64>, String> {
        let last = self.living().map(|t| t.round).max().unwrap_or(0) + rounds;
        for t in &mut self.trainers {
            t.last_round = last;
        }
        // A member that has no neighbour left stays in its round.
        self.more_rounds(rounds + 20, Duration::from_secs(2) * (rounds + 20) as f64)?;
        self.pass(Duration::from_secs(3), |_| false)?;
        // Nobody can tell that a trainer has died while its agent was down.
        let has_restarted = self.agents.iter().any(|agent| agent.id.incarnation.0 > 1);
        if has_restarted && self.trainers.iter().any(|trainer| trainer.is_dead) {
            return Ok(self.total());
        }
        let runs = self
            .agents
            .iter_mut()
            .flat_map(|a| a.machine.status(self.now));
        match runs
            .flat_map(|run| run.members)
            .find(|m| !m.unsettled.is_empty())
        {
            Some(member) => Err(format!("{} has {:?}", member.id, member.unsettled)),
            None => Ok(self.total()),
        }
    }

    /// Checks a run without faults against the mixing matrix. In each round all members must have
    /// had the same graph, and no earlier one than in the round before.
    fn compare_with_the_matrix(&mut self) -> Result<(), String> {
        let vertices: Vec<_> = (0..self.trainers.len() as u32).collect();
        let mut earliest = 0;
        for round in 1..=self.trainers[0].round {
            let all: Option<Vec<_>> = self.living().map(|t| t.history.get(&round)).collect();
            let mut all = all.ok_or(format!("a member skipped round {round}"))?;
            all.sort_by_key(|record| record.vertex);
            let fits = |g: &Graph| {
                all.iter()
                    .all(|record| g.neighbours(record.vertex) == record.neighbours)
            };
            let graphs = self
                .graphs
                .iter()
                .map(|topology| topology.graph(&vertices, round));
            let found = graphs
                .enumerate()
                .skip(earliest)
                .find(|(_, graph)| fits(graph));
            let graph;
            (earliest, graph) =
                found.ok_or(format!("the members differ on the graph of round {round}"))?;
            for record in all.iter().filter(|_| self.method == Codec::NONE) {
                let mixed = |at: usize| {
                    let share = |&v: &u32| graph.weight(record.vertex, v);
                    let others = record
                        .neighbours
                        .iter()
                        .map(|v| share(v) * all[*v as usize].before[at]);
                    let own = 1.0 - record.neighbours.iter().map(share).sum::<f64>();
                    own * record.before[at] + others.sum::<f64>()
                };
                let expected: Vec<_> = (0..VALUES).map(mixed).collect();
                same(&format!("round {round}"), &expected, &record.after)?;
            }
        }
        self.coverage.exact += 1;
        Ok(())
    }
}

fn same(what: &str, expected: &[f64], found: &[f64]) -> Result<(), String> {
    let gaps = expected.iter().zip(found).map(|(a, b)| (a - b).abs());
    match gaps.fold(0.0, f64::max) {
        ..TOLERANCE => Ok(()),
        gap => Err(format!("{what} is off by {gap:e}")),
    }
}

//! Findings about the speed of rounds: stragglers, slow links, and runs that have slowed or
//! stalled.
//!
//! Start at [`findings`]. [`Pacing`] is the baseline that members are compared with.

use std::collections::BTreeMap;

use super::{ClusterState, Finding, FindingKind, Remedy, Run, RunMember, Severity, hangs};
use crate::averaging::StepStatus;
use crate::cluster::{Duration, NodeName, RoundTiming, list, shell_word, show_size};

/// A member is late if it computes this many times as long as the median, and also `LATE` longer.
const STRAGGLER_FACTOR: f64 = 2.0;
/// The least delay that counts as late.
const LATE: Duration = Duration::from_millis(250);
/// How many rounds in a row make a member a straggler, or clear it.
const STREAK: usize = 4;
/// A link is slow if the median link is this many times as fast.
const SLOW_LINK_FACTOR: u64 = 5;
/// A run has stalled once it has had no round for this multiple of its longest recent round, and
/// for at least [`SHORTEST_STALL`].
const STALL_FACTOR: f64 = 10.0;
const SHORTEST_STALL: Duration = Duration::from_secs(30);
/// A stall this long is a warning. A shorter stall is a note.
const LONG_STALL: Duration = Duration::from_secs(300);

fn median<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

/// Whether `time` is longer than `usual` both by [`STRAGGLER_FACTOR`] and by [`LATE`].
fn is_much_longer(time: Duration, usual: Duration) -> bool {
    time >= (usual * STRAGGLER_FACTOR).max(usual + LATE)
}

/// The median of some rates, or 0. Of two middle rates it takes the faster.
fn usual_rate(rates: impl Iterator<Item = u64>) -> u64 {
    median(rates.map(std::cmp::Reverse)).map_or(0, |rate| rate.0)
}

/// The median member's times in each recent round of a run.
pub struct Pacing {
    /// Each round's median timing, with the number of members that it is taken over.
    rounds: BTreeMap<u64, (RoundTiming, usize)>,
}

impl Pacing {
    pub fn of(run: &Run) -> Self {
        let mut rounds = BTreeMap::<_, Vec<_>>::new();
        for timing in run.live().flat_map(RunMember::timings) {
            rounds.entry(timing.round).or_default().push(timing);
        }
        let usual = |(round, timings): (u64, Vec<&RoundTiming>)| {
            let of = |part: fn(&RoundTiming) -> Duration| {
                median(timings.iter().map(|timing| part(timing)))
            };
            let timing = RoundTiming {
                round,
                compute: of(|timing| timing.compute)?,
                wait: of(|timing| timing.wait)?,
                transfer: of(|timing| timing.transfer)?,
            };
            Some((round, (timing, timings.len())))
        };
        Self {
            rounds: rounds.into_iter().filter_map(usual).collect(),
        }
    }

    /// The numbers of the rounds, oldest first.
    pub fn rounds(&self) -> impl DoubleEndedIterator<Item = u64> {
        self.rounds.keys().copied()
    }

    /// How much longer than the median member a member computed and transferred.
    pub fn lateness(&self, timing: &RoundTiming) -> Duration {
        self.rounds
            .get(&timing.round)
            .map_or(Duration::ZERO, |(usual, _)| {
                (timing.compute - usual.compute) + (timing.transfer - usual.transfer)
            })
    }

    /// The member's timings in rounds that other members had too. Each comes with the median
    /// compute time of that round, and whether the member was late.
    fn compared_timings<'a>(
        &self,
        member: &RunMember<'a>,
    ) -> impl Iterator<Item = (&'a RoundTiming, Duration, bool)> {
        member.timings().filter_map(|timing| {
            let (usual, members) = self.rounds.get(&timing.round)?;
            let is_late = is_much_longer(timing.compute, usual.compute);
            (*members > 1).then_some((timing, usual.compute, is_late))
        })
    }

    /// If the member is a straggler, its median compute time in the rounds in which it was late.
    /// [`STREAK`] late rounds in a row make it a straggler, and as many punctual rounds clear it.
    pub(super) fn straggling(&self, member: &RunMember) -> Option<Duration> {
        let mut straggles = false;
        let mut contrary_streak = 0;
        for (_, _, is_late) in self.compared_timings(member) {
            contrary_streak = if is_late == straggles {
                0
            } else {
                contrary_streak + 1
            };
            if contrary_streak == STREAK {
                straggles = is_late;
                contrary_streak = 0;
            }
        }
        let late = self
            .compared_timings(member)
            .filter(|(.., is_late)| *is_late);
        straggles.then(|| median(late.map(|(timing, ..)| timing.compute)))?
    }
}

/// Each run's stragglers, slow links and stall or slowdown, and then the slow links that only
/// probes have shown.
pub(super) fn findings(cluster: &ClusterState, runs: &[Run]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for run in runs {
        let pacing = Pacing::of(run);
        let causes: Vec<_> = (slow_compute(run, &pacing).into_iter())
            .chain(slow_links(run))
            .collect();
        findings.extend(stalled(run).or_else(|| slowed(run).filter(|_| causes.is_empty())));
        findings.extend(causes);
    }
    let is_new = |new: &Finding| findings.iter().all(|old| old.id != new.id);
    let probed: Vec<_> = probed_links(cluster).into_iter().filter(is_new).collect();
    findings.extend(probed);
    // A node's link may slow several runs.
    findings.sort_by(|a, b| a.id.cmp(&b.id));
    findings.dedup_by(|a, b| a.id == b.id);
    findings
}

/// The finding for a run's stragglers, which names the slowest first.
fn slow_compute(run: &Run, pacing: &Pacing) -> Option<Finding> {
    let stragglers = run.live().filter_map(|m| Some((pacing.straggling(m)?, m)));
    let mut stragglers: Vec<_> = stragglers.collect();
    stragglers.sort_by_key(|(compute, _)| std::cmp::Reverse(*compute));
    let &(compute, worst) = stragglers.first()?;
    let name = run.name;
    let judged: Vec<_> = pacing.compared_timings(worst).collect();
    let recent = &judged[judged.len().saturating_sub(10)..];
    let late = recent.iter().filter(|(.., is_late)| *is_late).count();
    let usual = median(recent.iter().map(|(_, usual, _)| *usual))?;
    let others = match &stragglers[1..] {
        [] => String::new(),
        rest => format!("; {} too", list(rest.iter().map(|(_, m)| &m.status.name))),
    };
    let text = format!(
        "{} was late in {late} of {} rounds of run {name}: slow compute, {compute} against {usual} \
         for the rest{others}",
        worst.status.name,
        recent.len()
    );
    let remedy = format!(
        "see what slows it, give it less to do (sync_every as a time), or `zwerm node drain {}`",
        worst.node.name
    );
    let timings = recent.iter().rev().take(3).map(|(timing, ..)| {
        let RoundTiming {
            compute,
            wait,
            transfer,
            round,
        } = timing;
        format!("round {round}: it computed {compute}, waited {wait} and transferred {transfer}")
    });
    let finding = Finding::new(
        format!("slow:{name}"),
        FindingKind::SlowCompute,
        text,
        remedy,
    );
    let nodes = stragglers
        .iter()
        .map(|(_, member)| member.node.name.clone());
    let actions = [
        Remedy::ShowRounds(name.clone()),
        Remedy::Drain(worst.node.name.clone()),
    ];
    Some(
        finding
            .in_run(name)
            .on(nodes)
            .with_evidence(timings)
            .with_remedies(actions),
    )
}

fn slow_link(node: &NodeName, rate: u64, usual: u64, harm: &str) -> Finding {
    let (rate, usual) = (show_size(rate), show_size(usual));
    let text = format!("{node} has a slow link, {rate}/s against {usual}/s for the rest{harm}");
    let remedy =
        "check its network, or send less with a codec; `zwerm heat --probe` tests all pairs";
    Finding::new(format!("link:{node}"), FindingKind::SlowLink, text, remedy)
        .on([node.clone()])
        .with_remedies([Remedy::ProbeLinks])
}

/// Finds slow links from the bandwidth that each member of a run has measured.
fn slow_links(run: &Run) -> Vec<Finding> {
    let measured = run
        .live()
        .filter(|member| !member.status.bandwidth_declared);
    let rates = measured.filter_map(|member| Some((member.status.bandwidth?.max(1), member)));
    let rates: Vec<_> = rates.collect();
    let usual = usual_rate(rates.iter().map(|(rate, _)| *rate));
    let finding = |&(rate, member): &(u64, &RunMember)| {
        let bytes = member.status.bytes;
        let takes = Duration::from(bytes as f64 / rate as f64);
        let harm = format!(": its transfer holds up run {}", run.name);
        let fact = format!("its {} take {takes} each way", show_size(bytes));
        let is_slow = rate < usual / SLOW_LINK_FACTOR;
        let holds_up_run = takes >= LATE * 2.0;
        (is_slow && holds_up_run).then(|| {
            let finding = slow_link(&member.node.name, rate, usual, &harm);
            finding.in_run(run.name).with_evidence([fact])
        })
    };
    rates.iter().filter_map(finding).collect()
}

/// Finds slow links from the probes of pairs. A node is slow if even its best link is slow. A slow
/// link between two other nodes is reported as a slow path.
fn probed_links(cluster: &ClusterState) -> Vec<Finding> {
    let recent = cluster
        .link_rates()
        .into_iter()
        .filter(|link| link.age < Duration::from_secs(3_600));
    let rates: Vec<_> = recent
        .filter_map(|link| Some((link.from, link.to, link.rate?)))
        .collect();
    let best = best_rates(cluster.nodes.len(), &rates);
    let known = || {
        best.iter()
            .zip(&cluster.nodes)
            .filter(|(rate, _)| **rate > 0)
    };
    let usual = usual_rate(known().map(|(rate, _)| *rate));
    let is_slow = |rate: u64| rate < usual / SLOW_LINK_FACTOR;
    let nodes = known().filter(|(rate, _)| is_slow(**rate)).take(8);
    let mut findings = Vec::from_iter(nodes.map(|(rate, n)| slow_link(&n.name, *rate, usual, "")));
    let mut paths = (rates.iter())
        .filter(|(from, to, rate)| is_slow(*rate) && !is_slow(best[*from]) && !is_slow(best[*to]));
    if let Some((from, to, rate)) = paths.next() {
        let [from, to] = [from, to].map(|place| &cluster.nodes[*place].name);
        let more = match paths.count() {
            0 => String::new(),
            more => format!("; so are {more} more"),
        };
        let (rate, usual) = (show_size(*rate), show_size(usual));
        let text =
            format!("the path from {from} to {to} is slow, {rate}/s against {usual}/s{more}");
        let remedy = "check the route between them; `zwerm heat` shows every pair";
        let finding = Finding::new("link:paths".to_owned(), FindingKind::SlowLink, text, remedy);
        findings.push(
            finding
                .on([from.clone(), to.clone()])
                .with_remedies([Remedy::ProbeLinks]),
        );
    }
    let note = |finding: Finding| finding.with_severity(Severity::Note);
    findings.into_iter().map(note).collect()
}

/// For each node, the lower of its best outgoing and its best incoming rate. Each of `rates` is a
/// sender's index, a receiver's index and a rate.
fn best_rates(nodes: usize, rates: &[(usize, usize, u64)]) -> Vec<u64> {
    let mut outgoing = vec![0; nodes];
    let mut incoming = vec![0; nodes];
    for &(from, to, rate) in rates {
        outgoing[from] = rate.max(outgoing[from]);
        incoming[to] = rate.max(incoming[to]);
    }
    (0..nodes)
        .map(|node| outgoing[node].min(incoming[node]))
        .collect()
}

/// The lengths of the run's recent rounds, oldest first, by the member that has had the most.
fn round_lengths(run: &Run) -> Vec<Duration> {
    let senior = run.live().max_by_key(|member| member.timings().count());
    (senior
        .iter()
        .flat_map(|member| member.timings())
        .map(RoundTiming::whole))
    .collect()
}

/// The finding for a run in which no trainer steps, and so none waits either.
fn stalled(run: &Run) -> Option<Finding> {
    let round_times = round_lengths(run);
    let (ago, _) = run.last_round()?;
    let name = run.name;
    let usual = median(round_times.iter().copied())?;
    let longest = *round_times.iter().max()?;
    let is_nobody_waiting = run.steps().all(StepStatus::is_ahead_of_time);
    let could_step = run.live().any(|member| !member.status.frozen);
    let has_baseline = round_times.len() >= STREAK;
    let is_overdue = has_baseline && ago > (longest * STALL_FACTOR).max(SHORTEST_STALL);
    (is_nobody_waiting && could_step && is_overdue).then(|| {
        let text = format!(
            "run {name} has had no round for {ago}, against one every {usual}: no trainer steps"
        );
        let remedy = format!(
            "see whether its trainers are hung or only pausing; `zwerm allreduce --run {}` asks \
             them for a round",
            shell_word(name.as_str())
        );
        let severity = match ago >= LONG_STALL {
            true => Severity::Warning,
            false => Severity::Note,
        };
        let nodes = run.trainers().map(|member| member.node.name.clone());
        let finding = Finding::new(
            format!("pace:{name}"),
            FindingKind::RunStalled,
            text,
            remedy,
        );
        finding
            .with_severity(severity)
            .in_run(name)
            .on(nodes)
            .with_evidence(run.trainers().filter_map(hangs::whereabouts).take(3))
            .with_remedies([
                Remedy::RequestRound(name.clone()),
                Remedy::ShowStacks(name.clone(), Vec::new()),
            ])
    })
}

/// The finding for a run whose latest rounds are much slower than its earlier ones.
fn slowed(run: &Run) -> Option<Finding> {
    let round_times = round_lengths(run);
    let name = run.name;
    let (before, lately) = round_times.split_at(round_times.len().checked_sub(STREAK)?);
    let usual = median(before.iter().copied())?;
    let quickest = *lately.iter().min()?;
    let has_baseline = before.len() >= STREAK;
    (has_baseline && is_much_longer(quickest, usual)).then(|| {
        let text = format!("run {name} has slowed: a round takes {quickest}, and took {usual}");
        let remedy = format!(
            "`zwerm heat rounds --run {}` shows where the time goes",
            shell_word(name.as_str())
        );
        let lengths = list(lately);
        Finding::new(format!("pace:{name}"), FindingKind::RunSlowed, text, remedy)
            .with_severity(Severity::Note)
            .in_run(name)
            .with_remedies([Remedy::ShowRounds(name.clone())])
            .with_evidence([format!("its last rounds took {lengths}")])
    })
}

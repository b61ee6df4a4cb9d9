//! The Training view: a run's loss and samples a second, and who is catching up.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::widgets::Sparkline;
use zwerm_core::cluster::{count, list};
use zwerm_core::diagnosis::{ClusterState, Run, RunMember, describe_loading};
use zwerm_core::training::Sample;

use super::widgets::{Table, Text, lines, panel, prose, wrap};
use crate::show;
use crate::ui::model::Model;
use crate::ui::theme::{Theme, Tone};

/// The most runs that the Overview plots.
const MAX_SUMMARISED: usize = 3;
const AXIS: u16 = 7;
const HOW_TO: &str = "No run is training. Wrap an optimizer in zwerm.Optimizer, or try the \
                      built-in trainer: zwerm train start --run sums";

#[derive(Clone, Copy)]
enum Measure {
    Loss,
    Rate,
}

impl Measure {
    fn of(self, sample: &Sample) -> Option<f64> {
        match self {
            Self::Loss => sample.loss,
            Self::Rate => Some(sample.rate),
        }
    }

    fn latest(self, run: &Run) -> String {
        let (name, value) = match self {
            Self::Loss => ("loss", run.pace().0),
            Self::Rate => ("samples/s", run.pace().1),
        };
        format!("{name} {}", show::or_dash(value.map(show::figure)))
    }
}

pub fn draw(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (theme, runs) = (model.theme, model.training_runs());
    let is_selected = |run: &Run| Some(run.name) == model.training_run.as_ref();
    let Some(index) = runs.iter().position(is_selected) else {
        let inside = panel(frame, area, theme, "Training");
        let text = model.no_training.as_deref().unwrap_or(HOW_TO);
        return prose(frame, inside, theme, &[(text.to_owned(), Tone::Faint)]);
    };
    let run = &runs[index];
    let mut members = run.members.clone();
    members.sort_by_key(|member| !member.is_catching_up());
    let rows = members.len().min(usize::from(area.height) / 3) as u16;
    let [loss, rate, bottom] = Layout::vertical([
        Constraint::Fill(3),
        Constraint::Fill(2),
        Constraint::Length(rows + 3),
    ])
    .areas(area);
    chart(frame, loss, theme, (cluster_state, run), Measure::Loss);
    chart(frame, rate, theme, (cluster_state, run), Measure::Rate);
    let others = match runs.len() {
        1 => String::new(),
        all => format!(" (run {} of {all}: j and k show the others)", index + 1),
    };
    let title = format!(
        "{} at round {}{others}",
        count(members.len(), "member"),
        run.round()
    );
    let inside = panel(frame, bottom, theme, &title);
    Table {
        columns: [
            ("MEMBER", 6),
            ("ROUND", 0),
            ("LOSS", 6),
            ("SAMPLES/S", 0),
            ("STATE", 0),
        ],
        items: &members,
        selected: None,
    }
    .draw(frame, inside, theme, |member| row(member, theme));
}

pub fn summary_height(model: &Model, width: u16) -> usize {
    match (model.training_runs().len(), &model.no_training) {
        (0, Some(why)) => wrap(why, width.saturating_sub(4).into(), "").len(),
        (runs, _) => runs.min(MAX_SUMMARISED),
    }
}

/// For the Overview: a line for each run.
pub fn summary(frame: &mut Frame, area: Rect, model: &Model, cluster_state: &ClusterState) {
    let (theme, runs) = (model.theme, model.training_runs());
    if let (true, Some(why)) = (runs.is_empty(), &model.no_training) {
        return prose(frame, area, theme, &[(why.clone(), Tone::Warning)]);
    }
    for (run, line) in runs.iter().zip(area.rows()) {
        let (fixed, rest) = (Constraint::Length, Constraint::Fill(1));
        let [name, loss, losses, rate, rates] =
            Layout::horizontal([fixed(10), fixed(12), rest, fixed(15), rest])
                .spacing(1)
                .areas(line);
        lines(frame, name, theme, &[(run.name.to_string(), Tone::Plain)]);
        for (measure, label, room) in [(Measure::Loss, loss, losses), (Measure::Rate, rate, rates)]
        {
            lines(frame, label, theme, &[(measure.latest(run), Tone::Plain)]);
            plot(
                frame,
                room,
                theme,
                &cluster_state.history(run.name, room.width.into()),
                measure,
            );
        }
    }
}

fn chart(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    (cluster_state, run): (&ClusterState, &Run),
    measure: Measure,
) {
    let history = cluster_state.history(run.name, area.width.saturating_sub(4 + AXIS).into());
    let span = history.first().map_or(String::new(), |oldest| {
        format!(", over the last {}", oldest.ago)
    });
    let inside = panel(
        frame,
        area,
        theme,
        &format!("Run {}: {}{span}", run.name, measure.latest(run)),
    );
    let [axis, room] =
        Layout::horizontal([Constraint::Length(AXIS), Constraint::Fill(1)]).areas(inside);
    let Some((low, high)) = plot(frame, room, theme, &history, measure) else {
        let text = match measure {
            Measure::Loss => "No loss has been reported. Pass one to step(loss=...).",
            Measure::Rate => "No step has been reported yet.",
        };
        return prose(frame, inside, theme, &[(text.to_owned(), Tone::Faint)]);
    };
    for (value, line) in [(low, axis.rows().next_back()), (high, axis.rows().next())] {
        lines(
            frame,
            line.unwrap_or_default(),
            theme,
            &[(format!("{:6}", show::figure(value)), Tone::Faint)],
        );
    }
}

/// A column for each sample. Returns the values at the bottom and the top, if there are any. A
/// rate is drawn from 0, and a loss from its lowest, so that a small fall can be seen.
fn plot(
    frame: &mut Frame,
    area: Rect,
    theme: Theme,
    history: &[Sample],
    measure: Measure,
) -> Option<(f64, f64)> {
    let values = || history.iter().map(|sample| measure.of(sample));
    let high = values().flatten().reduce(f64::max)?;
    let (low, tone) = match measure {
        Measure::Loss => (values().flatten().fold(high, f64::min), Tone::Busy),
        Measure::Rate => (0.0, Tone::Good),
    };
    let eighths = 8 * u64::from(area.height);
    let height = |value: f64| {
        let share = (value - low) / (high - low).max(f64::MIN_POSITIVE);
        let least = u64::from(value != 0.0 || matches!(measure, Measure::Loss));
        ((share * eighths as f64).round() as u64).max(least)
    };
    let columns: Vec<_> = values().map(|value| value.map_or(0, height)).collect();
    let sparkline = Sparkline::default().data(columns).max(eighths);
    frame.render_widget(
        sparkline.bar_set(theme.levels()).style(theme.style(tone)),
        area,
    );
    Some((low, high))
}

fn row(member: &RunMember, theme: Theme) -> [Text; 5] {
    let (status, curve) = (member.status, member.curve().filter(|_| !member.is_lost()));
    let wait = member.step().filter(|step| !step.is_ahead_of_time());
    let state = match wait.and_then(|step| step.wait.as_ref()) {
        _ if member.is_lost() => ("node down".to_owned(), Tone::Bad),
        _ if member.is_evicted() => ("evicted".to_owned(), Tone::Warning),
        _ if status.frozen => ("trainer frozen".to_owned(), Tone::Bad),
        _ if member.is_catching_up() => (catching_up(member, theme), Tone::Warning),
        Some(wait) => (format!("waiting for {}", wait.text), Tone::Busy),
        None => ("computing".to_owned(), Tone::Good),
    };
    let figure = |value: Option<f32>| {
        (
            show::or_dash(value.map(|value| show::figure(value.into()))),
            Tone::Plain,
        )
    };
    [
        (status.name.to_string(), Tone::Plain),
        (status.round.to_string(), Tone::Plain),
        figure(curve.and_then(|curve| curve.loss)),
        figure(curve.and_then(|curve| curve.rate)),
        state,
    ]
}

fn catching_up(member: &RunMember, theme: Theme) -> String {
    let loading = member.loading();
    let measured = loading.and_then(|load| Some((load.fraction()?, load.total?, load.rate?)));
    match measured.zip(loading) {
        Some(((fraction, total, rate), load)) => {
            let (bar, percent) = (theme.bar(fraction, 8), (100.0 * fraction).floor());
            let (total, rate, from) = (show::size(total), show::rate(rate), list(&load.from));
            format!("catching up {bar} {percent}% of {total} from {from}, {rate}")
        }
        None => format!("catching up: {}", describe_loading(loading)),
    }
}

//! Facts of the cluster state as words, the same in tables and on screen. `-` stands for unknown.

mod findings;
mod jobs;
mod nodes;
mod stores;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use zwerm_core::averaging::{MemberRole, MemberStatus, Stage, StepStatus};
pub use zwerm_core::cluster::show_size as size;
use zwerm_core::cluster::{count, list};
use zwerm_core::diagnosis::{Cost, Impact, Run, ServedModel};
use zwerm_core::serving::{Hop, Request};
use zwerm_proto::units::show_bandwidth;

pub use self::findings::{Clause, clauses};
pub use self::jobs::{dataset, file_state, job_fraction, job_state, job_text, progress, telling};
pub use self::nodes::{NODE_COLUMNS, node_details, node_row};
pub use self::stores::{
    STORE_COLUMNS, store_contents, store_deed, store_endpoint, store_key, store_row,
    store_settings, store_waiter,
};

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub fn stage(stage: Stage) -> String {
    stage.as_str().replace('_', " ")
}

pub fn rate(bytes_a_second: u64) -> String {
    format!("{}/s", size(bytes_a_second))
}

pub fn weight(weight: f64) -> String {
    let plain = weight.to_string();
    match plain.len() {
        0..=6 => plain,
        _ if (0.001..1_000.0).contains(&weight) => format!("{weight:.3}").chars().take(6).collect(),
        _ => format!("{weight:.1e}"),
    }
}

/// Three digits that matter: `0.0412`, `2.41`, `318`, `12.7k`.
pub fn figure(value: f64) -> String {
    // Rounded first, since that may carry it into the next power of ten.
    let value: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    match value.abs() {
        0.0 => "0".to_owned(),
        ..0.001 | 1e9.. => format!("{value:.1e}"),
        size @ ..1e3 => format!("{value:.0$}", (2.0 - size.log10().floor()) as usize),
        ..1e6 => figure(value / 1e3) + "k",
        1e6.. => figure(value / 1e6) + "M",
        _ => value.to_string(),
    }
}

pub fn moved(step: &StepStatus) -> String {
    or_dash((step.bytes_moved > 0).then(|| size(step.bytes_moved)))
}

/// Such as `awaiting trigger 3/4`.
pub fn run_stage(run: &Run) -> String {
    match run.stage() {
        (Stage::Idle, 0) => "no live member".to_owned(),
        (Stage::Idle, _) if run.trains() => "computing".to_owned(),
        (Stage::LookingForGroup, members) if run.shares() => {
            format!("waiting {members}/{}", run.live().count())
        }
        (Stage::RunningAllreduce, members) if run.shares() => {
            format!("mixing {members}/{}", run.live().count())
        }
        _ if run.trains() && run.steps().all(StepStatus::is_ahead_of_time) => {
            "computing".to_owned()
        }
        (Stage::Idle, _) => "idle".to_owned(),
        (furthest, members) => format!("{} {members}/{}", stage(furthest), run.live().count()),
    }
}

pub fn last_round(run: &Run) -> String {
    or_dash(
        run.last_round()
            .map(|(ago, took)| format!("{ago} ago, took {took}")),
    )
}

pub fn cost(cost: &Cost) -> String {
    let word = match cost.impact {
        Impact::Breaks => "breaks",
        Impact::Harmless => "fine",
    };
    format!("{word}: {}", cost.text)
}

pub const MEMBER_COLUMNS: [&str; 9] = [
    "RUN", "MEMBER", "ROLE", "TENSORS", "CODEC", "ROUND", "LINK", "REDUCES", "CUT FROM",
];

pub fn member_row(member: &MemberStatus) -> [String; 9] {
    let has_tensors = member.role != MemberRole::Auxiliary;
    [
        member.run.to_string(),
        member.name.to_string(),
        member.role.as_str().to_owned(),
        or_dash(has_tensors.then(|| size(member.bytes))),
        or_dash(has_tensors.then(|| codec(member))),
        member.round.to_string(),
        or_dash(link(member)),
        or_dash(share(member)),
        or_dash((!member.cuts.is_empty()).then(|| list(member.cuts.keys()))),
    ]
}

pub fn codec(member: &MemberStatus) -> String {
    (member.shares.clone()).unwrap_or_else(|| member.codec.to_string())
}

pub fn link(member: &MemberStatus) -> Option<String> {
    let source = if member.bandwidth_declared {
        " (declared)"
    } else {
        ""
    };
    Some(format!("{}{source}", show_bandwidth(member.bandwidth?)))
}

pub fn share(member: &MemberStatus) -> Option<String> {
    Some(format!("{:.0}%", 100.0 * member.share?))
}

pub fn run_line(run: &Run) -> String {
    let last = run
        .last_round()
        .map_or(String::new(), |_| format!(" ({})", last_round(run)));
    let members = count(run.live().count(), "member");
    format!(
        "run {}: {members}, round {}{last}, {}",
        run.name,
        run.round(),
        run_stage(run)
    )
}

pub fn time(unix_ms: i64, zone: &TimeZone, format: &str) -> String {
    let time = Timestamp::from_millisecond(unix_ms).unwrap_or_default();
    time.to_zoned_datetime(zone.clone())
        .strftime(format)
        .to_string()
}

pub fn model_state(model: &ServedModel) -> String {
    let ((least, blocks), all) = (model.bottleneck(), model.shape().map(|shape| shape.blocks));
    match all.map(|all| count(all, "block")) {
        None if model.servers.is_empty() => "it has no server".to_owned(),
        None => "no server has read it yet".to_owned(),
        Some(all) if least > 0.0 && !model.failing.is_empty() => {
            let nodes = list(model.failing.iter().map(|(node, _)| node));
            format!("{all}, complete; but its requests fail on {nodes}")
        }
        Some(all) if least > 0.0 => {
            format!(
                "{all}, complete; the bottleneck is {} tokens/s at {}",
                figure(least),
                list(blocks)
            )
        }
        Some(all) => format!("{all}, incomplete; no server has {}", list(blocks)),
    }
}

/// Of its prompt, and made so far.
pub fn request_tokens(request: &Request) -> String {
    format!("{}+{}", request.prompt_tokens, request.tokens)
}

/// With what it waits for or how it ended, unless all is well.
pub fn request_route(request: &Request) -> String {
    let hop = |hop: &Hop| {
        let millis = hop
            .seconds
            .map(|seconds| format!(" {:.1}ms", 1e3 * seconds.as_secs_f64()));
        hop.label.clone() + &millis.unwrap_or_default()
    };
    let route = request
        .route
        .iter()
        .map(hop)
        .collect::<Vec<_>>()
        .join(" > ");
    let state = match (&request.ending, &request.wait) {
        (Some(ending), _) => Some(ending.clone()),
        (None, wait) => wait
            .as_ref()
            .map(|wait| format!("waits {} for {wait}", request.waited)),
    };
    let failovers = (request.failovers > 0).then(|| count(request.failovers as usize, "failover"));
    let parts = [
        state,
        Some(route).filter(|route| !route.is_empty()),
        failovers,
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_figure_has_three_digits_even_where_rounding_carries() {
        let shown = [0.041_23, 0.999_99, 99.96, 999.7, 12_740.0, f64::NAN].map(super::figure);
        assert_eq!(shown, ["0.0412", "1.00", "100", "1.00k", "12.7k", "NaN"]);
    }
}

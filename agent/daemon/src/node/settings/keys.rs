//! The keys of the settings: what each sets, and which one a mistyped name may mean.

use toml::Value;
use zwerm_proto::units::{parse_address, parse_bandwidth, parse_size};
use zwerm_proto::{Failure, FailureKind};

use super::Settings;
use super::values::{between, boolean, group, lanes, list_of, parsed, path, span, text};

type Setter = fn(&mut Settings, &Value) -> Result<(), String>;

/// Every key, with the function that parses its value into the settings. `docs/agent.md` describes
/// each.
pub const KEYS: [(&str, Setter); 29] = [
    ("name", |s, v| parsed(v).map(|name| s.name = Some(name))),
    ("state_dir", |s, v| {
        path(&text(v)?).map(|path| s.state_dir = Some(path))
    }),
    ("listen", |s, v| {
        parse_address(&text(v)?).map(|address| s.listen = Some(address))
    }),
    ("advertise", |s, v| {
        parse_address(&text(v)?).map(|address| s.advertise = Some(address))
    }),
    ("join", |s, v| text(v).map(|token| s.join = Some(token))),
    ("data.roots", |s, v| {
        list_of(v, path).map(|roots| s.data_roots = roots)
    }),
    ("data.jobs", |s, v| {
        between(v, 1, 64).map(|jobs| s.data_jobs = jobs)
    }),
    ("data.queue", |s, v| {
        between(v, 0, 256).map(|length| s.data_queue = length)
    }),
    ("checkpoints.dir", |s, v| {
        path(&text(v)?).map(|path| s.checkpoints_dir = Some(path))
    }),
    ("checkpoints.keep", |s, v| {
        between(v, 1, 16).map(|number| s.checkpoints_keep = number)
    }),
    ("checkpoints.copies", |s, v| {
        between(v, 1, 8).map(|number| s.checkpoints_copies = number)
    }),
    ("socket.group", |s, v| {
        group(&text(v)?).map(|group| s.socket_group = Some(group))
    }),
    ("log.level", |s, v| {
        parsed(v).map(|level| s.log_level = level)
    }),
    ("metrics.address", |s, v| {
        let address = text(v)?;
        let has_port = (address.rsplit_once(':')).is_some_and(|(_, p)| p.parse::<u16>().is_ok());
        s.metrics = Some(address);
        if has_port {
            Ok(())
        } else {
            Err("write HOST:PORT".to_owned())
        }
    }),
    ("net.peers", |s, v| {
        list_of(v, parse_address).map(|peers| s.peers = peers)
    }),
    ("net.threads", |s, v| {
        between(v, 1, 256).map(|threads| s.threads = threads)
    }),
    ("net.lanes", |s, v| {
        lanes(&text(v)?.to_lowercase()).map(|plain| s.plain_lanes = plain)
    }),
    ("net.bandwidth", |s, v| {
        parse_bandwidth(&text(v)?).map(|rate| s.bandwidth = Some(rate))
    }),
    ("net.heartbeat", |s, v| {
        span(v).map(|span| s.detector.heartbeat = span)
    }),
    ("net.suspect_after", |s, v| {
        span(v).map(|span| s.detector.suspect_after = span)
    }),
    ("net.down_after", |s, v| {
        span(v).map(|span| s.detector.down_after = span)
    }),
    ("averaging.assist", |s, v| {
        let run = |name: &str| name.parse().map_err(|error| format!("{error}"));
        list_of(v, run).map(|runs| s.assist = runs)
    }),
    ("averaging.patience", |s, v| {
        span(v).map(|span| s.averaging.patience = span)
    }),
    ("averaging.assembly", |s, v| {
        span(v).map(|span| s.averaging.assembly = span)
    }),
    ("averaging.stall", |s, v| {
        span(v).map(|span| s.averaging.stall = span)
    }),
    ("serving.queue", |s, v| {
        parsed(v).map(|length| s.serving_queue = length)
    }),
    ("serving.replay_memory", |s, v| {
        parse_size(&text(v)?).map(|bytes| s.replay_memory = bytes)
    }),
    ("tasks.enabled", |s, v| {
        boolean(v).map(|is_enabled| s.tasks_enabled = is_enabled)
    }),
    ("worker.program", |s, v| {
        path(&text(v)?).map(|path| s.worker = Some(path))
    }),
];

/// The key that an environment variable sets, if any. Other programs have `ZWERM_*` variables too,
/// so an unknown variable is an error only if it is one typo away from a setting.
pub fn key_of_variable(name: &str) -> Result<Option<&'static str>, Failure> {
    if !name.starts_with("ZWERM_") {
        return Ok(None);
    }
    let distances = KEYS.iter().map(|(key, _)| {
        let variable = format!("ZWERM_{}", key.replace('.', "_").to_uppercase());
        (strsim::damerau_levenshtein(name, &variable), *key, variable)
    });
    match distances.min() {
        Some((0, key, _)) => Ok(Some(key)),
        Some((1, _, meant)) => {
            let failure = FailureKind::Usage.because(format!("the variable {name} is no setting"));
            Err(failure.hint(format!("did you mean {meant}?")))
        }
        _ => Ok(None),
    }
}

/// The known key that is most like `key`, for an error's hint. The parts after the last dot are
/// compared too, since a key is often put in the wrong table.
pub fn nearest(key: &str) -> &'static str {
    let last = |key: &str| key.rsplit('.').next().unwrap_or(key).to_lowercase();
    let likeness = |known: &str| {
        strsim::normalized_damerau_levenshtein(known, key)
            + strsim::normalized_damerau_levenshtein(&last(known), &last(key))
    };
    let known = KEYS.iter().map(|(known, _)| *known);
    known
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default()
}

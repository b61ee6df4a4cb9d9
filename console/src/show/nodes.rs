//! A node and its hardware as text.

use zwerm_core::cluster::{Disk, Duration, Gpu, Gpus, NodeState, Readings, count, list};
use zwerm_core::diagnosis::{ClusterState, Cost, Impact, NodeInfo};

use super::values::{or_dash, rate, size};

pub const NODE_COLUMNS: [&str; 9] = [
    "NODE",
    "STATE",
    "HEARD",
    "CPU",
    "MEMORY",
    "DISK FREE",
    "GPU",
    "MEMBERS",
    "ADDRESS",
];

/// A node's cells under `NODE_COLUMNS`.
pub fn node_row(cluster_state: &ClusterState, node: &NodeInfo) -> [String; 9] {
    let readings = node.readings();
    let heard = node.silent_for.map(|ago| match ago.as_secs_f64() {
        ..1.5 => "now".to_owned(),
        _ => format!("{ago} ago"),
    });
    let memory_percent = |readings: &Readings| {
        100 * u128::from(readings.memory_used) / u128::from(readings.memory_total.max(1))
    };
    let least_free = |readings: &Readings| readings.disks.iter().map(|disk| disk.free).min();
    let is_drained = node.state == NodeState::Up && cluster_state.drains.contains_key(&node.name);
    let state = if is_drained {
        "drained"
    } else {
        node.state.as_str()
    };
    let gpus = readings.and_then(|readings| readings.gpus.as_ref());
    let summary = node.summary.as_ref();
    [
        node.name.to_string(),
        state.to_owned(),
        or_dash(heard),
        or_dash(readings.map(|readings| format!("{}%", readings.cpu_percent))),
        or_dash(readings.map(|readings| format!("{}%", memory_percent(readings)))),
        or_dash(readings.and_then(least_free).map(size)),
        or_dash(gpus.map(gpus_in_brief)),
        or_dash((node.state != NodeState::Down).then_some(node.averaging.members.len())),
        or_dash(summary.and_then(|summary| summary.addresses.first())),
    ]
}

/// The mean load and the number of GPUs, such as `97% of 8`.
fn gpus_in_brief(gpus: &Gpus) -> String {
    let number = gpus.devices.len();
    let loads: Vec<_> = gpus
        .devices
        .iter()
        .filter_map(|gpu| gpu.load_percent.map(u64::from))
        .collect();
    if gpus.hung_for.is_some() {
        "hung".to_owned()
    } else if gpus.trouble.is_some() {
        "unknown".to_owned()
    } else if number == 0 {
        "no GPU".to_owned()
    } else if loads.is_empty() {
        count(number, "GPU")
    } else {
        let mean = loads.iter().sum::<u64>() / loads.len() as u64;
        format!("{mean}% of {number}")
    }
}

/// The lines of `zwerm node show`: the agent, its work, the machine, each disk and each GPU.
pub fn node_details(cluster_state: &ClusterState, node: &NodeInfo) -> Vec<String> {
    let Some((summary, age)) = node.summary.as_ref().zip(node.summary_age) else {
        return vec!["Nothing recent is known of it.".to_owned()];
    };
    let mut lines = vec![format!(
        "zwermd {}, pid {} on {}, at {}; up {}, as of {} ago.",
        summary.version,
        summary.pid,
        summary.host,
        summary.addresses.join(", "),
        summary.uptime,
        Duration::from_secs(age.as_secs_f64() as u64)
    )];
    if let Some(relays) = &summary.relays {
        lines.push(match relays.is_empty() {
            true => "It cannot be dialled, and has no relay.".to_owned(),
            false => format!(
                "It cannot be dialled, but can be reached through {}.",
                list(relays)
            ),
        });
    }
    if let Some(by) = cluster_state.drains.get(&node.name) {
        lines.push(format!("{by} has drained it."));
    }
    let work = node.work();
    if !work.is_empty() {
        let verb = match node.state {
            NodeState::Down => "had",
            _ => "has",
        };
        lines.push(format!("It {verb} {}.", list(work)));
    }
    let Some(readings) = node.readings() else {
        return lines;
    };
    lines.push(format!(
        "{}, {} of {} of memory; network {} in, {} out.",
        count(readings.cores, "core"),
        size(readings.memory_used),
        size(readings.memory_total),
        rate(readings.receive_rate),
        rate(readings.send_rate)
    ));
    lines.extend(readings.disks.iter().map(disk_line));
    lines.extend(readings.gpus.iter().flat_map(gpu_lines));
    lines
}

/// One line of what draining a node would cost.
pub fn cost(cost: &Cost) -> String {
    let word = match cost.impact {
        Impact::Breaks => "breaks",
        Impact::Harmless => "fine",
    };
    format!("{word}: {}", cost.text)
}

fn disk_line(disk: &Disk) -> String {
    if let Some(duration) = disk.hung_for {
        return format!("Disk {}: no answer for {duration}.", disk.mount);
    }
    let mut line = format!(
        "Disk {}: {} of {} free",
        disk.mount,
        size(disk.free),
        size(disk.total)
    );
    if disk.inodes_total > 0 {
        let percent = 100.0 * disk.inodes_free as f64 / disk.inodes_total as f64;
        line += &format!(", {percent:.0}% of inodes free");
    }
    if let Some(left) = disk.full_in() {
        line += &format!("; full in {left}");
    }
    line + "."
}

fn gpu_lines(gpus: &Gpus) -> Vec<String> {
    if let Some(duration) = gpus.hung_for {
        return vec![format!("The GPU driver has not answered for {duration}.")];
    }
    if let Some(trouble) = &gpus.trouble {
        return vec![format!("The GPU driver cannot be read: {trouble}.")];
    }
    let Some(driver) = &gpus.driver else {
        return vec!["It has no GPU.".to_owned()];
    };
    let devices = gpus.devices.iter().map(gpu_line);
    devices.chain([format!("GPU driver {driver}.")]).collect()
}

fn gpu_line(gpu: &Gpu) -> String {
    let memory = gpu.memory_used.zip(gpu.memory_total);
    let ecc_errors = gpu
        .ecc_corrected
        .zip(gpu.ecc_uncorrected)
        .filter(|errors| *errors != (0, 0));
    let limit = gpu
        .watts_limit
        .map_or(String::new(), |watts| format!(" of {watts}"));
    let facts = [
        gpu.lost.then(|| "missing".to_owned()),
        gpu.load_percent.map(|load| format!("{load}%")),
        memory.map(|(used, total)| format!("{} of {}", size(used), size(total))),
        gpu.celsius.map(|celsius| format!("{celsius} C")),
        gpu.watts.map(|watts| format!("{watts}{limit} W")),
        gpu.throttled
            .as_ref()
            .map(|cause| format!("slowed by {cause}")),
        ecc_errors.map(|(corrected, rest)| format!("ECC {corrected} corrected and {rest} not")),
        (!gpu.xids.is_empty()).then(|| format!("Xid {}", list(&gpu.xids))),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    format!("GPU {} {}: {}.", gpu.index, gpu.name, facts.join(", "))
}

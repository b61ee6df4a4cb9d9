//! A node and its machine in words.

use zwerm_core::cluster::{Disk, Gpu, Gpus, NodeState, Readings, count, list};
use zwerm_core::diagnosis::{ClusterState, NodeInfo};

use super::{or_dash, rate, size};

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

pub fn node_row(cluster_state: &ClusterState, node: &NodeInfo) -> [String; 9] {
    let readings = node.readings();
    let heard = node.silent_for.map(|span| match span.as_secs_f64() {
        ..1.5 => "now".to_owned(),
        _ => format!("{span} ago"),
    });
    let memory = |r: &Readings| 100 * u128::from(r.memory_used) / u128::from(r.memory_total.max(1));
    let least_free = |r: &Readings| r.disks.iter().map(|disk| disk.free).min().or(r.disk_free);
    let state = match cluster_state.drains.contains_key(&node.name) {
        true if node.state == NodeState::Up => "drained",
        _ => node.state.as_str(),
    };
    [
        node.name.to_string(),
        state.to_owned(),
        or_dash(heard),
        or_dash(readings.map(|readings| format!("{}%", readings.cpu_percent))),
        or_dash(readings.map(|readings| format!("{}%", memory(readings)))),
        or_dash(readings.and_then(least_free).map(size)),
        or_dash(readings.and_then(|r| r.gpus.as_ref()).map(gpus_in_brief)),
        or_dash((node.state != NodeState::Down).then_some(node.averaging.members.len())),
        or_dash(node.summary.as_ref().and_then(|s| s.addresses.first())),
    ]
}

fn gpus_in_brief(gpus: &Gpus) -> String {
    let loads: Vec<_> = gpus.devices.iter().filter_map(|g| g.load_percent).collect();
    let (sum, number) = (
        loads.iter().map(|&load| u64::from(load)).sum::<u64>(),
        gpus.devices.len(),
    );
    match (gpus.hung_for, &gpus.trouble) {
        (Some(_), _) => "hung".to_owned(),
        (_, Some(_)) => "unknown".to_owned(),
        _ if number == 0 => "no GPU".to_owned(),
        _ if loads.is_empty() => count(number, "GPU"),
        _ => format!("{}% of {number}", sum / loads.len() as u64),
    }
}

/// A sentence for the agent, one for the machine, and one for each disk and each GPU.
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
        zwerm_core::cluster::Duration::from_secs(age.as_secs_f64() as u64),
    )];
    lines.extend(
        summary
            .relays
            .as_ref()
            .map(|relays| match relays.is_empty() {
                true => "It cannot be dialled, and has no relay.".to_owned(),
                false => format!(
                    "It cannot be dialled, but can be reached through {}.",
                    list(relays)
                ),
            }),
    );
    if let Some(by) = cluster_state.drains.get(&node.name) {
        lines.push(format!("{by} has drained it."));
    }
    if let Some(work) = Some(node.work()).filter(|work| !work.is_empty()) {
        let verb = if node.state == NodeState::Down {
            "had"
        } else {
            "has"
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
        rate(readings.send_rate),
    ));
    lines.extend(readings.disks.iter().map(disk));
    lines.extend(readings.gpus.iter().flat_map(gpus));
    lines
}

fn disk(disk: &Disk) -> String {
    if let Some(span) = disk.hung_for {
        return format!("Disk {}: no answer for {span}.", disk.mount);
    }
    let (free, total) = (size(disk.free), size(disk.total));
    let inodes = (disk.inodes_total > 0).then(|| {
        let share = 100.0 * disk.inodes_free as f64 / disk.inodes_total as f64;
        format!(", {share:.0}% of inodes free")
    });
    let forecast = disk.full_in().map(|left| format!("; full in {left}"));
    let more: String = inodes.into_iter().chain(forecast).collect();
    format!("Disk {}: {free} of {total} free{more}.", disk.mount)
}

fn gpus(gpus: &Gpus) -> Vec<String> {
    match (gpus.hung_for, &gpus.trouble, &gpus.driver) {
        (Some(span), ..) => vec![format!("The GPU driver has not answered for {span}.")],
        (_, Some(trouble), _) => vec![format!("The GPU driver cannot be read: {trouble}.")],
        (.., None) => vec!["It has no GPU.".to_owned()],
        (.., Some(driver)) => (gpus
            .devices
            .iter()
            .map(gpu)
            .chain([format!("GPU driver {driver}.")]))
        .collect(),
    }
}

fn gpu(gpu: &Gpu) -> String {
    let memory = gpu.memory_used.zip(gpu.memory_total);
    let ecc = gpu.ecc_corrected.zip(gpu.ecc_uncorrected);
    let limit = gpu
        .watts_limit
        .map_or(String::new(), |w| format!(" of {w}"));
    let facts = [
        gpu.lost.then(|| "missing".to_owned()),
        gpu.load_percent.map(|load| format!("{load}%")),
        memory.map(|(used, all)| format!("{} of {}", size(used), size(all))),
        gpu.celsius.map(|celsius| format!("{celsius} C")),
        gpu.watts.map(|watts| format!("{watts}{limit} W")),
        (gpu.throttled.as_ref()).map(|cause| format!("slowed by {cause}")),
        (ecc.filter(|errors| *errors != (0, 0)))
            .map(|(mild, grave)| format!("ECC {mild} corrected and {grave} not")),
        (!gpu.xids.is_empty()).then(|| format!("Xid {}", list(&gpu.xids))),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    format!("GPU {} {}: {}.", gpu.index, gpu.name, facts.join(", "))
}

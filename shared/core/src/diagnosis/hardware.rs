//! Findings about a machine: its disks, its GPUs, its memory and the agent's descriptors.
//!
//! Start at [`hardware_findings`], which diagnoses one node.

use std::collections::BTreeMap;

use super::{ClusterState, Finding, FindingKind, NodeInfo, Remedy, Severity};
use crate::cluster::{Disk, Duration, Gpu, Gpus, NodeName, Readings, count, list, show_size};

/// A disk is nearly full when its free space is below both this share and this many bytes.
const NEARLY_FULL: (f64, u64) = (0.1, 10_000_000_000);
/// The same limits for a disk that is full.
const FULL: (f64, u64) = (0.01, 100_000_000);
/// A disk is nearly out of inodes when less than this share of them is free.
const FEW_INODES: f64 = 0.02;
/// A disk that will be full this soon is a finding.
const SOON: Duration = Duration::from_secs(600);
/// Memory is low when less than this share of it is free.
const LITTLE_MEMORY: f64 = 0.03;
/// An agent is low on file descriptors when it uses this share of its limit.
const MOST_DESCRIPTORS: f64 = 0.9;

/// The findings of all machines. Agents that share a machine report its faults once.
pub(super) fn findings(cluster: &ClusterState) -> Vec<Finding> {
    let mut findings = BTreeMap::<_, Finding>::new();
    for node in cluster.live() {
        let Some((summary, readings)) = node.summary.as_ref().zip(node.readings()) else {
            continue;
        };
        for finding in hardware_findings(&node.name, readings) {
            let users = gpu_users(node, readings, &finding);
            let finding = finding.with_evidence(users);
            // Without the node's name, the ids of agents on one host are equal, and so merge.
            // Each agent has its own descriptors.
            let id_on_host = match finding.kind {
                FindingKind::DescriptorsLow => finding.id.clone(),
                _ => finding.id.replacen(&format!(":{}", node.name), "", 1),
            };
            findings
                .entry((&summary.host, id_on_host))
                .and_modify(|first| first.nodes.push(node.name.clone()))
                .or_insert(finding);
        }
    }
    findings.into_values().collect()
}

/// The servers on the GPU that a finding is about. `CUDA_VISIBLE_DEVICES` renumbers GPUs for them,
/// so they are found by UUID.
fn gpu_users(node: &NodeInfo, readings: &Readings, finding: &Finding) -> Option<String> {
    let mut gpus = readings.gpus.as_ref()?.devices.iter();
    let gpu = gpus.find(|gpu| finding.id == gpu_id(&node.name, gpu))?;
    let servers = node.serving.servers.iter();
    let users: Vec<_> = servers
        .filter(|server| server.gpu.is_some() && server.gpu == gpu.uuid)
        .map(|server| format!("{} as {}", server.model, server.device))
        .collect();
    (!users.is_empty()).then(|| format!("it serves {}", list(users)))
}

fn gpu_id(node: &NodeName, gpu: &Gpu) -> String {
    format!("gpu:{node}:{}", gpu.index)
}

/// The findings about one node's readings.
pub fn hardware_findings(node: &NodeName, readings: &Readings) -> Vec<Finding> {
    let disks = readings
        .disks
        .iter()
        .filter_map(|disk| disk_finding(node, disk));
    let gpus = readings
        .gpus
        .iter()
        .flat_map(|gpus| gpu_findings(node, gpus));
    let all = disks.chain(gpus).chain(memory_finding(node, readings));
    (all.chain(descriptors_finding(node, readings)))
        .map(|finding| {
            finding
                .on([node.clone()])
                .with_remedies([Remedy::ShowNode(node.clone())])
        })
        .collect()
}

fn disk_finding(node: &NodeName, disk: &Disk) -> Option<Finding> {
    let mount = &disk.mount;
    let id = format!("disk:{node}:{}", disk.mount);
    if let Some(span) = disk.hung_for {
        let text = format!("the disk {mount} of {node} has not answered for {span}");
        let remedy = "see to that mount or its server: whatever touches it waits";
        return Some(Finding::new(id, FindingKind::DiskHung, text, remedy));
    }
    let limit = |(share, bytes): (f64, u64)| ((share * disk.total as f64) as u64).min(bytes);
    // Hysteresis: a disk whose free space hovers round a limit keeps its finding, because its
    // recent minimum is tested. A disk with twice the limit free loses the finding at once.
    let is_below = |mark| disk.least_free < limit(mark) && disk.free < 2 * limit(mark);
    let lacks_inodes = (disk.inodes_free as f64) < FEW_INODES * disk.inodes_total as f64;
    let soon = disk.full_in().filter(|left| *left < SOON);
    let has_no_inodes = disk.inodes_total > 0 && disk.inodes_free == 0;
    let (severity, state) = match soon {
        _ if is_below(FULL) => (Severity::Grave, "is full"),
        _ if has_no_inodes => (Severity::Grave, "has no inodes left"),
        _ if is_below(NEARLY_FULL) => (Severity::Warning, "is nearly full"),
        _ if lacks_inodes => (Severity::Warning, "is nearly out of inodes"),
        Some(_) if disk.free < disk.total / 5 => (Severity::Warning, "is filling"),
        Some(_) => (Severity::Note, "is filling"),
        None => return None,
    };
    let (free, total) = (show_size(disk.free), show_size(disk.total));
    let forecast = disk.full_in().filter(|_| severity != Severity::Grave);
    let forecast = forecast.map_or(String::new(), |left| format!(", and none in {left}"));
    let text = format!("the disk {mount} of {node} {state}: {free} of {total} free{forecast}");
    let remedy = "delete or move files there; `zwerm job list` shows the jobs that write";
    let inodes = (disk.inodes_total > 0).then(|| {
        format!(
            "{} of {} inodes are free",
            disk.inodes_free, disk.inodes_total
        )
    });
    let rate = (disk.fill_rate).map(|rate| format!("it fills at {}/s", show_size(rate)));
    let finding = Finding::new(id, FindingKind::DiskFull, text, remedy);
    Some(
        finding
            .with_severity(severity)
            .with_evidence(inodes)
            .with_evidence(rate),
    )
}

fn gpu_findings(node: &NodeName, gpus: &Gpus) -> Vec<Finding> {
    let (severity, state) = match (gpus.hung_for, &gpus.trouble) {
        (Some(span), _) => (Severity::Grave, format!("has not answered for {span}")),
        (_, Some(trouble)) => (Severity::Warning, format!("cannot be read: {trouble}")),
        _ => {
            return gpus
                .devices
                .iter()
                .filter_map(|gpu| gpu_finding(node, gpu))
                .collect();
        }
    };
    let text = format!("the GPU driver of {node} {state}");
    let remedy = format!("`zwerm node drain {node}`, and reload the driver or reboot");
    let id = format!("gpu:{node}:driver");
    vec![Finding::new(id, FindingKind::GpuFault, text, remedy).with_severity(severity)]
}

/// A GPU error, as NVIDIA's catalogue describes it.
struct Xid {
    meaning: &'static str,
    /// The hardware is at fault, rather than a program.
    is_hardware_fault: bool,
}

fn xid(code: u64) -> Xid {
    let (meaning, is_hardware_fault) = match code {
        13 | 31 | 43 | 45 => ("a fault of a program on it", false),
        63 | 92 | 94 => ("a memory error that it has contained", false),
        48 | 64 | 95 | 140 => ("a memory error that it could not correct", true),
        74 => ("an NVLink error", true),
        79 => ("it has fallen off the bus", true),
        119 | 120 => ("its system processor has failed", true),
        _ => ("see NVIDIA's catalogue", false),
    };
    Xid {
        meaning,
        is_hardware_fault,
    }
}

fn gpu_finding(node: &NodeName, gpu: &Gpu) -> Option<Finding> {
    let replace = format!("`zwerm node drain {node}`, then reset or replace that GPU");
    let worst = gpu
        .xids
        .iter()
        .copied()
        .max_by_key(|code| xid(*code).is_hardware_fault);
    let had = |code| format!("has had Xid {code}: {}", xid(code).meaning);
    let fault = FindingKind::GpuFault;
    let grave = Severity::Grave;
    let (kind, severity, state, remedy) = match (worst, gpu.ecc_uncorrected, &gpu.throttled) {
        (Some(code), ..) if xid(code).is_hardware_fault => (fault, grave, had(code), replace),
        _ if gpu.lost => (fault, grave, "is missing".to_owned(), replace),
        (_, Some(errors @ 1..), _) => {
            let errors = count(errors as usize, "uncorrected ECC error");
            (fault, grave, format!("has had {errors}"), replace)
        }
        (Some(code), ..) => {
            let remedy = format!("look at that program and at dmesg; if it recurs, {replace}");
            (fault, Severity::Warning, had(code), remedy)
        }
        (_, _, Some(cause)) => (
            FindingKind::GpuThrottled,
            Severity::Warning,
            format!("is slowed by {cause}"),
            "check its cooling and its power supply".to_owned(),
        ),
        _ => return None,
    };
    let facts = [
        gpu.uuid.clone(),
        gpu.celsius.map(|celsius| format!("{celsius} C")),
        gpu.watts.map(|watts| format!("{watts} W")),
        (gpu.ecc_corrected).map(|errors| count(errors as usize, "corrected ECC error")),
        (!gpu.xids.is_empty()).then(|| format!("Xid {} in the last hour", list(&gpu.xids))),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    let facts = (!facts.is_empty()).then(|| format!("{}: {}", gpu.name, facts.join(", ")));
    let id = gpu_id(node, gpu);
    let text = format!("GPU {} of {node} {state}", gpu.index);
    Some(
        Finding::new(id, kind, text, remedy)
            .with_severity(severity)
            .with_evidence(facts)
            .with_remedies((severity == grave).then(|| Remedy::Drain(node.clone()))),
    )
}

fn memory_finding(node: &NodeName, readings: &Readings) -> Option<Finding> {
    let total = readings.memory_total;
    let free = total.saturating_sub(readings.memory_used);
    ((free as f64) < LITTLE_MEMORY * total as f64).then(|| {
        let text = format!(
            "{node} has {} of {} of memory left",
            show_size(free),
            show_size(total)
        );
        let remedy = "when none is left, the kernel kills the largest process";
        Finding::new(
            format!("memory:{node}"),
            FindingKind::MemoryLow,
            text,
            remedy,
        )
        .with_severity(Severity::Note)
    })
}

fn descriptors_finding(node: &NodeName, readings: &Readings) -> Option<Finding> {
    let (open, limit) = readings.descriptors?;
    (open as f64 >= MOST_DESCRIPTORS * limit as f64).then(|| {
        let text = format!("the agent of {node} uses {open} of its {limit} file descriptors");
        let remedy = "raise its limit (LimitNOFILE, or ulimit -Hn), and restart it";
        let id = format!("descriptors:{node}");
        Finding::new(id, FindingKind::DescriptorsLow, text, remedy)
    })
}

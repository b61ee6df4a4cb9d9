//! Tells CPU devices from GPUs, by their names.

use zwerm_proto::serving::ServeJob;

/// A node's further CPU workers are `cpu:1`, `cpu:2` and so on.
pub fn is_cpu(device: &str) -> bool {
    device.starts_with("cpu")
}

/// Among how many of this job's workers the CPU is divided.
pub fn cpu_sharers(job: &ServeJob) -> usize {
    (job.devices.iter().filter(|device| is_cpu(device)).count()).max(1)
}

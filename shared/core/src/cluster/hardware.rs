//! A machine's hardware readings. Sizes are in bytes, and rates in bytes a second.
//!
//! Start at [`Readings`].

use serde::{Deserialize, Serialize};

use super::Duration;

/// One sample of a machine's CPU, memory, network, disks and GPUs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Readings {
    pub cores: usize,
    /// The load of all cores together, from 0 to 100.
    pub cpu_percent: f64,
    pub memory_used: u64,
    pub memory_total: u64,
    /// The free space of the file system that holds the state folder.
    pub disk_free: Option<u64>,
    pub receive_rate: u64,
    pub send_rate: u64,
    /// The file systems that hold the state folder and the data roots.
    pub disks: Vec<Disk>,
    /// The GPUs, or `None` until the driver has been looked for.
    pub gpus: Option<Gpus>,
    /// How many file descriptors the agent has open, and its limit.
    pub descriptors: Option<(u64, u64)>,
}

/// One file system.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    /// The mount point, or the folder itself until that is known.
    pub mount: String,
    pub free: u64,
    pub total: u64,
    /// The least free space in the last half minute.
    pub least_free: u64,
    pub inodes_free: u64,
    /// The number of inodes, or 0 on a file system that does not count them.
    pub inodes_total: u64,
    /// How fast the disk is filling, if it has done so steadily for half a minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fill_rate: Option<u64>,
    /// How long the disk has not answered. The other figures are from before it hung.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hung_for: Option<Duration>,
}

impl Disk {
    /// The time until the disk is full, if that is within a day.
    pub fn full_in(&self) -> Option<Duration> {
        let rate = self.fill_rate.filter(|rate| *rate > 0)?;
        Some((self.free as f64 / rate as f64).into())
            .filter(|left| *left < Duration::from_secs(86_400))
    }
}

/// A machine's GPUs. If `driver` and `trouble` are both `None`, it has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    pub devices: Vec<Gpu>,
    /// Why an installed driver cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
    /// The driver has not answered for this long, and `devices` are from before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hung_for: Option<Duration>,
}

/// One GPU. A figure that it does not report is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// The GPU's number in `nvidia-smi`.
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    pub name: String,
    /// The GPU was there when the agent started, and has disappeared.
    pub lost: bool,
    pub load_percent: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
    pub celsius: Option<u32>,
    pub watts: Option<u32>,
    pub watts_limit: Option<u32>,
    /// Why heat or the power supply slowed the GPU within the last minute.
    pub throttled: Option<String>,
    /// The corrected ECC errors since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    /// The codes of the last hour's Xid errors, the newest last.
    pub xids: Vec<u64>,
}

//! What a node reads off its machine. Sizes are in bytes, and rates in bytes a second.

use serde::{Deserialize, Serialize};

use super::Duration;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Readings {
    pub cores: usize,
    /// Of all cores together, 0 to 100.
    pub cpu_percent: f64,
    pub memory_used: u64,
    pub memory_total: u64,
    /// Of the file system that holds the state folder.
    pub disk_free: Option<u64>,
    pub receive_rate: u64,
    pub send_rate: u64,
    /// Those that hold the state folder and the data roots.
    pub disks: Vec<Disk>,
    /// Absent until the driver has been looked for.
    pub gpus: Option<Gpus>,
    /// How many the agent has open, and how many it may.
    pub descriptors: Option<(u64, u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Disk {
    /// Its mount point, or the folder itself until that is known.
    pub mount: String,
    pub free: u64,
    pub total: u64,
    /// Of the last half minute.
    pub least_free: u64,
    pub inodes_free: u64,
    /// 0 on a file system that does not count them.
    pub inodes_total: u64,
    /// How fast it has been filling, if it has done so steadily for half a minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fill_rate: Option<u64>,
    /// It has not answered for this long, and the figures are from before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hung_for: Option<Duration>,
}

impl Disk {
    /// No forecast reaches beyond a day.
    pub fn full_in(&self) -> Option<Duration> {
        let rate = self.fill_rate.filter(|rate| *rate > 0)?;
        Some((self.free as f64 / rate as f64).into())
            .filter(|left| *left < Duration::from_secs(86_400))
    }
}

/// With no driver and no trouble, the machine has no GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    pub devices: Vec<Gpu>,
    /// Why a driver that is there cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
    /// The driver has not answered for this long, and `devices` are from before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hung_for: Option<Duration>,
}

/// A figure that the card does not give is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    /// As `nvidia-smi` numbers it.
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuid: Option<String>,
    pub name: String,
    /// It was there when the agent started, and is no longer.
    pub lost: bool,
    pub load_percent: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
    pub celsius: Option<u32>,
    pub watts: Option<u32>,
    pub watts_limit: Option<u32>,
    /// Why heat or its power supply slowed it within the last minute.
    pub throttled: Option<String>,
    /// Since the driver was loaded.
    pub ecc_corrected: Option<u64>,
    pub ecc_uncorrected: Option<u64>,
    /// The codes of the last hour's Xid errors, the newest last.
    pub xids: Vec<u64>,
}

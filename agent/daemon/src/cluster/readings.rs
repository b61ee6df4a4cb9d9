//! Hardware readings, taken on a thread of their own because a hung file system must not hang the
//! agent.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sysinfo::{Networks, System};
use zwerm_core::cluster::Readings;

const INTERVAL: Duration = Duration::from_secs(2);
/// Readings older than this are withheld rather than passed off as current.
const SHELF_LIFE: Duration = Duration::from_secs(10);

pub struct Sampler {
    latest: Arc<Mutex<Option<(Readings, Instant)>>>,
}

impl Sampler {
    pub fn start(disk: PathBuf) -> Self {
        let latest = Arc::new(Mutex::new(None));
        let shared = latest.clone();
        std::thread::spawn(move || {
            if let Err(error) = sample(&disk, |readings| {
                *shared.lock() = Some((readings, Instant::now()))
            }) {
                tracing::warn!("cannot read this machine's load: {error}");
            }
        });
        Self { latest }
    }

    pub fn latest(&self) -> Option<Readings> {
        let latest = self.latest.lock().clone();
        latest
            .filter(|(_, taken)| taken.elapsed() < SHELF_LIFE)
            .map(|(readings, _)| readings)
    }
}

fn sample(disk: &Path, report: impl Fn(Readings)) -> Result<(), sysinfo::Error> {
    let (mut system, mut networks) = (System::new()?, Networks::new_with_refreshed_list()?);
    system.refresh_cpu_usage();
    let mut pause = sysinfo::MINIMUM_CPU_UPDATE_INTERVAL;
    loop {
        let began = Instant::now();
        std::thread::sleep(std::mem::replace(&mut pause, INTERVAL));
        system.refresh_cpu_usage();
        system.refresh_memory();
        networks.refresh(true);
        let rate = |bytes: u64| (bytes as f64 / began.elapsed().as_secs_f64()) as u64;
        let outward = || {
            networks
                .iter()
                .filter(|(name, _)| *name != "lo")
                .map(|(_, data)| data)
        };
        report(Readings {
            cores: system.cpus().len(),
            cpu_percent: f64::from(system.global_cpu_usage()).round(),
            memory_used: system.used_memory(),
            memory_total: system.total_memory(),
            disk_free: rustix::fs::statvfs(disk)
                .ok()
                .map(|stats| stats.f_bavail * stats.f_frsize),
            receive_rate: rate(outward().map(|data| data.received()).sum()),
            send_rate: rate(outward().map(|data| data.transmitted()).sum()),
        });
    }
}

//! Samples this machine's CPU, memory, network, disks and GPUs, for the node's summary.
//!
//! A disk or a driver may hang, so each source has a thread of its own. `Hardware::latest` only
//! reads their last results, and never blocks on a source.

mod disks;
mod gpus;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration as StdDuration, Instant};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use sysinfo::{Networks, System};
use tokio::sync::watch;
use zwerm_core::cluster::{Disk, Duration, Gpus, Readings};

const INTERVAL: StdDuration = StdDuration::from_secs(2);
/// A source that has given nothing for this long is hung.
const HUNG_AFTER: StdDuration = StdDuration::from_secs(8);
/// The folders beyond these are not watched.
const MAX_FOLDERS: usize = 8;

/// What one thread has last found, and when.
struct Source<T> {
    latest: Arc<Mutex<(T, Instant)>>,
}

impl<T: Clone + Send + 'static> Source<T> {
    /// Runs `sample` on a thread of its own, which reports each value through the function it is
    /// given.
    fn start(first: T, sample: impl FnOnce(&dyn Fn(T)) + Send + 'static) -> Self {
        let latest = Arc::new(Mutex::new((first, Instant::now())));
        let shared = latest.clone();
        let thread = std::thread::Builder::new().name("readings".to_owned());
        let sampling = move || sample(&|found| *shared.lock() = (found, Instant::now()));
        if let Err(error) = thread.spawn(sampling) {
            tracing::warn!("cannot start a thread for readings: {error}");
        }
        Self { latest }
    }

    /// The last value, and how long the thread has been hung, if it is.
    fn latest(&self) -> (T, Option<Duration>) {
        let (found, taken) = self.latest.lock().clone();
        let age = taken.elapsed();
        (found, (age >= HUNG_AFTER).then(|| age.into()))
    }
}

pub struct Hardware {
    system: Source<Option<Readings>>,
    disks: Vec<Source<Disk>>,
    gpus: Source<Option<Gpus>>,
}

impl Hardware {
    /// Starts the sampling threads. The disks of `folders` are watched, and the first must be the
    /// state folder. `drained` says whether this node is drained.
    pub fn start(
        folders: impl IntoIterator<Item = PathBuf>,
        drained: watch::Receiver<bool>,
    ) -> Self {
        let disk = |folder: PathBuf| {
            let unread = Disk {
                mount: folder.display().to_string(),
                ..Disk::default()
            };
            Source::start(unread, move |report| disks::sample(&folder, report))
        };
        Self {
            system: Source::start(None, |report| {
                if let Err(error) = sample(report) {
                    tracing::warn!("cannot read this machine's load: {error}");
                }
            }),
            disks: folders.into_iter().take(MAX_FOLDERS).map(disk).collect(),
            gpus: Source::start(None, move |report| gpus::sample(&drained, report)),
        }
    }

    /// The machine's last readings. Those that are too old are withheld or marked, and never passed
    /// off as current.
    pub fn latest(&self) -> Option<Readings> {
        let (Some(mut readings), None) = self.system.latest() else {
            return None;
        };
        for (index, (disk, hung_for)) in self.disks.iter().map(Source::latest).enumerate() {
            let is_known = disk.total > 0 && hung_for.is_none();
            if index == 0 {
                readings.disk_free = is_known.then_some(disk.free);
            }
            let is_new = readings.disks.iter().all(|other| other.mount != disk.mount);
            let has_reading_or_hangs = is_known || hung_for.is_some();
            if is_new && has_reading_or_hangs {
                readings.disks.push(Disk { hung_for, ..disk });
            }
        }
        readings.gpus = match self.gpus.latest() {
            (gpus, None) => gpus,
            (gpus, hung_for) => Some(Gpus {
                hung_for,
                ..gpus.unwrap_or_default()
            }),
        };
        Some(readings)
    }
}

/// Reports the load of the CPU, the memory and the network for ever.
fn sample(report: &dyn Fn(Option<Readings>)) -> Result<(), sysinfo::Error> {
    let mut system = System::new()?;
    let mut networks = Networks::new_with_refreshed_list()?;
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
        report(Some(Readings {
            cores: system.cpus().len(),
            cpu_percent: f64::from(system.global_cpu_usage()).round(),
            memory_used: system.used_memory(),
            memory_total: system.total_memory(),
            receive_rate: rate(outward().map(|data| data.received()).sum()),
            send_rate: rate(outward().map(|data| data.transmitted()).sum()),
            descriptors: descriptors(),
            ..Readings::default()
        }));
    }
}

/// How many file descriptors are open, and their limit.
fn descriptors() -> Option<(u64, u64)> {
    let limit = getrlimit(Resource::Nofile).current?;
    match std::fs::read_dir("/proc/self/fd") {
        Ok(open) => Some((open.count() as u64, limit)),
        // Listing them needs one more descriptor.
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
            Some((limit, limit))
        }
        Err(_) => None,
    }
}

//! The caller's handle on a running job: its progress, its cancellation, and which paths it may
//! open.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zwerm_core::jobs::Progress;

use crate::error::{Cannot, Result, failed};

type PathGuard = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;
type SkipListener = Box<dyn Fn(&str) + Send + Sync>;

/// No rate is reported until a phase has run for this long.
const MIN_RATE_WINDOW: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Control {
    pub gauge: Gauge,
    /// Approves each path that the job finds through a folder or an index. An agent uses it to keep
    /// jobs inside its data roots.
    pub path_guard: Option<PathGuard>,
    /// Called with a description of each bad record that is skipped.
    pub on_skip: Option<SkipListener>,
    /// Whether the source `-` may read standard input.
    pub has_stdin: bool,
    pub is_cancelled: AtomicBool,
}

/// The progress of a job's current phase. The job updates it, and any thread may read it.
#[derive(Default)]
pub struct Gauge(Mutex<Option<Phase>>);

struct Phase {
    progress: Progress,
    started: Instant,
    last_progress: Instant,
}

impl Gauge {
    /// Starts a new phase of `total` bytes. `place` is the file or node to blame if the phase
    /// stalls.
    pub fn begin(&self, phase: &str, place: impl std::fmt::Display, total: Option<u64>) {
        let progress = Progress {
            phase: phase.to_owned(),
            place: place.to_string(),
            total,
            ..Progress::default()
        };
        let started = Instant::now();
        let last_progress = Instant::now();
        *self.0.lock() = Some(Phase {
            progress,
            started,
            last_progress,
        });
    }

    /// Records the file that the job is now working on.
    pub(crate) fn set_path(&self, path: &Path) {
        if let Some(phase) = &mut *self.0.lock() {
            phase.progress.place = path.display().to_string();
        }
    }

    fn advance(&self, bytes: u64) {
        if let Some(phase) = &mut *self.0.lock() {
            phase.progress.done += bytes;
            phase.last_progress = Instant::now();
        }
    }

    /// Returns the current progress, with its rate and the estimated time left.
    pub fn read(&self) -> Option<Progress> {
        let phase = self.0.lock();
        let (progress, elapsed) = phase.as_ref().map(|p| (&p.progress, p.started.elapsed()))?;
        let rate = (elapsed >= MIN_RATE_WINDOW && progress.done > 0)
            .then(|| progress.done as f64 / elapsed.as_secs_f64());
        let remaining = progress.total.map(|all| all.saturating_sub(progress.done));
        Some(Progress {
            rate: rate.map(|rate| rate as u64),
            left: remaining
                .zip(rate)
                .map(|(n, rate)| (n as f64 / rate).into()),
            still: phase.as_ref()?.last_progress.elapsed().into(),
            ..progress.clone()
        })
    }
}

impl Control {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Fails once the job is cancelled.
    pub fn check_cancelled(&self) -> Result<()> {
        match self.is_cancelled.load(Relaxed) {
            true => Err(failed("it was cancelled")),
            false => Ok(()),
        }
    }

    /// Adds to the progress, and fails if the job has been cancelled.
    pub(crate) fn advance(&self, bytes: u64) -> Result<()> {
        self.gauge.advance(bytes);
        self.check_cancelled()
    }

    /// Fails if the path guard refuses `path`.
    pub(crate) fn check_allowed(&self, path: &Path) -> Result<()> {
        self.path_guard
            .as_ref()
            .map_or(Ok(()), |path_guard| path_guard(path))
    }

    /// Opens an allowed path. Refuses anything but a regular file, since opening a pipe could block
    /// for ever.
    pub(crate) fn open(&self, path: &Path) -> Result<File> {
        self.check_allowed(path)?;
        if !path.metadata().cannot("read", path)?.is_file() {
            return Err("it is not a regular file").cannot("read", path);
        }
        File::open(path).cannot("read", path)
    }
}

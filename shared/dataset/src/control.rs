//! What a job's caller sees of it, and how it stops it and bounds the files that it touches.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zwerm_core::jobs::Progress;

use crate::{Cannot, Result, failed};

type Fence = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;
type Listener = Box<dyn Fn(&str) + Send + Sync>;

/// A rate is not given before this much of a phase has passed.
const SETTLING: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Control {
    pub gauge: Gauge,
    /// It is asked about each file that is found by way of a folder or an index.
    pub fence: Option<Fence>,
    /// It hears of each record that is skipped.
    pub on_skip: Option<Listener>,
    /// `-` is standard input.
    pub has_input: bool,
    pub is_cancelled: AtomicBool,
}

#[derive(Default)]
pub struct Gauge(Mutex<Option<Phase>>);

struct Phase {
    progress: Progress,
    began: Instant,
    moved: Instant,
}

impl Gauge {
    /// `place` is the file or the node that holds it up, if it stands still.
    pub fn begin(&self, phase: &str, place: impl std::fmt::Display, total: Option<u64>) {
        let progress = Progress {
            phase: phase.to_owned(),
            place: place.to_string(),
            total,
            ..Progress::default()
        };
        let (began, moved) = (Instant::now(), Instant::now());
        *self.0.lock() = Some(Phase {
            progress,
            began,
            moved,
        });
    }

    pub(crate) fn turn_to(&self, path: &Path) {
        if let Some(phase) = &mut *self.0.lock() {
            phase.progress.place = path.display().to_string();
        }
    }

    fn advance(&self, bytes: u64) {
        if let Some(phase) = &mut *self.0.lock() {
            phase.progress.done += bytes;
            phase.moved = Instant::now();
        }
    }

    pub fn read(&self) -> Option<Progress> {
        let phase = self.0.lock();
        let (progress, took) = phase.as_ref().map(|p| (&p.progress, p.began.elapsed()))?;
        let rate = (took >= SETTLING && progress.done > 0)
            .then(|| progress.done as f64 / took.as_secs_f64());
        let left = progress.total.map(|all| all.saturating_sub(progress.done));
        Some(Progress {
            rate: rate.map(|rate| rate as u64),
            left: left.zip(rate).map(|(n, rate)| (n as f64 / rate).into()),
            still: phase.as_ref()?.moved.elapsed().into(),
            ..progress.clone()
        })
    }
}

impl Control {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Fails once the job is cancelled.
    pub fn check(&self) -> Result<()> {
        match self.is_cancelled.load(Relaxed) {
            true => Err(failed("it was cancelled")),
            false => Ok(()),
        }
    }

    pub(crate) fn advance(&self, bytes: u64) -> Result<()> {
        self.gauge.advance(bytes);
        self.check()
    }

    pub(crate) fn allow(&self, path: &Path) -> Result<()> {
        self.fence.as_ref().map_or(Ok(()), |fence| fence(path))
    }

    /// Only a regular file: opening a pipe could wait for ever.
    pub(crate) fn open(&self, path: &Path) -> Result<File> {
        self.allow(path)?;
        if !path.metadata().cannot("read", path)?.is_file() {
            return Err("it is not a regular file").cannot("read", path);
        }
        File::open(path).cannot("read", path)
    }
}

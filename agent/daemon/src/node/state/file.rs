//! A JSON file of the state folder. Every service stores its state through one of these.
//!
//! A write is atomic and synced. A command waits for its write, and fails if the write fails. A
//! failed write is reported as a finding, and is tried again until it succeeds. A damaged file is
//! kept under another name, and is reported until that copy is deleted.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::StateFaultKind;
use zwerm_local::files;
use zwerm_proto::{Failure, FailureKind};

use super::{FORMAT, RETRY, StateDir, Versioned};
use crate::node::clock;

/// The copy of a damaged file is named `<name>.damaged-<hash of its bytes>`.
const DAMAGED_INFIX: &str = ".damaged-";

/// Starts the last field of a file's JSON object. Its value is the hash of all the bytes before it.
const CHECKSUM_PREFIX: &str = r#","checksum":""#;

pub struct StateFile {
    folder: Arc<StateDir>,
    path: PathBuf,
    /// What the agent loses if this file is damaged, in words for a finding.
    lost_if_damaged: &'static str,
    /// Held from reading the contents until they are written, so that writes cannot be reordered.
    writing: Mutex<()>,
    /// Wakes [`StateFile::keep_saved`].
    dirty: Notify,
}

/// The result of reading a state file.
pub enum Reading<T> {
    Missing,
    Valid(T),
    /// Holds the cause.
    Damaged(String),
}

impl StateFile {
    /// Also reports the damaged copies of this file that are still in the folder.
    pub fn new(folder: &Arc<StateDir>, name: &str, lost_if_damaged: &'static str) -> Arc<Self> {
        let file = Self {
            folder: folder.clone(),
            path: folder.path().join(name),
            lost_if_damaged,
            writing: Mutex::default(),
            dirty: Notify::new(),
        };
        let entries = fs::read_dir(folder.path()).into_iter().flatten().flatten();
        let prefix = format!("{name}{DAMAGED_INFIX}");
        for copy in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        {
            file.report_damage(&copy.path());
        }
        Arc::new(file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads and checks the file. A newer format is an error, since overwriting such a file would
    /// lose data.
    pub fn read<T: DeserializeOwned>(&self) -> Result<Reading<T>> {
        let path = self.path.display();
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Reading::Missing),
            Err(error) => bail!(
                (FailureKind::Failed.because(format!("cannot read {path}: {error}")))
                    .hint("make it a file that the agent's user can read, or move it away")
            ),
            Ok(bytes) => bytes,
        };
        // The version is read alone first, since a newer format's contents may not parse as `T`.
        #[derive(Deserialize)]
        struct Anything {}
        if let Ok(Versioned { version, .. }) = serde_json::from_slice::<Versioned<Anything>>(&bytes)
            && version > FORMAT
        {
            bail!("{path} is of format {version}, and this zwermd reads only {FORMAT}");
        }
        Ok(match serde_json::from_slice::<Versioned<T>>(&bytes) {
            Ok(file) if matches_checksum(&bytes) => Reading::Valid(file.contents),
            Ok(_) => Reading::Damaged("it does not match its checksum".to_owned()),
            Err(error) => Reading::Damaged(error.to_string()),
        })
    }

    /// Reads the file, or gives the default if it is missing or damaged.
    pub fn load<T: DeserializeOwned + Default>(&self) -> Result<T> {
        match self.read()? {
            Reading::Valid(contents) => return Ok(contents),
            Reading::Damaged(cause) => {
                self.keep_damaged(&cause)?;
                fs::remove_file(&self.path)?;
            }
            Reading::Missing => {}
        }
        Ok(T::default())
    }

    /// Keeps a damaged file under a second name, so that the next write does not lose it. A hard
    /// link takes no room on a full disk.
    pub fn keep_damaged(&self, cause: &str) -> Result<()> {
        let path = self.path.display();
        tracing::warn!("{path} is damaged: {cause}");
        let hash = xxh3_64(&fs::read(&self.path)?) as u32;
        let copy = PathBuf::from(format!("{path}{DAMAGED_INFIX}{hash:08x}"));
        if !copy.exists() {
            (fs::hard_link(&self.path, &copy).or_else(|_| fs::copy(&self.path, &copy).map(drop)))
                .with_context(|| format!("{path} is damaged, and no copy of it can be kept"))?;
        }
        self.report_damage(&copy);
        Ok(())
    }

    /// Reports that the file is being rebuilt, with the cause. `None` clears the report.
    pub fn report_rebuilding(&self, text: Option<&str>) {
        let text = text.map(str::to_owned);
        (self.folder).set_fault(&self.path, StateFaultKind::Rebuilding, text);
    }

    /// Blocks until the contents are on disk, so it must not run on the control thread.
    pub fn save<T: Serialize>(&self, contents: impl FnOnce() -> T) -> Result<(), Failure> {
        self.save_then(contents, || ())
    }

    /// Writes `contents`, and calls `apply` only if that succeeds. Callers put a change in
    /// `contents`, and make it in memory in `apply`, so a failed write changes nothing.
    pub fn save_then<T: Serialize, Applied>(
        &self,
        contents: impl FnOnce() -> T,
        apply: impl FnOnce() -> Applied,
    ) -> Result<Applied, Failure> {
        let _writing = self.writing.lock();
        let file = Versioned {
            version: FORMAT,
            contents: contents(),
        };
        let written = files::replace_with(&self.path, files::SECRET, |writer| {
            let json = serde_json::to_vec(&file)?;
            let unclosed = json.strip_suffix(b"}").unwrap_or(&json);
            writer.write_all(&[unclosed, checksum_suffix(unclosed).as_bytes()].concat())
        });
        let cause = written.err().map(|error| error.to_string());
        (self.folder).set_fault(&self.path, StateFaultKind::Unsaved, cause.clone());
        let Some(cause) = cause else {
            return Ok(apply());
        };
        self.save_soon();
        let text = format!("cannot write {}: {cause}", self.path.display());
        Err(FailureKind::Failed
            .because(text)
            .hint("make room on that disk, or mend it, and give the command again"))
    }

    /// Has `keep_saved` write the file in the background, for a change that no command waits for.
    pub fn save_soon(&self) {
        self.dirty.notify_one();
    }

    /// Calls `save` on a blocking thread whenever the file is outdated.
    pub async fn keep_saved(
        self: Arc<Self>,
        save: impl Fn() -> Result<(), Failure> + Clone + Send + 'static,
    ) {
        loop {
            self.dirty.notified().await;
            if !matches!(tokio::task::spawn_blocking(save.clone()).await, Ok(Ok(()))) {
                clock::sleep(RETRY).await;
            }
        }
    }

    fn report_damage(&self, copy: &Path) {
        let text = Some(self.lost_if_damaged.to_owned());
        self.folder.set_fault(copy, StateFaultKind::Damaged, text);
    }
}

/// The checksum field and the closing brace, for a JSON object that lacks its closing brace.
fn checksum_suffix(unclosed: &[u8]) -> String {
    format!("{CHECKSUM_PREFIX}{:016x}\"}}", xxh3_64(unclosed))
}

/// Verifies the file's checksum. A file without a checksum passes: it predates checksums, or was
/// edited by hand.
fn matches_checksum(bytes: &[u8]) -> bool {
    let (unclosed, end) = bytes.split_at(bytes.len().saturating_sub(checksum_suffix(b"").len()));
    !end.starts_with(CHECKSUM_PREFIX.as_bytes()) || end == checksum_suffix(unclosed).as_bytes()
}

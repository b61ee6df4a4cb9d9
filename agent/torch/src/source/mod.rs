//! Reads a model's files, from a folder or from the Hugging Face hub.

mod hub;
mod shard;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use zwerm_core::serving::Progress;
use zwerm_local::files;
use zwerm_proto::fields::Fields;
use zwerm_proto::worker::Origin;
use zwerm_proto::{Failure, FailureKind};

use self::hub::Hub;
pub use self::weights::Weights;

/// A tokenizer, config or index that is larger than this is refused.
const MAX_TEXT_MIB: u64 = 256;

/// A callback that tells the agent what the worker is busy with, and how far it is.
pub type Reporter = Arc<dyn Fn(String, Option<Progress>) + Send + Sync>;

pub enum Source {
    Folder(PathBuf),
    Hub(Box<Hub>),
}

impl Source {
    pub fn open(origin: Origin, report: Reporter) -> Result<Self> {
        Ok(match origin {
            Origin::Folder(folder) => Self::Folder(folder),
            Origin::Hub { name, revision } => Self::Hub(Hub::open(name, revision, report)?.into()),
        })
    }

    /// Where the file is, or will be once it has been fetched.
    fn path(&self, name: &str) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.join(name),
            Self::Hub(hub) => hub.cached(name),
        }
    }

    /// Whether the model has the file. This does not download it.
    fn has(&self, name: &str) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(self.path(name).is_file()),
            Self::Hub(hub) => hub.has(name),
        }
    }

    /// Returns the path of a required file, and downloads it if needed.
    fn fetch(&self, name: &str) -> Result<PathBuf> {
        let is_there = match self {
            Self::Folder(_) => self.has(name)?,
            Self::Hub(hub) => hub.fetch(name)?,
        };
        ensure!(is_there, self.missing_file_error(name));
        Ok(self.path(name))
    }

    /// The error for a file that the model must have, and that was not found.
    pub fn missing_file_error(&self, name: &str) -> Failure {
        let note = match name {
            weights::SINGLE_FILE => " (only safetensors weights are read)",
            _ => "",
        };
        match self {
            Self::Folder(_) => FailureKind::Failed
                .because(format!("there is no {}{note}", self.path(name).display())),
            Self::Hub(hub) => hub
                .explain_absence(name)
                .unwrap_or(FailureKind::Failed.because(format!("it has no {name}{note}"))),
        }
    }

    /// Reads a text file. Returns `None` if the model has no such file.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if !self.has(name)? {
            return Ok(None);
        }
        let path = self.fetch(name)?;
        if let Self::Hub(_) = self {
            hub::check_cached(&path)?;
        }
        let text = files::read_long_text(&path, MAX_TEXT_MIB);
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Some(text))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            serde_json::from_str(&text).with_context(|| format!("{name} is not valid"))
        };
        self.text(name)?.map(parse).transpose()
    }

    /// Reads a JSON object whose keys are to be checked against an allow-list.
    fn fields(&self, name: &str) -> Result<Option<Fields>> {
        let object = self.json(name)?;
        Ok(object.map(|object| Fields::new(object, format!("{name}: "))))
    }
}

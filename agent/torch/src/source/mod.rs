//! Where a model's files come from: a folder, or the Hugging Face hub through its cache.

mod hub;
mod shard;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::Value;
use zwerm_core::serving::Progress;
use zwerm_local::files;
use zwerm_proto::worker::Origin;

use self::hub::Hub;
pub use self::weights::Weights;

/// Of a tokenizer, a configuration or an index.
const MAX_TEXT_MIB: u64 = 256;

/// Tells the agent what takes the time.
pub type Report = Arc<dyn Fn(String, Option<Progress>) + Send + Sync>;

pub enum Source {
    Folder(PathBuf),
    Hub(Box<Hub>),
}

impl Source {
    pub fn open(origin: Origin, report: Report) -> Result<Self> {
        Ok(match origin {
            Origin::Folder(folder) => Self::Folder(folder),
            Origin::Hub { name, revision } => Self::Hub(Hub::open(name, revision, report)?.into()),
        })
    }

    /// `None` if the model has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Self::Hub(hub) => hub.file(name),
        }
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        let read = |path: PathBuf| {
            files::read_long_text(&path, MAX_TEXT_MIB)
                .with_context(|| format!("cannot read {}", path.display()))
        };
        self.file(name)?.map(read).transpose()
    }

    pub fn json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |text: String| {
            serde_json::from_str(&text).with_context(|| format!("{name} is not valid JSON"))
        };
        self.text(name)?.map(parse).transpose()
    }
}

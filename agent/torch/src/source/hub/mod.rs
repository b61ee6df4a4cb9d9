//! A model's files from the Hugging Face hub, kept in the cache of its Python client, in its layout.
//!
//! All files are of one commit. What is in the cache is used without asking, and if the hub does not
//! answer, the cache is taken to hold all that the model has.

mod checksum;
mod client;
mod download;

use std::cell::OnceCell;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use zwerm_local::files;
use zwerm_proto::{Failure, FailureKind};

pub use self::checksum::Checksum;
use self::client::{Client, Entry, is_hash};
use self::download::Download;
use super::Report;
use crate::link::failure;

/// How long a question to the hub may take, retries included: if the cache may do without the
/// answer, and if not.
const SHORT_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(360);

pub struct Hub {
    pub commit: String,
    client: Client,
    /// The model's folder in the cache, and the folder of its locks.
    folder: PathBuf,
    locks: PathBuf,
    /// What came of the first question to the hub. After a failure, only the cache is consulted.
    outage: OnceCell<Option<Failure>>,
    report: Report,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// For a text file of a snapshot. Shards are checked as they are digested.
pub fn check_cached(link: &Path) -> Result<()> {
    if let Some(mut checksum) = Checksum::of_cached(link)? {
        std::io::copy(&mut fs::File::open(link)?, &mut checksum)?;
        let text = format!("{} does not match the hub's checksum", link.display());
        let remedy =
            "remove it and its blob, and it is fetched again; serve a changed model from a folder";
        ensure!(
            checksum.matches(),
            FailureKind::Failed.because(text).hint(remedy)
        );
    }
    Ok(())
}

impl Hub {
    pub fn open(name: String, revision: Option<String>, report: Report) -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home + "/.cache"));
        let home = variable("HF_HOME").or(caches.map(|caches| caches + "/huggingface"));
        let home = PathBuf::from(home.context("there is no home folder: set HF_HOME")?);
        let cache = variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
        let folder = format!("models--{}", name.replace('/', "--"));
        let mut hub = Self {
            commit: revision
                .filter(|commit| is_hash(commit))
                .unwrap_or_default(),
            client: Client::from_environment(&home, &name, report.clone()),
            locks: cache.join(".locks").join(&folder),
            folder: cache.join(folder),
            outage: OnceCell::new(),
            report,
        };
        if hub.commit.is_empty() {
            hub.commit = hub.latest_commit()?;
        }
        Ok(hub)
    }

    /// The hub's, or if that does not answer, the cache's.
    fn latest_commit(&self) -> Result<String> {
        let reference = self.folder.join("refs/main");
        let cached = fs::read_to_string(&reference).unwrap_or_default();
        let cached = Some(cached.trim()).filter(|commit| is_hash(commit));
        let patience = cached.map_or(PATIENCE, |_| SHORT_PATIENCE);
        match self.client.look_up("main", "config.json", patience) {
            Ok(Entry { commit, .. }) => {
                self.outage.get_or_init(|| None);
                let written = fs::create_dir_all(self.folder.join("refs"))
                    .and_then(|()| files::replace(&reference, files::ORDINARY, commit.as_bytes()));
                // A cache that cannot be written may yet hold all that is needed.
                written.ok();
                Ok(commit)
            }
            Err(error) => {
                self.outage.get_or_init(|| Some(failure(&error)));
                let cause = "it is no folder under the data roots, and is not in the cache";
                cached.map(str::to_owned).ok_or(error.context(cause))
            }
        }
    }

    pub fn cached(&self, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit).join(file)
    }

    /// Whether the model has that file. A hub that has answered once must answer this too, since a
    /// file that is wrongly taken for absent would change the model's answers.
    pub fn has(&self, file: &str) -> Result<bool> {
        let absences = self.folder.join(".no_exist").join(&self.commit);
        if self.cached(file).is_file() {
            return Ok(true);
        } else if absences.join(file).exists() || self.is_out() {
            return Ok(false);
        }
        let entry = self.client.look_up(&self.commit, file, PATIENCE);
        let entry = entry.with_context(|| format!("cannot learn whether it has a {file}"))?;
        if entry.blob.is_none() {
            let noted = fs::create_dir_all(&absences);
            noted.and_then(|()| fs::write(absences.join(file), "")).ok();
        }
        Ok(entry.blob.is_some())
    }

    fn is_out(&self) -> bool {
        let ask = || {
            let patience = match self.has_cached_weights() {
                true => SHORT_PATIENCE,
                false => PATIENCE,
            };
            let answer = self.client.look_up(&self.commit, "config.json", patience);
            answer.err().map(|error| failure(&error))
        };
        self.outage.get_or_init(ask).is_some()
    }

    fn has_cached_weights(&self) -> bool {
        let mut files = fs::read_dir(self.cached(""))
            .into_iter()
            .flatten()
            .flatten();
        files.any(|file| file.path().extension() == Some("safetensors".as_ref()))
    }

    /// Why a file that was not found may yet exist.
    pub fn explain_absence(&self, file: &str) -> Option<Failure> {
        self.outage.get()?.as_ref().map(|outage| Failure {
            message: format!("{file} is not in the cache, and {outage}"),
            ..outage.clone()
        })
    }

    /// The first bytes of a file, which stays unfetched.
    pub fn peek(&self, file: &str, length: u64) -> Result<Vec<u8>> {
        ensure!(!self.is_out(), "the hub does not answer");
        let response = (self.client).get(&self.commit, file, &format!("0-{}", length - 1))?;
        ensure!(response.status().is_success(), "the hub refuses it");
        let mut bytes = vec![0; length as usize];
        response.into_body().into_reader().read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Puts the file at [`Self::cached`], unless the model has none. It asks even after an outage,
    /// since a server needs new shards whenever it moves.
    pub fn fetch(&self, file: &str) -> Result<bool> {
        let link = self.cached(file);
        if link.is_file() {
            return Ok(true);
        }
        let entry = self.client.look_up(&self.commit, file, PATIENCE);
        let entry = entry.with_context(|| format!("{file} is not in the cache"))?;
        let Some(blob) = entry.blob else {
            return Ok(false);
        };
        let download = Download {
            hub: self,
            file,
            blob: &blob,
        };
        let fetch = || {
            download.run()?;
            fs::create_dir_all(self.cached(""))?;
            // Others may be making the same link, or reading through it.
            let draft = self.cached(&format!(".link-{:016x}", rand::random::<u64>()));
            std::os::unix::fs::symlink(Path::new("../../blobs").join(&blob.hash), &draft)?;
            anyhow::Ok(fs::rename(draft, &link)?)
        };
        fetch().with_context(|| format!("cannot fetch {file} into {}", self.folder.display()))?;
        Ok(true)
    }
}

//! Fetches a model's files from the Hugging Face hub, into the cache that `huggingface_hub` uses.
//!
//! All files come from one commit. A cached file is used without a request. If the hub is
//! unreachable, the cache is assumed to hold all of the model's files.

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
use self::client::{Client, FileInfo, is_hash};
use self::download::Download;
use super::Reporter;

/// The timeout of a request, retries included, when the cache can stand in for the answer.
const TIMEOUT_WITH_CACHE: Duration = Duration::from_secs(10);
/// The timeout of any other request, retries included.
const TIMEOUT: Duration = Duration::from_secs(360);

pub struct Hub {
    pub commit: String,
    client: Client,
    /// The model's folder in the cache.
    folder: PathBuf,
    locks: PathBuf,
    /// The failure of the first request to the hub, if it failed. After one, only the cache is
    /// consulted.
    outage: OnceCell<Option<Failure>>,
    report: Reporter,
}

fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Checks a cached text file against its hash. Shards are checked in `Shard::digest` instead.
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
    /// Opens a repository at `revision` if that is a commit, and otherwise at its latest commit.
    pub fn open(name: String, revision: Option<String>, report: Reporter) -> Result<Self> {
        let caches = env_var("XDG_CACHE_HOME").or(env_var("HOME").map(|home| home + "/.cache"));
        let home = env_var("HF_HOME").or(caches.map(|caches| caches + "/huggingface"));
        let home = PathBuf::from(home.context("there is no home folder: set HF_HOME")?);
        let cache = env_var("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from);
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

    /// Asks the hub for the commit of `main`, and falls back on the one in the cache.
    fn latest_commit(&self) -> Result<String> {
        let reference = self.folder.join("refs/main");
        let cached = fs::read_to_string(&reference).unwrap_or_default();
        let cached = Some(cached.trim()).filter(|commit| is_hash(commit));
        let timeout = cached.map_or(TIMEOUT, |_| TIMEOUT_WITH_CACHE);
        match self.client.look_up("main", "config.json", timeout) {
            Ok(FileInfo { commit, .. }) => {
                self.outage.get_or_init(|| None);
                let written = fs::create_dir_all(self.folder.join("refs"))
                    .and_then(|()| files::replace(&reference, files::ORDINARY, commit.as_bytes()));
                // A read-only cache may still hold all the files, so a failure here is ignored.
                written.ok();
                Ok(commit)
            }
            Err(error) => {
                self.outage
                    .get_or_init(|| Some(Failure::from_chain(error.as_ref())));
                let cause = "it is no folder under the data roots, and is not in the cache";
                cached.map(str::to_owned).ok_or(error.context(cause))
            }
        }
    }

    /// The path that `file` has in the cache, whether or not it has been fetched.
    pub fn cached(&self, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit).join(file)
    }

    /// Whether the model has `file`. If the hub has answered before, a failure to answer now is an
    /// error: wrongly treating a file as absent would change the model's output.
    pub fn has(&self, file: &str) -> Result<bool> {
        let missing_markers = self.folder.join(".no_exist").join(&self.commit);
        if self.cached(file).is_file() {
            return Ok(true);
        } else if missing_markers.join(file).exists() || self.is_unreachable() {
            return Ok(false);
        }
        let entry = self.client.look_up(&self.commit, file, TIMEOUT);
        let entry = entry.with_context(|| format!("cannot learn whether it has a {file}"))?;
        if entry.blob.is_none() {
            let recorded = fs::create_dir_all(&missing_markers)
                .and_then(|()| fs::write(missing_markers.join(file), ""));
            // The marker only saves a request next time.
            recorded.ok();
        }
        Ok(entry.blob.is_some())
    }

    /// Whether the first request to the hub failed. Makes that request if there has been none.
    fn is_unreachable(&self) -> bool {
        let ask = || {
            let timeout = match self.has_cached_weights() {
                true => TIMEOUT_WITH_CACHE,
                false => TIMEOUT,
            };
            let answer = self.client.look_up(&self.commit, "config.json", timeout);
            answer
                .err()
                .map(|error| Failure::from_chain(error.as_ref()))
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

    /// Returns the outage that may be why `file` was not found, if there was one.
    pub fn explain_absence(&self, file: &str) -> Option<Failure> {
        self.outage.get()?.as_ref().map(|outage| Failure {
            message: format!("{file} is not in the cache, and {outage}"),
            ..outage.clone()
        })
    }

    /// Downloads the first `length` bytes of a file, without caching them.
    pub fn read_prefix(&self, file: &str, length: u64) -> Result<Vec<u8>> {
        ensure!(!self.is_unreachable(), "the hub does not answer");
        let response = (self.client).get(&self.commit, file, &format!("0-{}", length - 1))?;
        ensure!(response.status().is_success(), "the hub refuses it");
        let mut bytes = vec![0; length as usize];
        response.into_body().into_reader().read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// Downloads `file` to [`Self::cached`], and returns `false` if the model has no such file.
    /// This contacts the hub even after an outage, since a server needs new shards whenever it
    /// moves.
    pub fn fetch(&self, file: &str) -> Result<bool> {
        let link = self.cached(file);
        if link.is_file() {
            return Ok(true);
        }
        let entry = self.client.look_up(&self.commit, file, TIMEOUT);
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
            // Create the symlink atomically, since other workers may be creating or reading it.
            let temporary = self.cached(&format!(".link-{:016x}", rand::random::<u64>()));
            std::os::unix::fs::symlink(Path::new("../../blobs").join(&blob.hash), &temporary)?;
            anyhow::Ok(fs::rename(temporary, &link)?)
        };
        fetch().with_context(|| format!("cannot fetch {file} into {}", self.folder.display()))?;
        Ok(true)
    }
}

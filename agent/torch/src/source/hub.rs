//! Files from the Hugging Face hub, kept in the cache that its Python client uses, and in its layout.
//!
//! All files are of one commit. A download shows its progress, goes on from where an earlier one
//! broke off, and is made once when several workers want it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ureq::Agent;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use zwerm_core::serving::Progress;
use zwerm_local::files;
use zwerm_proto::FailureKind;

use super::Report;

const ANSWER_LIMIT: Duration = Duration::from_secs(20);
/// One request's body is read for this long, and then the rest is asked for. So a stall ends too.
const BODY_LIMIT: Duration = Duration::from_secs(60);
/// A download is given up after this many requests in a row that bring nothing.
const ATTEMPTS: u32 = 3;
const MAX_REDIRECTS: usize = 4;
const REPORT_EVERY: Duration = Duration::from_millis(200);

pub struct Hub {
    name: String,
    pub commit: String,
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
    /// Why only the cache is used.
    offline: Option<String>,
    client: Agent,
    report: Report,
}

/// What the hub says of a file.
struct Entry {
    commit: String,
    /// With none, there is no such file.
    blob: Option<(String, u64)>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_hash(text: &str) -> bool {
    (8..=128).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

impl Hub {
    pub fn open(name: String, revision: Option<String>, report: Report) -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").or(variable("HOME").map(|home| home + "/.cache"));
        let home = variable("HF_HOME").or(caches.map(|caches| caches + "/huggingface"));
        let home = PathBuf::from(home.context("there is no home folder: set HF_HOME")?);
        let token_file = variable("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| files::read_text(&token_file).ok());
        let is_on = |value: &String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let roots = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let client = Agent::config_builder()
            .tls_config(roots.build())
            .http_status_as_error(false)
            .timeout_resolve(Some(ANSWER_LIMIT))
            .timeout_connect(Some(ANSWER_LIMIT))
            .timeout_recv_response(Some(BODY_LIMIT))
            .timeout_recv_body(Some(BODY_LIMIT));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let mut hub = Self {
            name,
            commit: revision
                .filter(|commit| is_hash(commit))
                .unwrap_or_default(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|t| t.trim().to_owned()).filter(|t| !t.is_empty()),
            cache: variable("HF_HUB_CACHE").map_or(home.join("hub"), PathBuf::from),
            offline: (variable("HF_HUB_OFFLINE").filter(is_on))
                .map(|_| "HF_HUB_OFFLINE is set".into()),
            client: client.build().into(),
            report,
        };
        if hub.commit.is_empty() {
            hub.commit = hub.latest_commit()?;
        }
        Ok(hub)
    }

    /// The hub's, or if that does not answer, the cache's.
    fn latest_commit(&mut self) -> Result<String> {
        let noted = self.folder().join("refs/main");
        let error = match self.ask("main", "config.json") {
            Ok(Entry { commit, .. }) => {
                let written = fs::create_dir_all(self.folder().join("refs"))
                    .and_then(|()| files::replace(&noted, files::ORDINARY, commit.as_bytes()));
                // A cache that cannot be written may yet hold all that is needed.
                written.ok();
                return Ok(commit);
            }
            Err(error) => error,
        };
        self.offline.get_or_insert(format!("{error:#}"));
        let commit = fs::read_to_string(noted).unwrap_or_default();
        (is_hash(commit.trim()).then(|| commit.trim().to_owned()))
            .ok_or_else(|| error.context("it is no folder under the data roots"))
    }

    fn folder(&self) -> PathBuf {
        (self.cache).join(format!("models--{}", self.name.replace('/', "--")))
    }

    pub fn cached(&self, file: &str) -> PathBuf {
        (self.folder().join("snapshots").join(&self.commit)).join(file)
    }

    pub fn file(&self, file: &str) -> Result<Option<PathBuf>> {
        let link = self.cached(file);
        let absence = (self.folder().join(".no_exist").join(&self.commit)).join(file);
        if link.is_file() || absence.exists() || self.offline.is_some() {
            return Ok(link.is_file().then_some(link));
        }
        let Some((hash, size)) = self.ask(&self.commit, file)?.blob else {
            open_to_append(&absence).ok();
            return Ok(None);
        };
        let fetch = || {
            let locks = (self.cache.join(".locks")).join(self.folder().strip_prefix(&self.cache)?);
            let lock = open_to_append(&locks.join(format!("{hash}.lock")))?;
            let blob = self.folder().join("blobs").join(&hash);
            let part = blob.with_extension("incomplete");
            while let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
                self.show(file, fs::metadata(&part).map_or(0, |part| part.len()), size);
                std::thread::sleep(REPORT_EVERY);
            }
            if !blob.is_file() {
                self.download(file, open_to_append(&part)?, size)?;
                fs::rename(&part, &blob)?;
            }
            if !link.is_file() {
                fs::create_dir_all(self.cached(""))?;
                fs::remove_file(&link).ok();
                std::os::unix::fs::symlink(Path::new("../../blobs").join(&hash), &link)?;
            }
            anyhow::Ok(())
        };
        fetch().with_context(|| format!("cannot fetch {file} into {}", self.cache.display()))?;
        Ok(Some(link))
    }

    /// Why a file may exist and yet not be found.
    pub fn excuse(&self) -> Option<&str> {
        self.offline.as_deref()
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", self.endpoint, self.name)
    }

    /// The endpoint's scheme and host, without the path that a mirror may have.
    fn origin(&self) -> String {
        let parts: Vec<_> = self.endpoint.split('/').take(3).collect();
        parts.join("/")
    }

    fn signed<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        let request = request.header("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn ask(&self, revision: &str, file: &str) -> Result<Entry> {
        if let Some(cause) = &self.offline {
            bail!("it is not in the cache, and {cause}");
        }
        let mut url = self.url(revision, file);
        for _ in 0..MAX_REDIRECTS {
            let request = self
                .signed(self.client.head(&url))
                .config()
                .max_redirects(0);
            let response = request.timeout_global(Some(ANSWER_LIMIT)).build().call();
            let response =
                response.with_context(|| format!("{} does not answer", self.endpoint))?;
            match header(&response, &["location"]).filter(|to| to.starts_with('/')) {
                Some(path) => url = self.origin() + &path,
                None => return self.read_entry(&response, revision),
            }
        }
        bail!("{} redirects without end", self.endpoint)
    }

    fn read_entry<B>(&self, response: &Response<B>, revision: &str) -> Result<Entry> {
        let (status, endpoint) = (response.status().as_u16(), &self.endpoint);
        let commit = header(response, &["x-repo-commit"]).unwrap_or(revision.to_owned());
        let blob = match status {
            404 if is_hash(&commit) => None,
            401 | 403 | 404 => bail!(
                FailureKind::Failed
                    .because(format!("{endpoint} has no such model or denies access to it (HTTP {status})"))
                    .hint("check the name; a gated or private model needs a token on each node, in HF_TOKEN or from `hf auth login`")
            ),
            200..=399 => {
                let hash = header(response, &["x-linked-etag", "etag"]);
                let hash = hash.map(|hash| hash.trim_start_matches("W/").replace('"', ""));
                let size = header(response, &["x-linked-size", "content-length"]);
                let blob = (hash.filter(|hash| is_hash(hash))).zip(size.and_then(|s| s.parse().ok()));
                Some(blob.with_context(|| format!("{endpoint} gives no hash or size"))?)
            }
            _ => bail!("{endpoint} answers with HTTP {status}"),
        };
        ensure!(is_hash(&commit), "{endpoint} names no commit");
        Ok(Entry { commit, blob })
    }

    fn download(&self, file: &str, mut part: File, size: u64) -> Result<()> {
        let mut fruitless = 0;
        if part.metadata()?.len() > size {
            part.set_len(0)?;
        }
        while let had = part.metadata()?.len()
            && had < size
        {
            let result = self.read_from(file, &mut part, had, size);
            fruitless = if part.metadata()?.len() > had {
                0
            } else {
                fruitless + 1
            };
            if fruitless == ATTEMPTS {
                result?;
                bail!("it ends after {had} of its {size} bytes");
            }
        }
        Ok(part.sync_all()?)
    }

    fn read_from(&self, file: &str, part: &mut File, mut done: u64, size: u64) -> Result<()> {
        let request = self.signed(self.client.get(self.url(&self.commit, file)));
        let response = request.header("Range", format!("bytes={done}-")).call()?;
        match response.status().as_u16() {
            206 => {}
            200 => part.set_len(0).map(|()| done = 0)?,
            status => bail!("{} answers with HTTP {status}", self.endpoint),
        }
        let mut body = response.into_body().into_reader().take(size - done);
        let (mut block, mut told) = (vec![0; 1 << 18], Instant::now());
        self.show(file, done, size);
        while let length @ 1.. = body.read(&mut block)? {
            part.write_all(&block[..length])?;
            done += length as u64;
            if told.elapsed() >= REPORT_EVERY {
                told = Instant::now();
                self.show(file, done, size);
            }
        }
        Ok(())
    }

    fn show(&self, file: &str, done: u64, total: u64) {
        (self.report)(format!("fetching {file}"), Some(Progress { done, total }));
    }
}

/// The first of those that it has.
fn header<B>(response: &Response<B>, names: &[&str]) -> Option<String> {
    let value = names
        .iter()
        .find_map(|name| response.headers().get(*name))?;
    value.to_str().ok().map(str::to_owned)
}

/// It makes the file and its folder if need be.
fn open_to_append(path: &Path) -> std::io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::options().create(true).append(true).open(path)
}

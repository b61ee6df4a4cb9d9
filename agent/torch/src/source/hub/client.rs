//! The HTTP client for the Hugging Face hub: authentication, redirects, and retries with backoff.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::fmt::rfc2822::DateTimeParser;
use ureq::http::{HeaderMap, Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;
use zwerm_local::files;
use zwerm_proto::FailureKind;

use super::{Reporter, TIMEOUT, env_var};

/// The timeout of one HEAD request.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
/// The timeout of one GET request. A download then continues with a new request, which also
/// recovers from a stall.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 8;
const MAX_RETRIES: u32 = 5;
const FIRST_DELAY: Duration = Duration::from_millis(500);

pub struct Client {
    endpoint: String,
    repository: String,
    token: Option<String>,
    is_offline: bool,
    agent: Agent,
    report: Reporter,
}

/// The hub's metadata for a file.
pub struct FileInfo {
    pub commit: String,
    /// `None` if the commit has no such file.
    pub blob: Option<Blob>,
}

pub struct Blob {
    pub hash: String,
    pub size: u64,
}

/// Exponential backoff, with jitter so that workers that failed together do not retry together.
#[derive(Default)]
pub struct Backoff {
    retries: u32,
}

impl Backoff {
    /// `None` once the retries are used up.
    pub fn next_delay(&mut self) -> Option<Duration> {
        if self.retries == MAX_RETRIES {
            return None;
        }
        let delay = FIRST_DELAY * 2u32.pow(self.retries);
        self.retries += 1;
        Some(delay.mul_f64(1.0 + rand::random::<f64>() / 4.0))
    }
}

/// Whether `text` looks like a commit or an ETag, and so is safe as a file name.
pub fn is_hash(text: &str) -> bool {
    (8..=128).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
}

impl Client {
    /// Reads the same environment variables and token file as `huggingface_hub`.
    pub fn from_environment(home: &Path, repository: &str, report: Reporter) -> Self {
        let token_file = env_var("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from);
        let token = env_var("HF_TOKEN").or_else(|| files::read_text(&token_file).ok());
        let is_on = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let roots = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(roots.build())
            .http_status_as_error(false)
            .max_redirects(0);
        let endpoint = env_var("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            repository: repository.to_owned(),
            token: token.map(|t| t.trim().to_owned()).filter(|t| !t.is_empty()),
            is_offline: env_var("HF_HUB_OFFLINE").is_some_and(is_on),
            agent: config.build().into(),
            report,
        }
    }

    /// Asks for a file's commit, hash and size with a HEAD request, and retries until `timeout`.
    pub fn look_up(&self, revision: &str, file: &str, timeout: Duration) -> Result<FileInfo> {
        let request_timeout = LOOKUP_TIMEOUT.min(timeout);
        let send =
            || self.send_following_redirects(Method::HEAD, revision, file, None, request_timeout);
        let response = self.with_backoff(timeout, send)?;
        let headers = response.headers();
        let endpoint = &self.endpoint;
        let commit = header(headers, &["x-repo-commit"]).unwrap_or(revision);
        let blob = match response.status().as_u16() {
            404 if is_hash(commit) => None,
            status @ (401 | 403 | 404) => bail!(
                FailureKind::Failed
                    .because(format!("{endpoint} has no such model or denies access to it (HTTP {status})"))
                    .hint("check the name; a gated or private model needs a token on each node, in HF_TOKEN or from `hf auth login`")
            ),
            200..=399 => Some(blob(headers).with_context(|| format!("{endpoint} gives no hash or size"))?),
            status => bail!("{endpoint} answers with HTTP {status}"),
        };
        ensure!(is_hash(commit), "{endpoint} names no commit");
        let commit = commit.to_owned();
        Ok(FileInfo { commit, blob })
    }

    /// Requests an HTTP byte range, such as `100-`. Status 200 means that the body is the whole
    /// file instead.
    pub fn get(&self, commit: &str, file: &str, range: &str) -> Result<Response<Body>> {
        let send = || {
            self.send_following_redirects(Method::GET, commit, file, Some(range), TRANSFER_TIMEOUT)
        };
        self.with_backoff(TIMEOUT, send)
    }

    /// Retries on HTTP 429 and 5xx, and honours `Retry-After`.
    fn with_backoff(
        &self,
        timeout: Duration,
        send: impl Fn() -> Result<Response<Body>>,
    ) -> Result<Response<Body>> {
        let started = Instant::now();
        let mut backoff = Backoff::default();
        loop {
            let response = send()?;
            let status = response.status();
            if status != StatusCode::TOO_MANY_REQUESTS && !status.is_server_error() {
                return Ok(response);
            }
            let cause = format!("{} answers with HTTP {}", self.endpoint, status.as_u16());
            let requested_delay = retry_after(response.headers()).unwrap_or_default();
            match backoff.next_delay().map(|delay| delay.max(requested_delay)) {
                Some(delay) if delay <= timeout.saturating_sub(started.elapsed()) => {
                    (self.report)(format!("retrying in {delay:.0?}: {cause}"), None);
                    std::thread::sleep(delay);
                }
                _ if requested_delay.is_zero() => bail!(cause),
                _ => bail!("{cause}, and asks to be left alone for {requested_delay:.0?}"),
            }
        }
    }

    /// Follows redirects. The token goes only to the hub itself, and never to where it stores files.
    fn send_following_redirects(
        &self,
        method: Method,
        revision: &str,
        file: &str,
        range: Option<&str>,
        request_timeout: Duration,
    ) -> Result<Response<Body>> {
        ensure!(!self.is_offline, "HF_HUB_OFFLINE is set");
        let endpoint = &self.endpoint;
        let first = format!("{endpoint}/{}/resolve/{revision}/{file}", self.repository);
        let first = Url::parse(&first).with_context(|| format!("HF_ENDPOINT is {endpoint:?}"))?;
        let mut url = first.clone();
        let mut from_hub = HeaderMap::new();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder()
                .method(&method)
                .uri(url.as_str())
                .header("Accept-Encoding", "identity");
            if let Some(range) = range {
                request = request.header("Range", format!("bytes={range}"));
            }
            if let Some(token) = &self.token
                && url.origin() == first.origin()
            {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            let request = self.agent.configure_request(request.body(())?);
            let response = self
                .agent
                .run(request.timeout_global(Some(request_timeout)).build());
            let no_answer = || format!("{} does not answer", url.origin().ascii_serialization());
            let mut response = response.with_context(no_answer)?;
            // The hub describes a file in its redirect, and the storage behind it does not.
            for name in ["x-repo-commit", "x-linked-etag", "x-linked-size"] {
                if let Some(value) = response.headers().get(name) {
                    from_hub.insert(name, value.clone());
                }
            }
            let is_answered = method == Method::HEAD && from_hub.contains_key("x-linked-size");
            match header(response.headers(), &["location"]) {
                Some(location) if response.status().is_redirection() && !is_answered => {
                    url = url
                        .join(location)
                        .context("a redirect has no valid address")?;
                }
                _ => {
                    response.headers_mut().extend(from_hub);
                    return Ok(response);
                }
            }
        }
        bail!("{endpoint} redirects more than {MAX_REDIRECTS} times")
    }
}

/// Returns the value of the first of `names` that is present.
fn header<'a>(headers: &'a HeaderMap, names: &[&str]) -> Option<&'a str> {
    let value = names.iter().find_map(|name| headers.get(*name))?;
    value.to_str().ok()
}

fn blob(headers: &HeaderMap) -> Option<Blob> {
    let etag = header(headers, &["x-linked-etag", "etag"])?;
    let hash = etag.trim_start_matches("W/").trim_matches('"');
    let size = header(headers, &["x-linked-size", "content-length"])?;
    Some(Blob {
        hash: is_hash(hash).then(|| hash.to_owned())?,
        size: size.parse().ok()?,
    })
}

/// Parses `Retry-After`, which holds either seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = header(headers, &["retry-after"])?;
    value.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(value).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    })
}

//! Downloads one blob into the cache, and resumes an earlier download that was interrupted.
//!
//! Each download writes its own partial file, which becomes the blob only once its checksum
//! matches. The lock merely avoids duplicate work, so the cache may be on a file system without
//! locks.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use zwerm_core::serving::Progress;

use super::client::{Backoff, Blob, TRANSFER_TIMEOUT};
use super::{Checksum, Hub};

const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// The resumed part of a file may be corrupt, so a checksum mismatch gets one more try from the
/// start.
const MAX_TRANSFERS: usize = 2;
const DOWNLOAD_BUFFER_BYTES: usize = 1 << 18;
const CHECKSUM_BUFFER_BYTES: usize = 1 << 20;
const PARTIAL_SUFFIX: &str = ".incomplete";
/// A download that has made no progress for this long is taken for dead.
const STALL_TIMEOUT: Duration = TRANSFER_TIMEOUT.saturating_mul(2);

pub struct Download<'a> {
    pub hub: &'a Hub,
    pub file: &'a str,
    pub blob: &'a Blob,
}

impl Download<'_> {
    pub fn run(&self) -> Result<()> {
        fs::create_dir_all(self.folder())?;
        let _lock = self.wait_for_others();
        let name = format!(
            "{}.{:016x}{PARTIAL_SUFFIX}",
            self.blob.hash,
            rand::random::<u64>()
        );
        let partial_path = self.folder().join(name);
        let result = match self.is_done() {
            true => Ok(()),
            false => self.download_to(&partial_path),
        };
        if !self.is_done() {
            return result;
        }
        // Whoever finishes first removes all partial files, which may be why this download failed.
        for (path, _) in self.partial_files() {
            fs::remove_file(path).ok();
        }
        Ok(())
    }

    fn folder(&self) -> PathBuf {
        self.hub.folder.join("blobs")
    }

    fn is_done(&self) -> bool {
        self.folder().join(&self.blob.hash).is_file()
    }

    /// Lists this blob's partial files, from any worker or from `huggingface_hub`. The longest is
    /// last.
    fn partial_files(&self) -> Vec<(PathBuf, Metadata)> {
        let entries = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let mut partial: Vec<_> = entries
            .filter(|entry| {
                let name = entry.file_name().to_string_lossy().into_owned();
                name.starts_with(&format!("{}.", self.blob.hash)) && name.ends_with(PARTIAL_SUFFIX)
            })
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
            .collect();
        partial.sort_by_key(|(_, metadata)| metadata.len());
        partial
    }

    /// Takes the blob's lock, and waits for it as long as its holder makes progress. Returns `None`
    /// if the download must go on without the lock.
    fn wait_for_others(&self) -> Option<File> {
        fs::create_dir_all(&self.hub.locks).ok()?;
        let path = self.hub.locks.join(format!("{}.lock", self.blob.hash));
        let lock = File::options().create(true).append(true).open(path).ok()?;
        let mut seen = 0;
        let mut last_progress = Instant::now();
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let longest = self.partial_files().pop();
            let done = longest.map_or(0, |(_, metadata)| metadata.len());
            if done != seen {
                seen = done;
                last_progress = Instant::now();
            }
            if self.is_done() || last_progress.elapsed() > STALL_TIMEOUT {
                return None;
            }
            self.report_progress(done);
            std::thread::sleep(REPORT_INTERVAL);
        }
        Some(lock)
    }

    /// Downloads into `path`, and renames that to the blob. After a failed transfer the partial
    /// file stays, so that the next download can resume it.
    fn download_to(&self, path: &Path) -> Result<()> {
        let mut partial = File::create_new(path)?;
        self.resume(&mut partial)?;
        for _ in 0..MAX_TRANSFERS {
            self.transfer(&mut partial)?;
            if self.is_intact(&mut partial)? {
                partial.sync_all()?;
                if !self.is_done() {
                    fs::rename(path, self.folder().join(&self.blob.hash))?;
                }
                return Ok(());
            }
            truncate(&mut partial)?;
        }
        fs::remove_file(path)?;
        bail!("what the hub sends does not match its checksum")
    }

    /// Starts from the longest partial file, and removes stale ones. The file is copied and not
    /// taken over, since another node may still be writing it.
    fn resume(&self, partial: &mut File) -> Result<()> {
        let others = self.partial_files();
        if let Some(Ok(longest)) = others.last().map(|(path, _)| File::open(path)) {
            io::copy(&mut longest.take(self.blob.size), partial)?;
        }
        for (path, metadata) in others {
            let idle = metadata.modified()?.elapsed().unwrap_or_default();
            if idle > STALL_TIMEOUT {
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }

    /// Requests the rest until the file is complete. Only requests that bring no new bytes use up
    /// retries.
    fn transfer(&self, partial: &mut File) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut furthest = partial.stream_position()?;
        while partial.stream_position()? < self.blob.size {
            let interruption = self.request_rest(partial)?;
            let done = partial.stream_position()?;
            if done > furthest {
                furthest = done;
                backoff = Backoff::default();
            } else if let Some(cause) = interruption {
                std::thread::sleep(backoff.next_delay().ok_or(cause)?);
            }
        }
        Ok(())
    }

    /// Makes one request. Returns `Ok(Some(cause))` if it was interrupted and may be retried, and
    /// `Err` if a retry would not help.
    fn request_rest(&self, partial: &mut File) -> Result<Option<anyhow::Error>> {
        let hub = self.hub;
        let size = self.blob.size;
        let rest = format!("{}-", partial.stream_position()?);
        let response = match hub.client.get(&hub.commit, self.file, &rest) {
            Ok(response) => response,
            Err(error) if error.is::<ureq::Error>() => return Ok(Some(error)),
            Err(error) => return Err(error),
        };
        match response.status().as_u16() {
            206 => {}
            200 => truncate(partial)?,
            status => bail!("the hub answers with HTTP {status}"),
        }
        let mut done = partial.stream_position()?;
        let mut body = response.into_body().into_reader().take(size - done);
        let mut buffer = vec![0; DOWNLOAD_BUFFER_BYTES];
        let mut reported = Instant::now();
        self.report_progress(done);
        while done < size {
            let length = match body.read(&mut buffer) {
                Ok(0) => return Ok(Some(anyhow!("it ends after {done} of its {size} bytes"))),
                Ok(length) => length,
                Err(error) => return Ok(Some(error.into())),
            };
            partial.write_all(&buffer[..length])?;
            done += length as u64;
            if reported.elapsed() >= REPORT_INTERVAL {
                reported = Instant::now();
                self.report_progress(done);
            }
        }
        Ok(None)
    }

    fn is_intact(&self, partial: &mut File) -> io::Result<bool> {
        let Some(mut checksum) = Checksum::new(&self.blob.hash, self.blob.size) else {
            return Ok(true);
        };
        (self.hub.report)(format!("checking {}", self.file), None);
        partial.rewind()?;
        io::copy(
            &mut BufReader::with_capacity(CHECKSUM_BUFFER_BYTES, partial),
            &mut checksum,
        )?;
        Ok(checksum.matches())
    }

    fn report_progress(&self, done: u64) {
        let total = self.blob.size;
        (self.hub.report)(
            format!("fetching {}", self.file),
            Some(Progress { done, total }),
        );
    }
}

fn truncate(partial: &mut File) -> io::Result<()> {
    partial.set_len(0)?;
    partial.rewind()
}

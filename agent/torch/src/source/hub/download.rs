//! Downloads one blob into the cache, going on from where an earlier download broke off.
//!
//! Each download writes a partial file of its own, which becomes the blob only once its checksum
//! matches. The lock only saves downloading twice, so the cache may be on a file system without locks.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use zwerm_core::serving::Progress;

use super::client::{Backoff, Blob, TRANSFER_LIMIT};
use super::{Checksum, Hub};

const REPORT_EVERY: Duration = Duration::from_millis(200);
const PARTIAL: &str = ".incomplete";
/// A download that has made no progress for this long is taken for dead.
const STALL_LIMIT: Duration = TRANSFER_LIMIT.saturating_mul(2);

pub struct Download<'a> {
    pub hub: &'a Hub,
    pub file: &'a str,
    pub blob: &'a Blob,
}

impl Download<'_> {
    pub fn run(&self) -> Result<()> {
        fs::create_dir_all(self.folder())?;
        let _lock = self.wait_for_others();
        let name = format!("{}.{:016x}{PARTIAL}", self.blob.hash, rand::random::<u64>());
        let own = self.folder().join(name);
        let result = match self.is_done() {
            true => Ok(()),
            false => self.download_to(&own),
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

    /// Of this blob, by any worker or by the Python client. The longest is last.
    fn partial_files(&self) -> Vec<(PathBuf, Metadata)> {
        let entries = fs::read_dir(self.folder()).into_iter().flatten().flatten();
        let mut partial: Vec<_> = entries
            .filter(|entry| {
                let name = entry.file_name().to_string_lossy().into_owned();
                name.starts_with(&format!("{}.", self.blob.hash)) && name.ends_with(PARTIAL)
            })
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
            .collect();
        partial.sort_by_key(|(_, metadata)| metadata.len());
        partial
    }

    /// Waits for the blob's lock while its holder makes progress. `None` if it cannot be had.
    fn wait_for_others(&self) -> Option<File> {
        fs::create_dir_all(&self.hub.locks).ok()?;
        let path = self.hub.locks.join(format!("{}.lock", self.blob.hash));
        let lock = File::options().create(true).append(true).open(path).ok()?;
        let mut seen = 0;
        let mut advanced = Instant::now();
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let longest = self.partial_files().pop();
            let done = longest.map_or(0, |(_, metadata)| metadata.len());
            if std::mem::replace(&mut seen, done) != done {
                advanced = Instant::now();
            }
            if self.is_done() || advanced.elapsed() > STALL_LIMIT {
                return None;
            }
            self.show(done);
            std::thread::sleep(REPORT_EVERY);
        }
        Some(lock)
    }

    /// The partial file stays if the transfer fails, for the next download to go on from.
    fn download_to(&self, path: &Path) -> Result<()> {
        let mut partial = File::create_new(path)?;
        self.resume(&mut partial)?;
        // What was resumed may be what is wrong, so a mismatch gets one more try from the start.
        for _ in 0..2 {
            self.transfer(&mut partial)?;
            if self.is_intact(&mut partial)? {
                partial.sync_all()?;
                if !self.is_done() {
                    fs::rename(path, self.folder().join(&self.blob.hash))?;
                }
                return Ok(());
            }
            restart(&mut partial)?;
        }
        fs::remove_file(path)?;
        bail!("what the hub sends does not match its checksum")
    }

    /// Copies the longest partial file, since its writer may still be at work on another node.
    fn resume(&self, own: &mut File) -> Result<()> {
        let others = self.partial_files();
        if let Some(Ok(longest)) = others.last().map(|(path, _)| File::open(path)) {
            io::copy(&mut longest.take(self.blob.size), own)?;
        }
        for (path, metadata) in others {
            let idle = metadata.modified()?.elapsed().unwrap_or_default();
            if idle > STALL_LIMIT {
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }

    /// Goes on until the file has its size. Only requests that bring nothing new use up retries.
    fn transfer(&self, partial: &mut File) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut furthest = partial.stream_position()?;
        while partial.stream_position()? < self.blob.size {
            let broken_off = self.request_rest(partial)?;
            let done = partial.stream_position()?;
            if done > furthest {
                furthest = done;
                backoff = Backoff::default();
            } else if let Some(cause) = broken_off {
                std::thread::sleep(backoff.next_delay().ok_or(cause)?);
            }
        }
        Ok(())
    }

    /// Returns why the transfer broke off, if it did. An error is one that no retry would mend.
    fn request_rest(&self, partial: &mut File) -> Result<Option<anyhow::Error>> {
        let (hub, size) = (self.hub, self.blob.size);
        let rest = format!("{}-", partial.stream_position()?);
        let response = match hub.client.get(&hub.commit, self.file, &rest) {
            Ok(response) => response,
            Err(error) if error.is::<ureq::Error>() => return Ok(Some(error)),
            Err(error) => return Err(error),
        };
        match response.status().as_u16() {
            206 => {}
            200 => restart(partial)?,
            status => bail!("the hub answers with HTTP {status}"),
        }
        let mut done = partial.stream_position()?;
        let mut body = response.into_body().into_reader().take(size - done);
        let mut block = vec![0; 1 << 18];
        let mut reported = Instant::now();
        self.show(done);
        while done < size {
            let length = match body.read(&mut block) {
                Ok(0) => return Ok(Some(anyhow!("it ends after {done} of its {size} bytes"))),
                Ok(length) => length,
                Err(error) => return Ok(Some(error.into())),
            };
            partial.write_all(&block[..length])?;
            done += length as u64;
            if reported.elapsed() >= REPORT_EVERY {
                reported = Instant::now();
                self.show(done);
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
            &mut BufReader::with_capacity(1 << 20, partial),
            &mut checksum,
        )?;
        Ok(checksum.matches())
    }

    fn show(&self, done: u64) {
        let total = self.blob.size;
        (self.hub.report)(
            format!("fetching {}", self.file),
            Some(Progress { done, total }),
        );
    }
}

fn restart(partial: &mut File) -> io::Result<()> {
    partial.set_len(0)?;
    partial.rewind()
}

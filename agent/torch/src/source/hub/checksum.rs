//! Checks a file against the hash by which the hub names it.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

/// Hashes the bytes written to it. Write the whole file, and then call [`Self::matches`].
pub struct Checksum {
    expected: String,
    hasher: Hasher,
}

enum Hasher {
    /// The hash of a file in Git LFS.
    Sha256(Sha256),
    /// Git's blob id, for all other files.
    Git(Sha1),
}

impl Checksum {
    /// Returns `None` if `etag` is neither of the hub's kinds of hash, as may happen with a mirror.
    pub fn new(etag: &str, size: u64) -> Option<Self> {
        let hasher = match etag.len() {
            _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => return None,
            64 => Hasher::Sha256(Sha256::new()),
            40 => Hasher::Git(Sha1::new_with_prefix(format!("blob {size}\0"))),
            _ => return None,
        };
        let expected = etag.to_ascii_lowercase();
        Some(Self { expected, hasher })
    }

    /// Finds the expected hash of a cached file, which is a symlink to a blob named by that hash.
    pub fn of_cached(link: &Path) -> io::Result<Option<Self>> {
        let size = fs::metadata(link)?.len();
        let blob = fs::read_link(link).unwrap_or_default();
        let etag = blob.file_name().and_then(|name| name.to_str());
        Ok(etag.and_then(|etag| Self::new(etag, size)))
    }

    pub fn matches(self) -> bool {
        let hash = match self.hasher {
            Hasher::Sha256(hasher) => hasher.finalize().to_vec(),
            Hasher::Git(hasher) => hasher.finalize().to_vec(),
        };
        let hex: Vec<_> = hash.iter().map(|byte| format!("{byte:02x}")).collect();
        hex.concat() == self.expected
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.hasher {
            Hasher::Sha256(hasher) => hasher.update(bytes),
            Hasher::Git(hasher) => hasher.update(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! The list of what a task's working folder holds. Files are named by their hashes, so that a node
//! can tell which it has already.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::show_size;

use crate::Failure;

pub const MAX_ENTRIES: usize = 20_000;
pub const MAX_BYTES: u64 = 1_000_000_000;
/// The most bytes of a path or of a link's target. With [`MAX_ENTRIES`], any manifest fits a frame.
pub const MAX_PATH_BYTES: usize = 700;

/// The XXH3 hash of a file's contents, of 128 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct FileHash(pub u128);

impl fmt::Display for FileHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<FileHash> for String {
    fn from(hash: FileHash) -> Self {
        hash.to_string()
    }
}

impl TryFrom<String> for FileHash {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Entry {
    Folder,
    File {
        hash: FileHash,
        size: u64,
        is_executable: bool,
    },
    /// A symbolic link, which is never followed.
    Link {
        target: String,
    },
}

/// The entries by their paths, which are relative and separated by `/`. A folder sorts before what
/// it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub entries: BTreeMap<String, Entry>,
}

impl Manifest {
    /// The size of each distinct file.
    pub fn files(&self) -> BTreeMap<FileHash, u64> {
        let files = self.entries.values().filter_map(|entry| match entry {
            Entry::File { hash, size, .. } => Some((*hash, *size)),
            _ => None,
        });
        files.collect()
    }

    /// Fails if it is beyond a limit, or if an entry could lie outside the working folder: each
    /// must be a plain name within a listed folder.
    pub fn check(&self) -> Result<(), Failure> {
        let mut bytes = 0u64;
        for (path, entry) in &self.entries {
            let (parent, name) = match path.rsplit_once('/') {
                Some((parent, name)) => (self.entries.get(parent), name),
                None => (Some(&Entry::Folder), path.as_str()),
            };
            let is_plain = !matches!(name, "" | "." | "..") && !name.contains('\0');
            if !is_plain || parent != Some(&Entry::Folder) {
                return Err(Failure::usage(format!(
                    "\"{path}\" is not within the working folder"
                )));
            }
            let target_length = match entry {
                Entry::Link { target } => target.len(),
                _ => 0,
            };
            if path.len().max(target_length) > MAX_PATH_BYTES {
                let text = format!("{path} has a path or a target of over {MAX_PATH_BYTES} bytes");
                return Err(Failure::usage(text));
            }
            if let Entry::File { size, .. } = entry {
                bytes = bytes.saturating_add(*size);
            }
        }
        check_size(self.entries.len(), bytes)
    }
}

/// Fails if a working folder of that many entries and bytes is too large to send.
pub fn check_size(entries: usize, bytes: u64) -> Result<(), Failure> {
    let limit = match (entries > MAX_ENTRIES, bytes > MAX_BYTES) {
        (true, _) => format!("{MAX_ENTRIES} files and folders"),
        (_, true) => show_size(MAX_BYTES),
        _ => return Ok(()),
    };
    Err(Failure::usage(format!(
        "the working folder has over {limit}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(entries: &[(&str, Entry)]) -> Result<(), Failure> {
        let entries = entries
            .iter()
            .map(|(path, entry)| (path.to_string(), entry.clone()));
        Manifest {
            entries: entries.collect(),
        }
        .check()
    }

    #[test]
    fn no_path_leaves_the_folder() {
        let link = || Entry::Link {
            target: "/".to_owned(),
        };
        assert!(check(&[("a..", Entry::Folder), ("a../'b c'", link())]).is_ok());
        for path in ["", ".", "..", "/a", "a/..", "a//b", "a/", "b/c", "link/etc"] {
            let entries = [
                ("a", Entry::Folder),
                ("link", link()),
                (path, Entry::Folder),
            ];
            assert!(check(&entries).is_err(), "{path}");
        }
    }

    #[test]
    fn the_largest_manifest_fits_a_frame_and_a_larger_one_is_refused() {
        let link = Entry::Link {
            target: "x".repeat(MAX_PATH_BYTES),
        };
        let entries = (0..MAX_ENTRIES).map(|n| (format!("{n:0MAX_PATH_BYTES$}"), link.clone()));
        let mut manifest = Manifest {
            entries: entries.collect(),
        };
        manifest.check().unwrap();
        let bytes = crate::frame::Encoding::Cbor.encode(&manifest).len();
        assert!(bytes + 2 * crate::task::MAX_SPEC_BYTES < crate::frame::MAX_FRAME);
        manifest.entries.insert("a".to_owned(), Entry::Folder);
        assert!(manifest.check().is_err());
        assert!(check(&[(&"x".repeat(MAX_PATH_BYTES + 1), Entry::Folder)]).is_err());
        assert!(check_size(1, MAX_BYTES).is_ok() && check_size(1, MAX_BYTES + 1).is_err());
    }
}

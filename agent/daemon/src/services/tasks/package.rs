//! The Python package `zwerm`, which the agent carries, so that no host needs it installed.

use std::fs;
use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::folders::Folders;

/// The path and the text of each file.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/python_package.rs"));

pub struct Package {
    root: PathBuf,
    /// The folder, once this agent has checked every file in it.
    unpacked: Mutex<Option<PathBuf>>,
}

impl Package {
    pub fn new(folders: &Folders) -> Self {
        Self {
            root: folders.python_packages(),
            unpacked: Mutex::default(),
        }
    }

    /// Returns the folder for `PYTHONPATH`. Each version has its own, since a task that outlives an
    /// upgrade may import more of its package later.
    pub fn unpack(&self) -> io::Result<PathBuf> {
        let unpacked = &mut *self.unpacked.lock();
        if let Some(folder) = unpacked.as_ref().filter(|folder| folder.exists()) {
            return Ok(folder.clone());
        }
        let mut hasher = Xxh3::new();
        for part in FILES.iter().flat_map(|(name, text)| [name, text]) {
            hasher.update(part.as_bytes());
        }
        let folder = self.root.join(format!("{:016x}", hasher.digest()));
        for (name, text) in FILES {
            let path = folder.join(name);
            if fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
                Folders::create(path.parent().unwrap_or(&folder))?;
                fs::write(path, text)?;
            }
        }
        Ok(unpacked.insert(folder).clone())
    }
}

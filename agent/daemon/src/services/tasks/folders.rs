//! Where tasks keep their files: under `tasks` in the state folder.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;
use zwerm_core::cluster::TaskName;
use zwerm_local::paths;

use crate::node::supervisor::keeper::Keeper;

pub struct Folders {
    state_dir: PathBuf,
    root: PathBuf,
}

impl Folders {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.to_owned(),
            root: state_dir.join(paths::TASKS),
        }
    }

    /// Makes a folder below the root. Others may pass through the state folder, but not into these.
    pub fn create(path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)
    }

    /// All that belongs to one task. A name that is no plain word gets its hash added to what is
    /// plain of it, so no name leaves the root, or meets another's folder or a shared one.
    pub fn task(&self, name: &TaskName) -> PathBuf {
        let text = name.as_str();
        match paths::name_from(text).map(|word| word.to_string()) {
            Some(word) if word == text => self.root.join(word),
            word => self.root.join(format!(
                "{}+{:016x}",
                word.unwrap_or_default(),
                xxh3_64(text.as_bytes())
            )),
        }
    }

    /// The folder that the task's command runs in.
    pub fn work(&self, name: &TaskName) -> PathBuf {
        self.task(name).join("work")
    }

    /// Lists what the last launch sent.
    pub fn manifest(&self, name: &TaskName) -> PathBuf {
        self.task(name).join("manifest.json")
    }

    pub fn keeper(&self, name: &TaskName) -> Keeper {
        Keeper::at(&self.task(name))
    }

    /// The keepers of all tasks that have a folder, apart from those named.
    pub fn keepers_except(&self, names: &[TaskName]) -> Vec<Keeper> {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let is_other = |path: &PathBuf| names.iter().all(|name| self.task(name) != *path);
        let others = entries.map(|entry| entry.path()).filter(is_other);
        others.map(|path| Keeper::at(&path)).collect()
    }

    pub fn sent_files(&self) -> PathBuf {
        self.root.join(".files")
    }

    pub fn python_packages(&self) -> PathBuf {
        self.root.join(".python")
    }

    /// The folder of the agent's programs. Under `zwerm up` it is a link that outlasts upgrades.
    pub fn programs(&self) -> io::Result<PathBuf> {
        let link = self.state_dir.join(paths::PROGRAMS);
        if link.exists() {
            return Ok(link);
        }
        let mut folder = std::env::current_exe()?;
        folder.pop();
        Ok(folder)
    }

    pub fn socket(&self) -> PathBuf {
        self.state_dir.join(paths::SOCKET)
    }
}

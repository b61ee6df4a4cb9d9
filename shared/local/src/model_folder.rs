//! Writes a model's files into a folder, so that none of them appears until all are complete.
//!
//! Call [`ModelFolder::create`], then [`ModelFolder::append`] for each piece, and then
//! [`ModelFolder::commit`].

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A model's folder while it is being written. The files go to a hidden subfolder, and dropping
/// this without a commit removes them.
pub struct ModelFolder {
    path: PathBuf,
    staging: TempDir,
    /// The new files, in the order in which they were begun. Only the last is open.
    names: Vec<String>,
    open: Option<File>,
}

/// Whether transformers would load a file with this name as part of the folder's model.
fn is_weights(name: &str) -> bool {
    let stem = name.split(['.', '-']).next().unwrap_or_default();
    let is_tensors = name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    (is_tensors && matches!(stem, "model" | "adapter_model")) || name == "adapter_config.json"
}

fn weights_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.filter(|name| is_weights(name)).collect()
}

impl ModelFolder {
    /// Whether the folder has weights that a commit would replace.
    pub fn holds_model(path: &Path) -> bool {
        !weights_in(path).is_empty()
    }

    pub fn create(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        Ok(Self {
            path: path.to_owned(),
            staging: tempfile::Builder::new()
                .prefix(".zwerm-")
                .tempdir_in(path)?,
            names: Vec::new(),
            open: None,
        })
    }

    /// Appends bytes to the file `name`. Each file must be complete before the next is begun.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if self.names.last().is_none_or(|last| last != name) {
            if name.starts_with('.') || name.contains('/') {
                return Err(io::Error::other(format!("{name:?} is no plain file name")));
            }
            self.finish_file()?;
            self.open = Some(File::create_new(self.staging.path().join(name))?);
            self.names.push(name.to_owned());
        }
        if let Some(file) = &mut self.open {
            file.write_all(bytes)?;
        }
        Ok(())
    }

    /// Replaces the model that the folder held, and returns the names of the new files.
    pub fn commit(mut self) -> io::Result<Vec<String>> {
        self.finish_file()?;
        for name in &self.names {
            fs::rename(self.staging.path().join(name), self.path.join(name))?;
        }
        for name in weights_in(&self.path) {
            if !self.names.contains(&name) {
                fs::remove_file(self.path.join(name))?;
            }
        }
        File::open(&self.path)?.sync_all()?;
        Ok(self.names)
    }

    fn finish_file(&mut self) -> io::Result<()> {
        if let Some(file) = self.open.take() {
            file.sync_all()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_weights_stay_until_the_commit_removes_them() {
        let folder = tempfile::tempdir().unwrap();
        let old = "model-00001-of-00002.safetensors";
        let other = "tokenizer.json";
        for name in [old, other] {
            fs::write(folder.path().join(name), "old").unwrap();
        }
        let mut abandoned = ModelFolder::create(folder.path()).unwrap();
        abandoned.append("model.safetensors", b"half").unwrap();
        assert!(abandoned.append("../escape", b"").is_err());
        drop(abandoned);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);

        let mut new = ModelFolder::create(folder.path()).unwrap();
        new.append("model.safetensors", b"ne").unwrap();
        new.append("model.safetensors", b"w").unwrap();
        assert_eq!(new.commit().unwrap(), weights_in(folder.path()));
        assert_eq!(
            fs::read(folder.path().join("model.safetensors")).unwrap(),
            b"new"
        );
        assert!(folder.path().join(other).exists());
    }
}

//! Writing a model's files into a folder, so that none appears before all are whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

pub struct ModelFolder {
    path: PathBuf,
    staging: TempDir,
    /// In the order that they were begun. Only the last is open.
    names: Vec<String>,
    open: Option<File>,
}

/// Whether a file of that name would be taken for part of a model that is saved beside it.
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

    /// A file's pieces must come one after another.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if self.names.last().is_none_or(|last| last != name) {
            if name.starts_with('.') || name.contains('/') {
                return Err(io::Error::other(format!("{name:?} is no plain file name")));
            }
            self.finish_file()?;
            self.open = Some(File::create_new(self.staging.path().join(name))?);
            self.names.push(name.to_owned());
        }
        self.open
            .as_mut()
            .map_or(Ok(()), |file| file.write_all(bytes))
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
        self.open.take().map_or(Ok(()), |file| file.sync_all())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_model_stays_until_the_new_is_whole_and_then_none_of_it_does() {
        let folder = tempfile::tempdir().unwrap();
        let (old, other) = ("model-00001-of-00002.safetensors", "tokenizer.json");
        for name in [old, other] {
            fs::write(folder.path().join(name), "old").unwrap();
        }
        let mut given_up = ModelFolder::create(folder.path()).unwrap();
        given_up.append("model.safetensors", b"half").unwrap();
        assert!(given_up.append("../escape", b"").is_err());
        drop(given_up);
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

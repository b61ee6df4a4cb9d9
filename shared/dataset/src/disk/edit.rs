//! Changing an index under its lock, and the files with it.
//!
//! The files that are about to come or go are noted first. Whoever next takes the lock removes
//! those of them that the index does not list, so the swap of the index decides everything.
//! Around that swap the checksum file covers the files of both the old index and the new.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use zwerm_proto::data::Existing;

use super::lock::Lock;
use super::{OURS, Stage, is_there, parent, sync_folder, write_new};
use crate::format::{CHECKSUMS, Entry, INDEX, Index, checksums};
use crate::{Cannot, Control, Result, failed};

const LOCK: &str = ".zwerm-lock";
const IN_DOUBT: &str = ".zwerm-in-doubt";
const NEXT_INDEX: &str = ".zwerm-index";
const NEXT_CHECKSUMS: &str = ".zwerm-checksums";

/// A name, with the inode and size of the file that is meant, and not another that takes its name.
type Doubt = (String, (u64, u64));

pub struct Edit<'a> {
    /// It has no entries if the folder has no index.
    pub index: Index,
    control: &'a Control,
    _lock: Lock,
}

impl<'a> Edit<'a> {
    pub fn begin(folder: &Path, control: &'a Control) -> Result<Self> {
        control.gauge.begin("locking", folder.display(), None);
        let lock = Lock::take(&folder.join(LOCK), control)?;
        let edit = Self {
            index: index_of(folder, control)?,
            control,
            _lock: lock,
        };
        edit.settle();
        Stage::sweep(folder);
        Ok(edit)
    }

    /// The first of `name`, `name_0`, `name_1`, … that is not listed, not on disk and not `taken`.
    pub fn free_name(&self, name: &str, taken: &[Entry]) -> String {
        let is_free = |name: &String| {
            !self.index.lists(name)
                && name != CHECKSUMS
                && !is_there(&self.index.folder.join(name))
                && taken.iter().all(|entry| entry.name != *name)
        };
        let numbered = (0..).map(|number| format!("{name}_{number}"));
        let mut all = [name.to_owned()].into_iter().chain(numbered);
        all.find(is_free).unwrap_or_default()
    }

    /// `entries` become the index. `arrivals` are synced files and their names, which are free.
    /// The files of the entries that go are removed.
    pub fn commit(&mut self, entries: Vec<Entry>, arrivals: &[(PathBuf, String)]) -> Result<()> {
        self.control.check()?;
        let folder = self.index.folder.clone();
        self.control.gauge.begin("saving", folder.display(), None);
        let next = Index {
            folder: folder.clone(),
            entries,
        };
        let staying: BTreeSet<_> = next.entries.iter().map(|entry| &entry.name).collect();
        let leaving = (self.index.entries.iter()).filter(|entry| !staying.contains(&entry.name));
        let both = checksums::to_text(leaving.clone().chain(&next.entries));
        let leaving = leaving.map(|entry| (self.index.path(entry), entry.name.clone()));
        let leaving = leaving.filter(|(path, _)| path.exists());
        let doubts: Vec<Doubt> = (leaving.chain(arrivals.iter().cloned()))
            .filter_map(|(path, name)| Some((name, identity(&path)?)))
            .collect();
        let swap = || {
            if !doubts.is_empty() {
                write_new(
                    &folder.join(IN_DOUBT),
                    &serde_json::json!(doubts).to_string(),
                )?;
                sync_folder(&folder)?;
            }
            for (from, name) in arrivals {
                fs::rename(from, folder.join(name)).cannot("write", &folder.join(name))?;
            }
            let index = self.prepare(NEXT_INDEX, &next.to_text())?;
            self.store_checksums(&both)?;
            sync_folder(&folder)?;
            fs::rename(index, folder.join(INDEX)).cannot("write", &folder.join(INDEX))
        };
        if let Err(failure) = swap() {
            self.settle();
            return Err(failure);
        }
        self.index = next;
        sync_folder(&folder)?;
        // Lines of files that are not listed do no harm, if this fails.
        self.store_checksums(&checksums::to_text(&self.index.entries))
            .ok();
        self.settle();
        Ok(())
    }

    /// Writes a file that is about to replace another, with the index's permissions.
    fn prepare(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.index.folder.join(name);
        write_new(&path, text)?;
        if let Ok(index) = self.index.folder.join(INDEX).metadata() {
            fs::set_permissions(&path, index.permissions()).ok();
        }
        Ok(path)
    }

    fn store_checksums(&self, text: &str) -> Result<()> {
        let path = self.index.folder.join(CHECKSUMS);
        if fs::read(&path).unwrap_or_default() == text.as_bytes() {
            return Ok(());
        }
        fs::rename(self.prepare(NEXT_CHECKSUMS, text)?, &path).cannot("write", &path)
    }

    fn settle(&self) {
        let folder = &self.index.folder;
        for (name, meant) in noted_doubts(folder) {
            let path = folder.join(&name);
            let is_ours =
                identity(&path) == Some(meant) && self.control.allow(parent(&path)).is_ok();
            if is_ours && !self.index.lists(&name) {
                fs::remove_file(path).ok();
            }
        }
        fs::remove_file(folder.join(NEXT_INDEX)).ok();
        fs::remove_file(folder.join(NEXT_CHECKSUMS)).ok();
        fs::remove_file(folder.join(IN_DOUBT)).ok();
    }

    /// The only entry takes a name that was not free before. Without links it keeps its own.
    fn rename(&mut self, name: &str, stage: &Stage) -> Result<()> {
        let mut entry = self.index.entries[0].clone();
        let is_free = !is_there(&self.index.folder.join(name));
        if !is_free || fs::hard_link(self.index.path(&entry), stage.path(0)).is_err() {
            return Ok(());
        }
        entry.name = name.to_owned();
        self.commit(vec![entry], &[(stage.path(0), name.to_owned())])
    }
}

/// A note that is cut short was never acted on, so it counts as none.
fn noted_doubts(folder: &Path) -> Vec<Doubt> {
    let note = fs::read(folder.join(IN_DOUBT)).unwrap_or_default();
    serde_json::from_slice(&note).unwrap_or_default()
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    let file = path.symlink_metadata().ok()?;
    Some((file.ino(), file.len()))
}

fn index_of(folder: &Path, control: &Control) -> Result<Index> {
    if Index::exists(folder) {
        return Index::read(folder, control);
    }
    let (folder, entries) = (folder.to_owned(), Vec::new());
    Ok(Index { folder, entries })
}

/// Refuses a target that a new file could not enter. Returns what it holds, and changes nothing.
pub fn check_target(
    target: &Path,
    existing: Existing,
    name: Option<&str>,
    control: &Control,
) -> Result<Index> {
    let shown = target.display();
    if is_there(target) && !target.is_dir() {
        return Err(failed(format!("{shown} exists, and is no folder")));
    }
    let doubts = noted_doubts(target);
    let is_foreign = |name: &str| {
        is_there(&target.join(name))
            && !name.starts_with(OURS)
            && name != CHECKSUMS
            && doubts.iter().all(|(doubt, _)| doubt != name)
    };
    let mut files = fs::read_dir(target).into_iter().flatten().flatten();
    if existing == Existing::Refuse && files.any(|f| is_foreign(&f.file_name().to_string_lossy())) {
        return Err(failed(format!("{shown} exists already")).hint(
            "choose another target, or add --replace; convert and shuffle can also --append",
        ));
    }
    let index = index_of(target, control)?;
    let is_taken = |name: &&str| match index.lists(name) {
        true => existing != Existing::Replace,
        false => is_foreign(name),
    };
    match name.filter(is_taken) {
        Some(name) => Err(failed(format!("{shown} has a file \"{name}\" already"))
            .hint("give another --name, or none")),
        None => Ok(index),
    }
}

/// The stage's first file enters the target. `check` is asked about a dataset that it would join,
/// and may name a file there that makes it needless. Returns the name of the one or the other.
pub fn publish(
    stage: &Stage,
    mut entry: Entry,
    (target, existing, name): (&Path, Existing, Option<&str>),
    check: impl FnOnce(&Index) -> Result<Option<String>>,
    control: &Control,
) -> Result<String> {
    let wished = name.unwrap_or("data");
    entry.name = wished.to_owned();
    if !is_there(target) && publish_folder(stage, &entry, target, control)? {
        return Ok(entry.name);
    }
    let mut edit = Edit::begin(target, control)?;
    let mut index = check_target(target, existing, name, control)?;
    if existing == Existing::Replace {
        index.entries.clear();
    }
    if let Some(name) = check(&index)? {
        return Ok(name);
    }
    entry.name = edit.free_name(wished, &[]);
    let arrival = (stage.path(0), entry.name.clone());
    index.entries.push(entry);
    edit.commit(index.entries, &[arrival])?;
    if existing == Existing::Replace && !edit.index.lists(wished) {
        // The dataset is complete under either name.
        edit.rename(wished, stage).ok();
    }
    Ok(edit.index.entries.pop().unwrap_or_default().name)
}

/// Makes the whole folder appear at once. It is false if another job has come first.
fn publish_folder(stage: &Stage, entry: &Entry, target: &Path, control: &Control) -> Result<bool> {
    let (folder, entries) = (stage.files(), vec![entry.clone()]);
    let (named, index) = (folder.join(&entry.name), Index { folder, entries });
    fs::rename(stage.path(0), &named).cannot("write", target)?;
    for (name, text) in [
        (INDEX, index.to_text()),
        (CHECKSUMS, checksums::to_text([entry])),
    ] {
        fs::remove_file(index.folder.join(name)).ok();
        write_new(&index.folder.join(name), &text)?;
    }
    sync_folder(&index.folder)?;
    control.check()?;
    match fs::rename(&index.folder, target) {
        Ok(()) => sync_folder(parent(target)).map(|()| true),
        Err(_) if target.is_dir() => fs::rename(named, stage.path(0))
            .map(|()| false)
            .cannot("write", target),
        Err(error) => Err(error).cannot("write", target),
    }
}

//! Lists the working folder as git would, and reads its files for sending.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use ignore::{DirEntry, WalkBuilder};
use zwerm_core::cluster::{SECRET_PREFIXES, list, show_size};
use zwerm_local::{files, paths};
use zwerm_proto::Failure;
use zwerm_proto::manifest::{Entry, FileHash, Manifest, check_size};
use zwerm_proto::task::Chunk;

use crate::output;

/// The most bytes of files in one request.
const BATCH_BYTES: u64 = 1 << 20;
/// Has the syntax of `.gitignore`, and overrides it.
const OWN_IGNORE_FILE: &str = ".zwermignore";

pub struct Workdir {
    pub manifest: Manifest,
    /// The path and the size of one file with each hash.
    sources: BTreeMap<FileHash, (PathBuf, u64)>,
}

impl Workdir {
    /// Lists and hashes the folder. `withheld` are files that hold secrets.
    pub fn scan(folder: &Path, withheld: &[PathBuf]) -> Result<Self> {
        let root = folder.canonicalize().ok().filter(|root| root.is_dir());
        let root =
            root.ok_or_else(|| Failure::usage(format!("{} is no folder", folder.display())))?;
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        if home.is_some_and(|home| home.starts_with(&root)) {
            let text = format!(
                "{} holds your whole home, with its keys, and is not sent",
                root.display()
            );
            bail!(
                Failure::usage(text)
                    .hint("launch from your project's folder, or give it with --workdir")
            );
        }
        let mut workdir = Self {
            manifest: Manifest::default(),
            sources: BTreeMap::new(),
        };
        for found in list_entries(&root, withheld)? {
            let path = found.path();
            let name = path.strip_prefix(&root)?.to_str();
            let name = name.ok_or_else(|| {
                Failure::usage(format!("the name of {} is not UTF-8", path.display()))
            })?;
            let entry =
                read_entry(path).with_context(|| format!("cannot read {}", path.display()))?;
            if let Some(Entry::File { hash, size, .. }) = entry {
                workdir.sources.insert(hash, (path.to_owned(), size));
            }
            workdir
                .manifest
                .entries
                .extend(entry.map(|entry| (name.to_owned(), entry)));
        }
        Ok(workdir)
    }

    pub fn size_of(&self, files: &[FileHash]) -> u64 {
        files
            .iter()
            .filter_map(|hash| self.sources.get(hash))
            .map(|(_, size)| size)
            .sum()
    }

    /// Reads those files, as the chunks of one request after another.
    pub fn batches<'a>(
        &'a self,
        files: &'a [FileHash],
    ) -> impl Iterator<Item = Result<Vec<Chunk>>> + 'a {
        let sources = files
            .iter()
            .filter_map(|hash| Some((*hash, self.sources.get(hash)?)));
        let mut pieces = sources
            .flat_map(|(file, (path, size))| {
                let offsets = (0..*size).step_by(BATCH_BYTES as usize);
                offsets.map(move |offset| (file, path, offset, BATCH_BYTES.min(size - offset)))
            })
            .peekable();
        std::iter::from_fn(move || {
            let mut room = BATCH_BYTES;
            let mut batch = Vec::new();
            while let Some((file, path, offset, length)) =
                pieces.next_if(|(.., length)| *length <= room)
            {
                room -= length;
                let mut bytes = vec![0; length as usize];
                let read =
                    File::open(path).and_then(|source| source.read_exact_at(&mut bytes, offset));
                let chunk = read.map(|()| Chunk {
                    file,
                    offset,
                    bytes: bytes.into(),
                });
                batch.push(chunk.with_context(|| {
                    format!("{} has changed since it was listed", path.display())
                }));
            }
            (!batch.is_empty()).then(|| batch.into_iter().collect())
        })
    }
}

/// All that is to be sent. It fails as soon as that is too much, before anything is hashed.
fn list_entries(root: &Path, withheld: &[PathBuf]) -> Result<Vec<DirEntry>> {
    let withheld: Vec<_> = withheld
        .iter()
        .filter_map(|path| path.canonicalize().ok())
        .collect();
    let is_sent = move |entry: &DirEntry| {
        let is_withheld = withheld.iter().any(|path| path == entry.path());
        entry.file_name() != ".git" && !is_withheld && !is_left_out(entry)
    };
    // Outside a repository, a .gitignore further up is about something else.
    let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
    let walk = WalkBuilder::new(root)
        .hidden(false)
        .ignore(false)
        .parents(is_in_repository)
        .require_git(is_in_repository)
        .add_custom_ignore_filename(OWN_IGNORE_FILE)
        .filter_entry(is_sent)
        .build();

    let mut entries = Vec::new();
    let mut bytes = 0;
    // The entries and the bytes under each name at the top.
    let mut tops = BTreeMap::<PathBuf, (usize, u64)>::new();
    for entry in walk.skip(1) {
        let entry = entry.context("cannot list the working folder")?;
        let size = entry
            .metadata()
            .map_or(0, |found| if found.is_file() { found.len() } else { 0 });
        let top = tops
            .entry(entry.path().strip_prefix(root)?.iter().take(1).collect())
            .or_default();
        *top = (top.0 + 1, top.1 + size);
        bytes += size;
        entries.push(entry);
        if let Err(failure) = check_size(entries.len(), bytes) {
            let share = |(count, size): &(usize, u64)| {
                *count as f64 / entries.len() as f64 + *size as f64 / bytes.max(1) as f64
            };
            let mut largest = Vec::from_iter(tops);
            largest.sort_by(|(_, a), (_, b)| share(b).total_cmp(&share(a)));
            let described = largest.iter().take(3).map(|(name, (count, size))| {
                format!("{} ({} in {count})", name.display(), show_size(*size))
            });
            bail!(failure.hint(format!("list what the task does not need in .gitignore or {OWN_IGNORE_FILE}; the largest are {}", list(described))));
        }
    }
    Ok(entries)
}

/// Whether it must not go to other machines, whatever the ignore files say. The user is told.
fn is_left_out(entry: &DirEntry) -> bool {
    let path = entry.path();
    let is_dir = entry.file_type().is_some_and(|kind| kind.is_dir());
    let is_toml = entry.file_type().is_some_and(|kind| kind.is_file())
        && path.extension().is_some_and(|it| it == "toml");
    let holds_key = || {
        files::read_text(path).is_ok_and(|text| {
            SECRET_PREFIXES[1..]
                .iter()
                .any(|prefix| text.contains(prefix))
        })
    };
    let reason = if is_dir && path.join(paths::LOCK).exists() {
        "an agent's state folder"
    } else if is_dir && path.join("pyvenv.cfg").exists() {
        "a virtual environment, which works only here"
    } else if is_toml && holds_key() {
        "a context, with its keys"
    } else {
        return false;
    };
    output::note(format!("{} is not sent: it is {reason}", path.display()));
    true
}

/// `None` for a socket, a pipe or a device.
fn read_entry(path: &Path) -> Result<Option<Entry>> {
    let found = path.symlink_metadata()?;
    Ok(if found.is_dir() {
        Some(Entry::Folder)
    } else if found.is_symlink() {
        let target = fs::read_link(path)?
            .to_str()
            .context("its target is not UTF-8")?
            .to_owned();
        Some(Entry::Link { target })
    } else if found.is_file() {
        let (hash, size) = files::hash(path)?;
        let is_executable = found.permissions().mode() & 0o100 != 0;
        Some(Entry::File {
            hash,
            size,
            is_executable,
        })
    } else {
        None
    })
}

//! Decides which files in a folder, or among a glob's matches, hold records and which are metadata.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;
use zwerm_core::cluster::list;
use zwerm_proto::data::{Rewrite, TextFormat};

use super::lower_name;
use super::probe::{kind_by_extension, sample};
use super::splits::{self, Split};
use crate::Control;
use crate::error::{Cannot, Result, failed, usage_error};
use crate::format::Index;
use crate::input::Outline;
use crate::source::{Partition, SourceKind};

/// A search fails if folders are nested more deeply than this.
const MAX_DEPTH: usize = 16;
const METADATA_FILES: [&str; 4] = [
    "dataset_infos.json",
    "dataset_info.json",
    "dataset_dict.json",
    "requirements.txt",
];
/// Text files with these names are metadata, whatever their extension.
const METADATA_STEMS: [&str; 5] = ["readme", "license", "licence", "notice", "citation"];
/// A lone JSON object's keys are compared with those of this many shards.
const SAMPLED_SHARDS: usize = 8;
/// Beside tables or texts, up to this many lone JSON objects count as metadata. More are records.
const MAX_METADATA_OBJECTS: usize = 3;

/// The kinds of file, most preferred first. Only a folder's best class is read, since the other
/// files are usually notes and statistics.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FileClass {
    Records,
    Tables,
    Texts,
    Unknown,
}

struct Candidate {
    path: PathBuf,
    class: FileClass,
    bytes: u64,
    /// The keys of a `.json` file that is a single object, and so may be either a record or
    /// metadata. The set is empty for a list of scalars, such as labels, which is as ambiguous.
    lone_object: Option<BTreeSet<String>>,
}

pub struct FolderSearch<'a> {
    job: &'a Rewrite,
    control: &'a Control,
    candidates: Vec<Candidate>,
    ignored: Vec<PathBuf>,
    /// The canonical paths of the searched folders, so that symlinks cannot lead to one twice.
    visited: BTreeSet<PathBuf>,
}

fn class_of(kind: Option<SourceKind>) -> FileClass {
    match kind {
        Some(SourceKind::Text(TextFormat::Csv | TextFormat::Tsv)) => FileClass::Tables,
        Some(SourceKind::Text(TextFormat::Text)) => FileClass::Texts,
        Some(_) => FileClass::Records,
        None => FileClass::Unknown,
    }
}

/// Whether this is one of the files that Hugging Face, Spark or people put beside the data.
fn is_metadata(path: &Path) -> bool {
    let name = lower_name(path);
    let stem = name.split('.').next().unwrap_or_default();
    let is_saved_dataset = || path.with_file_name("dataset_info.json").exists();
    METADATA_FILES.contains(&name.as_str())
        || METADATA_STEMS.contains(&stem) && class_of(kind_by_extension(path)) > FileClass::Tables
        || name.starts_with('_') && kind_by_extension(path).is_none() && !name.contains('=')
        || (name == "state.json" || name.starts_with("cache-") && name.ends_with(".arrow"))
            && is_saved_dataset()
}

/// The part of a name that a file's sibling shards share: `part-` for both `part-0.jsonl` and
/// `part-17.json`.
fn name_without_digits(path: &Path) -> String {
    let name = lower_name(path);
    let stem = name.split('.').next().unwrap_or_default();
    stem.replace(|c: char| c.is_ascii_digit(), "")
}

impl<'a> FolderSearch<'a> {
    pub fn new(job: &'a Rewrite, control: &'a Control) -> Self {
        Self {
            job,
            control,
            candidates: Vec::new(),
            ignored: Vec::new(),
            visited: BTreeSet::new(),
        }
    }

    fn outline(&self, path: &Path) -> Option<Outline> {
        let sample = sample(path, self.control).ok()?;
        Outline::of(&sample.bytes, sample.is_whole)
    }

    fn lone_object(&self, path: &Path) -> Option<BTreeSet<String>> {
        let sample = sample(path, self.control).ok()?;
        if let Ok(values) = serde_json::from_slice::<Vec<Value>>(&sample.bytes) {
            let is_plain = |value: &Value| !value.is_object() && !value.is_array();
            return values.iter().all(is_plain).then(BTreeSet::new);
        }
        let outline = Outline::of(&sample.bytes, sample.is_whole)?;
        outline.is_alone.then_some(outline.keys)
    }

    pub fn add_file(&mut self, path: PathBuf) {
        if is_metadata(&path) {
            return self.ignored.push(path);
        }
        self.control.gauge.set_path(&path);
        let is_json = lower_name(&path).ends_with(".json");
        self.candidates.push(Candidate {
            class: class_of(kind_by_extension(&path)),
            bytes: path.metadata().map_or(0, |file| file.len()),
            lone_object: is_json.then(|| self.lone_object(&path)).flatten(),
            path,
        });
    }

    /// Subfolders are searched if their names belong to a known layout, and the others only if the
    /// folder has no data of its own.
    pub fn add_folder(&mut self, folder: &Path, depth: usize) -> Result<()> {
        self.control.gauge.set_path(folder);
        self.control.check_cancelled()?;
        self.control.check_allowed(folder)?;
        if !self
            .visited
            .insert(folder.canonicalize().cannot("read", folder)?)
        {
            return Ok(());
        } else if depth > MAX_DEPTH {
            return Err(format!("it is over {MAX_DEPTH} folders deep")).cannot("read", folder);
        } else if folder.join("_delta_log").is_dir() {
            let cause = "it is a Delta table, whose files include deleted rows: export it first";
            return Err(cause).cannot("read", folder);
        }
        let entries = std::fs::read_dir(folder).cannot("read", folder)?;
        let paths = entries.map(|entry| entry.map(|entry| entry.path()));
        let mut paths = paths
            .collect::<io::Result<Vec<_>>>()
            .cannot("read", folder)?;
        paths.retain(|path| !lower_name(path).starts_with('.'));
        paths.sort();
        let (folders, files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
        let first = self.candidates.len();
        for file in files {
            self.add_file(file);
        }
        let has_data = (self.candidates[first..].iter())
            .any(|file| file.class < FileClass::Texts && file.lone_object.is_none());
        let mut searched = folder.ancestors().take(depth + 1);
        let is_in_split = searched.any(|outer| splits::of_folder(outer).is_some());
        for inner in folders {
            let is_layout = is_in_split
                || inner.ends_with("data")
                || Partition::of_folder(&inner).is_some()
                || splits::of_folder(&inner).is_some();
            match (is_layout || !has_data) && !is_metadata(&inner) && !Index::exists(&inner) {
                true => self.add_folder(&inner, depth + 1)?,
                false => self.ignored.push(inner),
            }
        }
        Ok(())
    }

    /// Returns the lone JSON objects that are metadata. One is a record instead if it is named like
    /// a shard beside it, or has the same keys.
    fn metadata_objects(&self) -> BTreeSet<PathBuf> {
        let of_class = |class| {
            (self.candidates.iter()).filter(move |f| f.class == class && f.lone_object.is_none())
        };
        let objects: Vec<_> = (self.candidates.iter())
            .filter_map(|file| Some((&file.path, file.lone_object.as_ref()?)))
            .collect();
        let wants_json = matches!(self.job.format, Some(TextFormat::Json | TextFormat::Jsonl));
        let has_others = of_class(FileClass::Tables)
            .chain(of_class(FileClass::Texts))
            .count()
            > 0;
        let has_shards = of_class(FileClass::Records).next().is_some()
            || has_others && objects.len() <= MAX_METADATA_OBJECTS && !wants_json;
        if !has_shards || objects.is_empty() {
            return BTreeSet::new();
        }
        let shard_names: BTreeSet<_> = of_class(FileClass::Records)
            .map(|f| name_without_digits(&f.path))
            .collect();
        let sampled = of_class(FileClass::Records).take(SAMPLED_SHARDS);
        let outlines: Vec<_> = sampled
            .filter_map(|file| self.outline(&file.path))
            .collect();
        let is_record = |path: &Path, keys: &BTreeSet<String>| {
            let is_alike = |other: &Outline| {
                !keys.is_disjoint(&other.keys)
                    && (keys.is_subset(&other.keys) || keys.is_superset(&other.keys))
            };
            shard_names.contains(&name_without_digits(path))
                || outlines.iter().any(is_alike)
                || self
                    .job
                    .field
                    .as_ref()
                    .is_some_and(|key| keys.contains(key))
        };
        let metadata = objects
            .into_iter()
            .filter(|(path, keys)| !is_record(path, keys));
        metadata.map(|(path, _)| path.clone()).collect()
    }

    /// Returns the files to read and the files left out, each sorted by path.
    pub fn finish(mut self, root: &Path, shown: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
        let metadata_objects = self.metadata_objects();
        let is_data = |file: &Candidate| !metadata_objects.contains(&file.path);
        let classes = self
            .candidates
            .iter()
            .filter(|f| is_data(f))
            .map(|f| f.class);
        let classes: BTreeSet<_> = classes.collect();
        let class = match self
            .job
            .format
            .map(|format| class_of(Some(SourceKind::Text(format))))
        {
            Some(class) if classes.contains(&class) => Some(class),
            Some(_) => classes.last().copied(),
            None => classes
                .first()
                .copied()
                .filter(|class| *class != FileClass::Unknown),
        };
        let (taken, others): (Vec<_>, Vec<_>) = (std::mem::take(&mut self.candidates).into_iter())
            .partition(|file| is_data(file) && Some(file.class) == class);
        if taken.is_empty() {
            return Err(failed(format!(
                "{} has no file of JSON, Parquet, Arrow, CSV or text",
                shown.display()
            ))
            .hint("files are known by their endings: name others one by one, or give --format"));
        }
        if self.job.format.is_none() {
            check_choice(&taken, &others, root, shown)?;
        }
        let sorted = |paths: Vec<PathBuf>| Vec::from_iter(BTreeSet::from_iter(paths));
        self.ignored
            .extend(others.into_iter().map(|file| file.path));
        Ok((
            sorted(taken.into_iter().map(|file| file.path).collect()),
            sorted(self.ignored),
        ))
    }
}

/// Refuses to guess if the files of another class may be the real data, because they are larger
/// than the chosen ones or hold a split that those lack.
fn check_choice(
    taken: &[Candidate],
    others: &[Candidate],
    root: &Path,
    shown: &Path,
) -> Result<()> {
    let is_other_format =
        |file: &&Candidate| ![taken[0].class, FileClass::Unknown].contains(&file.class);
    let alternatives: Vec<_> = others.iter().filter(is_other_format).collect();
    let split_of = |file: &Candidate| Some(Split::of(&file.path, root)?.name);
    let splits: BTreeSet<_> = taken.iter().filter_map(split_of).collect();
    let mut other_splits = alternatives.iter().filter_map(|file| split_of(file));
    let other_bytes: u64 = alternatives.iter().map(|file| file.bytes).sum();
    if other_bytes <= taken.iter().map(|file| file.bytes).sum()
        && other_splits.all(|split| splits.contains(&split))
    {
        return Ok(());
    }
    let name = |file: &Candidate| {
        (file.path.strip_prefix(root).unwrap_or(&file.path))
            .display()
            .to_string()
    };
    Err(usage_error(format!(
        "{} has files of several formats, and either may be the data: {}; or {}",
        shown.display(),
        list(taken.iter().map(name)),
        list(alternatives.into_iter().map(name))
    ))
    .hint("name the files, or choose with --format"))
}

//! From the paths that a user gives to the files that are read.

mod folders;
mod outline;
mod partitions;
mod probe;
mod splits;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zwerm_core::cluster::list;
use zwerm_proto::data::{Report, Rewrite, TextFormat};

use self::folders::Search;
pub use self::partitions::Partition;
pub use self::probe::refuse_wrapper;
use self::splits::Split;
use crate::format::{Entry, Index, open_file};
use crate::{Cannot, Control, Result, failed, wrong};

pub const INPUT: &str = "-";

pub enum Kind {
    Blocks(Arc<Index>, Entry),
    Text(TextFormat),
    Parquet,
    Arrow,
}

pub struct Source {
    pub path: PathBuf,
    pub kind: Kind,
    /// What progress counts, and about what its records take. A stream has neither.
    pub sizes: Option<(u64, u64)>,
    /// What its decoder holds at once.
    pub memory: u64,
    /// Those of `--columns` that come from the file. With none, all do.
    pub columns: Vec<String>,
    pub partitions: Vec<Partition>,
}

struct Listing<'a> {
    job: &'a Rewrite,
    report: &'a mut Report,
    control: &'a Control,
    sources: Vec<Source>,
    /// The splits of the files and folders that were named one by one.
    named_splits: BTreeSet<String>,
    has_met_split: bool,
}

fn lower_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase()
}

impl Source {
    fn new(path: PathBuf, kind: Kind) -> Self {
        Self {
            path,
            kind,
            sizes: None,
            memory: 0,
            columns: Vec::new(),
            partitions: Vec::new(),
        }
    }

    pub fn name(&self) -> &Path {
        match self.path == Path::new(INPUT) {
            true => Path::new("standard input"),
            false => &self.path,
        }
    }

    /// The numbers of the columns to keep, of a table with those names.
    pub fn choose_columns(&self, names: &[&str]) -> Result<Vec<usize>> {
        if let Some(column) = self.columns.iter().find(|c| !names.contains(&c.as_str())) {
            let text = format!("{} has no column \"{column}\"", self.name().display());
            return Err(wrong(text).hint(format!("it has {}", list(names))));
        }
        let is_kept = |&number: &usize| {
            self.columns.is_empty() || self.columns.iter().any(|name| name == names[number])
        };
        let (kept, mut seen) = (
            Vec::from_iter((0..names.len()).filter(is_kept)),
            BTreeSet::new(),
        );
        if let Some(&twice) = kept.iter().find(|&&number| !seen.insert(names[number])) {
            let (file, name) = (self.name().display(), names[twice]);
            return Err(failed(format!("{file} has two columns \"{name}\"")));
        }
        Ok(kept)
    }
}

/// What is left out goes into the report.
pub fn find(job: &Rewrite, report: &mut Report, control: &Control) -> Result<Vec<Source>> {
    let mut listing = Listing {
        job,
        report,
        control,
        sources: Vec::new(),
        named_splits: BTreeSet::new(),
        has_met_split: false,
    };
    for path in &job.sources {
        listing.add(path)?;
    }
    listing.finish()
}

impl Listing<'_> {
    fn split(&self) -> Option<String> {
        self.job.split.as_ref().map(|split| split.to_lowercase())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let control = self.control;
        control.gauge.turn_to(path);
        if path == Path::new(INPUT) {
            return match control.has_input {
                true => self.push(path.to_owned(), Vec::new()),
                false => Err(wrong("a job on an agent has no standard input")),
            };
        } else if path.symlink_metadata().is_err()
            && path.to_string_lossy().contains(['*', '?', '['])
        {
            return self.add_glob(path);
        }
        let is_folder = path.metadata().cannot("read", path)?.is_dir();
        if is_folder && Index::exists(path) {
            self.sources.extend(of_dataset(path, self.report, control)?);
            return Ok(());
        }
        let parent = path.parent().unwrap_or(path);
        let split = match is_folder {
            true => splits::of_folder(path).and_then(|_| Split::of(&path.join("_"), parent)),
            false if splits::of_folder(parent).is_some() => {
                Split::of(path, parent.parent().unwrap_or(parent))
            }
            false => Split::of(path, parent),
        };
        if let Some(split) = &split {
            self.named_splits.insert(split.name.clone());
            match self.split().filter(|wanted| wanted != splits::ALL) {
                Some(wanted) if !split.is(&wanted) => {
                    self.report.note(format!(
                        "left out, as it is of another split: {}",
                        path.display()
                    ));
                    return Ok(());
                }
                _ => self.has_met_split = true,
            }
        }
        if is_folder {
            let mut search = Search::new(self.job, control);
            search.add_folder(path, 0)?;
            let wanted = self
                .split()
                .filter(|wanted| split.is_none() || wanted == splits::ALL);
            return self.add_found(search, path, path, wanted.as_deref());
        }
        // One file of text in a folder such as `lr=0.1` is most likely no part of a table.
        let is_text = !matches!(probe::ending(path), Some(Kind::Parquet | Kind::Arrow));
        let partitions = match is_text && self.job.sources.len() == 1 {
            true => Vec::new(),
            false => Partition::of_file(path, parent),
        };
        self.push(path.to_owned(), partitions)
    }

    /// Its matches are taken as if they were one folder's content.
    fn add_glob(&mut self, pattern: &Path) -> Result<()> {
        let root = (pattern.ancestors().find(|path| path.is_dir())).unwrap_or(Path::new(""));
        let root = root.strip_prefix(".").unwrap_or(root);
        let rest = pattern
            .strip_prefix(".")
            .unwrap_or(pattern)
            .strip_prefix(root);
        let escaped = Path::new(&glob::Pattern::escape(&root.to_string_lossy()))
            .join(rest.unwrap_or(pattern));
        let options = glob::MatchOptions {
            require_literal_leading_dot: true,
            ..glob::MatchOptions::new()
        };
        let matches = glob::glob_with(&escaped.to_string_lossy(), options);
        let matches = matches
            .map_err(|error| error.msg)
            .cannot("expand", pattern)?;
        let (mut search, before) = (Search::new(self.job, self.control), self.sources.len());
        let mut has_files = false;
        for found in matches {
            let path = found.cannot("expand", pattern)?;
            self.control.check()?;
            self.control.allow(&path)?;
            if Index::exists(&path) {
                self.add(&path)?;
                continue;
            }
            has_files = true;
            match path.is_dir() {
                true => search.add_folder(&path, 0)?,
                false => search.add_file(path),
            }
        }
        match has_files {
            true => self.add_found(search, root, pattern, self.split().as_deref()),
            false if self.sources.len() > before => Ok(()),
            false => Err(failed(format!("nothing matches {}", pattern.display()))),
        }
    }

    fn add_found(
        &mut self,
        search: Search,
        root: &Path,
        shown: &Path,
        split: Option<&str>,
    ) -> Result<()> {
        let (mut files, ignored) = search.finish(root, shown)?;
        if root == shown && split != Some(splits::ALL) {
            splits::check_one_subset(&files, root)?;
        }
        let others = splits::choose(&mut files, root, split, shown)?;
        self.has_met_split = true;
        let shown = shown.display();
        if !ignored.is_empty() {
            let names = ignored
                .iter()
                .map(|path| path.strip_prefix(root).unwrap_or(path).display());
            self.report
                .note(format!("ignored in {shown}: {}", list(names)));
        }
        if !others.is_empty() {
            self.report.note(format!(
                "left out of {shown}, as other splits: {}",
                list(others)
            ));
        }
        for file in files {
            // Only a pipe that is named is waited for.
            self.control.gauge.turn_to(&file);
            self.control.open(&file)?;
            let partitions = Partition::of_file(&file, root);
            self.push(file, partitions)?;
        }
        Ok(())
    }

    fn push(&mut self, path: PathBuf, mut partitions: Vec<Partition>) -> Result<()> {
        let mut columns = self.job.columns.clone();
        if !columns.is_empty() {
            partitions.retain(|partition| columns.contains(&partition.name));
            columns.retain(|name| partitions.iter().all(|partition| partition.name != *name));
            if columns.is_empty() {
                return Err(wrong(
                    "--columns names only partition columns, and none of the files'",
                ));
            }
        }
        let kind = Kind::Text(probe::text_format(&path, self.job));
        self.sources.push(Source {
            columns,
            partitions,
            ..Source::new(path, kind)
        });
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<Source>> {
        match self.split() {
            Some(split) if !self.has_met_split && split != splits::ALL => {
                return Err(wrong(format!("no source is of the split \"{split}\"")));
            }
            None if self.named_splits.len() > 1 => self.report.note(format!(
                "the sources mix the splits {}; --split takes one",
                list(&self.named_splits)
            )),
            _ => {}
        }
        let is_only = self.sources.len() == 1;
        for source in &mut self.sources {
            self.control.gauge.turn_to(&source.path);
            let is_stream = source.path == Path::new(INPUT)
                || !source
                    .path
                    .metadata()
                    .cannot("read", &source.path)?
                    .is_file();
            if matches!(source.kind, Kind::Text(_)) && !is_stream {
                source.probe(self.job, is_only, self.control)?;
            }
        }
        let empty = self
            .sources
            .iter()
            .filter(|source| source.sizes == Some((0, 0)));
        let empty: Vec<_> = empty.map(|source| source.path.display()).collect();
        if !empty.is_empty() {
            self.report.note(format!("empty: {}", list(empty)));
        }
        let columns = self.sources.iter().flat_map(|source| &source.partitions);
        let columns: BTreeSet<_> = columns.map(|partition| &partition.name).collect();
        if !columns.is_empty() {
            self.report.note(format!(
                "columns from the folders' names: {}",
                list(columns)
            ));
        }
        Ok(self.sources)
    }
}

fn of_dataset(folder: &Path, report: &mut Report, control: &Control) -> Result<Vec<Source>> {
    let index = Arc::new(Index::read(folder, control)?);
    let masked: Vec<_> = index
        .entries
        .iter()
        .filter(|e| e.mask)
        .map(|e| &e.name)
        .collect();
    if index.unmasked().next().is_none() {
        return Err(failed(format!(
            "every file of {} is masked",
            folder.display()
        )));
    } else if !masked.is_empty() {
        report.note(format!(
            "masked in {}, and left out: {}",
            folder.display(),
            list(masked)
        ));
    }
    let source = |entry: &Entry| {
        open_file(&index, entry, control)?;
        Ok(Source {
            kind: Kind::Blocks(index.clone(), entry.clone()),
            sizes: Some((entry.nbytes, entry.nbytes + entry.nlines)),
            ..Source::new(index.path(entry), Kind::Text(TextFormat::Json))
        })
    };
    index.unmasked().map(source).collect()
}

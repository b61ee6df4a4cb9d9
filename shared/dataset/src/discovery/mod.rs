//! Expands the paths, folders and globs that a user gives into the list of files to read.

mod folders;

mod probe;
mod splits;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use zwerm_core::cluster::list;
use zwerm_proto::data::{Report, Rewrite};

use self::folders::FolderSearch;
use self::splits::Split;
use crate::Control;
use crate::error::{Cannot, Result, failed, usage_error};
use crate::format::{FileEntry, Index, open_file};
use crate::source::{Partition, STDIN, Source, SourceKind, SourceSizes};

struct Discovery<'a> {
    job: &'a Rewrite,
    report: &'a mut Report,
    control: &'a Control,
    sources: Vec<Source>,
    /// The splits of the files and folders that the user named directly.
    named_splits: BTreeSet<String>,
    /// Whether `--split` has applied to any source.
    has_matched_split: bool,
}

fn lower_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().to_lowercase()
}

/// Lists and probes a job's source files. Whatever is left out is noted in `report`.
pub fn find(job: &Rewrite, report: &mut Report, control: &Control) -> Result<Vec<Source>> {
    let mut discovery = Discovery {
        job,
        report,
        control,
        sources: Vec::new(),
        named_splits: BTreeSet::new(),
        has_matched_split: false,
    };
    for path in &job.sources {
        discovery.add(path)?;
    }
    discovery.finish()
}

impl Discovery<'_> {
    fn wanted_split(&self) -> Option<String> {
        self.job.split.as_ref().map(|split| split.to_lowercase())
    }

    /// Adds one path that the user gave: standard input, a glob, a dataset, a folder or a file.
    fn add(&mut self, path: &Path) -> Result<()> {
        let control = self.control;
        control.gauge.set_path(path);
        if path == Path::new(STDIN) {
            return match control.has_stdin {
                true => self.push(path.to_owned(), Vec::new()),
                false => Err(usage_error("a job on an agent has no standard input")),
            };
        } else if path.symlink_metadata().is_err()
            && path.to_string_lossy().contains(['*', '?', '['])
        {
            return self.add_glob(path);
        }
        let is_folder = path.metadata().cannot("read", path)?.is_dir();
        if is_folder && Index::exists(path) {
            self.sources
                .extend(dataset_sources(path, self.report, control)?);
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
            match self.wanted_split().filter(|wanted| wanted != splits::ALL) {
                Some(wanted) if !split.is(&wanted) => {
                    self.report.note(format!(
                        "left out, as it is of another split: {}",
                        path.display()
                    ));
                    return Ok(());
                }
                _ => self.has_matched_split = true,
            }
        }
        if is_folder {
            let mut search = FolderSearch::new(self.job, control);
            search.add_folder(path, 0)?;
            let wanted = self
                .wanted_split()
                .filter(|wanted| split.is_none() || wanted == splits::ALL);
            return self.add_found(search, path, path, wanted.as_deref());
        }
        // A lone text file in a folder such as `lr=0.1` is most likely not part of a partitioned
        // table.
        let is_text = !matches!(
            probe::kind_by_extension(path),
            Some(SourceKind::Parquet | SourceKind::Arrow)
        );
        let partitions = match is_text && self.job.sources.len() == 1 {
            true => Vec::new(),
            false => Partition::of_file(path, parent),
        };
        self.push(path.to_owned(), partitions)
    }

    /// Adds a glob's matches, as if they were the contents of one folder.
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
        let mut search = FolderSearch::new(self.job, self.control);
        let before = self.sources.len();
        let mut has_files = false;
        for found in matches {
            let path = found.cannot("expand", pattern)?;
            self.control.check_cancelled()?;
            self.control.check_allowed(&path)?;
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
            true => self.add_found(search, root, pattern, self.wanted_split().as_deref()),
            false if self.sources.len() > before => Ok(()),
            false => Err(failed(format!("nothing matches {}", pattern.display()))),
        }
    }

    /// Adds the files of the wanted split that a search under `root` has found. Errors and notes
    /// name `shown`.
    fn add_found(
        &mut self,
        search: FolderSearch,
        root: &Path,
        shown: &Path,
        split: Option<&str>,
    ) -> Result<()> {
        let (mut files, ignored) = search.finish(root, shown)?;
        if root == shown && split != Some(splits::ALL) {
            splits::check_one_subset(&files, root)?;
        }
        let others = splits::choose(&mut files, root, split, shown)?;
        self.has_matched_split = true;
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
            // Refuse a pipe here, since reading it could block. Only a pipe that the user names is
            // read.
            self.control.gauge.set_path(&file);
            self.control.open(&file)?;
            let partitions = Partition::of_file(&file, root);
            self.push(file, partitions)?;
        }
        Ok(())
    }

    /// Adds one file. It counts as text until it is probed.
    fn push(&mut self, path: PathBuf, mut partitions: Vec<Partition>) -> Result<()> {
        let mut columns = self.job.columns.clone();
        if !columns.is_empty() {
            partitions.retain(|partition| columns.contains(&partition.name));
            columns.retain(|name| partitions.iter().all(|partition| partition.name != *name));
            if columns.is_empty() {
                return Err(usage_error(
                    "--columns names only partition columns, and none of the files'",
                ));
            }
        }
        let kind = SourceKind::Text(probe::text_format(&path, self.job));
        self.sources.push(Source {
            columns,
            partitions,
            ..Source::new(path, kind)
        });
        Ok(())
    }

    /// Probes every regular file, and adds the last notes to the report.
    fn finish(mut self) -> Result<Vec<Source>> {
        match self.wanted_split() {
            Some(split) if !self.has_matched_split && split != splits::ALL => {
                return Err(usage_error(format!(
                    "no source is of the split \"{split}\""
                )));
            }
            None if self.named_splits.len() > 1 => self.report.note(format!(
                "the sources mix the splits {}; --split takes one",
                list(&self.named_splits)
            )),
            _ => {}
        }
        let is_only_source = self.sources.len() == 1;
        for source in &mut self.sources {
            self.control.gauge.set_path(&source.path);
            let is_stream = source.path == Path::new(STDIN)
                || !source
                    .path
                    .metadata()
                    .cannot("read", &source.path)?
                    .is_file();
            if matches!(source.kind, SourceKind::Text(_)) && !is_stream {
                probe::probe(source, self.job, is_only_source, self.control)?;
            }
        }
        let empty = self
            .sources
            .iter()
            .filter(|source| source.sizes == Some(SourceSizes::default()));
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

/// Returns a source for each unmasked file of an existing dataset.
fn dataset_sources(folder: &Path, report: &mut Report, control: &Control) -> Result<Vec<Source>> {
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
    let source = |entry: &FileEntry| {
        open_file(&index, entry, control)?;
        Ok(Source {
            sizes: Some(SourceSizes {
                on_disk: entry.nbytes,
                decoded: entry.nbytes + entry.nlines,
            }),
            ..Source::new(
                index.path(entry),
                SourceKind::Dataset(index.clone(), entry.clone()),
            )
        })
    };
    index.unmasked().map(source).collect()
}

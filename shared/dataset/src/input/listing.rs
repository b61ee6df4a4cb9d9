//! From the paths that a user gives to the files that are read, and their sizes.

use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use zwerm_core::cluster;
use zwerm_proto::data::Report;
use zwerm_proto::text::decode_text;

use super::bytes::{PARQUET, decode};
use super::rows;
use crate::format::{Entry, Index, open_file};
use crate::value::{Nowhere, parse};
use crate::{Cannot, Control, Result, failed, wrong};

pub const INPUT: &str = "-";
const KINDS: [&str; 4] = [".jsonl", ".ndjson", ".json", ".parquet"];
const PACKINGS: [&str; 3] = [".gz", ".zst", ".zstd"];
/// This much of a file is decoded, to tell how much it grows.
const SAMPLE: u64 = 1 << 20;

pub enum Kind {
    Blocks(Arc<Index>, Entry),
    Text,
    Parquet,
}

pub struct Source {
    pub path: PathBuf,
    pub kind: Kind,
    /// What progress counts, and about what its records take. A stream has neither.
    pub sizes: Option<(u64, u64)>,
}

pub fn name_of(path: &Path) -> &Path {
    match path == Path::new(INPUT) {
        true => Path::new("standard input"),
        false => path,
    }
}

impl Source {
    pub fn name(&self) -> &Path {
        name_of(&self.path)
    }

    fn stream(path: &Path) -> Self {
        let (path, kind, sizes) = (path.to_owned(), Kind::Text, None);
        Self { path, kind, sizes }
    }

    fn file(path: PathBuf, columns: &[String], control: &Control) -> Result<Self> {
        control.gauge.turn_to(&path);
        control.check()?;
        let (file, mut start) = (control.open(&path)?, [0; 4]);
        let length = file.metadata().cannot("read", &path)?.len();
        let (kind, size) = if file.read_exact_at(&mut start, 0).is_ok() && start == PARQUET {
            (Kind::Parquet, rows::size(&path, columns, control)?)
        } else {
            let (stream, taken) = decode(Box::new(file)).cannot("read", &path)?;
            // Damage is named when its turn comes.
            let sample = io::copy(&mut stream.take(SAMPLE), &mut io::sink()).unwrap_or(0);
            let growth = sample as f64 / taken.load(Relaxed).max(1) as f64;
            (Kind::Text, (length as f64 * growth) as u64)
        };
        let sizes = Some((length, size));
        Ok(Self { path, kind, sizes })
    }
}

/// What is left out goes into the report.
pub fn list(
    paths: &[PathBuf],
    columns: &[String],
    report: &mut Report,
    control: &Control,
) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    for path in paths {
        control.gauge.turn_to(path);
        if path == Path::new(INPUT) {
            let absent = || wrong("a job on an agent has no standard input");
            sources.push(
                control
                    .has_input
                    .then(|| Source::stream(path))
                    .ok_or_else(absent)?,
            );
            continue;
        }
        let about = path.metadata().cannot("read", path)?;
        if about.is_file() {
            sources.push(Source::file(path.clone(), columns, control)?);
        } else if !about.is_dir() {
            sources.push(Source::stream(path));
        } else if Index::exists(path) {
            sources.extend(of_dataset(path, report, control)?);
        } else {
            for file in of_folder(path, report, control)? {
                sources.push(Source::file(file, columns, control)?);
            }
        }
    }
    Ok(sources)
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
            cluster::list(masked)
        ));
    }
    let source = |entry: &Entry| {
        open_file(&index, entry, control)?;
        Ok(Source {
            path: index.path(entry),
            kind: Kind::Blocks(index.clone(), entry.clone()),
            sizes: Some((entry.nbytes, entry.nbytes + entry.nlines)),
        })
    };
    index.unmasked().map(source).collect()
}

/// Its own files of the known kinds, by their names.
fn of_folder(folder: &Path, report: &mut Report, control: &Control) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(folder).cannot("read", folder)?;
    let paths = entries.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = paths
        .collect::<io::Result<Vec<_>>>()
        .cannot("read", folder)?;
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    paths.retain(|path| !name(path).starts_with('.'));
    paths.sort();
    let is_data = |path: &PathBuf| {
        let name = name(path).to_lowercase();
        let bare = PACKINGS.iter().find_map(|end| name.strip_suffix(end));
        !path.is_dir() && KINDS.iter().any(|end| bare.unwrap_or(&name).ends_with(end))
    };
    let (mut taken, mut others): (Vec<_>, Vec<_>) = paths.into_iter().partition(is_data);
    if taken.iter().any(|path| !is_description(path, control)) {
        others.extend(taken.extract_if(.., |path| is_description(path, control)));
    }
    let (shown, ignored) = (
        folder.display(),
        cluster::list(others.iter().map(|p| name(p))),
    );
    if taken.is_empty() {
        let text = format!("{shown} has no file that ends in {}", KINDS.join(", "));
        return Err(failed(text).hint("subfolders are not searched: name those, or the files"));
    } else if !others.is_empty() {
        report.note(format!("ignored in {shown}: {ignored}"));
    }
    Ok(taken)
}

/// A `.json` file that is one object describes the others.
fn is_description(path: &Path, control: &Control) -> bool {
    let mut bytes = Vec::new();
    path.extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("json"))
        && (control.open(path)).is_ok_and(|file| file.take(SAMPLE).read_to_end(&mut bytes).is_ok())
        && decode_text(&bytes).is_ok_and(|text| {
            text.trim_start().starts_with('{') && parse(&text, &[], &mut Nowhere).is_ok()
        })
}

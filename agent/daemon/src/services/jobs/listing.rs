//! Lists what lies under the data roots: the datasets, and the completions of a path.

use std::collections::VecDeque;
use std::fs::{self, DirEntry};
use std::path::Path;

use zwerm_core::cluster::NodeName;
use zwerm_dataset::{Control, INDEX};
use zwerm_proto::Failure;
use zwerm_proto::data::Answer;

use crate::node::data_roots::DataRoots;

const MAX_DEPTH: usize = 4;
const MAX_ENTRIES: usize = 50_000;
const MAX_FOUND: usize = 256;

/// The entries of a folder that are not hidden.
fn visible(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
}

/// Finds the datasets under the data roots: breadth first, within the limits above. Links to
/// folders are not followed.
pub fn datasets(roots: &DataRoots, control: &Control) -> Result<Answer, Failure> {
    let mut folders: VecDeque<_> = roots.all().iter().map(|root| (root.clone(), 0)).collect();
    let mut datasets = Vec::new();
    let mut entries_left = MAX_ENTRIES;
    while datasets.len() < MAX_FOUND
        && let Some((folder, depth)) = folders.pop_front()
    {
        let total = None;
        control.gauge.begin("looking", folder.display(), total);
        control.check_cancelled()?;
        if folder.join(INDEX).exists() {
            let mut listed = zwerm_dataset::jobs::listed(&folder, control);
            listed.path = roots.shorten(&folder);
            datasets.push(listed);
        }
        for entry in visible(&folder).take(if depth < MAX_DEPTH { entries_left } else { 0 }) {
            entries_left -= 1;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push_back((entry.path(), depth + 1));
            }
        }
    }
    datasets.sort_by(|a, b| a.path.cmp(&b.path));
    datasets.dedup();
    let is_whole = folders.is_empty() && entries_left > 0;
    Ok(Answer::Datasets { datasets, is_whole })
}

/// The paths that start with `prefix`, for tab completion.
pub fn paths(roots: &DataRoots, node: &NodeName, prefix: &str) -> Result<Answer, Failure> {
    let (folder, start) = prefix.split_at(prefix.rfind('/').map_or(0, |slash| slash + 1));
    let whole = roots
        .all()
        .iter()
        .map(|root| format!("{}/", root.display()));
    let mut paths: Vec<_> = whole
        .filter(|root| !prefix.is_empty() && root.len() > prefix.len() && root.starts_with(prefix))
        .collect();
    if paths.is_empty() {
        let path = |entry: DirEntry| {
            let name = entry
                .file_name()
                .into_string()
                .ok()
                .filter(|name| name.starts_with(start))?;
            Some(format!(
                "{folder}{name}{}",
                if entry.path().is_dir() { "/" } else { "" }
            ))
        };
        paths.extend(
            visible(&roots.resolve(folder, node)?)
                .take(MAX_ENTRIES)
                .filter_map(path),
        );
    }
    paths.sort();
    // The last is kept, so that the prefix that all share can still be worked out.
    if paths.len() > MAX_FOUND {
        paths.drain(MAX_FOUND - 1..paths.len() - 1);
    }
    Ok(Answer::Paths { paths })
}

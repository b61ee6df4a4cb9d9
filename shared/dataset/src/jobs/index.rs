//! Mask and compact, which change only the index.

use std::io::ErrorKind;
use std::path::Path;

use zwerm_core::cluster::list;
use zwerm_proto::data::Report;

use crate::disk::Edit;
use crate::format::{Entry, Index};
use crate::{Control, Result, failed};

/// `change` says what it has done, or would.
fn edit(
    folder: &Path,
    is_dry: bool,
    control: &Control,
    change: impl Fn(&mut Index) -> Result<String>,
) -> Result<Report> {
    control.gauge.begin("looking", folder.display(), None);
    let mut index = Index::read(folder, control)?;
    let mut text = change(&mut index)?;
    if !is_dry {
        let mut edit = Edit::begin(folder, control)?;
        index = edit.index.clone();
        text = change(&mut index)?;
        if index != edit.index {
            edit.commit(index.entries.clone(), &[])?;
        }
    }
    Ok(Report {
        text,
        records: index.records(),
        bytes: index.payload_bytes(),
        ..Report::default()
    })
}

pub fn mask(
    folder: &Path,
    file: &str,
    masked: bool,
    is_dry: bool,
    control: &Control,
) -> Result<Report> {
    let (shown, verb) = (folder.display(), if masked { "mask" } else { "unmask" });
    edit(folder, is_dry, control, |index| {
        let names = list(index.entries.iter().map(|entry| &entry.name));
        let unknown = || {
            failed(format!("{shown} lists no file \"{file}\"")).hint(format!("it lists {names}"))
        };
        let entry = index.entries.iter_mut().find(|entry| entry.name == file);
        Ok(
            match std::mem::replace(&mut entry.ok_or_else(unknown)?.mask, masked) {
                was if was == masked => format!("{file} in {shown} is {verb}ed already"),
                _ if is_dry => format!("would {verb} {file} in {shown}"),
                _ => format!("{verb}ed {file} in {shown}"),
            },
        )
    })
}

pub fn compact(folder: &Path, is_dry: bool, control: &Control) -> Result<Report> {
    let shown = folder.display();
    let is_gone = |entry: &mut Entry| {
        (folder.join(&entry.name).metadata()).is_err_and(|e| e.kind() == ErrorKind::NotFound)
    };
    edit(folder, is_dry, control, |index| {
        let gone: Vec<_> = index
            .entries
            .extract_if(.., is_gone)
            .map(|e| e.name)
            .collect();
        match (&gone[..], is_dry) {
            _ if index.entries.is_empty() => Err(failed(format!(
                "every file of {shown} is missing, so its index stays as it is"
            ))),
            ([], _) => Ok(format!("no file of {shown} is missing")),
            (_, true) => Ok(format!(
                "would drop {} from the index of {shown}",
                list(gone)
            )),
            (_, false) => Ok(format!("dropped {} from the index of {shown}", list(gone))),
        }
    })
}

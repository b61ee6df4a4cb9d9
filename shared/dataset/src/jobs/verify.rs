//! The `verify` job, which reads and decodes every record of a dataset.

use std::path::Path;

use zwerm_core::cluster::{count, list, shell_word};
use zwerm_proto::data::Report;
use zwerm_proto::units::show_size;

use super::records;
use super::scan::each_record;
use crate::Control;
use crate::error::{Result, failed};
use crate::format::Index;
use crate::value::{DecodeError, NullSink, decode};

/// Checks every file, including masked ones. It continues after a damaged file, so that the error
/// names them all.
pub fn verify(folder: &Path, control: &Control) -> Result<Report> {
    control.gauge.begin("looking", folder.display(), None);
    let index = Index::read(folder, control)?;
    let mut report = Report::default();
    let total = index.entries.iter().map(|entry| entry.nbytes).sum();
    control
        .gauge
        .begin("verifying", folder.display(), Some(total));
    let mut failures = Vec::new();
    let mut undecoded = 0;
    let mut serializers = Vec::new();
    for entry in &index.entries {
        control.gauge.set_path(&index.path(entry));
        let check = |kind, payload: &[u8]| {
            if !entry.mask && !serializers.contains(&kind) {
                serializers.push(kind);
            }
            match decode(kind, payload, &mut NullSink) {
                Err(DecodeError::Unsupported(_)) => undecoded += 1,
                result => result?,
            }
            Ok(true)
        };
        if let Err(failure) = each_record(&index, entry, None, false, control, check) {
            failures.push(failure);
        }
        control.check_cancelled()?;
    }
    if serializers.len() > 1 {
        failures.push(failed(format!(
            "{} mixes {} records",
            folder.display(),
            list(serializers)
        )));
    }
    if let Some(mut first) = failures.first().cloned() {
        first.message = list(failures.iter().map(|failure| &failure.message));
        return Err(first);
    } else if undecoded > 0 {
        report.note(format!(
            "more than plain data, and not decoded: {}",
            records(undecoded)
        ));
    }
    let without_checksums: Vec<_> = (index.entries.iter())
        .filter(|entry| entry.checksums.is_none())
        .map(|entry| &entry.name)
        .collect();
    let verdict = if without_checksums.is_empty() {
        "is sound"
    } else {
        "is well-formed"
    };
    if !without_checksums.is_empty() {
        report.note(format!(
            "{} no checksums, so a changed byte may have gone unnoticed; `zwerm data checksum {}` \
             adds them",
            match &without_checksums[..] {
                [name] => format!("{name} has"),
                names => format!("{} have", list(names)),
            },
            shell_word(&folder.to_string_lossy())
        ));
    }
    report.records = index.records();
    report.bytes = index.payload_bytes();
    let files = count(index.entries.len(), "file");
    let size = show_size(report.bytes);
    let shown = folder.display();
    let count = records(report.records);
    report.text = format!("{shown} {verdict}: {files}, with {count} ({size}) to read");
    Ok(report)
}

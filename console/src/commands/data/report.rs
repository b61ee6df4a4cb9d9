//! Prints the answers and reports that the subcommands of `zwerm data` get.

use serde_json::{Value, json};
use zwerm_core::cluster::{NodeName, count};
use zwerm_proto::data::{Answer, FileInfo, Info, Listed, Report};

use crate::options::GlobalOptions;
use crate::show::size;
use crate::{output, show};

/// With more ranks than this, only the range of their counts is printed.
const MAX_RANKS: usize = 32;

/// Prints each node's answer. With `--json`, the answers are added to `document` as `results`. The
/// fields of a single answer are also copied to the top level.
pub fn print_answers(global: &GlobalOptions, answers: &[(NodeName, Answer)], mut document: Value) {
    if !global.json {
        return print_answers_as_text(answers, document["dry_run"] == true);
    }
    let results: Vec<_> = answers
        .iter()
        .map(|(node, answer)| {
            let mut result = json!(answer);
            if let Some(fields) = result.as_object_mut() {
                fields.remove("type");
            }
            result["node"] = json!(node);
            result
        })
        .collect();
    if let [Value::Object(only)] = &results[..]
        && let Some(fields) = document.as_object_mut()
    {
        fields.extend(only.clone());
    }
    document["results"] = results.into();
    output::print_json(document);
}

fn print_answers_as_text(answers: &[(NodeName, Answer)], dry_run: bool) {
    let mut dataset_rows = Vec::new();
    for (node, answer) in answers {
        match answer {
            Answer::Report(report) => print_report(&format!("{node}: "), report, dry_run),
            Answer::Info(info) => print_info(&format!("{node}: "), info),
            Answer::Datasets { datasets, is_whole } => {
                dataset_rows.extend(datasets.iter().map(|dataset| dataset_row(node, dataset)));
                if !is_whole {
                    output::note(format!(
                        "{node} has more than one search covers under its data roots"
                    ));
                } else if datasets.is_empty() {
                    output::note(format!("{node} has no dataset under its data roots"));
                }
            }
            _ => {}
        }
    }
    if !dataset_rows.is_empty() {
        output::table(
            ["NODE", "DATASET", "FILES", "RECORDS", "SIZE"],
            dataset_rows,
        );
    }
}

fn dataset_row(node: &NodeName, dataset: &Listed) -> [String; 5] {
    let if_readable = |number: u64| show::or_dash(dataset.trouble.is_none().then_some(number));
    [
        node.to_string(),
        dataset.path.clone(),
        if_readable(dataset.files as u64),
        if_readable(dataset.records),
        dataset
            .trouble
            .clone()
            .unwrap_or(size(dataset.payload_bytes)),
    ]
}

/// Prints what a job did, or would do. Each line starts with `prefix`.
pub fn print_report(prefix: &str, report: &Report, dry_run: bool) {
    for record in &report.bad {
        output::note(format!("{prefix}skipped {record}"));
    }
    let unlisted = report.skipped.saturating_sub(report.bad.len() as u64);
    if unlisted > 0 {
        output::note(format!("{prefix}skipped {unlisted} more"));
    }
    for note in &report.notes {
        output::note(format!("{prefix}note: {note}"));
    }
    output::line(format!("{prefix}{}", report.text));
    if dry_run {
        for space in &report.space {
            output::line(format!(
                "{prefix}it needs about {} in {}, where {} are free",
                size(space.needed),
                space.folder,
                show::or_dash(space.free.map(size))
            ));
        }
    }
}

/// Prints the answer to `zwerm data info`.
pub fn print_info(prefix: &str, info: &Info) {
    output::line(format!("{prefix}{}: {}", info.folder, show::dataset(info)));
    if let Some(sizes) = &info.sizes {
        output::line(format!(
            "record sizes: mean {} B; in a sample of {}, least {} B, median {} B, most {} B",
            info.payload_bytes / info.records.max(1),
            sizes.sampled,
            sizes.least,
            sizes.median,
            sizes.most
        ));
    }
    let header = [
        "FILE",
        "STATE",
        "RECORDS",
        "SIZE",
        "BLOCKS",
        "BLOCK SIZE",
        "CHECKSUMS",
    ];
    output::table(header, info.files.iter().map(file_row));
    if let Some(counts) = &info.rank_records {
        print_counts_by_rank("records a rank", counts);
    }
    if let Some(counts) = &info.rank_blocks {
        print_counts_by_rank("blocks a rank in CPM's own readers", counts);
    }
    for warning in &info.warnings {
        output::note(format!("warning: {prefix}{warning}"));
    }
}

fn file_row(file: &FileInfo) -> [String; 7] {
    [
        file.name.clone(),
        show::file_state(file).to_owned(),
        file.records.to_string(),
        size(file.payload_bytes),
        file.blocks.to_string(),
        file.block_size.to_string(),
        if file.has_checksums { "yes" } else { "no" }.to_owned(),
    ]
}

fn print_counts_by_rank(label: &str, counts: &[u64]) {
    let text = match (counts.iter().min(), counts.iter().max()) {
        (Some(least), Some(most)) if counts.len() > MAX_RANKS => format!("{least} to {most}"),
        _ => Vec::from_iter(counts.iter().map(u64::to_string)).join(", "),
    };
    let ranks = count(counts.len(), "rank");
    output::line(format!("{label}, for {ranks}: {text}"));
}

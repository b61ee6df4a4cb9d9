//! What `zwerm data` prints.

use serde_json::{Value, json};
use zwerm_core::cluster::{NodeName, count};
use zwerm_proto::data::{Answer, FileInfo, Info, Listed, Report};

use crate::cli::Global;
use crate::output;
use crate::show::{self, size};

/// The ranks whose shares are spelt out.
const MAX_RANKS: usize = 32;

pub fn done_here(global: &Global, report: &Report, is_dry: bool) {
    if global.json {
        let mut document = json!(report);
        document["dry_run"] = is_dry.into();
        return output::document(document);
    }
    // The bad records were listed as they were met.
    let (bad, skipped) = (Vec::new(), 0);
    print_report(
        "",
        &Report {
            bad,
            skipped,
            ..report.clone()
        },
        is_dry,
    );
}

pub fn info_here(global: &Global, info: &Info) {
    match global.json {
        true => output::document(json!(info)),
        false => print_info("", info),
    }
}

/// `document` gets the answers as `results`, and the fields of a single one besides.
pub fn answers(global: &Global, answers: &[(NodeName, Answer)], mut document: Value) {
    if global.json {
        let result = |(node, answer): &(NodeName, Answer)| {
            let mut result = json!(answer);
            result.as_object_mut().map(|fields| fields.remove("type"));
            result["node"] = json!(node);
            result
        };
        let results: Vec<_> = answers.iter().map(result).collect();
        if let ([Value::Object(only)], Some(document)) = (&results[..], document.as_object_mut()) {
            document.extend(only.clone());
        }
        document["results"] = results.into();
        return output::document(document);
    }
    let mut listed = Vec::new();
    for (node, answer) in answers {
        match answer {
            Answer::Report(report) => {
                print_report(&format!("{node}: "), report, document["dry_run"] == true)
            }
            Answer::Info(info) => print_info(&format!("{node}: "), info),
            Answer::Datasets { datasets, is_whole } => {
                listed.extend(datasets.iter().map(|dataset| listed_row(node, dataset)));
                if !is_whole || datasets.is_empty() {
                    let what = if *is_whole {
                        "no dataset"
                    } else {
                        "more than one search covers"
                    };
                    output::note(format!("{node} has {what} under its data roots"));
                }
            }
            _ => {}
        }
    }
    if !listed.is_empty() {
        output::table(["NODE", "DATASET", "FILES", "RECORDS", "SIZE"], listed);
    }
}

fn listed_row(node: &NodeName, dataset: &Listed) -> [String; 5] {
    let figure = |number: u64| show::or_dash(dataset.trouble.is_none().then_some(number));
    [
        node.to_string(),
        dataset.path.clone(),
        figure(dataset.files as u64),
        figure(dataset.records),
        dataset
            .trouble
            .clone()
            .unwrap_or(size(dataset.payload_bytes)),
    ]
}

pub fn print_report(prefix: &str, report: &Report, is_dry: bool) {
    report
        .bad
        .iter()
        .for_each(|bad| output::note(format!("{prefix}skipped {bad}")));
    if let more @ 1.. = report.skipped.saturating_sub(report.bad.len() as u64) {
        output::note(format!("{prefix}skipped {more} more"));
    }
    report
        .notes
        .iter()
        .for_each(|note| output::note(format!("{prefix}note: {note}")));
    output::line(format!("{prefix}{}", report.text));
    for space in report.space.iter().filter(|_| is_dry) {
        let (needed, free) = (size(space.needed), show::or_dash(space.free.map(size)));
        output::line(format!(
            "{prefix}it needs about {needed} in {}, where {free} are free",
            space.folder
        ));
    }
}

fn print_info(prefix: &str, info: &Info) {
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
    let row = |file: &FileInfo| {
        [
            file.name.clone(),
            show::file_state(file).to_owned(),
            file.records.to_string(),
            size(file.payload_bytes),
            file.blocks.to_string(),
            file.block_size.to_string(),
            if file.has_checksums { "yes" } else { "no" }.to_owned(),
        ]
    };
    output::table(
        [
            "FILE",
            "STATE",
            "RECORDS",
            "SIZE",
            "BLOCKS",
            "BLOCK SIZE",
            "CHECKSUMS",
        ],
        info.files.iter().map(row),
    );
    let shares = [
        ("records a rank", &info.rank_records),
        ("blocks a rank in CPM's own readers", &info.rank_blocks),
    ];
    for (what, counts) in shares {
        let Some(counts) = counts else { continue };
        let each: Vec<_> = match (counts.iter().min(), counts.iter().max()) {
            (Some(least), Some(most)) if counts.len() > MAX_RANKS => {
                vec![format!("{least} to {most}")]
            }
            _ => counts.iter().map(u64::to_string).collect(),
        };
        let ranks = count(counts.len(), "rank");
        output::line(format!("{what}, for {ranks}: {}", each.join(", ")));
    }
    info.warnings
        .iter()
        .for_each(|warning| output::note(format!("warning: {prefix}{warning}")));
}

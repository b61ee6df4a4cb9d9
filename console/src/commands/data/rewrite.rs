//! The arguments of `zwerm data convert` and `shuffle`, which both write records anew.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use zwerm_proto::Failure;
use zwerm_proto::data::{CsvOptions, Rewrite, Serializer, Task, TextFormat};
use zwerm_proto::units::parse_size;

use super::arguments::{Job, JobOptions, if_target_exists, serializer_parser};

/// Make a shuffled dataset of JSON, Parquet, Arrow, CSV or text files
#[derive(Args)]
#[command(
    override_usage = "zwerm data convert [OPTIONS] <SRC>... <DST>",
    after_help = "\
Examples:
  zwerm data convert texts/ corpus --seed 1
  zwerm data convert wikitext/ corpus --split train
  xzcat a.jsonl.xz | zwerm data convert - corpus --append"
)]
pub struct Convert {
    #[command(flatten)]
    common: RewriteArguments,
    #[arg(long, default_value = "pickle", value_parser = serializer_parser(&["pickle", "json"]))]
    serializer: Serializer,
    /// Keep only these columns or keys
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Vec<String>,
    /// Keep the records' order
    #[arg(long)]
    no_shuffle: bool,
    /// Of CSV: one character, or "tab" [default: as the first rows look]
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    delimiter: Option<u8>,
    /// Of CSV: the number of lines above the header
    #[arg(long, value_name = "N")]
    skip_rows: Option<u64>,
    /// Of CSV that has no header
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    column_names: Vec<String>,
}

impl Convert {
    pub fn into_job(self) -> Result<Job, Failure> {
        let mut rewrite = self.common.to_rewrite()?;
        let distinct: BTreeSet<_> = self
            .column_names
            .iter()
            .filter(|name| !name.is_empty())
            .collect();
        if distinct.len() < self.column_names.len() {
            return Err(Failure::usage(
                "--column-names needs a different name for each column",
            ));
        }
        rewrite.serializer = self.serializer;
        rewrite.columns = self.columns;
        rewrite.csv = CsvOptions {
            delimiter: self.delimiter,
            skip_rows: self.skip_rows,
            column_names: self.column_names,
        };
        if self.no_shuffle {
            rewrite.seed = None;
        }
        self.common.options.with_task(Task::Convert(rewrite))
    }
}

/// Shuffle datasets into a dataset, or JSON Lines into JSON Lines
#[derive(Args)]
#[command(
    override_usage = "zwerm data shuffle [OPTIONS] <SRC>... <DST>",
    after_help = "Example:\n  zwerm data shuffle '{node}/raw' '{node}/mixed' --node all"
)]
pub struct Shuffle {
    #[command(flatten)]
    common: RewriteArguments,
}

impl Shuffle {
    pub fn into_job(self) -> Result<Job, Failure> {
        let rewrite = self.common.to_rewrite()?;
        self.common.options.with_task(Task::Shuffle(rewrite))
    }
}

#[derive(Args)]
pub struct RewriteArguments {
    // One list, so that an option may stand between the sources and the target.
    /// Files, folders, quoted globs, or - for standard input; and last the target, DST
    #[arg(value_name = "SRC", required = true)]
    paths: Vec<PathBuf>,
    /// The same seed gives the same bytes [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// All that the job may use; a record may take a sixteenth of it
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_size)]
    memory: u64,
    /// [default: that of the source, or 16MiB]
    #[arg(long, value_name = "S", value_parser = parse_size)]
    block_size: Option<u64>,
    /// For temporary files as large as the data [default: the target's disk]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// Of the new data file [default: data]
    #[arg(long, value_name = "FILE")]
    name: Option<String>,
    /// [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Add a file to a dataset, unless it has one with the same records
    #[arg(long, conflicts_with = "replace")]
    append: bool,
    /// Replace a target that exists, once the new one is complete
    #[arg(long)]
    replace: bool,
    /// Leave out bad lines, and list them
    #[arg(long)]
    skip_bad: bool,
    /// Take each line as a record, even in a file that is one JSON array
    #[arg(long)]
    lines: bool,
    /// Take this split of a folder that has several, such as train; or all
    #[arg(long, value_name = "NAME")]
    split: Option<String>,
    /// Take the records from the list under this key of a JSON object
    #[arg(long, value_name = "KEY", conflicts_with = "lines")]
    field: Option<String>,
    /// Of the text files [default: by each one's ending, or else JSON]
    #[arg(long, value_parser = text_format_parser())]
    format: Option<TextFormat>,
    #[command(flatten)]
    options: JobOptions,
}

impl RewriteArguments {
    /// The settings that both commands share. The last path is the target.
    fn to_rewrite(&self) -> Result<Rewrite, Failure> {
        let Some((target, sources @ [_, ..])) = self.paths.split_last() else {
            return Err(Failure::usage("give a source, and then the target"));
        };
        Ok(Rewrite {
            sources: sources.to_vec(),
            target: target.clone(),
            existing: if_target_exists(self.append, self.replace),
            seed: Some(self.seed.unwrap_or_else(|| rand::random::<u32>().into())),
            memory: self.memory,
            threads: self.threads.map(usize::from),
            block_size: self.block_size,
            scratch: self.scratch.clone(),
            name: self.name.clone(),
            skip_bad: self.skip_bad,
            lines: self.lines,
            split: self.split.clone(),
            field: self.field.clone(),
            format: self.format,
            ..Rewrite::default()
        })
    }
}

fn text_format_parser() -> impl TypedValueParser<Value = TextFormat> {
    PossibleValuesParser::new(["json", "jsonl", "csv", "tsv", "text"]).map(|name| {
        match name.as_str() {
            "json" => TextFormat::Json,
            "jsonl" => TextFormat::Jsonl,
            "csv" => TextFormat::Csv,
            "tsv" => TextFormat::Tsv,
            _ => TextFormat::Text,
        }
    })
}

fn parse_delimiter(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\n\r".contains(byte) => Ok(*byte),
        _ => Err("a delimiter is one ASCII character other than a quote, or \"tab\"".to_owned()),
    }
}

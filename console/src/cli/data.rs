//! The arguments of `zwerm data` and `zwerm job`, and the task that they come to.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand};
use zwerm_core::cluster::{Duration, JobId, NodeName};
use zwerm_proto::data::{CsvOptions, Existing, Rewrite, Scatter, Serializer, Task, TextFormat};
use zwerm_proto::units::{parse_size, parse_span};
use zwerm_proto::{Failure, FailureKind};

#[derive(Subcommand)]
pub enum DataCommand {
    #[command(flatten)]
    Job(Box<DataJob>),
    /// Show a dataset's files, masks and record sizes
    #[command(after_help = "Example:\n  zwerm data info corpus --world-size 8")]
    Info {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        /// Also count the records of each of that many ranks
        #[arg(long, value_name = "N")]
        world_size: Option<usize>,
        #[command(flatten)]
        nodes: Nodes,
    },
    /// Print a dataset's records as JSON Lines; nothing in a pickle is run
    #[command(after_help = "Example:\n  zwerm data cat corpus --limit 3")]
    Cat {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        /// How to read the records [default: as the first ones look]
        #[arg(long, value_parser = serializers(3))]
        serializer: Option<Serializer>,
        /// Read it on that node
        #[arg(long)]
        node: Option<NodeName>,
    },
    /// List the datasets under the data roots of the nodes
    #[command(after_help = "Example:\n  zwerm data list --node all")]
    List(Nodes),
}

#[derive(Subcommand)]
pub enum DataJob {
    /// Make a shuffled dataset of JSON, Parquet, Arrow, CSV or text files
    #[command(
        override_usage = "zwerm data convert [OPTIONS] <SRC>... <DST>",
        after_help = "Examples:\n  zwerm data convert texts/ corpus --seed 1\n  zwerm data convert wikitext/ corpus --split train\n  xzcat a.jsonl.xz | zwerm data convert - corpus --append"
    )]
    Convert {
        #[command(flatten)]
        rewrite: Rewriting,
        #[arg(long, default_value = "pickle", value_parser = serializers(2))]
        serializer: Serializer,
        /// Keep only these columns or keys
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        columns: Vec<String>,
        /// Keep the records' order
        #[arg(long)]
        no_shuffle: bool,
        #[command(flatten)]
        csv: Csv,
    },
    /// Shuffle datasets into a dataset, or JSON Lines into JSON Lines
    #[command(
        override_usage = "zwerm data shuffle [OPTIONS] <SRC>... <DST>",
        after_help = "Example:\n  zwerm data shuffle '{node}/raw' '{node}/mixed' --node all"
    )]
    Shuffle(Rewriting),
    /// Send each of some nodes its share of a dataset; run again, it resumes
    #[command(
        after_help = "Example:\n  zwerm data scatter corpus '{node}/shard' --from n0 --to n1,n2 --weights 8,1"
    )]
    Scatter {
        #[arg(value_name = "DIR")]
        source: PathBuf,
        #[arg(value_name = "DST")]
        target: PathBuf,
        #[arg(long, value_name = "NODE")]
        from: NodeName,
        /// These nodes, or all
        #[arg(long, value_name = "NODE", required = true, value_delimiter = ',')]
        to: Vec<NodeName>,
        /// Each node's share of the records [default: equal]
        #[arg(long, value_name = "W", value_delimiter = ',', value_parser = parse_weight)]
        weights: Vec<f64>,
        /// Replace a target that exists
        #[arg(long)]
        replace: bool,
        #[command(flatten)]
        manner: Manner,
    },
    /// Add copies of one dataset's files to another
    #[command(after_help = "Example:\n  zwerm data merge corpus more")]
    Merge {
        #[arg(value_name = "DST")]
        target: PathBuf,
        #[arg(value_name = "SRC")]
        source: PathBuf,
        #[command(flatten)]
        place: Place,
    },
    /// Have readers leave a file out
    #[command(after_help = "Example:\n  zwerm data mask corpus data")]
    Mask(Masking),
    /// Have readers take a file again
    #[command(after_help = "Example:\n  zwerm data unmask corpus data")]
    Unmask(Masking),
    /// Drop the files that are gone from the index; saved reading positions are void afterwards
    #[command(after_help = "Example:\n  zwerm data compact corpus")]
    Compact(Folder),
    /// Read every record, and name any damage
    #[command(after_help = "Example:\n  zwerm data verify corpus --node n1")]
    Verify(Folder),
    /// Add checksums to a dataset that another program or an earlier version wrote
    #[command(after_help = "Example:\n  zwerm data checksum corpus")]
    Checksum(Folder),
}

#[derive(Args)]
pub struct Csv {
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

#[derive(Args)]
pub struct Rewriting {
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
    #[arg(long, value_parser = text_formats())]
    format: Option<TextFormat>,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
pub struct Masking {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// As `zwerm data info` names it
    file: String,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
pub struct Folder {
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    #[command(flatten)]
    place: Place,
}

#[derive(Args)]
pub struct Nodes {
    /// On these nodes, or all, with paths under their data.roots; {node} stands for each one's name
    #[arg(
        long = "node",
        alias = "nodes",
        value_name = "NODE",
        value_delimiter = ','
    )]
    named: Vec<NodeName>,
}

#[derive(Args)]
pub struct Place {
    #[command(flatten)]
    nodes: Nodes,
    #[command(flatten)]
    manner: Manner,
}

#[derive(Args, Clone, Copy)]
pub struct Manner {
    /// Print the job's id and return; `zwerm job wait ID` follows it
    #[arg(long, conflicts_with = "dry_run")]
    pub detach: bool,
    /// Only check, and say what would be done and how much space it needs
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// List the jobs under way, and the last 32 of each node
    #[command(after_help = "Example:\n  zwerm job list --node n1")]
    List {
        /// Only those of this node
        #[arg(long)]
        node: Option<NodeName>,
    },
    /// Show how a job goes, or what came of it
    #[command(after_help = "Example:\n  zwerm job show shuffle-0c1f52a9")]
    Show { id: JobId },
    /// Follow a job to its end; it fails if the job does
    #[command(after_help = "Example:\n  zwerm job wait shuffle-0c1f52a9 --timeout 1h")]
    Wait {
        id: JobId,
        /// [default: for as long as the job takes]
        #[arg(long, value_name = "T", value_parser = parse_span)]
        timeout: Option<Duration>,
    },
    /// Stop a job; its target stays as it was
    #[command(after_help = "Example:\n  zwerm job cancel shuffle-0c1f52a9")]
    Cancel {
        id: JobId,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
}

fn is_all(nodes: &[NodeName]) -> bool {
    nodes.iter().any(|node| node.as_str() == "all")
}

impl Nodes {
    /// `None` is this process, and an empty list all nodes.
    pub fn chosen(self) -> Option<Vec<NodeName>> {
        (!self.named.is_empty()).then(|| {
            if is_all(&self.named) {
                Vec::new()
            } else {
                self.named
            }
        })
    }
}

impl DataJob {
    /// With the nodes as [`Nodes::chosen`] gives them. A scatter to all nodes names none.
    pub fn into_task(
        self,
        new_seed: u32,
    ) -> Result<(Task, Option<Vec<NodeName>>, Manner), Failure> {
        let mask = |Masking {
                        folder,
                        file,
                        place,
                    },
                    masked| {
            (
                Task::Mask {
                    folder,
                    file,
                    masked,
                },
                place,
            )
        };
        let (task, Place { nodes, manner }) = match self {
            Self::Convert {
                rewrite,
                serializer,
                columns,
                no_shuffle,
                csv,
            } => {
                let (mut job, place) = rewrite.split(new_seed)?;
                (job.serializer, job.columns) = (serializer, columns);
                job.csv = csv.into_options()?;
                job.seed = job.seed.filter(|_| !no_shuffle);
                (Task::Convert(job), place)
            }
            Self::Shuffle(rewrite) => {
                let (job, place) = rewrite.split(new_seed)?;
                (Task::Shuffle(job), place)
            }
            Self::Scatter {
                source,
                target,
                from,
                to,
                weights,
                replace,
                manner,
            } => {
                let (to, existing) = (weigh(to, &weights)?, existing(false, replace));
                let scatter = Scatter {
                    source,
                    target,
                    existing,
                    from,
                    to,
                };
                return Ok((Task::Scatter(scatter), Some(Vec::new()), manner));
            }
            Self::Merge {
                target,
                source,
                place,
            } => (Task::Merge { target, source }, place),
            Self::Mask(masking) => mask(masking, true),
            Self::Unmask(masking) => mask(masking, false),
            Self::Compact(Folder { folder, place }) => (Task::Compact { folder }, place),
            Self::Verify(Folder { folder, place }) => (Task::Verify { folder }, place),
            Self::Checksum(Folder { folder, place }) => (Task::Checksum { folder }, place),
        };
        match nodes.chosen() {
            None if manner.detach => {
                Err(FailureKind::Usage.because("--detach needs --node: only an agent keeps a job"))
            }
            nodes => Ok((task, nodes, manner)),
        }
    }
}

impl Rewriting {
    fn split(mut self, new_seed: u32) -> Result<(Rewrite, Place), Failure> {
        let target = self.paths.pop().filter(|_| !self.paths.is_empty());
        let target = target
            .ok_or_else(|| FailureKind::Usage.because("give a source, and then the target"))?;
        let job = Rewrite {
            sources: self.paths,
            target,
            existing: existing(self.append, self.replace),
            seed: self.seed.or(Some(new_seed.into())),
            memory: self.memory,
            threads: self.threads.map(usize::from),
            block_size: self.block_size,
            scratch: self.scratch,
            name: self.name,
            skip_bad: self.skip_bad,
            lines: self.lines,
            split: self.split,
            field: self.field,
            format: self.format,
            ..Rewrite::default()
        };
        Ok((job, self.place))
    }
}

impl Csv {
    fn into_options(self) -> Result<CsvOptions, Failure> {
        let names = &self.column_names;
        if (names.iter().enumerate())
            .any(|(at, name)| name.is_empty() || names[..at].contains(name))
        {
            return Err(
                FailureKind::Usage.because("--column-names needs a different name for each column")
            );
        }
        Ok(CsvOptions {
            delimiter: self.delimiter,
            skip_rows: self.skip_rows,
            column_names: self.column_names,
        })
    }
}

fn existing(append: bool, replace: bool) -> Existing {
    match (append, replace) {
        (true, _) => Existing::Append,
        (_, true) => Existing::Replace,
        _ => Existing::Refuse,
    }
}

fn weigh(to: Vec<NodeName>, weights: &[f64]) -> Result<Vec<(NodeName, f64)>, Failure> {
    let is_repeated = |(index, node): (usize, &NodeName)| to[..index].contains(node);
    if !weights.is_empty() && (weights.len() != to.len() || is_all(&to)) {
        return Err(
            FailureKind::Usage.because("--weights needs one weight for each node that --to names")
        );
    } else if to.iter().enumerate().any(is_repeated) {
        return Err(FailureKind::Usage.because("--to names a node twice"));
    } else if is_all(&to) {
        return Ok(Vec::new());
    }
    Ok(to
        .into_iter()
        .zip(weights.iter().copied().chain(std::iter::repeat(1.0)))
        .collect())
}

/// The first `count` of them.
fn serializers(count: usize) -> impl TypedValueParser<Value = Serializer> {
    PossibleValuesParser::new(["pickle", "json", "raw"].into_iter().take(count)).map(|name| {
        match name.as_str() {
            "pickle" => Serializer::Pickle,
            "json" => Serializer::Json,
            _ => Serializer::Raw,
        }
    })
}

fn text_formats() -> impl TypedValueParser<Value = TextFormat> {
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

fn parse_weight(text: &str) -> Result<f64, String> {
    let weight = text
        .trim()
        .parse()
        .ok()
        .filter(|weight| (1e-9..=1e9).contains(weight));
    weight.ok_or_else(|| "a weight is a number from 1e-9 to 1e9".to_owned())
}

//! Messages about datasets: jobs, queries, and their results.
//!
//! A [`DataJob`] does a [`Task`] and ends with a [`Report`]. A [`Query`] only reads, and gets an
//! [`Answer`]. A *record* here is one sample, and a *block* a fixed-size part of a data file.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Duration, JobId, NodeName, list};

/// The memory that a job may use unless it is told otherwise, in bytes.
pub const DEFAULT_MEMORY: u64 = 256 << 20;
/// The most bad records, and the most notes, that a report spells out.
pub const MAX_LISTED: usize = 100;

/// A dataset job. Each of its nodes does the task, with `{node}` in a path standing for its name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataJob {
    pub id: JobId,
    pub nodes: Vec<NodeName>,
    pub task: Task,
}

/// The work of a dataset job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Task {
    /// Makes a dataset from files in other formats.
    Convert(Rewrite),
    Shuffle(Rewrite),
    Scatter(Scatter),
    /// Adds the dataset `source` to `target`.
    Merge {
        target: PathBuf,
        source: PathBuf,
    },
    /// Hides one data file from readers or, if `masked` is false, shows it again.
    Mask {
        folder: PathBuf,
        file: String,
        masked: bool,
    },
    Compact {
        folder: PathBuf,
    },
    Verify {
        folder: PathBuf,
    },
    Checksum {
        folder: PathBuf,
    },
}

/// The options of a task that writes a new dataset from its sources.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rewrite {
    pub sources: Vec<PathBuf>,
    pub target: PathBuf,
    pub existing: Existing,
    /// The seed of the shuffle. Without one, the records keep their order.
    pub seed: Option<u64>,
    /// The most memory that the job may use, in bytes.
    pub memory: u64,
    /// Without this, there is up to one thread for each core.
    pub threads: Option<usize>,
    /// The size of the new file's blocks, in bytes. Without this, it is that of the source
    /// datasets, or 16 MiB.
    pub block_size: Option<u64>,
    /// The folder for temporary files. Without one, they go to the target's disk.
    pub scratch: Option<PathBuf>,
    /// The name of the new data file, in place of the default.
    pub name: Option<String>,
    /// A record that cannot be read is skipped and reported, and does not fail the job.
    pub skip_bad: bool,
    /// Each line is a record, even in a file that is one array.
    pub lines: bool,
    /// Which split of a folder or a glob to take.
    pub split: Option<String>,
    /// The key of the list of records in a JSON object.
    pub field: Option<String>,
    /// The format of text files. Without one, each file's name and first bytes decide.
    pub format: Option<TextFormat>,
    /// How records are stored. This field and the next two apply only to converting.
    pub serializer: Serializer,
    /// The columns or keys to keep. If the list is empty, all are kept.
    pub columns: Vec<String>,
    pub csv: CsvOptions,
}

/// The format of a text file that is converted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TextFormat {
    /// JSON Lines, or one array whose elements are the records.
    Json,
    /// JSON Lines: an array that fits on one line is one record.
    Jsonl,
    Csv,
    Tsv,
    /// Each line becomes `{"text": line}`.
    Text,
}

/// How to read CSV. What is not given is inferred from a file's first rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CsvOptions {
    pub delimiter: Option<u8>,
    /// The number of lines above the header.
    pub skip_rows: Option<u64>,
    /// The names of the columns, for files without a header.
    pub column_names: Vec<String>,
}

/// A task that splits a dataset on one node into shares for others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scatter {
    pub source: PathBuf,
    pub target: PathBuf,
    pub existing: Existing,
    pub from: NodeName,
    /// The receiving nodes with their weights, in the order of their shares.
    pub to: Vec<(NodeName, f64)>,
}

/// What to do about a target that exists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Existing {
    Append,
    Replace,
    #[default]
    Refuse,
}

/// How a record's payload is encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Serializer {
    #[default]
    Pickle,
    Json,
    Raw,
}

impl fmt::Display for Serializer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pickle => "pickle",
            Self::Json => "json",
            Self::Raw => "raw",
        })
    }
}

impl Task {
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Convert(_) => "convert",
            Self::Shuffle(_) => "shuffle",
            Self::Scatter(_) => "scatter",
            Self::Merge { .. } => "merge",
            Self::Mask { masked: true, .. } => "mask",
            Self::Mask { .. } => "unmask",
            Self::Compact { .. } => "compact",
            Self::Verify { .. } => "verify",
            Self::Checksum { .. } => "checksum",
        }
    }

    /// The task's paths that lie on `node`.
    pub fn paths(&mut self, node: &NodeName) -> Vec<&mut PathBuf> {
        match self {
            Self::Convert(job) | Self::Shuffle(job) => (job.sources.iter_mut())
                .chain([&mut job.target])
                .chain(&mut job.scratch)
                .collect(),
            Self::Scatter(job) => {
                let receives = job.to.iter().any(|(to, _)| to == node);
                let source = (job.from == *node).then_some(&mut job.source);
                source
                    .into_iter()
                    .chain(receives.then_some(&mut job.target))
                    .collect()
            }
            Self::Merge { target, source } => vec![target, source],
            Self::Mask { folder, .. }
            | Self::Compact { folder }
            | Self::Verify { folder }
            | Self::Checksum { folder } => {
                vec![folder]
            }
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = self.verb();
        match self {
            Self::Convert(job) | Self::Shuffle(job) => {
                let sources = list(job.sources.iter().map(|source| source.display()));
                write!(f, "{verb} {sources} to {}", job.target.display())
            }
            Self::Scatter(Scatter {
                source,
                target,
                from,
                ..
            }) => {
                write!(
                    f,
                    "{verb} {} of {from} to {}",
                    source.display(),
                    target.display()
                )
            }
            Self::Merge { target, source } => {
                write!(f, "{verb} {} into {}", source.display(), target.display())
            }
            Self::Mask { folder, file, .. } => write!(f, "{verb} {file} in {}", folder.display()),
            Self::Compact { folder } | Self::Verify { folder } | Self::Checksum { folder } => {
                write!(f, "{verb} {}", folder.display())
            }
        }
    }
}

/// What a job has done, or would do in a dry run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// What was done, in a sentence.
    pub text: String,
    pub records: u64,
    /// The total size of the records' payloads.
    pub bytes: u64,
    pub seconds: Duration,
    /// The seed of the shuffle, if there was one.
    pub seed: Option<u64>,
    /// The data file that the job made.
    pub file: Option<String>,
    /// How many bad records were left out.
    pub skipped: u64,
    /// Descriptions of the first records that were skipped.
    pub bad: Vec<String>,
    pub notes: Vec<String>,
    pub space: Vec<Space>,
}

impl Report {
    pub fn note(&mut self, text: String) {
        if self.notes.len() < MAX_LISTED {
            self.notes.push(text);
        }
    }
}

/// The space that a job needs on one file system, in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Space {
    pub folder: String,
    pub needed: u64,
    /// `None` if the file system gives no figures.
    pub free: Option<u64>,
}

/// A description of a dataset. Its totals leave out the files that are masked or missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Info {
    pub folder: String,
    pub records: u64,
    pub payload_bytes: u64,
    pub blocks: u64,
    /// That of the first file for which one could be guessed.
    pub serializer: Option<Serializer>,
    pub sizes: Option<Sizes>,
    pub files: Vec<FileInfo>,
    /// The records of each rank in the first epoch, if a world size was given.
    pub rank_records: Option<Vec<u64>>,
    /// The blocks of each rank, as CPM's own readers assign them.
    pub rank_blocks: Option<Vec<u64>>,
    pub warnings: Vec<String>,
}

/// A description of one data file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileInfo {
    pub name: String,
    pub masked: bool,
    /// The index lists the file, but it is not on disk.
    pub missing: bool,
    pub has_checksums: bool,
    pub blocks: u64,
    pub block_size: u64,
    pub records: u64,
    pub payload_bytes: u64,
    /// A guess from the first records. `None` if there are none, or they cannot be read.
    pub serializer: Option<Serializer>,
    /// Why the file cannot be read.
    pub trouble: Option<String>,
}

/// The sizes of a sample of the payloads, in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sizes {
    pub sampled: u64,
    pub least: u64,
    pub median: u64,
    pub most: u64,
}

/// A dataset under a node's data roots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Listed {
    /// The dataset's path, as a command would give it.
    pub path: String,
    pub files: usize,
    pub records: u64,
    pub payload_bytes: u64,
    /// Why the dataset cannot be read.
    pub trouble: Option<String>,
}

/// A question to one node, which changes nothing there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Query {
    Datasets,
    Info {
        folder: PathBuf,
        world_size: Option<usize>,
    },
    Records(RecordQuery),
    /// The paths that start with `prefix`, for completion.
    Paths {
        prefix: String,
    },
    DryRun {
        task: Box<Task>,
    },
    Report {
        job: JobId,
    },
}

/// A query for a dataset's records, as JSON Lines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecordQuery {
    pub folder: PathBuf,
    /// The most records to send.
    pub limit: Option<u64>,
    /// How to read the payloads. Without one, it is guessed from the first records.
    pub serializer: Option<Serializer>,
    /// Escape whatever a terminal might act on.
    pub for_terminal: bool,
    /// Each line is cut to about this many bytes.
    pub width: Option<usize>,
}

/// The answer to a [`Query`], or one part of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Answer {
    /// `is_whole` is false if the search reached one of its limits.
    Datasets {
        datasets: Vec<Listed>,
        is_whole: bool,
    },
    Info(Info),
    /// The next part of some JSON Lines.
    Text {
        text: String,
    },
    /// The matching paths. A folder's path ends in a slash.
    Paths {
        paths: Vec<String>,
    },
    Report(Report),
}

/// What a scatter's sender tells a receiver about its share, before the records. This is unrelated
/// to an offer in sharing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub records: u64,
    pub bytes: u64,
    pub block_size: u64,
    pub serializer: Option<Serializer>,
    /// The inode of the source's index, and the time of its last change. By these a receiver that
    /// shares the sender's disk recognises the source.
    #[serde(default)]
    pub source: Option<(u64, i64, i64)>,
}

/// A digest of a share's first records: XXH3-128 over each record's length, as a little-endian u32,
/// and its payload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub records: u64,
    pub digest: String,
}

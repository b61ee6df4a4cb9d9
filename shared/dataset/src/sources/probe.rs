//! What kind of file a source is, how large its records are, and what its decoder needs.

use std::os::unix::fs::FileExt;
use std::path::Path;

use zwerm_proto::data::{Rewrite, TextFormat};

use super::outline::Outline;
use super::{Kind, Source, lower_name};
use crate::input::{
    ARROW_FILE, ARROW_STREAM, ArrowFile, Decoded, MAX_WINDOW, PARQUET, ParquetFile,
};
use crate::value::{Nowhere, parse};
use crate::{Cannot, Control, Result, failed};

const COMPRESSED: [&str; 3] = [".gz", ".zst", ".zstd"];
/// This much of a text file is decoded.
const SAMPLE: u64 = 1 << 20;
/// An object with a longer list of objects is taken for a wrapper, even among other files.
const LONGEST_LIST_IN_A_RECORD: usize = 256;

pub struct Sample {
    pub bytes: Vec<u8>,
    pub is_whole: bool,
    /// The file's own bytes that it took.
    taken: u64,
    window: u64,
}

pub fn sample(path: &Path, control: &Control) -> Result<Sample> {
    let decoded = Decoded::new(Box::new(control.open(path)?), path, MAX_WINDOW)?;
    let window = decoded.window;
    let (bytes, taken) = decoded.sample(SAMPLE);
    let is_whole = (bytes.len() as u64) < SAMPLE;
    Ok(Sample {
        bytes,
        is_whole,
        taken,
        window,
    })
}

/// The kind that a file's name suggests.
pub fn ending(path: &Path) -> Option<Kind> {
    let name = lower_name(path);
    let bare = COMPRESSED.iter().find_map(|end| name.strip_suffix(end));
    Some(match bare.unwrap_or(&name).rsplit_once('.')?.1 {
        "jsonl" | "ndjson" => Kind::Text(TextFormat::Jsonl),
        "json" => Kind::Text(TextFormat::Json),
        "csv" => Kind::Text(TextFormat::Csv),
        "tsv" | "tab" => Kind::Text(TextFormat::Tsv),
        "txt" | "text" => Kind::Text(TextFormat::Text),
        "parquet" | "pq" => Kind::Parquet,
        "arrow" | "arrows" | "feather" | "ipc" => Kind::Arrow,
        _ => return None,
    })
}

/// Of a text file or a stream, before its content is seen.
pub fn text_format(path: &Path, job: &Rewrite) -> TextFormat {
    match (job.format, ending(path)) {
        (Some(format), _) => format,
        (_, Some(Kind::Text(format))) if !job.lines => format,
        _ => TextFormat::Json,
    }
}

/// Whether it opens a list of objects, or its first lines are each a JSON list.
fn starts_with_list(sample: &[u8]) -> bool {
    let text = String::from_utf8_lossy(sample);
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let is_list = |line: &str| line.starts_with('[') && parse(line, &[], &mut Nowhere).is_ok();
    let first = lines.next().unwrap_or_default();
    first == "[" || first.starts_with("[{") || is_list(first) && lines.take(1).all(is_list)
}

/// Refuses a text that is one object, if that seems to hold the records and not to be one. `sample`
/// is its start, or with `is_whole` all of it. `is_only` says that the job has no other source.
pub fn refuse_wrapper(name: &Path, sample: &[u8], is_whole: bool, is_only: bool) -> Result<()> {
    let Some(outline) = Outline::of(sample, is_whole).filter(|outline| outline.is_alone) else {
        return Ok(());
    };
    let ((objects, key), name) = (outline.longest_list, name.display());
    if objects > if is_only { 1 } else { LONGEST_LIST_IN_A_RECORD } {
        let text = format!("{name} is one JSON object, with a list of objects under \"{key}\"");
        return Err(failed(text).hint(format!(
            "--field {key} takes those as the records, and --format json the whole object"
        )));
    } else if is_only && outline.is_by_column {
        let text = format!("{name} is one JSON object of columns, as pandas writes by default");
        return Err(failed(text).hint(
            "save it with orient=\"records\"; --format json takes the whole object as one record",
        ));
    }
    Ok(())
}

impl Source {
    /// Looks at a regular file. `is_only` says that the job has no other source.
    pub(super) fn probe(&mut self, job: &Rewrite, is_only: bool, control: &Control) -> Result<()> {
        let path = &self.path.clone();
        control.gauge.turn_to(path);
        control.check()?;
        let (file, mut start) = (control.open(path)?, [0; ARROW_FILE.len()]);
        let length = file.metadata().cannot("read", path)?.len();
        file.read_at(&mut start, 0).cannot("read", path)?;
        let is_compressed = COMPRESSED.iter().any(|end| lower_name(path).ends_with(end));
        let is_binary = matches!(ending(path), Some(Kind::Parquet | Kind::Arrow));
        if length == 0 && (is_binary || is_compressed) {
            return Err("it has 0 bytes, so it was cut off").cannot("read", path);
        }
        let (size, memory) = if start.starts_with(PARQUET) {
            let mut end = [0; PARQUET.len()];
            file.read_at(&mut end, length - PARQUET.len() as u64)
                .cannot("read", path)?;
            if end != PARQUET || length <= 2 * end.len() as u64 {
                return Err("it is a Parquet file that is cut off").cannot("read", path);
            }
            self.kind = Kind::Parquet;
            let footprint = ParquetFile::open(self, control)?.footprint;
            (footprint.bytes, footprint.memory)
        } else if start == ARROW_FILE || start.starts_with(ARROW_STREAM) {
            self.kind = Kind::Arrow;
            let footprint = ArrowFile::open(self, control)?.footprint;
            (footprint.bytes, footprint.memory)
        } else {
            let sample = sample(path, control)?;
            if is_binary && job.format.is_none() {
                let cause = "it does not start as its ending says: it is damaged, or misnamed";
                return Err(cause).cannot("read", path);
            } else if job.format.is_none() && job.field.is_none() && !job.lines {
                self.infer_from(&sample, is_only)?;
            }
            let growth = sample.bytes.len() as f64 / sample.taken.max(1) as f64;
            ((length as f64 * growth) as u64, sample.window)
        };
        self.sizes = Some((length, size));
        self.memory = memory;
        Ok(())
    }

    fn infer_from(&mut self, sample: &Sample, is_only: bool) -> Result<()> {
        let outline = || Outline::of(&sample.bytes, sample.is_whole);
        match self.kind {
            // Such as `a.jsonl.txt`.
            Kind::Text(TextFormat::Text)
                if outline().is_some() || starts_with_list(&sample.bytes) =>
            {
                self.kind = Kind::Text(TextFormat::Json);
            }
            Kind::Text(TextFormat::Json) => {
                refuse_wrapper(&self.path, &sample.bytes, sample.is_whole, is_only)?;
            }
            _ => {}
        }
        Ok(())
    }
}

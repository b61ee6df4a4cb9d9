//! Inspects a file before a job starts: its real format, the size of its records, and the memory
//! that its decoder needs.

use std::os::unix::fs::FileExt;
use std::path::Path;

use zwerm_proto::data::{Rewrite, TextFormat};

use super::lower_name;
use crate::Control;
use crate::error::{Cannot, Result};
use crate::input::{
    ARROW_FILE, ARROW_STREAM, ArrowFile, DecodedStream, MAX_WINDOW, Outline, PARQUET, ParquetFile,
    refuse_wrapper,
};
use crate::source::{Source, SourceKind, SourceSizes};
use crate::value::{NullSink, parse_json};

const COMPRESSED_EXTENSIONS: [&str; 3] = [".gz", ".zst", ".zstd"];
/// How much of a text file is decoded to inspect it.
const SAMPLE_BYTES: u64 = 1 << 20;

/// The decoded start of a text file.
pub struct Sample {
    pub bytes: Vec<u8>,
    pub is_whole: bool,
    /// The raw bytes of the file that the sample came from.
    consumed: u64,
    /// The zstd window size, or 0.
    window: u64,
}

pub fn sample(path: &Path, control: &Control) -> Result<Sample> {
    let decoded = DecodedStream::new(Box::new(control.open(path)?), path, MAX_WINDOW)?;
    let window = decoded.window;
    let (bytes, consumed) = decoded.sample(SAMPLE_BYTES);
    let is_whole = (bytes.len() as u64) < SAMPLE_BYTES;
    Ok(Sample {
        bytes,
        is_whole,
        consumed,
        window,
    })
}

/// The kind that a file's extension suggests, ignoring a compression suffix.
pub fn kind_by_extension(path: &Path) -> Option<SourceKind> {
    let name = lower_name(path);
    let bare = COMPRESSED_EXTENSIONS
        .iter()
        .find_map(|end| name.strip_suffix(end));
    Some(match bare.unwrap_or(&name).rsplit_once('.')?.1 {
        "jsonl" | "ndjson" => SourceKind::Text(TextFormat::Jsonl),
        "json" => SourceKind::Text(TextFormat::Json),
        "csv" => SourceKind::Text(TextFormat::Csv),
        "tsv" | "tab" => SourceKind::Text(TextFormat::Tsv),
        "txt" | "text" => SourceKind::Text(TextFormat::Text),
        "parquet" | "pq" => SourceKind::Parquet,
        "arrow" | "arrows" | "feather" | "ipc" => SourceKind::Arrow,
        _ => return None,
    })
}

/// The format to assume for a text file or a stream, before its content is seen.
pub fn text_format(path: &Path, job: &Rewrite) -> TextFormat {
    match (job.format, kind_by_extension(path)) {
        (Some(format), _) => format,
        (_, Some(SourceKind::Text(format))) if !job.lines => format,
        _ => TextFormat::Json,
    }
}

/// Whether the sample opens a list of objects, or its first lines are each a JSON list.
fn starts_with_list(sample: &[u8]) -> bool {
    let text = String::from_utf8_lossy(sample);
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let is_list = |line: &str| line.starts_with('[') && parse_json(line, &mut NullSink).is_ok();
    let first = lines.next().unwrap_or_default();
    first == "[" || first.starts_with("[{") || is_list(first) && lines.take(1).all(is_list)
}

/// Fills in the kind, sizes and decoder memory of a source that is a regular file.
pub(super) fn probe(
    source: &mut Source,
    job: &Rewrite,
    is_only_source: bool,
    control: &Control,
) -> Result<()> {
    let path = &source.path.clone();
    control.gauge.set_path(path);
    control.check_cancelled()?;
    let file = control.open(path)?;
    let mut start = [0; ARROW_FILE.len()];
    let length = file.metadata().cannot("read", path)?.len();
    file.read_at(&mut start, 0).cannot("read", path)?;
    let is_compressed = COMPRESSED_EXTENSIONS
        .iter()
        .any(|end| lower_name(path).ends_with(end));
    let is_binary = matches!(
        kind_by_extension(path),
        Some(SourceKind::Parquet | SourceKind::Arrow)
    );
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
        source.kind = SourceKind::Parquet;
        let footprint = ParquetFile::open(source, control)?.footprint;
        (footprint.bytes, footprint.memory)
    } else if start == ARROW_FILE || start.starts_with(ARROW_STREAM) {
        source.kind = SourceKind::Arrow;
        let footprint = ArrowFile::open(source, control)?.footprint;
        (footprint.bytes, footprint.memory)
    } else {
        let sample = sample(path, control)?;
        if is_binary && job.format.is_none() {
            let cause = "it does not start as its ending says: it is damaged, or misnamed";
            return Err(cause).cannot("read", path);
        } else if job.format.is_none() && job.field.is_none() && !job.lines {
            refine_text_format(source, &sample, is_only_source)?;
        }
        let growth = sample.bytes.len() as f64 / sample.consumed.max(1) as f64;
        ((length as f64 * growth) as u64, sample.window)
    };
    source.sizes = Some(SourceSizes {
        on_disk: length,
        decoded: size,
    });
    source.decoder_memory = memory;
    Ok(())
}

/// Corrects the format that the extension suggested, and refuses a wrapper object.
fn refine_text_format(source: &mut Source, sample: &Sample, is_only_source: bool) -> Result<()> {
    let outline = || Outline::of(&sample.bytes, sample.is_whole);
    match source.kind {
        // JSON with a text extension, such as `a.jsonl.txt`.
        SourceKind::Text(TextFormat::Text)
            if outline().is_some() || starts_with_list(&sample.bytes) =>
        {
            source.kind = SourceKind::Text(TextFormat::Json);
        }
        SourceKind::Text(TextFormat::Json) => {
            refuse_wrapper(&source.path, &sample.bytes, sample.is_whole, is_only_source)?;
        }
        _ => {}
    }
    Ok(())
}

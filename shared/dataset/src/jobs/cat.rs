//! The `cat` job, which prints a dataset's records as JSON Lines.

use zwerm_proto::data::RecordQuery;

use super::scan::each_record;
use crate::Control;
use crate::error::Result;
use crate::format::{Index, open_file};
use crate::value::{JsonWriter, decode};

const CHUNK_BYTES: usize = 128 << 10;

/// Passes the records' text to `output`, in stored order, until that returns `false`. The text
/// comes in chunks of about [`CHUNK_BYTES`], which may end inside a line.
pub fn print(
    job: &RecordQuery,
    control: &Control,
    mut output: impl FnMut(&str) -> bool,
) -> Result<()> {
    control.gauge.begin("reading", job.folder.display(), None);
    let index = Index::read(&job.folder, control)?;
    for entry in index.unmasked() {
        open_file(&index, entry, control)?;
    }
    let mut line = Vec::new();
    let mut text = String::new();
    let mut remaining = job.limit.unwrap_or(u64::MAX);
    let mut show = |kind, payload: &[u8]| {
        line.clear();
        let mut json = JsonWriter::new(&mut line);
        json.is_for_terminal = job.for_terminal;
        decode(kind, payload, &mut json)?;
        let line = String::from_utf8_lossy(&line);
        text.extend([
            &line[..line.floor_char_boundary(job.width.unwrap_or(usize::MAX))],
            "\n",
        ]);
        let mut sent = 0;
        while text.len() - sent >= CHUNK_BYTES {
            let end = text.floor_char_boundary(sent + CHUNK_BYTES);
            if !output(&text[sent..end]) {
                text.clear();
                return Ok(false);
            }
            sent = end;
        }
        text.drain(..sent);
        remaining -= 1;
        Ok(remaining > 0)
    };
    let mut should_continue = Ok(job.limit != Some(0));
    for entry in index.unmasked() {
        if should_continue == Ok(true) {
            should_continue = each_record(&index, entry, job.serializer, true, control, &mut show);
        }
    }
    if !text.is_empty() {
        output(&text);
    }
    should_continue.map(drop)
}

//! Reads and writes `meta.bin`, the index. It has one line of JSON for each data file, formatted as
//! Python writes it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use serde_json::value::RawValue;
use zwerm_proto::text::decode_text;
use zwerm_proto::units::show_size;

use super::entry::FileEntry;
use super::{BLOCK_OVERHEAD, CHECKSUMS, MAX_BLOCK_SIZE, checksum_file};
use crate::Control;
use crate::error::{Cannot, Result, failed, usage_error};

pub const INDEX: &str = "meta.bin";
/// A larger index is refused.
const MAX_BYTES: u64 = 64 << 20;
const MAX_BLOCKS: u64 = 1 << 32;
const MAX_NAME: usize = 200;
/// The first byte of a pickle, which is what the index was in CPM's legacy layout.
const PICKLE_MAGIC: u8 = 0x80;
/// An entry's keys, in the order in which CPM writes them.
const KEYS: [&str; 7] = [
    "file_name",
    "block_begin",
    "block_end",
    "nbytes",
    "nlines",
    "mask",
    "block_size",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Index {
    pub folder: PathBuf,
    pub entries: Vec<FileEntry>,
}

impl Index {
    pub fn exists(folder: &Path) -> bool {
        folder.join(INDEX).symlink_metadata().is_ok()
    }

    /// Reads and validates the index, and attaches the checksums to its entries.
    pub fn read(folder: &Path, control: &Control) -> Result<Self> {
        let path = folder.join(INDEX);
        let shown = folder.display();
        if !folder.metadata().cannot("read", folder)?.is_dir() {
            return Err(failed(format!(
                "{shown} is a file, and no dataset's folder"
            )));
        } else if path
            .metadata()
            .is_err_and(|e| e.kind() == ErrorKind::NotFound)
        {
            return Err(failed(format!("{shown} is no dataset: it has no {INDEX}"))
                .hint("`zwerm data convert` makes one of JSON Lines, Parquet, CSV and more"));
        }
        let mut bytes = Vec::new();
        let mut file = control.open(&path)?.take(MAX_BYTES + 1);
        file.read_to_end(&mut bytes).cannot("read", &path)?;
        if bytes.first() == Some(&PICKLE_MAGIC) {
            let text = format!(
                "{shown} has the legacy layout (v0) of CPM-Live before September 2022 and of \
                 ModelCenter, which zwerm does not read"
            );
            return Err(failed(text)
                .hint("export it as JSON Lines with the code that wrote it, and convert that"));
        } else if bytes.len() as u64 > MAX_BYTES {
            return Err(format!("it is over {}", show_size(MAX_BYTES))).cannot("read", &path);
        }
        let mut entries = Vec::<FileEntry>::new();
        let mut names = BTreeSet::new();
        let text = decode_text(&bytes).cannot("read", &path)?;
        for (number, line) in (1..)
            .zip(text.lines())
            .filter(|(_, l)| !l.trim().is_empty())
        {
            let damaged = |cause| failed(format!("{}, line {number}: {cause}", path.display()));
            let begin = entries.last().map_or(0, |entry| entry.block_end);
            let entry = parse_entry(line, begin).map_err(damaged)?;
            if !names.insert(entry.name.clone()) {
                return Err(damaged(format!("it lists \"{}\" again", entry.name)));
            }
            entries.push(entry);
        }
        if entries.is_empty() {
            return Err(failed(format!("{} lists no file", path.display())));
        }
        checksum_file::attach(folder, &mut entries, control)?;
        let folder = folder.to_owned();
        Ok(Self { folder, entries })
    }

    pub fn unmasked(&self) -> impl Iterator<Item = &FileEntry> + Clone {
        self.entries.iter().filter(|entry| !entry.mask)
    }

    /// The number of records in the unmasked files.
    pub fn records(&self) -> u64 {
        self.unmasked().map(|entry| entry.nlines).sum()
    }

    /// The total size of the payloads in the unmasked files.
    pub fn payload_bytes(&self) -> u64 {
        self.unmasked().map(FileEntry::payload_bytes).sum()
    }

    pub fn path(&self, entry: &FileEntry) -> PathBuf {
        self.folder.join(&entry.name)
    }

    pub fn lists(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name == name)
    }

    /// Returns the index file's text. The blocks are renumbered from 0, in the entries' order.
    pub fn to_text(&self) -> String {
        let mut end = 0;
        let line = |entry: &FileEntry| {
            end += entry.blocks();
            let values = [
                quote(&entry.name),
                (end - entry.blocks()).to_string(),
                end.to_string(),
                entry.nbytes.to_string(),
                entry.nlines.to_string(),
                entry.mask.to_string(),
                entry.block_size.to_string(),
            ];
            let pairs = KEYS
                .iter()
                .zip(values)
                .map(|(k, v)| format!("\"{k}\": {v}"));
            let pairs = pairs.collect::<Vec<_>>().join(", ");
            format!("{{{pairs}{}}}\n", entry.unknown_keys)
        };
        self.entries.iter().map(line).collect()
    }
}

/// Checks that `name` is allowed for a new data file.
pub fn check_name(name: &str) -> Result<()> {
    let is_plain = !name.starts_with('.') && !name.contains(|c: char| c == '/' || c.is_control());
    match is_plain && ![INDEX, CHECKSUMS].contains(&name) && (1..=MAX_NAME).contains(&name.len()) {
        true => Ok(()),
        false => Err(
            usage_error(format!("a data file cannot be named \"{name}\"")).hint(format!(
                "give 1 to {MAX_NAME} bytes, with no slash and no dot in front, other than {INDEX} \
                 and {CHECKSUMS}"
            )),
        ),
    }
}

/// Quotes `text` as JSON with only ASCII characters, as Python does by default.
fn quote(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    quoted.encode_utf16().map(escape).collect()
}

/// Parses and validates one line of the index. `begin` is the block at which the line before ended.
fn parse_entry(line: &str, begin: u64) -> std::result::Result<FileEntry, String> {
    let cause = |error: serde_json::Error| error.to_string().replace("line 1 ", "");
    let mut entry: FileEntry = serde_json::from_str(line).map_err(cause)?;
    let all: BTreeMap<String, &RawValue> = serde_json::from_str(line).map_err(cause)?;
    for (key, value) in all.iter().filter(|(key, _)| !KEYS.contains(&key.as_str())) {
        entry.unknown_keys += &format!(", {}: {value}", quote(key));
    }
    let mut parts = Path::new(&entry.name).components().peekable();
    let is_inside = parts.peek().is_some() && parts.all(|p| matches!(p, Component::Normal(_)));
    if !is_inside || [INDEX, CHECKSUMS].contains(&&*entry.name) {
        Err(format!(
            "\"{}\" names no data file in its folder",
            entry.name
        ))
    } else if entry.block_begin != begin {
        Err(format!(
            "its first block is {}, not {begin}",
            entry.block_begin
        ))
    } else if !(begin..=MAX_BLOCKS).contains(&entry.block_end) {
        Err(format!("its block_end is not from {begin} to {MAX_BLOCKS}"))
    } else if !(BLOCK_OVERHEAD..=MAX_BLOCK_SIZE).contains(&entry.block_size) {
        Err(format!(
            "its block_size is not from {BLOCK_OVERHEAD} to {MAX_BLOCK_SIZE}"
        ))
    } else if entry.nbytes.max(entry.nlines) > entry.file_bytes() {
        Err("its blocks cannot hold its records".to_owned())
    } else {
        Ok(entry)
    }
}

//! Replaces small files atomically ([`replace_with`]), and reads the text files that people edit
//! ([`read_text`]).

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;
use zwerm_proto::manifest::FileHash;
use zwerm_proto::text::decode_text;

/// The mode of a file that only its owner may read.
pub const SECRET: u32 = 0o600;
/// The mode of a file whose permissions the umask decides.
pub const ORDINARY: u32 = 0o666;
const TEMP_PREFIX: &str = ".zwerm-";

/// Replaces `path` with what `write` writes, and syncs it. After an error or a crash, `path` has
/// either all its old contents or all the new contents.
pub fn replace_with(
    path: &Path,
    mode: u32,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path
        .parent()
        .filter(|parent| *parent != Path::new(""))
        .unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    let mut temporary = builder
        .prefix(TEMP_PREFIX)
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder)?;
    let mut buffered = BufWriter::new(temporary.as_file_mut());
    write(&mut buffered)?;
    buffered.into_inner()?.sync_all()?;
    temporary.persist(path)?;
    File::open(folder)?.sync_all()
}

/// As [`replace_with`], for contents that are in memory.
pub fn replace(path: &Path, mode: u32, contents: &[u8]) -> io::Result<()> {
    replace_with(path, mode, |file| file.write_all(contents))
}

/// Removes the temporary files that a crash in [`replace`] has left. Nobody else may be writing to
/// `folder`.
pub fn remove_temp_files(folder: &Path) -> io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(TEMP_PREFIX) {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// The hash of a file's contents, and their size.
pub fn hash(path: &Path) -> io::Result<(FileHash, u64)> {
    let mut reader = BufReader::with_capacity(128 << 10, File::open(path)?);
    let mut hasher = Xxh3::new();
    let mut size = 0;
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let length = bytes.len();
        hasher.update(bytes);
        reader.consume(length);
        size += length as u64;
    }
    Ok((FileHash(hasher.digest128()), size))
}

/// Reads a text file of up to 1 MiB, in UTF-8 or UTF-16 and with any line endings.
pub fn read_text(path: &Path) -> io::Result<String> {
    read_long_text(path, 1)
}

/// Like [`read_text`], for a file of up to `max_mib` MiB.
pub fn read_long_text(path: &Path, max_mib: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take((max_mib << 20) + 1)
        .read_to_end(&mut bytes)?;
    let text = match bytes.len() as u64 > max_mib << 20 {
        true => Err(format!("it is larger than {max_mib} MiB")),
        false => decode_text(&bytes),
    };
    text.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))
}

/// Reads a TOML file. An error gives the line's number but not its text, which may hold a secret.
pub fn read_toml<T: serde::de::DeserializeOwned>(path: &Path) -> io::Result<T> {
    let text = read_text(path)?;
    toml::from_str(&text).map_err(|error: toml::de::Error| {
        let before = text
            .get(..error.span().map_or(0, |span| span.start))
            .unwrap_or_default();
        let line = 1 + before.matches('\n').count();
        // Web pages and word processors put these in place of spaces and quotes.
        let is_lookalike = |c: &char| !c.is_ascii() && (c.is_whitespace() || "‘’“”".contains(*c));
        let found = text
            .lines()
            .nth(line - 1)
            .and_then(|line| line.chars().find(is_lookalike));
        let why = found.map_or(String::new(), |c| {
            format!(" (it has U+{:04X} for a plain space or quote)", c as u32)
        });
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("line {line}: {}{why}", error.message()),
        )
    })
}

//! Reads and writes the header of a safetensors file, apart from the tensors' data.
//!
//! A file is a little-endian u64 length, that many bytes of JSON, and the data. The `safetensors`
//! crate parses and validates the JSON here, but its own reader and writer do not suit us:
//!
//! - Its reader needs the whole file in memory or mapped. A model may not fit in memory, and a
//!   mapped file that shrinks kills the process.
//! - Its writers need each tensor whole, whereas an export streams pieces. They also put the
//!   metadata in random order, whereas equal contents must make equal files.
//!
//! [`read`] and [`encode`] are the two ways in.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

/// The size of the length at the start of a file.
pub const LENGTH_BYTES: u64 = 8;
/// The format's own limit on the JSON's size.
const MAX_JSON_BYTES: u64 = 100_000_000;
/// The JSON is padded with spaces to a multiple of this, so that the data is aligned.
const ALIGNMENT: usize = 8;
/// How a Git LFS pointer begins, which a clone without LFS has in place of the weights.
const GIT_LFS_MAGIC: &[u8] = b"version ";

/// A parsed header: each tensor's type, shape and place in the file.
pub struct Header {
    pub metadata: Metadata,
    /// The file offset that the tensors' `data_offsets` count from.
    pub data_start: u64,
}

/// Describes one tensor of a file that is being written.
pub struct TensorEntry {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: usize,
}

/// Reads a file's header, and checks that the file is long enough for all its tensors.
pub fn read(file: &File) -> io::Result<Header> {
    let size = file.metadata()?.len();
    if size < LENGTH_BYTES {
        return Err(invalid(format!("it is cut off: it has only {size} bytes")));
    }
    let mut length = [0; LENGTH_BYTES as usize];
    file.read_exact_at(&mut length, 0)?;
    let data_start = data_start(length)?;
    if size < data_start {
        return Err(invalid("it is cut off: it ends within its header"));
    }
    let mut json = vec![0; (data_start - LENGTH_BYTES) as usize];
    file.read_exact_at(&mut json, LENGTH_BYTES)?;
    let metadata = parse_json(&json)?;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    if size < expected {
        return Err(invalid(format!(
            "it is cut off: it has {size} of its {expected} bytes"
        )));
    }
    Ok(Header {
        metadata,
        data_start,
    })
}

/// Returns where the header ends, given the first bytes of a file.
pub fn data_start(length: [u8; LENGTH_BYTES as usize]) -> io::Result<u64> {
    if length == GIT_LFS_MAGIC {
        return Err(invalid("it is a Git LFS pointer: run `git lfs pull`"));
    }
    let json_bytes = u64::from_le_bytes(length);
    if json_bytes > MAX_JSON_BYTES {
        return Err(invalid("it is not a safetensors file"));
    }
    Ok(LENGTH_BYTES + json_bytes)
}

/// Parses the part of a header that follows its length.
pub fn parse_json(json: &[u8]) -> io::Result<Metadata> {
    serde_json::from_slice(json)
        .map_err(|error| invalid(format!("its safetensors header is damaged: {error}")))
}

/// Returns the header, with its length, of a file whose data is that of `tensors` in order.
pub fn encode(
    user_metadata: Option<HashMap<String, String>>,
    tensors: impl IntoIterator<Item = TensorEntry>,
) -> io::Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut start = 0usize;
    for tensor in tensors {
        let end = start.saturating_add(tensor.bytes);
        let info = TensorInfo {
            dtype: tensor.dtype,
            shape: tensor.shape,
            data_offsets: (start, end),
        };
        infos.push((tensor.name, info));
        start = end;
    }
    let count = infos.len();
    let metadata = Metadata::new(user_metadata, infos).map_err(invalid)?;
    // The crate accepts a repeated name, and then panics when it serializes.
    if metadata.tensors().len() < count {
        return Err(invalid("two tensors have the same name"));
    }
    // Going through a `Value` sorts the keys.
    let mut json = serde_json::to_vec(&serde_json::to_value(metadata)?)?;
    json.resize(json.len().next_multiple_of(ALIGNMENT), b' ');
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn entry(name: &str) -> TensorEntry {
        TensorEntry {
            name: name.to_owned(),
            dtype: Dtype::U8,
            shape: vec![2],
            bytes: 2,
        }
    }

    fn read_bytes(bytes: &[u8]) -> io::Result<Header> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes)?;
        read(&file)
    }

    #[test]
    fn a_header_has_sorted_keys_and_the_crate_reads_it() {
        let user_metadata = ["y", "x"].map(|key| (key.to_owned(), String::new()));
        let header = encode(Some(user_metadata.into()), [entry("b"), entry("a")]).unwrap();
        assert_eq!(
            String::from_utf8_lossy(&header[LENGTH_BYTES as usize..]).trim_end(),
            concat!(
                r#"{"__metadata__":{"x":"","y":""},"#,
                r#""a":{"data_offsets":[2,4],"dtype":"U8","shape":[2]},"#,
                r#""b":{"data_offsets":[0,2],"dtype":"U8","shape":[2]}}"#
            )
        );
        let bytes = [&header[..], b"bbaa"].concat();
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(tensors.tensor("a").unwrap().data(), b"aa");
        assert_eq!(read_bytes(&bytes).unwrap().data_start, header.len() as u64);
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause() {
        let header = encode(None, [entry("a")]).unwrap();
        for (bytes, cause) in [
            (&header[..3], "only 3 bytes"),
            (&header[..20], "within its header"),
            (&header[..], "of its"),
            (b"version https://git-lfs", "Git LFS"),
            (b"<!DOCTYPE html>", "not a safetensors"),
            (b"\x01\0\0\0\0\0\0\0{", "damaged"),
        ] {
            let error = read_bytes(bytes).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_repeated_name_is_an_error() {
        assert!(encode(None, [entry("a"), entry("a")]).is_err());
    }
}

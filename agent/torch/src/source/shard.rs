//! Reads tensors from one safetensors file.
//!
//! The file stays open, so replacing it on disk does not affect the worker. It is read and never
//! mapped, so truncating it causes an error and not a crash.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use tch::{Kind, Tensor};
use xxhash_rust::xxh3::Xxh3;
use zwerm_local::files;
use zwerm_local::safetensors_header::{self, LENGTH_BYTES};

use super::hub::{Checksum, Hub};
use crate::model::is_inert_tensor;

/// When the digest cache reaches this many entries, it is cleared.
const MAX_CACHED_DIGESTS: usize = 4_096;
const DIGEST_HEX_DIGITS: usize = 32;
const BUFFER_BYTES: usize = 1 << 20;

pub struct Shard {
    file: File,
    /// The file's identity, size and modification time when it was opened.
    change_stamp: String,
    /// The byte offset at which the header ends. The tensors' offsets count from there.
    data_start: u64,
    pub header: Metadata,
}

fn change_stamp(file: &File) -> Result<String> {
    let metadata = file.metadata()?;
    let device = metadata.dev();
    let inode = metadata.ino();
    let size = metadata.len();
    Ok(format!(
        "{device}-{inode}-{size}-{}-{}",
        metadata.mtime(),
        metadata.mtime_nsec()
    ))
}

/// Returns the dtype of the shard's largest weight. All but f16 and bf16 count as f32.
pub fn weights_dtype(header: &Metadata) -> Option<Kind> {
    let tensors = header.tensors();
    let weights = tensors.iter().filter(|(name, _)| !is_inert_tensor(name));
    let (_, largest) =
        weights.max_by_key(|(name, info)| (info.shape.iter().product::<usize>(), *name))?;
    Some(match largest.dtype {
        Dtype::F16 => Kind::Half,
        Dtype::BF16 => Kind::BFloat16,
        _ => Kind::Float,
    })
}

/// Downloads only the header of a shard. Errors are ignored here, and reported when the shard is
/// fetched.
pub fn peek_header(hub: &Hub, name: &str) -> Option<Metadata> {
    let length_field = hub.read_prefix(name, LENGTH_BYTES).ok()?.try_into().ok()?;
    let data_start = safetensors_header::data_start(length_field).ok()?;
    let header = hub.read_prefix(name, data_start).ok()?;
    safetensors_header::parse_json(&header[LENGTH_BYTES as usize..]).ok()
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let header = safetensors_header::read(&file)?;
        Ok(Self {
            change_stamp: change_stamp(&file)?,
            file,
            data_start: header.data_start,
            header: header.metadata,
        })
    }

    /// Reads a range of rows of a tensor. Fails unless the whole tensor has the given `shape`.
    pub fn read(&self, name: &str, shape: &[i64], rows: Range<i64>) -> Result<Tensor> {
        let info = self.header.info(name).context("it is missing")?;
        let kind = match info.dtype {
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F64 => Kind::Double,
            other => bail!("it is of type {other:?}, and weights must be floating-point"),
        };
        ensure!(
            info.shape
                .iter()
                .map(|&n| n as i64)
                .eq(shape.iter().copied()),
            "its shape is {:?}, and config.json implies {shape:?}",
            info.shape
        );
        let row_bytes = shape[1..].iter().product::<i64>() as usize * kind.elt_size_in_bytes();
        let mut bytes = vec![0; (rows.end - rows.start) as usize * row_bytes];
        let (tensor_start, _) = info.data_offsets;
        let offset = tensor_start + rows.start as usize * row_bytes;
        // If the file has changed, that is reported rather than the read error that it may cause.
        let read_result = (self.file).read_exact_at(&mut bytes, self.data_start + offset as u64);
        ensure!(
            change_stamp(&self.file)? == self.change_stamp,
            "its file has been written to since it was opened"
        );
        read_result?;
        let shape = [&[rows.end - rows.start], &shape[1..]].concat();
        Ok(Tensor::f_from_data_size(&bytes, &shape, kind)?)
    }

    /// Hashes the shard's tensors, independently of their order and of its metadata, and verifies
    /// the hub's `checksum` if there is one. The digest is cached in `cache_folder`, so each file
    /// is read for this only once. `on_progress` is given the bytes hashed and the total bytes.
    pub fn digest(
        &self,
        cache_folder: &Path,
        checksum: Option<Checksum>,
        mut on_progress: impl FnMut(u64, u64),
    ) -> Result<String> {
        let cache_file = cache_folder.join(&self.change_stamp);
        if let Some(digest) = fs::read_to_string(&cache_file)
            .ok()
            .filter(|digest| digest.len() == DIGEST_HEX_DIGITS)
        {
            return Ok(digest);
        }
        if let Some(mut checksum) = checksum {
            on_progress(0, self.header.data_len() as u64);
            let mut file = &self.file;
            file.rewind()?;
            io::copy(
                &mut BufReader::with_capacity(BUFFER_BYTES, file),
                &mut checksum,
            )?;
            ensure!(
                checksum.matches(),
                "its contents do not match the hub's checksum"
            );
        }
        let mut tensors: Vec<_> = self.header.tensors().into_iter().collect();
        tensors.sort_by(|(name, _), (other_name, _)| name.cmp(other_name));
        let mut hasher = Xxh3::new();
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut hashed_bytes = 0;
        for (name, info) in tensors {
            hasher.update(format!("{name} {:?} {:?}", info.dtype, info.shape).as_bytes());
            let (start, end) = info.data_offsets;
            for at in (start..end).step_by(buffer.len()) {
                let piece = &mut buffer[..(end - at).min(BUFFER_BYTES)];
                self.file
                    .read_exact_at(piece, self.data_start + at as u64)?;
                hasher.update(piece);
            }
            hashed_bytes += (end - start) as u64;
            on_progress(hashed_bytes, self.header.data_len() as u64);
        }
        let digest = format!("{:032x}", hasher.digest128());
        if fs::read_dir(cache_folder).is_ok_and(|entries| entries.count() >= MAX_CACHED_DIGESTS) {
            fs::remove_dir_all(cache_folder).ok();
        }
        // The cache only saves time, so a failure to write it is ignored.
        let written = fs::create_dir_all(cache_folder)
            .and_then(|()| files::replace(&cache_file, files::ORDINARY, digest.as_bytes()));
        written.ok();
        Ok(digest)
    }
}

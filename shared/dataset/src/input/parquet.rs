//! Opening a Parquet file, and how much memory its pages take.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::{ArrowBinaryType, ArrowStringType, ProjectionMask};
use parquet::basic::{LogicalType, Type as PhysicalType};
use parquet::column::page::PageReader;
use parquet::errors::Result as ParquetResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type, TypePtr};

use super::arrow_values::{self, Column, Meaning};
use super::columnar::{Columnar, Footprint, guarded};
use crate::sources::Source;
use crate::{Cannot, Control, Result};

/// About what one batch of rows takes.
const BATCH_BYTES: u64 = 1 << 20;
const MAX_BATCH_ROWS: u64 = 256;
/// A smaller column chunk is counted as one page, without reading its pages' headers.
const SMALL_CHUNK: u64 = 256 << 10;

pub struct ParquetFile {
    file: File,
    metadata: ArrowReaderMetadata,
    /// The numbers of the chosen leaf columns.
    leaves: Vec<usize>,
    columns: Vec<Column>,
    batch_rows: usize,
    pub footprint: Footprint,
}

/// What reading one column chunk takes.
#[derive(Default)]
struct ChunkCost {
    /// The dictionary, and the data pages that are held at once.
    held: u64,
    /// The largest page as stored. One page is decompressed at a time.
    stored: u64,
    /// In the page with the longest values.
    row_bytes: u64,
}

impl ParquetFile {
    pub fn open(source: &Source, control: &Control) -> Result<Self> {
        let (path, file) = (&source.path, control.open(&source.path)?);
        // Views point into the pages, so a dictionary's long values are not copied for each row.
        let options = ArrowReaderOptions::new()
            .with_skip_arrow_metadata(true)
            .with_arrow_string_type(Some(ArrowStringType::Utf8View))
            .with_arrow_binary_type(Some(ArrowBinaryType::BinaryView));
        let mut metadata = guarded(path, || ArrowReaderMetadata::load(&file, options.clone()))?;
        let schema = metadata.metadata().file_metadata().schema_descr_ptr();
        if schema
            .columns()
            .iter()
            .any(|leaf| meaning(leaf) == Meaning::Int96)
        {
            metadata = guarded(path, || {
                let schema = SchemaDescriptor::new(int96_as_bytes(&schema.root_schema_ptr())?);
                ArrowReaderMetadata::load(&file, options.with_parquet_schema(schema.into()))
            })?;
        }
        let roots = schema.root_schema().get_fields();
        let chosen = source.choose_columns(&roots.iter().map(|f| f.name()).collect::<Vec<_>>())?;
        let leaves: Vec<_> = (0..schema.num_columns())
            .filter(|&leaf| chosen.contains(&schema.get_column_root_idx(leaf)))
            .collect();
        let fields = metadata
            .schema()
            .project(&chosen)
            .cannot("read", path)?
            .fields;
        let mut meanings = leaves.iter().map(|&leaf| meaning(&schema.column(leaf)));
        let columns =
            arrow_values::columns(path, &fields, |_| meanings.next().unwrap_or(Meaning::Plain))?;
        let mut opened = Self {
            file,
            metadata,
            leaves,
            columns,
            batch_rows: 1,
            footprint: Footprint {
                bytes: 0,
                memory: 0,
            },
        };
        guarded(path, || opened.measure())?;
        Ok(opened)
    }

    fn measure(&mut self) -> ParquetResult<()> {
        let headers = Arc::new(PageHeaders {
            file: self.file.try_clone()?,
            sizes: Mutex::default(),
        });
        let (mut pages, mut row_bytes) = (0, 1);
        for group in self.metadata.metadata().row_groups() {
            let (mut all, rows) = (ChunkCost::default(), group.num_rows().max(1) as u64);
            for chunk in self.leaves.iter().map(|&leaf| group.column(leaf)) {
                let cost = chunk_cost(&headers, chunk, rows)?;
                all.held += cost.held;
                all.stored = all.stored.max(cost.stored);
                all.row_bytes += cost.row_bytes;
                self.footprint.bytes += chunk.uncompressed_size().max(0) as u64;
            }
            pages = pages.max(all.held + all.stored);
            row_bytes = row_bytes.max(all.row_bytes);
        }
        self.batch_rows = (BATCH_BYTES / row_bytes).clamp(1, MAX_BATCH_ROWS) as usize;
        let metadata = self.metadata.metadata().memory_size() as u64;
        self.footprint.memory = pages + metadata + row_bytes * self.batch_rows as u64;
        Ok(())
    }

    /// Each row group has a reader of its own, so that one's pages are freed before the next's come.
    pub fn read(self) -> Columnar {
        let Self {
            file,
            metadata,
            leaves,
            columns,
            batch_rows,
            ..
        } = self;
        let groups = metadata.metadata().num_row_groups();
        let rows = metadata.metadata().file_metadata().num_rows().max(0) as u64;
        let open = move |group| -> ParquetResult<_> {
            let mask = ProjectionMask::leaves(metadata.parquet_schema(), leaves.iter().copied());
            ParquetRecordBatchReaderBuilder::new_with_metadata(file.try_clone()?, metadata.clone())
                .with_row_groups(vec![group])
                .with_projection(mask)
                .with_batch_size(batch_rows)
                .build()
        };
        let batches = (0..groups).map(open).flat_map(|opened| {
            let (reader, error) = match opened {
                Ok(reader) => (Some(reader), None),
                Err(error) => (None, Some(Err(error.into()))),
            };
            reader.into_iter().flatten().chain(error)
        });
        Columnar::new(batches, columns, rows)
    }
}

fn meaning(leaf: &ColumnDescPtr) -> Meaning {
    match (leaf.physical_type(), leaf.logical_type_ref()) {
        (PhysicalType::INT96, _) => Meaning::Int96,
        (_, Some(LogicalType::Uuid)) => Meaning::Uuid,
        _ => Meaning::Plain,
    }
}

/// The library reads INT96 as 64 bits of nanoseconds, which wrap before 1677 and after 2262. As 12
/// bytes it has the same encodings, and loses nothing.
fn int96_as_bytes(kind: &TypePtr) -> ParquetResult<TypePtr> {
    Ok(Arc::new(match &**kind {
        Type::GroupType { basic_info, fields } => Type::GroupType {
            basic_info: basic_info.clone(),
            fields: fields
                .iter()
                .map(int96_as_bytes)
                .collect::<ParquetResult<_>>()?,
        },
        leaf if leaf.get_physical_type() == PhysicalType::INT96 => {
            Type::primitive_type_builder(leaf.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
                .with_length(12)
                .with_repetition(leaf.get_basic_info().repetition())
                .build()?
        }
        leaf => leaf.clone(),
    }))
}

fn chunk_cost(
    headers: &Arc<PageHeaders>,
    chunk: &ColumnChunkMetaData,
    rows: u64,
) -> ParquetResult<ChunkCost> {
    /// A decoded value, or its view, with its levels.
    const VALUE: u64 = 20;
    let size = chunk.uncompressed_size().max(0) as u64;
    let values_a_row = (chunk.num_values().max(1) as u64).div_ceil(rows);
    if size <= SMALL_CHUNK {
        let row_bytes = size / rows + values_a_row * VALUE;
        return Ok(ChunkCost {
            held: size,
            stored: size,
            row_bytes,
        });
    }
    let mut pages = SerializedPageReader::new(headers.clone(), chunk, rows as usize, None)?;
    let (mut cost, mut previous, mut dictionary) = (ChunkCost::default(), 0, 0);
    while let Some(page) = pages.peek_next_page()? {
        let (size, stored) = headers.sizes.lock().take().unwrap_or((size, size));
        let values = page.num_levels.unwrap_or(1).max(1) as u64;
        cost.stored = cost.stored.max(stored);
        if page.is_dict {
            dictionary = size;
        } else {
            cost.held = cost.held.max(previous + size);
            cost.row_bytes = cost.row_bytes.max((size / values + VALUE) * values_a_row);
            previous = size;
        }
        pages.skip_next_page()?;
    }
    cost.held += dictionary;
    Ok(cost)
}

/// Notes the sizes in each page header that the library reads, since it does not give them out.
struct PageHeaders {
    file: File,
    /// Uncompressed, and as stored.
    sizes: Mutex<Option<(u64, u64)>>,
}

impl Length for PageHeaders {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for PageHeaders {
    type T = <File as ChunkReader>::T;

    /// A header starts with three integers: the page's type and its two sizes.
    fn get_read(&self, start: u64) -> ParquetResult<Self::T> {
        let mut header = self
            .file
            .get_read(start)?
            .bytes()
            .map_while(std::io::Result::ok);
        let [kind, size, stored] = [(); 3].map(|()| thrift_integer(&mut header));
        *self.sizes.lock() = kind.and(size.zip(stored));
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> ParquetResult<Bytes> {
        self.file.get_bytes(start, length)
    }
}

/// The next field of a struct in Thrift's compact protocol, if it is an i32 and not negative.
fn thrift_integer(bytes: &mut impl Iterator<Item = u8>) -> Option<u64> {
    const NEXT_FIELD_I32: u8 = 0x15;
    bytes.next().filter(|byte| *byte == NEXT_FIELD_I32)?;
    let mut zigzag = 0;
    for shift in (0..35).step_by(7) {
        let byte = bytes.next()?;
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (zigzag & 1 == 0).then_some(zigzag >> 1);
        }
    }
    None
}

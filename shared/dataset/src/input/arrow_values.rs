//! Arrow's values as plain data: what JSON and a pickle without classes can hold.

use std::ops::Range;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::temporal_conversions::timestamp_s_to_datetime;
use arrow_array::types::{
    ArrowPrimitiveType, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, Float16Type,
    Float32Type, Float64Type, UInt64Type,
};
use arrow_array::{Array, ArrayRef, downcast_dictionary_array, types};
use arrow_schema::{DataType, Field, Fields, TimeUnit};
use num_bigint::BigInt;

use super::record::{Record, Told, flaw};
use crate::value::{Atom, Json, Nest, Sink};
use crate::{Result, failed};

const DAY: i64 = 86_400;
/// The Julian day of 1970-01-01.
const UNIX_JULIAN_DAY: i64 = 2_440_588;

/// What a column's Arrow type does not say.
#[derive(Clone, Copy, PartialEq)]
pub enum Meaning {
    Plain,
    /// Of 16 bytes.
    Uuid,
    /// Of 12 bytes: Parquet's timestamp of nanoseconds and a Julian day.
    Int96,
}

pub struct Column {
    name: String,
    meaning: Meaning,
    children: Vec<Column>,
}

pub struct Row<'a> {
    pub columns: &'a [Column],
    pub arrays: &'a [ArrayRef],
    pub index: usize,
}

/// Refuses a type that has no plain form. `meaning` is asked about each leaf, depth first.
pub fn columns(
    path: &Path,
    fields: &Fields,
    mut meaning: impl FnMut(&Field) -> Meaning,
) -> Result<Vec<Column>> {
    let column = |field: &Field| {
        Column::new(field, field.data_type(), &mut meaning).map_err(|kind| {
            let (path, name) = (path.display(), field.name());
            failed(format!(
                "{path}: the column \"{name}\" has the type {kind}, which is not read"
            ))
            .hint("leave it out with --columns, or cast it to a number or to text")
        })
    };
    fields.iter().map(AsRef::as_ref).map(column).collect()
}

impl Column {
    fn new(
        field: &Field,
        kind: &DataType,
        meaning: &mut impl FnMut(&Field) -> Meaning,
    ) -> std::result::Result<Self, &'static str> {
        let inner = match kind {
            DataType::Interval(_) => return Err("INTERVAL"),
            DataType::Union(..) => return Err("union"),
            DataType::RunEndEncoded(..) => return Err("run_end_encoded"),
            DataType::Dictionary(_, values) => return Self::new(field, values, meaning),
            DataType::Struct(fields) => &fields[..],
            DataType::List(item)
            | DataType::LargeList(item)
            | DataType::ListView(item)
            | DataType::LargeListView(item)
            | DataType::FixedSizeList(item, _)
            | DataType::Map(item, _) => std::slice::from_ref(item),
            _ => &[],
        };
        let mut children = Vec::new();
        for child in inner {
            children.push(Self::new(child, child.data_type(), meaning)?);
        }
        Ok(Self {
            name: field.name().clone(),
            meaning: if inner.is_empty() {
                meaning(field)
            } else {
                Meaning::Plain
            },
            children,
        })
    }

    fn tell(&self, array: &dyn Array, index: usize, sink: &mut impl Sink) -> Told {
        if array.is_null(index) {
            sink.atom(Atom::Null);
            return Ok(());
        }
        let (items, range) = match array.data_type() {
            DataType::Struct(_) => {
                let (columns, arrays) = (&self.children[..], array.as_struct().columns());
                return Row {
                    columns,
                    arrays,
                    index,
                }
                .tell(sink);
            }
            DataType::Map(..) => return self.tell_map(array, index, sink),
            DataType::Dictionary(..) => {
                let (values, key) = downcast_dictionary_array! {
                    array => (array.values(), array.key(index)),
                    other => return Err(flaw(0, format!("{other} is no dictionary")))
                };
                return self.tell(values, key.unwrap_or(0), sink);
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_length(index)),
                )
            }
            DataType::LargeList(_) => {
                let list = array.as_list::<i64>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_length(index)),
                )
            }
            DataType::ListView(_) => {
                let list = array.as_list_view::<i32>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_sizes()[index]),
                )
            }
            DataType::LargeListView(_) => {
                let list = array.as_list_view::<i64>();
                (
                    list.values(),
                    span(list.value_offsets()[index], list.value_sizes()[index]),
                )
            }
            DataType::FixedSizeList(_, length) => {
                let start = index as i64 * i64::from(*length);
                (
                    array.as_fixed_size_list().values(),
                    span(start, (*length).into()),
                )
            }
            _ => return self.tell_leaf(array, index, sink),
        };
        sink.open(Nest::Array);
        for item in range {
            self.children[0].tell(items, item, sink)?;
        }
        sink.close(Nest::Array);
        Ok(())
    }

    /// As an object. A key that is not text becomes its JSON.
    fn tell_map(&self, array: &dyn Array, index: usize, sink: &mut impl Sink) -> Told {
        let (map, pair) = (array.as_map(), &self.children[0].children);
        sink.open(Nest::Object);
        for item in span(map.value_offsets()[index], map.value_length(index)) {
            let mut json = Vec::new();
            pair[0].tell(map.keys(), item, &mut Json::new(&mut json))?;
            let key = serde_json::from_slice(&json).map_or(json, String::into_bytes);
            sink.atom(Atom::Text(&key));
            pair[1].tell(map.values(), item, sink)?;
        }
        sink.close(Nest::Object);
        Ok(())
    }

    fn tell_leaf(&self, array: &dyn Array, index: usize, sink: &mut impl Sink) -> Told {
        let (big, text);
        sink.atom(match array.data_type() {
            DataType::Null => Atom::Null,
            DataType::Boolean => Atom::Bool(array.as_boolean().value(index)),
            DataType::UInt64 => {
                let value = value::<UInt64Type>(array, index);
                big = BigInt::from(value);
                i64::try_from(value).map_or(Atom::Big(&big), Atom::Int)
            }
            DataType::Float16 => Atom::Float(value::<Float16Type>(array, index).into()),
            DataType::Float32 => Atom::Float(value::<Float32Type>(array, index).into()),
            DataType::Float64 => Atom::Float(value::<Float64Type>(array, index)),
            DataType::Utf8 => Atom::Text(array.as_string::<i32>().value(index).as_bytes()),
            DataType::LargeUtf8 => Atom::Text(array.as_string::<i64>().value(index).as_bytes()),
            DataType::Utf8View => Atom::Text(array.as_string_view().value(index).as_bytes()),
            DataType::Binary => Atom::Bytes(array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => Atom::Bytes(array.as_binary::<i64>().value(index)),
            DataType::BinaryView => Atom::Bytes(array.as_binary_view().value(index)),
            DataType::FixedSizeBinary(_) if self.meaning == Meaning::Plain => {
                Atom::Bytes(array.as_fixed_size_binary().value(index))
            }
            _ => match integer(array, index) {
                Some(value) => Atom::Int(value),
                None => {
                    let cause = || format!("the value of \"{}\" is out of range", self.name);
                    text = self.text(array, index).ok_or_else(|| flaw(0, cause()))?;
                    Atom::Text(text.as_bytes())
                }
            },
        });
        Ok(())
    }

    /// Of a decimal, a UUID, a date or a time.
    fn text(&self, array: &dyn Array, index: usize) -> Option<String> {
        use TimeUnit::{Microsecond, Millisecond, Second};
        match array.data_type() {
            DataType::Decimal32(..) => Some(decimal::<Decimal32Type>(array, index)),
            DataType::Decimal64(..) => Some(decimal::<Decimal64Type>(array, index)),
            DataType::Decimal128(..) => Some(decimal::<Decimal128Type>(array, index)),
            DataType::Decimal256(..) => Some(decimal::<Decimal256Type>(array, index)),
            DataType::FixedSizeBinary(_) => {
                let bytes = array.as_fixed_size_binary().value(index);
                if self.meaning == Meaning::Uuid {
                    uuid(bytes)
                } else {
                    int96(bytes)
                }
            }
            DataType::Date32 => date(int::<types::Date32Type>(array, index) * DAY),
            DataType::Date64 => date(int::<types::Date64Type>(array, index).div_euclid(1_000)),
            DataType::Time32(Second) => time(int::<types::Time32SecondType>(array, index), 0),
            DataType::Time32(_) => time(int::<types::Time32MillisecondType>(array, index), 3),
            DataType::Time64(_) => time(int::<types::Time64MicrosecondType>(array, index), 6),
            DataType::Timestamp(unit, zone) => {
                let (count, digits) = match unit {
                    Second => (int::<types::TimestampSecondType>(array, index), 0),
                    Millisecond => (int::<types::TimestampMillisecondType>(array, index), 3),
                    Microsecond => (int::<types::TimestampMicrosecondType>(array, index), 6),
                    TimeUnit::Nanosecond => return None,
                };
                let per_day = DAY * 10i64.pow(digits);
                let day = date(count.div_euclid(per_day).checked_mul(DAY)?)?;
                let offset = if zone.is_some() { " +00:00" } else { "" };
                Some(format!(
                    "{day} {}{offset}",
                    time(count.rem_euclid(per_day), digits)?
                ))
            }
            _ => None,
        }
    }
}

impl Record for Row<'_> {
    fn tell(&self, sink: &mut impl Sink) -> Told {
        sink.open(Nest::Object);
        for (column, array) in self.columns.iter().zip(self.arrays) {
            sink.atom(Atom::Text(column.name.as_bytes()));
            column.tell(array, self.index, sink)?;
        }
        sink.close(Nest::Object);
        Ok(())
    }
}

fn span<T: Into<i64>>(start: T, length: T) -> Range<usize> {
    let start = start.into() as usize;
    start..start + length.into() as usize
}

fn value<T: ArrowPrimitiveType>(array: &dyn Array, index: usize) -> T::Native {
    array.as_primitive::<T>().value(index)
}

fn int<T: ArrowPrimitiveType<Native: Into<i64>>>(array: &dyn Array, index: usize) -> i64 {
    value::<T>(array, index).into()
}

/// Durations, and times in nanoseconds, are counts of their unit.
fn integer(array: &dyn Array, index: usize) -> Option<i64> {
    use TimeUnit::{Microsecond, Millisecond, Nanosecond, Second};
    Some(match array.data_type() {
        DataType::Int8 => int::<types::Int8Type>(array, index),
        DataType::Int16 => int::<types::Int16Type>(array, index),
        DataType::Int32 => int::<types::Int32Type>(array, index),
        DataType::Int64 => int::<types::Int64Type>(array, index),
        DataType::UInt8 => int::<types::UInt8Type>(array, index),
        DataType::UInt16 => int::<types::UInt16Type>(array, index),
        DataType::UInt32 => int::<types::UInt32Type>(array, index),
        DataType::Time64(Nanosecond) => int::<types::Time64NanosecondType>(array, index),
        DataType::Timestamp(Nanosecond, _) => int::<types::TimestampNanosecondType>(array, index),
        DataType::Duration(Second) => int::<types::DurationSecondType>(array, index),
        DataType::Duration(Millisecond) => int::<types::DurationMillisecondType>(array, index),
        DataType::Duration(Microsecond) => int::<types::DurationMicrosecondType>(array, index),
        DataType::Duration(Nanosecond) => int::<types::DurationNanosecondType>(array, index),
        _ => return None,
    })
}

fn decimal<T: types::DecimalType>(array: &dyn Array, index: usize) -> String {
    array.as_primitive::<T>().value_as_string(index)
}

fn uuid(bytes: &[u8]) -> Option<String> {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes.try_into().ok()?));
    Some(
        [
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..],
        ]
        .join("-"),
    )
}

fn int96(bytes: &[u8]) -> Option<String> {
    const NANOS_A_DAY: i64 = DAY * 1_000_000_000;
    let (nanos, day) = bytes.split_first_chunk()?;
    let nanos = i64::from_le_bytes(*nanos);
    let day = i64::from(i32::from_le_bytes(day.try_into().ok()?)) - UNIX_JULIAN_DAY;
    let day = date((day + nanos.div_euclid(NANOS_A_DAY)) * DAY)?;
    let time = match nanos.rem_euclid(NANOS_A_DAY) {
        nanos if nanos % 1_000 == 0 => time(nanos / 1_000, 6),
        nanos => time(nanos, 9),
    };
    Some(format!("{day} {}", time?))
}

fn date(unix_seconds: i64) -> Option<String> {
    Some(timestamp_s_to_datetime(unix_seconds)?.date().to_string())
}

/// `count` is since midnight, in seconds with that many decimal digits.
fn time(count: i64, digits: u32) -> Option<String> {
    let (seconds, fraction) = (count / 10i64.pow(digits), count % 10i64.pow(digits));
    let clock = format!(
        "{:02}:{:02}:{:02}",
        seconds / 3_600,
        seconds / 60 % 60,
        seconds % 60
    );
    (count >= 0).then(|| match digits as usize {
        0 => clock,
        width => format!("{clock}.{fraction:0width$}"),
    })
}

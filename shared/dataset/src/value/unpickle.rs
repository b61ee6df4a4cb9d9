//! Decodes the plain data in a pickle. No class or function that it names is ever looked up or
//! called.

use std::collections::HashMap;

use num_bigint::BigInt;

use super::opcodes as op;
use super::{Container, MAX_DEPTH, MAX_DIGITS, Scalar, Sink};

/// A pickle can repeat memoized values without limit. Its output may reach this many bytes, or
/// [`MAX_GROWTH`] times its own size if that is more.
const MIN_OUTPUT_BUDGET: usize = 64 << 20;
const MAX_GROWTH: usize = 16;

pub enum DecodeError {
    Damaged(String),
    /// The payload may be valid, but has no JSON form.
    Unsupported(String),
}

type Decoded<T = ()> = Result<T, DecodeError>;

/// A decoded value. A container holds the indices of its items in [`Unpickler::nodes`].
enum Node<'a> {
    Null,
    Bool(bool),
    /// A little-endian two's complement integer.
    Signed(&'a [u8]),
    Unsigned(u64),
    Float(f64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Container(Container, Vec<usize>),
}

/// Pickle's stack machine. The stack and the memo hold indices into `nodes`.
#[derive(Default)]
struct Unpickler<'a> {
    rest: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u64, usize>,
}

fn damaged(cause: &str) -> DecodeError {
    DecodeError::Damaged(format!("its pickle {cause}"))
}

fn unsupported(what: &str) -> DecodeError {
    DecodeError::Unsupported(format!("its pickle {what}"))
}

fn out_of_order() -> DecodeError {
    damaged("has its parts out of order")
}

pub fn decode(payload: &[u8], sink: &mut impl Sink) -> Decoded {
    let mut unpickler = Unpickler {
        rest: payload,
        ..Unpickler::default()
    };
    loop {
        if !unpickler.step()? {
            break;
        }
    }
    let (&[root], []) = (&unpickler.stack[..], unpickler.rest) else {
        return Err(damaged("does not end with one value"));
    };
    let mut budget = MIN_OUTPUT_BUDGET.max(MAX_GROWTH * payload.len());
    unpickler.emit(root, 0, &mut budget, sink)
}

impl<'a> Unpickler<'a> {
    fn bytes(&mut self, count: u64) -> Decoded<&'a [u8]> {
        (self.rest.split_off(..count as usize)).ok_or_else(|| damaged("is cut short"))
    }

    /// Reads a little-endian integer of `width` bytes.
    fn unsigned(&mut self, width: u64) -> Decoded<u64> {
        let bytes = self.bytes(width)?.iter().rev();
        Ok(bytes.fold(0, |sum, byte| (sum << 8) | u64::from(*byte)))
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn sized_bytes(&mut self, width: u64) -> Decoded<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.bytes(count)
    }

    /// Pops `count` values, or with `None` all values since the last mark.
    fn pop(&mut self, count: Option<usize>) -> Decoded<Vec<usize>> {
        let first = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(first.ok_or_else(out_of_order)?))
    }

    /// Pops values as [`Self::pop`] does, and adds them to the container below them.
    fn extend_top(&mut self, container: Container, count: Option<usize>) -> Decoded {
        let more = self.pop(count)?;
        let is_whole = container == Container::Array || more.len() % 2 == 0;
        match self.stack.last().map(|&top| &mut self.nodes[top]) {
            Some(Node::Container(kind, items)) if *kind == container && is_whole => {
                items.extend(more)
            }
            _ => return Err(out_of_order()),
        }
        Ok(())
    }

    fn memoize(&mut self, number: u64) -> Decoded {
        let top = self.stack.last().ok_or_else(out_of_order)?;
        self.memo.insert(number, *top);
        Ok(())
    }

    /// Runs one opcode. Returns `false` after the last. Tuples and sets become arrays.
    fn step(&mut self) -> Decoded<bool> {
        let opcode = self.bytes(1)?[0];
        let width = match opcode {
            op::BININT1
            | op::BINGET
            | op::BINPUT
            | op::SHORT_BINBYTES
            | op::PROTO
            | op::LONG1
            | op::SHORT_BINUNICODE => 1,
            op::BININT2 => 2,
            op::BINFLOAT | op::BINUNICODE8 | op::BINBYTES8 | op::FRAME | op::BYTEARRAY8 => 8,
            _ => 4,
        };
        let node = match opcode {
            op::NONE => Node::Null,
            op::NEWTRUE | op::NEWFALSE => Node::Bool(opcode == op::NEWTRUE),
            op::BININT1 | op::BININT2 => Node::Unsigned(self.unsigned(width)?),
            op::BININT => Node::Signed(self.bytes(width)?),
            op::LONG1 | op::LONG4 => Node::Signed(self.sized_bytes(width)?),
            op::BINFLOAT => Node::Float(f64::from_bits(self.unsigned(width)?.swap_bytes())),
            op::BINUNICODE | op::SHORT_BINUNICODE | op::BINUNICODE8 => {
                Node::Text(self.sized_bytes(width)?)
            }
            op::BINBYTES | op::SHORT_BINBYTES | op::BINBYTES8 | op::BYTEARRAY8 => {
                Node::Bytes(self.sized_bytes(width)?)
            }
            op::EMPTY_LIST | op::EMPTY_TUPLE | op::EMPTY_SET => {
                Node::Container(Container::Array, Vec::new())
            }
            op::EMPTY_DICT => Node::Container(Container::Object, Vec::new()),
            op::TUPLE | op::FROZENSET => Node::Container(Container::Array, self.pop(None)?),
            op::TUPLE1..=op::TUPLE3 => Node::Container(
                Container::Array,
                self.pop(Some((opcode - op::TUPLE1 + 1).into()))?,
            ),
            op::STOP => return Ok(false),
            _ => return self.run_other_opcode(opcode, width).map(|()| true),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(true)
    }

    /// Runs an opcode that creates no new value.
    fn run_other_opcode(&mut self, opcode: u8, width: u64) -> Decoded {
        match opcode {
            op::PROTO | op::FRAME => drop(self.bytes(width)?),
            op::MARK => self.marks.push(self.stack.len()),
            op::APPEND => self.extend_top(Container::Array, Some(1))?,
            op::APPENDS | op::ADDITEMS => self.extend_top(Container::Array, None)?,
            op::SETITEM => self.extend_top(Container::Object, Some(2))?,
            op::SETITEMS => self.extend_top(Container::Object, None)?,
            op::MEMOIZE => self.memoize(self.memo.len() as u64)?,
            op::BINPUT | op::LONG_BINPUT => self.unsigned(width).and_then(|n| self.memoize(n))?,
            op::BINGET | op::LONG_BINGET => {
                let number = self.unsigned(width)?;
                let node = self.memo.get(&number).ok_or_else(out_of_order)?;
                self.stack.push(*node);
            }
            op::GLOBAL
            | op::INST
            | op::PERSID
            | op::BINPERSID
            | op::EXT1
            | op::EXT2
            | op::EXT4
            | op::STACK_GLOBAL
            | op::NEXT_BUFFER => {
                return Err(unsupported("names Python code, which zwerm never runs"));
            }
            op::POP
            | op::POP_MARK
            | op::DUP
            | op::FLOAT
            | op::INT
            | op::LONG
            | op::STRING
            | op::BINSTRING
            | op::SHORT_BINSTRING
            | op::UNICODE
            | op::DICT
            | op::GET
            | op::LIST
            | op::PUT => {
                return Err(unsupported("has a form that zwerm does not decode"));
            }
            _ => return Err(damaged(&format!("has no opcode {opcode:#04x} there"))),
        }
        Ok(())
    }

    /// Sends a node and its children to `sink`, and subtracts their size from `budget`.
    fn emit(&self, node: usize, depth: usize, budget: &mut usize, sink: &mut impl Sink) -> Decoded {
        let node = &self.nodes[node];
        let cost = match node {
            Node::Text(bytes) | Node::Bytes(bytes) | Node::Signed(bytes) => 1 + bytes.len(),
            _ => 1,
        };
        *budget =
            (budget.checked_sub(cost)).ok_or_else(|| unsupported("repeats itself too often"))?;
        match node {
            Node::Null => sink.scalar(Scalar::Null),
            Node::Bool(value) => sink.scalar(Scalar::Bool(*value)),
            Node::Unsigned(value) => sink.scalar(Scalar::Int(value.cast_signed())),
            Node::Signed(bytes) if bytes.len() > MAX_DIGITS / 2 => {
                return Err(unsupported(&format!(
                    "has an integer of over {MAX_DIGITS} digits"
                )));
            }
            Node::Signed(bytes) => {
                sink.scalar(Scalar::BigInt(&BigInt::from_signed_bytes_le(bytes)))
            }
            Node::Float(value) => sink.scalar(Scalar::Float(*value)),
            Node::Text(text) if !is_text(text) => {
                return Err(damaged("has text that is not UTF-8"));
            }
            Node::Text(text) => sink.scalar(Scalar::Text(text)),
            Node::Bytes(bytes) => sink.scalar(Scalar::Bytes(bytes)),
            Node::Container(..) if depth == MAX_DEPTH => {
                return Err(unsupported(&format!("is nested over {MAX_DEPTH} deep")));
            }
            Node::Container(container, items) => {
                let mut keys = items.iter().step_by(2).map(|&key| &self.nodes[key]);
                if *container == Container::Object
                    && keys.any(|key| matches!(key, Node::Container(..)))
                {
                    return Err(unsupported("has a tuple for a key"));
                }
                sink.open(*container);
                for &item in items {
                    self.emit(item, depth + 1, budget, sink)?;
                }
                sink.close(*container);
            }
        }
        Ok(())
    }
}

/// Whether `bytes` are UTF-8, allowing for surrogates.
fn is_text(mut bytes: &[u8]) -> bool {
    while let Err(error) = simdutf8::compat::from_utf8(bytes) {
        match &bytes[error.valid_up_to()..] {
            [0xed, 0xa0..=0xbf, 0x80..=0xbf, rest @ ..] => bytes = rest,
            _ => return false,
        }
    }
    true
}

//! Reading a pickle's data. Nothing that it names is ever looked up or called.

use std::collections::HashMap;

use num_bigint::BigInt;

use super::{Atom, MAX_DEPTH, MAX_DIGITS, Nest, Sink};

/// A pickle may repeat what it has remembered, up to this many bytes or times its own size.
const GROWTH: (usize, usize) = (64 << 20, 16);

pub enum Undecodable {
    Damaged(String),
    /// It may be sound, and has no form in JSON.
    Foreign(String),
}

type Decoded<T = ()> = Result<T, Undecodable>;

enum Node<'a> {
    Null,
    Bool(bool),
    /// Two's complement, with the lowest byte first.
    Signed(&'a [u8]),
    Unsigned(u64),
    Float(f64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Nest(Nest, Vec<usize>),
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: HashMap<u64, usize>,
}

fn damaged(cause: &str) -> Undecodable {
    Undecodable::Damaged(format!("its pickle {cause}"))
}

fn foreign(what: &str) -> Undecodable {
    Undecodable::Foreign(format!("its pickle {what}"))
}

fn disordered() -> Undecodable {
    damaged("has its parts out of order")
}

pub fn decode(payload: &[u8], sink: &mut impl Sink) -> Decoded {
    let mut machine = Machine {
        rest: payload,
        ..Machine::default()
    };
    while machine.step()? {}
    let (&[root], []) = (&machine.stack[..], machine.rest) else {
        return Err(damaged("does not end with one value"));
    };
    let mut budget = GROWTH.0.max(GROWTH.1 * payload.len());
    machine.tell(root, 0, &mut budget, sink)
}

impl<'a> Machine<'a> {
    fn bytes(&mut self, count: u64) -> Decoded<&'a [u8]> {
        (self.rest.split_off(..count as usize)).ok_or_else(|| damaged("is cut short"))
    }

    fn unsigned(&mut self, width: u64) -> Decoded<u64> {
        let bytes = self.bytes(width)?.iter().rev();
        Ok(bytes.fold(0, |sum, byte| (sum << 8) | u64::from(*byte)))
    }

    fn counted(&mut self, width: u64) -> Decoded<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.bytes(count)
    }

    /// That many from the stack, or all since the last mark.
    fn pop(&mut self, count: Option<usize>) -> Decoded<Vec<usize>> {
        let first = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        Ok(self.stack.split_off(first.ok_or_else(disordered)?))
    }

    fn add(&mut self, nest: Nest, count: Option<usize>) -> Decoded {
        let more = self.pop(count)?;
        let is_whole = nest == Nest::Array || more.len() % 2 == 0;
        match self.stack.last().map(|&top| &mut self.nodes[top]) {
            Some(Node::Nest(own, items)) if *own == nest && is_whole => items.extend(more),
            _ => return Err(disordered()),
        }
        Ok(())
    }

    fn remember(&mut self, number: u64) -> Decoded {
        let top = self.stack.last().ok_or_else(disordered)?;
        self.memo.insert(number, *top);
        Ok(())
    }

    /// It is false after the last. Tuples and sets become arrays.
    fn step(&mut self) -> Decoded<bool> {
        let opcode = self.bytes(1)?[0];
        let width = match opcode {
            b'K' | b'h' | b'q' | b'C' | 0x80 | 0x8a | 0x8c => 1,
            b'M' => 2,
            b'G' | 0x8d | 0x8e | 0x95 | 0x96 => 8,
            _ => 4,
        };
        let node = match opcode {
            b'N' => Node::Null,
            0x88 | 0x89 => Node::Bool(opcode == 0x88),
            b'K' | b'M' => Node::Unsigned(self.unsigned(width)?),
            b'J' => Node::Signed(self.bytes(width)?),
            0x8a | 0x8b => Node::Signed(self.counted(width)?),
            b'G' => Node::Float(f64::from_bits(self.unsigned(width)?.swap_bytes())),
            b'X' | 0x8c | 0x8d => Node::Text(self.counted(width)?),
            b'B' | b'C' | 0x8e | 0x96 => Node::Bytes(self.counted(width)?),
            b']' | b')' | 0x8f => Node::Nest(Nest::Array, Vec::new()),
            b'}' => Node::Nest(Nest::Object, Vec::new()),
            b't' | 0x91 => Node::Nest(Nest::Array, self.pop(None)?),
            0x85..=0x87 => Node::Nest(Nest::Array, self.pop(Some((opcode - 0x84).into()))?),
            b'.' => return Ok(false),
            _ => return self.arrange(opcode, width).map(|()| true),
        };
        self.stack.push(self.nodes.len());
        self.nodes.push(node);
        Ok(true)
    }

    /// The opcodes that make no new value.
    fn arrange(&mut self, opcode: u8, width: u64) -> Decoded {
        match opcode {
            0x80 | 0x95 => drop(self.bytes(width)?),
            b'(' => self.marks.push(self.stack.len()),
            b'a' => self.add(Nest::Array, Some(1))?,
            b'e' | 0x90 => self.add(Nest::Array, None)?,
            b's' => self.add(Nest::Object, Some(2))?,
            b'u' => self.add(Nest::Object, None)?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'q' | b'r' => self.unsigned(width).and_then(|n| self.remember(n))?,
            b'h' | b'j' => {
                let number = self.unsigned(width)?;
                let node = self.memo.get(&number).ok_or_else(disordered)?;
                self.stack.push(*node);
            }
            b'c' | b'i' | b'P' | b'Q' | 0x82..=0x84 | 0x93 | 0x97 => {
                return Err(foreign("names Python code, which zwerm never runs"));
            }
            b'0' | b'1' | b'2' | b'F' | b'I' | b'L' | b'S'..=b'V' | b'd' | b'g' | b'l' | b'p' => {
                return Err(foreign("has a form that zwerm does not decode"));
            }
            _ => return Err(damaged(&format!("has no opcode {opcode:#04x} there"))),
        }
        Ok(())
    }

    fn tell(&self, node: usize, depth: usize, budget: &mut usize, sink: &mut impl Sink) -> Decoded {
        let node = &self.nodes[node];
        let cost = match node {
            Node::Text(bytes) | Node::Bytes(bytes) | Node::Signed(bytes) => 1 + bytes.len(),
            _ => 1,
        };
        *budget = (budget.checked_sub(cost)).ok_or_else(|| foreign("repeats itself too often"))?;
        match node {
            Node::Null => sink.atom(Atom::Null),
            Node::Bool(value) => sink.atom(Atom::Bool(*value)),
            Node::Unsigned(value) => sink.atom(Atom::Int(value.cast_signed())),
            Node::Signed(bytes) if bytes.len() > MAX_DIGITS / 2 => {
                return Err(foreign(&format!(
                    "has an integer of over {MAX_DIGITS} digits"
                )));
            }
            Node::Signed(bytes) => sink.atom(Atom::Big(&BigInt::from_signed_bytes_le(bytes))),
            Node::Float(value) => sink.atom(Atom::Float(*value)),
            Node::Text(text) if !is_text(text) => {
                return Err(damaged("has text that is not UTF-8"));
            }
            Node::Text(text) => sink.atom(Atom::Text(text)),
            Node::Bytes(bytes) => sink.atom(Atom::Bytes(bytes)),
            Node::Nest(..) if depth == MAX_DEPTH => {
                return Err(foreign(&format!("is nested over {MAX_DEPTH} deep")));
            }
            Node::Nest(nest, items) => {
                let mut keys = items.iter().step_by(2).map(|&key| &self.nodes[key]);
                if *nest == Nest::Object && keys.any(|key| matches!(key, Node::Nest(..))) {
                    return Err(foreign("has a tuple for a key"));
                }
                sink.open(*nest);
                for &item in items {
                    self.tell(item, depth + 1, budget, sink)?;
                }
                sink.close(*nest);
            }
        }
        Ok(())
    }
}

/// UTF-8, in which surrogates may stand.
fn is_text(mut bytes: &[u8]) -> bool {
    while let Err(error) = simdutf8::compat::from_utf8(bytes) {
        match &bytes[error.valid_up_to()..] {
            [0xed, 0xa0..=0xbf, 0x80..=0xbf, rest @ ..] => bytes = rest,
            _ => return false,
        }
    }
    true
}

//! Writing a value as a pickle of protocol 3, which every Python 3 loads.

use num_bigint::BigInt;

use super::{Atom, Nest, Sink};

pub struct Pickle<'a>(&'a mut Vec<u8>);

impl<'a> Pickle<'a> {
    /// Adds one pickle, of what `fill` tells it.
    pub fn write<T>(out: &'a mut Vec<u8>, fill: impl FnOnce(&mut Self) -> T) -> T {
        out.extend_from_slice(&[0x80, 3]);
        let mut pickle = Self(out);
        let result = fill(&mut pickle);
        pickle.0.push(b'.');
        result
    }

    fn put(&mut self, opcode: u8, operand: &[u8]) {
        self.0.push(opcode);
        self.0.extend_from_slice(operand);
    }

    fn counted(&mut self, opcode: u8, bytes: &[u8]) {
        self.put(opcode, &(bytes.len() as u32).to_le_bytes());
        self.0.extend_from_slice(bytes);
    }
}

impl Sink for Pickle<'_> {
    #[inline(always)]
    fn atom(&mut self, atom: Atom) {
        match atom {
            Atom::Null => self.0.push(b'N'),
            Atom::Bool(value) => self.0.push(if value { 0x88 } else { 0x89 }),
            Atom::Int(value @ 0..0x100) => self.put(b'K', &[value as u8]),
            Atom::Int(value @ 0..0x1_0000) => self.put(b'M', &(value as u16).to_le_bytes()),
            Atom::Int(value) => match i32::try_from(value) {
                Ok(value) => self.put(b'J', &value.to_le_bytes()),
                Err(_) => self.counted(0x8b, &value.to_le_bytes()),
            },
            Atom::Big(value) => self.counted(0x8b, &BigInt::to_signed_bytes_le(value)),
            Atom::Float(value) => self.put(b'G', &value.to_be_bytes()),
            Atom::Text(text) => self.counted(b'X', text),
            Atom::Bytes(bytes) => self.counted(b'B', bytes),
        }
    }

    fn open(&mut self, nest: Nest) {
        self.put(if nest == Nest::Array { b']' } else { b'}' }, b"(");
    }

    fn close(&mut self, nest: Nest) {
        self.0.push(if nest == Nest::Array { b'e' } else { b'u' });
    }
}

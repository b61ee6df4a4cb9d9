//! Writes a value as a pickle of protocol 3, which every Python 3 can load.

use num_bigint::BigInt;

use super::opcodes as op;
use super::{Container, Scalar, Sink};

const PROTOCOL: u8 = 3;

pub struct PickleWriter<'a>(&'a mut Vec<u8>);

impl<'a> PickleWriter<'a> {
    /// Appends one pickle to `out`. `fill` sends it the value.
    pub fn write<T>(out: &'a mut Vec<u8>, fill: impl FnOnce(&mut Self) -> T) -> T {
        out.extend_from_slice(&[op::PROTO, PROTOCOL]);
        let mut pickle = Self(out);
        let result = fill(&mut pickle);
        pickle.0.push(op::STOP);
        result
    }

    fn write_op(&mut self, opcode: u8, operand: &[u8]) {
        self.0.push(opcode);
        self.0.extend_from_slice(operand);
    }

    /// Writes an opcode whose operand is a u32 length and then that many bytes.
    fn write_sized(&mut self, opcode: u8, bytes: &[u8]) {
        self.write_op(opcode, &(bytes.len() as u32).to_le_bytes());
        self.0.extend_from_slice(bytes);
    }
}

impl Sink for PickleWriter<'_> {
    #[inline(always)]
    fn scalar(&mut self, scalar: Scalar) {
        match scalar {
            Scalar::Null => self.0.push(op::NONE),
            Scalar::Bool(value) => self.0.push(if value { op::NEWTRUE } else { op::NEWFALSE }),
            Scalar::Int(value @ 0..0x100) => self.write_op(op::BININT1, &[value as u8]),
            Scalar::Int(value @ 0..0x1_0000) => {
                self.write_op(op::BININT2, &(value as u16).to_le_bytes())
            }
            Scalar::Int(value) => match i32::try_from(value) {
                Ok(value) => self.write_op(op::BININT, &value.to_le_bytes()),
                Err(_) => self.write_sized(op::LONG4, &value.to_le_bytes()),
            },
            Scalar::BigInt(value) => {
                self.write_sized(op::LONG4, &BigInt::to_signed_bytes_le(value))
            }
            Scalar::Float(value) => self.write_op(op::BINFLOAT, &value.to_be_bytes()),
            Scalar::Text(text) => self.write_sized(op::BINUNICODE, text),
            Scalar::Bytes(bytes) => self.write_sized(op::BINBYTES, bytes),
        }
    }

    fn open(&mut self, container: Container) {
        self.write_op(
            if container == Container::Array {
                op::EMPTY_LIST
            } else {
                op::EMPTY_DICT
            },
            &[op::MARK],
        );
    }

    fn close(&mut self, container: Container) {
        self.0.push(if container == Container::Array {
            op::APPENDS
        } else {
            op::SETITEMS
        });
    }
}

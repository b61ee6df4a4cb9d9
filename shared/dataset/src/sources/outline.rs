//! The shape of a file's first JSON object, by which records are told from metadata and wrappers.

use std::collections::BTreeSet;

use crate::value::{Atom, Nest, Sink, TRAILING_TEXT, parse};

#[derive(Default)]
pub struct Outline {
    pub keys: BTreeSet<String>,
    /// The key whose list has the most objects, and how many.
    pub longest_list: (usize, String),
    /// Its first value is an object that starts with the key "0", a row's number.
    pub is_by_column: bool,
    /// Nothing follows the object.
    pub is_alone: bool,
}

#[derive(Default)]
struct Outliner {
    outline: Outline,
    open: Vec<Nest>,
    is_at_value: bool,
    atoms: usize,
    /// The present key's objects so far, and the key.
    list: (usize, String),
}

impl Outline {
    /// `sample` is the start of a file, or with `is_whole` all of it.
    pub fn of(sample: &[u8], is_whole: bool) -> Option<Self> {
        let text = sample.utf8_chunks().next()?.valid();
        text.trim_start().starts_with('{').then_some(())?;
        let mut outliner = Outliner::default();
        let is_alone = match parse(text, &[], &mut outliner) {
            Ok(()) => true,
            Err(flaw) if flaw.cause == TRAILING_TEXT => false,
            // The object goes on beyond the sample.
            Err(flaw) if !is_whole && !text[flaw.at..].contains('\n') => true,
            Err(_) => return None,
        };
        Some(Self {
            is_alone,
            ..outliner.outline
        })
    }
}

impl Sink for Outliner {
    fn atom(&mut self, atom: Atom) {
        self.atoms += 1;
        if self.atoms == 2 && self.open == [Nest::Object, Nest::Object] {
            self.outline.is_by_column = matches!(atom, Atom::Text(b"0"));
        }
        if self.open.len() != 1 {
            return;
        }
        if let (false, Atom::Text(key)) = (self.is_at_value, atom) {
            self.list = (0, String::from_utf8_lossy(key).into_owned());
            self.outline.keys.insert(self.list.1.clone());
        }
        self.is_at_value = !self.is_at_value;
    }

    fn open(&mut self, nest: Nest) {
        self.open.push(nest);
        self.is_at_value = false;
        if self.open == [Nest::Object, Nest::Array, Nest::Object] {
            self.list.0 += 1;
            if self.list.0 > self.outline.longest_list.0 {
                self.outline.longest_list.clone_from(&self.list);
            }
        }
    }

    fn close(&mut self, _: Nest) {
        self.open.pop();
    }
}

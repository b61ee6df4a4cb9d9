//! Summarizes the first JSON object of a file, to tell a record from metadata or from a wrapper
//! around the records.

use std::collections::BTreeSet;
use std::path::Path;

use crate::error::{Result, failed};
use crate::value::{Container, Scalar, Sink, TRAILING_TEXT, parse_json};

#[derive(Default)]
pub struct Outline {
    pub keys: BTreeSet<String>,
    /// The most objects in any top-level list, and that list's key.
    pub longest_list: (usize, String),
    /// Whether the first value is an object whose first key is "0", as pandas writes by default.
    pub is_column_oriented: bool,
    /// Whether the object is all that the file holds.
    pub is_alone: bool,
}

/// The sink that builds an [`Outline`].
#[derive(Default)]
struct Outliner {
    outline: Outline,
    open: Vec<Container>,
    is_at_value: bool,
    scalars_seen: usize,
    /// The number of objects so far in the current key's list, and that key.
    current_list: (usize, String),
}

impl Outline {
    /// Outlines `sample`, which is the start of a file, or all of it if `is_whole`. Returns `None`
    /// unless it starts with a JSON object.
    pub fn of(sample: &[u8], is_whole: bool) -> Option<Self> {
        let text = sample.utf8_chunks().next()?.valid();
        text.trim_start().starts_with('{').then_some(())?;
        let mut outliner = Outliner::default();
        let is_alone = match parse_json(text, &mut outliner) {
            Ok(()) => true,
            Err(error) if error.cause == TRAILING_TEXT => false,
            // The object goes on beyond the sample.
            Err(error) if !is_whole && !text[error.at..].contains('\n') => true,
            Err(_) => return None,
        };
        Some(Self {
            is_alone,
            ..outliner.outline
        })
    }
}

impl Sink for Outliner {
    fn scalar(&mut self, scalar: Scalar) {
        self.scalars_seen += 1;
        if self.scalars_seen == 2 && self.open == [Container::Object, Container::Object] {
            self.outline.is_column_oriented = matches!(scalar, Scalar::Text(b"0"));
        }
        if self.open.len() != 1 {
            return;
        }
        if let (false, Scalar::Text(key)) = (self.is_at_value, scalar) {
            self.current_list = (0, String::from_utf8_lossy(key).into_owned());
            self.outline.keys.insert(self.current_list.1.clone());
        }
        self.is_at_value = !self.is_at_value;
    }

    fn open(&mut self, container: Container) {
        self.open.push(container);
        self.is_at_value = false;
        if self.open == [Container::Object, Container::Array, Container::Object] {
            self.current_list.0 += 1;
            if self.current_list.0 > self.outline.longest_list.0 {
                self.outline.longest_list.clone_from(&self.current_list);
            }
        }
    }

    fn close(&mut self, _: Container) {
        self.open.pop();
    }
}

/// An object with a longer list of objects is taken for a wrapper, even among other files.
const LONGEST_LIST_IN_A_RECORD: usize = 256;

/// Refuses a file that is one JSON object, if the object seems to contain the records and not to be
/// one. `sample` and `is_whole` are as for [`Outline::of`].
pub fn refuse_wrapper(
    name: &Path,
    sample: &[u8],
    is_whole: bool,
    is_only_source: bool,
) -> Result<()> {
    let Some(outline) = Outline::of(sample, is_whole).filter(|outline| outline.is_alone) else {
        return Ok(());
    };
    let (objects, key) = outline.longest_list;
    let name = name.display();
    if objects
        > if is_only_source {
            1
        } else {
            LONGEST_LIST_IN_A_RECORD
        }
    {
        let text = format!("{name} is one JSON object, with a list of objects under \"{key}\"");
        return Err(failed(text).hint(format!(
            "--field {key} takes those as the records, and --format json the whole object"
        )));
    } else if is_only_source && outline.is_column_oriented {
        let text = format!("{name} is one JSON object of columns, as pandas writes by default");
        return Err(failed(text).hint(
            "save it with orient=\"records\"; --format json takes the whole object as one record",
        ));
    }
    Ok(())
}

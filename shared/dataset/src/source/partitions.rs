//! Hive-style partition columns: a folder named `lang=en` adds that column to the records of the
//! files in it.

use std::path::Path;

use percent_encoding::percent_decode_str;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, PartialEq)]
pub struct Partition {
    pub name: String,
    pub value: Option<String>,
}

impl Partition {
    /// Parses a folder's name as `name=value`.
    pub fn of_folder(folder: &Path) -> Option<Self> {
        let (name, value) = folder.file_name()?.to_str()?.split_once('=')?;
        let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
        let is_plain = |c: char| c.is_alphanumeric() || "_-.% ".contains(c);
        (!name.is_empty() && name.chars().all(is_plain)).then_some(())?;
        Some(Self {
            name: decode(name)?,
            value: Some(decode(value)?).filter(|value| value != NULL),
        })
    }

    /// Collects the partitions from the folders between `root` and `file`, and from the unbroken
    /// chain of partition folders that ends in `root`. If two have the same name, the inner one
    /// wins.
    pub fn of_file(file: &Path, root: &Path) -> Vec<Self> {
        let below = (file.ancestors().skip(1)).take_while(|folder| *folder != root);
        let above = root.ancestors().map_while(Self::of_folder);
        let mut found = Vec::<Self>::new();
        for partition in below.filter_map(Self::of_folder).chain(above) {
            if found.iter().all(|inner| inner.name != partition.name) {
                found.insert(0, partition);
            }
        }
        found
    }
}

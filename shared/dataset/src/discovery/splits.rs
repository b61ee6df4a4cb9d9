//! Infers which split (train, validation, test) a file belongs to, by the naming rules of Hugging
//! Face's `datasets`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use zwerm_core::cluster::list;

use super::lower_name;
use crate::error::{Result, usage_error};

/// The `--split` that takes every file.
pub const ALL: &str = "all";
/// Each row lists the synonyms of one split.
const KEYWORDS: [&[&str]; 3] = [
    &["train", "training"],
    &["validation", "valid", "val", "dev"],
    &["test", "testing", "eval", "evaluation"],
];
/// `save_to_disk` writes this beside a folder for each split.
const DATASET_DICT: &str = "dataset_dict.json";

pub struct Split {
    pub name: String,
    /// The folder that holds the file or folder which names the split.
    home: PathBuf,
}

/// The row of [`KEYWORDS`] that has `name`.
fn synonym_group(name: &str) -> Option<usize> {
    KEYWORDS.iter().position(|words| words.contains(&name))
}

/// Finds a split's keyword among the words of a name. The word may end in `set` or `data`, as in
/// `testset`.
fn keyword_in(name: &str) -> Option<&str> {
    let words = name.split(|c: char| !c.is_alphabetic());
    let mut stems = words.map(|word| word.trim_end_matches("set").trim_end_matches("data"));
    stems.find(|stem| synonym_group(stem).is_some())
}

/// Returns the split, if the folder's whole name is that of a split.
pub fn of_folder(folder: &Path) -> Option<String> {
    let name = lower_name(folder);
    let is_split = synonym_group(&name).is_some() || folder.with_file_name(DATASET_DICT).is_file();
    (name.strip_prefix("split=").or(is_split.then_some(&name))).map(str::to_owned)
}

/// Reads the split from a shard's name: `train_sft` from `train_sft-00000-of-00003.parquet`. A name
/// without a keyword counts only in a folder named `data`.
fn of_shard(file: &Path) -> Option<String> {
    let name = lower_name(file);
    let (prefix, number) = name.rsplit_once("-of-")?.0.rsplit_once('-')?;
    let is_split = file.parent().is_some_and(|folder| folder.ends_with("data"))
        || prefix
            .split_once('_')
            .is_some_and(|(first, _)| synonym_group(first).is_some());
    (is_split && number.parse::<u64>().is_ok()).then(|| prefix.to_owned())
}

impl Split {
    /// Infers a file's split from its name and from the folders between it and `root`.
    pub fn of(file: &Path, root: &Path) -> Option<Self> {
        let names = || file.ancestors().take_while(|path| *path != root);
        let by_keyword = |path| Some((path, keyword_in(&lower_name(path))?.to_owned()));
        let (path, name) = (names()
            .skip(1)
            .find_map(|path| Some((path, of_folder(path)?))))
        .or_else(|| Some((file, of_shard(file)?)))
        .or_else(|| names().find_map(by_keyword))?;
        let home = path.parent()?.to_owned();
        Some(Self { name, home })
    }

    /// Whether this is the `wanted` split, or a synonym of it.
    pub fn is(&self, wanted: &str) -> bool {
        self.name == wanted
            || synonym_group(wanted).is_some_and(|wanted| synonym_group(&self.name) == Some(wanted))
    }
}

/// Refuses a folder with several subsets, such as `en/train.csv` and `fr/train.csv`: they are often
/// versions of the same records.
pub fn check_one_subset(files: &[PathBuf], root: &Path) -> Result<()> {
    let subset = |file: &PathBuf| {
        let home = Split::of(file, root)?.home;
        let mut folders = home.ancestors().take_while(|folder| *folder != root);
        let name = |folder: &Path| lower_name(folder);
        let subset = folders.find(|f| name(f) != "data" && !name(f).contains('='))?;
        Some(subset.strip_prefix(root).ok()?.display().to_string())
    };
    let subsets: BTreeSet<_> = files.iter().filter_map(subset).collect();
    if subsets.len() > 1 {
        let text = format!("{} has several subsets: {}", root.display(), list(subsets));
        return Err(usage_error(text).hint("name the folder of each that you want"));
    }
    Ok(())
}

/// Keeps only the files of the `wanted` split, and returns the other splits' names. If none is
/// wanted, fails unless all files are of one split. Errors name `shown`.
pub fn choose(
    files: &mut Vec<PathBuf>,
    root: &Path,
    wanted: Option<&str>,
    shown: &Path,
) -> Result<BTreeSet<String>> {
    let splits: Vec<_> = files.iter().map(|file| Split::of(file, root)).collect();
    // Files that name no split are taken for training data, unless others are named as that.
    let has_train = splits.iter().flatten().any(|split| split.is("train"));
    let unnamed = if has_train { "unnamed" } else { "train" };
    let name_of = |split: &Option<Split>| split.as_ref().map_or(unnamed, |s| &s.name).to_owned();
    let mut names: BTreeSet<_> = splits.iter().map(name_of).collect();
    let hint = format!("choose one with --split NAME, or take every file with --split {ALL}");
    let shown = shown.display();
    let listed = list(&names);
    let chosen = match wanted {
        Some(ALL) => return Ok(BTreeSet::new()),
        None if names.len() < 2 => return Ok(BTreeSet::new()),
        None => return Err(usage_error(format!("{shown} has the splits {listed}")).hint(hint)),
        Some(wanted) => {
            let synonym = || {
                names.iter().find(|n| {
                    synonym_group(n).is_some() && synonym_group(n) == synonym_group(wanted)
                })
            };
            let missing =
                || usage_error(format!("{shown} has no split \"{wanted}\", only {listed}"));
            (names.get(wanted).or_else(synonym).cloned()).ok_or_else(|| missing().hint(hint))?
        }
    };
    let mut is_chosen = splits.iter().map(|split| name_of(split) == chosen);
    files.retain(|_| is_chosen.next() == Some(true));
    names.remove(&chosen);
    Ok(names)
}

//! Which split a file belongs to, by the names that Hugging Face's `datasets` goes by.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use zwerm_core::cluster::list;

use super::lower_name;
use crate::{Result, wrong};

/// The `--split` that takes every file.
pub const ALL: &str = "all";
/// Each row names one kind of split.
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

fn kind(name: &str) -> Option<usize> {
    KEYWORDS.iter().position(|words| words.contains(&name))
}

/// A word may run on into `set` or `data`, as in `testset` and `trainData`.
fn keyword_in(name: &str) -> Option<&str> {
    let words = name.split(|c: char| !c.is_alphabetic());
    let mut stems = words.map(|word| word.trim_end_matches("set").trim_end_matches("data"));
    stems.find(|stem| kind(stem).is_some())
}

/// For a folder that is named as a split, and nothing else.
pub fn of_folder(folder: &Path) -> Option<String> {
    let name = lower_name(folder);
    let is_split = kind(&name).is_some() || folder.with_file_name(DATASET_DICT).is_file();
    (name.strip_prefix("split=").or(is_split.then_some(&name))).map(str::to_owned)
}

/// `train_sft-00000-of-00003.parquet` is of `train_sft`. Other names count only in `data`.
fn of_shard(file: &Path) -> Option<String> {
    let name = lower_name(file);
    let (prefix, number) = name.rsplit_once("-of-")?.0.rsplit_once('-')?;
    let is_split = file.parent().is_some_and(|folder| folder.ends_with("data"))
        || prefix
            .split_once('_')
            .is_some_and(|(first, _)| kind(first).is_some());
    (is_split && number.parse::<u64>().is_ok()).then(|| prefix.to_owned())
}

impl Split {
    /// Only the names below `root` count.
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

    pub fn is(&self, wanted: &str) -> bool {
        self.name == wanted || kind(wanted).is_some_and(|wanted| kind(&self.name) == Some(wanted))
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
        return Err(wrong(text).hint("name the folder of each that you want"));
    }
    Ok(())
}

/// Keeps the files of the `wanted` split, and returns the other splits' names. Without one, the
/// files must all be of one split. `shown` names the files in an error.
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
    let own = |split: &Option<Split>| split.as_ref().map_or(unnamed, |s| &s.name).to_owned();
    let mut names: BTreeSet<_> = splits.iter().map(own).collect();
    let hint = format!("choose one with --split NAME, or take every file with --split {ALL}");
    let (shown, listed) = (shown.display(), list(&names));
    let chosen = match wanted {
        Some(ALL) => return Ok(BTreeSet::new()),
        None if names.len() < 2 => return Ok(BTreeSet::new()),
        None => return Err(wrong(format!("{shown} has the splits {listed}")).hint(hint)),
        Some(wanted) => {
            let synonym = || {
                names
                    .iter()
                    .find(|n| kind(n).is_some() && kind(n) == kind(wanted))
            };
            let missing = || wrong(format!("{shown} has no split \"{wanted}\", only {listed}"));
            (names.get(wanted).or_else(synonym).cloned()).ok_or_else(|| missing().hint(hint))?
        }
    };
    let mut is_chosen = splits.iter().map(|split| own(split) == chosen);
    files.retain(|_| is_chosen.next() == Some(true));
    names.remove(&chosen);
    Ok(names)
}

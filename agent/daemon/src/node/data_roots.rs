//! The folders under which commands may read and write files.
//!
//! A path from a command goes through `DataRoots::resolve`, which refuses any path that leads
//! outside them.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use zwerm_core::cluster::{NodeName, list};
use zwerm_proto::{Failure, FailureKind};

#[derive(Clone)]
pub struct DataRoots {
    /// The roots, with symbolic links resolved. There is at least one.
    roots: Vec<PathBuf>,
}

impl DataRoots {
    /// Resolves the configured roots. With none, the root is `data` in the state folder.
    pub fn new(configured: &[PathBuf], state: &Path) -> Result<Self> {
        let default = [state.join("data")];
        if configured.is_empty() {
            std::fs::create_dir_all(&default[0])?;
        }
        let real = |root: &PathBuf| {
            root.canonicalize()
                .with_context(|| format!("data.roots: cannot use {}", root.display()))
        };
        let roots = if configured.is_empty() {
            &default
        } else {
            configured
        };
        Ok(Self {
            roots: roots.iter().map(real).collect::<Result<_>>()?,
        })
    }

    /// Resolves a path from a command, and fails unless it is under a root. A relative path starts
    /// at the first root, and `{node}` stands for the node's name. The file need not exist.
    pub fn resolve(&self, given: &str, node: &NodeName) -> Result<PathBuf, Failure> {
        self.confine(
            &self.roots[0].join(given.replace("{node}", node.as_str())),
            node,
        )
    }

    pub fn all(&self) -> &[PathBuf] {
        &self.roots
    }

    /// The path as a command would give it: relative to the first root, if it is under that.
    pub fn shorten(&self, path: &Path) -> String {
        let short = path
            .strip_prefix(&self.roots[0])
            .ok()
            .filter(|short| *short != Path::new(""));
        short.unwrap_or(path).display().to_string()
    }

    /// As `resolve`, for an absolute path in which `{node}` is not replaced.
    pub fn confine(&self, path: &Path, node: &NodeName) -> Result<PathBuf, Failure> {
        let real = path.ancestors().find_map(|ancestor| {
            let rest = path.strip_prefix(ancestor).ok()?;
            let mut real = ancestor.canonicalize().ok()?;
            real.extend(rest);
            Some(real)
        });
        let inside = |real: &PathBuf| {
            real.components().all(|part| part != Component::ParentDir)
                && self.roots.iter().any(|root| real.starts_with(root))
        };
        real.filter(inside).ok_or_else(|| {
            let roots = list(self.roots.iter().map(|root| root.display()));
            let text = format!(
                "{} leads outside the data roots of {node} ({roots})",
                path.display()
            );
            FailureKind::Denied
                .because(text)
                .hint("move the file, or add its folder to data.roots on that node")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_out_of_the_roots() {
        let state = tempfile::tempdir().unwrap();
        let roots = DataRoots::new(&[], state.path()).unwrap();
        let root = state.path().canonicalize().unwrap().join("data");
        std::os::unix::fs::symlink(state.path(), root.join("link")).unwrap();
        let node = "n0".parse().unwrap();
        assert_eq!(
            roots.resolve("new/{node}.bin", &node),
            Ok(root.join("new/n0.bin"))
        );
        assert_eq!(roots.resolve("link/data/x", &node), Ok(root.join("x")));
        let sibling = format!("{}2/x", root.display());
        for outside in ["../x", "new/../../x", "link/x", sibling.as_str()] {
            assert_eq!(
                roots.resolve(outside, &node).unwrap_err().kind,
                FailureKind::Denied,
                "{outside}"
            );
        }
    }
}

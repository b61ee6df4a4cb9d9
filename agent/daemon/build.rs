//! Lists the files of the Python package, which the agent carries for the tasks that it runs.

use std::fmt::Write;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = Path::new(&std::env::var("CARGO_MANIFEST_DIR")?).join("../python");
    let root = root.canonicalize()?;
    // Relative, so that a build in another checkout is not taken for this one's.
    println!("cargo::rerun-if-changed=../python/zwerm");
    let pattern = format!(
        "{}/zwerm/**/*.py",
        glob::Pattern::escape(&root.to_string_lossy())
    );
    let mut list = String::from("&[\n");
    for path in glob::glob(&pattern)? {
        let path = path?;
        let name = path.strip_prefix(&root)?;
        writeln!(list, "({name:?}, {:?}),", std::fs::read_to_string(&path)?)?;
    }
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    Ok(std::fs::write(out.join("python_package.rs"), list + "]")?)
}

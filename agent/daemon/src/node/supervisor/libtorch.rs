//! Downloads libtorch from PyPI for `zwermd fetch-libtorch`, and finds it again for the worker.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use zwerm_local::paths;
use zwerm_proto::FailureKind;

const CPU: &str = include_str!("../../../../torch/libtorch-cpu.txt");
const CUDA: &str = include_str!("../../../../torch/libtorch-cuda.txt");
const DRIVERS: [&str; 2] = [
    "/proc/driver/nvidia/version",
    "/usr/lib/wsl/lib/libcuda.so.1",
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Build {
    /// 550 MB
    Cpu,
    /// 3 GB; it runs without a GPU too
    Cuda,
}

impl Build {
    pub fn for_this_machine() -> Self {
        match DRIVERS.iter().any(|path| Path::new(path).exists()) {
            true => Self::Cuda,
            false => Self::Cpu,
        }
    }

    /// Where this build is kept. The folder exists only once it is complete, and its name includes
    /// torch's version.
    fn folder(self) -> Option<PathBuf> {
        let version = CPU.lines().find_map(|line| line.strip_prefix("torch=="))?;
        let kind = match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        };
        Some(paths::data_dir()?.join(format!("libtorch-{version}-{kind}")))
    }
}

/// The `LD_LIBRARY_PATH` for a worker, if libtorch has been fetched. The user's own entries come
/// first.
pub fn library_path() -> Option<OsString> {
    let fetched = [Build::Cuda, Build::Cpu]
        .into_iter()
        .filter_map(Build::folder);
    let fetched = fetched.map(|f| f.join("torch/lib")).find(|f| f.is_dir())?;
    let given = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let given = std::env::split_paths(&given).filter(|path| *path != Path::new(""));
    std::env::join_paths(given.chain([fetched])).ok()
}

/// Downloads libtorch unless it is there already. Returns what `LIBTORCH` must be for a build of
/// the worker.
pub fn fetch(build: Build) -> Result<PathBuf> {
    let folder = build
        .folder()
        .context("there is no home folder: set XDG_DATA_HOME")?;
    let home = folder.parent().unwrap_or(&folder);
    let place = || format!("cannot write to {}", home.display());
    fs::create_dir_all(home).with_context(place)?;
    // Nodes that share a home take turns.
    let turn = File::create(home.join("libtorch.lock")).with_context(place)?;
    turn.lock().with_context(place)?;
    if !folder.exists() {
        let draft = home.join("libtorch.draft");
        fs::remove_dir_all(&draft).ok();
        let fetched = install(build, &draft).and_then(|whole| Ok(fs::rename(whole, &folder)?));
        fs::remove_dir_all(&draft).ok();
        fetched?;
    }
    Ok(folder.join("torch"))
}

/// Installs PyTorch's packages with pip under `draft`, and returns their folder.
fn install(build: Build, draft: &Path) -> Result<PathBuf> {
    run(
        Command::new("python3").args(["-m", "venv"]).arg(draft),
        "install Python 3.11 or later; on Debian that is the package python3-venv",
    )?;
    let (pins, no_dependencies) = match build {
        Build::Cpu => (CPU, Some("--no-deps")),
        Build::Cuda => (CUDA, None),
    };
    let mut pip = Command::new(draft.join("bin/pip"));
    let packages = draft.join("packages");
    pip.args(["install", "--no-compile", "--no-cache-dir"])
        .args(no_dependencies)
        .args(pins.lines().filter(|line| !line.starts_with('#')))
        .arg("--target")
        .arg(&packages)
        // The usual temporary folder is often too small.
        .env("TMPDIR", draft);
    run(
        &mut pip,
        "it needs PyPI, or a mirror in PIP_INDEX_URL, and room on the disk",
    )?;
    Ok(packages)
}

fn run(command: &mut Command, hint: &str) -> Result<()> {
    let cause = match command.stdout(std::io::stderr()).status() {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    let program = Path::new(command.get_program())
        .file_name()
        .unwrap_or_default();
    let text = format!(
        "cannot fetch libtorch: {} failed: {cause}",
        program.display()
    );
    bail!(FailureKind::Failed.because(text).hint(hint))
}

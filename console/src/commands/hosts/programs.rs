//! The programs that `zwerm up` copies: those beside the running `zwerm`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use flate2::Compression;
use flate2::write::GzEncoder;
use tokio::sync::OnceCell;
use zwerm_local::files;
use zwerm_proto::FailureKind;

pub struct Programs {
    paths: Vec<PathBuf>,
    /// Names this build's folder on a host, so a host that has it is sent nothing.
    pub id: String,
    archive: OnceCell<Arc<Vec<u8>>>,
}

impl Programs {
    /// The worker goes along if it is there. Only serving and the built-in trainer need it.
    pub fn find() -> Result<Self> {
        let console = std::env::current_exe()?;
        let agent = console.with_file_name("zwermd");
        if !agent.is_file() {
            let text = format!(
                "there is no zwermd beside {}, to copy to the hosts",
                console.display()
            );
            bail!(
                FailureKind::Failed
                    .because(text)
                    .hint("install the wheel or the tarball that `make dist` writes")
            );
        }
        let worker = Some(console.with_file_name("zwerm-torch")).filter(|path| path.is_file());
        let paths: Vec<_> = [console, agent].into_iter().chain(worker).collect();
        let mut id = 0u64;
        for path in &paths {
            let (hash, _) =
                files::hash(path).with_context(|| format!("cannot read {}", path.display()))?;
            id ^= hash.0 as u64;
        }
        Ok(Self {
            paths,
            id: format!("{id:016x}"),
            archive: OnceCell::new(),
        })
    }

    /// A gzipped tar of the programs. It is made once, when the first host needs it.
    pub async fn archive(&self) -> Result<Arc<Vec<u8>>> {
        let paths = self.paths.clone();
        let pack = move || {
            let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::new(2)));
            archive.mode(tar::HeaderMode::Deterministic);
            for (path, name) in paths.iter().zip(["zwerm", "zwermd", "zwerm-torch"]) {
                archive.append_path_with_name(path, name)?;
            }
            anyhow::Ok(Arc::new(archive.into_inner()?.finish()?))
        };
        let packing = async || tokio::task::spawn_blocking(pack).await?;
        self.archive.get_or_try_init(packing).await.cloned()
    }
}

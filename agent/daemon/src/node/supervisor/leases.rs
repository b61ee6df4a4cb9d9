//! Chooses the GPUs that a task gets for itself.

use serde::{Deserialize, Serialize};
use zwerm_core::cluster::{Gpu, count};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// The GPU's number in `nvidia-smi`.
    pub index: u32,
    /// CUDA is given this, since it may number the GPUs differently.
    pub uuid: String,
}

/// Leases `wanted` of the GPUs that are not `taken`, those with the least memory in use first. With
/// `None` it leases all of them, and fails only if there are GPUs and none is free.
///
/// `visible` is the agent's own `CUDA_VISIBLE_DEVICES`. An error completes "the node has".
pub fn lease(
    gpus: &[Gpu],
    visible: Option<&str>,
    taken: &[Lease],
    wanted: Option<u32>,
) -> Result<Vec<Lease>, String> {
    let is_visible = |gpu: &Gpu, uuid: &str| {
        let names = |id: &str| {
            id == gpu.index.to_string() || (id.starts_with("GPU-") && uuid.starts_with(id))
        };
        visible.is_none_or(|ids| ids.split(',').map(str::trim).any(names))
    };
    let mut usable = Vec::new();
    for gpu in gpus {
        if let Some(uuid) = gpu.uuid.clone().filter(|uuid| is_visible(gpu, uuid)) {
            usable.push((
                gpu,
                Lease {
                    index: gpu.index,
                    uuid,
                },
            ));
        }
    }
    let total = usable.len();
    usable.retain(|(gpu, own)| !gpu.lost && taken.iter().all(|other| other.uuid != own.uuid));
    let wanted = wanted.map_or(usable.len().max(total.min(1)), |wanted| wanted as usize);
    if usable.len() < wanted {
        return Err(format!(
            "{} free of {}, and the task needs {wanted}",
            usable.len(),
            count(total, "GPU")
        ));
    }
    usable.sort_by_key(|(gpu, _)| gpu.memory_used.unwrap_or(0) >> 30);
    let mut leases: Vec<_> = usable
        .into_iter()
        .take(wanted)
        .map(|(_, lease)| lease)
        .collect();
    leases.sort_by_key(|lease| lease.index);
    Ok(leases)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four GPUs, of which 0 is busy, 1 is leased and 3 is lost.
    fn leased(visible: Option<&str>, wanted: Option<u32>) -> Option<Vec<u32>> {
        let gpu = |index| Gpu {
            index,
            uuid: Some(format!("GPU-{index}abc")),
            memory_used: Some(if index == 0 { 5 << 30 } else { 0 }),
            lost: index == 3,
            ..Gpu::default()
        };
        let taken = Lease {
            index: 1,
            uuid: "GPU-1abc".to_owned(),
        };
        let leases = lease(&[0, 1, 2, 3].map(gpu), visible, &[taken], wanted).ok()?;
        Some(leases.iter().map(|lease| lease.index).collect())
    }

    #[test]
    fn a_task_gets_the_idlest_gpus_that_are_free_and_visible() {
        assert_eq!(leased(None, Some(1)), Some(vec![2]));
        assert_eq!(leased(None, None), Some(vec![0, 2]));
        assert_eq!(leased(None, Some(3)), None);
        assert_eq!(leased(Some("GPU-0a, 1"), None), Some(vec![0]));
    }

    #[test]
    fn a_task_runs_without_a_gpu_only_if_it_says_so_or_there_is_none() {
        assert_eq!(leased(Some("1"), None), None);
        assert_eq!(leased(Some("1"), Some(0)), Some(vec![]));
        assert_eq!(leased(Some(""), None), Some(vec![]));
    }
}

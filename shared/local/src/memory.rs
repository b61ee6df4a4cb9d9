//! Measures how much main memory this process can still allocate before the OOM killer steps in.
//!
//! Start at [`free`].

use std::fs;
use std::path::Path;

use zwerm_proto::units::show_size;
use zwerm_proto::{Failure, FailureKind};

/// Where one version of cgroups keeps its memory figures.
struct CgroupVersion {
    /// The memory controller's name in `/proc/self/cgroup`. Version 2 leaves it empty.
    controller: &'static str,
    mount: &'static str,
    limit_file: &'static str,
    usage_file: &'static str,
    /// The `memory.stat` keys of the page cache, which the kernel evicts before it kills anything.
    reclaimable_keys: [&'static str; 2],
}

const CGROUP_VERSIONS: [CgroupVersion; 2] = [
    // Version 2.
    CgroupVersion {
        controller: "",
        mount: "sys/fs/cgroup",
        limit_file: "memory.max",
        usage_file: "memory.current",
        reclaimable_keys: ["active_file", "inactive_file"],
    },
    // Version 1.
    CgroupVersion {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit_file: "memory.limit_in_bytes",
        usage_file: "memory.usage_in_bytes",
        reclaimable_keys: ["total_active_file", "total_inactive_file"],
    },
];

/// Returns the free bytes: the least that the machine, or any cgroup above this process, has left.
pub fn free() -> u64 {
    free_under(Path::new("/"))
}

/// Fails unless `needed` bytes are free.
pub fn check_room(needed: u64) -> Result<(), Failure> {
    let free = free();
    if needed <= free {
        return Ok(());
    }
    let needed = show_size(needed);
    let free = show_size(free);
    Err(FailureKind::Failed.because(format!("it needs {needed} of memory, and {free} is free")))
}

/// The bytes that a process has allocated and touched.
pub fn resident(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    field(&status, "RssAnon:").map_or(0, |kibibytes| kibibytes << 10)
}

/// As [`free`], with `/proc` and `/sys` under `root`, which tests replace.
fn free_under(root: &Path) -> u64 {
    let read = |name| fs::read_to_string(root.join(name)).unwrap_or_default();
    let available = field(&read("proc/meminfo"), "MemAvailable:");
    let mut least = available.map_or(u64::MAX, |kibibytes| kibibytes << 10);
    for line in read("proc/self/cgroup").lines() {
        let [_hierarchy_id, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..]
        else {
            continue;
        };
        let is_listed = |version: &&CgroupVersion| {
            controllers
                .split(',')
                .any(|name| name == version.controller)
        };
        let Some(version) = CGROUP_VERSIONS.iter().find(is_listed) else {
            continue;
        };
        for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join(version.mount).join(ancestor);
            least = least.min(version.free_bytes(&folder).unwrap_or(u64::MAX));
        }
    }
    least
}

impl CgroupVersion {
    /// Returns what one cgroup has left, or `None` if it has no limit.
    fn free_bytes(&self, group: &Path) -> Option<u64> {
        let read = |name| fs::read_to_string(group.join(name)).ok();
        let limit: u64 = read(self.limit_file)?.trim().parse().ok()?;
        let usage: u64 = read(self.usage_file)?.trim().parse().ok()?;
        let stat = read("memory.stat")?;
        let cached = self
            .reclaimable_keys
            .iter()
            .filter_map(|key| field(&stat, key));
        Some(limit.saturating_sub(usage.saturating_sub(cached.sum())))
    }
}

/// The number after `key`, in one of the kernel's tables.
fn field(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next() == Some(key)).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(files: &[(&str, &str)], expected_free_bytes: u64) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemAvailable:  8 kB\n")]
            .iter()
            .chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(free_under(root.path()), expected_free_bytes);
    }

    #[test]
    fn without_a_limit_the_machines_free_memory_counts() {
        check(&[("proc/self/cgroup", "0::/user.slice\n")], 8_192);
    }

    #[test]
    fn a_parents_limit_counts_and_its_page_cache_is_free() {
        let stat = "anon 300\nshmem 100\nfile 600\nactive_file 200\ninactive_file 300\n";
        let files = [
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "900\n"),
            ("sys/fs/cgroup/job/memory.stat", stat),
        ];
        check(&files, 600);
    }

    #[test]
    fn a_container_of_version_1_has_its_limit_at_the_root() {
        let files = [
            ("proc/self/cgroup", "4:cpu,memory:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_active_file 50\n"),
        ];
        check(&files, 350);
    }
}

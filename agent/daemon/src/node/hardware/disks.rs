//! Samples the free space of the disk that holds a folder, and how fast that disk fills.

use std::collections::VecDeque;
use std::path::Path;

use sysinfo::{DiskRefreshKind, Disks};
use zwerm_core::cluster::{Disk, push_bounded};

use super::INTERVAL;

/// Half a minute of samples.
const WINDOW: usize = 16;

/// Reports the disk's free space at each interval, and never returns. It uses statvfs, since
/// sysinfo counts no inodes, and would touch every mount.
pub fn sample(folder: &Path, report: &dyn Fn(Disk)) {
    let mount = mount_point(folder).unwrap_or_else(|| folder.display().to_string());
    let mut frees = VecDeque::new();
    loop {
        let mut disk = Disk {
            mount: mount.clone(),
            ..Disk::default()
        };
        if let Ok(stats) = rustix::fs::statvfs(folder) {
            disk.free = stats.f_bavail.saturating_mul(stats.f_frsize);
            disk.total = stats.f_blocks.saturating_mul(stats.f_frsize);
            disk.inodes_free = stats.f_favail;
            disk.inodes_total = stats.f_files;
            push_bounded(&mut frees, disk.free, WINDOW);
            disk.least_free = frees.iter().copied().fold(disk.free, u64::min);
            disk.fill_rate = fill_rate(&frees);
        }
        report(disk);
        std::thread::sleep(INTERVAL);
    }
}

fn mount_point(folder: &Path) -> Option<String> {
    let disks = Disks::new_with_refreshed_list_specifics(DiskRefreshKind::nothing()).ok()?;
    let folder = folder.canonicalize().ok()?;
    let mounts = disks.iter().map(sysinfo::Disk::mount_point);
    let nearest = mounts.filter(|mount| folder.starts_with(mount)).max()?;
    Some(nearest.display().to_string())
}

/// How fast the disk fills, in bytes a second. It takes the slowest third of the window, so that a
/// single burst of writes is not reported as a trend.
fn fill_rate(frees: &VecDeque<u64>) -> Option<u64> {
    const THIRD: usize = (WINDOW - 1) / 3;
    let taken = |at: usize| Some(frees.get(at)?.saturating_sub(*frees.get(at + THIRD)?));
    let least = [0, THIRD, 2 * THIRD].map(taken).into_iter().min()??;
    Some(least / (THIRD as u64 * INTERVAL.as_secs())).filter(|rate| *rate > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_steady_filling_has_a_rate() {
        let rate = |free: fn(u64) -> u64| fill_rate(&(0..WINDOW as u64).map(free).collect());
        assert_eq!(rate(|at| 9_000 - 200 * at), Some(100));
        assert_eq!(rate(|at| if at < 7 { 9_000 } else { 10 }), None);
        assert_eq!(fill_rate(&[9_000, 8_000].into()), None);
    }
}

//! Refusing work that would not fit, before the kernel kills something for it.

use anyhow::{Result, ensure};
use zwerm_proto::units::show_size;

pub fn free() -> Result<u64> {
    let mut system = sysinfo::System::new()?;
    system.refresh_memory();
    let limit = system
        .cgroup_limits()
        .map_or(u64::MAX, |limits| limits.total_memory);
    Ok(system.available_memory().min(limit))
}

pub fn check_room(needs: u64) -> Result<()> {
    let free = free()?;
    ensure!(
        needs <= free,
        "it needs {} of memory, and {} is free",
        show_size(needs),
        show_size(free)
    );
    Ok(())
}

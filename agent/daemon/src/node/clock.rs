//! The agent's monotonic clock, as the `Moment` and `Duration` that the state machines take.

use std::sync::LazyLock;
use std::time::Instant;

use zwerm_core::cluster::{Duration, Moment};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

pub fn now() -> Moment {
    Moment::START + uptime()
}

pub fn uptime() -> Duration {
    START.elapsed().into()
}

pub async fn sleep(span: Duration) {
    tokio::time::sleep(span.into()).await;
}

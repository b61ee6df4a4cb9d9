//! Streams the agent's own log to a console.

use tokio::runtime::Handle;
use zwerm_core::cluster::Duration;
use zwerm_proto::console::{LogLevel, ReplyPart};

use crate::node::clock;
use crate::node::logs::LogReader;
use crate::services::framework::Stream;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Streams the log up to that level. The first part has the recent lines, and is sent even if it is
/// empty. With `follow`, new lines come after it, and a reader who falls behind is told how many it
/// has missed.
pub fn stream(level: LogLevel, follow: bool) -> Stream {
    let waiting_for = || "its next line".to_owned();
    let capacity = 1;
    Stream::spawn(
        &Handle::current(),
        capacity,
        waiting_for,
        async move |parts| {
            let mut reader = LogReader::new(level);
            let (lines, _) = reader.read_new();
            let mut has_listener = parts
                .send(ReplyPart::Log { lines, skipped: 0 })
                .await
                .is_ok();
            while follow && has_listener {
                clock::sleep(POLL_INTERVAL).await;
                let (lines, skipped) = reader.read_new();
                if !lines.is_empty() {
                    has_listener = parts.send(ReplyPart::Log { lines, skipped }).await.is_ok();
                }
            }
            Ok(())
        },
    )
}

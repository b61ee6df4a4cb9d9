//! A dataset job in this process: its progress, and stopping it at a signal.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use zwerm_dataset::Control;
use zwerm_proto::{Failure, FailureKind};

use crate::{output, show};

const TICK: Duration = Duration::from_millis(100);
/// After a signal. A job that takes longer waits for its input, and the next run clears up.
const STOP_LIMIT: Duration = Duration::from_secs(2);

pub async fn run<T: Send + 'static>(
    work: impl FnOnce(&Control) -> Result<T, Failure> + Send + 'static,
) -> Result<T> {
    let bar = output::progress_bar();
    let (skips, mut interrupt, mut terminate) = (
        bar.clone(),
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    );
    let control = Arc::new(Control {
        on_skip: Some(Box::new(move |bad| {
            skips.suspend(|| output::note(format!("skipped {bad}")))
        })),
        has_input: true,
        ..Control::default()
    });
    let own = control.clone();
    let mut working = tokio::task::spawn_blocking(move || work(&own));
    let ended = loop {
        tokio::select! {
            ended = &mut working => break Some(ended),
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            () = tokio::time::sleep(TICK) => {
                if let Some(progress) = control.gauge.read() {
                    output::show_progress(&bar, progress.fraction(), &show::progress(&progress));
                }
                continue;
            }
        }
        control.cancel();
        break tokio::time::timeout(STOP_LIMIT, working).await.ok();
    };
    bar.finish_and_clear();
    Ok(ended.ok_or(FailureKind::Failed.because("it was cancelled"))???)
}

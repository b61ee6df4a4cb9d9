//! Runs a dataset job in this process, with a progress bar. SIGINT or SIGTERM cancels it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use zwerm_dataset::Control;
use zwerm_proto::FailureKind;
use zwerm_proto::data::{Report, Task};

use super::report::print_report;
use crate::options::GlobalOptions;
use crate::{output, show};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long a cancelled job may take to stop. A job that takes longer is blocked on its input. It
/// is abandoned, and the next job removes its temporary files.
const STOP_LIMIT: Duration = Duration::from_secs(2);

/// Runs the job to its end, and prints its report.
pub async fn run(global: &GlobalOptions, task: Task, dry_run: bool) -> Result<()> {
    let mut report = run_with_progress(task, dry_run).await?;
    if global.json {
        let mut document = json!(report);
        document["dry_run"] = dry_run.into();
        output::print_json(document);
    } else {
        // The skipped records were printed as they were met.
        report.bad.clear();
        report.skipped = 0;
        print_report("", &report, dry_run);
    }
    Ok(())
}

/// Runs the job on a thread of its own, and updates the bar until it ends or is cancelled.
async fn run_with_progress(task: Task, dry_run: bool) -> Result<Report> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let bar = output::progress_bar();
    let bar_for_job = bar.clone();
    let control = Arc::new(Control {
        on_skip: Some(Box::new(move |record| {
            bar_for_job.suspend(|| output::note(format!("skipped {record}")))
        })),
        has_stdin: true,
        ..Control::default()
    });
    let control_for_job = control.clone();
    let mut job = tokio::task::spawn_blocking(move || {
        zwerm_dataset::jobs::run(&task, dry_run, &control_for_job)
    });
    let finished = loop {
        tokio::select! {
            result = &mut job => break Some(result),
            _ = interrupt.recv() => break None,
            _ = terminate.recv() => break None,
            () = tokio::time::sleep(PROGRESS_INTERVAL) => {}
        }
        if let Some(progress) = control.gauge.read() {
            output::show_progress(&bar, progress.fraction(), &show::progress(&progress));
        }
    };
    let ended = match finished {
        Some(result) => Some(result),
        None => {
            control.cancel();
            tokio::time::timeout(STOP_LIMIT, job).await.ok()
        }
    };
    bar.finish_and_clear();
    let joined = ended.ok_or(FailureKind::Failed.because("it was cancelled"))?;
    Ok(joined??)
}

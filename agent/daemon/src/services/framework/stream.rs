//! `Stream`: a task whose answer to a console comes in parts. Dropping the stream aborts the task.

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::Duration;
use zwerm_proto::Failure;
use zwerm_proto::console::ReplyPart;

/// A listener that has had no part for this long is told what the task is waiting for.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

type FailureHook = Box<dyn FnOnce(&Failure) + Send + Sync>;

pub struct Stream {
    parts: mpsc::Receiver<ReplyPart>,
    waiting_for: Box<dyn Fn() -> String + Send + Sync>,
    on_failure: Option<FailureHook>,
    _task: AbortOnDropHandle<()>,
}

impl Stream {
    /// Runs `work` on `runtime`, at most `capacity` parts ahead of the listener. `waiting_for`
    /// gives the text of the keep-alive parts.
    pub fn spawn<Work: Future<Output = Result<(), Failure>> + Send + 'static>(
        runtime: &Handle,
        capacity: usize,
        waiting_for: impl Fn() -> String + Send + Sync + 'static,
        work: impl FnOnce(mpsc::Sender<ReplyPart>) -> Work,
    ) -> Self {
        let (sender, parts) = mpsc::channel(capacity);
        let work = work(sender.clone());
        let task = runtime.spawn(async move {
            let last = work
                .await
                .map_or_else(ReplyPart::Failed, |()| ReplyPart::Done);
            sender.send(last).await.ok();
        });
        Self {
            parts,
            waiting_for: Box::new(waiting_for),
            on_failure: None,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// An answer of one part.
    pub fn once(part: ReplyPart) -> Self {
        // Room for the part, and for `Done`.
        let capacity = 2;
        let waiting_for = String::new;
        Self::spawn(
            &Handle::current(),
            capacity,
            waiting_for,
            async move |parts| {
                parts.send(part).await.ok();
                Ok(())
            },
        )
    }

    /// Calls `hook` if the answer ends in a failure.
    pub fn on_failure(self, hook: impl FnOnce(&Failure) + Send + Sync + 'static) -> Self {
        Self {
            on_failure: Some(Box::new(hook)),
            ..self
        }
    }

    /// Returns the next part, or `Waiting` if none comes in time. The last part is `Done` or
    /// `Failed`.
    pub async fn next(&mut self) -> Option<ReplyPart> {
        match tokio::time::timeout(KEEP_ALIVE.into(), self.parts.recv()).await {
            Ok(part) => {
                if let Some(ReplyPart::Failed(failure)) = &part
                    && let Some(hook) = self.on_failure.take()
                {
                    hook(failure);
                }
                part
            }
            Err(_) => Some(ReplyPart::Waiting {
                text: (self.waiting_for)(),
            }),
        }
    }
}

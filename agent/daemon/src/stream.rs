//! Work whose answer comes in parts, and which stops when nobody listens any more.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::Duration;
use zwerm_proto::Failure;
use zwerm_proto::console::Said;

const KEEP_ALIVE: Duration = Duration::from_secs(1);

pub struct Stream {
    said: mpsc::Receiver<Said>,
    wait: Arc<dyn Fn() -> String + Send + Sync>,
    _task: AbortOnDropHandle<()>,
}

impl Stream {
    /// The work waits for a listener who is `queue` parts behind. `wait` says what else it waits for.
    pub fn spawn<Work: Future<Output = Result<(), Failure>> + Send + 'static>(
        runtime: &Handle,
        queue: usize,
        wait: impl Fn() -> String + Send + Sync + 'static,
        work: impl FnOnce(mpsc::Sender<Said>) -> Work,
    ) -> Self {
        let (sender, said) = mpsc::channel(queue);
        let work = work(sender.clone());
        let task = runtime.spawn(async move {
            let last = work.await.map_or_else(Said::Failed, |()| Said::Done);
            sender.send(last).await.ok();
        });
        Self {
            said,
            wait: Arc::new(wait),
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// The last is `Done` or `Failed`.
    pub async fn next(&mut self) -> Option<Said> {
        let next = tokio::time::timeout(KEEP_ALIVE.into(), self.said.recv()).await;
        next.unwrap_or_else(|_| {
            Some(Said::Waiting {
                text: (self.wait)(),
            })
        })
    }
}

//! An iterator that runs ahead on a thread of its own.

use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

/// Yields its source's items in order. A panic in the source is raised after the items before it.
/// Dropping the prefetcher ends its thread.
pub struct Prefetcher<T> {
    running: Option<(Receiver<T>, JoinHandle<()>)>,
}

impl<T: Send + 'static> Prefetcher<T> {
    pub fn new(source: impl IntoIterator<Item = T> + Send + 'static, depth: usize) -> Self {
        let (sender, items) = sync_channel(depth);
        let thread = std::thread::spawn(move || {
            for item in source {
                if sender.send(item).is_err() {
                    break;
                }
            }
        });
        let running = Some((items, thread));
        Self { running }
    }
}

impl<T> Iterator for Prefetcher<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let item = self.running.as_ref()?.0.recv().ok();
        if item.is_none()
            && let Err(panic) = self.running.take()?.1.join()
        {
            std::panic::resume_unwind(panic);
        }
        item
    }
}

impl<T> Drop for Prefetcher<T> {
    fn drop(&mut self) {
        if let Some((items, thread)) = self.running.take() {
            drop(items);
            thread.join().ok();
        }
    }
}

//! Pieces of work on several threads, with one step of each done in the pieces' order.

use parking_lot::{Condvar, Mutex};

use crate::Result;

/// Each thread has one `Piece`, whose buffers it uses again and again.
pub trait Stages: Sync {
    type Piece: Default;

    /// One at a time. `None` is the end.
    fn fetch(&self, piece: &mut Self::Piece) -> Result<Option<Size>>;
    fn work(&self, piece: &mut Self::Piece) -> Result<()>;
    /// One at a time, in the order of `fetch`.
    fn take_turn(&self, piece: &mut Self::Piece) -> Result<()>;
    fn finish(&self, piece: &mut Self::Piece) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Usual,
    /// No other is fetched until this one is done and its buffers are freed.
    Oversized,
}

/// The error is that of the first piece to fail, whatever the threads' timing.
pub fn run<S: Stages>(stages: &S, threads: usize) -> Result<()> {
    // The next piece to fetch, unless there is none, and the one whose turn it is.
    let (next, turn) = (Mutex::new(Some(0u64)), Mutex::new(Ok(0u64)));
    let turned = Condvar::new();
    let one = |piece: &mut S::Piece| {
        let mut next = next.lock();
        let number = next.take().filter(|_| turn.lock().is_ok())?;
        let fetched = stages.fetch(piece).transpose()?;
        *next = fetched.is_ok().then_some(number + 1);
        let alone = (fetched == Ok(Size::Oversized)).then_some(next);
        let worked = fetched.and_then(|_| stages.work(piece));
        let mut now = turn.lock();
        turned.wait_while(&mut now, |now| now.as_ref().is_ok_and(|n| *n != number));
        now.as_ref().ok()?;
        drop(now);
        let taken = worked.and_then(|()| stages.take_turn(piece));
        let tell = |result: Result<u64>| {
            let now = &mut *turn.lock();
            *now = now.clone().and(result);
            turned.notify_all();
            now.as_ref().ok().map(drop)
        };
        tell(taken.map(|()| number + 1))?;
        if let Err(failure) = stages.finish(piece) {
            return tell(Err(failure));
        }
        if alone.is_some() {
            *piece = S::Piece::default();
        }
        Some(())
    };
    let all = || {
        let mut piece = S::Piece::default();
        while one(&mut piece).is_some() {}
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // With fewer threads it only takes longer.
            std::thread::Builder::new().spawn_scoped(scope, all).ok();
        }
        all();
    });
    turn.into_inner().map(drop)
}

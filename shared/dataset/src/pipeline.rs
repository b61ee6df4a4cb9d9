//! Processes a sequence of pieces on several threads, with one stage that sees them in order.

use parking_lot::{Condvar, Mutex};

use crate::error::Result;

/// The four stages that each piece goes through. Each thread has one `Piece`, and reuses its
/// buffers.
pub trait Stages: Sync {
    type Piece: Default;

    /// Reads the next piece, on one thread at a time. Returns `None` at the end.
    fn fetch(&self, piece: &mut Self::Piece) -> Result<Option<Size>>;
    /// Processes the piece, in parallel with others.
    fn work(&self, piece: &mut Self::Piece) -> Result<()>;
    /// Runs on one thread at a time, in the order in which the pieces were fetched.
    fn take_turn(&self, piece: &mut Self::Piece) -> Result<()>;
    /// Completes the piece, in parallel with others.
    fn finish(&self, piece: &mut Self::Piece) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Usual,
    /// No other piece is fetched until this one is done and its buffers are freed.
    Oversized,
}

struct Pipeline<'a, S> {
    stages: &'a S,
    /// The number of the next piece to fetch, or `None` after the last one or an error. Its lock
    /// is held while fetching.
    next_to_fetch: Mutex<Option<u64>>,
    /// The number of the piece that may run its ordered stage next, or the first error.
    turn: Mutex<Result<u64>>,
    turn_changed: Condvar,
}

/// Runs all pieces on up to `threads` threads. If several pieces fail, the error is the earliest
/// piece's, whatever the threads' timing.
pub fn run<S: Stages>(stages: &S, threads: usize) -> Result<()> {
    let pipeline = Pipeline {
        stages,
        next_to_fetch: Mutex::new(Some(0)),
        turn: Mutex::new(Ok(0)),
        turn_changed: Condvar::new(),
    };
    let work = || pipeline.run_thread();
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If a thread cannot be started, the others do its share.
            std::thread::Builder::new().spawn_scoped(scope, work).ok();
        }
        work();
    });
    pipeline.turn.into_inner().map(drop)
}

impl<S: Stages> Pipeline<'_, S> {
    fn run_thread(&self) {
        let mut piece = S::Piece::default();
        loop {
            if self.run_piece(&mut piece).is_none() {
                return;
            }
        }
    }

    /// Takes one piece through all stages. Returns `None` if there is none left, or one has failed.
    fn run_piece(&self, piece: &mut S::Piece) -> Option<()> {
        let mut next_to_fetch = self.next_to_fetch.lock();
        let number = next_to_fetch.take().filter(|_| self.turn.lock().is_ok())?;
        let fetched = self.stages.fetch(piece).transpose()?;
        *next_to_fetch = fetched.is_ok().then_some(number + 1);
        // An oversized piece keeps the lock, so that no other is fetched until it is done.
        let fetch_guard = (fetched == Ok(Size::Oversized)).then_some(next_to_fetch);

        let worked = fetched.and_then(|_| self.stages.work(piece));
        self.wait_for_turn(number)?;
        let ordered = worked.and_then(|()| self.stages.take_turn(piece));
        self.set_turn(ordered.map(|()| number + 1))?;

        if let Err(failure) = self.stages.finish(piece) {
            return self.set_turn(Err(failure));
        }
        if fetch_guard.is_some() {
            *piece = S::Piece::default();
        }
        Some(())
    }

    /// Returns `None` if another piece fails meanwhile.
    fn wait_for_turn(&self, number: u64) -> Option<()> {
        let mut turn = self.turn.lock();
        let is_waiting = |turn: &mut Result<u64>| turn.as_ref().is_ok_and(|n| *n != number);
        self.turn_changed.wait_while(&mut turn, is_waiting);
        turn.is_ok().then_some(())
    }

    /// Passes the turn on or records an error, unless there is an earlier error. Returns `None` if
    /// the pipeline has failed.
    fn set_turn(&self, next: Result<u64>) -> Option<()> {
        let mut turn = self.turn.lock();
        if turn.is_ok() {
            *turn = next;
        }
        self.turn_changed.notify_all();
        turn.is_ok().then_some(())
    }
}

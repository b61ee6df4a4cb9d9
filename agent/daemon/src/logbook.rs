//! Timing the rounds of trainers' members, and noting how they fail and leave.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use zwerm_core::cluster::{
    Departure, Duration, Eviction, Lap, Level, Logbook, MemberName, Mishap, MishapKind, Moment,
    RunName,
};
use zwerm_proto::peer::topic;

use crate::clock;
use crate::cluster::{Cluster, Service};

type Who<'a> = (&'a RunName, &'a MemberName);

#[derive(Default)]
struct Stopwatch {
    /// When its last step ended, and when the next had its tensors.
    ended: Option<Moment>,
    ready: Option<Moment>,
    had_rounds: bool,
}

#[derive(Default)]
struct Inner {
    book: Logbook,
    watches: HashMap<(RunName, MemberName), Stopwatch>,
    /// Rounds may come hundreds a second, and are announced no sooner than this.
    due: Moment,
    is_in_use: bool,
}

pub struct Timekeeper {
    cluster: Arc<Cluster>,
    inner: Mutex<Inner>,
}

fn key((run, member): Who) -> (RunName, MemberName) {
    (run.clone(), member.clone())
}

impl Timekeeper {
    pub fn new(cluster: Arc<Cluster>) -> Arc<Self> {
        let inner = Mutex::default();
        Arc::new(Self { cluster, inner })
    }

    /// Nothing is noted of a member that has not arrived, such as a job's.
    pub fn arrived(&self, who: Who) {
        self.tell_soon(|inner| {
            inner.watches.insert(key(who), Stopwatch::default());
            inner.book.arrive(who.0, who.1);
        });
    }

    pub fn ready(&self, who: Who) {
        if let Some(watch) = self.inner.lock().watches.get_mut(&key(who)) {
            watch.ready.get_or_insert(clock::now());
        }
    }

    /// With the round's number and how long its tensors moved, if there was one. A member's first
    /// step is not timed, since its start-up lies before it.
    pub fn ended(&self, who: Who, round: Option<(u64, Duration)>) {
        let (now, inner) = (clock::now(), &mut *self.inner.lock());
        let Some(watch) = inner.watches.get_mut(&key(who)) else {
            return;
        };
        watch.had_rounds |= round.is_some();
        if let (Some(before), Some(ready), Some((round, transfer))) =
            (watch.ended.replace(now), watch.ready.take(), round)
        {
            let (compute, wait) = (ready - before, now - ready - transfer);
            let (run, member) = who;
            tracing::debug!(
                "run {run}, round {round}: {member} computed {compute}, waited {wait} and transferred {transfer}"
            );
            let lap = Lap {
                round,
                compute,
                wait,
                transfer,
            };
            inner.book.record(run, member, lap);
        }
    }

    pub fn failed(&self, (run, member): Who, kind: MishapKind, text: &str) {
        let mishap = Mishap {
            run: run.clone(),
            member: member.clone(),
            kind,
            text: text.to_owned(),
            at: clock::uptime(),
        };
        self.tell_soon(|inner| inner.book.note(mishap));
    }

    pub fn left(&self, who: Who, vanished: bool) {
        let (run, member) = key(who);
        self.tell_soon(|inner| {
            if let Some(Stopwatch { had_rounds, .. }) = inner.watches.remove(&key(who)) {
                inner.book.depart(Departure {
                    run,
                    member,
                    vanished,
                    had_rounds,
                    at: clock::uptime(),
                });
            }
        });
    }

    pub fn evict(&self, who: Who, by: &str) {
        let ((run, member), by) = (key(who), by.to_owned());
        self.tell_soon(|inner| {
            inner.book.end_eviction(who.0, who.1);
            inner.book.evictions.push(Eviction { run, member, by });
        });
    }

    pub fn is_evicted(&self, (run, member): Who) -> bool {
        self.inner.lock().book.eviction(run, member).is_some()
    }

    /// Its trainer has stepped. Says whether that ends an eviction.
    pub fn stepped(&self, who @ (run, member): Who) -> bool {
        let was_evicted = self.is_evicted(who);
        if was_evicted {
            self.tell_soon(|inner| _ = inner.book.end_eviction(run, member));
            let text =
                format!("run {run}: {member} was evicted, and is back: its trainer has stepped");
            self.cluster.events.log(Level::Info, "member_back", text);
        }
        was_evicted
    }

    /// Says whether it had left.
    pub fn accept_loss(&self, (run, member): Who) -> bool {
        let mut had_left = false;
        self.tell_soon(|inner| had_left = inner.book.forget_departure(run, member));
        had_left
    }

    fn tell_soon(&self, change: impl FnOnce(&mut Inner)) {
        let inner = &mut *self.inner.lock();
        change(inner);
        (inner.due, inner.is_in_use) = (Moment::START, true);
        self.cluster.mark_stale();
    }
}

impl Service for Timekeeper {
    fn announce(&self) {
        let interval = self.cluster.summary_interval();
        let (now, inner) = (clock::now(), &mut *self.inner.lock());
        if inner.is_in_use && now >= inner.due {
            inner.due = now + interval * 0.4;
            self.cluster.announce(topic::LOGBOOK, &inner.book);
        }
    }
}

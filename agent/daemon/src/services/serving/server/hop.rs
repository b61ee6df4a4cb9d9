//! A session as its server sees it. Rows come from the server before or from the entry node, in any
//! order and perhaps twice. Outputs go to the next server and to the entry node.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Moment, NodeId, NodeName, NodeState, RequestId};
use zwerm_net::Channel;
use zwerm_proto::peer::Purpose;
use zwerm_proto::serving::{FromHop, Mode, Opening, Rows, ToHop};
use zwerm_proto::worker::{Answer, ToWorker};

use super::Admission;
use crate::node::clock;
use crate::services::serving::pipe::Session;
use crate::services::serving::{Serving, talk};

const PULSE: Duration = Duration::from_millis(500);
/// A full queue to the next server costs nothing: the entry node then passes the rows on.
const QUEUE: usize = 256;
/// A worker is hung if it answers nobody for this long, plus some times its longest step.
const HANG_LIMIT: Duration = Duration::from_secs(30);
const HANG_STEPS: f64 = 4.0;

struct Hop {
    opening: Opening,
    admission: Admission,
    session: Session,
    /// The rows that the worker has been given, and those that came before their turn.
    had: usize,
    early: BTreeMap<usize, Rows>,
    /// For each chunk that has no output yet: its end, and when it came.
    given: VecDeque<(usize, Moment)>,
    next: Option<(RequestId, mpsc::Sender<ToHop>)>,
}

impl Serving {
    /// Answers [`Purpose::Hop`].
    pub fn accept_hop(self: &Arc<Self>, from: &NodeId, opening: Opening, channel: Channel) {
        if opening.session.node == *from {
            let (inputs, outputs) = self.host_session(opening);
            self.bulk.spawn(talk::carry(channel, outputs, inputs));
        }
    }

    /// Answers [`Purpose::Feed`]. Nothing goes back on it, so its own direction ends at once.
    pub fn accept_feed(&self, session: &RequestId, channel: Channel) {
        let inlet = self.inlets.lock().get(session).cloned();
        let ((_, nothing), (fed, rows)) = (mpsc::channel::<()>(1), mpsc::channel(QUEUE));
        self.bulk.spawn(talk::carry(channel, nothing, fed));
        self.bulk.spawn(pass_on_to(inlet, rows));
    }

    /// The session lasts until either queue is dropped.
    pub(in crate::services::serving) fn host_session(
        self: &Arc<Self>,
        opening: Opening,
    ) -> (mpsc::Sender<ToHop>, mpsc::Receiver<FromHop>) {
        let ((inputs, queue), (outputs, replies)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        let host = self
            .host(&opening.server)
            .ok_or_else(|| FromHop::Lost("it has stopped".to_owned()));
        let admission = host.and_then(|host| host.admit(self, &opening));
        if admission.is_ok() {
            self.inlets
                .lock()
                .insert(opening.session.clone(), inputs.downgrade());
        }
        self.bulk.spawn(async move {
            let last = match admission {
                Ok(admission) => {
                    FromHop::Lost(Hop::new(opening, admission).run(queue, &outputs).await)
                }
                Err(refusal) => refusal,
            };
            outputs.try_send(last).ok();
        });
        (inputs, replies)
    }

    /// A queue to that session, on this node or another. It closes if the way there does.
    fn feed(self: &Arc<Self>, node: NodeName, session: RequestId) -> mpsc::Sender<ToHop> {
        let (serving, (sender, rows)) = (self.clone(), mpsc::channel(QUEUE));
        self.bulk.spawn(async move {
            if node == serving.cluster.node.name {
                let inlet = serving.inlets.lock().get(&session).cloned();
                pass_on_to(inlet, rows).await;
            } else if let Ok(channel) = serving.dial(&node, Purpose::Feed { session }).await {
                let (nothing, _kept) = mpsc::channel::<()>(1);
                talk::carry(channel, rows, nothing).await;
            }
        });
        sender
    }
}

/// The inlet is weak, so that the server before cannot keep a session alive.
async fn pass_on_to(inlet: Option<mpsc::WeakSender<ToHop>>, mut rows: mpsc::Receiver<ToHop>) {
    while let Some(rows @ ToHop::Rows(_)) = rows.recv().await
        && let Some(inlet) = inlet.as_ref().and_then(mpsc::WeakSender::upgrade)
    {
        inlet.send(rows).await.ok();
    }
}

impl Hop {
    fn new(opening: Opening, admission: Admission) -> Self {
        Self {
            session: admission.pipe.session(opening.tokens + 1),
            opening,
            admission,
            had: 0,
            early: BTreeMap::new(),
            given: VecDeque::new(),
            next: None,
        }
    }

    /// Returns why it has ended.
    async fn run(
        mut self,
        mut inputs: mpsc::Receiver<ToHop>,
        outputs: &mpsc::Sender<FromHop>,
    ) -> String {
        let Opening {
            blocks,
            tokens,
            mode,
            ..
        } = self.opening;
        let (session, evicted) = (self.session.id, self.admission.evicted.clone());
        let (host, entry) = (
            self.admission.host.clone(),
            self.opening.session.node.clone(),
        );
        let serving = self.admission.serving.clone();
        let mut pulse = tokio::time::interval(PULSE.into());
        pulse.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let working = async {
            (self.session.pipe.tell(ToWorker::Open {
                session,
                blocks,
                tokens,
                mode,
            }))
            .await;
            outputs.send(FromHop::Opened).await.ok();
            loop {
                tokio::select! {
                    input = inputs.recv() => match input.ok_or("its request has ended")? {
                        ToHop::Rows(rows) => self.take(rows).await?,
                        ToHop::Pass(to) => self.next = to.map(|(node, id)| (id.clone(), serving.feed(node, id))),
                    },
                    answer = self.session.answers.recv() => {
                        let output = self.pass_on(answer.ok_or("its worker was lost")?)?;
                        if let Some(output) = output {
                            outputs.send(output).await.ok();
                        }
                    }
                    _ = pulse.tick() => {
                        outputs.try_send(FromHop::Has(self.had)).ok();
                        self.check_worker();
                    }
                }
            }
        };
        let deserted = async {
            while serving.cluster.health.of(&entry.name).is_none()
                || serving.state_of(&entry) != NodeState::Down
            {
                clock::sleep(PULSE).await;
            }
        };
        tokio::select! {
            ended = working => { let ended: Result<(), String> = ended; ended.err().unwrap_or_default() }
            () = evicted.cancelled() => match host.stop.is_cancelled() {
                true => "it was stopped".to_owned(),
                false => format!("it is {}", host.card().state.as_str()),
            },
            () = deserted => format!("{} is down to it", entry.name),
            () = outputs.closed() => String::new(),
        }
    }

    async fn take(&mut self, rows: Rows) -> Result<(), String> {
        let (row, is_backward) = (
            self.admission.row_bytes,
            self.opening.mode == Mode::Backward,
        );
        let most = self.opening.tokens * if is_backward { 2 } else { 1 };
        if rows.position >= rows.end
            || rows.end > most
            || rows.data.len() != (rows.end - rows.position) * row
        {
            return Err("it was sent rows that do not fit".to_owned());
        }
        if self.early.len() < QUEUE
            && self
                .early
                .get(&rows.position)
                .is_none_or(|r| r.end < rows.end)
            || rows.position <= self.had
        {
            self.early.insert(rows.position, rows);
        }
        while let Some(first) = self
            .early
            .first_entry()
            .filter(|first| *first.key() <= self.had)
        {
            let Rows {
                position,
                end,
                mut data,
            } = first.remove();
            if end > self.had {
                data.drain(..(self.had - position) * row);
                self.had = end;
                if !is_backward || end == most {
                    self.given
                        .push_back((end.min(self.opening.tokens), clock::now()));
                }
                let session = self.session.id;
                self.session
                    .pipe
                    .tell(ToWorker::Rows { session, data })
                    .await;
            }
        }
        Ok(())
    }

    /// Returns the entry node's copy, unless it has those rows.
    fn pass_on(&mut self, answer: Answer) -> Result<Option<FromHop>, String> {
        let (rows, pace) = match answer {
            Answer::Rows(rows, pace) => (rows, pace),
            Answer::Refused(failure) => return Err(failure.message),
            _ => return Ok(None),
        };
        self.admission
            .host
            .note_step(rows.end - rows.position, pace);
        let seconds = self
            .given
            .front()
            .map_or(Duration::ZERO, |(_, at)| clock::now() - *at);
        self.given.retain(|(end, _)| *end > rows.end);
        if rows.end <= self.opening.known {
            return Ok(None);
        }
        let fed = self
            .next
            .as_ref()
            .filter(|(_, feed)| feed.try_send(ToHop::Rows(rows.clone())).is_ok());
        let passed = fed.map(|(session, _)| session.clone());
        Ok(Some(FromHop::Output {
            rows,
            passed,
            seconds,
        }))
    }

    fn check_worker(&self) {
        let Some((_, since)) = self.given.front() else {
            return;
        };
        let (host, silent) = (
            &self.admission.host,
            clock::now() - self.session.pipe.answered().max(*since),
        );
        let state = host.state.lock();
        let step = (state.longest_step * state.card.room) as f64 / state.card.speed.compute;
        if silent > HANG_LIMIT + (HANG_STEPS * step).into() {
            host.hung.notify_waiters();
        }
    }
}

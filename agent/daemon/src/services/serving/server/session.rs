//! A session as its server sees it. Rows come from the previous hop or from the entry node, in any
//! order and perhaps twice. Outputs go to the next hop, with a copy to the entry node.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, Moment, NodeId, NodeName, NodeState, RequestId};
use zwerm_net::Channel;
use zwerm_proto::peer::Purpose;
use zwerm_proto::serving::{FromHop, Mode, Rows, SessionRequest, ToHop};
use zwerm_proto::worker::{Answer, ToWorker};

use super::Admission;
use crate::node::clock;
use crate::services::serving::worker::Session;
use crate::services::serving::{Serving, bridge};

const KEEP_ALIVE: Duration = Duration::from_millis(500);
/// A full queue to the next server costs nothing: the entry node then passes the rows on.
const QUEUE: usize = 256;
/// A worker counts as hung if it answers nobody for this long, plus [`HANG_STEPS`] of its longest
/// steps.
const HANG_TIMEOUT: Duration = Duration::from_secs(30);
const HANG_STEPS: f64 = 4.0;

struct ServedSession {
    opening: SessionRequest,
    admission: Admission,
    session: Session,
    /// How many rows the worker has been given.
    received: usize,
    /// Rows that came before their turn, by position.
    out_of_order: BTreeMap<usize, Rows>,
    /// For each chunk that has no output yet: its end, and when it came.
    in_progress: VecDeque<(usize, Moment)>,
    /// The next hop's session, and the queue to it.
    next: Option<(RequestId, mpsc::Sender<ToHop>)>,
}

impl Serving {
    /// Answers [`Purpose::Hop`].
    pub fn accept_hop(self: &Arc<Self>, from: &NodeId, opening: SessionRequest, channel: Channel) {
        if opening.session.node == *from {
            let (inputs, outputs) = self.admit_session(opening);
            self.bulk_runtime
                .spawn(bridge::carry(channel, outputs, inputs));
        }
    }

    /// Answers [`Purpose::Feed`]. Nothing goes back on it, so its own direction ends at once.
    pub fn accept_feed(&self, session: &RequestId, channel: Channel) {
        let input = self.session_inputs.lock().get(session).cloned();
        let (_, nothing) = mpsc::channel::<()>(1);
        let (fed, rows) = mpsc::channel(QUEUE);
        self.bulk_runtime
            .spawn(bridge::carry(channel, nothing, fed));
        self.bulk_runtime.spawn(forward_rows(input, rows));
    }

    /// Admits a session, and returns the queues of its inputs and its replies. It lasts until
    /// either is dropped.
    pub(in crate::services::serving) fn admit_session(
        self: &Arc<Self>,
        opening: SessionRequest,
    ) -> (mpsc::Sender<ToHop>, mpsc::Receiver<FromHop>) {
        let (inputs, queue) = mpsc::channel(QUEUE);
        let (outputs, replies) = mpsc::channel(QUEUE);
        let local_server = self
            .local_server(&opening.server)
            .ok_or_else(|| FromHop::Lost("it has stopped".to_owned()));
        let admission = local_server.and_then(|local_server| local_server.admit(self, &opening));
        if admission.is_ok() {
            self.session_inputs
                .lock()
                .insert(opening.session.clone(), inputs.downgrade());
        }
        self.bulk_runtime.spawn(async move {
            let last = match admission {
                Ok(admission) => FromHop::Lost(
                    ServedSession::new(opening, admission)
                        .run(queue, &outputs)
                        .await,
                ),
                Err(refusal) => refusal,
            };
            outputs.try_send(last).ok();
        });
        (inputs, replies)
    }

    /// A queue to that session, on this node or another. It closes if the connection does.
    fn feed(self: &Arc<Self>, node: NodeName, session: RequestId) -> mpsc::Sender<ToHop> {
        let serving = self.clone();
        let (sender, rows) = mpsc::channel(QUEUE);
        self.bulk_runtime.spawn(async move {
            if node == serving.cluster.node.name {
                let input = serving.session_inputs.lock().get(&session).cloned();
                forward_rows(input, rows).await;
            } else if let Ok(channel) = serving.dial(&node, Purpose::Feed { session }).await {
                let (nothing, _kept) = mpsc::channel::<()>(1);
                bridge::carry(channel, rows, nothing).await;
            }
        });
        sender
    }
}

/// Passes rows from the previous hop into a session's inputs. The sender is weak, so that the
/// previous hop cannot keep a session alive.
async fn forward_rows(input: Option<mpsc::WeakSender<ToHop>>, mut rows: mpsc::Receiver<ToHop>) {
    while let Some(rows @ ToHop::Rows(_)) = rows.recv().await
        && let Some(input) = input.as_ref().and_then(mpsc::WeakSender::upgrade)
    {
        input.send(rows).await.ok();
    }
}

impl ServedSession {
    fn new(opening: SessionRequest, admission: Admission) -> Self {
        Self {
            session: admission.worker.session(opening.tokens + 1),
            opening,
            admission,
            received: 0,
            out_of_order: BTreeMap::new(),
            in_progress: VecDeque::new(),
            next: None,
        }
    }

    /// Relays rows to the worker and outputs from it. Returns why the session has ended.
    async fn run(
        mut self,
        mut inputs: mpsc::Receiver<ToHop>,
        outputs: &mpsc::Sender<FromHop>,
    ) -> String {
        let SessionRequest {
            blocks,
            tokens,
            mode,
            ..
        } = self.opening;
        let session = self.session.id;
        let evicted = self.admission.evicted.clone();
        let local_server = self.admission.local_server.clone();
        let entry_node = self.opening.session.node.clone();
        let serving = self.admission.serving.clone();
        let mut keep_alive = tokio::time::interval(KEEP_ALIVE.into());
        keep_alive.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let working = async {
            (self.session.worker.send(ToWorker::Open {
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
                        ToHop::Rows(rows) => self.receive_rows(rows).await?,
                        ToHop::ForwardTo(to) => self.next = to.map(|(node, id)| (id.clone(), serving.feed(node, id))),
                    },
                    answer = self.session.answers.recv() => {
                        let output = self.forward_output(answer.ok_or("its worker was lost")?)?;
                        if let Some(output) = output {
                            outputs.send(output).await.ok();
                        }
                    }
                    _ = keep_alive.tick() => {
                        outputs.try_send(FromHop::Received(self.received)).ok();
                        self.check_worker();
                    }
                }
            }
        };
        let entry_lost = async {
            while serving.cluster.health.of(&entry_node.name).is_none()
                || serving.state_of(&entry_node) != NodeState::Down
            {
                clock::sleep(KEEP_ALIVE).await;
            }
        };
        tokio::select! {
            ended = working => { let ended: Result<(), String> = ended; ended.err().unwrap_or_default() }
            () = evicted.cancelled() => match local_server.stop.is_cancelled() {
                true => "it was stopped".to_owned(),
                false => format!("it is {}", local_server.status().state.as_str()),
            },
            () = entry_lost => format!("{} is down to it", entry_node.name),
            () = outputs.closed() => String::new(),
        }
    }

    /// Gives the worker the rows that are next in order, each of them once.
    async fn receive_rows(&mut self, rows: Rows) -> Result<(), String> {
        let row_bytes = self.admission.row_bytes;
        let is_backward = self.opening.mode == Mode::Backward;
        // A backward pass is sent the inputs, and then as many rows of gradients.
        let most = self.opening.tokens * if is_backward { 2 } else { 1 };
        if rows.position >= rows.end
            || rows.end > most
            || rows.data.len() != (rows.end - rows.position) * row_bytes
        {
            return Err("it was sent rows that do not fit".to_owned());
        }
        let is_due = rows.position <= self.received;
        let has_room = self.out_of_order.len() < QUEUE;
        let adds_rows = self
            .out_of_order
            .get(&rows.position)
            .is_none_or(|r| r.end < rows.end);
        if is_due || (has_room && adds_rows) {
            self.out_of_order.insert(rows.position, rows);
        }
        while let Some(first) = self
            .out_of_order
            .first_entry()
            .filter(|first| *first.key() <= self.received)
        {
            let Rows {
                position,
                end,
                mut data,
            } = first.remove();
            if end > self.received {
                data.drain(..(self.received - position) * row_bytes);
                self.received = end;
                if !is_backward || end == most {
                    self.in_progress
                        .push_back((end.min(self.opening.tokens), clock::now()));
                }
                let session = self.session.id;
                self.session
                    .worker
                    .send(ToWorker::Rows { session, data })
                    .await;
            }
        }
        Ok(())
    }

    /// Sends the worker's output to the next hop. Returns the entry node's copy, unless it has
    /// those rows.
    fn forward_output(&mut self, answer: Answer) -> Result<Option<FromHop>, String> {
        let (rows, pace) = match answer {
            Answer::Rows(rows, pace) => (rows, pace),
            Answer::Refused(failure) => return Err(failure.message),
            _ => return Ok(None),
        };
        self.admission
            .local_server
            .record_step(rows.end - rows.position, pace);
        let seconds = self
            .in_progress
            .front()
            .map_or(Duration::ZERO, |(_, at)| clock::now() - *at);
        self.in_progress.retain(|(end, _)| *end > rows.end);
        if rows.end <= self.opening.skip_rows {
            return Ok(None);
        }
        let mut forwarded_to = None;
        if let Some((session, feed)) = &self.next
            && feed.try_send(ToHop::Rows(rows.clone())).is_ok()
        {
            forwarded_to = Some(session.clone());
        }
        Ok(Some(FromHop::Output {
            rows,
            forwarded_to,
            seconds,
        }))
    }

    /// Has the worker replaced if it has hung.
    fn check_worker(&self) {
        let Some((_, since)) = self.in_progress.front() else {
            return;
        };
        let local_server = &self.admission.local_server;
        let silent = clock::now() - self.session.worker.answered().max(*since);
        let state = local_server.state.lock();
        let step = (state.longest_step * state.status.room) as f64 / state.status.speed.compute;
        if silent > HANG_TIMEOUT + (HANG_STEPS * step).into() {
            local_server.hung.notify_waiters();
        }
    }
}

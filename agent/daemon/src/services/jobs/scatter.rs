//! Scatters a dataset from one agent to others. Each receiver fetches its share, and tries again if
//! the channel breaks. Start at `JobService::scatter`.
//!
//! A sender gives a share only to a node that its own command named. Sending skips the jobs' queue,
//! so two scatters never wait for each other.
//!
//! A *share* here is the records that one receiver gets.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, JobId, NodeName, count, list};
use zwerm_dataset::Control;
use zwerm_dataset::jobs::scatter::{self, Shares};
use zwerm_net::Channel;
use zwerm_proto::data::{Report, Scatter};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_proto::{Failure, FailureKind};

use super::data::JOB_THREADS;
use super::{JobFailure, JobService, POLL_INTERVAL, cancelled, failure_of};
use crate::node::clock;

/// How long a receiver waits for a byte. A working sender writes something every second.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a receiver tries without progress, and how long a sender waits to hear of a receiver.
const GIVE_UP_AFTER: Duration = Duration::from_secs(60);

/// The sending side of one scatter.
pub struct Sender {
    shares: Shares,
    /// The receivers, in the order of their shares.
    to: Vec<NodeName>,
    control: Arc<Control>,
    /// The task that copies to each receiver's latest channel.
    bridges: Mutex<HashMap<NodeName, AbortOnDropHandle<()>>>,
    /// Set if reading the source has failed.
    failure: Mutex<Option<Failure>>,
}

impl Sender {
    /// Returns only if reading the source fails.
    async fn source_failure(&self) -> Failure {
        loop {
            clock::sleep(POLL_INTERVAL).await;
            if let Some(failure) = self.failure.lock().take() {
                return failure;
            }
        }
    }

    /// Adds what was sent to the report of what this node has received.
    fn add_to_report(&self, mut report: Report) -> Report {
        let whole = self.shares.whole;
        let sent = format!(
            "sent {} to {}",
            count(whole.records as usize, "record"),
            list(&self.to)
        );
        let has_received_nothing = report.text.is_empty();
        if has_received_nothing {
            report.text = sent;
            report.records = whole.records;
            report.bytes = whole.bytes;
        } else {
            report.text = format!("{sent}; {}", report.text);
        }
        report
    }
}

fn broken(error: impl std::fmt::Display) -> Failure {
    FailureKind::Unreachable.because(format!("the channel broke: {error}"))
}

impl JobService {
    /// Runs this node's part, as the sender, as a receiver, or as both.
    pub(super) async fn scatter(
        &self,
        id: &JobId,
        job: Scatter,
        cancel: &CancellationToken,
    ) -> Result<Report, JobFailure> {
        let began = clock::now();
        let mut report = if job.from == self.cluster.node.name {
            self.send_and_receive(id, &job, cancel).await?
        } else {
            let received = self.receive_if_named(id, &job, cancel).await?;
            received.unwrap_or_default()
        };
        report.seconds = clock::now() - began;
        Ok(report)
    }

    /// Sends all shares, and meanwhile receives this node's own, if it has one.
    async fn send_and_receive(
        &self,
        id: &JobId,
        job: &Scatter,
        cancel: &CancellationToken,
    ) -> Result<Report, JobFailure> {
        let sender = self.start_sender(id, job, cancel).await?;
        let both = async {
            futures::join!(
                self.receive_if_named(id, job, cancel),
                self.await_receivers(id, &sender, cancel)
            )
        };
        let ended = tokio::select! {
            (received, sent) = both => received.and_then(|report| sent.map(|()| report)),
            failure = sender.source_failure() => Err(JobFailure::here(failure)),
        };
        self.senders.lock().remove(id);
        sender.control.cancel();
        sender.bridges.lock().clear();
        Ok(sender.add_to_report(ended?.unwrap_or_default()))
    }

    /// Receives this node's share. `None` if the job gives it none.
    async fn receive_if_named(
        &self,
        id: &JobId,
        job: &Scatter,
        cancel: &CancellationToken,
    ) -> Result<Option<Report>, JobFailure> {
        let this_node = &self.cluster.node.name;
        if !job.to.iter().any(|(node, _)| node == this_node) {
            return Ok(None);
        }
        let receiving = self.run_queued(id, cancel, |control| self.receive(id, job, control));
        receiving.await.map(Some)
    }

    /// Divides the source into shares, and lets receivers connect.
    async fn start_sender(
        &self,
        id: &JobId,
        job: &Scatter,
        cancel: &CancellationToken,
    ) -> Result<Arc<Sender>, JobFailure> {
        let (to, weights): (_, Vec<_>) = job.to.iter().cloned().unzip();
        let source = job.source.clone();
        let reading = async |control: Arc<Control>| {
            let shares = JOB_THREADS.run(move || Shares::new(&source, &weights, &control));
            shares.await.map_err(JobFailure::here)
        };
        let sender = Arc::new(Sender {
            shares: self.run_cancellable(id, cancel, reading).await?,
            to,
            control: self.control(),
            bridges: Mutex::default(),
            failure: Mutex::default(),
        });
        self.senders.lock().insert(id.clone(), sender.clone());
        Ok(sender)
    }

    /// Returns when every other receiver has ended, with the first failure among them.
    async fn await_receivers(
        &self,
        id: &JobId,
        sender: &Sender,
        cancel: &CancellationToken,
    ) -> Result<(), JobFailure> {
        let others = sender
            .to
            .iter()
            .filter(|node| **node != self.cluster.node.name);
        let mut waiting: Vec<_> = others
            .map(|node| (node, self.incarnation_of(node)))
            .collect();
        let began = clock::now();
        let mut faults = Vec::new();
        loop {
            waiting.retain(|&(node, incarnation)| {
                faults.extend(match self.status_on(id, node, incarnation) {
                    Ok(Some(share)) if share.state.has_ended() => {
                        share.has_failed().then(|| failure_of(&share))
                    }
                    Ok(None) if clock::now() - began > GIVE_UP_AFTER => {
                        let text =
                            format!("{node} has said nothing of the job for {GIVE_UP_AFTER}");
                        Some(JobFailure::here(FailureKind::TimedOut.because(text)))
                    }
                    Ok(_) => return true,
                    Err(fault) => Some(fault),
                });
                false
            });
            if waiting.is_empty() {
                return faults.into_iter().next().map_or(Ok(()), Err);
            }
            let text = format!("sending to {}", list(waiting.iter().map(|(node, _)| node)));
            self.update(id, |local_job| local_job.status.text = text);
            cancel
                .run_until_cancelled(clock::sleep(POLL_INTERVAL))
                .await
                .ok_or_else(cancelled)?;
        }
    }

    /// Starts sending a receiver its share, on the channel that it opened with
    /// [`Purpose::Scatter`].
    pub fn accept_receiver(&self, from: &NodeName, id: &JobId, channel: Channel) {
        if let Ok((sender, stream)) = self.start_sending_share(id, from) {
            (sender.bridges.lock()).insert(from.clone(), self.bridge(channel, stream));
        }
    }

    /// Starts sending that node's share, and returns the stream's other end.
    fn start_sending_share(
        &self,
        id: &JobId,
        to: &NodeName,
    ) -> Result<(Arc<Sender>, UnixStream), Failure> {
        let sender = self.senders.lock().get(id).cloned();
        let sender = sender.ok_or_else(|| broken("the sender is not ready"))?;
        let share = sender.to.iter().position(|node| node == to);
        let share = share.ok_or_else(|| broken("it has no share"))?;
        let sending = sender.clone();
        let (mut ours, theirs) = UnixStream::pair().map_err(broken)?;
        drop(JOB_THREADS.run(move || {
            // A broken channel is the receiver's to repair. Any other failure ends the job.
            if let Err(failure) = sending.shares.send(share, &mut ours, &sending.control)
                && failure.kind != FailureKind::Unreachable
            {
                *sending.failure.lock() = Some(failure);
            }
            Ok(())
        }));
        Ok((sender, theirs))
    }

    /// Copies between a channel and the blocking stream that the dataset code uses.
    fn bridge(&self, mut channel: Channel, stream: UnixStream) -> AbortOnDropHandle<()> {
        const BUFFER: usize = 256 << 10;
        let carrying = async move {
            stream.set_nonblocking(true)?;
            let mut stream = tokio::net::UnixStream::from_std(stream)?;
            tokio::io::copy_bidirectional_with_sizes(&mut channel.lane, &mut stream, BUFFER, BUFFER)
                .await
        };
        AbortOnDropHandle::new(
            self.bulk_runtime
                .spawn(async move { drop::<io::Result<_>>(carrying.await) }),
        )
    }

    /// Fetches this node's share, and reconnects for as long as there is progress.
    async fn receive(
        &self,
        id: &JobId,
        job: &Scatter,
        control: Arc<Control>,
    ) -> Result<Report, JobFailure> {
        let from = &job.from;
        let mut last_progress = clock::now();
        let trying = async {
            loop {
                let total = None;
                control.gauge.begin("connecting", from, total);
                let failure = match self.fetch(id, job, control.clone()).await {
                    Err(failure) if failure.kind == FailureKind::Unreachable => failure,
                    ended => return ended,
                };
                control.check_cancelled()?;
                if control
                    .gauge
                    .read()
                    .is_some_and(|p| p.phase == scatter::RECEIVING && p.done > 0)
                {
                    last_progress = clock::now();
                } else if clock::now() - last_progress > GIVE_UP_AFTER {
                    let text = format!("{from} has sent nothing for {GIVE_UP_AFTER}: {failure}");
                    return Err(FailureKind::TimedOut.because(text));
                }
                clock::sleep(POLL_INTERVAL).await;
            }
        };
        let hint = "run it again, and it goes on from where it stopped";
        tokio::select! {
            ended = trying => ended.map_err(JobFailure::here),
            JobFailure { blames, failure } = self.partner_failure(id, std::slice::from_ref(from)) => {
                Err(JobFailure { blames, failure: failure.hint(hint) })
            }
        }
    }

    /// One attempt to receive this node's share, from the sender here or over a channel.
    async fn fetch(
        &self,
        id: &JobId,
        job: &Scatter,
        control: Arc<Control>,
    ) -> Result<Report, Failure> {
        let Scatter {
            from,
            target,
            existing,
            ..
        } = job.clone();
        let (mut stream, _bridge) = if from == self.cluster.node.name {
            let (_, stream) = self.start_sending_share(id, &from)?;
            (stream, None)
        } else {
            let purpose = Purpose::Scatter { job: id.clone() };
            let channel = self.cluster.network.open(&from, LaneClass::Bulk, &purpose);
            let channel = channel.await.map_err(broken)?;
            let (ours, theirs) = UnixStream::pair().map_err(broken)?;
            (ours, Some(self.bridge(channel, theirs)))
        };
        stream
            .set_read_timeout(Some(READ_TIMEOUT.into()))
            .map_err(broken)?;
        let id = id.clone();
        let this_node = self.cluster.node.name.clone();
        JOB_THREADS
            .run(move || {
                scatter::receive(
                    &target,
                    existing,
                    &id,
                    &this_node,
                    &mut stream,
                    from.as_str(),
                    &control,
                )
            })
            .await
    }
}

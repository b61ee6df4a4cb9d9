//! Scatter between agents. Each receiver fetches its share, and tries again if the channel breaks.
//!
//! A sender gives a share only to a node that its own command named. It takes no turn in the queue,
//! so two scatters never wait for each other.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zwerm_core::cluster::{Duration, JobId, NodeName, count, list};
use zwerm_dataset::Control;
use zwerm_dataset::jobs::share::{self, Shares};
use zwerm_net::Channel;
use zwerm_proto::data::{Report, Scatter};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;
use zwerm_proto::{Failure, FailureKind};

use super::data::WORK;
use super::{Fault, JobService, TICK, cancelled, fault_of};
use crate::node::clock;

/// A sender says something every second.
const SILENCE: Duration = Duration::from_secs(20);
/// How long a receiver tries without getting anything, and a node may say nothing of the job.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Sender {
    shares: Shares,
    to: Vec<NodeName>,
    control: Arc<Control>,
    /// Each receiver's last channel.
    bridges: Mutex<HashMap<NodeName, AbortOnDropHandle<()>>>,
    /// What went wrong with the source.
    failure: Mutex<Option<Failure>>,
}

fn broken(error: impl std::fmt::Display) -> Failure {
    FailureKind::Unreachable.because(format!("the channel broke: {error}"))
}

impl JobService {
    pub(super) async fn scatter(
        &self,
        id: &JobId,
        job: Scatter,
        cancel: &CancellationToken,
    ) -> Result<Report, Fault> {
        let (own, began) = (&self.cluster.node.name, clock::now());
        let receiving = async {
            match job.to.iter().any(|(node, _)| node == own) {
                true => (self
                    .take_turn(id, cancel, |control| self.receive(id, &job, control))
                    .await)
                    .map(Some),
                false => Ok(None),
            }
        };
        let mut report = if job.from == *own {
            let sender = self.offer(id, &job, cancel).await?;
            let both =
                async { futures::join!(receiving, self.await_receivers(id, &sender, cancel)) };
            let spoilt = async {
                loop {
                    clock::sleep(TICK).await;
                    if let Some(failure) = sender.failure.lock().take() {
                        return failure;
                    }
                }
            };
            let ended = tokio::select! {
                (received, sent) = both => received.and_then(|own| sent.map(|()| own)),
                failure = spoilt => Err((None, failure)),
            };
            self.senders.lock().remove(id);
            sender.control.cancel();
            sender.bridges.lock().clear();
            let (mut report, whole) = (ended?.unwrap_or_default(), sender.shares.whole);
            let sent = format!(
                "sent {} to {}",
                count(whole.records as usize, "record"),
                list(&sender.to)
            );
            match report.text.is_empty() {
                true => {
                    (report.text, report.records, report.bytes) = (sent, whole.records, whole.bytes)
                }
                false => report.text = format!("{sent}; {}", report.text),
            }
            report
        } else {
            receiving.await?.unwrap_or_default()
        };
        report.seconds = clock::now() - began;
        Ok(report)
    }

    async fn offer(
        &self,
        id: &JobId,
        job: &Scatter,
        cancel: &CancellationToken,
    ) -> Result<Arc<Sender>, Fault> {
        let ((to, weights), source): ((_, Vec<_>), _) =
            (job.to.iter().cloned().unzip(), job.source.clone());
        let reading = async |control: Arc<Control>| {
            let shares = WORK.run(move || Shares::new(&source, &weights, &control));
            shares.await.map_err(|failure| (None, failure))
        };
        let sender = Arc::new(Sender {
            shares: self.supervise(id, cancel, reading).await?,
            to,
            control: self.control(),
            bridges: Mutex::default(),
            failure: Mutex::default(),
        });
        self.senders.lock().insert(id.clone(), sender.clone());
        Ok(sender)
    }

    /// Returns when each of the others has ended, with the first one's fault.
    async fn await_receivers(
        &self,
        id: &JobId,
        sender: &Sender,
        cancel: &CancellationToken,
    ) -> Result<(), Fault> {
        let others = sender
            .to
            .iter()
            .filter(|node| **node != self.cluster.node.name);
        let mut waiting: Vec<_> = others.map(|node| (node, self.life_of(node))).collect();
        let (began, mut faults) = (clock::now(), Vec::new());
        loop {
            waiting.retain(|&(node, life)| {
                faults.extend(match self.share_of(id, node, life) {
                    Ok(Some(share)) if share.state.has_ended() => {
                        share.has_failed().then(|| fault_of(&share))
                    }
                    Ok(None) if clock::now() - began > PATIENCE => {
                        let text = format!("{node} has said nothing of the job for {PATIENCE}");
                        Some((None, FailureKind::TimedOut.because(text)))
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
            self.update(id, |entry| entry.status.text = text);
            cancel
                .run_until_cancelled(clock::sleep(TICK))
                .await
                .ok_or_else(cancelled)?;
        }
    }

    /// Answers [`Purpose::Scatter`].
    pub fn accept_receiver(&self, from: &NodeName, id: &JobId, channel: Channel) {
        if let Ok((sender, stream)) = self.serve(id, from) {
            (sender.bridges.lock()).insert(from.clone(), self.bridge(channel, stream));
        }
    }

    /// Starts sending that node's share, and returns the stream's other end.
    fn serve(&self, id: &JobId, to: &NodeName) -> Result<(Arc<Sender>, UnixStream), Failure> {
        let sender = self.senders.lock().get(id).cloned();
        let sender = sender.ok_or_else(|| broken("the sender is not ready"))?;
        let share = sender.to.iter().position(|node| node == to);
        let (share, own) = (
            share.ok_or_else(|| broken("it has no share"))?,
            sender.clone(),
        );
        let (mut ours, theirs) = UnixStream::pair().map_err(broken)?;
        drop(WORK.run(move || {
            let failure = own.shares.send(share, &mut ours, &own.control).err();
            if let Some(failure) =
                failure.filter(|failure| failure.kind != FailureKind::Unreachable)
            {
                *own.failure.lock() = Some(failure);
            }
            Ok(())
        }));
        Ok((sender, theirs))
    }

    fn bridge(&self, mut channel: Channel, stream: UnixStream) -> AbortOnDropHandle<()> {
        const BUFFER: usize = 256 << 10;
        let carrying = async move {
            stream.set_nonblocking(true)?;
            let mut stream = tokio::net::UnixStream::from_std(stream)?;
            tokio::io::copy_bidirectional_with_sizes(&mut channel.lane, &mut stream, BUFFER, BUFFER)
                .await
        };
        AbortOnDropHandle::new(
            self.bulk
                .spawn(async move { drop::<io::Result<_>>(carrying.await) }),
        )
    }

    async fn receive(
        &self,
        id: &JobId,
        job: &Scatter,
        control: Arc<Control>,
    ) -> Result<Report, Fault> {
        let (from, mut fed) = (&job.from, clock::now());
        let trying = async {
            loop {
                control.gauge.begin("connecting", from, None);
                let failure = match self.fetch(id, job, control.clone()).await {
                    Err(failure) if failure.kind == FailureKind::Unreachable => failure,
                    ended => return ended,
                };
                control.check()?;
                if control
                    .gauge
                    .read()
                    .is_some_and(|p| p.phase == share::RECEIVING && p.done > 0)
                {
                    fed = clock::now();
                } else if clock::now() - fed > PATIENCE {
                    let text = format!("{from} has sent nothing for {PATIENCE}: {failure}");
                    return Err(FailureKind::TimedOut.because(text));
                }
                clock::sleep(TICK).await;
            }
        };
        let hint = "run it again, and it goes on from where it stopped";
        tokio::select! {
            ended = trying => ended.map_err(|failure| (None, failure)),
            (node, failure) = self.partner_failure(id, std::slice::from_ref(from)) => Err((node, failure.hint(hint))),
        }
    }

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
            (self.serve(id, &from)?.1, None)
        } else {
            let purpose = Purpose::Scatter { job: id.clone() };
            let channel = self.cluster.network.open(&from, LaneClass::Bulk, &purpose);
            let (channel, (ours, theirs)) = (
                channel.await.map_err(broken)?,
                UnixStream::pair().map_err(broken)?,
            );
            (ours, Some(self.bridge(channel, theirs)))
        };
        stream
            .set_read_timeout(Some(SILENCE.into()))
            .map_err(broken)?;
        let (id, own) = (id.clone(), self.cluster.node.name.clone());
        WORK.run(move || {
            share::receive(
                (&target, existing),
                (&id, &own),
                &mut stream,
                from.as_str(),
                &control,
            )
        })
        .await
    }
}

//! A channel as two queues, so that a session on another node looks like one on this.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use zwerm_core::cluster::{Duration, NodeName};
use zwerm_net::{Channel, ConnectError, lane};
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::frame::{MAX_FRAME, read_bytes};
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::Purpose;

use super::{Serving, batches};
use crate::node::clock;

/// Once one side has no more use for it, a lane that is not free again by then is closed.
const PARTING: Duration = Duration::from_secs(2);

/// Each direction ends with an empty frame when its queue does. The lane is then free again.
pub async fn carry<Out: Serialize, In: DeserializeOwned>(
    mut channel: Channel,
    mut outgoing: mpsc::Receiver<Out>,
    incoming: mpsc::Sender<In>,
) {
    let (mut reader, mut writer) = lane::split(&mut channel.lane);
    let writing = async {
        batches::write_all(&mut writer, &mut outgoing).await?;
        writer.write_u32(0).await?;
        writer.flush().await
    };
    let reading = async move {
        let listening = async {
            while let frame @ [_, ..] = &read_bytes(&mut reader, MAX_FRAME).await?[..] {
                incoming.send(Cbor.decode(frame)?).await.ok();
            }
            Ok(())
        };
        tokio::select! {
            result = listening => result,
            () = async { incoming.closed().await; clock::sleep(PARTING).await } => {
                Err(io::ErrorKind::TimedOut.into())
            }
        }
    };
    if futures::try_join!(writing, reading).is_ok() {
        channel.release();
    }
}

impl Serving {
    pub(super) async fn dial(
        &self,
        node: &NodeName,
        purpose: Purpose,
    ) -> Result<Channel, ConnectError> {
        self.cluster
            .network
            .open(node, LaneClass::Bulk, &purpose)
            .await
    }
}

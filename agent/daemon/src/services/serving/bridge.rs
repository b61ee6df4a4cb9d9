//! Connects a channel to two queues, so that a session on another node looks like a local one.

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

/// Once this side has stopped reading, the other has this long to end its direction.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Copies `outgoing` to the channel, and the channel to `incoming`. Each direction ends with an
/// empty frame when its queue does. The lane is then returned to the pool.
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
            () = async { incoming.closed().await; clock::sleep(CLOSE_TIMEOUT).await } => {
                Err(io::ErrorKind::TimedOut.into())
            }
        }
    };
    if futures::try_join!(writing, reading).is_ok() {
        channel.release();
    }
}

impl Serving {
    /// Opens a channel to that node, on a lane for bulk data.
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

//! The ways to a node: dialling it, having it dial, and a circuit through another.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use zwerm_core::cluster::NodeName;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::LaneClass;
use zwerm_proto::peer::{Call, Purpose, Reply};

use crate::admission::within_limit;
use crate::lane::move_to;
use crate::pool::expect_node;
use crate::swarm::Order;
use crate::wire::Wire;
use crate::{ConnectError, Direction, Endpoint, Lane, Peer};

/// How long a route is given before the next is tried beside it.
const HEAD_START: Duration = Duration::from_secs(1);
/// Time for the kernel to send its first packet twice.
const CONNECT_LIMIT: Duration = Duration::from_millis(2_500);
const CALL_LIMIT: Duration = Duration::from_secs(6);

#[derive(Clone, Debug)]
pub enum Route {
    /// To one of these addresses.
    Direct(Vec<String>),
    /// The node is called, and asked to open a lane to this one by a route of its own.
    Back,
    Relayed(Detour),
}

/// A way to the holder of `key`, through a relay at which that has a reservation.
#[derive(Clone, Debug)]
pub struct Detour {
    pub relay: NodeName,
    /// The relay's.
    pub addresses: Vec<String>,
    pub key: String,
}

impl Endpoint {
    /// Connects for calls.
    pub async fn dial_through(&self, detours: &[Detour]) -> Result<Arc<Peer>, ConnectError> {
        let upgrade = async |detour| {
            let circuit = self.circuit(detour, LaneClass::Control).await?;
            (self.upgrader.clone().upgrade(circuit, Direction::Dialled)).await
        };
        let (id, muxer) = first_of(detours.iter().map(upgrade).collect()).await?;
        let (sender, result) = oneshot::channel();
        self.orders.send(Order::Adopt(id, muxer, sender)).await.ok();
        within_limit(async { result.await.map_err(|_| ConnectError::TimedOut) }).await
    }

    /// Has that node relay to this one. What is returned ends when it no longer does.
    pub async fn reserve(
        &self,
        relay: &NodeName,
        addresses: &[String],
    ) -> Result<impl Future<Output = ()> + use<>, ConnectError> {
        let reserve = async |class| {
            self.reach_relay(relay, addresses, class).await?;
            self.pool.relays(class).reserve(relay).await
        };
        let (mut control, mut bulk) =
            tokio::try_join!(reserve(LaneClass::Control), reserve(LaneClass::Bulk))?;
        Ok(async move {
            tokio::select! {
                () = control.lost() => {}
                () = bulk.lost() => {}
            }
        })
    }

    /// Answers [`Call::DialBack`].
    pub async fn lend_lane(
        &self,
        node: &NodeName,
        mut routes: Vec<Route>,
        class: LaneClass,
    ) -> Result<(), ConnectError> {
        routes.retain(|route| !matches!(route, Route::Back));
        let (mut lane, peer) = self.new_lane(node, &routes, class).await?;
        Cbor.write(&mut lane, &Purpose::Lent { class }).await?;
        Ok(self.pool.clone().serve(lane, peer, class)?)
    }

    /// Opens a new lane for tensors to that address, and closes it. The error is
    /// [`ConnectError::TimedOut`] only if the port is open, as a frozen agent's is.
    pub async fn try_address(&self, node: &NodeName, address: &str) -> Result<(), ConnectError> {
        let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer");
        let connecting = tokio::time::timeout(CONNECT_LIMIT, Wire::connect(address));
        let wire = connecting.await.map_err(silent)??;
        let (_, peer) = self.pool.maker.over(wire, LaneClass::Bulk).await?;
        expect_node(node, &peer, address)
    }

    /// The same for a route.
    pub async fn try_route(&self, node: &NodeName, route: &Route) -> Result<(), ConnectError> {
        self.lane_by(node, route, LaneClass::Bulk).await.map(drop)
    }

    pub(crate) async fn new_lane(
        &self,
        node: &NodeName,
        routes: &[Route],
        class: LaneClass,
    ) -> Result<(Lane, Arc<Peer>), ConnectError> {
        let tries = routes.iter().map(|route| self.lane_by(node, route, class));
        first_of(tries.collect()).await
    }

    async fn lane_by(
        &self,
        node: &NodeName,
        route: &Route,
        class: LaneClass,
    ) -> Result<(Lane, Arc<Peer>), ConnectError> {
        match route {
            Route::Direct(addresses) => {
                let (lane, peer) = self.pool.dial(node, addresses, class).await?;
                Ok((lane, Arc::new(peer)))
            }
            Route::Back => self.borrow_lane(node, class).await,
            Route::Relayed(detour) => {
                let circuit = self.circuit(detour, class).await?;
                let (lane, peer) = self.pool.maker.over(circuit, class).await?;
                expect_node(node, &peer, "the circuit's end").map(|()| (lane, Arc::new(peer)))
            }
        }
    }

    async fn borrow_lane(
        &self,
        node: &NodeName,
        class: LaneClass,
    ) -> Result<(Lane, Arc<Peer>), ConnectError> {
        let asking = async {
            let cause = match self.call(node, Call::DialBack { class }, CALL_LIMIT).await {
                Ok(Reply::Done) => {
                    tokio::time::sleep(CONNECT_LIMIT).await;
                    "its lane did not arrive".to_owned()
                }
                Ok(Reply::Failed { cause }) => cause,
                Ok(_) => "it gave an answer to another call".to_owned(),
                Err(error) => error.to_string(),
            };
            io::Error::other(format!("{node} was asked to dial, and did not: {cause}"))
        };
        let (mut lane, peer) = tokio::select! {
            Ok(loan) = self.pool.await_loan(node, class) => loan,
            error = asking => return Err(error.into()),
        };
        move_to(&mut lane, &Handle::current())?;
        Ok((lane, peer))
    }

    async fn circuit(&self, detour: &Detour, class: LaneClass) -> Result<Wire, ConnectError> {
        let (relay, to) = (&detour.relay, detour.key.parse().map_err(io::Error::other)?);
        self.reach_relay(relay, &detour.addresses, class).await?;
        self.pool.relays(class).open(relay, to).await
    }

    async fn reach_relay(
        &self,
        relay: &NodeName,
        addresses: &[String],
        class: LaneClass,
    ) -> Result<(), ConnectError> {
        let lane = async {
            let (mut lane, peer) = self.pool.dial(relay, addresses, class).await?;
            Cbor.write(&mut lane, &Purpose::Relay { class }).await?;
            move_to(&mut lane, self.pool.runtime(class))?;
            Ok((lane, peer))
        };
        self.pool.relays(class).reach(relay, lane).await
    }
}

/// The first to succeed. Each starts when the one before has failed or had its head start. If all
/// fail, the error is that of the first.
async fn first_of<T>(
    tries: Vec<impl Future<Output = Result<T, ConnectError>>>,
) -> Result<T, ConnectError> {
    let (mut waiting, mut running) = (tries.into_iter().enumerate(), FuturesUnordered::new());
    let mut failure = io::Error::other("no way to it is known").into();
    loop {
        if let Some((index, next)) = waiting.next() {
            running.push(async move { (index, next.await) });
        }
        tokio::select! {
            ended = running.next() => match ended {
                Some((_, Ok(result))) => return Ok(result),
                Some((0, Err(error))) => failure = error,
                Some(_) => {}
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if waiting.len() > 0 => {}
        }
    }
}

//! Opens channels and connections by the three routes to a node: dialling it, asking it to dial
//! back, and a circuit through a relay.
//!
//! Start at `Endpoint::open`. The agent decides which routes to try, and in what order.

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

use crate::admission::with_handshake_timeout;
use crate::lane::move_to;
use crate::pool::expect_node;
use crate::raw_stream::RawStream;
use crate::swarm::Command;
use crate::{Channel, ConnectError, Direction, Endpoint, Lane, Peer};

/// How long a route is tried alone before the next one is started too.
const FALLBACK_DELAY: Duration = Duration::from_secs(1);
/// The time allowed for a TCP connection. It is long enough for the kernel to retransmit a SYN
/// once.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2_500);
/// The time allowed for the call that asks a node to dial back.
const DIAL_BACK_TIMEOUT: Duration = Duration::from_secs(6);

/// A way to get a new lane to a node.
#[derive(Clone, Debug)]
pub enum Route {
    /// Dial any of these addresses.
    Direct(Vec<String>),
    /// Call the node, and ask it to open a lane to this one.
    DialBack,
    Relayed(RelayRoute),
}

/// A route to the holder of `key`, through a relay at which it has a reservation.
#[derive(Clone, Debug)]
pub struct RelayRoute {
    pub relay: NodeName,
    /// The relay's addresses.
    pub addresses: Vec<String>,
    pub key: String,
}

impl Endpoint {
    /// Opens a channel on an idle lane, or on a new one by the first of `routes` that works. Call
    /// it on the runtime that is to serve the lane.
    pub async fn open(
        &self,
        node: &NodeName,
        routes: impl Future<Output = Vec<Route>>,
        class: LaneClass,
        purpose: &Purpose,
    ) -> Result<Channel, ConnectError> {
        // Boxed, so that the usual case of an idle lane does not carry its size.
        let new_lane = async {
            Box::pin(async { Ok(self.new_lane(node, &routes.await, class).await?.0) }).await
        };
        self.pool.open(node, new_lane, class, purpose).await
    }

    /// Opens a connection for calls, over a circuit through the first relay that works.
    pub async fn dial_through(
        &self,
        relay_routes: &[RelayRoute],
    ) -> Result<Arc<Peer>, ConnectError> {
        let upgrade = async |relay_route| {
            let circuit = self.circuit(relay_route, LaneClass::Control).await?;
            (self.upgrader.clone().upgrade(circuit, Direction::Dialled)).await
        };
        let (id, muxer) = first_success(relay_routes.iter().map(upgrade).collect()).await?;
        let (sender, result) = oneshot::channel();
        self.commands
            .send(Command::Adopt(id, muxer, sender))
            .await
            .ok();
        with_handshake_timeout(async { result.await.map_err(|_| ConnectError::TimedOut) }).await
    }

    /// Asks `relay` to pass on circuits to this agent. The returned future completes when it no
    /// longer does.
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

    /// Answers [`Call::DialBack`]: opens a lane to `node`, on which that node then opens channels.
    pub async fn dial_back(
        &self,
        node: &NodeName,
        mut routes: Vec<Route>,
        class: LaneClass,
    ) -> Result<(), ConnectError> {
        routes.retain(|route| !matches!(route, Route::DialBack));
        let (mut lane, peer) = self.new_lane(node, &routes, class).await?;
        Cbor.write(&mut lane, &Purpose::Lent { class }).await?;
        Ok(self.pool.clone().serve(lane, peer, class)?)
    }

    /// Tests an address by opening a bulk lane and closing it. The error is
    /// [`ConnectError::TimedOut`] only if the port is open, as a frozen agent's is.
    pub async fn try_address(&self, node: &NodeName, address: &str) -> Result<(), ConnectError> {
        let no_answer = |_| io::Error::new(io::ErrorKind::TimedOut, "no answer");
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, RawStream::connect(address));
        let raw = connecting.await.map_err(no_answer)??;
        let (_, peer) = self.pool.connector.handshake(raw, LaneClass::Bulk).await?;
        expect_node(node, &peer, address)
    }

    /// Tests a route by opening a bulk lane and closing it.
    pub async fn try_route(&self, node: &NodeName, route: &Route) -> Result<(), ConnectError> {
        self.connect_by(node, route, LaneClass::Bulk)
            .await
            .map(drop)
    }

    pub(crate) async fn new_lane(
        &self,
        node: &NodeName,
        routes: &[Route],
        class: LaneClass,
    ) -> Result<(Lane, Arc<Peer>), ConnectError> {
        let attempts = routes
            .iter()
            .map(|route| self.connect_by(node, route, class));
        first_success(attempts.collect()).await
    }

    async fn connect_by(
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
            Route::DialBack => self.request_dial_back(node, class).await,
            Route::Relayed(relay_route) => {
                let circuit = self.circuit(relay_route, class).await?;
                let (lane, peer) = self.pool.connector.handshake(circuit, class).await?;
                expect_node(node, &peer, "the circuit's end").map(|()| (lane, Arc::new(peer)))
            }
        }
    }

    /// Asks `node` by call to open a lane to this agent, and waits for that lane.
    async fn request_dial_back(
        &self,
        node: &NodeName,
        class: LaneClass,
    ) -> Result<(Lane, Arc<Peer>), ConnectError> {
        // This ends only in failure. On success the lane arrives first, and wins the `select!`.
        let asking = async {
            let cause = match self
                .call(node, Call::DialBack { class }, DIAL_BACK_TIMEOUT)
                .await
            {
                Ok(Reply::Done) => {
                    tokio::time::sleep(CONNECT_TIMEOUT).await;
                    "its lane did not arrive".to_owned()
                }
                Ok(Reply::Failed { cause }) => cause,
                Ok(_) => "it gave an answer to another call".to_owned(),
                Err(error) => error.to_string(),
            };
            io::Error::other(format!("{node} was asked to dial, and did not: {cause}"))
        };
        let (mut lane, peer) = tokio::select! {
            Ok(dialled_back) = self.pool.await_dial_back(node, class) => dialled_back,
            error = asking => return Err(error.into()),
        };
        move_to(&mut lane, &Handle::current())?;
        Ok((lane, peer))
    }

    /// Joins the route's relay if needed, and opens a circuit through it.
    async fn circuit(
        &self,
        relay_route: &RelayRoute,
        class: LaneClass,
    ) -> Result<RawStream, ConnectError> {
        let relay = &relay_route.relay;
        let to = relay_route.key.parse().map_err(io::Error::other)?;
        self.reach_relay(relay, &relay_route.addresses, class)
            .await?;
        self.pool.relays(class).open(relay, to).await
    }

    /// Joins the relay over a new lane, unless it is joined already.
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
        self.pool.relays(class).ensure_joined(relay, lane).await
    }
}

/// Returns the first attempt to succeed. Each starts when the one before has failed or run for
/// [`FALLBACK_DELAY`], as in Happy Eyeballs. If all fail, the error is the first attempt's.
async fn first_success<T>(
    attempts: Vec<impl Future<Output = Result<T, ConnectError>>>,
) -> Result<T, ConnectError> {
    let mut waiting = attempts.into_iter().enumerate();
    let mut running = FuturesUnordered::new();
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
            () = tokio::time::sleep(FALLBACK_DELAY), if waiting.len() > 0 => {}
        }
    }
}

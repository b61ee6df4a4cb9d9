//! Tests of endpoints on real loopback sockets. They are inside the crate so that they can corrupt
//! a certificate chain.

use std::sync::Arc;
use std::time::Duration as StdDuration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio_rustls::TlsConnector;
use zwerm_core::cluster::{Duration, Incarnation, Role};
use zwerm_proto::PROTOCOL;
use zwerm_proto::frame::Encoding::Cbor;
use zwerm_proto::handshake::{AgentHello, Hello, LaneClass, Refusal, RefusalKind, Verdict};
use zwerm_proto::peer::{Call, Purpose, Reply};

use crate::*;

/// A gate with an empty roster, so that every peer is new to it.
struct EmptyRoster(AgentHello);

impl Gate for EmptyRoster {
    fn hello(&self) -> AgentHello {
        self.0.clone()
    }

    fn admit(&self, peer: &Peer) -> Result<(), Refusal> {
        peer.identity.check_expiry()
    }

    fn refused(&self, _: Option<Ends>, _: &Refusal) {}
}

struct Agent {
    endpoint: Endpoint,
    inbox: Inbox,
    address: String,
}

impl Agent {
    async fn start(credential: Credential) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let gate = Arc::new(EmptyRoster(AgentHello {
            incarnation: Incarnation(1),
            instance: rand::random(),
            port: address.port(),
            admission: None,
            plain_lanes: false,
        }));
        let (endpoint, inbox) =
            Endpoint::start(credential, gate, listener, Handle::current()).unwrap();
        Self {
            endpoint,
            inbox,
            address: address.to_string(),
        }
    }

    async fn open(&self, host: &Self) -> Result<Channel, ConnectError> {
        let routes = async { vec![Route::Direct(vec![host.address.clone()])] };
        self.endpoint
            .open(
                &"host".parse().unwrap(),
                routes,
                LaneClass::Bulk,
                &Purpose::Messages,
            )
            .await
    }
}

fn credential(
    authority: &Authority,
    name: &str,
    role: Role,
    lifetime: Option<Duration>,
) -> Credential {
    authority
        .invite(role, lifetime, &[])
        .accept(&name.parse().unwrap())
}

async fn pair() -> (Agent, Agent) {
    let lab = Authority::new("lab");
    let start = |name| Agent::start(credential(&lab, name, Role::Node, None));
    (start("host").await, start("guest").await)
}

#[tokio::test]
async fn strangers_are_refused_on_calls_and_lanes_and_told_why() {
    let lab = Authority::new("lab");
    let mut host = Agent::start(credential(&lab, "host", Role::Node, None)).await;
    let mut damaged = credential(&lab, "guest", Role::Node, None);
    *damaged.chain.invitation.last_mut().unwrap() ^= 1;
    let mut borrowed = credential(&lab, "guest", Role::Node, None);
    borrowed.chain = credential(&lab, "guest", Role::Node, None).chain;
    let foreign = credential(&Authority::new("lab"), "guest", Role::Node, None);
    let mut expired = credential(&lab, "guest", Role::Node, Some(Duration::ZERO));
    while expired.identity().check_expiry().is_ok() {
        expired = credential(&lab, "guest", Role::Node, Some(Duration::ZERO));
    }
    let cases = [
        (foreign, RefusalKind::OtherCluster, "another cluster"),
        (damaged, RefusalKind::Damaged, "damaged"),
        (borrowed, RefusalKind::Damaged, "damaged"),
        (expired, RefusalKind::Expired, "expired at"),
        (
            credential(&lab, "guest", Role::Viewer, None),
            RefusalKind::Role,
            "viewer",
        ),
    ];
    for (credential, kind, expected_text) in cases {
        let guest = Agent::start(credential).await;
        for error in [
            guest.endpoint.dial(&host.address).await.err(),
            guest.open(&host).await.err(),
        ] {
            match error {
                Some(ConnectError::Refused(refusal)) if refusal.kind == kind => {
                    assert!(refusal.text.contains(expected_text), "{refusal}");
                }
                other => panic!("expected {kind:?}, got {other:?}"),
            }
        }
    }
    assert!(host.inbox.events.try_recv().is_err() && host.inbox.channels.try_recv().is_err());
}

#[tokio::test]
async fn calls_made_at_once_all_get_their_own_reply() {
    let (mut host, guest) = pair().await;
    let name = guest
        .endpoint
        .dial(&host.address)
        .await
        .unwrap()
        .identity
        .name
        .clone();
    tokio::spawn(async move {
        while let Some(event) = host.inbox.events.recv().await {
            if let SwarmEvent::Call {
                call: Call::Events { after, .. },
                responder,
                from,
            } = event
            {
                responder.send(Reply::Command {
                    result: Ok(format!("{} {after}", from.name)),
                });
            }
        }
        drop(host);
    });
    let call = |after| {
        guest.endpoint.call(
            &name,
            Call::Events {
                after,
                of: "n0".parse().unwrap(),
                most: 1,
            },
            StdDuration::from_secs(10),
        )
    };
    for (after, reply) in futures::future::join_all((0..40).map(call))
        .await
        .into_iter()
        .enumerate()
    {
        assert_eq!(
            reply.unwrap(),
            Reply::Command {
                result: Ok(format!("guest {after}"))
            }
        );
    }
}

#[tokio::test]
async fn a_released_lane_carries_the_next_channel() {
    let (mut host, guest) = pair().await;
    let mut sources = Vec::new();
    for round in 0..3u8 {
        let sent: Vec<u8> = (0..700_001u32)
            .map(|index| (index % 251) as u8 ^ round)
            .collect();
        let mut opened = guest.open(&host).await.unwrap();
        let mut accepted = host.inbox.channels.recv().await.unwrap();
        let mut received = vec![0; sent.len()];
        let writing = async {
            opened.lane.write_all(&sent).await?;
            opened.lane.flush().await
        };
        tokio::try_join!(writing, accepted.channel.lane.read_exact(&mut received)).unwrap();
        assert!(received == sent);
        sources.push(accepted.peer.ends.unwrap().remote);
        opened.release();
        accepted.channel.release();
        while guest.endpoint.pool.idle_lanes() == 0 {
            tokio::task::yield_now().await;
        }
    }
    assert_eq!(sources, [sources[0]; 3]);
}

/// What a service may do wrong, or merely late, at the end of a channel.
#[derive(Clone, Copy, Debug)]
enum Ending {
    OpenerLeavesBytesUnread,
    AcceptorLeavesBytesUnread,
    AcceptorReadsAhead,
    AcceptorIsStillWriting,
}

#[tokio::test]
async fn no_byte_of_one_channel_reaches_the_next_and_none_of_the_next_is_lost() {
    for ending in [
        Ending::OpenerLeavesBytesUnread,
        Ending::AcceptorLeavesBytesUnread,
        Ending::AcceptorReadsAhead,
        Ending::AcceptorIsStillWriting,
    ] {
        let (mut host, guest) = pair().await;
        let mut opened = guest.open(&host).await.unwrap();
        let mut accepted = host.inbox.channels.recv().await.unwrap();
        let first_lane = accepted.peer.ends.unwrap().remote;
        let near = &mut opened.lane;
        let far = &mut accepted.channel.lane;
        match ending {
            Ending::OpenerLeavesBytesUnread => Cbor.write(far, &"old").await.unwrap(),
            Ending::AcceptorIsStillWriting => {}
            _ => Cbor.write(near, &"old").await.unwrap(),
        }
        opened.release();
        tokio::task::yield_now().await;
        let mut next = guest.open(&host).await.unwrap();
        Cbor.write(&mut next.lane, &"question").await.unwrap();
        match ending {
            Ending::AcceptorReadsAhead => {
                let mut buffered = tokio::io::BufReader::new(far);
                assert_eq!(Cbor.read::<String>(&mut buffered).await.unwrap(), "old");
            }
            Ending::AcceptorIsStillWriting => Cbor.write(far, &"late").await.unwrap(),
            _ => {}
        }
        accepted.channel.release();

        let mut incoming = host.inbox.channels.recv().await.unwrap();
        assert_ne!(incoming.peer.ends.unwrap().remote, first_lane, "{ending:?}");
        let lane = &mut incoming.channel.lane;
        assert_eq!(Cbor.read::<String>(lane).await.unwrap(), "question");
        Cbor.write(lane, &"answer").await.unwrap();
        assert_eq!(Cbor.read::<String>(&mut next.lane).await.unwrap(), "answer");
        assert_eq!(guest.endpoint.pool.idle_lanes(), 0, "{ending:?}");
    }
}

#[tokio::test]
async fn a_heartbeat_is_answered_while_a_flood_of_calls_is_not() {
    let (mut host, guest) = pair().await;
    guest.endpoint.dial(&host.address).await.unwrap();
    let name = "host".parse().unwrap();
    let limit = StdDuration::from_secs(10);
    let answering = async {
        let mut unanswered = Vec::new();
        while let Some(event) = host.inbox.events.recv().await {
            match event {
                SwarmEvent::Call {
                    call: Call::Pulse { digest },
                    responder,
                    ..
                } => responder.send(Reply::Pulse { digest }),
                SwarmEvent::Call { responder, .. } => unanswered.push(responder),
                _ => {}
            }
        }
    };
    let flood = (0..500).map(|_| guest.endpoint.call(&name, Call::Ping, limit));
    let beating = async {
        for digest in 0..20 {
            let reply = guest.endpoint.call(&name, Call::Pulse { digest }, limit);
            assert_eq!(reply.await.unwrap(), Reply::Pulse { digest });
        }
    };
    tokio::select! {
        biased;
        _ = futures::future::join_all(flood) => panic!("the flood ended before the heartbeats"),
        () = answering => panic!("the host stopped"),
        () = beating => {}
    }
}

#[tokio::test]
async fn an_agent_recognises_its_own_address_and_survives_garbage() {
    let (host, guest) = pair().await;
    assert!(matches!(
        host.endpoint.dial(&host.address).await,
        Err(ConnectError::Itself)
    ));
    for noise in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0x16; 900], &[0x13; 900]] {
        let mut socket = TcpStream::connect(&host.address).await.unwrap();
        socket.write_all(noise).await.unwrap();
        socket.shutdown().await.unwrap();
        socket.read_to_end(&mut Vec::new()).await.ok();
    }
    assert!(guest.endpoint.dial(&host.address).await.is_ok());
}

#[tokio::test]
async fn a_relay_carries_many_lanes_at_once_and_far_more_than_its_default_limit() {
    let lab = Authority::new("lab");
    let [host, relay, guest] =
        ["host", "relay", "guest"].map(|name| credential(&lab, name, Role::Node, None));
    let name = host.identity().name.clone();
    let key = host.identity().key.clone();
    let (mut host, relay, guest) =
        tokio::join!(Agent::start(host), Agent::start(relay), Agent::start(guest));
    let relay_route = RelayRoute {
        relay: "relay".parse().unwrap(),
        addresses: vec![relay.address.clone()],
        key,
    };
    let open = || {
        let routes = async { vec![Route::Relayed(relay_route.clone())] };
        (guest.endpoint).open(&name, routes, LaneClass::Bulk, &Purpose::Messages)
    };
    let refusal = open().await.err().unwrap().to_string();
    assert!(refusal.contains("relay does not relay to it"), "{refusal}");

    let reserving = host
        .endpoint
        .reserve(&relay_route.relay, &relay_route.addresses);
    let lost = reserving.await.unwrap();
    let sent: Vec<u8> = (0..1_000_003u32).map(|index| (index % 251) as u8).collect();
    let send = async |_| {
        let mut channel = open().await.unwrap();
        channel.lane.write_all(&sent).await.unwrap();
        channel.lane.flush().await.unwrap();
        channel
    };
    let receiving = async {
        for _ in 0..40 {
            let mut accepted = host.inbox.channels.recv().await.unwrap();
            let mut received = vec![0; sent.len()];
            (accepted.channel.lane.read_exact(&mut received).await).unwrap();
            assert!(received == sent && accepted.peer.ends.is_none());
        }
    };
    tokio::join!(futures::future::join_all((0..40).map(send)), receiving);
    assert!(relay.endpoint.traffic()[&name].0 > 40_000_000);

    let mut flooded = open().await.unwrap();
    drop(host.inbox.channels.recv().await);
    while flooded.lane.write_all(&sent).await.is_ok() {}

    relay.endpoint.close_circuits(&name);
    lost.await;
}

#[tokio::test]
async fn a_silent_connection_times_out_and_does_not_block_members() {
    let (host, guest) = pair().await;
    let mut silent = TcpStream::connect(&host.address).await.unwrap();
    assert!(guest.endpoint.dial(&host.address).await.is_ok());
    assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn another_protocol_version_gets_a_clear_refusal() {
    #[derive(serde::Serialize)]
    struct Later {
        protocol: u32,
        chain: &'static str,
    }
    let (host, _) = pair().await;
    let tls = tls::LaneTls::new(&libp2p::identity::Keypair::generate_ed25519()).unwrap();
    let socket = TcpStream::connect(&host.address).await.unwrap();
    let connecting = TlsConnector::from(tls.client).connect("host".try_into().unwrap(), socket);
    let mut lane = connecting.await.unwrap();
    let protocol = PROTOCOL + 1;
    let chain = "of another kind";
    Cbor.write(&mut lane, &Later { protocol, chain })
        .await
        .unwrap();
    let hello: Hello = Cbor.read(&mut lane).await.unwrap();
    let verdict: Verdict = Cbor.read(&mut lane).await.unwrap();
    let expected_text = format!(
        "one side speaks protocol {protocol}, and the other {}",
        hello.protocol
    );
    assert_eq!(
        verdict.refusal,
        Some(RefusalKind::Version.because(expected_text))
    );
}

//! Who is let in, and who may command.

use std::fs;

use rustix::process::Signal;
use zwerm_core::cluster::{Incarnation, NodeId, NodeName};
use zwerm_net::{Credential, Domain, dial_as_console};
use zwerm_proto::FailureKind;
use zwerm_proto::command::{Action, AllreduceJob, Command, CommandId, CommandResult, Source};
use zwerm_proto::console::{ReplyPart, Request, Update};
use zwerm_proto::frame::Encoding::Cbor;

use crate::harness::{Sandbox, block_on, copy_files, credential, free_address, signal, until};

fn await_expiry(token: &str) {
    until("the token has expired", || {
        credential(token).identity().check_expiry().is_err()
    });
}

#[test]
fn an_agent_with_a_bad_token_stops_and_is_told_why() {
    let sandbox = Sandbox::with_cluster(1);
    // All use one state folder.
    let join = |name: &str, token: &str| {
        sandbox.agent(
            "x",
            &format!("--name {name} --listen 127.0.0.1:0 --join {token}"),
        )
    };
    let token = sandbox.zwerm("cluster invite --role node").ok();
    join("x", &token[..token.len() - 9])
        .end()
        .fails(4, &["token is damaged"]);
    join("x", "hunter2").end().fails(4, &["not a zwerm token"]);
    join("x", &sandbox.zwerm("cluster invite --role viewer").ok())
        .end()
        .fails(4, &["role viewer"]);
    join("n0", &token)
        .end()
        .fails(4, &["refused", "the name n0 is taken"]);
    let expired = sandbox
        .zwerm("cluster invite --role node --expires 0s")
        .ok();
    await_expiry(&expired);
    join("x", &expired).end().fails(4, &["expired at"]);

    sandbox
        .zwerm(&format!(
            "cluster init other --address {} --context other.toml",
            sandbox.first_address()
        ))
        .ok();
    let foreign = sandbox
        .zwerm("cluster invite --role node --context other.toml")
        .ok();
    join("x", &foreign)
        .end()
        .fails(4, &["refused", "another cluster (\"other\")"]);
    sandbox
        .zwerm("status --context other.toml")
        .fails(4, &["refused", "another cluster"]);
    assert!(
        sandbox
            .zwerm("events")
            .ok()
            .contains("belongs to another cluster")
    );
    assert_eq!(sandbox.states(""), "n0 up");

    // None of that has spoilt the state folder.
    let _x = join("x", &token);
    sandbox.await_states("", "n0 up, x up");
}

#[test]
fn a_token_must_be_shown_before_it_expires_and_then_its_holder_stays() {
    let sandbox = Sandbox::with_cluster(1);
    let invite = |role: &str, more: &str| {
        sandbox
            .zwerm(&format!(
                "cluster invite --role {role} --expires 12s {more}"
            ))
            .ok()
    };
    let (node, person) = (invite("node", ""), invite("viewer", ""));
    let later = free_address();
    let late_token = invite("node", &format!("--address {later}"));
    let late = sandbox.join("late", &late_token);
    let early = sandbox.join("early", &node);
    sandbox
        .zwerm(&format!("cluster join {person} --context early.toml"))
        .ok();
    sandbox.await_states("", "early up, n0 up");
    late.await_log("waiting for an agent");
    signal(early.child.id(), Signal::TERM);
    early.end().ok();
    await_expiry(&late_token);

    let _early = sandbox.agent("early", &format!("--listen {later} --join {node}"));
    late.end().fails(4, &["refused late", "expired at"]);
    sandbox.await_states("--context early.toml", "early up, n0 up");
    sandbox
        .zwerm(&format!("cluster join {person} --context late.toml"))
        .fails(4, &["expired at"]);

    // A newcomer accepts the old node that it was sent to.
    let token = sandbox
        .zwerm(&format!("cluster invite --role node --address {later}"))
        .ok();
    let _new = sandbox.join("new", &token);
    sandbox.await_states("--agent new/agent.sock", "early up, n0 up, new up");
}

#[test]
fn of_agents_that_ask_for_one_name_at_once_one_gets_it() {
    let sandbox = Sandbox::with_cluster(1);
    let line = format!(
        "--name x --listen 127.0.0.1:0 --join {}",
        sandbox.zwerm("cluster invite --role node").ok()
    );
    sandbox.signal_agent("n0", Signal::STOP);
    let mut rivals = ["a", "b", "c"].map(|state| sandbox.agent(state, &line));
    rivals
        .iter()
        .for_each(|rival| rival.await_log("listens on"));
    sandbox.signal_agent("n0", Signal::CONT);
    until("two have stopped", || {
        rivals
            .iter_mut()
            .filter_map(|rival| rival.child.try_wait().unwrap())
            .count()
            == 2
    });
    assert_eq!(
        rivals
            .iter()
            .filter(|rival| rival.log().contains("is taken"))
            .count(),
        2
    );
    sandbox.await_states("", "n0 up, x up");
    sandbox.zwerm("allreduce --probe 1MB --nodes n0,x").ok();
}

#[test]
fn a_copied_state_folder_is_refused() {
    let sandbox = Sandbox::with_cluster(2);
    copy_files(&sandbox.path("n1"), &sandbox.path("twin"));
    let twin = sandbox.agent("twin", "--listen 127.0.0.1:0");
    twin.await_log("already has the key of n1");
    assert_eq!(sandbox.json("nodes")["nodes"][1]["incarnation"], 1);
    sandbox.zwerm("allreduce --probe 1MB").ok();
}

#[test]
fn only_an_operator_commands() {
    let sandbox = Sandbox::with_cluster(2);
    for role in ["viewer", "node", "operator"] {
        let token = sandbox.zwerm(&format!("cluster invite --role {role}")).ok();
        sandbox
            .zwerm(&format!("cluster join {token} --context {role}.toml"))
            .ok();
        assert_eq!(
            sandbox.states(&format!("--context {role}.toml")),
            "n0 up, n1 up"
        );
        sandbox
            .zwerm(&format!(
                "cluster invite --role operator --context {role}.toml"
            ))
            .fails(4, &["authority"]);
    }
    for line in [
        "allreduce --probe 1KB",
        "step trigger --run r",
        "step cancel n0:1:1 --yes",
    ] {
        sandbox
            .zwerm(&format!("{line} --context viewer.toml"))
            .fails(4, &["viewer"]);
        sandbox
            .zwerm(&format!("{line} --context node.toml"))
            .fails(4, &["node"]);
    }
    sandbox
        .zwerm("allreduce --probe 1KB --context operator.toml")
        .ok();

    sandbox
        .zwerm("allreduce --probe 1KB --agent n0/agent.sock")
        .ok();
    sandbox
        .zwerm("step trigger n1:1:1 --agent n0/agent.sock")
        .fails(4, &["that node alone"]);
}

/// The console's own check is passed over here, and n0 passes each command on to n1.
#[test]
fn the_agent_that_carries_a_command_out_checks_its_signer_and_does_it_once() {
    let sandbox = Sandbox::with_cluster(2);
    let [viewer, operator] = ["viewer", "operator"]
        .map(|role| credential(&sandbox.zwerm(&format!("cluster invite --role {role}")).ok()));
    let address = sandbox.first_address();
    let send = |signer: &Credential, incarnation| -> CommandResult {
        let target = NodeId {
            name: "n1".parse().unwrap(),
            incarnation: Incarnation(incarnation),
        };
        let (to, id) = (target.name.clone(), CommandId(7));
        let source = Source::Probe { bytes: 4 };
        let job = AllreduceJob {
            id: "once".parse().unwrap(),
            nodes: vec![to.clone()],
            source,
            timeout: None,
        };
        let signed = signer.sign(
            Domain::Command,
            &Command {
                id,
                target,
                action: Action::Allreduce(job),
                issued: 0,
            },
        );
        block_on(async {
            let (mut lane, _) = dial_as_console(&operator, &address).await.unwrap();
            Cbor.write(&mut lane, &Request::Signed { id, to, signed })
                .await
                .unwrap();
            match Cbor.read(&mut lane).await.unwrap() {
                Update::Result { result, .. } => result,
                other => panic!("{other:?}"),
            }
        })
    };
    assert_eq!(send(&viewer, 1).unwrap_err().kind, FailureKind::Denied);
    assert!(
        send(&operator, 9)
            .unwrap_err()
            .message
            .contains("restarted")
    );
    assert_eq!(
        [send(&operator, 1), send(&operator, 1)],
        [(); 2].map(|()| Ok("started job once on n1".into()))
    );
    assert_eq!(
        sandbox.zwerm("events").ok().matches("eve asked to").count(),
        1
    );
}

#[test]
fn a_captured_question_is_not_answered_again() {
    let sandbox = Sandbox::with_cluster(1);
    let operator = credential(&sandbox.zwerm("cluster invite --role operator").ok());
    let (to, id) = ("n0".parse::<NodeName>().unwrap(), CommandId(7));
    let command = Command {
        id,
        target: NodeId {
            name: to.clone(),
            incarnation: Incarnation(1),
        },
        action: Action::RunDoctor { peers: Vec::new() },
        issued: 0,
    };
    let signed = operator.sign(Domain::Command, &command);
    let request = Box::new(Request::Signed { id, to, signed });
    let request = Request::Stream { request };
    let is_answered = || {
        block_on(async {
            let address = sandbox.first_address();
            let (mut lane, _) = dial_as_console(&operator, &address).await.unwrap();
            Cbor.write(&mut lane, &request).await.unwrap();
            loop {
                match Cbor.read(&mut lane).await.unwrap() {
                    Update::Part {
                        part: ReplyPart::Doctor { .. },
                    } => return Ok(()),
                    Update::Part {
                        part: ReplyPart::Failed(failure),
                    } => return Err(failure.kind),
                    _ => {}
                }
            }
        })
    };
    assert_eq!(
        [is_answered(), is_answered()],
        [Ok(()), Err(FailureKind::Denied)]
    );
}

#[test]
fn a_context_is_secret_and_is_not_replaced_unasked() {
    use std::os::unix::fs::PermissionsExt;
    let sandbox = Sandbox::new();
    sandbox.zwerm("cluster init lab --address 127.0.0.1:1").ok();
    let context = sandbox.path("context.toml");
    let before = fs::read(&context).unwrap();
    assert_eq!(
        context.metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    sandbox
        .zwerm("cluster init lab --address 127.0.0.1:1")
        .fails(2, &["lose the keys", "--yes"]);
    assert_eq!(fs::read(&context).unwrap(), before);
    sandbox
        .zwerm("cluster init lab --address 0.0.0.0:7411 --yes")
        .fails(2, &["not dialled"]);
}

//! Agents finding one another, leaving and coming back, and refusing to start wrongly.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::{Ran, Sandbox, free_address, signal, until};

#[test]
fn agents_start_in_any_order_and_go_on_without_the_first() {
    let sandbox = Sandbox::new();
    let [first, second, third] = [(); 3].map(|()| free_address());
    sandbox
        .zwerm(&format!("cluster init lab --address {first}"))
        .ok();
    let token = sandbox.zwerm("cluster invite --role node").ok();
    sandbox.zwerm("status").fails(6, &["no agent", &first]);

    let b = sandbox.agent("b", &format!("--name b --listen {second} --join {token}"));
    let c = sandbox.agent("c", &format!("--name c --listen {third} --join {token}"));
    b.await_log("waiting for an agent");
    let a = sandbox.agent("a", &format!("--name a --listen {first} --join {token}"));
    sandbox.zwerm("wait --for nodes=3 --timeout 60s").ok();
    sandbox.await_states("--agent c/agent.sock", "a up, b up, c up");

    drop(a);
    sandbox.await_states("", "a down, b up, c up");
    for agent in [b, c] {
        signal(agent.child.id(), Signal::TERM);
        assert!(!agent.log().contains(&token));
        assert_eq!(agent.end().status, 0);
    }
    assert!(!sandbox.path("b/agent.sock").exists() && !sandbox.path("b/agent.pid").exists());

    // No token, no name, no first agent, and one of them somewhere else.
    let _b = sandbox.agent("b", &format!("--listen {second}"));
    let _c = sandbox.agent("c", &format!("--listen {}", free_address()));
    sandbox.await_states("", "a down, b up, c up");
    assert_eq!(
        sandbox.json("allreduce --probe 1MB")["nodes"],
        serde_json::json!(["b", "c"])
    );
}

#[test]
fn a_node_that_is_lost_is_named_with_the_reason() {
    let sandbox = Sandbox::with_cluster(4);
    assert_eq!(sandbox.json("status")["healthy"], true);
    let ways = [
        ("n0", Signal::STOP, "stopped answering"),
        ("n1", Signal::KILL, "not running"),
        ("n2", Signal::TERM, "was stopped"),
    ];
    ways.iter()
        .for_each(|(node, how, _)| sandbox.signal_agent(node, *how));
    sandbox.await_states("", "n0 down, n1 down, n2 down, n3 up");
    let findings = sandbox.json("why")["findings"].clone();
    for (index, (node, _, reason)) in ways.into_iter().enumerate() {
        let finding = &findings[index];
        assert_eq!(
            (&finding["nodes"][0], &finding["severity"]),
            (&node.into(), &"grave".into())
        );
        assert!(
            finding["text"].as_str().unwrap().contains(reason),
            "{finding}"
        );
    }
    assert_eq!(sandbox.zwerm("status").status, 3);
    sandbox
        .zwerm("wait --for healthy --timeout 2s")
        .fails(5, &["timed out", "is down"]);

    sandbox.signal_agent("n0", Signal::CONT);
    assert_eq!(sandbox.json("local up --dir .")["started"], 2);
    sandbox.zwerm("wait --for healthy --timeout 60s").ok();
}

#[test]
fn local_up_restarts_an_agent_that_is_still_dying() {
    let sandbox = Sandbox::with_cluster(2);
    for _ in 0..5 {
        sandbox.signal_agent("n1", Signal::KILL);
        assert_eq!(sandbox.json("local up --dir .")["started"], 1);
    }
}

#[test]
fn events_are_followed_live_and_outlast_a_restart() {
    let sandbox = Sandbox::with_cluster(2);
    let mut follower = sandbox
        .command("zwerm", "events --follow --json")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(lines.any(|line| line.contains("agent_started")));
    sandbox.zwerm("allreduce --probe 1KB --nodes n1").ok();
    assert!(
        lines
            .any(|line| line.contains(r#""node":"n1""#) && line.contains("ada asked to start job"))
    );
    follower.kill().and_then(|()| follower.wait()).unwrap();

    sandbox.zwerm("local down --dir .").ok();
    sandbox.zwerm("local up --dir .").ok();
    let events = sandbox.zwerm("events").ok();
    assert_eq!(events.matches("listens on").count(), 4, "{events}");
}

/// More nodes than one watches, so that some are known only by their announcements.
#[test]
fn twenty_agents_see_one_another_and_average() {
    let sandbox = Sandbox::with_cluster(20);
    assert_eq!(
        sandbox.json("allreduce --probe 300KB")["nodes"]
            .as_array()
            .unwrap()
            .len(),
        20
    );
}

#[test]
fn readings_arrive_for_every_node() {
    let sandbox = Sandbox::with_cluster(2);
    until("both have readings", || {
        let nodes = sandbox.json("nodes");
        (0..2).all(|node| nodes["nodes"][node]["readings"]["memory_total"].as_u64() > Some(1 << 20))
    });
}

#[test]
fn an_agent_that_cannot_start_says_why() {
    let sandbox = Sandbox::with_cluster(1);
    let start = |line: &str| Ran::of(&mut sandbox.command("zwermd", line));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    start(&format!("--state-dir x --listen {address}")).fails(1, &[&address, "already in use"]);
    start("--state-dir n0 --listen 127.0.0.1:0").fails(1, &["is in use by the agent with pid"]);
    start("--state-dir x --listen 127.0.0.1:0").fails(2, &["belongs to no cluster", "--join"]);
    start("--set net.heartbaet=1s").fails(2, &["net.heartbaet", "\"net.heartbeat\""]);
    start("--set net.heartbeat=fast").fails(2, &["net.heartbeat", "not a time"]);
    fs::write(
        sandbox.path("agent.toml"),
        "\u{feff}[log]\r\nlevle = 'debug'\r\n",
    )
    .unwrap();
    start("--config agent.toml").fails(2, &["agent.toml", "log.levle", "\"log.level\""]);
    start("--config none.toml").fails(2, &["none.toml", "No such file"]);

    sandbox
        .zwerm("local up --dir . --nodes 2 --set log.lvl=info")
        .fails(2, &["n1", "log.lvl", "log.level"]);
    sandbox.zwerm("local up --dir . --nodes 2").ok();
    assert_eq!(sandbox.json("step bogus")["error"]["kind"], "usage");
    sandbox
        .zwerm("status --agent none.sock")
        .fails(6, &["none.sock"]);
}

#[test]
fn a_folder_too_deep_for_a_socket_path_still_works() {
    let sandbox = Sandbox::new();
    let deep = "d".repeat(150);
    sandbox
        .zwerm(&format!("local up --dir {deep} --nodes 1"))
        .ok();
    let states = sandbox.states(&format!("--agent {deep}/n0/agent.sock"));
    sandbox.zwerm(&format!("local down --dir {deep}")).ok();
    assert_eq!(states, "n0 up");
}

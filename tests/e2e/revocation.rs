//! Shutting out a node, a person or an invitation, and keeping secrets out of what is printed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use rustix::process::Signal;
use tokio::io::AsyncReadExt;
use zwerm_core::cluster::SECRET_PREFIXES;
use zwerm_net::dial_as_console;

use crate::harness::{Sandbox, block_on, credential, until};

#[test]
fn a_revoked_node_stops_and_stays_out_even_of_a_node_that_was_away() {
    let sandbox = Sandbox::with_cluster(2);
    let token = sandbox.zwerm("cluster invite --role node").ok();
    let (x, y) = (sandbox.join("x", &token), sandbox.join("y", &token));
    for via in ["n0", "n1"] {
        sandbox.await_states(
            &format!("--agent {via}/agent.sock"),
            "n0 up, n1 up, x up, y up",
        );
    }
    sandbox.signal_agent("n1", Signal::KILL);
    sandbox.signal_agent("y", Signal::KILL);
    drop(y);
    sandbox
        .zwerm("cluster revoke x")
        .fails(2, &["for good", "--yes"]);
    sandbox.zwerm("cluster revoke x --yes").ok();
    sandbox.zwerm("cluster revoke y --yes").ok();
    x.end().fails(4, &["ada has revoked the key of x"]);
    sandbox.await_states("", "n0 up, n1 down");

    sandbox.zwerm("local down --dir .").ok();
    sandbox.zwerm("local up --dir .").ok();
    sandbox.await_states("--agent n1/agent.sock", "n0 up, n1 up");
    sandbox.signal_agent("n0", Signal::KILL);
    for name in ["x", "y", "y"] {
        let words = format!("revoked the key of {name}");
        sandbox.join(name, &token).end().fails(4, &[&words]);
    }

    sandbox.zwerm("local up --dir .").ok();
    fs::remove_dir_all(sandbox.path("x")).unwrap();
    let new_token = sandbox.zwerm("cluster invite --role node").ok();
    let _new = sandbox.join("x", &new_token);
    sandbox.await_states("", "n0 up, n1 up, x up");
}

#[test]
fn a_revoked_members_token_admits_nobody_new_and_its_other_holders_stay() {
    let sandbox = Sandbox::with_cluster(1);
    let token = sandbox.zwerm("cluster invite --role operator").ok();
    let join = |name: &str| {
        let token = token.trim();
        sandbox.zwerm(&format!(
            "cluster join {token} --name {name} --context {name}.toml"
        ))
    };
    join("eve").ok();
    join("bob").ok();
    sandbox.zwerm("cluster revoke eve --yes").ok();
    join("mallory").fails(4, &["this invitation was closed"]);
    sandbox.zwerm("nodes --context bob.toml").ok();
    assert!(sandbox.zwerm("cluster list").ok().contains(" closed "));
}

#[test]
fn a_revoked_persons_open_lane_is_cut() {
    let sandbox = Sandbox::with_cluster(2);
    let eve = credential(&sandbox.zwerm("cluster invite --role viewer").ok());
    let address = sandbox.json("nodes")["nodes"][1]["addresses"][0]
        .as_str()
        .unwrap()
        .to_owned();
    block_on(async {
        let (mut lane, _) = dial_as_console(&eve, &address).await.unwrap();
        until("eve is listed", || {
            sandbox.zwerm("cluster list").ok().contains("eve ")
        });
        let mut is_cut = async |limit| tokio::time::timeout(limit, lane.read_u8()).await.is_ok();
        assert!(!is_cut(Duration::from_secs(1)).await);
        sandbox.zwerm("cluster revoke eve --yes").ok();
        assert!(is_cut(Duration::from_secs(5)).await);
        let refusal = dial_as_console(&eve, &sandbox.first_address())
            .await
            .err()
            .unwrap();
        assert!(
            refusal.to_string().contains("revoked the key of eve"),
            "{refusal}"
        );
    });
    assert!(
        sandbox
            .zwerm("events --commands")
            .ok()
            .contains("ada asked to revoke")
    );
}

#[test]
fn a_revoked_invitation_takes_its_holders_with_it() {
    let sandbox = Sandbox::with_cluster(1);
    let [used, unused, person] = ["node", "node", "operator"]
        .map(|role| sandbox.json(&format!("cluster invite --role {role}")));
    let [token, spare, bobs] =
        [&used, &unused, &person].map(|made| made["token"].as_str().unwrap());
    sandbox
        .zwerm(&format!(
            "cluster join {bobs} --name bob --context bob.toml"
        ))
        .ok();
    let x = sandbox.join("x", token);
    sandbox.await_states("", "n0 up, x up");

    let plan = sandbox
        .zwerm(&format!("cluster revoke {token} --dry-run"))
        .ok();
    assert!(plan.contains("on which x came in"), "{plan}");
    let key = unused["key"].as_str().unwrap();
    for what in [token, &key[key.len() - 8..], bobs] {
        sandbox.zwerm(&format!("cluster revoke {what} --yes")).ok();
    }
    x.end().fails(4, &["revoked the invitation of x"]);
    sandbox
        .join("z", spare)
        .end()
        .fails(4, &["revoked the invitation of z"]);
    sandbox
        .zwerm("status --context bob.toml")
        .fails(4, &["revoked the invitation of bob"]);

    let listed = sandbox.json("cluster list");
    let revoked = |kind: &str, field: &str| -> Vec<_> {
        let all = listed[kind].as_array().unwrap().iter();
        all.filter(|one| one["revoked_by"] == "ada")
            .map(|one| one[field].clone())
            .collect()
    };
    assert_eq!(revoked("members", "name"), ["x", "bob"]);
    assert_eq!(revoked("invitations", "key").len(), 3);
    assert!(revoked("invitations", "key").contains(&unused["key"]));
}

#[test]
fn only_an_operator_revokes_and_not_herself() {
    let sandbox = Sandbox::with_cluster(1);
    let token = sandbox.zwerm("cluster invite --role viewer").ok();
    sandbox
        .zwerm(&format!(
            "cluster join {token} --name eve --context eve.toml"
        ))
        .ok();
    for who in ["--context eve.toml", "--agent n0/agent.sock", "--read-only"] {
        sandbox.zwerm(&format!("cluster list {who}")).ok();
        sandbox
            .zwerm(&format!("cluster revoke n0 --yes {who}"))
            .fails(4, &["denied"]);
    }
    sandbox
        .zwerm("cluster revoke ada --yes")
        .fails(1, &["your own key"]);
    sandbox
        .zwerm("cluster revoke nobody --yes")
        .fails(1, &["no member or invitation"]);
}

#[test]
fn secrets_are_only_in_files_of_mode_600() {
    let sandbox = Sandbox::new();
    sandbox
        .zwerm("local up --dir . --nodes 1 --set log.level=trace")
        .ok();
    let token = sandbox.zwerm("cluster invite --role node").ok();
    let _x = sandbox.join("x", &token);
    sandbox.await_states("", "n0 up, x up");
    sandbox.zwerm("record night.jsonl --for 1s").ok();
    for misplaced in [
        "",
        "--json",
        "cluster",
        "node show",
        "--json --context",
        "step cancel",
    ] {
        let ran = sandbox.zwerm(&format!("{misplaced} {token}"));
        assert!(
            ran.status != 0 && !(ran.out + &ran.err).contains(&token[7..40]),
            "{misplaced}"
        );
    }
    for misplaced in ["", "--name", "--set", "--config"] {
        let ran = sandbox.agent("y", &format!("{misplaced} {token}")).end();
        assert!(
            ran.status != 0 && !ran.err.contains(&token[7..40]),
            "{misplaced}"
        );
    }
    let folders = ["", "n0", "x"].map(|folder| fs::read_dir(sandbox.path(folder)).unwrap());
    let mut secret = Vec::new();
    for entry in folders.into_iter().flatten().flatten() {
        let text = fs::read_to_string(entry.path())
            .unwrap_or_default()
            .replace("zwerm1-(secret)", "");
        if SECRET_PREFIXES.iter().any(|prefix| text.contains(prefix)) {
            assert_eq!(
                entry.metadata().unwrap().permissions().mode() & 0o777,
                0o600
            );
            secret.push(entry.file_name());
        }
    }
    assert_eq!(secret, ["context.toml", "identity.json", "identity.json"]);
}

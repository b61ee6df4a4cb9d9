//! The store's barriers, queues, links and jobs, driven through its inputs alone.

use proptest::prelude::*;

use super::*;
use crate::cluster::{Duration, NodeName};

fn node(name: &str) -> NodeName {
    name.parse().unwrap()
}

fn key(name: &str) -> Blob {
    Blob::key_named(name.as_bytes())
}

fn set(name: &str, value: &str) -> Request {
    Request::Set {
        pairs: vec![(key(name), value.into())],
    }
}

fn barrier(size: i64) -> Request {
    Request::Barrier {
        key: key("b"),
        size,
    }
}

fn wait(name: &str) -> Request {
    Request::Wait {
        keys: vec![key(name)],
    }
}

fn empty_store() -> Store {
    Store::new(Spec {
        world_size: Some(2),
        memory: 2_000,
        ..Spec::new("s".parse().unwrap(), node("n0"))
    })
}

/// With clients 0 to 3 on its home.
fn store() -> Store {
    let mut store = empty_store();
    for client in 0..4 {
        ask(
            &mut store,
            client,
            Request::Open {
                protocol: Protocol::Pytorch,
            },
        );
        let process = Process {
            pid: Some(100 + client as u32),
            rank: None,
        };
        ask(&mut store, client, Request::Identify { process });
    }
    store
}

fn ask(store: &mut Store, client: u64, request: Request) -> Vec<(u64, Reply)> {
    store.apply(
        Duration::ZERO,
        &Input::Local {
            client: ClientNo(client),
            request,
        },
    );
    std::iter::from_fn(|| store.poll_local())
        .map(|(client, reply)| (client.0, reply))
        .collect()
}

fn released(store: &mut Store, client: u64, request: Request) -> Vec<u64> {
    let replies = ask(store, client, request).into_iter();
    replies
        .filter(|(_, reply)| *reply == Reply::Released)
        .map(|(client, _)| client)
        .collect()
}

fn attach(store: &mut Store, epoch: u64, confirmed: u64, heard: u64) {
    store.apply(
        Duration::ZERO,
        &Input::Attach {
            node: node("n1"),
            resume: Resume {
                epoch,
                is_new: confirmed == 0,
                confirmed,
                taken: confirmed,
                heard,
            },
        },
    );
}

fn from_n1(first: u64, requests: &[Request]) -> Input {
    let requests = requests
        .iter()
        .map(|request| (ClientNo(0), request.clone()))
        .collect();
    Input::Remote {
        node: node("n1"),
        first,
        requests,
        heard: 0,
    }
}

fn report(store: &Store) -> Contents {
    store.report(
        Duration::from_secs(7),
        &["n0", "n1", "n2"].map(node),
        Detail::FULL,
    )
}

const OPEN: Request = Request::Open {
    protocol: Protocol::Cupy,
};
const NOBODY: [u64; 0] = [];

#[test]
fn those_who_passed_a_barrier_together_wait_for_one_another_again_and_a_latecomer_does_not() {
    let mut store = store();
    for _ in 0..3 {
        assert_eq!(released(&mut store, 1, barrier(2)), NOBODY);
        assert_eq!(released(&mut store, 0, barrier(2)), [0, 1]);
    }
    assert_eq!(released(&mut store, 0, barrier(2)), NOBODY);
    assert_eq!(released(&mut store, 2, barrier(2)), [2]);
    assert_eq!(released(&mut store, 1, barrier(2)), [0, 1]);
    assert_eq!(store.value(&key("b")), Some(&"9".into()));
}

#[test]
fn a_cohort_that_has_lost_a_member_waits_for_another() {
    let mut store = store();
    for client in 0..3 {
        drop(ask(&mut store, client, barrier(3)));
    }
    ask(&mut store, 0, barrier(3));
    ask(&mut store, 2, Request::Close);
    assert_eq!(released(&mut store, 1, barrier(3)), NOBODY);
    assert_eq!(released(&mut store, 3, barrier(3)), [0, 1, 3]);
}

#[test]
fn a_cupy_waiter_that_left_while_the_home_was_away_never_counts() {
    let mut store = store();
    ask(&mut store, 0, Request::Gather);
    let resume = Resume {
        epoch: 1,
        is_new: true,
        confirmed: 0,
        taken: 3,
        heard: 0,
    };
    store.apply(
        Duration::ZERO,
        &Input::Attach {
            node: node("n1"),
            resume,
        },
    );
    store.apply(Duration::ZERO, &from_n1(0, &[OPEN, Request::Gather]));
    store.apply(Duration::ZERO, &from_n1(2, &[Request::Close]));
    assert_eq!(released(&mut store, 1, Request::Gather), [0, 1]);
}

#[test]
fn a_wait_is_listed_under_each_key_that_it_lacks() {
    let mut store = store();
    ask(&mut store, 0, set("b", ""));
    ask(
        &mut store,
        1,
        Request::Wait {
            keys: ["a", "b", "c"].map(key).into(),
        },
    );
    let keys: Vec<_> = report(&store)
        .wait_groups
        .into_iter()
        .flat_map(|wait_group| wait_group.key)
        .collect();
    assert_eq!(keys, ["a", "c"]);
}

#[test]
fn a_write_releases_no_barrier_and_a_failed_compare_no_wait() {
    let mut store = store();
    ask(&mut store, 0, barrier(2));
    ask(&mut store, 1, wait("k"));
    assert_eq!(released(&mut store, 2, set("b", "1")), NOBODY);
    let compare = Request::CompareSet {
        key: key("k"),
        expected: "x".into(),
        value: "y".into(),
    };
    assert_eq!(released(&mut store, 2, compare), NOBODY);
    assert_eq!(released(&mut store, 2, set("k", "")), [1]);
}

#[test]
fn a_push_wakes_the_oldest_waiter_and_the_next_if_that_one_gives_up() {
    let mut store = store();
    for client in [2, 0, 1] {
        ask(&mut store, client, wait("q"));
    }
    assert_eq!(
        released(
            &mut store,
            3,
            Request::Push {
                key: key("q"),
                value: "v".into()
            }
        ),
        [2]
    );
    assert_eq!(released(&mut store, 2, Request::CancelWait), [0]);
    ask(&mut store, 0, Request::Pop { key: key("q") });
    assert_eq!(released(&mut store, 0, Request::Close), NOBODY);
    assert_eq!(store.bytes(), 0);
}

#[test]
fn a_waiter_that_has_left_or_is_out_of_reach_does_not_count_for_cupy() {
    let mut store = store();
    ask(&mut store, 0, Request::Gather);
    ask(&mut store, 0, Request::Close);
    attach(&mut store, 1, 0, 0);
    store.apply(Duration::ZERO, &from_n1(0, &[OPEN, Request::Gather]));
    store.apply(Duration::ZERO, &Input::Detach { node: node("n1") });
    assert_eq!(released(&mut store, 1, Request::Gather), NOBODY);
    assert_eq!(report(&store).wait_groups[0].missing, [node("n1")]);
    attach(&mut store, 1, 2, 0);
    assert_eq!(store.poll_local(), Some((ClientNo(1), Reply::Released)));
    assert_eq!(
        store.unheard(&node("n1"), 0),
        [(ClientNo(0), Reply::Released)]
    );
}

#[test]
fn a_request_that_comes_twice_is_applied_once_and_its_reply_is_kept() {
    let mut store = store();
    let add = Request::Add {
        key: key("n"),
        amount: 1,
    };
    attach(&mut store, 1, 0, 0);
    store.apply(Duration::ZERO, &from_n1(0, &[OPEN, add.clone()]));
    store.apply(Duration::ZERO, &from_n1(1, &[add.clone(), add.clone()]));
    assert!(
        !store.apply(Duration::ZERO, &from_n1(4, &[add])),
        "one is missing before it"
    );
    let totals = [1, 2].map(|number| (ClientNo(0), Reply::Number { number }));
    assert_eq!(store.unheard(&node("n1"), 0), totals);
}

#[test]
fn an_endpoint_that_was_told_more_than_the_store_knows_or_stays_away_is_given_up() {
    let ways: [fn(&mut Store); 3] = [
        |store| attach(store, 1, 3, 0),
        |store| attach(store, 1, 2, 1),
        |store| {
            store.apply(Duration::ZERO, &Input::Detach { node: node("n1") });
            assert!(!store.apply(Duration::from_secs(299), &Input::Tick));
            assert!(store.apply(Duration::from_secs(301), &Input::Tick));
        },
    ];
    for way in ways {
        let mut store = empty_store();
        attach(&mut store, 1, 0, 0);
        store.apply(Duration::ZERO, &from_n1(0, &[OPEN, wait("k")]));
        way(&mut store);
        assert_eq!(
            (store.applied(&node("n1")), report(&store).waiting),
            (None, 0)
        );
    }
}

#[test]
fn a_request_that_does_not_fit_changes_nothing_and_is_its_clients_last() {
    let mut store = store();
    let pairs = vec![(key("a"), "1".into()), (key("b"), vec![0; 2_000].into())];
    assert!(matches!(
        ask(&mut store, 0, Request::Set { pairs })[..],
        [(0, Reply::Refused { .. })]
    ));
    ask(&mut store, 0, set("c", "1"));
    assert_eq!(
        ask(&mut store, 1, Request::CountKeys),
        [(1, Reply::Number { number: 0 })]
    );
}

const TORCH: Request = Request::Open {
    protocol: Protocol::Pytorch,
};

/// Which of those keys a new client of PyTorch's finds.
fn seen_by_a_newcomer(store: &mut Store, names: &[&str]) -> Vec<bool> {
    ask(store, 9, TORCH);
    let check = |name: &&str| {
        let keys = vec![key(name)];
        ask(store, 9, Request::Check { keys }) == [(9, Reply::Checked { is_ready: true })]
    };
    names.iter().map(check).collect()
}

#[test]
fn the_next_job_sees_only_what_the_operator_set_between_jobs() {
    let by_operator = |store: &mut Store, name| {
        let key = key(name);
        let value = "1".into();
        store.apply(Duration::ZERO, &Input::Set { key, value });
    };
    let mut store = empty_store();
    by_operator(&mut store, "setting");
    let bytes = store.bytes();
    ask(&mut store, 0, TORCH);
    ask(&mut store, 0, set("address", "old"));
    let queue = key("queue");
    let value = "x".into();
    ask(&mut store, 0, Request::Push { key: queue, value });
    by_operator(&mut store, "go");
    ask(&mut store, 0, Request::Close);
    let names = ["setting", "address", "queue", "go"];
    assert_eq!(
        seen_by_a_newcomer(&mut store, &names),
        [true, false, false, false]
    );
    assert_eq!((store.bytes(), report(&store).leftovers), (bytes, 3));
    assert_eq!(store.value(&key("address")), Some(&"old".into()));
    ask(&mut store, 9, set("address", "new"));
    assert_eq!(store.value(&key("address")), Some(&"new".into()));
}

#[test]
fn a_restart_ends_no_job_until_its_processes_are_gone_or_stay_away() {
    for (then, is_kept) in [
        ((1, Input::Tick), true),
        ((61, Input::Tick), false),
        ((1, Input::JobEnded), false),
    ] {
        let mut store = empty_store();
        ask(&mut store, 0, TORCH);
        let process = Process {
            rank: None,
            pid: Some(7),
        };
        ask(&mut store, 0, Request::Identify { process });
        ask(&mut store, 0, set("a", "1"));
        store.apply(Duration::ZERO, &Input::Restart);
        assert_eq!(Vec::from_iter(store.cut_off_processes()), [7]);
        store.apply(Duration::from_secs(then.0), &then.1);
        assert_eq!(seen_by_a_newcomer(&mut store, &["a"]), [is_kept]);
    }
}

#[test]
fn the_archive_keeps_within_the_stores_limit() {
    let mut store = empty_store();
    for job in 0..9 {
        ask(&mut store, job, TORCH);
        ask(&mut store, job, set(&job.to_string(), &"x".repeat(600)));
        ask(&mut store, job, Request::Close);
        assert!(report(&store).keys <= 4);
    }
    assert_eq!(seen_by_a_newcomer(&mut store, &["8"]), [false]);
    assert!(store.value(&key("8")).is_some());
}

#[test]
fn cupy_keeps_its_keys_through_a_pause() {
    let cupy = Request::Open {
        protocol: Protocol::Cupy,
    };
    let mut store = empty_store();
    for request in [cupy.clone(), set("a", "1"), Request::Close] {
        ask(&mut store, 0, request);
    }
    assert_eq!(report(&store).leftovers, 0);
    store.apply(Duration::from_secs(61), &Input::Tick);
    ask(&mut store, 1, cupy);
    let found = ask(&mut store, 1, Request::Fetch { key: key("a") });
    assert!(matches!(found[..], [(1, Reply::Found { .. })]));
    assert_eq!(report(&store).leftover_used.as_deref(), Some("a"));
}

#[test]
fn the_missing_are_those_connected_and_beyond_them_the_nodes_that_sent_no_one() {
    for (size, missing) in [(4, vec!["n0"]), (5, vec!["n0", "n1", "n2"])] {
        let mut store = store();
        for client in 0..3 {
            drop(ask(&mut store, client, barrier(size)));
        }
        let wait_group = &report(&store).wait_groups[0];
        assert_eq!(
            (wait_group.arrived, wait_group.longest()),
            (3, Duration::from_secs(7))
        );
        assert_eq!(
            wait_group.missing,
            missing.into_iter().map(node).collect::<Vec<_>>()
        );
        assert_eq!(wait_group.absent[0].process.pid, Some(103));
    }
}

fn any_request() -> impl Strategy<Value = Request> {
    (0..16u8, "[abq]", "[0-9x]{0,300}", 1..4i64).prop_map(|(kind, name, value, number)| {
        let key = key(&name);
        let value = Blob::from(&value[..value.len().min(number as usize * 100)]);
        match kind {
            0 => OPEN,
            1 => TORCH,
            2 => Request::Close,
            3 => Request::Set {
                pairs: vec![(key, value)],
            },
            4 => Request::Add {
                key,
                amount: number,
            },
            5 => Request::Append { key, value },
            6 => Request::Delete { key },
            7 => Request::Push { key, value },
            8 => Request::Pop { key },
            9 | 10 => Request::Wait { keys: vec![key] },
            11 => Request::CancelWait,
            12 => Request::Barrier { key, size: number },
            13 => Request::Gather,
            14 => Request::CompareSet {
                key,
                expected: Blob::default(),
                value,
            },
            _ => Request::Get { keys: vec![key] },
        }
    })
}

proptest! {
    #[test]
    fn the_inputs_that_it_calls_changes_rebuild_it_whole(
        steps in prop::collection::vec((any::<bool>(), 0..3u64, any_request()), 0..120),
    ) {
let mut live = empty_store();
let mut rebuilt = empty_store();
        attach(&mut live, 1, 0, 0);
        attach(&mut rebuilt, 1, 0, 0);
        for (is_local, client, request) in steps {
let client = ClientNo(client);
let first = live.applied(&node("n1")).unwrap();
            let input = match is_local {
                true => Input::Local { client, request },
                false => Input::Remote { node: node("n1"), first, requests: vec![(client, request)], heard: 0 },
            };
            if live.apply(Duration::ZERO, &input) {
                rebuilt.apply(Duration::ZERO, &input);
            }
            live.local.clear();
            rebuilt.local.clear();
            prop_assert!(live.bytes() <= 2_000);
        }
        prop_assert_eq!(format!("{live:?}"), format!("{rebuilt:?}"));
    }
}

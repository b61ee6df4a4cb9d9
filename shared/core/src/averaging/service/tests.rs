//! What a round costs in messages, on two machines that are wired to each other.

use std::sync::Arc;

use super::Averaging;
use crate::averaging::{Config, MemberSpec, Message, Outcome, Output, StepOptions};
use crate::cluster::{Incarnation, Moment, NodeId};
use crate::tensor::{Dtype, Layout};

const NOW: Moment = Moment::START;

/// Returns what passed between the two in one round of every run.
fn messages_of_a_round(runs: usize, members: usize) -> Vec<Message> {
    let nodes = ["n0", "n1"].map(|name| NodeId {
        name: name.parse().unwrap(),
        incarnation: Incarnation(1),
    });
    let mut machines = (nodes.clone()).map(|node| Averaging::new(NOW, node, Config::default()));
    let layout = Arc::new(Layout::vector(Dtype::F32, 10_000).unwrap());
    let mut attached = Vec::new();
    for index in 0..runs * members {
        let run = format!("r{}", index / members).parse().unwrap();
        let spec = MemberSpec::new(run, layout.clone());
        attached.push((index % 2, machines[index % 2].attach(NOW, spec).unwrap().id));
    }
    for own in 0..2 {
        let member_list = machines[own].member_list();
        machines[1 - own].member_list_changed(NOW, &nodes[own], member_list);
    }
    for (own, member) in &attached {
        (machines[*own].start(NOW, member, StepOptions::default())).unwrap();
    }
    let mut sent = Vec::new();
    let mut committed = 0;
    while let Some((own, output)) = (0..2).find_map(|own| Some((own, machines[own].poll()?))) {
        match output {
            Output::Send { message, .. } => {
                sent.push(message.clone());
                machines[1 - own].receive(NOW, &nodes[own], message);
            }
            Output::Exchange(plan) => {
                let of = (plan.member(), &plan.group.attempt);
                machines[own].exchange_progress(NOW, of, plan.traffic(), Some(Ok(())));
            }
            Output::Finished(step) => {
                assert!(
                    matches!(step.outcome, Some(Outcome::Done(r)) if r.members.len() == members)
                );
                committed += 1;
            }
            _ => {}
        }
    }
    assert_eq!(committed, attached.len());
    sent
}

#[test]
fn each_member_costs_one_report_and_each_run_one_answer() {
    for (runs, members) in [(1, 4), (1, 64), (1, 256), (20, 2), (200, 2)] {
        let messages = messages_of_a_round(runs, members);
        let count = |is: fn(&Message) -> bool| messages.iter().filter(|m| is(m)).count();
        assert_eq!(
            count(|m| matches!(m, Message::GroupRequest(_))),
            runs * members / 2
        );
        assert_eq!(count(|m| matches!(m, Message::Answer { .. })), runs);
        assert_eq!(count(|m| matches!(m, Message::Report(_))), runs * members);
    }
}

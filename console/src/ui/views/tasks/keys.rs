//! The Tasks view's keys that give commands. Each runs as it would at the prompt, since it may
//! take a checkpoint, ask a question, or print much.

use zwerm_core::cluster::list;
use zwerm_core::diagnosis::Remedy;

use super::Key;
use crate::commands::task::selection::with_gangs;
use crate::ui::actions::cannot;
use crate::ui::shared::{Plan, Shared};
use crate::ui::view::{KeyResult, Outcome};

pub fn command(letter: char, selected: Option<&Key>, shared: &Shared) -> KeyResult {
    if !"rRseb".contains(letter) {
        return Ok(Outcome::Ignored);
    }
    let (name, node) = selected.ok_or_else(|| cannot("there is no task"))?;
    let cluster_state = shared.live_cluster_state()?;
    if letter == 'b' {
        let line = format!(
            "zwerm {}",
            Remedy::ShowTaskStacks(name.clone(), vec![node.clone()]).line()
        );
        return Ok(Outcome::Send(Plan::command(line)));
    }
    shared.planner()?;
    let named = if letter == 'r' {
        std::slice::from_ref(node)
    } else {
        &[]
    };
    let parts = with_gangs(cluster_state, name, named)?;
    let nodes: Vec<_> = parts.iter().map(|part| part.node.name.clone()).collect();
    let (question, remedy) = match letter {
        's' => (
            format!("Stop task {name} on {}?", list(&nodes)),
            Remedy::StopTask(name.clone()),
        ),
        'e' => {
            let trainers = cluster_state
                .node(node)
                .into_iter()
                .flat_map(|node| &node.trainers);
            let trainers: Vec<_> = trainers
                .filter(|it| it.task.as_ref() == Some(name))
                .collect();
            let run = &trainers
                .first()
                .ok_or_else(|| cannot("that task has no member in a run there"))?
                .run;
            let members: Vec<_> = trainers
                .iter()
                .filter(|it| it.run == *run)
                .map(|it| it.member.clone())
                .collect();
            (
                format!("Have run {run} go on without {}?", list(&members)),
                Remedy::EvictMany(run.clone(), members),
            )
        }
        _ => (
            format!("Restart task {name} on {}?", list(&nodes)),
            Remedy::RetryTask(name.clone(), nodes),
        ),
    };
    Ok(Outcome::Confirm(
        vec![question],
        Plan::command(format!("zwerm {}", remedy.line())),
    ))
}

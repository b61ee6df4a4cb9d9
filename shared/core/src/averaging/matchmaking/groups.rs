//! Starts the groups that are due: [`Matchmaker::start_groups`] selects their members, plans each
//! group, has it admitted, and answers its members.

use std::sync::Arc;

use super::Matchmaker;
use super::admission::Obstacle;
use super::assessment::{Assessment, end_of_regroup_wait, pending_measurements};
use super::group_plan::GroupPlan;
use super::moshpit::{Grouper, Selection};
use crate::averaging::context::Context;
use crate::averaging::messages::Answer;
use crate::averaging::{Group, MemberRole};
use crate::cluster::{AttemptId, list};

impl Matchmaker {
    /// Starts as many groups as the pool allows. If none starts, `assessment.starts` says when to
    /// try again, and the error names any obstacle other than missing members.
    pub(super) fn start_groups(
        &mut self,
        cx: &mut Context,
        assessment: &mut Assessment,
    ) -> Result<(), Option<Obstacle>> {
        if let Some((members, until)) =
            pending_measurements(cx.now, self.pool.iter().chain(&self.auxiliaries))
        {
            assessment.starts = Some(until);
            return Err(Some(
                format!("the link of {} to be measured", list(members)).into(),
            ));
        }
        let groups = self.select_groups(cx, assessment).ok_or(None)?;
        let newest = groups
            .iter()
            .flat_map(|selection| &selection.members)
            .map(|&index| self.pool[index].request.round)
            .max();
        let round = newest.unwrap_or(0).saturating_add(1);
        let mut planned = Vec::new();
        let number = groups.len();
        let mut obstacle =
            Obstacle::from("a member that is not a client, to reduce the tensors".to_owned());
        for (index, Selection { members, grid_line }) in groups.into_iter().enumerate() {
            let auxiliaries = self.auxiliaries.iter().skip(index).step_by(number);
            let outline = members
                .iter()
                .find_map(|&index| self.pool[index].request.outline.as_ref());
            let auxiliaries: Vec<_> = auxiliaries
                .map(|candidate| &candidate.request)
                .filter(|_| outline.is_some())
                .collect();
            let mut selected: Vec<_> = members
                .iter()
                .map(|&index| &self.pool[index].request)
                .collect();
            let plan = |selected: &[_]| GroupPlan::plan(selected, &auxiliaries, assessment.min);
            // A group of clients gives its last place to a member that can reduce.
            let group_plan = plan(&selected).or_else(|| {
                let spare = self
                    .pool
                    .iter()
                    .find(|s| s.request.role == MemberRole::Full);
                *selected.last_mut()? = &spare.filter(|_| number == 1)?.request;
                plan(&selected)
            });
            let Some(group_plan) = group_plan else {
                continue;
            };
            let mandate = match self.admit(cx, &group_plan.requests, assessment.min) {
                Ok(mandate) => mandate,
                Err(unmet) => {
                    obstacle = unmet;
                    continue;
                }
            };
            let participants = group_plan.participants(selected[0].bytes, grid_line, &cx.node);
            let assisted = participants
                .iter()
                .any(|participant| participant.role == MemberRole::Auxiliary);
            let attempt = AttemptId {
                node: cx.node.clone(),
                serial: cx.serial(),
            };
            let names: Vec<_> = participants
                .iter()
                .map(|participant| &participant.name)
                .collect();
            planned.push(Arc::new(Group {
                electorate: mandate
                    .as_ref()
                    .and_then(|mandate| mandate.electorate_ranks(&names)),
                next: mandate.map(|mandate| mandate.next(&self.run, &attempt)),
                attempt,
                round,
                sequence: assessment.sequence,
                outline: outline.filter(|_| assisted).cloned(),
                participants,
            }));
        }
        if planned.is_empty() {
            assessment.starts = obstacle.until;
            return Err(Some(obstacle));
        }
        for group in planned {
            for participant in &group.participants {
                let group = group.clone();
                let warnings = self.warnings(&participant.ticket.member);
                self.close(cx, &participant.ticket, Answer::Group { group, warnings });
            }
        }
        Ok(())
    }

    /// Chooses the members of each group. Returns `None` while it is worth waiting for members that
    /// would mix better.
    fn select_groups(
        &mut self,
        cx: &Context,
        assessment: &mut Assessment,
    ) -> Option<Vec<Selection>> {
        let (pool, size): (Vec<_>, _) = (
            self.pool
                .iter()
                .map(|candidate| &candidate.request)
                .collect(),
            assessment.target,
        );
        let expected = assessment
            .missing
            .iter()
            .filter(|(id, _)| !self.idle.contains(id))
            .count();
        let members = pool.len() + expected;
        let is_choice = size >= 2 && pool.len() >= size && members > size;
        let mut grouper = Grouper {
            pool: &pool,
            size,
            members,
            opened: &mut self.opened,
            avoided_nodes: &cx.directory.avoided_nodes(&self.run),
        };
        // If some members are incompatible, early groups must not leave all of those to the last
        // one.
        if let Some(selection) = (is_choice
            && !cx.directory.has_incompatible_members(&self.run, size))
        .then(|| grouper.ideal())
        .flatten()
        {
            return Some(vec![selection]);
        }
        if is_choice && expected > 0 {
            assessment.starts = Some(end_of_regroup_wait(&self.pool));
            if Some(cx.now) < assessment.starts {
                return None;
            }
            self.idle
                .extend(assessment.missing.iter().map(|(id, _)| id.clone()));
        }
        Some(grouper.form_groups())
    }
}

//! Commands from trainers and operators.
//!
//! A trainer calls [`Averaging::attach`] once, and then [`Averaging::start`] for each step.

use std::collections::BTreeSet;

use super::Averaging;
use crate::averaging::link_estimator::MIN_MEASURED_BYTES;
use crate::averaging::member::Member;
use crate::averaging::rejection::MAX_MEMBERS;
use crate::averaging::step::Step;
use crate::averaging::{
    CancelScope, Fault, FaultKind, MAX_GROUP, MemberInfo, MemberSpec, Outcome, Output, Rejection,
    StepChange, StepOptions,
};
use crate::cluster::{MemberId, MemberName, Moment, StepId, Voter};

impl Averaging {
    /// Adds a member to a run, and gives it an id and a name.
    pub fn attach(&mut self, now: Moment, mut spec: MemberSpec) -> Result<MemberInfo, Rejection> {
        spec.check()?;
        if self.members.len() >= MAX_MEMBERS {
            return Err(Rejection::TooManyMembers);
        }
        self.set_time(now);
        let cx = &mut self.cx;
        let taken_names: BTreeSet<_> = cx
            .directory
            .live(&spec.run)
            .map(|info| &info.name)
            .collect();
        let is_free = |name: &MemberName| !taken_names.contains(name);
        let former_name = spec
            .resume
            .name
            .clone()
            .filter(|name| name.node() == cx.node.name);
        let numbered = (1..=u16::MAX).map(|number| MemberName::nth(&cx.node.name, number));
        let name = former_name.into_iter().chain(numbered).find(is_free);
        let name = name.ok_or(Rejection::TooManyMembers)?;
        let sequence = cx
            .directory
            .live(&spec.run)
            .map(|info| info.sequence)
            .max()
            .unwrap_or(0);
        let id = MemberId {
            node: cx.node.clone(),
            serial: cx.serial(),
        };
        if spec.bytes() >= MIN_MEASURED_BYTES {
            // The last measurement of the link may be out of date by now.
            cx.link_estimator.doubt(now);
        }
        let lineage = spec.lineage.clone();
        if let Some(own) = &mut spec.lineage {
            let live = cx.directory.live(&spec.run);
            if live.clone().count() >= MAX_GROUP {
                return Err(Rejection::RunIsFull);
            }
            let seniorities = live.filter_map(|info| Some(info.lineage.as_ref()?.seniority));
            own.seniority = seniorities.max().unwrap_or(0).saturating_add(1);
            own.voter = None;
        }
        let mut member = Member::new(id, name, spec, sequence);
        if let Some(lineage) = lineage {
            member.declare(lineage)?;
        }
        if let Some(own) = (member.spec.lineage.as_mut()).filter(|own| own.quorum.is_some()) {
            let voter = Voter {
                name: member.name.clone(),
                id: member.id.clone(),
            };
            own.voter = Some(
                cx.registry
                    .attach(&member.spec.run, voter, own.trainer_nonce),
            );
        }
        self.last_serial = member.id.serial;
        let info = member.info();
        cx.directory.set_info(info.clone());
        cx.outputs.push_back(Output::AnnouncementChanged);
        self.measuring_members += usize::from(member.spec.needs_measurement());
        self.members.insert(member);
        self.update_record(&info.run);
        self.settle();
        Ok(info)
    }

    /// Removes a member, and ends its step. `what_happened` follows the member's name in messages,
    /// as in "was closed by its trainer".
    pub fn detach(&mut self, now: Moment, id: &MemberId, what_happened: &str) {
        self.set_time(now);
        self.abandon(id, FaultKind::Left, what_happened);
        let Some(member) = self.members.remove(id) else {
            return;
        };
        self.measuring_members -= usize::from(member.spec.needs_measurement());
        self.cx.directory.remove_info(&member.spec.run, id);
        if let Some((voter, lineage)) = member.voter().zip(member.spec.lineage.as_ref()) {
            (self.cx.registry).detach(now, &member.spec.run, voter, lineage.unsure);
        }
        self.departed.add(now, member.id, member.attempt_log);
        self.cx.outputs.push_back(Output::AnnouncementChanged);
        self.settle();
    }

    /// Starts a step. A member has at most one step at a time.
    pub fn start(
        &mut self,
        now: Moment,
        id: &MemberId,
        options: StepOptions,
    ) -> Result<StepId, Rejection> {
        self.set_time(now);
        // A trainer that steps is no longer frozen, and must be waited for from this round on.
        if self.members.get(id).is_some_and(|own| own.member.frozen) {
            self.trainer_frozen(now, id, false);
        }
        let attached = self
            .members
            .get_mut(id)
            .ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        if let Some(step) = &attached.step {
            return Err(Rejection::Busy(step.id.clone()));
        }
        let step = attached
            .step
            .insert(Step::start(&mut self.cx, &attached.member, options)?);
        if std::mem::take(&mut attached.member.requested) && attached.member.trains() {
            step.trigger(now, false);
        }
        let step = step.id.clone();
        self.members.step_began(&step, id);
        self.step_scheduler.wake(id.serial);
        self.settle();
        Ok(step)
    }

    /// Lets the step exchange once it has its tensors; `has_tensors` says that it has them now.
    pub fn trigger(
        &mut self,
        now: Moment,
        id: &StepId,
        has_tensors: bool,
    ) -> Result<(), Rejection> {
        self.set_time(now);
        let (member, step) = self.running(id)?;
        step.trigger(now, has_tensors);
        self.note_steered(member);
        self.settle();
        Ok(())
    }

    /// Changes a step's weight or scheduled time.
    pub fn change(
        &mut self,
        now: Moment,
        id: &StepId,
        change: StepChange,
    ) -> Result<(), Rejection> {
        self.set_time(now);
        let (member, step) = self.running(id)?;
        step.change(now, change)?;
        self.note_steered(member);
        self.settle();
        Ok(())
    }

    /// Cancels a step. Returns whether the step ended as cancelled, by this call or an earlier
    /// call.
    pub fn cancel(
        &mut self,
        now: Moment,
        id: &StepId,
        scope: CancelScope,
        by: &str,
    ) -> Result<bool, Rejection> {
        self.set_time(now);
        match self.running(id) {
            // It is too late to cancel: on this step's report, its peers may commit the round.
            Ok((_, step)) if step.has_reported() => {}
            Ok((member, _)) => {
                let (kind, what_happened) = match scope {
                    CancelScope::Step => {
                        (FaultKind::Left, format!("had its step cancelled by {by}"))
                    }
                    CancelScope::Group => (
                        FaultKind::CalledOff,
                        format!("and its run had their steps cancelled by {by}"),
                    ),
                };
                self.abandon(&member, kind, &what_happened);
                self.settle();
            }
            Err(Rejection::Finished(_)) => {}
            Err(rejection) => return Err(rejection),
        }
        Ok(matches!(
            self.step(now, id)?.outcome,
            Some(Outcome::Cancelled { .. })
        ))
    }

    /// Asks a member's trainer to average at its next safe point.
    pub fn request(&mut self, now: Moment, id: &MemberId) -> Result<(), Rejection> {
        self.set_time(now);
        let attached = self
            .members
            .get_mut(id)
            .ok_or_else(|| Rejection::NoSuchMember(id.clone()))?;
        match &mut attached.step {
            Some(step) => step.trigger(now, false),
            None => attached.member.requested = true,
        }
        self.note_steered(id.clone());
        self.settle();
        Ok(())
    }

    /// A serial for another service's id, which then differs from all of averaging's.
    pub fn serial(&mut self) -> u64 {
        self.cx.serial()
    }

    /// Finds a step that is under way, and its member.
    pub(super) fn running(&mut self, id: &StepId) -> Result<(MemberId, &mut Step), Rejection> {
        let Some(member) = self.members.owner(id).map(|owner| owner.member.id.clone()) else {
            return Err(match self.find_finished(id) {
                Some(_) => Rejection::Finished(id.clone()),
                None => Rejection::NoSuchStep(id.clone()),
            });
        };
        let step = self.members.get_mut(&member);
        let step = step.and_then(|attached| attached.step.as_mut());
        Ok((
            member,
            step.ok_or_else(|| Rejection::NoSuchStep(id.clone()))?,
        ))
    }

    /// Wakes a step that was changed, and tells the driver of the change.
    fn note_steered(&mut self, member: MemberId) {
        if let Some(step) = self
            .members
            .get(&member)
            .and_then(|attached| attached.step.as_ref())
        {
            self.step_scheduler.wake(member.serial);
            self.cx.outputs.push_back(Output::Steered {
                member,
                step: step.id.clone(),
                steering: step.steering(),
            });
        }
    }

    /// Ends a member's step, if it has one, as cancelled. Unlike [`Self::cancel`], this does not
    /// check whether it is too late.
    fn abandon(&mut self, id: &MemberId, kind: FaultKind, what_happened: &str) {
        if id.node != self.cx.node {
            return;
        }
        self.drive(id.serial, |cx, member, step| {
            let text = format!("{} {what_happened}", member.name);
            let fault = Fault::of(kind, &member.name, text.clone());
            Some(step.abandon(cx, member, fault, Outcome::Cancelled { text }))
        });
    }
}

//! What a matchmaker does when a run's members have unlike tensors: it decides whose layout is
//! the run's, and puts the first difference into words.

use std::collections::BTreeMap;

use crate::averaging::config::RESEND;
use crate::averaging::context::Context;
use crate::averaging::{Fault, FaultKind, Message, Schema};
use crate::cluster::{MemberId, MemberName, Moment, RunName, list};
use crate::tensor::Fingerprint;

/// A run's live members, by layout.
#[derive(Default)]
pub(super) struct Factions {
    factions: BTreeMap<Fingerprint, Faction>,
}

#[derive(Default)]
struct Faction {
    members: BTreeMap<MemberId, MemberName>,
    has_rounds: bool,
}

impl Factions {
    pub fn add(&mut self, of: Fingerprint, member: &MemberId, name: &MemberName, round: u64) {
        let faction = self.factions.entry(of).or_default();
        faction.members.insert(member.clone(), name.clone());
        faction.has_rounds |= round > 0;
    }

    /// The layout with the most members, or among equals the only one that has averaged before.
    pub fn leader(&self) -> Option<Fingerprint> {
        let strength = |faction: &Faction| (faction.members.len(), faction.has_rounds);
        let most = self.factions.values().map(strength).max()?;
        let mut strongest = self
            .factions
            .iter()
            .filter(|(_, faction)| strength(faction) == most);
        strongest
            .next()
            .filter(|_| strongest.next().is_none())
            .map(|(&leader, _)| leader)
    }

    pub fn members(&self, of: Fingerprint) -> impl Iterator<Item = (&MemberId, &MemberName)> {
        self.factions
            .get(&of)
            .into_iter()
            .flat_map(|faction| &faction.members)
    }

    /// The largest faction but that one.
    pub fn rival(&self, of: Fingerprint) -> Option<Fingerprint> {
        let others = self.factions.iter().filter(|(other, _)| **other != of);
        others
            .max_by_key(|(_, faction)| faction.members.len())
            .map(|(&rival, _)| rival)
    }
}

/// Layouts fetched from members' agents. They travel only when there is a difference to explain.
#[derive(Default)]
pub(super) struct Layouts {
    /// Each is either here, or was asked for at that moment.
    known: BTreeMap<Fingerprint, Result<Schema, Moment>>,
}

impl Layouts {
    pub fn learn(&mut self, schema: Schema) {
        if let Some(slot) = self.known.get_mut(&schema.fingerprint()) {
            *slot = Ok(schema);
        }
    }

    /// Drops those that no live member has.
    pub fn prune(&mut self, factions: &Factions) {
        self.known
            .retain(|fingerprint, _| factions.factions.contains_key(fingerprint));
    }

    /// Why `member` cannot join the members of `theirs`; `None` until both layouts are here.
    pub fn explain(
        &mut self,
        cx: &mut Context,
        run: &RunName,
        factions: &Factions,
        (member, ours): (&MemberName, Fingerprint),
        theirs: Fingerprint,
    ) -> Option<Fault> {
        let [our_layout, their_layout] = [ours, theirs].map(|of| self.fetch(cx, run, factions, of));
        let difference = our_layout?.first_difference(&their_layout?)?;
        let others: Vec<_> = factions.members(theirs).map(|(_, name)| name).collect();
        let have = if others.len() == 1 { "has" } else { "have" };
        let text = format!(
            "{member} cannot join run \"{run}\": {}, {} {have} {}",
            difference.ours,
            list(others),
            difference.theirs
        );
        Some(Fault::of(FaultKind::Mismatch, member, text))
    }

    fn fetch(
        &mut self,
        cx: &mut Context,
        run: &RunName,
        factions: &Factions,
        fingerprint: Fingerprint,
    ) -> Option<Schema> {
        match self.known.get(&fingerprint) {
            Some(Ok(layout)) => return Some(layout.clone()),
            Some(Err(asked)) if cx.now - *asked < RESEND => return None,
            _ => {}
        }
        let (member, _) = factions.members(fingerprint).next()?;
        cx.send(
            &member.node,
            Message::Describe {
                run: run.clone(),
                fingerprint,
            },
        );
        self.known.insert(fingerprint, Err(cx.now));
        None
    }
}

//! Leading shared loads: from the shared tier if it has the entries, and else under its leases.

use std::{sync::Arc, time::Duration};

use staunch_core::events::What;
use staunch_store::{lease::Owner, wait::Pauses};
use tokio::time::Instant;

use crate::{
    Cacheable, Error,
    entry::{self, Entry, Stamp},
    inner::Inner,
    loader::{Answers, BRIEFLY, Loader, may_hold_up_a_load},
    local::Ticket,
    shared::{Claim, Leases},
    stats::Tier,
};

/// A shared load that this caller leads.
pub(crate) struct Lead<'a, V> {
    /// The key's place among the answers. If that is already filled, this is a refresh.
    pub index: usize,
    pub ticket: Ticket<'a, V>,
    /// A stored entry that will not do: it is unreadable, or the one being refreshed.
    pub unwanted: Option<Stamp>,
    /// The token of its lease in the shared tier.
    pub token: Option<Vec<u8>>,
    /// How old a write was, when the lease was won, that may still land.
    pub doubt_age: Option<Duration>,
}

impl<'a, V> Lead<'a, V> {
    pub fn new(index: usize, ticket: Ticket<'a, V>) -> Self {
        Self { index, ticket, unwanted: None, token: None, doubt_age: None }
    }
}

/// What an entry is made from.
pub(crate) struct Found<V> {
    pub value: Option<V>,
    pub stamp: Stamp,
    pub bytes: usize,
    pub as_of: Instant,
    pub expires: Instant,
    pub keep: bool,
}

impl<V> Found<V> {
    pub fn unkept(value: Option<V>, as_of: Instant) -> Self {
        Self { value, stamp: Stamp::default(), bytes: 0, as_of, expires: as_of, keep: false }
    }
}

impl<V: Cacheable> Inner<V> {
    /// Ends each shared load with an entry from the shared tier or from the loader.
    pub async fn lead<E: Send + Sync + 'static>(
        &self,
        mut leads: Vec<Lead<'_, V>>,
        answers: &mut Answers<V>,
        load: &mut impl Loader<V, E>,
    ) -> Result<(), Error<E>> {
        // A plain read is the quickest hit, and takes no lease.
        let worth_asking = |lead: &mut Lead<'_, V>| {
            lead.unwanted.is_none() && self.backlog.trusts(&lead.ticket.key)
        };
        if let Some(tier) = &self.shared
            && let mut asked = Vec::from_iter(leads.extract_if(.., worth_asking))
            && !asked.is_empty()
        {
            let asked_at = Instant::now();
            let keys: Vec<_> = asked.iter().map(|lead| &*lead.ticket.key).collect();
            let Ok(found) = tier.get(&keys).await else {
                leads.append(&mut asked);
                return Box::pin(self.load(leads, None, answers, load)).await;
            };
            let (mut found, now) = (found.into_iter(), (asked_at, entry::unix_time()));
            leads.extend(asked.into_iter().filter_map(|lead| match found.next().flatten() {
                Some(stored) => self.adopt(lead, stored, now, answers),
                None => Some(lead),
            }));
        }
        if leads.is_empty() {
            return Ok(());
        }
        Box::pin(self.claim_and_load(leads, answers, load)).await
    }

    async fn claim_and_load<E: Send + Sync + 'static>(
        &self,
        leads: Vec<Lead<'_, V>>,
        answers: &mut Answers<V>,
        load: &mut impl Loader<V, E>,
    ) -> Result<(), Error<E>> {
        let (trusted, mut to_load): (Vec<_>, Vec<_>) =
            leads.into_iter().partition(|lead| self.backlog.trusts(&lead.ticket.key));
        let mut to_claim = self.sift(trusted, answers).await;
        let Some(tier) = &self.shared else {
            to_load.append(&mut to_claim);
            return self.load(to_load, None, answers, load).await;
        };
        let (first, longest) = (Duration::from_millis(4), Duration::from_millis(100));
        // The other process's loader may hang. After this long, the first to finish fills the entry.
        let patience = if may_hold_up_a_load() { BRIEFLY } else { self.settings.lease * 3 / 2 };
        let (mut pauses, mut shares) = (Pauses::new(first, longest, patience), false);
        loop {
            let asks: Vec<_> =
                to_claim.iter().map(|l| (l.ticket.key.clone(), l.unwanted)).collect();
            let keys = asks.iter().map(|(key, _)| key.clone()).collect();
            let mut leases = Leases { tier, owner: Owner::random(), keys };
            let asked_at = Instant::now();
            let claims = tier.claim(leases.owner, &asks, shares).await;
            leases.keys.clear();
            for (mut lead, claim) in std::mem::take(&mut to_claim).into_iter().zip(claims) {
                match claim {
                    Claim::Found(stored) => to_claim.extend(self.adopt(
                        lead,
                        stored,
                        (asked_at, entry::unix_time()),
                        answers,
                    )),
                    // Another process is refreshing it, and this caller has its answer.
                    Claim::Busy if answers[lead.index].is_some() => {}
                    Claim::Busy => to_claim.push(lead),
                    Claim::Won { .. } | Claim::Unknown => {
                        leases.keys.push(lead.ticket.key.clone());
                        if let Claim::Won { token, doubt_age } = claim {
                            (lead.token, lead.doubt_age) = (Some(token), doubt_age);
                        }
                        to_load.push(lead);
                    }
                }
            }
            self.load(std::mem::take(&mut to_load), Some((leases, asked_at)), answers, load)
                .await?;
            if to_claim.is_empty() {
                return Ok(());
            }
            shares = !pauses.pause().await?;
        }
    }

    /// Answers "not found" for the keys that the filter rules out, and gives back the others.
    async fn sift<'a>(
        &self,
        leads: Vec<Lead<'a, V>>,
        answers: &mut Answers<V>,
    ) -> Vec<Lead<'a, V>> {
        if self.settings.filter_keys.is_none() || leads.is_empty() {
            return leads;
        }
        let keys: Vec<_> = leads.iter().map(|lead| lead.ticket.key.clone()).collect();
        let as_of = Instant::now();
        let mut ruled_out = self.filter.rules_out(&keys).await.into_iter();
        let (absent, rest): (Vec<_>, _) =
            leads.into_iter().partition(|_| ruled_out.next() == Some(true));
        for lead in absent {
            // Not kept, so that a flood of made-up keys cannot push out real entries.
            self.land(lead, Found::unkept(None, as_of), Tier::Filter, answers);
        }
        rest
    }

    /// Ends a shared load with a stored entry, or gives it back if the entry cannot be read.
    fn adopt<'a>(
        &self,
        mut lead: Lead<'a, V>,
        stored: Vec<u8>,
        (as_of, unix_time): (Instant, Duration),
        answers: &mut Answers<V>,
    ) -> Option<Lead<'a, V>> {
        let (stamp, bytes) = (Stamp::of(&stored), stored.len());
        let Some((value, left)) = entry::decode(&stored, unix_time) else {
            self.telemetry.events.emit(What::Unreadable);
            lead.unwanted = Some(stamp);
            return Some(lead);
        };
        let expires = as_of + left.min(self.settings.ttl);
        let found = Found { value, stamp, bytes, as_of, expires, keep: true };
        self.land(lead, found, Tier::Redis, answers);
        None
    }

    pub fn land(&self, lead: Lead<'_, V>, found: Found<V>, tier: Tier, answers: &mut Answers<V>) {
        let Found { value, stamp, bytes, as_of, expires, keep } = found;
        let ttl = self.ttl_of(value.as_ref());
        let entry = Arc::new(Entry {
            key: lead.ticket.key.clone(),
            fresh_until: self.fresh_until(as_of).map_or(expires, |until| until.min(expires)),
            // The last fifth of the shortest life that the jitter allows.
            refresh_at: expires
                .checked_sub(ttl.mul_f64((1.0 - self.settings.jitter) / 5.0))
                .unwrap_or(as_of),
            refreshing: false.into(),
            // A random start makes up, on average, for the reads that an entry never reports.
            reads: rand::random::<u32>().into(),
            value,
            stamp,
            bytes,
            as_of,
        });
        let of_use = entry.fresh_until + self.settings.serve_stale > as_of;
        self.local.land(lead.ticket, &entry, keep && of_use);
        match &mut answers[lead.index] {
            Some(refreshed) => *refreshed = entry,
            answer => self.answer(answer, entry, tier, as_of),
        }
    }
}

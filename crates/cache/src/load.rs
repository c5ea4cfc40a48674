//! Running the loader, and storing what it gives.

use std::{sync::Arc, time::Duration};

use staunch_core::{
    Class, Deadline, Failure, Stop,
    events::What,
    nested::{Load, LoadReport, holds_a_transaction},
};
use staunch_store::lease::{self, Owner, Renewal};
use tokio::time::Instant;

use crate::{
    Cacheable, Error, doubt,
    entry::{self, Stamp},
    inner::Inner,
    lead::{Found, Lead},
    loader::{Answers, BRIEFLY, Loader},
    local::Outcome,
    shared::{Fill, Key, Leases, SharedTier},
    stats::Tier,
};

impl<V: Cacheable> Inner<V> {
    /// Runs the loader once for all of `leads`, renewing their leases meanwhile.
    pub async fn load<E: Send + Sync + 'static>(
        &self,
        leads: Vec<Lead<'_, V>>,
        leases: Option<(Leases<'_>, Instant)>,
        answers: &mut Answers<V>,
        load: &mut impl Loader<V, E>,
    ) -> Result<(), Error<E>> {
        if leads.is_empty() {
            return Ok(());
        }
        let _admitted = self.admitted_loads.try_acquire().map_err(|_| Stop::at_capacity(None))?;
        let keys = leads.iter().map(|lead| lead.ticket.key.clone()).collect();
        let loading = async { (Instant::now(), Load::watch(async { load(keys).await }).await) };
        // The loads that have the permits may be waiting for this caller's connection.
        let loading = self.running_loads.run(loading, || holds_a_transaction().then_some(BRIEFLY));
        let renewing = async {
            if let Some((Leases { tier, owner, keys }, asked_at)) = &leases {
                let renew = || renew(&***tier, *owner, keys);
                lease::keep(self.settings.lease, *asked_at, renew).await;
            }
            // A load that lost its lease still answers its caller.
            std::future::pending().await
        };
        let (began, (loaded, report)) = tokio::select! {
            biased;
            loaded = loading => loaded,
            never = renewing => never,
        };
        self.telemetry.load(loaded.is_ok());
        let values = match loaded {
            Ok(values) => values,
            Err(error) => return Err(fail(leads, error, began, report)),
        };
        if report.is_shareable {
            self.store(leads, values, began, leases.map(|(leases, _)| leases), answers).await;
            return Ok(());
        }
        for (mut lead, value) in leads.into_iter().zip(values) {
            lead.ticket.end(|| Outcome::Private);
            self.land(lead, Found::unkept(value, began), Tier::Loader, answers);
        }
        Ok(())
    }

    async fn store(
        &self,
        leads: Vec<Lead<'_, V>>,
        mut values: Vec<Option<V>>,
        began: Instant,
        mut leases: Option<Leases<'_>>,
        answers: &mut Answers<V>,
    ) {
        let encode = |(lead, value)| self.encode(lead, value, began);
        let encoded: Vec<_> = leads.iter().zip(&mut values).map(encode).collect();
        let mut fills = Vec::new();
        for (lead, encoded) in leads.iter().zip(&encoded) {
            if let (Some(token), Some((stored, ttl))) = (&lead.token, encoded) {
                fills.push(Fill { key: &lead.ticket.key, token, stored, ttl: *ttl });
            }
        }
        let sent_at = Instant::now();
        let mut verdicts = match &self.shared {
            Some(tier) if !fills.is_empty() => tier.fill(&fills).await.into_iter(),
            _ => Vec::new().into_iter(),
        };
        let mut unsettled = Vec::new();
        for ((lead, value), encoded) in leads.into_iter().zip(values).zip(encoded) {
            let was_sent = lead.token.is_some() && encoded.is_some();
            let lease_stood = if was_sent { verdicts.next().flatten() } else { None };
            unsettled.extend(lease_stood.is_none().then(|| lead.ticket.key.clone()));
            let (stored, ttl) = encoded.unwrap_or_default();
            let found = Found {
                value,
                stamp: Stamp::of(&stored),
                bytes: stored.len(),
                as_of: if lease_stood == Some(true) { sent_at } else { began },
                expires: sent_at + ttl,
                keep: !stored.is_empty() && lease_stood != Some(false),
            };
            self.land(lead, found, Tier::Loader, answers);
        }
        if let Some(leases) = &mut leases {
            leases.keys = unsettled;
        }
    }

    /// The stored form and its TTL, unless the value is not to be stored. With a shared tier, `value`
    /// becomes what other processes will read, which lacks the fields that serde skips.
    fn encode(
        &self,
        lead: &Lead<'_, V>,
        value: &mut Option<V>,
        began: Instant,
    ) -> Option<(Vec<u8>, Duration)> {
        let (settings, events) = (&self.settings, &self.telemetry.events);
        let mut ttl =
            self.ttl_of(value.as_ref()).mul_f64(1.0 - settings.jitter * rand::random::<f64>());
        if self.ttl_of.is_some() && value.is_some() {
            // Such a value, as a token, began to age at its source.
            ttl = ttl.saturating_sub(began.elapsed());
        }
        let doubts = [lead.doubt_age, self.doubts.age_at(&lead.ticket.key, began)];
        ttl = doubts.into_iter().flatten().map(doubt::longest_life).fold(ttl, Duration::min);
        if ttl.is_zero() {
            return None;
        }
        let stored = entry::encode(value.as_ref(), ttl, self.shared.is_some());
        let stored = stored.inspect_err(|error| events.store_failed("serialise", error)).ok()?;
        let bytes = stored.len() - Stamp::BYTES;
        if bytes > settings.max_value_bytes {
            events.emit(What::TooLarge { bytes });
            return None;
        }
        if self.shared.is_some() {
            *value = entry::decode(&stored, entry::unix_time())?.0;
        }
        Some((stored, ttl))
    }
}

/// Gives the error to the followers too, unless it may be this caller's alone: its deadline's, or
/// its transaction's.
fn fail<V, E: Send + Sync + 'static>(
    leads: Vec<Lead<'_, V>>,
    error: E,
    began: Instant,
    report: LoadReport,
) -> Error<E> {
    let (error, failure) = (Arc::new(error), report.failure);
    let (used, left) = (began.elapsed(), Deadline::current().remaining().unwrap_or_default());
    let is_own = |failure: Failure| failure.local || failure.class == Class::Conflict;
    if used < left && !failure.is_some_and(is_own) {
        for mut lead in leads {
            lead.ticket.end(|| Outcome::Failed {
                error: error.clone(),
                failure,
                allowed: used + left,
            });
        }
    }
    Error::Load(error)
}

async fn renew(tier: &dyn SharedTier, owner: Owner, keys: &[Key]) -> Renewal {
    tier.renew(owner, keys).await.map_or(Renewal::Failed, |()| Renewal::Renewed)
}

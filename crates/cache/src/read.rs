//! A read that memory cannot answer, for one key or for many.
//!
//! For each key a caller either leads the process's shared load or follows it. It ends the shared loads that
//! it leads before it waits for any other, so callers with overlapping keys cannot deadlock.

use std::{sync::Arc, time::Duration};

use staunch_core::{Deadline, SettingError, Stop, events::What};
use staunch_store::{
    lease::{self, Owner, Renewal},
    wait::Pauses,
};
use tokio::time::Instant;

use crate::{
    Cacheable, Error,
    cache::{Inner, MAX_KEY_BYTES},
    entry::{self, Entry, HEADER_BYTES, Stamp},
    local::{Role, Ticket},
    shared::{Claim, Fill, Key, Leases, SharedTier},
    stats::Tier,
};

type Answers<V> = [Option<Arc<Entry<V>>>];

/// Loads keys, and gives a value or "not found" for each in order.
pub(crate) trait Loader<V, E>: FnMut(Vec<Key>) -> Self::Loading {
    type Loading: Future<Output = Result<Vec<Option<V>>, E>>;
}

impl<V, E, F, L> Loader<V, E> for L
where
    L: FnMut(Vec<Key>) -> F,
    F: Future<Output = Result<Vec<Option<V>>, E>>,
{
    type Loading = F;
}

/// A shared load that this caller leads.
struct Lead<'a, V> {
    /// The key's place among the answers. If that is already filled, this is a refresh.
    index: usize,
    ticket: Ticket<'a, V>,
    /// A stored entry that will not do: it is unreadable, or the one being refreshed.
    unwanted: Option<Stamp>,
    /// The token of its lease in the shared tier.
    token: Option<Vec<u8>>,
}

/// What an entry is made from.
struct Found<V> {
    value: Option<V>,
    stamp: Stamp,
    bytes: usize,
    as_of: Instant,
    expires: Instant,
    keep: bool,
}

impl<V: Cacheable> Inner<V> {
    /// Fills the empty `answers`, and refreshes those whose indexes are `due`.
    pub async fn read<E: Send + Sync + 'static>(
        &self,
        keys: &[&str],
        answers: &mut Answers<V>,
        due: Vec<usize>,
        load: impl Loader<V, E>,
    ) -> Result<(), Error<E>> {
        let longest = keys.iter().map(|key| key.len()).max().unwrap_or(0);
        let fix = "a key holds at most 1,024 bytes";
        SettingError::unless(longest <= MAX_KEY_BYTES, "key.len()", longest, fix)?;
        self.keep_listening.get().inspect(|keep_listening| keep_listening());
        let started = Instant::now();
        let limit = Deadline::at(started + self.settings.timeout);
        let resolving =
            self.running_loads.released_during(self.resolve(keys, answers, due, started, load));
        let error = match limit.run(resolving).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error,
            Err(stop) => Error::Stopped(stop),
        };
        // A failed refresh leaves no answer empty, so it fails no read.
        for (key, answer) in keys.iter().zip(answers).filter(|(_, answer)| answer.is_none()) {
            let window = self.settings.serve_stale;
            *answer = self.local.get(key).filter(|old| Instant::now() < old.fresh_until + window);
            if answer.is_none() || matches!(error, Error::Stopped(Stop::Cancelled)) {
                return Err(error);
            }
            self.telemetry.read(Tier::Stale);
        }
        Ok(())
    }

    async fn resolve<E: Send + Sync + 'static>(
        &self,
        keys: &[&str],
        answers: &mut Answers<V>,
        mut due: Vec<usize>,
        started: Instant,
        mut load: impl Loader<V, E>,
    ) -> Result<(), Error<E>> {
        while !due.is_empty() || answers.iter().any(Option::is_none) {
            let (mut leads, mut follows) = (Vec::new(), Vec::new());
            for index in due.drain(..) {
                if let Role::Lead(ticket) = self.local.join(keys[index], None) {
                    let unwanted = answers[index].as_ref().map(|entry| entry.stamp);
                    leads.push(Lead { index, ticket, unwanted, token: None });
                }
            }
            for (index, answer) in answers.iter_mut().enumerate().filter(|(_, a)| a.is_none()) {
                match self.local.join(keys[index], Some(started)) {
                    Role::Hit(entry) => self.answer(answer, entry, Tier::Local),
                    Role::Follow(load) => follows.push((index, load)),
                    Role::Lead(ticket) => {
                        leads.push(Lead { index, ticket, unwanted: None, token: None })
                    }
                }
            }
            self.lead(leads, answers, &mut load).await?;
            for (index, mut load) in follows {
                let outcome = load.wait_for(Option::is_some).await.ok().and_then(|o| o.clone());
                match outcome {
                    // A slow load may have missed an invalidation that this read must see.
                    Some(Ok(entry))
                        if self.fresh_until(entry.as_of).is_none_or(|t| started <= t) =>
                    {
                        self.answer(&mut answers[index], entry, Tier::Coalesced);
                    }
                    // Otherwise each follower in turn would try a source that is failing.
                    Some(Err(error)) if let Ok(error) = Arc::clone(&error).downcast() => {
                        return Err(Error::Load(error));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Ends each shared load with an entry from the shared tier or from the loader.
    async fn lead<E: Send + Sync + 'static>(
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
            let mut found = found.into_iter();
            leads.extend(asked.into_iter().filter_map(|lead| match found.next().flatten() {
                Some(stored) => self.adopt(lead, &stored, asked_at, answers),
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
        let mut pauses = Pauses::new(first, longest, Duration::MAX);
        loop {
            let asks: Vec<_> =
                to_claim.iter().map(|l| (l.ticket.key.clone(), l.unwanted)).collect();
            let keys = asks.iter().map(|(key, _)| key.clone()).collect();
            let mut leases = Leases { tier, owner: Owner::random(), keys };
            let asked_at = Instant::now();
            let claims = tier.claim(leases.owner, &asks).await;
            leases.keys.clear();
            for (mut lead, claim) in std::mem::take(&mut to_claim).into_iter().zip(claims) {
                match claim {
                    Claim::Found(stored) => {
                        to_claim.extend(self.adopt(lead, &stored, asked_at, answers))
                    }
                    // Another process is refreshing it, and this caller has its answer.
                    Claim::Busy if answers[lead.index].is_some() => {}
                    Claim::Busy => to_claim.push(lead),
                    Claim::Won(_) | Claim::Unknown => {
                        leases.keys.push(lead.ticket.key.clone());
                        if let Claim::Won(token) = claim {
                            lead.token = Some(token);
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
            pauses.pause().await?;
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
            let stamp = Stamp::default();
            let found = Found { value: None, stamp, bytes: 0, as_of, expires: as_of, keep: false };
            self.land(lead, found, Tier::Filter, answers);
        }
        rest
    }

    /// Ends a shared load with a stored entry, or gives it back if the entry cannot be read.
    fn adopt<'a>(
        &self,
        mut lead: Lead<'a, V>,
        stored: &[u8],
        as_of: Instant,
        answers: &mut Answers<V>,
    ) -> Option<Lead<'a, V>> {
        let stamp = entry::stamp_of(stored);
        let Some((value, left)) = entry::decode(stored) else {
            self.telemetry.events.emit(What::Unreadable);
            lead.unwanted = Some(stamp);
            return Some(lead);
        };
        let expires = as_of + left.min(self.settings.ttl);
        let found = Found { value, stamp, bytes: stored.len(), as_of, expires, keep: true };
        self.land(lead, found, Tier::Redis, answers);
        None
    }

    /// Runs the loader once for all of `leads`, renewing their leases meanwhile.
    async fn load<E: Send + Sync + 'static>(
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
        let loading = self.running_loads.run(async { (Instant::now(), load(keys).await) });
        let renewing = async {
            if let Some((Leases { tier, owner, keys }, asked_at)) = &leases {
                let renew = || renew(&***tier, *owner, keys);
                lease::keep(self.settings.lease, *asked_at, renew).await;
            }
            // A load that lost its lease still answers its caller.
            std::future::pending().await
        };
        let (began, loaded) = tokio::select! {
            biased;
            loaded = loading => loaded,
            never = renewing => never,
        };
        self.telemetry.load(loaded.is_ok());
        match loaded {
            Ok(values) => {
                self.store(leads, values, began, leases.map(|(leases, _)| leases), answers).await;
                Ok(())
            }
            Err(error) => {
                let error = Arc::new(error);
                // An error that this caller's own deadline caused is no answer for the others.
                if Deadline::current().check().is_ok() {
                    leads.into_iter().for_each(|lead| lead.ticket.fail(error.clone()));
                }
                Err(Error::Load(error))
            }
        }
    }

    async fn store(
        &self,
        leads: Vec<Lead<'_, V>>,
        values: Vec<Option<V>>,
        began: Instant,
        mut leases: Option<Leases<'_>>,
        answers: &mut Answers<V>,
    ) {
        let encoded: Vec<_> = values.iter().map(|value| self.encode(value.as_ref())).collect();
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
                stamp: entry::stamp_of(&stored),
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

    /// The stored form and its TTL, unless the value is not to be stored.
    fn encode(&self, value: Option<&V>) -> Option<(Vec<u8>, Duration)> {
        let settings = &self.settings;
        let ttl = if value.is_some() { settings.ttl } else { settings.not_found_ttl };
        if ttl.is_zero() {
            return None;
        }
        let ttl = ttl.mul_f64(1.0 - settings.jitter * rand::random::<f64>());
        let events = &self.telemetry.events;
        match entry::encode(value, ttl) {
            None => events.store_failed("serialise", "the value's Serialize impl failed"),
            Some(stored) => match stored.len() - HEADER_BYTES {
                bytes if bytes > settings.max_value_bytes => events.emit(What::TooLarge { bytes }),
                _ => return Some((stored, ttl)),
            },
        }
        None
    }

    fn land(&self, lead: Lead<'_, V>, found: Found<V>, tier: Tier, answers: &mut Answers<V>) {
        let Found { value, stamp, bytes, as_of, expires, keep } = found;
        let ttl = if value.is_some() { self.settings.ttl } else { self.settings.not_found_ttl };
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
            answer => self.answer(answer, entry, tier),
        }
    }

    fn answer(&self, answer: &mut Option<Arc<Entry<V>>>, entry: Arc<Entry<V>>, tier: Tier) {
        self.telemetry.read(tier);
        self.heat(&entry, 1, Instant::now());
        *answer = Some(entry);
    }

    /// Until when a value may be served without asking the shared tier, if there is one.
    fn fresh_until(&self, as_of: Instant) -> Option<Instant> {
        self.settings.local_ttl.map(|ttl| as_of + ttl)
    }
}

async fn renew(tier: &dyn SharedTier, owner: Owner, keys: &[Key]) -> Renewal {
    tier.renew(owner, keys).await.map_or(Renewal::Failed, |()| Renewal::Renewed)
}

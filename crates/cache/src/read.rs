//! A read that memory cannot answer, for one key or for many.
//!
//! For each key a caller either leads the process's shared load or follows it. It ends the shared
//! loads that it leads before it waits for any other, so callers with overlapping keys cannot
//! deadlock. A caller that holds something else that a load may need, such as a connection, follows
//! only briefly, and then takes the load over.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use staunch_core::{
    Deadline, SettingError, Stop,
    nested::{Load, SideWork},
};
use tokio::time::{Instant, timeout_at};

use crate::{
    Cacheable, Error,
    entry::Entry,
    inner::Inner,
    lead::Lead,
    loader::{Answers, BRIEFLY, Loader, may_hold_up_a_load},
    local::{Outcome, Role, Ticket},
    shared::MAX_KEY_BYTES,
    stats::Tier,
};

impl<V: Cacheable> Inner<V> {
    /// Fills the empty `answers`. It sets `has_led` once others may depend on it.
    pub async fn read<E: Send + Sync + 'static>(
        &self,
        keys: &[&str],
        answers: &mut Answers<V>,
        load: &mut impl Loader<V, E>,
        has_led: &AtomicBool,
    ) -> Result<(), Error<E>> {
        let longest = keys.iter().map(|key| key.len()).max().unwrap_or(0);
        let fix = "a key holds at most 1,024 bytes";
        SettingError::unless(longest <= MAX_KEY_BYTES, "key.len()", longest, fix)?;
        self.keep_listening.get().inspect(|keep_listening| keep_listening());
        let started = Instant::now();
        let resolving = self.resolve(keys, answers, started, load, has_led);
        let limit = Deadline::at(started + self.settings.timeout);
        let error = match limit.run(self.running_loads.released_during(resolving)).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error,
            Err(Stop::Cancelled) => return Err(Stop::Cancelled.into()),
            Err(stop) => Error::Stopped(stop),
        };
        for (key, answer) in keys.iter().zip(answers).filter(|(_, answer)| answer.is_none()) {
            *answer = self.stale(key);
            if answer.is_none() {
                return Err(error);
            }
        }
        Ok(())
    }

    /// The key's expired entry, if it may stand in for a load.
    pub fn stale(&self, key: &str) -> Option<Arc<Entry<V>>> {
        let window = self.settings.serve_stale;
        let entry = self.local.get(key).filter(|old| Instant::now() < old.fresh_until + window);
        entry.inspect(|_| self.telemetry.read(Tier::Stale))
    }

    /// Loads the `due` answers again, for as long as `limit`. They stay as they are if that fails.
    pub async fn refresh<E: Send + Sync + 'static>(
        &self,
        answers: &mut Answers<V>,
        due: impl IntoIterator<Item = usize>,
        load: &mut impl Loader<V, E>,
        limit: Duration,
    ) {
        let lead = |index: usize| {
            let entry = answers[index].as_ref()?;
            let ticket = self.local.begin_refresh(&entry.key)?;
            Some(Lead { unwanted: Some(entry.stamp), ..Lead::new(index, ticket) })
        };
        let leads = due.into_iter().filter_map(lead).collect();
        let refresh = Deadline::after(limit).run(self.lead(leads, answers, load));
        SideWork::run(async { drop(refresh.await) }).await;
    }

    async fn resolve<E: Send + Sync + 'static>(
        &self,
        keys: &[&str],
        answers: &mut Answers<V>,
        started: Instant,
        load: &mut impl Loader<V, E>,
        has_led: &AtomicBool,
    ) -> Result<(), Error<E>> {
        let (mut given_up_on, mut patience, mut private_rounds) = (HashMap::new(), BRIEFLY, 0);
        while answers.iter().any(Option::is_none) {
            let missing = answers.iter_mut().enumerate().filter(|(_, answer)| answer.is_none());
            // If no load can be shared, following would only make callers take turns.
            if private_rounds == 2 {
                let alone = missing.map(|(at, _)| Lead::new(at, Ticket::alone(keys[at]))).collect();
                return Box::pin(self.load(alone, None, answers, load)).await;
            }
            let (mut leads, mut follows) = (Vec::new(), Vec::new());
            for (index, answer) in missing {
                match self.local.join(keys[index], started, given_up_on.get(&index)) {
                    Role::Hit(entry) => self.answer(answer, entry, Tier::Local, started),
                    Role::Follow(load) => follows.push((index, load)),
                    Role::Lead(ticket) => leads.push(Lead::new(index, ticket)),
                }
            }
            has_led.fetch_or(!leads.is_empty(), Relaxed);
            self.lead(leads, answers, load).await?;

            let is_brief = !follows.is_empty() && may_hold_up_a_load();
            let (until, mut met_private) = (is_brief.then(|| Instant::now() + patience), false);
            for (index, load) in follows {
                let outcome = match until {
                    Some(until) => timeout_at(until, load.outcome()).await.ok(),
                    None => Some(load.outcome().await),
                };
                match outcome {
                    None => drop(given_up_on.insert(index, load)),
                    Some(Outcome::Private) => met_private = true,
                    Some(outcome) => self.take_outcome(outcome, &mut answers[index], started)?,
                }
            }
            private_rounds += u32::from(met_private);
            patience = patience.saturating_mul(2).min(self.settings.timeout);
        }
        Ok(())
    }

    /// Leaves `answer` empty if another caller's outcome does not hold for this one.
    fn take_outcome<E: Send + Sync + 'static>(
        &self,
        outcome: &Outcome<V>,
        answer: &mut Option<Arc<Entry<V>>>,
        started: Instant,
    ) -> Result<(), Error<E>> {
        match outcome {
            // A slow load may have missed an invalidation that this read must see.
            Outcome::Entry(entry)
                if self.fresh_until(entry.as_of).is_none_or(|it| started <= it) =>
            {
                self.answer(answer, entry.clone(), Tier::Coalesced, started);
            }
            // Otherwise each follower in turn would try a source that is failing.
            Outcome::Failed { error, failure, allowed }
                if Deadline::current().remaining().is_some_and(|left| left / 2 <= *allowed)
                    && let Ok(error) = error.clone().downcast() =>
            {
                failure.iter().copied().for_each(Load::note_shared_failure);
                return Err(Error::Load(error));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn answer(
        &self,
        answer: &mut Option<Arc<Entry<V>>>,
        entry: Arc<Entry<V>>,
        tier: Tier,
        now: Instant,
    ) {
        self.telemetry.read(tier);
        self.heat(&entry, 1, now);
        *answer = Some(entry);
    }

    /// Until when a value may be served without asking the shared tier, if there is one.
    pub fn fresh_until(&self, as_of: Instant) -> Option<Instant> {
        self.settings.local_ttl.map(|ttl| as_of + ttl)
    }
}

//! From a key to either the right to run the work or the first run's result.

use std::time::Duration;

use staunch_core::{Deadline, deadline::within_current, events::What, nested::Sign};
use tokio::time::Instant;

use crate::{
    Doubt, DoubtCause, Error, Idempotency, Key, Outcome, Recover, Recovery,
    codec::Codec,
    ownership::Ownership,
    store::{Record, State, StoreError, Token},
};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) all_or_nothing: bool,
    pub(crate) no_wait: bool,
    pub(crate) in_steps: bool,
    pub(crate) on_doubt: OnDoubt,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum OnDoubt {
    #[default]
    Refuse,
    Recover,
    Rerun,
}

#[allow(clippy::large_enum_variant, reason = "a box would cost each first call an allocation")]
pub(crate) enum Admission<T> {
    Owner(Ownership),
    Answered(Outcome<T>),
}

/// What came of one look at a record.
enum Turn<T> {
    Owner,
    Answered(Outcome<T>),
    /// Look again later. The error is for a caller who cannot wait.
    Wait(Error),
    LookAgain,
}

pub(crate) async fn admit<T, C: Codec<T>>(
    idempotency: Idempotency,
    key: &Key,
    options: Options,
    hook: impl Recover<T>,
    codec: &C,
    before_waiting: impl FnOnce(),
) -> Result<Admission<T>, Error> {
    let id = idempotency.record_id(key)?;
    // Even a replay or a refusal stands for an effect, as far as the work around this is concerned.
    Sign::Acted.report();
    let mut bid = Ownership::new(idempotency, id, key.fingerprint());
    bid.may_use_steps = options.in_steps;
    let in_the_way = within_current(bid.claim()).await.map_err(Error::Stopped)??;
    let answer = match in_the_way {
        None => None,
        Some(Record { fingerprint, state: State::Done(payload), .. })
            if fingerprint == key.fingerprint() =>
        {
            Some(Outcome::replayed(bid.idempotency.replay(&bid.id, codec, payload)?))
        }
        Some(record) => {
            before_waiting();
            let wait =
                if options.no_wait { Duration::ZERO } else { bid.idempotency.0.settings.max_wait };
            let duplicate = Duplicate {
                bid: &mut bid,
                key,
                codec,
                rerun: options.on_doubt == OnDoubt::Rerun,
                hook: (options.on_doubt == OnDoubt::Recover).then_some(hook),
                met_doubt: false,
                saw_recovery: false,
                wait_until: Instant::now() + wait,
            };
            // Boxed to keep the future of every first call and replay small.
            Deadline::never()
                .run(Box::pin(duplicate.settle(record)))
                .await
                .map_err(Error::Stopped)??
        }
    };
    Ok(answer.map_or(Admission::Owner(bid), Admission::Answered))
}

/// A caller who met someone else's record.
struct Duplicate<'a, R, C> {
    bid: &'a mut Ownership,
    key: &'a Key,
    codec: &'a C,
    rerun: bool,
    hook: Option<R>,
    met_doubt: bool,
    saw_recovery: bool,
    wait_until: Instant,
}

impl<R, C> Duplicate<'_, R, C> {
    /// Ends with an answer, or with `None` as the record's owner.
    async fn settle<T>(mut self, mut record: Record) -> Result<Option<Outcome<T>>, Error>
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        let (idempotency, id) = (self.bid.idempotency.clone(), self.bid.id.clone());
        let waiter = idempotency.0.waiters.enter(&id);
        let mut waited = false;
        let mut was_running;
        let ending = loop {
            was_running = record.state == State::Running;
            let wait = match self.look(record).await {
                Ok(Turn::Owner) => return Ok(None),
                Ok(Turn::Answered(outcome)) => break Ok(Some(outcome)),
                Ok(Turn::Wait(error)) if Instant::now() >= self.wait_until => return Err(error),
                Ok(Turn::Wait(error)) => {
                    was_running |= matches!(error, Error::InProgress);
                    true
                }
                Ok(Turn::LookAgain) => false,
                Err(error) => break Err(error),
            };
            if wait {
                waiter.pause(self.wait_until).await;
                waited = true;
            }
            match self.bid.claim().await {
                Ok(Some(current)) => record = current,
                Ok(None) => return Ok(None),
                Err(error) => break Err(error.into()),
            }
        };
        // `Store` would say that nothing has run, and this caller has seen otherwise.
        let ending = ending.map_err(|error| match error {
            Error::Store(_) if was_running => Error::InProgress,
            Error::Store(_) => Error::InDoubt,
            error => error,
        });
        if waited {
            idempotency.0.waiters.wake(&id);
        }
        ending
    }

    async fn look<T>(&mut self, record: Record) -> Result<Turn<T>, Error>
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        if record.fingerprint != self.key.fingerprint() {
            return Err(Error::Mismatch);
        }
        let doubt = match record.state {
            State::Running => return Ok(Turn::Wait(Error::InProgress)),
            State::InDoubt { .. } => {
                Doubt::of(&self.bid.id, &record).ok_or(StoreError::Unreadable)?
            }
            State::Done(payload) => {
                let value = self.bid.idempotency.replay(&self.bid.id, self.codec, payload)?;
                return Ok(Turn::Answered(Outcome::replayed(value)));
            }
        };
        if !std::mem::replace(&mut self.met_doubt, true) {
            self.bid.idempotency.report_doubt(&self.bid.id, doubt.cause(), doubt.failure());
        }
        if doubt.cause() == DoubtCause::Reopened {
            return Err(Error::InDoubt);
        } else if self.rerun || (doubt.detail.in_steps && self.bid.may_use_steps) {
            let how = if self.rerun { "safe_to_rerun" } else { "steps" };
            // If the store fails here, the caller's next try may well run the work.
            let taken = self.bid.take_over_to_run(doubt, Duration::ZERO).await;
            if !taken.map_err(|_| Error::InProgress)? {
                return Ok(Turn::Wait(Error::InProgress));
            }
            self.bid.inherits_doubt = true;
            self.bid.idempotency.emit_about(&self.bid.id, What::Settled { how });
            return Ok(Turn::Owner);
        }
        let unsettled = self.bid.idempotency.0.settings.settle.saturating_sub(doubt.age);
        match self.hook {
            Some(_) if unsettled.is_zero() => self.recover_alone(record.owner).await,
            Some(_) if Instant::now() + unsettled < self.wait_until => {
                Ok(Turn::Wait(Error::InDoubt))
            }
            _ => Err(Error::InDoubt),
        }
    }

    /// A second record serves as the lock, so the record in doubt keeps its owner, who may yet
    /// turn out to be alive and finish.
    async fn recover_alone<T>(&mut self, owner: Token) -> Result<Turn<T>, Error>
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        let mut lock = self.bid.of_recovery();
        if self.saw_recovery {
            if lock.read().await?.is_some() {
                return Ok(Turn::Wait(Error::InDoubt));
            }
            // That answer holds for all who waited for it, so a crowd asks only once.
            self.hook = None;
            return Ok(Turn::LookAgain);
        }
        if lock.claim().await?.is_some() {
            self.saw_recovery = true;
            return Ok(Turn::Wait(Error::InDoubt));
        }
        let claim = lock.new_claim();
        let turn = lock.renewing(&claim, || self.recover(owner)).await;
        lock.undo().await;
        turn
    }

    async fn recover<T>(&mut self, owner: Token) -> Result<Turn<T>, Error>
    where
        R: Recover<T>,
        C: Codec<T>,
    {
        // Another recovery may have ended between our look and our lock.
        let Some(doubt) = self.bid.still_in_doubt(owner).await? else { return Ok(Turn::LookAgain) };
        let Some(hook) = self.hook.take() else { return Err(Error::InDoubt) };
        let found = match doubt.ask(hook).await {
            Recovery::Found(value) => Some(value),
            Recovery::NeverHappened => None,
            Recovery::Unknown => return Ok(Turn::LookAgain),
        };
        // Refused if the owner has shown a sign of life since, which makes the answer stale.
        let settled = self.bid.idempotency.0.settings.settle.max(doubt.age);
        if !self.bid.take_over_to_run(doubt, settled).await? {
            return Ok(Turn::LookAgain);
        }
        let how = if found.is_some() { "found" } else { "never_happened" };
        self.bid.idempotency.emit_about(&self.bid.id, What::Settled { how });
        let Some(value) = found else { return Ok(Turn::Owner) };
        let payload = self.bid.idempotency.encode(&self.bid.id, self.codec, &value);
        let recorded = self.bid.complete(payload).await;
        Ok(Turn::Answered(Outcome { value, replayed: true, recorded }))
    }
}

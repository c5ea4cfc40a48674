//! Owning a record: claiming it, keeping its lease, and leaving it in the right state however the
//! caller ends.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use staunch_core::{Class, Classifier, NestedCalls, events::What};
use staunch_store::lease::{self, Renewal};
use tokio::time::Instant;

use crate::{
    Claim, Doubt, DoubtCause, Error, Fingerprint, Idempotency, Outcome, StoreError, background,
    codec::Codec,
    detail::Detail,
    store::{Action, Payload, Record, RecordId, Reply, State, Step, Token},
};

/// Ends the lease, which puts the record in doubt.
const ABANDON: Action = Action::Renew { lease: Duration::ZERO };

/// One caller's bid for a record, and then its hold on it.
///
/// Invariant: at every await, `owed` is the step that would make the record tell the truth if
/// this were dropped there. `Drop` sends it.
pub(crate) struct Ownership {
    pub(crate) idempotency: Idempotency,
    pub(crate) id: RecordId,
    token: Token,
    fingerprint: Fingerprint,
    /// How long the record is kept once its lease has ended.
    doubt_window: Duration,
    /// When the latest bid was sent; the first follows `new` at once.
    asked_at: Instant,
    has_asked: bool,
    /// Whether an earlier run is still in doubt, which only a result can settle.
    pub(crate) inherits_doubt: bool,
    pub(crate) may_use_steps: bool,
    owed: Option<Action>,
    /// What the run before this one left in the record.
    inherited: Option<Box<Detail>>,
    /// The work's view, from its start until it has returned.
    running: Option<Claim>,
    /// What ending the lease will write in the record.
    ending: Bytes,
}

impl Ownership {
    pub(crate) fn new(idempotency: Idempotency, id: RecordId, fingerprint: Fingerprint) -> Self {
        let (token, doubt_window) = (Token::random(), idempotency.0.settings.doubt_window());
        Self {
            idempotency,
            id,
            token,
            fingerprint,
            doubt_window,
            asked_at: Instant::now(),
            has_asked: false,
            inherits_doubt: false,
            may_use_steps: false,
            owed: None,
            inherited: None,
            running: None,
            ending: Bytes::new(),
        }
    }

    /// A bid for the right to recover this record. With no window, it vanishes when its lease ends.
    pub(crate) fn of_recovery(&self) -> Self {
        let mut lock = Self::new(self.idempotency.clone(), self.id.recovery(), self.fingerprint);
        lock.doubt_window = Duration::ZERO;
        lock
    }

    pub(crate) fn step(&self, action: Action) -> Step {
        let (window, detail) = match action {
            Action::Complete(_) => (self.idempotency.0.settings.window, Bytes::new()),
            Action::Renew { lease: Duration::ZERO } => (self.doubt_window, self.ending.clone()),
            Action::TakeOver { .. } => (
                self.doubt_window,
                self.inherited.as_deref().map(Detail::write).unwrap_or_default(),
            ),
            _ => (self.doubt_window, Bytes::new()),
        };
        Step { owner: self.token, fingerprint: self.fingerprint, window, action, detail }
    }

    pub(crate) fn new_claim(&mut self) -> Claim {
        let renewal = self.step(Action::Renew { lease: self.idempotency.0.settings.lease });
        Claim::new(
            self.idempotency.clone(),
            self.id.clone(),
            renewal,
            self.inherited.take(),
            self.may_use_steps,
        )
    }

    /// The record as it is now, if the run of `owner` is still in doubt.
    pub(crate) async fn still_in_doubt(&self, owner: Token) -> Result<Option<Doubt>, StoreError> {
        let record = self.read().await?.filter(|record| record.owner == owner);
        Ok(record.and_then(|record| Doubt::of(&self.id, &record)))
    }

    /// As [`take_over`](Self::take_over), in order to run the work again. What the record says of
    /// how the last run ended must not stand for this one, should it crash.
    pub(crate) async fn take_over_to_run(
        &mut self,
        doubt: Doubt,
        settled: Duration,
    ) -> Result<bool, StoreError> {
        self.inherited = Some(Box::new(doubt.detail.for_next_run()));
        let is_ours = self.take_over(doubt.owner, settled).await?;
        self.inherited.take_if(|_| !is_ours);
        Ok(is_ours)
    }

    pub(crate) async fn read(&self) -> Result<Option<Record>, StoreError> {
        match self.idempotency.apply(&self.id, &self.step(Action::Read)).await? {
            Reply::Refused(record) => Ok(record),
            Reply::Applied => Err(StoreError::Unreadable),
        }
    }

    /// Becomes the owner, or returns the record that is in the way.
    pub(crate) async fn claim(&mut self) -> Result<Option<Record>, StoreError> {
        let lease = self.idempotency.0.settings.lease;
        match self.bid(Action::Claim { lease }, Action::Release).await? {
            Reply::Applied => Ok(None),
            Reply::Refused(record) => record.ok_or(StoreError::Unreadable).map(Some),
        }
    }

    /// Replaces the owner `from`, if its record has been in doubt for `settled`.
    pub(crate) async fn take_over(
        &mut self,
        from: Token,
        settled: Duration,
    ) -> Result<bool, StoreError> {
        let lease = self.idempotency.0.settings.lease;
        Ok(self.bid(Action::TakeOver { from, settled, lease }, ABANDON).await? == Reply::Applied)
    }

    async fn bid(&mut self, action: Action, undo: Action) -> Result<Reply, StoreError> {
        self.idempotency.0.background.check_room()?;
        self.owed = Some(undo);
        if std::mem::replace(&mut self.has_asked, true) {
            self.asked_at = Instant::now();
        }
        let reply = self.idempotency.apply(&self.id, &self.step(action)).await;
        if !reply
            .as_ref()
            .map_or_else(StoreError::may_have_applied, |reply| *reply == Reply::Applied)
        {
            self.owed = None;
        }
        reply
    }

    /// Runs the work and leaves the record as its result demands.
    pub(crate) async fn run<T, E, F: Future<Output = Result<T, E>>>(
        mut self,
        work: impl FnOnce(Claim) -> F,
        classifier: impl Classifier<T, E>,
        all_or_nothing: bool,
        codec: impl Codec<T>,
    ) -> Result<Outcome<T>, Error<E>> {
        // The claim's reply may have been slow, or this process paused since.
        if self.asked_at.elapsed() >= lease::safe_for(self.idempotency.0.settings.lease) {
            Box::pin(self.confirm()).await.map_err(Error::widen)?;
        }
        let claim = self.new_claim();
        (self.owed, self.running) = (Some(ABANDON), Some(claim.clone()));
        let work = || claim.watching(work(claim.clone()));
        let (result, nested) = NestedCalls::contain(self.renewing(&claim, work)).await;
        nested.report();
        self.running = None;

        let failure = classifier.classify(&result);
        let result = match result {
            Ok(value) if failure.is_none() => {
                let payload = self.idempotency.encode(&self.id, &codec, &value);
                let recorded = self.complete(payload).await;
                return Ok(Outcome { value, replayed: false, recorded });
            }
            failed => failed,
        };
        let mut failure = failure.unwrap_or(Class::Permanent.into());
        nested.add_to(&mut failure);
        // After a call that succeeded, the work was not one call, whatever was said of it.
        let is_refusal = all_or_nothing && !failure.may_have_taken_effect && !nested.succeeded;
        let unharmed = is_refusal || claim.says_nothing_happened();
        let in_doubt = !unharmed || self.inherits_doubt;
        if in_doubt {
            let kind = classifier.kind(&result).map(|kind| kind.to_string());
            self.idempotency.report_doubt(&self.id, DoubtCause::Failed, kind.as_deref());
            // A doubt that arose in this process is only assumed, as by `Unclassified`.
            let saw_effect = nested.acted || (failure.may_have_taken_effect && !failure.local);
            self.ending = claim.change(|detail| {
                detail.cause = DoubtCause::Failed;
                detail.failure = kind;
                detail.saw_no_effect = !saw_effect && !self.inherits_doubt;
            });
        }
        // A step that fails here goes on in the background.
        let _ = self.finish(if in_doubt { ABANDON } else { Action::Release }).await;
        match result {
            Ok(value) => Ok(Outcome { value, replayed: false, recorded: false }),
            Err(error) => {
                Err(Error::Failed { error, in_doubt, failure: failure.in_doubt(in_doubt) })
            }
        }
    }

    /// Makes sure that no one has taken the record over before the work starts.
    async fn confirm(&mut self) -> Result<(), Error> {
        let renew = self.step(Action::Renew { lease: self.idempotency.0.settings.lease });
        self.asked_at = Instant::now();
        if self.idempotency.apply(&self.id, &renew).await? == Reply::Applied {
            return Ok(());
        }
        self.owed = None;
        self.idempotency.emit_about(&self.id, What::LeaseLost);
        Err(Error::InProgress)
    }

    /// Keeps the lease while `work` runs.
    pub(crate) async fn renewing<F: Future>(
        &self,
        claim: &Claim,
        work: impl FnOnce() -> F,
    ) -> F::Output {
        // Boxed on first use, as quick work never needs it.
        let keep = async { Box::pin(self.keep_lease(claim)).await };
        tokio::select! {
            biased;
            output = work() => output,
            never = keep => match never {},
        }
    }

    async fn keep_lease(&self, claim: &Claim) -> Infallible {
        let lease = self.idempotency.0.settings.lease;
        let (step, refused) = (self.step(Action::Renew { lease }), AtomicBool::new(false));
        let renew = || async {
            match self.idempotency.apply(&self.id, &step).await {
                Ok(Reply::Applied) => Renewal::Renewed,
                Ok(Reply::Refused(_)) => {
                    refused.store(true, Relaxed);
                    Renewal::Refused
                }
                Err(_) => Renewal::Failed,
            }
        };
        // A lease that only ran out can be revived, which keeps live work from being recovered.
        let mut asked_at = self.asked_at;
        while !refused.load(Relaxed) {
            lease::keep(lease, asked_at, renew).await;
            if claim.lose() {
                self.idempotency.emit_about(&self.id, What::LeaseLost);
            }
            let now = Instant::now();
            asked_at = now.checked_sub(lease / 3).unwrap_or(now);
        }
        std::future::pending().await
    }

    /// Says whether the store is known to hold this payload.
    pub(crate) async fn complete(&mut self, payload: Payload) -> bool {
        let is_value = matches!(payload, Payload::Value(_));
        match self.finish(Action::Complete(payload.clone())).await {
            Ok(Reply::Applied) => is_value,
            // Someone recovered this very result meanwhile.
            Ok(Reply::Refused(Some(record))) if record.state == State::Done(payload) => is_value,
            Ok(Reply::Refused(_)) => {
                self.idempotency.emit_about(&self.id, What::LeaseLost);
                false
            }
            Err(_) => false,
        }
    }

    /// The last step. It stays owed until the store has answered.
    pub(crate) async fn finish(&mut self, action: Action) -> Result<Reply, StoreError> {
        self.owed = Some(action.clone());
        let reply = self.idempotency.apply(&self.id, &self.step(action)).await?;
        self.owed = None;
        self.idempotency.0.waiters.wake(&self.id);
        Ok(reply)
    }

    /// Gives the record back without running the work: free if it was free, else in doubt.
    pub(crate) async fn undo(mut self) {
        if let Some(action) = self.owed.clone() {
            let _ = self.finish(action).await;
        }
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let cause =
            if std::thread::panicking() { DoubtCause::Panicked } else { DoubtCause::Dropped };
        if let Some(claim) = &self.running {
            self.ending = claim.change(|detail| detail.cause = cause);
        }
        self.owed.take_if(|it| matches!(it, Action::Release) && self.token.has_withdrawn());
        if let Some(action) = self.owed.take() {
            if matches!(action, Action::Renew { .. }) {
                self.idempotency.report_doubt(&self.id, cause, None);
            }
            background::send(&self.idempotency, &self.id, self.step(action));
        }
    }
}

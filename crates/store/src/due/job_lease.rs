//! A lease on a job, which its owner can win back after the store has been away.

use std::time::Duration;

use staunch_core::{Class, Failure};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::WorkError;
use crate::{Backlog, lease::safe_for};

/// Tells whether a job is still safely this process's.
#[derive(Debug)]
pub struct JobLease {
    lease: Duration,
    /// When the request that last won or renewed the lease was sent.
    asked_at: watch::Sender<Instant>,
}

impl JobLease {
    /// How long a job's owner waits for its store to come back.
    pub const PATIENCE: Duration = Duration::from_secs(15 * 60);

    /// Make it before the claim is sent.
    pub fn new(lease: Duration) -> Self {
        Self { lease, asked_at: watch::Sender::new(Instant::now()) }
    }

    /// For one job of a claim, whose lease is renewed apart from the others'.
    #[must_use]
    pub fn fork(&self) -> Self {
        Self { lease: self.lease, asked_at: watch::Sender::new(*self.asked_at.borrow()) }
    }

    /// Whether nobody else can have taken the job.
    pub fn is_safe(&self) -> bool {
        Instant::now() < self.safe_until()
    }

    /// Call it before each attempt, since the process may have been paused.
    ///
    /// # Errors
    /// The lease is not safe. The error says that nothing was sent.
    pub fn check(&self) -> Result<(), WorkError> {
        let unsent = Failure::from(Class::Transient).local().given_up();
        self.is_safe().then_some(()).ok_or_else(|| WorkError::named(unsent, "the lease ran out"))
    }

    /// Ends when the lease is safe.
    pub async fn until_safe(&self) {
        let mut renewals = self.asked_at.subscribe();
        while !self.is_safe() && renewals.changed().await.is_ok() {}
    }

    /// Ends when the lease is no longer safe.
    pub async fn until_lapsed(&self) {
        while self.is_safe() {
            sleep_until(self.safe_until()).await;
        }
    }

    /// Renews at each third of the lease. It ends only when `renew` says that the job is not this
    /// owner's, or has failed for all of [`PATIENCE`](Self::PATIENCE).
    pub async fn keep<E, F>(&self, backlog: &Backlog, renew: impl Fn() -> F)
    where
        F: Future<Output = Result<bool, E>>,
    {
        let renew = || async {
            let sent = Instant::now();
            let reply = tokio::time::timeout(self.lease / 5, renew()).await;
            reply.ok().and_then(Result::ok).map(|it| it.then_some(sent)).ok_or(())
        };
        loop {
            let asked_at = *self.asked_at.borrow();
            sleep_until(asked_at + self.lease / 3).await;
            match Box::pin(backlog.deliver(Self::PATIENCE, renew)).await.flatten() {
                Some(sent) => self.asked_at.send_replace(sent),
                None => return,
            };
        }
    }

    fn safe_until(&self) -> Instant {
        *self.asked_at.borrow() + safe_for(self.lease)
    }
}

//! Holding a lease in a store.

use std::{cell::Cell, fmt, time::Duration};

use staunch_core::{Deadline, internal::later};
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// The random token that tells a lease's owner from every other. It prints as 32 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner(pub [u8; 16]);

impl Owner {
    /// A new token.
    pub fn random() -> Self {
        Self(rand::random::<u128>().to_ne_bytes())
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

thread_local! {
    static LAST_WITHDRAWN: Cell<Option<Owner>> = const { Cell::new(None) };
}

/// A claim that was never sent needs no release. A future that is dropped returns nothing, so the
/// store says so here, and the owner's own `Drop`, which comes next, asks.
impl Owner {
    /// Says that this owner's claim is being dropped unsent.
    pub fn note_withdrawn(self) {
        LAST_WITHDRAWN.set(Some(self));
    }

    /// Whether that has just been said.
    pub fn has_withdrawn(self) -> bool {
        LAST_WITHDRAWN.get() == Some(self)
    }
}

/// What the store said to a renewal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    /// The lease runs for its full length again.
    Renewed,
    /// The lease is no longer this owner's.
    Refused,
    /// The store did not answer.
    Failed,
}

/// How long after it was asked for a lease can be relied on. The store's clock starts later than
/// that, and the tenth held back covers clock drift and the time that the holder takes to stop.
pub fn safe_for(lease: Duration) -> Duration {
    lease - lease / 10
}

/// Renews a lease at each third of its length, and returns only when it is lost: when the store
/// refuses, or when [`safe_for`] passes with no renewal, which is before anyone else can take it.
///
/// `asked_at` is when the request that won the lease was sent. Drop the future to stop renewing.
/// It ignores the caller's deadline.
pub async fn keep<F>(lease: Duration, mut asked_at: Instant, mut renew: impl FnMut() -> F)
where
    F: Future<Output = Renewal>,
{
    let renewing = async {
        while let Some(expiry) = later(asked_at, safe_for(lease)) {
            sleep_until(asked_at + lease / 3).await;
            let until_answered = async {
                loop {
                    let sent = Instant::now();
                    match timeout(lease / 5, renew()).await {
                        Ok(Renewal::Renewed) => return Some(sent),
                        Ok(Renewal::Refused) => return None,
                        Ok(Renewal::Failed) | Err(_) => sleep(lease / 30).await,
                    }
                }
            };
            // A holder that was paused past its expiry learns so before it asks the store.
            match Deadline::at(expiry).run(until_answered).await {
                Ok(Some(sent)) => asked_at = sent,
                Ok(None) | Err(_) => return,
            }
        }
        std::future::pending().await
    };
    Deadline::never().detach(renewing).await;
}

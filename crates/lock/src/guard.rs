use std::fmt;

use crate::Error;

/// A held lock. Its lease is renewed while it lives, and dropping it releases the lock in the
/// background.
#[must_use = "dropping the guard releases the lock"]
pub struct Guard {
    pub(crate) fence: u64,
    pub(crate) hold: Hold,
}

pub(crate) enum Hold {
    Local {
        _place: crate::local::Place,
    },
    #[cfg(feature = "redis")]
    Remote(crate::remote::Claim),
}

impl Guard {
    /// A number greater than every earlier holder's of this name. It fits an SQL `bigint`.
    pub fn fence(&self) -> u64 {
        self.fence
    }

    /// Whether the lease still holds. It turns false, for good, before anyone else can acquire.
    ///
    /// A pause can come between this check and what follows it; only the fence is safe from that.
    pub fn is_held(&self) -> bool {
        match &self.hold {
            Hold::Local { .. } => true,
            #[cfg(feature = "redis")]
            Hold::Remote(claim) => claim.is_held(),
        }
    }

    /// Waits until [`is_held`](Self::is_held) turns false. Cancel safe.
    pub async fn lost(&self) {
        match &self.hold {
            Hold::Local { .. } => std::future::pending().await,
            #[cfg(feature = "redis")]
            Hold::Remote(claim) => claim.lost().await,
        }
    }

    /// Releases the lock, and waits until it is free. It ignores the current deadline.
    ///
    /// # Errors
    /// [`Error::Lost`] if the lease had been lost. If Redis fails, or this future is dropped, the
    /// release goes on in the background.
    pub async fn release(self) -> Result<(), Error> {
        match self.hold {
            Hold::Local { .. } => Ok(()),
            #[cfg(feature = "redis")]
            Hold::Remote(claim) => claim.release().await,
        }
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").field("fence", &self.fence).finish_non_exhaustive()
    }
}

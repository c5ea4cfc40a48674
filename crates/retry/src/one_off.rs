//! Retry with nothing to build or hold. Each place in the code has a budget of its own.

use std::{
    panic::Location,
    sync::{Arc, LazyLock, OnceLock},
};

use staunch_core::{Idle, Keyed};
use tokio::runtime::{self, Handle};

use crate::{Retrier, Retry};

/// Tests share a process but not a runtime, and one's outage must not spend another's budget.
type Place = (&'static Location<'static>, Option<runtime::Id>);

static PLACES: LazyLock<Keyed<Place, Slot>> = LazyLock::new(|| Keyed::new(4096, Slot::default));

#[derive(Clone, Default)]
struct Slot(Arc<OnceLock<Retrier>>);

impl Idle for Slot {
    fn is_idle(&self) -> bool {
        self.0.get().is_none_or(Retrier::is_idle)
    }
}

/// The default [`Retry`], for one call. The calls from one place in the code share a budget, and
/// events name them by its file and line.
///
/// ```
/// use staunch::retry;
/// # use std::io;
/// # async fn fetch() -> io::Result<u32> { Ok(7) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
/// let stock = retry().idempotent().call(fetch).await?;
/// # Ok(()) }
/// ```
#[track_caller]
pub fn one_off() -> Retrier {
    let location = Location::caller();
    let slot = PLACES.get(&(location, Handle::try_current().ok().map(|runtime| runtime.id())));
    let start = || {
        let name = format!("{}:{}", location.file(), location.line());
        let (events, plan) = Retry::new().into_parts(&name);
        Retrier::new(events, plan)
    };
    slot.0.get_or_init(start).clone()
}

impl Retry {
    /// These settings for one call, with the budget and the name of this place in the code.
    ///
    /// If a setting makes no sense, the call makes no attempt, and fails with
    /// [`Stop::Misconfigured`](staunch_core::Stop::Misconfigured) and a message that names it.
    ///
    /// ```
    /// use staunch::Retry;
    /// # use std::io;
    /// # async fn fetch() -> io::Result<u32> { Ok(7) }
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), staunch::BoxError> {
    /// let stock = Retry::new().max_attempts(5).here().idempotent().call(fetch).await?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn here(self) -> Retrier {
        let place = one_off();
        let (events, plan) = self.into_parts(place.name());
        Retrier(Arc::new(place.with_same_budget(events, plan)))
    }
}

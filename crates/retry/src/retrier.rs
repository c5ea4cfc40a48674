//! Retry on its own, with no breaker and no limits.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use staunch_core::{Classify, Error, Idle, Stop, Verdict, events::Emitter};

use crate::{
    Call,
    engine::{Engine, Plan, Steps},
};

/// Retries calls, from [`Retry::build`](crate::Retry::build). Clones share one budget, so keep one
/// for each service that you call.
#[derive(Clone, Debug)]
pub struct Retrier(Arc<Engine>);

impl Retrier {
    pub(crate) fn new(events: Emitter, plan: Plan) -> Self {
        Self(Arc::new(Engine::new(events, plan)))
    }

    crate::call_methods!();

    /// Runs blocking `work`. See [`Call::call_blocking`].
    pub fn call_blocking<T, E: Classify>(
        &self,
        work: impl FnMut() -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        Call::new(self).call_blocking(work)
    }
}

#[doc(hidden)]
impl Steps for Retrier {
    type Ticket = ();

    #[inline]
    fn engine(&self) -> &Engine {
        &self.0
    }

    #[inline]
    fn poll_admit(&self, (): &mut (), _: &mut Context<'_>) -> Poll<Result<(), Stop>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn readmit(&self, (): &mut ()) -> Result<(), Stop> {
        Ok(())
    }

    #[inline]
    fn settle(&self, (): &mut (), _: Verdict) {}
}

impl Idle for Retrier {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.0.is_quiet()
    }
}

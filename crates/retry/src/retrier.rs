//! Retry on its own, with no breaker and no limits.

use std::{ops::Deref, sync::Arc};

use staunch_core::{
    Idle,
    events::{Emitter, gauges},
    internal::Assemble,
};

use crate::{Engine, Plan};

/// Retries calls, from [`Retry::build`](crate::Retry::build). Clones share one budget, so keep one
/// for each service that you call.
#[derive(Clone, Debug)]
pub struct Retrier(pub(crate) Arc<Engine>);

impl Retrier {
    pub(crate) fn new(events: Emitter, plan: Plan) -> Self {
        let engine = Arc::new(Engine::new(events, (plan, ())));
        gauges::watch(Arc::<Engine>::downgrade(&engine));
        Self(engine)
    }
}

impl Deref for Retrier {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Idle for Retrier {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && self.0.is_quiet()
    }
}

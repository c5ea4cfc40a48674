//! The settings of delivery, and delivering one message.

use std::{fmt, panic::AssertUnwindSafe, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use staunch_core::{
    Class, Deadline, SettingError,
    events::{Emitter, Event, Part, SPANS, TraceContext},
};
use staunch_policy::Policy;
use staunch_store::due::{Carried, JobLease, Schedule, Worker};

use crate::{
    Backend, Delivery, DeliveryError, Message, Outbox, Recovery,
    claims::Claims,
    decide::Rules,
    storage::{Fate, History, Row},
};

/// The longest that a delivery or a hook may take, whatever the policy's own timeouts.
const TIME_LIMIT: Duration = Duration::from_secs(300);
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// So that a breaker which is reset, or a hint which was wrong, is noticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

type Closure<M, T> = Box<dyn Fn(Delivery<M>) -> BoxFuture<'static, T> + Send + Sync>;

/// Delivers an outbox's messages. Get one from [`Outbox::deliver`].
#[must_use = "nothing is delivered until the future from `run` is spawned"]
pub struct Courier<M, DB: Backend> {
    pub(crate) outbox: Outbox<M, DB>,
    policy: Policy,
    deliver: Closure<M, Result<(), DeliveryError>>,
    hook: Option<Closure<M, Recovery>>,
    pub(crate) rules: Rules,
    pub(crate) at_once: u32,
    pub(crate) events: Emitter,
}

impl<M: Message, DB: Backend> Outbox<M, DB> {
    /// Describes how messages are delivered: by calling `deliver` under `policy`. Any number of
    /// processes can do so at once.
    pub fn deliver<F>(
        &self,
        policy: &Policy,
        deliver: impl Fn(Delivery<M>) -> F + Send + Sync + 'static,
    ) -> Courier<M, DB>
    where
        F: Future<Output = Result<(), DeliveryError>> + Send + 'static,
    {
        Courier {
            outbox: self.clone(),
            policy: policy.clone(),
            deliver: Box::new(move |delivery| deliver(delivery).boxed()),
            hook: None,
            rules: Rules {
                idempotent: false,
                has_hook: false,
                schedule: Schedule { limit: Duration::from_secs(3 * 86_400) },
                lease: Duration::from_secs(30),
                stores_error_text: false,
            },
            at_once: 64,
            events: Emitter::new(self.name.clone()).of(Part::Outbox),
        }
    }
}

impl<M: Message, DB: Backend> Courier<M, DB> {
    /// Says that a second delivery does no more than the first, as when the receiver honours
    /// [`Delivery::key`]. A delivery in doubt is then repeated.
    pub fn idempotent(mut self) -> Self {
        self.rules.idempotent = true;
        self
    }

    /// For deliveries that are not idempotent: `hook` finds out whether one in doubt took effect.
    /// Without it, such a message is parked.
    pub fn recover<F>(mut self, hook: impl Fn(Delivery<M>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Recovery> + Send + 'static,
    {
        self.hook = Some(Box::new(move |delivery| hook(delivery).boxed()));
        self.rules.has_hook = true;
        self
    }

    /// How many messages this process delivers at once. The default is 64.
    pub fn at_once(self, at_once: u32) -> Self {
        Self { at_once, ..self }
    }

    /// How long to keep trying a message before it is parked. The default is 3 days.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.rules.schedule.limit = time;
        self
    }

    /// How long after its process dies a message is picked up. The default is 30 s. The lease is
    /// renewed while the delivery runs.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.rules.lease = lease;
        self
    }

    /// Adds each error's own text to the cause that is stored. It is left out by default because it
    /// can hold URLs and credentials.
    pub fn store_error_text(mut self) -> Self {
        self.rules.stores_error_text = true;
        self
    }

    /// Sends `listener` an event for each message's outcome, and for each failure of the database.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.events.listen(listener);
        self
    }

    /// Gives the future that delivers messages, until `staunch::shutdown`. Spawn it.
    ///
    /// # Errors
    /// A setting makes no sense.
    ///
    /// # Cancel safety
    /// Messages that it has claimed are still delivered if it is dropped.
    pub fn run(self) -> Result<impl Future<Output = ()> + Send + use<M, DB>, SettingError> {
        self.check().map_err(|error| error.of(&self.outbox.name))?;
        Ok(Deadline::never().detach(Claims::run(self)))
    }

    fn check(&self) -> Result<(), SettingError> {
        let (lease, day) = (self.rules.lease, Duration::from_secs(86_400));
        let is_sensible = (Duration::from_millis(100)..=day).contains(&lease);
        SettingError::unless(is_sensible, "lease", lease, "it must be from 100 ms to a day")?;
        let is_sensible = (1..=100_000).contains(&self.at_once);
        SettingError::unless(is_sensible, "at_once", self.at_once, "it must be from 1 to 100,000")
    }

    /// The span of one claimed row, in the trace of its enqueue.
    pub(crate) fn span(&self, row: &Row) -> tracing::Span {
        let span = tracing::info_span!(
            target: SPANS, parent: None, "delivery", id = row.id, otel.kind = "consumer",
            messaging.destination.name = &*self.outbox.name, messaging.message.id = row.key,
        );
        TraceContext::restore(&span, row.trace.as_deref());
        span
    }

    /// Does what is due for one claimed row.
    pub(crate) async fn handle(
        &self,
        row: &mut Row,
        job_lease: &JobLease,
        worker: &Worker,
    ) -> Fate {
        let (rules, before) = (self.rules, row.history);
        if row.was_cut_off {
            // It waits like any failure, since it may be what killed the process.
            let cause = "its worker stopped, or lost the database";
            return rules.after_failure(before, &DeliveryError::named(Class::Uncertain, cause));
        }
        let Some(delivery) = Delivery::of(row) else { return rules.after_unreadable(before) };
        if before.in_doubt && !rules.idempotent {
            return Box::pin(self.settle(delivery, before)).await;
        }
        let Err(error) = self.send(&delivery, job_lease).await else { return Fate::Delivered };
        if let Some(pause) = error.refused_for() {
            worker.pause_for(pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
        rules.after_failure(before, &error)
    }

    async fn send(
        &self,
        delivery: &Delivery<M>,
        job_lease: &JobLease,
    ) -> Result<(), DeliveryError> {
        let attempt = || async {
            job_lease.check()?;
            (self.deliver)(delivery.clone()).await
        };
        let call = self.policy.classify(Carried { has_failed: delivery.attempts() > 0 });
        let call = call.idempotent_if(self.rules.idempotent);
        Deadline::after(TIME_LIMIT).scope(DeliveryError::of_call(|| call.call(&attempt))).await
    }

    /// Asks the hook about a delivery in doubt.
    async fn settle(&self, delivery: Delivery<M>, before: History) -> Fate {
        let ask = AssertUnwindSafe(async {
            match &self.hook {
                Some(hook) => hook(delivery).await,
                None => Recovery::Unknown,
            }
        });
        match Deadline::after(TIME_LIMIT).run(ask.catch_unwind()).await {
            Ok(Ok(Recovery::Delivered)) => Fate::Delivered,
            Ok(Ok(Recovery::NeverHappened)) => {
                let history = History { in_doubt: false, ..before };
                Fate::Later { delay: Duration::ZERO, history, cause: None }
            }
            _ => self.rules.ask_later(before.tried(true), "its outcome is still unknown".into()),
        }
    }
}

impl<M, DB: Backend> fmt::Debug for Courier<M, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Courier").field(&self.outbox.name).finish()
    }
}

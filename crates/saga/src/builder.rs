//! Defining a saga.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use futures_util::FutureExt;
use staunch_core::{
    SettingError,
    events::{Emitter, Event},
};
use staunch_policy::Policy;
use tokio::sync::Semaphore;

use crate::{
    Append, Context, Outputs, Saga, StepError, Value,
    saga::{NAME_RULE, Shared, is_name},
    step::{Step, Typed},
    store::Store,
};

/// How many abandoned sagas one definition runs at once in one process.
const RECOVERIES: usize = 64;

/// A saga that is being defined. `O` is the tuple of the outputs of its steps so far.
#[must_use]
pub struct SagaBuilder<I, O = ()> {
    definition: Definition<I>,
    outputs: PhantomData<fn() -> O>,
}

pub(crate) struct Definition<I> {
    pub version: u32,
    pub steps: Vec<Step<I>>,
    pub lease: Duration,
    pub window: Duration,
    pub step_timeout: Duration,
    pub retry_undo_for: Duration,
    /// Its name is the saga's.
    pub events: Emitter,
}

impl<I: Value> Saga<I> {
    /// Starts a definition. `name` tells its sagas from others in the store. Raise `version` when
    /// the meaning or the types of its input or steps change.
    pub fn builder(name: &str, version: u32) -> SagaBuilder<I> {
        let definition = Definition {
            version,
            steps: Vec::new(),
            lease: Duration::from_secs(30),
            window: Duration::from_secs(7 * 86_400),
            step_timeout: Duration::from_secs(300),
            retry_undo_for: Duration::from_secs(60),
            events: Emitter::new(name),
        };
        SagaBuilder { definition, outputs: PhantomData }
    }
}

impl<I: Value, O: Outputs> SagaBuilder<I, O> {
    /// Adds a step whose action is never repeated once it may have taken effect. After a timeout or
    /// a crash it is undone instead.
    ///
    /// `undo` is given the action's output, or `None` if that is not known. It must be safe to
    /// repeat, and safe if the action never happened.
    pub fn step<T, A, U>(
        mut self,
        name: &str,
        policy: &Policy,
        action: impl Fn(Context<I, O>) -> A + Send + Sync + 'static,
        undo: impl Fn(Context<I, O>, Option<T>) -> U + Send + Sync + 'static,
    ) -> SagaBuilder<I, O::Longer>
    where
        O: Append<T>,
        T: Value,
        A: Future<Output = Result<T, StepError>> + Send + 'static,
        U: Future<Output = Result<(), StepError>> + Send + 'static,
    {
        let work = Box::new(Typed {
            policy: policy.clone(),
            action: Box::new(move |context| action(context).boxed()),
            undo: Box::new(move |context, output| undo(context, output).boxed()),
        });
        self.definition.steps.push(Step { name: name.into(), idempotent: false, work });
        SagaBuilder { definition: self.definition, outputs: PhantomData }
    }

    /// As [`step`](Self::step), for an action that is safe to repeat because its service honours
    /// [`Context::key`]. After a timeout or a crash it is run again, and the saga goes on.
    pub fn idempotent_step<T, A, U>(
        self,
        name: &str,
        policy: &Policy,
        action: impl Fn(Context<I, O>) -> A + Send + Sync + 'static,
        undo: impl Fn(Context<I, O>, Option<T>) -> U + Send + Sync + 'static,
    ) -> SagaBuilder<I, O::Longer>
    where
        O: Append<T>,
        T: Value,
        A: Future<Output = Result<T, StepError>> + Send + 'static,
        U: Future<Output = Result<(), StepError>> + Send + 'static,
    {
        let mut longer = self.step(name, policy, action, undo);
        if let Some(step) = longer.definition.steps.last_mut() {
            step.idempotent = true;
        }
        longer
    }

    /// How long after its process dies a saga can be picked up. The default is 30 s. The lease is
    /// renewed while the saga runs.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.definition.lease = lease;
        self
    }

    /// How long a finished saga is remembered, so that its ID does not run again. The default is
    /// 7 days.
    pub fn window(mut self, window: Duration) -> Self {
        self.definition.window = window;
        self
    }

    /// The longest that one call of a step's policy may take, in either direction, whatever its
    /// own timeouts. The default is 5 minutes.
    pub fn step_timeout(mut self, timeout: Duration) -> Self {
        self.definition.step_timeout = timeout;
        self
    }

    /// How long to keep calling an undo that its policy gave up on, before the saga is parked. The
    /// default is 60 s.
    pub fn retry_undo_for(mut self, time: Duration) -> Self {
        self.definition.retry_undo_for = time;
        self
    }

    /// Sends `listener` an event when a saga ends, is parked or loses its lease.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.definition.events.listen(listener);
        self
    }

    /// Finishes the definition. Spawn [`Saga::work`] to pick up abandoned sagas.
    ///
    /// # Errors
    /// A name or a setting makes no sense.
    pub fn build(self, store: impl Store) -> Result<Saga<I, O>, SettingError> {
        let definition = self.definition;
        definition.check().map_err(|error| error.of(definition.events.name()))?;
        let recoveries = Arc::new(Semaphore::new(RECOVERIES));
        let shared = Arc::new(Shared {
            definition,
            store: Box::new(store),
            writes: Default::default(),
            recoveries,
        });
        Ok(Saga { shared, outputs: PhantomData })
    }
}

impl<I> Definition<I> {
    pub fn name(&self) -> &str {
        self.events.name()
    }

    pub fn step_names(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().map(|step| &*step.name)
    }

    fn check(&self) -> Result<(), SettingError> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        SettingError::unless(is_name(self.name()), "name", self.name(), NAME_RULE)?;
        SettingError::if_zero("steps", self.steps.len() as u32)?;
        for name in self.step_names() {
            SettingError::unless(is_name(name), "step", name, NAME_RULE)?;
            let unique = self.step_names().filter(|other| *other == name).count() == 1;
            SettingError::unless(unique, "step", name, "another step has that name")?;
        }
        for (setting, time) in [("lease", self.lease), ("window", self.window)] {
            let sensible = (Duration::from_millis(10)..=CENTURY).contains(&time);
            SettingError::unless(sensible, setting, time, "it must be from 10 ms to 100 years")?;
        }
        SettingError::if_instant("step_timeout", self.step_timeout)
    }
}

impl<I, O> fmt::Debug for SagaBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SagaBuilder").field(&self.definition.name()).finish()
    }
}

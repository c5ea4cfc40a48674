//! Defining a saga.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use futures_util::FutureExt;
use staunch_core::{
    Class, SettingError,
    events::{Emitter, Event, Part},
};
use staunch_policy::Policy;

use crate::{
    Append, Context, Outputs, Saga, StepError, Value,
    definition::Definition,
    shared::Shared,
    step::{Kind, Step, Typed},
    store::Store,
};

/// A saga that is being defined. `O` is the tuple of the outputs of its steps so far.
#[must_use]
pub struct SagaBuilder<I, O = ()> {
    definition: Definition<I>,
    outputs: PhantomData<fn() -> O>,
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
            retry_for: Duration::from_secs(600),
            retry_undo_for: Duration::from_secs(3 * 86_400),
            settle_for: Duration::from_secs(300),
            stores_error_text: false,
            events: Emitter::new(name).of(Part::Saga),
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
        let kind = Kind { idempotent: false, irreversible: false };
        self.definition.steps.push(Step { name: name.into(), kind, work });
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
        self.step(name, policy, action, undo).mark_last(|kind| kind.idempotent = true)
    }

    /// Adds a step that cannot be undone, such as a payout. If it is refused, the earlier steps are
    /// undone. Once it may have taken effect the saga only goes forward, and is parked if it cannot.
    pub fn irreversible_step<T, A>(
        self,
        name: &str,
        policy: &Policy,
        action: impl Fn(Context<I, O>) -> A + Send + Sync + 'static,
    ) -> SagaBuilder<I, O::Longer>
    where
        O: Append<T>,
        T: Value,
        A: Future<Output = Result<T, StepError>> + Send + 'static,
    {
        // It runs only for a saga that turned back while this step still had an undo.
        let undo = |_, _| async { Err(StepError::named(Class::Permanent, "it cannot be undone")) };
        self.step(name, policy, action, undo).mark_last(|kind| kind.irreversible = true)
    }

    /// As [`irreversible_step`](Self::irreversible_step), for an action that is safe to repeat.
    pub fn idempotent_irreversible_step<T, A>(
        self,
        name: &str,
        policy: &Policy,
        action: impl Fn(Context<I, O>) -> A + Send + Sync + 'static,
    ) -> SagaBuilder<I, O::Longer>
    where
        O: Append<T>,
        T: Value,
        A: Future<Output = Result<T, StepError>> + Send + 'static,
    {
        self.irreversible_step(name, policy, action).mark_last(|kind| kind.idempotent = true)
    }

    fn mark_last(mut self, mark: impl FnOnce(&mut Kind)) -> Self {
        if let Some(step) = self.definition.steps.last_mut() {
            mark(&mut step.kind);
        }
        self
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

    /// How long to keep trying an action that its policy gave up on, before the saga is undone. The
    /// default is 10 minutes.
    pub fn retry_for(mut self, time: Duration) -> Self {
        self.definition.retry_for = time;
        self
    }

    /// How long to keep trying an undo, or an action once the saga cannot go back, before the saga
    /// is parked. The default is 3 days.
    pub fn retry_undo_for(mut self, time: Duration) -> Self {
        self.definition.retry_undo_for = time;
        self
    }

    /// How long an action in doubt may take to land. Its undo is run again after that. The default
    /// is 5 minutes.
    pub fn settle_for(mut self, time: Duration) -> Self {
        self.definition.settle_for = time;
        self
    }

    /// Adds each error's own text to the cause that is stored. It is left out by default because it
    /// can hold URLs and credentials.
    pub fn store_error_text(mut self) -> Self {
        self.definition.stores_error_text = true;
        self
    }

    /// Sends `listener` an event when a saga ends, waits, is parked or loses its lease.
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.definition.events.listen(listener);
        self
    }

    /// Finishes the definition. Spawn [`Saga::work`] to pick up the sagas of processes that die.
    ///
    /// # Errors
    /// A name or a setting makes no sense.
    pub fn build(self, store: impl Store) -> Result<Saga<I, O>, SettingError> {
        let definition = self.definition;
        definition.check().map_err(|error| error.of(definition.events.name()))?;
        let shared = Arc::new(Shared::new(definition, Box::new(store)));
        Ok(Saga { shared, outputs: PhantomData })
    }
}

impl<I, O> fmt::Debug for SagaBuilder<I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SagaBuilder").field(&self.definition.name()).finish()
    }
}

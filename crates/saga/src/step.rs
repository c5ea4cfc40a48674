//! One step, with its types erased so that steps can share a list.

use std::{fmt, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use staunch_core::Class;
use staunch_policy::Policy;
use staunch_store::due::{Carried, JobLease};

use crate::{
    Outputs, StepError, StepKey, Value,
    values::{decode_hex, encode},
};

/// What an action or an undo is given. `Earlier` is the tuple of the earlier steps' outputs.
pub struct Context<I, Earlier = ()>(Arc<(Call<I>, Earlier)>);

/// The part of a [`Context`] that does not depend on the step's types.
pub(crate) struct Call<I> {
    pub id: String,
    pub key: StepKey,
    pub input: Arc<I>,
    pub job_lease: Arc<JobLease>,
}

impl<I, Earlier> Context<I, Earlier> {
    /// The saga's ID.
    pub fn id(&self) -> &str {
        &self.0.0.id
    }

    /// The idempotency key to send with this action or undo.
    pub fn key(&self) -> StepKey {
        self.0.0.key
    }

    /// The saga's input.
    pub fn input(&self) -> &I {
        &self.0.0.input
    }

    /// What the earlier steps returned, in order.
    pub fn earlier(&self) -> &Earlier {
        &self.0.1
    }
}

impl<I, Earlier> Clone for Context<I, Earlier> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<I, Earlier> fmt::Debug for Context<I, Earlier> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

pub(crate) struct Step<I> {
    pub name: String,
    pub kind: Kind,
    pub work: Box<dyn Work<I>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kind {
    pub idempotent: bool,
    pub irreversible: bool,
}

/// A call that is ready to run, or `None` if the outputs that it needs cannot be read.
type Prepared<'a, T> = Option<BoxFuture<'a, Result<T, StepError>>>;

pub(crate) trait Work<I>: Send + Sync {
    fn act(&self, call: Call<I>, outputs: &[String], idempotent: bool) -> Prepared<'_, Vec<u8>>;

    fn undo<'a>(
        &'a self,
        call: Call<I>,
        earlier: &[String],
        own: Option<&'a str>,
    ) -> Prepared<'a, ()>;

    /// Whether these hex digits are an output of this step.
    fn can_read(&self, output: &str) -> bool;
}

/// A step as the user wrote it.
pub(crate) struct Typed<I, Earlier, T> {
    pub policy: Policy,
    pub action: Box<dyn Fn(Context<I, Earlier>) -> Attempt<T> + Send + Sync>,
    pub undo: Box<UndoFn<I, Earlier, T>>,
}

type Attempt<T> = BoxFuture<'static, Result<T, StepError>>;
type UndoFn<I, Earlier, T> = dyn Fn(Context<I, Earlier>, Option<T>) -> Attempt<()> + Send + Sync;

impl<I: Value, Earlier: Outputs, T: Value> Work<I> for Typed<I, Earlier, T> {
    fn act(&self, call: Call<I>, outputs: &[String], idempotent: bool) -> Prepared<'_, Vec<u8>> {
        let context = Context(Arc::new((call, Earlier::read(outputs)?)));
        Some(Box::pin(async move {
            let output = attempts(&self.policy, idempotent, context, &self.action);
            encode(&output.await?).map_err(|why| {
                StepError::new(Class::Broken, format!("the step's output cannot be logged: {why}"))
            })
        }))
    }

    fn undo<'a>(
        &'a self,
        call: Call<I>,
        earlier: &[String],
        own: Option<&'a str>,
    ) -> Prepared<'a, ()> {
        let context = Context(Arc::new((call, Earlier::read(earlier)?)));
        let undo = move |context| (self.undo)(context, own.and_then(decode_hex));
        Some(attempts(&self.policy, true, context, undo).boxed())
    }

    fn can_read(&self, output: &str) -> bool {
        decode_hex::<T>(output).is_some()
    }
}

/// Calls `work` under `policy`, but begins no attempt unless the saga is still this process's.
async fn attempts<I: Value, Earlier: Outputs, T: Send>(
    policy: &Policy,
    idempotent: bool,
    context: Context<I, Earlier>,
    work: impl Fn(Context<I, Earlier>) -> Attempt<T> + Send + Sync,
) -> Result<T, StepError> {
    let attempt = || async {
        context.0.0.job_lease.check()?;
        work(context.clone()).await
    };
    let call = policy.classify(Carried::default()).idempotent_if(idempotent);
    StepError::of_call(|| call.call(&attempt)).await
}

//! One call, with its options.

use staunch_core::{
    ByClass, ByError, Class, Classifier, Deadline, Failure, Kind, Stop, deadline::within_current,
    nested::DetachedWork,
};

use crate::{
    Claim, Doubt, Error, Idempotency, Key, NoRecovery, Recover,
    admission::{Admission, OnDoubt, Options, admit},
    codec::{Codec, Serde},
    ownership::Ownership,
};

/// The result of work that ran at most once.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome<T> {
    /// The first run's result.
    pub value: T,
    /// False for the caller that ran the work.
    pub replayed: bool,
    /// Whether duplicates are known to get this value. It is false if the store failed (recording
    /// then goes on in the background), if the value cannot be stored or was classed as a failure,
    /// or if someone else took the record over.
    pub recorded: bool,
}

impl<T> Outcome<T> {
    /// The outcome of a duplicate.
    pub fn replayed(value: T) -> Self {
        Self { value, replayed: true, recorded: true }
    }
}

/// The classifier of a call that has none: any error may have taken effect.
#[derive(Clone, Copy, Debug)]
pub struct Unclassified;

impl<T, E> Classifier<T, E> for Unclassified {
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        result.is_err().then(|| Failure::from(Class::Uncertain).local())
    }
}

/// The classifier that [`Call::classify`] was given.
#[derive(Clone, Copy, Debug)]
pub struct Classified<J>(J);

impl<T, E, J: Classifier<T, E>> Classifier<T, E> for Classified<J> {
    fn classify(&self, result: &Result<T, E>) -> Option<Failure> {
        self.0.classify(result)
    }

    fn kind(&self, result: &Result<T, E>) -> Option<Kind> {
        self.0.kind(result)
    }
}

/// A call with options, begun by [`Idempotency::call`] or one of its shortcuts. Its parameters are
/// its classifier, its recover hook and its codec.
#[derive(Clone, Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<J = Unclassified, R = NoRecovery, C = Serde> {
    pub(crate) idempotency: Idempotency,
    pub(crate) options: Options,
    pub(crate) classifier: J,
    pub(crate) hook: R,
    pub(crate) codec: C,
}

impl<J> Call<J> {
    pub(crate) fn new(idempotency: Idempotency, classifier: J) -> Self {
        Self {
            idempotency,
            options: Options::default(),
            classifier,
            hook: NoRecovery,
            codec: Serde,
        }
    }
}

impl<R, C> Call<Unclassified, R, C> {
    /// Says that the work is one call or one transaction, so that its error's class tells whether
    /// anything happened. An error that cannot have taken effect then frees the key.
    ///
    /// It is wrong for work of several steps: in `charge().await?; ship().await?` a refused
    /// shipment follows a real charge.
    pub fn all_or_nothing(mut self) -> Call<ByClass, R, C> {
        self.options.all_or_nothing = true;
        self.with_classifier(ByClass)
    }
}

impl<J, R, C> Call<Classified<J>, R, C> {
    /// Says that the work is one call or one transaction, so that a failure whose class cannot
    /// have taken effect frees the key.
    pub fn all_or_nothing(mut self) -> Self {
        self.options.all_or_nothing = true;
        self
    }
}

impl<J, R, C> Call<J, R, C> {
    pub(crate) fn with_classifier<K>(self, classifier: K) -> Call<K, R, C> {
        let Self { idempotency, options, hook, codec, .. } = self;
        Call { idempotency, options, classifier, hook, codec }
    }

    pub(crate) fn with_hook<H>(self, on_doubt: OnDoubt, hook: H) -> Call<J, H, C> {
        let Self { idempotency, options, classifier, codec, .. } = self;
        Call { idempotency, options: Options { on_doubt, ..options }, classifier, hook, codec }
    }

    /// Finds failures in the whole result. A failure inside an `Ok` goes to the caller and is not
    /// stored; the record is left as after an error.
    pub fn classify<K>(self, classifier: K) -> Call<Classified<K>, R, C> {
        self.with_classifier(Classified(classifier))
    }

    /// Classes an error that does not implement `Classify`, for `all_or_nothing`.
    pub fn classify_err<E, F: Fn(&E) -> Class>(
        self,
        class: F,
    ) -> Call<Classified<ByError<F>>, R, C> {
        self.classify(ByError(class))
    }

    /// Settles a record in doubt by asking the system of record.
    ///
    /// The hook runs once the record has been in doubt for
    /// [`settle_after`](Idempotency::settle_after), for one caller at a time across all processes,
    /// and for at most 30 s. The others wait for its answer.
    pub fn recover<H: FnOnce(Doubt) -> F, F: Future>(self, hook: H) -> Call<J, H, C> {
        self.with_hook(OnDoubt::Recover, hook)
    }

    /// Says that running the work again does no harm, as when it passes
    /// [`Claim::downstream_key`] to a service that honours it. A record in doubt is then run again.
    pub fn safe_to_rerun(self) -> Call<J, NoRecovery, C> {
        self.with_hook(OnDoubt::Rerun, NoRecovery)
    }

    /// Lets the work run in [steps](Claim::key_for_steps). A record that such work has left in doubt
    /// is then run again. Without this it is not, since other work might repeat the steps' effects.
    pub fn in_steps(mut self) -> Self {
        self.options.in_steps = true;
        self
    }

    /// Fails at once with [`Error::InProgress`] where it would wait for another caller.
    pub fn no_wait(mut self) -> Self {
        self.options.no_wait = true;
        self
    }

    /// Stores the result in another format.
    pub fn codec<D>(self, codec: D) -> Call<J, R, D> {
        let Self { idempotency, options, classifier, hook, .. } = self;
        Call { idempotency, options, classifier, hook, codec }
    }

    /// Runs `work` unless this key has run before, in which case it gives that run's result.
    ///
    /// Claiming and waiting obey the current [`Deadline`]. Recording the result does not.
    ///
    /// # Cancel safety
    /// Dropped before the work starts, it frees the key. Dropped during the work, it leaves the
    /// record in doubt. Dropped after the work, it still records the result.
    pub fn run<T, E, F>(
        self,
        key: &Key,
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<Outcome<T>, Error<E>>>
    where
        F: Future<Output = Result<T, E>>,
        J: Classifier<T, E>,
        R: Recover<T>,
        C: Codec<T>,
    {
        self.run_with(key, |_| work())
    }

    /// Like [`run`](Self::run), and gives the work its [`Claim`].
    pub async fn run_with<T, E, F>(
        self,
        key: &Key,
        work: impl FnOnce(Claim) -> F,
    ) -> Result<Outcome<T>, Error<E>>
    where
        F: Future<Output = Result<T, E>>,
        J: Classifier<T, E>,
        R: Recover<T>,
        C: Codec<T>,
    {
        let Self { idempotency, options, classifier, hook, codec } = self;
        let owner = match admit(idempotency, key, options, hook, &codec, || ())
            .await
            .map_err(Error::widen)?
        {
            Admission::Owner(owner) => owner,
            Admission::Answered(outcome) => return Ok(outcome),
        };
        owner.run(work, classifier, options.all_or_nothing, codec).await
    }

    /// Like [`run_with`](Self::run_with), but the work is a task of its own, which finishes and is
    /// recorded even if this caller goes away.
    ///
    /// The task obeys [`detached_timeout`](Idempotency::detached_timeout) and not the caller's
    /// deadline. Beyond [`max_detached`](Idempotency::max_detached), or after
    /// [`shutdown`](Idempotency::shutdown), new work gets [`Stop::AtCapacity`] and its key stays
    /// free. A panic in the work is resumed in the caller.
    pub async fn run_detached<T, E, F>(
        self,
        key: &Key,
        work: impl FnOnce(Claim) -> F + Send + 'static,
    ) -> Result<Outcome<T>, Error<E>>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        J: Classifier<T, E> + Send + 'static,
        R: Recover<T>,
        C: Codec<T> + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        let Self { idempotency, options, classifier, hook, codec } = self;
        let owner = match admit(idempotency, key, options, hook, &codec, || ())
            .await
            .map_err(Error::widen)?
        {
            Admission::Owner(owner) => owner,
            Admission::Answered(outcome) => return Ok(outcome),
        };
        detach(owner, work, classifier, options.all_or_nothing, codec).await
    }
}

pub(crate) async fn detach<T, E, F>(
    owner: Ownership,
    work: impl FnOnce(Claim) -> F + Send + 'static,
    classifier: impl Classifier<T, E> + Send + 'static,
    all_or_nothing: bool,
    codec: impl Codec<T> + Send + 'static,
) -> Result<Outcome<T>, Error<E>>
where
    F: Future<Output = Result<T, E>> + Send + 'static,
    T: Send + 'static,
    E: Send + 'static,
{
    let inner = &owner.idempotency.0;
    let limit = Deadline::after(inner.settings.detached_timeout);
    let Some(place) = inner.background.place_for_work(inner.settings.max_detached) else {
        owner.undo().await;
        return Err(Error::Stopped(Stop::at_capacity(None)));
    };
    let detached = DetachedWork::begin();
    let task = async move {
        let work = |claim: Claim| claim.clone().scope(async move { work(claim).await });
        let outcome = limit.run(owner.run(work, classifier, all_or_nothing, codec)).await;
        drop((place, detached));
        outcome
    };
    match within_current(staunch_store::background::spawn(task)).await {
        Ok(Ok(Ok(outcome))) => outcome,
        Ok(Ok(Err(reason))) | Err(reason) => Err(Error::Stopped(reason)),
        Ok(Err(ended)) => match ended.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Err(Error::Stopped(Stop::Cancelled)),
        },
    }
}

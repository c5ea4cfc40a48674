//! The handle: a name, a store and settings.

use std::{fmt, sync::Arc, time::Duration};

use futures_util::future::poll_immediate;
use serde::{Serialize, de::DeserializeOwned};
use staunch_core::{
    ByClass, Deadline,
    deadline::within_current,
    events::{Emitter, Event, Part, What},
};

use crate::{
    Call, Claim, Doubt, DoubtCause, Error, Key, NoRecovery, Outcome, Store, StoreError,
    Unclassified,
    background::Background,
    codec::{Codec, CodecError, Serde},
    key::{self, MAX_NAME_LEN},
    settings::{LONGEST, Settings},
    store::{Payload, RecordId, Reply, Step},
    waiting::Waiters,
};

/// Runs one kind of work at most once for each [`Key`]. Cheap to clone.
///
/// A name or a setting that makes no sense is the error of every call.
///
/// ```
/// use staunch::idempotency::{Idempotency, Key, MemoryStore};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let charges = Idempotency::new("charge", MemoryStore::new());
/// let key = Key::once_per_id("order-17", &("ada", 250))?;
///
/// let first = charges.run(&key, || async { std::io::Result::Ok(1) }).await?;
/// let again = charges.run(&key, || async { std::io::Result::Ok(2) }).await?;
/// assert_eq!((first.value, first.replayed), (1, false));
/// assert_eq!((again.value, again.replayed), (1, true));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Idempotency(pub(crate) Arc<Inner>);

#[derive(Clone)]
pub(crate) struct Inner {
    pub(crate) settings: Settings,
    pub(crate) prefix: String,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) events: Emitter,
    pub(crate) waiters: Arc<Waiters>,
    pub(crate) background: Arc<Background>,
}

impl Idempotency {
    /// `name` keeps these records apart from those of other work in the same store.
    pub fn new(name: impl AsRef<str>, store: impl Store) -> Self {
        Self(Arc::new(Inner {
            settings: Settings::default(),
            prefix: RecordId::prefix(name.as_ref()),
            store: Arc::new(store),
            events: Emitter::new(name.as_ref()).of(Part::Idempotency),
            waiters: Arc::default(),
            background: Arc::default(),
        }))
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut Arc::make_mut(&mut self.0).settings);
        self
    }

    /// How long a record is kept after it is done. The default is 24 h.
    #[must_use]
    pub fn window(self, window: Duration) -> Self {
        self.with(|settings| settings.window = window.min(LONGEST))
    }

    /// How long a record is kept in doubt, after which its key can run again. The default is 30
    /// days, or the window if that is longer.
    #[must_use]
    pub fn keep_doubt_for(self, time: Duration) -> Self {
        self.with(|settings| settings.keep_doubt_for = Some(time.min(LONGEST)))
    }

    /// How long a record counts as running after its owner was last heard from. It is renewed
    /// while the work runs. The default is 30 s.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        self.with(|settings| settings.lease = lease.min(LONGEST))
    }

    /// How long a duplicate waits for the first run's result before it gets
    /// [`Error::InProgress`]. Zero fails at once. The default is 30 s.
    #[must_use]
    pub fn max_wait(self, wait: Duration) -> Self {
        self.with(|settings| settings.max_wait = wait.min(LONGEST))
    }

    /// How long a record must be in doubt before a [`recover`](Call::recover) hook is asked, so
    /// that a request still in flight can land. The default is 10 s.
    #[must_use]
    pub fn settle_after(self, delay: Duration) -> Self {
        self.with(|settings| settings.settle = delay.min(LONGEST))
    }

    /// How long the store may take over one step. The default is 5 s.
    #[must_use]
    pub fn store_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.store_timeout = timeout.min(LONGEST))
    }

    /// The largest result to store, in encoded bytes. Duplicates of a larger one get
    /// [`Error::Unreplayable`]. The default is 4 MiB.
    #[must_use]
    pub fn max_result_size(self, bytes: usize) -> Self {
        self.with(|settings| settings.max_result_size = bytes)
    }

    /// How long [detached](Call::run_detached) work may run. The default is 5 min.
    #[must_use]
    pub fn detached_timeout(self, timeout: Duration) -> Self {
        self.with(|settings| settings.detached_timeout = timeout.min(LONGEST))
    }

    /// How much [detached](Call::run_detached) work may run at once. The default is 10,000.
    #[must_use]
    pub fn max_detached(self, count: usize) -> Self {
        self.with(|settings| settings.max_detached = count)
    }

    /// Calls `listener` on replays, doubt, lost leases and failures of the store.
    #[must_use]
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).events.listen(listener);
        self
    }

    /// The name that it was made with.
    pub fn name(&self) -> &str {
        self.0.events.name()
    }

    /// Whether both have one name on the very same handle of a store.
    pub fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.store, &other.0.store) && self.0.prefix == other.0.prefix
    }

    /// The records of one step of this work, under the name `NAME/STEP`. Run it with the key from
    /// [`Claim::key_for_steps`]. Its results are kept for as long as a doubt is, so that a late
    /// retry still finds them.
    #[must_use]
    pub fn step(&self, step: &str) -> Self {
        let (name, inner) = (format!("{}/{step}", self.name()), Inner::clone(&self.0));
        let settings = Settings { window: inner.settings.doubt_window(), ..inner.settings };
        let events = inner.events.renamed(&name).of(Part::Idempotency);
        Self(Arc::new(Inner { settings, prefix: RecordId::prefix(&name), events, ..inner }))
    }

    /// Runs `work` unless this key has run before. See [`Call::run`].
    pub fn run<T, E, F>(
        &self,
        key: &Key,
        work: impl FnOnce() -> F,
    ) -> impl Future<Output = Result<Outcome<T>, Error<E>>>
    where
        F: Future<Output = Result<T, E>>,
        T: Serialize + DeserializeOwned,
    {
        self.call().run(key, work)
    }

    /// Like [`run`](Self::run), and gives the work its [`Claim`].
    pub fn run_with<T, E, F>(
        &self,
        key: &Key,
        work: impl FnOnce(Claim) -> F,
    ) -> impl Future<Output = Result<Outcome<T>, Error<E>>>
    where
        F: Future<Output = Result<T, E>>,
        T: Serialize + DeserializeOwned,
    {
        self.call().run_with(key, work)
    }

    /// Begins a call, to give it options.
    pub fn call(&self) -> Call {
        Call::new(self.clone(), Unclassified)
    }

    /// Begins a call whose error's class tells whether anything happened. See
    /// [`Call::all_or_nothing`].
    pub fn all_or_nothing(&self) -> Call<ByClass> {
        self.call().all_or_nothing()
    }

    /// Begins a call whose work names its steps. See [`Call::in_steps`].
    pub fn in_steps(&self) -> Call {
        self.call().in_steps()
    }

    /// Begins a call that can settle doubt. See [`Call::recover`].
    pub fn recover<R: FnOnce(Doubt) -> F, F: Future>(
        &self,
        hook: R,
    ) -> Call<Unclassified, R, Serde> {
        self.call().recover(hook)
    }

    /// Begins a call that runs again when in doubt. See [`Call::safe_to_rerun`].
    pub fn safe_to_rerun(&self) -> Call<Unclassified, NoRecovery, Serde> {
        self.call().safe_to_rerun()
    }

    /// Refuses new detached work, and waits for the rest and for results that are still to be
    /// recorded. With the store down that can take 15 min, so put a timeout around it.
    pub async fn shutdown(&self) {
        self.0.background.shutdown().await;
    }

    pub(crate) fn record_id(&self, key: &Key) -> Result<RecordId, Error> {
        key::check("name", self.name(), MAX_NAME_LEN)?;
        self.0.settings.check().map_err(|error| Error::Setting(error.of(self.name())))?;
        Ok(RecordId::of(&self.0.prefix, key)?)
    }

    /// One step, under the store's time limit and not the caller's.
    pub(crate) async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        let mut reply = Store::apply(&*self.0.store, id, step);
        // A store that answers at once costs no clock and no timer.
        let reply = match poll_immediate(Deadline::never().detach(&mut reply)).await {
            Some(reply) => reply,
            None => {
                let limit = Deadline::after(self.0.settings.store_timeout);
                limit.detach(within_current(reply)).await.unwrap_or(Err(StoreError::TimedOut))
            }
        };
        reply.inspect_err(|error| self.0.events.store_failed(step.action.name(), error))
    }

    pub(crate) fn encode<T>(&self, id: &RecordId, codec: &impl Codec<T>, value: &T) -> Payload {
        let limit = self.0.settings.max_result_size;
        match codec.encode(value) {
            Ok(bytes) if bytes.len() <= limit => Payload::Value(bytes),
            Ok(large) => {
                let bytes = large.len();
                self.emit_about(id, What::TooLarge { bytes });
                Payload::Unstorable(format!(
                    "it has {bytes} bytes, and `max_result_size` is {limit}"
                ))
            }
            Err(reason) => {
                self.0.events.emit_about(What::Unreadable, id.log_id(), Some(reason.to_string()));
                Payload::Unstorable(reason.to_string())
            }
        }
    }

    pub(crate) fn replay<T>(
        &self,
        id: &RecordId,
        codec: &impl Codec<T>,
        payload: Payload,
    ) -> Result<T, Error> {
        let value = match payload {
            Payload::Value(bytes) => codec.decode(bytes),
            Payload::Unstorable(reason) => Err(CodecError::new(reason)),
        };
        match &value {
            Ok(_) => self.0.events.emit(What::Replayed),
            Err(reason) => {
                self.0.events.emit_about(What::Unreadable, id.log_id(), Some(reason.to_string()))
            }
        }
        value.map_err(Error::Unreplayable)
    }

    pub(crate) fn emit_about(&self, id: &RecordId, what: What) {
        self.0.events.emit_about(what, id.log_id(), None);
    }

    pub(crate) fn report_doubt(&self, id: &RecordId, cause: DoubtCause, failure: Option<&str>) {
        let cause = failure.map_or_else(|| cause.to_string(), |kind| format!("{cause}: {kind}"));
        self.0.events.emit_about(What::InDoubt, id.log_id(), Some(cause));
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Idempotency");
        fields
            .field("name", &self.name())
            .field("settings", &self.0.settings)
            .finish_non_exhaustive()
    }
}

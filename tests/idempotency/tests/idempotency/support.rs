use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use staunch_idempotency::{
    Error, Idempotency, Key, MemoryStore, Status, Store, StoreError,
    store::{Page, Record, RecordId, Reply, Step, Token, async_trait},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn key() -> Key {
    key_of("order-17")
}

pub fn key_of(id: impl ToString) -> Key {
    Key::once_per_id(id.to_string(), &250).unwrap()
}

pub fn in_memory() -> Idempotency {
    Idempotency::new("charge", MemoryStore::new())
}

pub async fn refused<T>() -> io::Result<T> {
    Err(io::ErrorKind::ConnectionRefused.into())
}

/// Work that must not run.
pub async fn forbidden<T>() -> io::Result<T> {
    panic!("the work ran again")
}

pub async fn replayed(calls: &Idempotency, key: &Key) -> Result<u32, Error<io::Error>> {
    Ok(calls.run(key, forbidden).await?.value)
}

pub async fn status(calls: &Idempotency, key: &Key) -> Option<Status> {
    calls.inspect(key).await.unwrap().map(|found| found.status)
}

pub async fn is_in_doubt(calls: &Idempotency, key: &Key) -> bool {
    matches!(status(calls, key).await, Some(Status::InDoubt { .. }))
}

pub async fn doubt_of(calls: &Idempotency, key: &Key) -> staunch_idempotency::Doubt {
    let Some(Status::InDoubt(doubt)) = status(calls, key).await else { panic!("not in doubt") };
    doubt
}

pub async fn put_in_doubt(calls: &Idempotency, key: &Key) {
    let result = calls.run(key, refused::<u32>).await;
    assert!(matches!(result, Err(Error::Failed { in_doubt: true, .. })));
}

/// Counts effects. Each run's result is its number.
#[derive(Clone, Default)]
pub struct Runs(Arc<AtomicU32>);

impl Runs {
    pub async fn run(&self) -> io::Result<u32> {
        Ok(self.0.fetch_add(1, SeqCst) + 1)
    }

    pub async fn run_for(&self, time: Duration) -> io::Result<u32> {
        let number = self.run().await;
        tokio::time::sleep(time).await;
        number
    }

    pub fn count(&self) -> u32 {
        self.0.load(SeqCst)
    }
}

#[derive(Clone, Copy, Default)]
pub enum Fault {
    #[default]
    None,
    Down,
    Hang,
    /// The step applies and the caller gets an error.
    LoseReply,
    /// The step applies twice and the caller gets the second reply.
    SendTwice,
    /// The caller gets an error, and the step applies this much later.
    ArriveLate(Duration),
    /// The step applies and its reply takes this long.
    Slow(Duration),
}

/// One client's unreliable way to a store.
#[derive(Clone)]
pub struct Link {
    store: Arc<dyn Store>,
    /// The fault, and the name of the action that it hits, or "" for all.
    fault: Arc<Mutex<(&'static str, Fault)>>,
    steps: Arc<AtomicU32>,
}

impl Link {
    pub fn to(store: impl Store) -> Self {
        Self { store: Arc::new(store), fault: Arc::default(), steps: Arc::default() }
    }

    /// A link, and an `Idempotency` with a new name on it.
    pub fn with_calls(store: impl Store) -> (Self, Idempotency) {
        let link = Self::to(store);
        (link.clone(), Idempotency::new(Token::random().to_string(), link))
    }

    /// The same records as `calls`, as another process with a sound link sees them.
    pub fn bypass(&self, calls: &Idempotency) -> Idempotency {
        Idempotency::new(calls.name(), self.store.clone())
    }

    pub fn set(&self, action: &'static str, fault: Fault) {
        *self.fault.lock().unwrap() = (action, fault);
    }

    pub fn heal(&self) {
        self.set("", Fault::None);
    }

    pub fn steps(&self) -> u32 {
        self.steps.load(SeqCst)
    }
}

#[async_trait]
impl Store for Link {
    async fn apply(&self, id: &RecordId, step: &Step) -> Result<Reply, StoreError> {
        self.steps.fetch_add(1, SeqCst);
        let (action, fault) = *self.fault.lock().unwrap();
        let lost = Err(StoreError::backend("the link failed"));
        match if step.action.name().starts_with(action) { fault } else { Fault::None } {
            Fault::None => self.store.apply(id, step).await,
            Fault::Down => lost,
            Fault::Hang => std::future::pending().await,
            Fault::LoseReply => self.store.apply(id, step).await.and(lost),
            Fault::SendTwice => {
                self.store.apply(id, step).await.and(self.store.apply(id, step).await)
            }
            Fault::ArriveLate(delay) => {
                let (store, id, step) = (self.store.clone(), id.clone(), step.clone());
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    store.apply(&id, &step).await
                });
                lost
            }
            Fault::Slow(delay) => {
                let reply = self.store.apply(id, step).await;
                tokio::time::sleep(delay).await;
                reply
            }
        }
    }

    async fn in_doubt(
        &self,
        prefix: &str,
        cursor: Option<&str>,
        limit: usize,
    ) -> Result<Page<(RecordId, Record)>, StoreError> {
        self.store.in_doubt(prefix, cursor, limit).await
    }
}

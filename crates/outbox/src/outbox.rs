//! The outbox, and putting a message in it.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use sqlx::Pool;
use staunch_core::{SettingError, events::TraceContext};
use staunch_store::{
    AnyTransaction,
    codec::{Codec, Serde},
    lease::Owner,
};
use tokio::sync::Notify;

use crate::{
    Backend, Message,
    storage::{NewRow, Storage},
};

const MOST_BYTES: usize = 1 << 20;
const LONGEST_DELAY: Duration = Duration::from_secs(100 * 365 * 86_400);
const NAME_RULE: &str = "it must have 1 to 255 bytes and no NUL";

fn is_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && !name.contains('\0')
}

/// Messages of type `M` in the table `staunch_outbox`. Clones are cheap, and an enqueue on one
/// wakes the couriers of all.
///
/// ```no_run
/// use staunch::{outbox::Outbox, Policy};
///
/// # async fn publish(_: &str, _: &u64) -> std::io::Result<()> { Ok(()) }
/// # async fn ship(pool: sqlx::PgPool) -> Result<(), staunch::BoxError> {
/// let shipped = Outbox::<u64, _>::new("shipped", pool.clone()).await?;
/// let courier = shipped.deliver(&Policy::standard("broker"), |delivery| async move {
///     Ok(publish(delivery.key(), delivery.message()).await?)
/// });
/// tokio::spawn(courier.idempotent().run()?);
///
/// let mut tx = pool.begin().await?;
/// sqlx::query("UPDATE orders SET shipped = true WHERE id = 17").execute(&mut *tx).await?;
/// shipped.enqueue(&mut tx, &17).await?;
/// tx.commit().await?;
/// # Ok(()) }
/// ```
pub struct Outbox<M, DB: Backend> {
    pub(crate) name: Arc<str>,
    pub(crate) storage: Arc<dyn Storage<DB>>,
    pub(crate) wake: Arc<Notify>,
    message: PhantomData<fn(M) -> M>,
}

impl<M: Message, DB: Backend> Outbox<M, DB> {
    /// Creates the table if it is missing. `name` tells this outbox's messages from others there.
    ///
    /// # Errors
    /// The name is empty, has a NUL or has over 255 bytes, or the database fails.
    pub async fn new(name: &str, pool: Pool<DB>) -> sqlx::Result<Self> {
        SettingError::unless(is_name(name), "name", name, NAME_RULE)
            .map_err(sqlx::Error::config)?;
        let storage = DB::open(name, pool).await?.into();
        Ok(Self { name: name.into(), storage, wake: Arc::default(), message: PhantomData })
    }

    /// Writes `message` in your transaction, staunch's or sqlx's, when the result is awaited. It is
    /// delivered only if that commits. The transaction must be on the outbox's own database.
    pub fn enqueue<'a>(
        &'a self,
        transaction: &'a mut impl AnyTransaction<Database = DB>,
        message: &'a M,
    ) -> Enqueue<'a, M, DB> {
        Enqueue { outbox: self, transaction, message, order_key: None, delay: Duration::ZERO }
    }
}

/// A message that is about to be written. Await it.
///
/// # Errors
/// The database's, or `sqlx::Error::Encode` if the message takes over 1 MiB or would not read back
/// unchanged, or if its order key or its delay is out of range.
#[must_use = "nothing is written until this is awaited"]
pub struct Enqueue<'a, M, DB: Backend> {
    outbox: &'a Outbox<M, DB>,
    transaction: &'a mut dyn AnyTransaction<Database = DB>,
    message: &'a M,
    order_key: Option<String>,
    delay: Duration,
}

impl<M, DB: Backend> Enqueue<'_, M, DB> {
    /// Messages with the same key, of up to 255 bytes, are delivered one at a time, in the order
    /// of their commits. So transactions that use the same key take turns from here on.
    pub fn order_key(self, key: impl fmt::Display) -> Self {
        Self { order_key: Some(key.to_string()), ..self }
    }

    /// Delivers it no sooner than this long from now. Those behind it on its order key wait too.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }
}

impl<'a, M: Message, DB: Backend> IntoFuture for Enqueue<'a, M, DB> {
    type Output = sqlx::Result<()>;
    type IntoFuture = BoxFuture<'a, sqlx::Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { outbox, transaction, message, order_key, delay } = self;
        let unfit = |why: String| {
            sqlx::Error::Encode(format!("the message cannot be enqueued: {why}").into())
        };
        Box::pin(async move {
            let payload = Serde.encode(message).map_err(|error| unfit(error.to_string()))?;
            let (bytes, order_key) = (payload.len(), order_key.as_deref());
            if bytes > MOST_BYTES {
                return Err(unfit(format!(
                    "it takes {bytes} bytes, and the limit is {MOST_BYTES}"
                )));
            } else if let Some(key) = order_key.filter(|key| !is_name(key)) {
                return Err(unfit(format!(
                    "its order key has {} bytes, but {NAME_RULE}",
                    key.len()
                )));
            } else if delay > LONGEST_DELAY {
                return Err(unfit("its delay is over 100 years".into()));
            }
            let key = Owner::random().to_string();
            let row =
                NewRow { key, order_key, payload: &payload, delay, trace: TraceContext::save() };
            outbox.storage.insert(transaction, row).await?;
            transaction.wake_at_commit(&outbox.wake);
            Ok(())
        })
    }
}

impl<M, DB: Backend> Clone for Outbox<M, DB> {
    fn clone(&self) -> Self {
        let (name, storage, wake) = (self.name.clone(), self.storage.clone(), self.wake.clone());
        Self { name, storage, wake, message: PhantomData }
    }
}

impl<M, DB: Backend> fmt::Debug for Outbox<M, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Outbox").field(&self.name).finish()
    }
}

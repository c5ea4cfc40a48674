//! A borrowed connection, and the ways in which its loan ends.

use std::{
    io,
    ops::{Deref, DerefMut},
    sync::atomic::Ordering::Relaxed,
};

use sqlx::{Database, pool::PoolConnection};
use tokio::{
    runtime::Handle,
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};

use super::{
    Connections, MySqlSession,
    activity::{Identity, LOOK_EVERY},
};
use crate::{StoreError, sqlstate};

/// A borrowed connection. Dropping it gives it back in the background.
#[derive(Debug)]
pub struct HeldConnection<DB: Database> {
    /// `None` only once it is being dropped.
    held: Option<(PoolConnection<DB>, OwnedSemaphorePermit)>,
    from: Connections<DB>,
    identity: Identity,
    /// How many callers had had to queue when it was borrowed.
    queued_before: u64,
    ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    GiveBack,
    Close,
    Abandon,
}

impl<DB: Database> HeldConnection<DB> {
    pub(super) fn new(
        connection: PoolConnection<DB>,
        place: OwnedSemaphorePermit,
        from: Connections<DB>,
    ) -> Self {
        let (now, queued_before) = (Instant::now(), from.0.queued.load(Relaxed));
        let held = Some((connection, place));
        let identity = Identity { began: now..=now, session: None };
        Self { held, from, identity, queued_before, ending: Ending::GiveBack }
    }

    /// Says that BEGIN has just been answered. Otherwise the transaction is taken to have begun
    /// when the connection was borrowed.
    pub fn note_begun(&mut self) {
        self.identity.began = *self.identity.began.start()..=Instant::now();
    }

    /// Says which session it is on MySQL, so that its statement can be stopped if it is abandoned.
    pub fn note_session(&mut self, session: MySqlSession) {
        self.identity.session = Some(session);
    }

    /// Closes the connection at once, without a word to the server.
    pub fn close(mut self) {
        self.ending = Ending::Close;
    }

    /// Closes a connection whose statement has not been answered, and may still be running.
    pub fn abandon(mut self) {
        self.ending = Ending::Abandon;
    }

    /// The server is no longer the primary. This connection is closed when it is dropped, and the
    /// idle ones now, so that the pool looks the address up again.
    pub fn leave_server(&mut self) {
        if self.ending == Ending::GiveBack && self.from.may_replace() {
            self.ending = Ending::Close;
            self.from.close_idle();
        }
    }

    /// If `error` refuses a write as a standby does, [leaves the server](Self::leave_server), and
    /// marks the error as [`StoreError::NotSent`].
    pub fn failed(&mut self, error: StoreError) -> StoreError {
        match (error.downcast_ref().is_some_and(sqlstate::is_read_only), error) {
            (true, StoreError::Backend(cause)) => {
                self.leave_server();
                StoreError::NotSent(cause)
            }
            (_, error) => error,
        }
    }

    /// What can tell that this connection has fallen silent, while the connection itself is in use.
    pub fn watch(&self) -> SilenceWatch<DB> {
        let (from, identity) = (self.from.clone(), self.identity.clone());
        SilenceWatch { from, identity, queued_before: self.queued_before }
    }

    /// [`SilenceWatch::silence`], for one reply.
    pub fn silence(&self) -> impl Future<Output = sqlx::Error> + Send + use<DB> {
        let watch = self.watch();
        async move { watch.silence().await }
    }
}

/// See [`HeldConnection::watch`].
#[derive(Debug)]
pub struct SilenceWatch<DB: Database> {
    from: Connections<DB>,
    identity: Identity,
    queued_before: u64,
}

impl<DB: Database> SilenceWatch<DB> {
    /// Await this beside a reply. It ends if the reply will never come: others want the connection,
    /// and the server says twice that it is running nothing for it.
    pub async fn silence(&self) -> sqlx::Error {
        sleep(self.from.0.silence).await;
        loop {
            let was_silent = Box::pin(self.is_silent()).await;
            sleep(LOOK_EVERY).await;
            if was_silent && Box::pin(self.is_silent()).await {
                let why = "the connection is silent, and the server is not working for it";
                return io::Error::new(io::ErrorKind::TimedOut, why).into();
            }
        }
    }

    async fn is_silent(&self) -> bool {
        self.from.0.queued.load(Relaxed) != self.queued_before
            && self
                .from
                .busy()
                .await
                .is_some_and(|it| !it.is_standby && !it.may_run(&self.identity))
    }
}

impl<DB: Database> Deref for HeldConnection<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        &self.held.as_ref().expect("only `drop` takes it").0
    }
}

impl<DB: Database> DerefMut for HeldConnection<DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.held.as_mut().expect("only `drop` takes it").0
    }
}

impl<DB: Database> Drop for HeldConnection<DB> {
    fn drop(&mut self) {
        let Some((mut connection, place)) = self.held.take() else { return };
        let (from, identity) = (self.from.clone(), self.identity.clone());
        match (self.ending, Handle::try_current()) {
            (Ending::Close, _) | (_, Err(_)) => drop(connection.detach()),
            (Ending::Abandon, Ok(runtime)) => {
                drop(connection.detach());
                runtime.spawn(from.count_abandoned(place, identity));
            }
            (Ending::GiveBack, Ok(runtime)) => {
                // This is what sqlx's own `Drop` spawns. Dropping it closes the connection.
                let giving_back = connection.return_to_pool();
                runtime.spawn(async move {
                    if timeout(from.0.silence, giving_back).await.is_err() {
                        from.close_idle();
                        Box::pin(from.count_abandoned(place, identity)).await;
                    }
                });
            }
        }
    }
}

//! Asking a server whether it is still working for a connection that says nothing.
//!
//! A slow statement and a silent socket look the same from here. sqlx does not tell which server
//! process a connection has, so a transaction is recognised by the time at which it began. A user's
//! transaction on MySQL asks for its session when it begins.

use std::{ops::RangeInclusive, pin::Pin, sync::Arc, time::Duration};

use sqlx::{Database, Pool};
use staunch_core::internal::WeakList;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

/// The server is asked at most this often, however many wait for its answer.
pub(super) const LOOK_EVERY: Duration = Duration::from_secs(1);
const LONGEST_LOOK: Duration = Duration::from_secs(3);
/// How far the time at which a transaction began here and there may differ.
const SLACK: Duration = Duration::from_millis(250);

/// Asks on a connection of its own, because those of the pool may all be stuck. It first ends the
/// sessions that it is given, which have been abandoned.
pub(super) type Look<DB> =
    fn(Pool<DB>, Vec<Arc<MySqlSession>>) -> Pin<Box<dyn Future<Output = Option<Busy>> + Send>>;

/// How to recognise a connection on its server.
#[derive(Clone, Debug)]
pub(super) struct Identity {
    /// When its transaction began there.
    pub began: RangeInclusive<Instant>,
    pub session: Option<MySqlSession>,
}

/// One session of MySQL or MariaDB. Other servers, and this one after a restart, use its ID too.
#[derive(Clone, Debug)]
pub struct MySqlSession {
    pub(super) id: i64,
    pub(super) server: String,
    /// In seconds, by that server's clock.
    pub(super) seen_at: i64,
}

/// What a server is doing for this user.
#[derive(Debug)]
pub(super) struct Busy {
    /// When each transaction began that is running a statement, as nearly as can be told.
    pub began: Vec<RangeInclusive<Instant>>,
    /// On MySQL, the sessions that are running one.
    pub sessions: Vec<i64>,
    /// One address can lead to many standbys, so this may not be the one that a connection has.
    pub is_standby: bool,
}

impl Busy {
    /// Whether it may be running a statement for this connection.
    pub fn may_run(&self, Identity { began, session }: &Identity) -> bool {
        let overlaps = |other: &RangeInclusive<Instant>| {
            *other.start() <= *began.end() + SLACK && *began.start() <= *other.end() + SLACK
        };
        match session {
            Some(session) => self.sessions.contains(&session.id),
            None => self.began.iter().any(overlaps),
        }
    }
}

#[derive(Debug)]
pub(super) struct Activity<DB: Database> {
    look: Look<DB>,
    latest: Mutex<Option<(Instant, Option<Arc<Busy>>)>>,
    abandoned: parking_lot::Mutex<WeakList<MySqlSession>>,
}

impl<DB: Database> Activity<DB> {
    pub fn new(look: Look<DB>) -> Self {
        Self { look, latest: Mutex::new(None), abandoned: Default::default() }
    }

    /// Each look ends the connection's session, until the result is dropped.
    pub fn list_as_abandoned(&self, identity: &Identity) -> Option<Arc<MySqlSession>> {
        let session = Arc::new(identity.session.clone()?);
        self.abandoned.lock().push(Arc::downgrade(&session));
        Some(session)
    }

    /// `None` if the server cannot be asked.
    pub async fn now(&self, pool: &Pool<DB>) -> Option<Arc<Busy>> {
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|(at, _)| at.elapsed() >= LOOK_EVERY) {
            let abandoned = self.abandoned.lock().iter().collect();
            let busy = timeout(LONGEST_LOOK, (self.look)(pool.clone(), abandoned)).await;
            let busy = busy.ok().flatten();
            *latest = Some((Instant::now(), busy.map(Arc::new)));
        }
        latest.as_ref()?.1.clone()
    }
}

#[cfg(feature = "postgres")]
pub(super) async fn look_at_postgres(pool: sqlx::PgPool) -> Option<Busy> {
    use sqlx::{ConnectOptions, Connection, Executor, FromRow};

    let mut connection = pool.connect_options().connect().await.ok()?;
    let asked = Instant::now();
    let row = connection.fetch_one(include_str!("activity.sql")).await.ok()?;
    let (ages, is_standby): (Vec<f64>, bool) = FromRow::from_row(&row).ok()?;
    let answered = Instant::now();
    let _ = connection.close().await;
    let began = ages.into_iter().filter_map(|age| {
        let age = Duration::try_from_secs_f64(age).unwrap_or_default();
        Some(asked.checked_sub(age)?..=answered.checked_sub(age)?)
    });
    Some(Busy { began: began.collect(), sessions: Vec::new(), is_standby })
}

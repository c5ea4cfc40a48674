//! Asking a server whether it is still working for a connection that says nothing.
//!
//! A slow statement and a silent socket look the same from here. sqlx does not tell which server
//! process a connection has, so a transaction is recognised by the time at which it began.

use std::{ops::RangeInclusive, pin::Pin, sync::Arc, time::Duration};

use sqlx::{Database, Pool};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

/// The server is asked at most this often, however many wait for its answer.
pub(super) const LOOK_EVERY: Duration = Duration::from_secs(1);
const LONGEST_LOOK: Duration = Duration::from_secs(3);
/// How far the time at which a transaction began here and there may differ.
const SLACK: Duration = Duration::from_millis(250);

/// Asks on a connection of its own, because those of the pool may all be stuck.
pub(super) type Look<DB> = fn(Pool<DB>) -> Pin<Box<dyn Future<Output = Option<Busy>> + Send>>;

/// What a server is doing for this user.
#[derive(Debug)]
pub(super) struct Busy {
    /// When each transaction began that is running a statement, as nearly as can be told.
    began: Vec<RangeInclusive<Instant>>,
    /// One address can lead to many standbys, so this may not be the one that a connection has.
    pub is_standby: bool,
}

impl Busy {
    /// Whether it may be running a statement of a transaction that began within `began`.
    pub fn may_run(&self, began: &RangeInclusive<Instant>) -> bool {
        let overlaps = |other: &RangeInclusive<Instant>| {
            *other.start() <= *began.end() + SLACK && *began.start() <= *other.end() + SLACK
        };
        self.began.iter().any(overlaps)
    }
}

#[derive(Debug)]
pub(super) struct Activity<DB: Database> {
    look: Look<DB>,
    latest: Mutex<Option<(Instant, Option<Arc<Busy>>)>>,
}

impl<DB: Database> Activity<DB> {
    pub fn new(look: Look<DB>) -> Self {
        Self { look, latest: Mutex::new(None) }
    }

    /// `None` if the server cannot be asked.
    pub async fn now(&self, pool: &Pool<DB>) -> Option<Arc<Busy>> {
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|(at, _)| at.elapsed() >= LOOK_EVERY) {
            let busy = timeout(LONGEST_LOOK, (self.look)(pool.clone())).await.ok().flatten();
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
    Some(Busy { began: began.collect(), is_standby })
}

//! Asking MySQL what it is running, and ending what has been abandoned.

use std::{sync::Arc, time::Duration};

use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, MySqlPool, Row, mysql::MySqlRow};
use tokio::time::Instant;

use super::activity::{Busy, MySqlSession};

/// A user sees its own sessions there, with no further right.
const RUNNING: &str = "SELECT id, time FROM information_schema.processlist \
                       WHERE command <> 'Sleep' AND id <> connection_id()";

impl MySqlSession {
    /// The statement whose one row [`read`](Self::read) takes.
    pub const QUERY: &str = "SELECT connection_id(), \
        concat(@@hostname, ':', @@port, '/', @@server_id), unix_timestamp(), concat(@@read_only) NOT IN ('0', 'OFF')";

    /// Reads the row of [`QUERY`](Self::QUERY).
    ///
    /// # Errors
    /// It is another row.
    pub fn read(row: &MySqlRow) -> sqlx::Result<Self> {
        let (id, server) = (row.try_get_unchecked(0)?, row.try_get_unchecked(1)?);
        Ok(Self { id, server, seen_at: row.try_get_unchecked(2)? })
    }
}

pub(super) async fn look(pool: MySqlPool, abandoned: Vec<Arc<MySqlSession>>) -> Option<Busy> {
    let mut connection = pool.connect_options().connect().await.ok()?;
    let row = connection.fetch_one(MySqlSession::QUERY).await.ok()?;
    let (own, is_standby) = (MySqlSession::read(&row).ok()?, row.try_get_unchecked(3).ok()?);
    if !abandoned.is_empty() {
        let uptime = connection.fetch_one("SHOW GLOBAL STATUS LIKE 'Uptime'").await.ok()?;
        let started = own.seen_at - uptime.try_get_unchecked::<i64, _>(1).ok()?;
        for session in
            abandoned.iter().filter(|it| it.server == own.server && it.seen_at >= started)
        {
            // It fails if the session has ended by itself.
            let _ = connection.execute(AssertSqlSafe(format!("KILL {}", session.id))).await;
        }
    }
    let asked = Instant::now();
    let rows = connection.fetch_all(RUNNING).await.ok()?;
    let mut busy = Busy { began: Vec::new(), sessions: Vec::new(), is_standby };
    for row in rows {
        // The server counts whole seconds.
        let age = Duration::from_secs(row.try_get_unchecked(1).unwrap_or(0));
        let earliest = asked.checked_sub(age + Duration::from_secs(1));
        busy.began.extend(earliest.map(|earliest| earliest..=Instant::now() - age));
        busy.sessions.push(row.try_get_unchecked(0).ok()?);
    }
    let _ = connection.close().await;
    Some(busy)
}

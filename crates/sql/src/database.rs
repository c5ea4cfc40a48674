//! The handle that transactions begin from.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use sqlx::Pool;
use staunch_breaker::{Breaker, Circuit};
use staunch_core::{
    events::{Emitter, Event, Part, What},
    internal::Assemble,
};
use staunch_store::{Backlog, Connections, background::Daemon};

use crate::{
    Backend, Transaction,
    backend::{Defaults, Mode},
};

/// How much of other transactions' work a transaction can see. SQLite is always serialisable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Each statement sees what was committed before it began.
    ReadCommitted,
    /// Every statement sees what was committed before the first one began.
    RepeatableRead,
    /// The outcome is that of some order of running the transactions one at a time.
    Serializable,
}

/// A pool, perhaps a replica, and the options that transactions begin with.
///
/// Clones are cheap and share the pools. Each option gives a new handle, so it serves for one
/// transaction, as in `db.read_only().begin()`, or can be kept.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// # async fn sell(pool: sqlx::PgPool) -> Result<(), staunch::BoxError> {
/// use staunch::{Policy, sql::Database};
///
/// let db = Database::new(pool);
/// let mut tx = db.begin(); // borrows no connection yet
/// sqlx::query("UPDATE stock SET units = units - 1").execute(&mut tx).await?;
/// tx.commit().await?;
///
/// let policy = Policy::standard("stock");
/// let restocked = db.run(&policy, |mut tx| async move {
///     sqlx::query("UPDATE stock SET units = units + 1").execute(&mut tx).await
/// });
/// restocked.await?;
/// # Ok(()) }
/// ```
pub struct Database<DB: Backend> {
    pub(crate) primary: Arc<Server<DB>>,
    pub(crate) replica: Option<(Arc<Server<DB>>, Circuit)>,
    pub(crate) mode: Mode,
    pub(crate) timeout: Option<Duration>,
    pub(crate) commit_timeout: Duration,
    pub(crate) events: Emitter,
}

pub(crate) struct Server<DB: Backend> {
    pub connections: Connections<DB>,
    pub defaults: OnceLock<Defaults>,
    /// The questions about commits whose replies were lost.
    pub lost_commits: Backlog,
    pub purger: Daemon,
    pub is_replica: bool,
}

impl<DB: Backend> Server<DB> {
    fn new(pool: Pool<DB>, is_replica: bool) -> Arc<Self> {
        Arc::new(Self {
            connections: DB::connections(pool),
            defaults: OnceLock::new(),
            lost_commits: Backlog::default(),
            purger: Daemon::default(),
            is_replica,
        })
    }
}

impl<DB: Backend> Database<DB> {
    /// Begins transactions on `pool`, read-write and at the server's default isolation.
    pub fn new(pool: Pool<DB>) -> Self {
        Self {
            primary: Server::new(pool, false),
            replica: None,
            mode: Mode::default(),
            timeout: None,
            // Short enough to learn the outcome within a standard policy's attempt.
            commit_timeout: Duration::from_secs(5),
            events: Emitter::new("sql").of(Part::Database),
        }
    }

    /// Sends read-only transactions to `replica`, behind the default breaker.
    #[must_use]
    pub fn replica(self, replica: Pool<DB>) -> Self {
        // Its reads go to the primary while it is open, so nothing is gained by waiting out a blip.
        let breaker = Breaker::new().min_span(Duration::from_secs(1));
        let circuit = Circuit::new(Emitter::new("sql replica"), Some(breaker));
        self.replica_behind(replica, circuit)
    }

    /// As [`replica`](Self::replica), with a breaker of your own.
    #[must_use]
    pub fn replica_behind(self, replica: Pool<DB>, circuit: Circuit) -> Self {
        Self { replica: Some((Server::new(replica, true), circuit)), ..self }
    }

    /// Its name in events, in place of `sql`.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self { events: self.events.renamed(name).of(Part::Database), ..self }
    }

    /// Sends `listener` an event for each transaction that ends.
    #[must_use]
    pub fn listener(mut self, listener: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        self.events.listen(listener);
        self
    }

    /// How long to wait for the reply to COMMIT, before asking the server what became of it, for
    /// up to three times as long. The default is 5 s, and the least is 1 ms. SQLite always answers,
    /// so it is waited for.
    #[must_use]
    pub fn commit_timeout(self, timeout: Duration) -> Self {
        Self { commit_timeout: timeout.max(Duration::from_millis(1)), ..self }
    }

    /// A handle whose transactions have this isolation level.
    #[must_use]
    pub fn isolation(&self, isolation: Isolation) -> Self {
        Self { mode: Mode { isolation: Some(isolation), ..self.mode }, ..self.clone() }
    }

    /// A handle whose transactions cannot write, and go to the replica if there is one.
    #[must_use]
    pub fn read_only(&self) -> Self {
        Self { mode: Mode { read_only: true, ..self.mode }, ..self.clone() }
    }

    /// A handle whose transactions each have this long, from `begin` until COMMIT is sent. The
    /// current deadline holds as well.
    #[must_use]
    pub fn timeout(&self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self.clone() }
    }

    /// A transaction that borrows no connection until its first statement.
    pub fn begin(&self) -> Transaction<DB> {
        Transaction::new(self.clone())
    }

    /// The primary's pool.
    pub fn pool(&self) -> &Pool<DB> {
        self.primary.connections.pool()
    }

    /// The replica's breaker, to read, watch or force.
    pub fn replica_circuit(&self) -> Option<&Circuit> {
        self.replica.as_ref().map(|(_, circuit)| circuit)
    }

    pub(crate) fn report(&self, outcome: &'static str) {
        if self.events.has_listeners() {
            self.events.emit(What::Transaction { outcome });
        }
    }
}

impl<DB: Backend> Clone for Database<DB> {
    fn clone(&self) -> Self {
        let (primary, replica) = (self.primary.clone(), self.replica.clone());
        Self { primary, replica, events: self.events.clone(), ..*self }
    }
}

impl<DB: Backend> fmt::Debug for Database<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").field("mode", &self.mode).finish_non_exhaustive()
    }
}

//! The user's own transaction, whether staunch's or sqlx's.

use std::{pin::Pin, sync::Arc};

use sqlx::{Database, pool::PoolConnection, query::Query};
use tokio::sync::Notify;

type QueryOn<'a, DB> = Query<'a, DB, <DB as Database>::Arguments>;

/// The rows of a statement, to come.
pub type Rows<'a, DB> =
    Pin<Box<dyn Future<Output = sqlx::Result<Vec<<DB as Database>::Row>>> + Send + 'a>>;

/// A transaction that staunch can write its own rows in: one of `staunch::sql`, one of sqlx, or a
/// connection that is inside one.
pub trait AnyTransaction: Send {
    /// The kind of database, such as `sqlx::Postgres`.
    type Database: Database;

    /// Runs one statement.
    fn rows<'a>(&'a mut self, query: QueryOn<'a, Self::Database>) -> Rows<'a, Self::Database>;

    /// Says that an idempotency claim has been made, or else completed. A transaction that can
    /// refuse to commit in between does so.
    fn note_claim(&mut self, _is_complete: bool) {}

    /// Wakes a worker when this commits. sqlx's own transaction cannot, so it wakes the worker now,
    /// which then looks often for a while.
    fn wake_at_commit(&mut self, worker: &Arc<Notify>) {
        worker.notify_one();
    }
}

macro_rules! connections {
    ($($feature:literal: $connection:ident of $database:ident),*) => {$(
        #[cfg(feature = $feature)]
        impl AnyTransaction for sqlx::$connection {
            type Database = sqlx::$database;

            fn rows<'a>(&'a mut self, query: QueryOn<'a, Self::Database>) -> Rows<'a, Self::Database> {
                Box::pin(query.fetch_all(self))
            }
        }
    )*};
}

connections! {
    "mysql": MySqlConnection of MySql,
    "postgres": PgConnection of Postgres,
    "sqlite": SqliteConnection of Sqlite
}

macro_rules! by_deref {
    ($([$($generics:tt)*] $type:ty => $target:ty;)*) => {$(
        impl<DB: Database, $($generics)*> AnyTransaction for $type
        where
            $target: AnyTransaction<Database = DB>,
        {
            type Database = DB;

            fn rows<'a>(&'a mut self, query: QueryOn<'a, DB>) -> Rows<'a, DB> {
                (**self).rows(query)
            }

            fn note_claim(&mut self, is_complete: bool) {
                (**self).note_claim(is_complete);
            }

            fn wake_at_commit(&mut self, worker: &Arc<Notify>) {
                (**self).wake_at_commit(worker);
            }
        }
    )*};
}

by_deref! {
    [] sqlx::Transaction<'_, DB> => DB::Connection;
    [] PoolConnection<DB> => DB::Connection;
    [T: ?Sized] &mut T => T;
}

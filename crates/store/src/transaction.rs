//! The user's own transaction, whether staunch's or sqlx's.

use std::pin::Pin;

use sqlx::{Database, pool::PoolConnection, query::Query};

/// The rows of a statement, to come.
pub type Rows<'a, DB> =
    Pin<Box<dyn Future<Output = sqlx::Result<Vec<<DB as Database>::Row>>> + Send + 'a>>;

/// A transaction that staunch can write its own rows in: one of `staunch::sql`, one of sqlx, or a
/// connection that is inside one.
pub trait AnyTransaction<DB: Database>: Send {
    /// Runs one statement.
    fn rows<'a>(&'a mut self, query: Query<'a, DB, DB::Arguments>) -> Rows<'a, DB>;

    /// Says that an idempotency claim has been made, or else completed. A transaction that can
    /// refuse to commit in between does so.
    fn note_claim(&mut self, _is_complete: bool) {}
}

#[cfg(feature = "postgres")]
impl AnyTransaction<sqlx::Postgres> for sqlx::PgConnection {
    fn rows<'a>(&'a mut self, query: crate::postgres::Query<'a>) -> Rows<'a, sqlx::Postgres> {
        Box::pin(query.fetch_all(self))
    }
}

macro_rules! by_deref {
    ($([$($generics:tt)*] $type:ty => $target:ty;)*) => {$(
        impl<DB: Database, $($generics)*> AnyTransaction<DB> for $type
        where
            $target: AnyTransaction<DB>,
        {
            fn rows<'a>(&'a mut self, query: Query<'a, DB, DB::Arguments>) -> Rows<'a, DB> {
                (**self).rows(query)
            }

            fn note_claim(&mut self, is_complete: bool) {
                (**self).note_claim(is_complete);
            }
        }
    )*};
}

by_deref! {
    [] sqlx::Transaction<'_, DB> => DB::Connection;
    [] PoolConnection<DB> => DB::Connection;
    [T: ?Sized] &mut T => T;
}

//! Transactions as sqlx executors.

use futures_util::{StreamExt, future::BoxFuture, stream::BoxStream};
use sqlx::{Describe, Either, Execute, Executor, SqlStr};

use crate::{Backend, Lent, Savepoint, Transaction, connection::Borrowed, error::stopped};

type Step<DB> = Either<<DB as sqlx::Database>::QueryResult, <DB as sqlx::Database>::Row>;

/// The future of one statement. A macro, because a closure could not both borrow the connection
/// and hold a query of another lifetime.
macro_rules! statement {
    ($tx:ident, $method:ident($($argument:expr),*)) => {
        Box::pin(async move {
            let result = $tx.deadline.clone().run(async {
                DB::executor($tx.ready().await?.get()).$method($($argument),*).await
            });
            let result = result.await;
            $tx.statement_answered(result)
        })
    };
}

impl<DB: Backend> Transaction<DB> {
    fn steps<'e, 'q: 'e>(
        &'e mut self,
        query: impl Execute<'q, DB> + 'q,
    ) -> BoxStream<'e, sqlx::Result<Step<DB>>> {
        Box::pin(async_stream::stream! {
            let deadline = self.deadline.clone();
            let ready = deadline.run(self.ready()).await.map(|ready| ready.map(drop));
            let mut end = ready.unwrap_or_else(|stop| Err(stopped(stop)));
            if let (Ok(()), Some(borrowed)) = (&end, &mut self.borrowed) {
                let mut steps = DB::executor(Borrowed::get(borrowed)).fetch_many(query);
                end = loop {
                    match deadline.run(steps.next()).await {
                        Ok(Some(Ok(step))) => {
                            // A reader may stop at any row, but not in the middle of waiting for one.
                            (self.aborted, self.cause) = (false, None);
                            yield Ok(step);
                            self.aborted = true;
                        }
                        Ok(Some(Err(error))) => break Err(error),
                        Ok(None) => break Ok(()),
                        Err(stop) => break Err(stopped(stop)),
                    }
                };
            }
            if let Err(error) = self.statement_answered(Ok(end)) {
                yield Err(error);
            }
        })
    }
}

macro_rules! executor {
    ($type:ty) => {
        impl<'c, DB: Backend> Executor<'c> for &'c mut $type {
            type Database = DB;

            fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step<DB>>>
            where
                'c: 'e,
                E: 'q + Execute<'q, DB>,
            {
                self.steps(query)
            }

            fn execute<'e, 'q: 'e, E>(
                self,
                query: E,
            ) -> BoxFuture<'e, sqlx::Result<DB::QueryResult>>
            where
                'c: 'e,
                E: 'q + Execute<'q, DB>,
            {
                let tx: &mut Transaction<DB> = self;
                statement!(tx, execute(query))
            }

            fn fetch_optional<'e, 'q: 'e, E>(
                self,
                query: E,
            ) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
            where
                'c: 'e,
                E: 'q + Execute<'q, DB>,
            {
                let tx: &mut Transaction<DB> = self;
                statement!(tx, fetch_optional(query))
            }

            fn prepare_with<'e>(
                self,
                sql: SqlStr,
                parameters: &'e [DB::TypeInfo],
            ) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
            where
                'c: 'e,
            {
                let tx: &mut Transaction<DB> = self;
                statement!(tx, prepare_with(sql, parameters))
            }

            fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<DB>>>
            where
                'c: 'e,
            {
                let tx: &mut Transaction<DB> = self;
                statement!(tx, describe(sql))
            }
        }
    };
}

executor!(Transaction<DB>);
executor!(Savepoint<'_, DB>);
executor!(Lent<DB>);

//! Transactions as sqlx executors.

use futures_util::{
    FutureExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream::BoxStream,
};
use sqlx::{Describe, Either, Execute, Executor, SqlStr, query::Query};
use staunch_store::{AnyTransaction, Rows};

use crate::{
    Backend, Lent, Savepoint, Transaction, connection::unless_silent, error::stopped, text::Effects,
};

type Step<DB> = Either<<DB as sqlx::Database>::QueryResult, <DB as sqlx::Database>::Row>;

/// A query, taken apart so that its text can be read.
struct Statement<DB: Backend> {
    sql: SqlStr,
    prepared: Option<DB::Statement>,
    arguments: Result<Option<DB::Arguments>, sqlx::error::BoxDynError>,
    persistent: bool,
}

impl<DB: Backend> Statement<DB> {
    fn of<'q>(mut query: impl Execute<'q, DB>) -> (Self, Effects) {
        let (prepared, persistent) = (query.statement().cloned(), query.persistent());
        let (arguments, sql) = (query.take_arguments(), query.sql());
        let effects = Effects::of(sql.as_str(), DB::SYNTAX);
        (Self { sql, prepared, arguments, persistent }, effects)
    }
}

impl<DB: Backend> Execute<'_, DB> for Statement<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        self.prepared.as_ref()
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, sqlx::error::BoxDynError> {
        std::mem::replace(&mut self.arguments, Ok(None))
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

impl<DB: Backend> Transaction<DB> {
    async fn request<T>(
        &mut self,
        effects: Effects,
        send: impl FnOnce(&mut DB::Connection) -> BoxFuture<'_, sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        let deadline = self.deadline.clone();
        let result = deadline.run(async {
            let reply = self.ready(effects).await?.ask(send).await?;
            self.learn_whether_written().await.map(|()| reply)
        });
        let result = result.await;
        self.statement_answered(result)
    }

    fn steps(
        &mut self,
        (statement, effects): (Statement<DB>, Effects),
    ) -> BoxStream<'_, sqlx::Result<Step<DB>>> {
        Box::pin(async_stream::stream! {
            let deadline = self.deadline.clone();
            let ready = deadline.run(self.ready(effects)).await.map(|ready| ready.map(drop));
            let mut end = ready.unwrap_or_else(|stop| Err(stopped(stop)));
            if let (Ok(()), Some(borrowed)) = (&end, &mut self.borrowed) {
                let watch = borrowed.held().watch();
                let mut steps = DB::executor(borrowed.get()).fetch_many(statement);
                end = loop {
                    match deadline.run(unless_silent(watch.silence(), steps.try_next())).await {
                        Ok(Ok(Some(step))) => {
                            // A reader may stop at any row, but not in the middle of waiting for one.
                            // SQLite runs the rest of a batch only as it is read.
                            (self.aborted, self.cause) = (effects.is_batch && DB::IS_EMBEDDED, None);
                            yield Ok(step);
                            self.aborted = true;
                        }
                        Ok(last) => break last.map(drop),
                        Err(stop) => break Err(stopped(stop)),
                    }
                };
            }
            let end = match end {
                Ok(()) => deadline.run(self.learn_whether_written()).await,
                failed => Ok(failed),
            };
            if let Err(error) = self.statement_answered(end) {
                yield Err(error);
            }
        })
    }

    fn first_row(
        &mut self,
        (statement, effects): (Statement<DB>, Effects),
    ) -> BoxFuture<'_, sqlx::Result<Option<DB::Row>>> {
        if effects.is_batch {
            let first = |row: Option<_>, step: Step<DB>| ready(Ok(row.or(step.right())));
            return self.steps((statement, effects)).try_fold(None, first).boxed();
        }
        self.request(effects, |it| DB::executor(it).fetch_optional(statement)).boxed()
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
                self.steps(Statement::of(query))
            }

            fn execute<'e, 'q: 'e, E>(
                self,
                query: E,
            ) -> BoxFuture<'e, sqlx::Result<DB::QueryResult>>
            where
                'c: 'e,
                E: 'q + Execute<'q, DB>,
            {
                let (statement, effects) = Statement::of(query);
                self.request(effects, |it| DB::executor(it).execute(statement)).boxed()
            }

            fn fetch_optional<'e, 'q: 'e, E>(
                self,
                query: E,
            ) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
            where
                'c: 'e,
                E: 'q + Execute<'q, DB>,
            {
                self.first_row(Statement::of(query))
            }

            fn prepare_with<'e>(
                self,
                sql: SqlStr,
                parameters: &'e [DB::TypeInfo],
            ) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
            where
                'c: 'e,
            {
                let parameters = parameters.to_vec();
                let prepare = self.request(Effects::default(), |it| {
                    async move { DB::executor(it).prepare_with(sql, &parameters).await }.boxed()
                });
                prepare.boxed()
            }

            fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<DB>>>
            where
                'c: 'e,
            {
                self.request(Effects::default(), |it| DB::executor(it).describe(sql)).boxed()
            }
        }

        impl<DB: Backend> AnyTransaction for $type {
            type Database = DB;

            fn rows<'a>(&'a mut self, query: Query<'a, DB, DB::Arguments>) -> Rows<'a, DB> {
                let rows =
                    self.steps(Statement::of(query)).try_filter_map(|it| ready(Ok(it.right())));
                rows.try_collect().boxed()
            }

            fn note_claim(&mut self, is_complete: bool) {
                self.open_claims += if is_complete { -1 } else { 1 };
            }

            fn wake_at_commit(&mut self, worker: &std::sync::Arc<tokio::sync::Notify>) {
                let worker = worker.clone();
                self.after_commit_or_doubt(async move { worker.notify_one() });
            }
        }
    };
}

executor!(Transaction<DB>);
executor!(Savepoint<'_, DB>);
executor!(Lent<DB>);

//! Portable statements on MySQL and MariaDB.
//!
//! A store has a few connections of its own. Their settings last for the session, so they would
//! leak into the user's pool. And several statements can share a round trip only as text, with their
//! values in it, which sqlx would write to the user's log.

use std::{fmt::Write, sync::Arc, time::Duration};

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, MySql, MySqlPool, mysql::MySqlConnectOptions};

use super::{Dialect, Migration, Row, Server, Session, Statement, Table, Value, statement::Words};
use crate::{
    AnyTransaction, Connections, HeldConnection, StoreError,
    sqlstate::{MYSQL_ROLLBACK, mysql_number},
};

const OWN_CONNECTIONS: u32 = 4;
const NO_SUCH_TABLE: u16 = 1146;
const WORDS: Words = Words {
    now: "timestampdiff(MICROSECOND, '1970-01-01', utc_timestamp(6))",
    for_update: "FOR UPDATE",
    // Unlike INSERT IGNORE, this hides no other error, and takes the lock that a write will need.
    unless_present: "ON DUPLICATE KEY UPDATE id = id",
};
const OWN_WORDS: Words = Words { now: "@now", for_update: "", ..WORDS };

#[async_trait]
impl Dialect for MySql {
    async fn open(pool: MySqlPool, Migration { table, sql }: Migration) -> sqlx::Result<Table> {
        // Even with IF NOT EXISTS, CREATE TABLE needs the right to create.
        let look = format!("SELECT 1 FROM {table} LIMIT 0; {MYSQL_ROLLBACK}");
        match pool.execute(AssertSqlSafe(look)).await {
            Err(error) if mysql_number(&error) == Some(NO_SUCH_TABLE) => pool.execute(sql).await?,
            looked => looked?,
        };
        let most = pool.options().get_max_connections().min(OWN_CONNECTIONS);
        let own = pool.options().clone().min_connections(0).max_connections(most);
        let own = own.idle_timeout(Duration::from_secs(60)).connect_lazy_with(unlogged(&pool));
        Ok(Table(Arc::new(OwnPool { own: Connections::to_mysql(own), users: pool })))
    }

    async fn run_in(
        transaction: &mut dyn AnyTransaction<Database = Self>,
        statement: &Statement,
    ) -> sqlx::Result<Vec<Row>> {
        transaction.rows(statement.bound(WORDS)?).await?.iter().map(Row::of).collect()
    }
}

fn unlogged(pool: &MySqlPool) -> MySqlConnectOptions {
    (*pool.connect_options()).clone().disable_statement_logging()
}

#[derive(Debug)]
struct OwnPool {
    own: Connections<MySql>,
    users: MySqlPool,
}

#[async_trait]
impl Server for OwnPool {
    async fn session(&self) -> Result<Box<dyn Session>, StoreError> {
        if self.is_closed() {
            drop(self.own.pool().close());
        }
        // The password may have been rotated.
        self.own.pool().set_connect_options(unlogged(&self.users));
        let connection = Some(self.own.acquire().await.map_err(StoreError::not_sent)?);
        Ok(Box::new(OwnSession { connection, in_transaction: false }))
    }

    fn is_closed(&self) -> bool {
        self.users.is_closed()
    }
}

/// It takes the statements `BEGIN` and `COMMIT` too. Dropping it between them closes its connection.
struct OwnSession {
    /// `None` only once it is being dropped.
    connection: Option<HeldConnection<MySql>>,
    in_transaction: bool,
}

/// What comes before each trip's statements.
///
/// Under REPEATABLE READ a claim would lock the gaps in which others insert. And a worker that is
/// paused or cut off inside a transaction must not keep its locks. The rest undoes any
/// setting of the server's, or the user's pool's, that changes what a statement means.
fn settings(leaves_transaction_open: bool) -> String {
    let (idle_seconds, now) = (if leaves_transaction_open { 5 } else { 3600 }, WORDS.now);
    format!(
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SET @now = {now}, autocommit = 1, \
         innodb_lock_wait_timeout = 1, lock_wait_timeout = 5, wait_timeout = {idle_seconds}, \
         sql_mode = 'STRICT_ALL_TABLES', sql_safe_updates = 0, sql_big_selects = 1, \
         sql_select_limit = 18446744073709551615, completion_type = 'NO_CHAIN'"
    )
}

/// Hex means the same in every character set and SQL mode, and cannot end its literal.
fn add_literal(value: &Value, text: &mut String) {
    let _ = match value {
        Value::Bytes(bytes) => write!(text, "x'{}'", hex::encode(bytes)),
        Value::Text(words) => write!(text, "x'{}'", hex::encode(words)),
        Value::Int(number) => write!(text, "{number}"),
        _ => unreachable!("only single values are added"),
    };
}

#[async_trait]
impl Session for OwnSession {
    async fn run(&mut self, statements: &[Statement]) -> Result<Vec<Row>, StoreError> {
        let connection = self.connection.as_mut().expect("only `drop` takes it");
        let has = |sql| statements.iter().any(|statement| statement.sql == sql);
        self.in_transaction |= has("BEGIN");
        let stays_open = self.in_transaction && !has("COMMIT");
        let mut text = settings(stays_open);
        for statement in statements {
            text.push(';');
            statement.write(OWN_WORDS, &mut text, &mut add_literal);
        }
        match connection.fetch_all(AssertSqlSafe(text)).await {
            Ok(rows) => {
                self.in_transaction = stays_open;
                Ok(rows.iter().map(Row::of).collect::<Result<_, _>>()?)
            }
            Err(error) => {
                if self.in_transaction && error.as_database_error().is_some() {
                    let roll_back = AssertSqlSafe(settings(false) + "; ROLLBACK");
                    self.in_transaction = connection.execute(roll_back).await.is_err();
                }
                Err(connection.failed(error.into()))
            }
        }
    }
}

impl Drop for OwnSession {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| self.in_transaction) {
            connection.close();
        }
    }
}

//! The states of business state machines, on Postgres, MySQL and SQLite.

use std::{any::Any, fmt, marker::PhantomData, sync::Arc, time::Duration};

use sqlx::Pool;
use staunch_core::deadline::within_current;
use staunch_store::{
    AnyTransaction,
    background::Daemon,
    portable::{Dialect, InTransaction, Migration, Session, Table, Value},
    statement,
};

use super::{TRIES, keeps_changing, purge};
use crate::{
    machine::{MachineError, MachineStore, Move, Position, Shift, StateMachine},
    store::{Change, StoreError, Token, async_trait},
};

const FORMAT: i64 = 1;
const READ: &str = "SELECT format, state, movers, expires, {now} FROM staunch_states \
                    WHERE id = $1 {for_update}";
const INSERT: &str = "INSERT INTO staunch_states (id, format, state, movers, expires) \
                      VALUES ($1, $2, $3, $4, $5) {unless_present}";
/// Each move adds a new token, so the movers say whether the row is as it was read.
const UPDATE: &str = "UPDATE staunch_states SET format = $2, state = $3, movers = $4, expires = $5 \
                      WHERE id = $1 AND movers = $6";

pub trait StateTable: Dialect {
    const MIGRATION: &str;
    /// Whether a locking read of a missing row also keeps others from inserting its neighbours.
    const LOCKS_GAPS: bool = false;
}

#[cfg(feature = "mysql")]
impl StateTable for sqlx::MySql {
    const MIGRATION: &str = include_str!("states_mysql.sql");
    const LOCKS_GAPS: bool = true;
}

#[cfg(feature = "postgres")]
impl StateTable for sqlx::Postgres {
    const MIGRATION: &str = include_str!("states_postgres.sql");
}

#[cfg(feature = "sqlite")]
impl StateTable for sqlx::Sqlite {
    const MIGRATION: &str = include_str!("states_sqlite.sql");
}

/// Keeps the states of [`StateMachine`]s in the table `staunch_states` of Postgres, MySQL, MariaDB
/// or SQLite, where they can [move inside your transaction](StateMachine::advance_in).
///
/// While a clone lives, a task deletes expired rows once a minute.
pub struct SqlStates<DB> {
    table: Table,
    purger: Arc<Daemon>,
    database: PhantomData<fn(DB)>,
}

impl<DB: StateTable> SqlStates<DB> {
    /// The SQL that creates the table, for your own migration tool.
    pub const MIGRATION: &str = DB::MIGRATION;

    /// Creates the table if it is missing. If it is there, the user needs only to read and write it.
    pub async fn new(pool: Pool<DB>) -> Result<Self, StoreError> {
        let table =
            DB::open(pool, Migration { table: "staunch_states", sql: DB::MIGRATION }).await?;
        Ok(Self { table, purger: Arc::default(), database: PhantomData })
    }

    fn keep_purging(&self, shift: &Shift<'_>) {
        if shift.ttl.is_some() {
            self.purger.keep_running(|| {
                let table = self.table.clone();
                purge::forever(move || (!table.is_closed()).then(|| purge_batch(table.clone())))
            });
        }
    }
}

async fn purge_batch(table: Table) -> Result<u64, StoreError> {
    let find = "SELECT id FROM staunch_states WHERE expires <= {now} LIMIT $1";
    let delete = "DELETE FROM staunch_states WHERE id IN ($1) AND expires + 0 <= {now}";
    table.delete_found(statement!(find, purge::BATCH), |ids| statement!(delete, ids)).await
}

/// A row, and its position unless that has expired.
struct Found {
    movers: Vec<u8>,
    position: Option<Position>,
}

async fn read(session: &mut dyn Session, key: &str) -> Result<Option<Found>, StoreError> {
    let Some(row) = session.run(&[statement!(READ, key)]).await?.pop() else { return Ok(None) };
    if row.int(0)? != FORMAT {
        return Err(StoreError::Unreadable);
    }
    let (movers, now) = (row.bytes(2)?, row.int(4)?);
    let tokens = movers.as_chunks().0.iter().copied().map(Token).collect();
    let is_live =
        row.optional(3, |row, column| row.int(column))?.is_none_or(|expires| expires > now);
    let position = is_live.then_some(Position { state: row.text(1)?.into(), movers: tokens });
    Ok(Some(Found { movers: movers.into(), position }))
}

/// Writes and reads in turn, until the row has this shift's token or refuses it.
async fn shift(
    session: &mut dyn Session,
    key: &str,
    shift: &Shift<'_>,
) -> Result<Move, StoreError> {
    // A start writes first, so that it locks no gap.
    let mut found = if shift.from.is_empty() { None } else { read(session, key).await? };
    for _ in 0..TRIES {
        let position = found.as_ref().and_then(|it| it.position.as_ref());
        let (change, answer) = Position::advance(position, shift, Duration::ZERO);
        let Change::Put { entry, .. } = change else { return Ok(answer) };
        let movers = Vec::from_iter(entry.movers.iter().flat_map(|token| token.0));
        let (sql, old) = found.as_ref().map_or((INSERT, None), |it| (UPDATE, Some(&it.movers[..])));
        let expires = shift.ttl.map(Value::after);
        session.run(&[statement!(sql, key, FORMAT, shift.to, &movers[..], expires, old)]).await?;
        found = read(session, key).await?;
        if found.as_ref().is_some_and(|it| it.movers == movers) {
            return Ok(answer);
        }
    }
    Err(keeps_changing())
}

/// As [`shift`], but a missing row is first given an expired stand-in, so that only its key is locked.
async fn shift_with_stand_in(
    session: &mut dyn Session,
    key: &str,
    to_make: &Shift<'_>,
) -> Result<Move, StoreError> {
    let mark = &Token::random().0[..];
    session.run(&[statement!(INSERT, key, FORMAT, "-", mark, 0_i64)]).await?;
    let answer = shift(session, key, to_make).await?;
    if matches!(answer, Move::Refused { current: None, .. }) {
        let delete = "DELETE FROM staunch_states WHERE id = $1 AND movers = $2";
        session.run(&[statement!(delete, key, mark)]).await?;
    }
    Ok(answer)
}

#[async_trait]
impl<DB: StateTable> MachineStore for SqlStates<DB> {
    async fn shift(&self, key: &str, to_make: &Shift<'_>) -> Result<Move, StoreError> {
        self.keep_purging(to_make);
        shift(&mut *self.table.session().await?, key, to_make).await
    }

    async fn state(&self, key: &str) -> Result<Option<String>, StoreError> {
        let found = read(&mut *self.table.session().await?, key).await?;
        Ok(found.and_then(|it| it.position).map(|position| position.state))
    }
}

impl StateMachine {
    /// As [`start`](Self::start), but in your transaction, staunch's or sqlx's. The machine needs
    /// [`SqlStates`] on the same database.
    pub async fn start_in(
        &self,
        transaction: &mut impl AnyTransaction<Database: StateTable>,
        id: &str,
    ) -> Result<Move, MachineError> {
        self.shift_in(transaction, id, self.to_start()).await
    }

    /// As [`advance`](Self::advance), but in your transaction, so that the move and what follows
    /// from it commit or roll back together. Others who move the thing wait until then.
    pub async fn advance_in(
        &self,
        transaction: &mut impl AnyTransaction<Database: StateTable>,
        id: &str,
        to: impl AsRef<str>,
    ) -> Result<Move, MachineError> {
        self.shift_in(transaction, id, self.to_state(to.as_ref(), self.ttl())?).await
    }

    async fn shift_in<DB: StateTable>(
        &self,
        transaction: &mut impl AnyTransaction<Database = DB>,
        id: &str,
        to_make: Shift<'_>,
    ) -> Result<Move, MachineError> {
        let store: &dyn Any = &*self.store;
        let Some(store) = store.downcast_ref::<SqlStates<DB>>() else {
            let why = "a move in a transaction needs `SqlStates` on that database";
            return Err(MachineError::Invalid(why.into()));
        };
        store.keep_purging(&to_make);
        let (session, key) = (&mut InTransaction(transaction), &self.key(id)?);
        Ok(if DB::LOCKS_GAPS && !to_make.from.is_empty() {
            within_current(shift_with_stand_in(session, key, &to_make)).await??
        } else {
            within_current(shift(session, key, &to_make)).await??
        })
    }
}

impl<DB> Clone for SqlStates<DB> {
    fn clone(&self) -> Self {
        Self { table: self.table.clone(), purger: self.purger.clone(), database: PhantomData }
    }
}

impl<DB: StateTable> fmt::Debug for SqlStates<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SqlStates").field(&DB::NAME).finish()
    }
}

//! Savepoints.

use std::ops::{Deref, DerefMut};

use crate::{Backend, Transaction, text::Effects};

/// A part of a transaction that can fail alone. `&mut savepoint` is a sqlx executor, and it has the
/// transaction's methods, so savepoints nest. Dropping it rolls back to where it began.
#[derive(Debug)]
#[must_use = "a savepoint that is dropped rolls back"]
pub struct Savepoint<'t, DB: Backend> {
    tx: &'t mut Transaction<DB>,
    number: u64,
    earlier_hooks: usize,
    earlier_claims: i32,
    ended: bool,
}

impl<DB: Backend> Transaction<DB> {
    /// Sets a savepoint, which counts as a statement.
    pub async fn savepoint(&mut self) -> sqlx::Result<Savepoint<'_, DB>> {
        self.savepoints += 1;
        let (number, earlier_hooks) = (self.savepoints, self.hooks.len());
        self.send(format!("SAVEPOINT staunch_{number}")).await?;
        Ok(Savepoint {
            earlier_claims: self.open_claims,
            tx: self,
            number,
            earlier_hooks,
            ended: false,
        })
    }

    async fn send(&mut self, sql: String) -> sqlx::Result<()> {
        let sent = self
            .deadline
            .clone()
            .run(async { self.ready(Effects::default()).await?.send(sql).await })
            .await;
        self.answered(sent)
    }
}

impl<DB: Backend> Savepoint<'_, DB> {
    /// Keeps its work as part of the transaction. If that fails, its work is rolled back.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        self.tx.send(format!("RELEASE SAVEPOINT staunch_{}", self.number)).await?;
        self.ended = true;
        Ok(())
    }

    /// Undoes its work now, and frees the locks that it took.
    pub async fn rollback(mut self) -> sqlx::Result<()> {
        self.rewind();
        self.ended = true;
        let ready = self.tx.deadline.clone().run(self.tx.ready(Effects::default())).await;
        let ready = ready.map(|ready| ready.map(drop));
        self.tx.answered(ready)
    }

    fn rewind(&mut self) {
        self.tx.rewind = Some(self.number);
        self.tx.open.iter_mut().for_each(|open| open.note_rewind());
        self.tx.hooks.truncate(self.earlier_hooks);
        self.tx.open_claims = self.earlier_claims;
    }
}

impl<DB: Backend> Drop for Savepoint<'_, DB> {
    fn drop(&mut self) {
        if !self.ended {
            self.rewind();
        }
    }
}

impl<DB: Backend> Deref for Savepoint<'_, DB> {
    type Target = Transaction<DB>;

    fn deref(&self) -> &Self::Target {
        self.tx
    }
}

impl<DB: Backend> DerefMut for Savepoint<'_, DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.tx
    }
}

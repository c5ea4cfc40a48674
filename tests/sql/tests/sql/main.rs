//! Transactions, the outbox and sagas on real databases.

mod barrier;
mod both;
mod crashes;
mod lazy;
mod mysql;
mod once;
mod outbox;
mod outbox_proof;
mod retry;
mod saga_log;
mod saga_retries;
mod sagas;
mod stores;
mod support;

//! Transactions and sagas on real databases.

mod barrier;
mod both;
mod crashes;
mod lazy;
mod once;
mod retry;
mod saga_log;
mod sagas;
mod support;

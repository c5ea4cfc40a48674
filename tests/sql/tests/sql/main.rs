//! Transactions and sagas on real databases.

mod barrier;
mod both;
mod crashes;
mod lazy;
mod retry;
mod saga_log;
mod sagas;
mod support;

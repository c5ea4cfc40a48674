//! Transactions and sagas on real databases.

mod both;
mod lazy;
mod retry;
mod support;

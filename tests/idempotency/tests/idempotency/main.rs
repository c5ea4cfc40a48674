//! Idempotency on every store, across processes and under faults.

mod cases;
mod chaos;
mod detached;
mod doubt;
mod machine;
mod memory;
mod mysql_and_sqlite;
mod postgres;
mod redis;
mod settling;
mod support;
mod waiting;

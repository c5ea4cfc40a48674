//! Every part that uses a store, while that store is sick.

mod backlog;
mod postgres;
mod redis;
mod schema;
mod support;

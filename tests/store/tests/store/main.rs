//! Every part that uses a store, while that store is sick.

mod backlog;
mod batches;
mod deployments;
mod doubts;
mod mysql;
mod parts;
mod postgres;
mod redis;
mod schema;
mod support;

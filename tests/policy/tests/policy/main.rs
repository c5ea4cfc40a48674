//! Deadlines, retry, the breaker, limits and policies, through the facade and in paused time.

mod backoff;
mod batch;
mod breaker;
mod breaker_model;
mod budget;
mod classes;
mod config;
mod deadline;
mod doubt;
mod hedge;
mod hints;
mod layers;
mod limits;
mod one_off;
mod polls;
mod refresh;
mod retry;
mod streams;
mod support;
mod surface;
mod telemetry;
mod traffic;

//! Deadlines, retry, the breaker, limits and policies, through the facade and in paused time.

mod backoff;
mod breaker;
mod breaker_model;
mod budget;
mod config;
mod deadline;
mod doubt;
mod hedge;
mod hints;
mod layers;
mod limits;
mod retry;
mod support;
mod surface;
mod telemetry;
mod traffic;

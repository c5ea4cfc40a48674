//! HTTP and gRPC over real sockets.

mod client;
mod deadlines;
mod doubt;
mod errors;
mod grpc;
mod headers;
mod ledger;
mod processes;
mod refusals;
mod server;
mod support;

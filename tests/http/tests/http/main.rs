//! HTTP and gRPC over real sockets.

mod client;
mod deadlines;
mod grpc;
mod headers;
mod processes;
mod server;
mod support;

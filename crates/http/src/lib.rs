//! HTTP and gRPC: retries that do not repeat a POST, `Idempotency-Key` on the server, and deadlines
//! that cross from one service to the next.
//!
//! | On | Use |
//! |---|---|
//! | a reqwest or hyper client | [`ClientLayer`], or the classifier [`Responses`](struct@Responses) in a closure |
//! | an axum or hyper server | [`IdempotencyKeyLayer`], [`DeadlineLayer`], and [`Problem`] for errors |
//! | tonic (feature `tonic`) | the module `grpc`, and [`DeadlineLayer`] |

mod client;
#[cfg(feature = "tonic")]
pub mod grpc;
pub mod headers;
mod server;

pub use client::{
    ClientLayer, ClientService, Copies, HttpError, HttpRequest, HttpResponse, Responses,
};
pub use server::{
    DeadlineLayer, DeadlineService, IdempotencyKeyLayer, IdempotencyKeyService, StoredResponse,
};
pub use staunch_core::problem::{NothingHappened, Problem};

//! HTTP and gRPC: retries that do not repeat a POST, `Idempotency-Key` on the server, and deadlines
//! that cross from one service to the next.
//!
//! | On | Use |
//! |---|---|
//! | a reqwest or hyper client | [`ClientLayer`], or the classifier [`Responses`](struct@Responses) in a closure |
//! | a large file, with reqwest | `Download` |
//! | an axum, hyper or tonic server | `IdempotencyKeyLayer`, `DeadlineLayer`, and `Problem` for errors |
//! | a tonic client | the module `grpc` |

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "server")]
mod body;
mod client;
#[cfg(feature = "tonic")]
pub mod grpc;
pub mod headers;
#[cfg(feature = "server")]
mod server;

pub use client::{
    ClientLayer, ClientService, Copies, HttpError, HttpRequest, HttpResponse, Responses,
};
#[cfg(feature = "reqwest")]
pub use client::{Download, DownloadError, ReportRedirects, RequestError, RequireSuccess};
#[cfg(feature = "server")]
pub use server::{
    DeadlineLayer, DeadlineService, IdempotencyKeyLayer, IdempotencyKeyService, StoredResponse,
};
#[cfg(feature = "server")]
pub use staunch_core::problem::{NothingHappened, Problem};

//! The jobs of 20 public retry call sites. docs/benchmarks/ports.md counts their lines.

mod backoff;
mod backon;
mod reqwest_retry;
mod tokio_retry;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
};

use axum::{Router, http::StatusCode};

/// A service that refuses its first call and answers each later one with the call's number.
#[derive(Clone, Default)]
struct Flaky(Arc<AtomicU32>);

impl Flaky {
    fn now(&self) -> io::Result<u32> {
        match self.0.fetch_add(1, SeqCst) + 1 {
            1 => Err(io::ErrorKind::ConnectionRefused.into()),
            call => Ok(call),
        }
    }

    async fn ask<E: From<io::Error>>(&self) -> Result<u32, E> {
        Ok(self.now()?)
    }

    fn calls(&self) -> u32 {
        self.0.load(SeqCst)
    }
}

/// Starts a loopback server that answers `first` once, and then 200 with the request's number.
async fn serve(first: u16) -> String {
    let (service, first) = (Flaky::default(), StatusCode::from_u16(first).unwrap());
    let answer = move || async move {
        service.now().map(|call| call.to_string()).map_err(|_| (first, r#"{"type":"busy"}"#))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    url
}

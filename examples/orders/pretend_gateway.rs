//! A payment gateway on loopback that fails in the ways that real ones do. Not a part to copy.

use std::{
    collections::HashSet,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{StatusCode, header::RETRY_AFTER},
    response::{IntoResponse, Response},
    routing::{post, put},
};
use serde::Deserialize;

/// What the gateway does with one request to charge.
#[derive(Clone, Copy)]
pub enum Mood {
    Works,
    Declines,
    /// Answers 503, and says when to come back.
    Busy,
    /// Charges, and answers 502.
    LosesReply,
    /// Charges after this long, unless the order has been voided by then.
    Late(Duration),
}

#[derive(Clone, Debug, Deserialize)]
pub struct Charge {
    pub account: String,
    pub cents: i64,
}

struct Ledger {
    moods: Box<dyn Iterator<Item = Mood> + Send>,
    charges: Vec<(String, Charge)>,
    voided: HashSet<String>,
}

type Shared = Arc<Mutex<Ledger>>;

pub struct PretendGateway {
    pub port: u16,
    ledger: Shared,
}

impl PretendGateway {
    pub async fn start(moods: impl Iterator<Item = Mood> + Send + 'static) -> io::Result<Self> {
        let ledger = Ledger { moods: Box::new(moods), charges: Vec::new(), voided: HashSet::new() };
        let ledger = Arc::new(Mutex::new(ledger));
        let app =
            Router::new().route("/charges/{id}", post(charge)).route("/voids/{id}", put(void));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        tokio::spawn(axum::serve(listener, app.with_state(ledger.clone())).into_future());
        Ok(Self { port, ledger })
    }

    /// Every charge that was made, repeats included.
    pub fn charges(&self) -> Vec<Charge> {
        self.ledger.lock().unwrap().charges.iter().map(|(_, charge)| charge.clone()).collect()
    }
}

async fn charge(ledger: State<Shared>, Path(id): Path<String>, body: Json<Charge>) -> Response {
    let mood = ledger.lock().unwrap().moods.next().unwrap_or(Mood::Works);
    let (delay, answer) = match mood {
        Mood::Declines => return StatusCode::PAYMENT_REQUIRED.into_response(),
        Mood::Busy => return (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, 0)]).into_response(),
        Mood::Works => (Duration::from_millis(20), StatusCode::CREATED),
        Mood::LosesReply => (Duration::ZERO, StatusCode::BAD_GATEWAY),
        Mood::Late(delay) => (delay, StatusCode::CREATED),
    };
    // In a task, so that it goes on when the caller hangs up.
    let charging = tokio::spawn(async move {
        tokio::time::sleep(delay).await;
        let mut ledger = ledger.lock().unwrap();
        if ledger.voided.contains(&id) {
            return StatusCode::GONE;
        }
        ledger.charges.push((id, body.0));
        answer
    });
    charging.await.unwrap().into_response()
}

async fn void(ledger: State<Shared>, Path(id): Path<String>) -> StatusCode {
    let mut ledger = ledger.lock().unwrap();
    if ledger.charges.iter().rev().any(|(charged, _)| *charged == id) {
        return StatusCode::ALREADY_REPORTED;
    }
    ledger.voided.insert(id);
    StatusCode::NO_CONTENT
}

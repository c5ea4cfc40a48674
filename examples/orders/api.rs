//! The HTTP side. `POST /orders` answers with the order and its status: 201 if that is final, and
//! 202 if it is pending, when the client follows `Location` until it is not. After a 409, a 5xx or
//! no answer, the client sends the same request again with the same `Idempotency-Key`.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{Path, Request, State},
    http::{StatusCode, header::LOCATION},
    middleware::{self, Next},
    response::{IntoResponse, Response, Result},
    routing::{get, post},
};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Deserialize;
use staunch::{
    http::{DeadlineLayer, IdempotencyKeyLayer, Problem},
    idempotency::{Claim, Idempotency},
};

use crate::{
    books::Entry,
    shop::{Order, Shop, Status},
};

#[derive(Clone)]
struct Account(String);

/// It names the price that the customer saw, so that no one is charged another.
#[derive(Deserialize)]
struct Purchase {
    product: i64,
    cents: i64,
}

pub fn router(shop: Arc<Shop>, keys: Idempotency, prometheus: PrometheusHandle) -> Router {
    let once = IdempotencyKeyLayer::new(keys, |request| {
        Some(request.extensions.get::<Account>()?.0.clone())
    });
    // After a crash in the handler, the retry runs it again. That is right only because
    // `Shop::place` is safe to repeat.
    let once = once.required().safe_to_rerun();
    // A layer wraps the routes above it. A replay skips all that is inside `once`, so
    // authentication goes outside.
    Router::new()
        .route("/orders", post(place).layer(once))
        .route("/orders/{id}", get(order))
        .layer(middleware::from_fn(authenticate))
        .route("/prices/{product}", get(price))
        .route("/metrics", get(async move || metrics(&prometheus)))
        .layer(DeadlineLayer::new(Duration::from_secs(15)))
        .with_state(shop)
}

/// Stands for real authentication: it takes the header's word.
async fn authenticate(mut request: Request, next: Next) -> Result<Response> {
    let name = request.headers().get("account").and_then(|name| name.to_str().ok());
    let account = Account(name.ok_or(StatusCode::FORBIDDEN)?.to_owned());
    request.extensions_mut().insert(account);
    Ok(next.run(request).await)
}

async fn place(
    State(shop): State<Arc<Shop>>,
    Extension(Account(account)): Extension<Account>,
    Json(Purchase { product, cents }): Json<Purchase>,
) -> Result<Response> {
    // The same account and key always give the same ID.
    let id = Claim::current().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?.downstream_key();
    let placed = shop.place(Order { id, account, product, cents, status: Status::Pending }).await;

    // An error means that this request charged nothing. Unmarked, it would be replayed all day.
    let order = match placed.map_err(|error| Problem::from(error).nothing_happened())? {
        Entry::New(order) => order,
        Entry::Existing(order) if (order.product, order.cents) == (product, cents) => order,
        Entry::Existing(_) => return Ok(refuse("this key was used for another order")),
        Entry::NotOnSale => return Ok(refuse("there is no such product at that price")),
    };
    let code = match order.status {
        Status::Pending => StatusCode::ACCEPTED,
        _ => StatusCode::CREATED,
    };
    Ok((code, [(LOCATION, format!("/orders/{}", order.id))], Json(order)).into_response())
}

fn refuse(why: &'static str) -> Response {
    Problem::new(StatusCode::UNPROCESSABLE_ENTITY, "bad_order", why)
        .nothing_happened()
        .into_response()
}

async fn order(
    State(shop): State<Arc<Shop>>,
    Extension(Account(account)): Extension<Account>,
    Path(id): Path<String>,
) -> Result<Json<Order>> {
    let order = shop.books.find(&id).await.map_err(Problem::from)?;
    Ok(Json(order.filter(|order| order.account == account).ok_or(StatusCode::NOT_FOUND)?))
}

async fn price(State(shop): State<Arc<Shop>>, Path(product): Path<i64>) -> Result<Json<i64>> {
    let cents = shop.books.price(product).await.map_err(Problem::from)?;
    Ok(Json(cents.ok_or(StatusCode::NOT_FOUND)?))
}

fn metrics(prometheus: &PrometheusHandle) -> String {
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    format!("{}# TYPE tokio_tasks gauge\ntokio_tasks {tasks}\n", prometheus.render())
}

//! The HTTP side. `POST /orders` answers 201 with the order's ID and status. After a 409, a 5xx or no
//! answer, the client sends the same request again with the same `Idempotency-Key`. If it never
//! does, the order is finished all the same.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json, Router,
    extract::{Path, Request, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{self, Next},
    response::{IntoResponse, Response, Result},
    routing::{get, post},
};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Deserialize;
use serde_json::json;
use staunch::{
    http::{DeadlineLayer, IdempotencyKeyLayer, Problem, StoredResponse},
    idempotency::{Claim, Doubt, Recovery},
};

use crate::shop::{Order, Shop, Status};

#[derive(Clone)]
struct Account(String);

/// It names the price that the customer saw, so that no one is charged another.
#[derive(Deserialize)]
struct Purchase {
    product: i64,
    cents: i64,
}

pub fn router(shop: Arc<Shop>, prometheus: PrometheusHandle) -> Router {
    let once = IdempotencyKeyLayer::new(shop.keys.clone(), |request| {
        Some(request.extensions.get::<Account>()?.0.clone())
    });
    let hooks_shop = shop.clone();
    let once = once.required().in_steps().recover(move |doubt| finish(hooks_shop.clone(), doubt));
    // A layer wraps the routes above it. A replay skips all that is inside `once`, so
    // authentication goes outside.
    Router::new()
        .route("/orders", post(place).layer(once).get(orders))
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
    let claim = Claim::current().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    // The same account and key always give the same ID.
    let order = Order { id: claim.downstream_key(), account, product, cents };
    let key = claim.key_for_steps().await?;
    claim.note(json!(order).to_string()).await?;
    Ok(answer(&order, shop.place(&order, &key).await?).into_response())
}

/// Finishes an order whose handler failed or died. staunch calls it until it knows the answer.
async fn finish(shop: Arc<Shop>, doubt: Doubt) -> Recovery<StoredResponse> {
    // The handler writes its note before its first step.
    let Some(note) = doubt.note() else { return Recovery::NeverHappened };
    let Ok(order) = serde_json::from_str(note) else { return Recovery::Unknown };
    let placed = shop.place(&order, &doubt.key_for_steps()).await;
    placed.map_or(Recovery::Unknown, |status| Recovery::Found(answer(&order, status).into()))
}

fn answer(order: &Order, status: Option<Status>) -> axum::http::Response<String> {
    let (code, body) = match status {
        Some(status) => (StatusCode::CREATED, json!({ "id": order.id, "status": status })),
        None => (StatusCode::UNPROCESSABLE_ENTITY, json!({ "error": "not on sale at that price" })),
    };
    let (head, _) = (code, [(CONTENT_TYPE, "application/json")]).into_response().into_parts();
    axum::http::Response::from_parts(head, body.to_string())
}

async fn orders(
    State(shop): State<Arc<Shop>>,
    Extension(Account(account)): Extension<Account>,
) -> Result<Json<Vec<(String, String)>>, Problem> {
    Ok(Json(shop.books.orders(&account).await?))
}

async fn price(State(shop): State<Arc<Shop>>, Path(product): Path<i64>) -> Result<Json<i64>> {
    let cents = shop.books.price(product).await.map_err(Problem::from)?;
    Ok(Json(cents.ok_or(StatusCode::NOT_FOUND)?))
}

fn metrics(prometheus: &PrometheusHandle) -> String {
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    format!("{}# TYPE tokio_tasks gauge\ntokio_tasks {tasks}\n", prometheus.render())
}

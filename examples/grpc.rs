//! A tonic client that retries and sends its deadline, and a server that obeys it.
//!
//! It uses gRPC's health service only because that needs no code generation.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use futures_util::stream::BoxStream;
use staunch::{
    Deadline, Policy, Stop,
    http::{
        DeadlineLayer,
        grpc::{Statuses, send_deadline},
    },
};
use tonic::{
    Request, Response, Status,
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_health::pb::{
    HealthCheckRequest as Question, HealthCheckResponse as Answer,
    health_client::HealthClient,
    health_server::{Health, HealthServer},
};

#[derive(Default)]
struct Moody(AtomicU32);

#[tonic::async_trait]
impl Health for Moody {
    async fn check(&self, _: Request<Question>) -> Result<Response<Answer>, Status> {
        println!(
            "  server: the caller waits {:.0?}",
            Deadline::current().remaining().unwrap_or_default()
        );
        match self.0.fetch_add(1, Relaxed) {
            0 => Err(Status::unavailable("restarting")),
            // This goes out as RESOURCE_EXHAUSTED, with a pushback.
            1 => Err(Stop::rate_limited(Duration::from_millis(300)).into()),
            _ => Ok(Response::new(Answer { status: 1 })),
        }
    }

    type WatchStream = BoxStream<'static, Result<Answer, Status>>;

    async fn watch(&self, _: Request<Question>) -> Result<Response<Self::WatchStream>, Status> {
        Err(Status::unimplemented("only `check` is served"))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?;
    let channel =
        Channel::from_shared(format!("http://{}", incoming.local_addr()?))?.connect_lazy();
    let server = Server::builder().layer(DeadlineLayer::new(Duration::from_secs(30)));
    tokio::spawn(server.serve_with_incoming(HealthServer::new(Moody::default()), incoming));

    let policy =
        Policy::builder("health").standard().listener(|event| println!("{event}")).build()?;
    let client = HealthClient::with_interceptor(channel, send_deadline);
    // UNAVAILABLE may have taken effect, so it is retried only because the call is idempotent.
    let call = policy.idempotent().classify(Statuses).call(|| {
        let mut client = client.clone();
        async move { client.check(Question::default()).await }
    });
    let answer = Deadline::after(Duration::from_secs(5)).scope(call).await?;
    println!("{:?}", answer.get_ref().status());
    Ok(())
}

//! Exports staunch's spans through OpenTelemetry. One trace follows a request through a retry, and
//! through the outbox into its delivery. It keeps the spans in memory and reads them back; in a
//! service, give the provider an OTLP exporter instead.

use std::{collections::HashMap, io};

use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{InMemorySpanExporter, SdkTracerProvider, SpanData},
};
use sqlx::sqlite::SqlitePoolOptions;
use staunch::{
    Policy,
    outbox::Outbox,
    saga::{MemoryStore, Saga},
};
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{filter::LevelFilter, prelude::*};

fn save() -> Option<String> {
    let mut fields = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut fields);
    fields.remove("traceparent")
}

fn restore(span: &Span, saved: &str) {
    let fields = HashMap::from([("traceparent".to_owned(), saved.to_owned())]);
    _ = span.set_parent(TraceContextPropagator::new().extract(&fields));
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("shop"));
    tracing_subscriber::registry().with(LevelFilter::INFO).with(layer).init();
    staunch::events::carry_traces(save, restore);

    let pool = SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
    let (paid, gateway) =
        (Outbox::<u32, _>::new("paid", pool.clone()).await?, Policy::standard("gateway"));
    let shipping = Saga::<u32>::builder("shipping", 1)
        .step("book", &Policy::standard("courier"), |_| async { Ok(()) }, |_, _| async { Ok(()) })
        .build(MemoryStore::new())?;
    let request = async {
        let charge = |attempt: staunch::Attempt| async move {
            if attempt.number() == 1 {
                Err(io::ErrorKind::ConnectionRefused.into())
            } else {
                io::Result::Ok(())
            }
        };
        gateway.call_with(charge).await?;
        let mut tx = pool.begin().await?;
        paid.enqueue(&mut tx, &17).await?;
        tx.commit().await?;
        anyhow::Ok(shipping.start("order-17", &17).await?)
    };
    request.instrument(tracing::info_span!("request")).await?;

    // This could be another process, a day later.
    tokio::spawn(paid.deliver(&Policy::standard("broker"), async |_| Ok(())).run()?);
    shipping.recover().await?;
    while paid.count().await?.waiting > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    staunch::shutdown().await;

    let spans = exporter.get_finished_spans()?;
    let mut paths = Vec::from_iter(spans.iter().map(|span| path(span, &spans)));
    paths.sort();
    println!("{}", paths.join("\n"));
    let expected = [
        "request > delivery > broker > attempt",
        "request > gateway > attempt",
        "request > gateway > attempt (transient)",
        "request > shipping > courier > attempt",
    ];
    anyhow::ensure!(
        expected.iter().all(|path| paths.contains(&path.to_string())),
        "a span is missing"
    );
    Ok(())
}

fn path(span: &SpanData, all: &[SpanData]) -> String {
    let parent = all.iter().find(|it| it.span_context.span_id() == span.parent_span_id);
    let error = span.attributes.iter().find(|it| it.key.as_str() == "error.type");
    let above = parent.map(|parent| path(parent, all) + " > ").unwrap_or_default();
    format!(
        "{above}{}{}",
        span.name,
        error.map(|it| format!(" ({})", it.value)).unwrap_or_default()
    )
}

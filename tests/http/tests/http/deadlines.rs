use axum::{Router, routing::any};
use staunch::{
    Deadline, Policy,
    http::{ClientLayer, DeadlineLayer, Problem},
};

use crate::support::*;

const HOUR: std::time::Duration = ms(3_600_000);

async fn remaining() -> String {
    Deadline::current().remaining().unwrap().as_millis().to_string()
}

#[tokio::test]
async fn the_handler_gets_the_callers_time_capped_by_the_servers() {
    let url = serve(Router::new().route("/", any(remaining)).layer(DeadlineLayer::new(HOUR))).await;
    let left =
        async |response: reqwest::Response| ms(response.text().await.unwrap().parse().unwrap());
    for (name, value, most) in
        [("x-timeout-ms", "60000", ms(60_000)), ("grpc-timeout", "9H", HOUR), ("x", "", HOUR)]
    {
        let left = left(plain().get(&url).header(name, value).send().await.unwrap()).await;
        assert!((most / 2..=most).contains(&left), "{left:?}");
    }
    let sending = client(layer(quick().attempt_timeout(ms(60_000))).send_deadline());
    assert!(
        (ms(30_000)..=ms(60_000)).contains(&left(sending.get(&url).send().await.unwrap()).await)
    );

    for (value, status) in [("0", 504), ("1.5", 400)] {
        assert_eq!(
            plain().get(&url).header("x-timeout-ms", value).send().await.unwrap().status(),
            status
        );
    }
}

/// Counts when it is dropped.
struct Ended(Counter);

impl Drop for Ended {
    fn drop(&mut self) {
        self.0.bump();
    }
}

#[tokio::test]
async fn the_last_service_in_a_chain_stops_at_the_clients_deadline_unless_it_has_claimed_a_key() {
    for (key, deadline_outside) in [(None, true), (Some("k"), true), (Some("k"), false)] {
        let [begun, may_finish, finished, ended] = [(); 4].map(|()| Counter::default());
        let counters = [&begun, &may_finish, &finished, &ended].map(Counter::clone);
        let b = Router::new().fallback(async move || {
            let [begun, may_finish, finished, ended] = counters;
            let _ended = Ended(ended);
            begun.bump();
            may_finish.reaches(1).await;
            finished.bump();
        });
        let b = match deadline_outside {
            true => b.layer(keyed()).layer(DeadlineLayer::new(HOUR)),
            false => b.layer(DeadlineLayer::new(HOUR)).layer(keyed()),
        };
        // The proxy holds B's side of the connection open, so only the header can stop B.
        let b_port = serve(b).await.rsplit(':').next().unwrap().parse().unwrap();
        let proxy = std::sync::Arc::new(testkit::Proxy::start(b_port, 0).await);
        let (to_b, b_url) =
            (client(layer(quick()).send_deadline()), format!("http://127.0.0.1:{}", proxy.port()));
        let a = Router::new().fallback(async move || {
            let request = to_b.post(b_url).header("account", "a");
            let request =
                key.into_iter().fold(request, |it, key| it.header("idempotency-key", key));
            let response = request
                .send()
                .await
                .map_err(|error| Problem::from(unwrapped(&error).reason().unwrap()))?;
            Ok::<_, Problem>(response.status())
        });
        let a_url = serve(a.layer(DeadlineLayer::new(HOUR))).await;

        let to_a = client(ClientLayer::new(Policy::standard("a")).send_deadline());
        let silence = async {
            begun.reaches(1).await;
            proxy.silence_open_connections();
        };
        let (reply, ()) =
            tokio::join!(Deadline::after(ms(1000)).scope(to_a.post(a_url).send()), silence);
        assert!(reply.map_or(true, |response| response.status() == 504));
        if key.is_some() {
            // Only time can show that nothing stops it. Too short a wait could not fail the test.
            tokio::time::sleep(ms(500)).await;
            may_finish.bump();
        }
        ended.reaches(1).await;
        assert_eq!(finished.get(), usize::from(key.is_some()));
    }
}

//? for any other standard error, put `.classify(staunch::ByCauses)` before `.call` or on the layer

pub async fn call(policy: staunch::Policy) {
    let call = policy.idempotent();
    #[cfg(feature = "fixed")]
    let call = call.classify(staunch::ByCauses);
    _ = call.call(|| async { Err::<(), _>(std::fmt::Error) }).await;
}

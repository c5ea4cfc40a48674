//? for any other standard error, put `.classify(staunch::ByCauses)` before `.call` or on the layer
//? turn on staunch's feature `reqwest`, `sql`, `redis` or `tonic`

use staunch::{Policy, PolicyLayer};

async fn theirs() -> Result<(), std::fmt::Error> {
    Ok(())
}

#[cfg(not(feature = "fixed"))]
pub async fn call(policy: Policy) {
    _ = policy.limiter().call(theirs).await;
}

#[cfg(feature = "fixed")]
pub async fn call(policy: Policy) {
    _ = policy.classify(staunch::ByCauses).call(theirs).await;
    _ = policy.circuit().classify(staunch::ByCauses).call(theirs).await;
    _ = policy.limiter().classify(staunch::ByCauses).call(theirs).await;
    _ = PolicyLayer::new(policy).classify(staunch::ByCauses);
}

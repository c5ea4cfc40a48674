//? `anyhow::Error: StdErrorElseUseIntoAnyhowOrBoxed` is not satisfied

pub async fn call(policy: staunch::Policy) -> anyhow::Result<()> {
    let result = policy.call(|| async { anyhow::Ok(()) }).await;
    #[cfg(feature = "fixed")]
    let result = result.map_err(|error| error.into_anyhow());
    Ok(result?)
}

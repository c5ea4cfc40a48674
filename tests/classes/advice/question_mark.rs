//? `anyhow::Error` is not a standard error
//? put `.anyhow()` before `.await`

pub async fn call(policy: staunch::Policy) -> anyhow::Result<()> {
    let call = policy.call(|| async { anyhow::Ok(()) });
    #[cfg(feature = "fixed")]
    let call = call.anyhow();
    Ok(call.await?)
}

//! The filter as one Redis string, so that every process sees a key as soon as it is added.

use async_trait::async_trait;
use staunch_redis::{
    Script, Step,
    driver::{Cmd, FromRedisValue},
};
use staunch_store::lease::{Owner, Renewal};
use xxhash_rust::xxh3::xxh3_64;

use super::tier::RedisTier;
use crate::{
    StoreError, doubt,
    filter::{Filter, Write},
    shared::{Key, Urgency},
};

static FILTER: Script = Script::new(1, include_str!("filter.lua"));
/// Adding sets bits that exist already, so it may go on with memory full, as invalidation must.
static ADD: Script = Script::new(1, include_str!("filter.lua")).even_when_full();
static WRITES: Script = Script::new(1, include_str!("writes.lua")).even_when_full();

/// With the script's 7 probes, this lets 0.8% of absent keys through.
const BITS_PER_KEY: u64 = 10;
/// Keeps a step to about a millisecond.
const KEYS_PER_STEP: usize = 128;

/// Processes must agree on the hash, so it can never change.
fn hashes(keys: &[Key]) -> Vec<u8> {
    keys.iter().flat_map(|key| xxh3_64(key.as_bytes()).to_be_bytes()).collect()
}

impl RedisTier {
    fn operation(&self, name: &str) -> Step<'_> {
        self.redis.step(&FILTER).arg(&self.filter).arg(name)
    }

    fn note_write(&self, write: &Write, seconds: u64) -> Step<'_> {
        let member = [hashes(std::slice::from_ref(&write.key)), write.number.to_be_bytes().into()];
        self.redis.step(&WRITES).arg(&self.writes).arg(member.concat()).arg(seconds)
    }

    pub fn additions(&self, keys: &[Key]) -> Vec<Step<'_>> {
        let add = |keys| self.redis.step(&ADD).arg(&self.filter).arg("add").arg(hashes(keys));
        keys.chunks(KEYS_PER_STEP).map(add).collect()
    }
}

/// For a step that tidies up. Without it, what it removes runs out.
fn forget(step: Step<'_>) {
    if tokio::runtime::Handle::try_current().is_ok() {
        step.send_and_forget();
    }
}

/// Building is no reader's concern, so it has the handle's timeout and no breaker.
async fn patiently<T: FromRedisValue>(step: Step<'_>) -> Result<T, StoreError> {
    step.run().await.map_err(StoreError::from)
}

#[async_trait]
impl Filter for RedisTier {
    async fn begin(&self, builder: Owner, expected_keys: u32) -> Result<bool, StoreError> {
        let bits = u64::from(expected_keys) * BITS_PER_KEY + 1;
        if !patiently(self.operation("begin").arg(builder.to_string()).arg(bits)).await? {
            return Ok(false);
        }
        let writes: Vec<Vec<u8>> = self.redis.command(&Cmd::zrange(&self.writes, 0, -1)).await?;
        for writes in writes.chunks(KEYS_PER_STEP) {
            let hashes = Vec::from_iter(
                writes.iter().filter_map(|it| it.first_chunk::<8>()).flatten().copied(),
            );
            patiently::<()>(self.operation("add").arg(hashes)).await?;
        }
        Ok(true)
    }

    async fn keep_building(&self, builder: Owner) -> Renewal {
        match patiently(self.operation("renew").arg(builder.to_string())).await {
            Ok(true) => Renewal::Renewed,
            Ok(false) => Renewal::Refused,
            Err(_) => Renewal::Failed,
        }
    }

    fn stop_building(&self, builder: Owner) {
        forget(self.operation("stop").arg(builder.to_string()));
    }

    async fn begin_write(&self, write: &Write) {
        // If this fails, so does the invalidation that follows, which reports it.
        let _ = self
            .execute(Urgency::Guarded, 1, vec![self.note_write(write, doubt::LASTS.as_secs())])
            .await;
    }

    fn end_write(&self, write: &Write) {
        forget(self.note_write(write, 0));
    }

    async fn add(&self, keys: &[Key]) -> Result<(), StoreError> {
        for step in self.additions(keys) {
            patiently::<()>(step).await?;
        }
        Ok(())
    }

    async fn finish(&self, builder: Owner) -> Result<bool, StoreError> {
        patiently(self.operation("finish").arg(builder.to_string())).await
    }

    async fn discard(&self) -> Result<(), StoreError> {
        patiently(self.operation("discard")).await
    }

    async fn is_ready(&self) -> Result<bool, StoreError> {
        let answers: Option<Vec<bool>> = patiently(self.operation("check").arg("")).await?;
        Ok(answers.is_some())
    }

    async fn rules_out(&self, keys: &[Key]) -> Vec<bool> {
        let check = |keys| self.operation("check").arg(hashes(keys));
        let steps = keys.chunks(KEYS_PER_STEP).map(check).collect();
        let replies = self.run::<Option<Vec<bool>>>(Urgency::Guarded, keys.len(), steps).await;
        replies.into_iter().flatten().map_while(|reply| reply.ok()?).flatten().collect()
    }
}

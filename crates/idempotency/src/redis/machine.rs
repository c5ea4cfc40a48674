//! The states of business state machines.

use staunch_redis::{
    Script,
    driver::{Cmd, Value},
};

use super::{
    RedisStore,
    encoding::{FORMAT, millis},
};
use crate::{
    machine::{MachineStore, Move, REMEMBERED_MOVES, Shift},
    store::{StoreError, Token, async_trait},
};

static SHIFT: Script = Script::new(1, include_str!("position.lua"));

const POSITIONS: &str = "staunch:state:";

#[async_trait]
impl MachineStore for RedisStore {
    async fn shift(&self, key: &str, shift: &Shift<'_>) -> Result<Move, StoreError> {
        let ttl = shift.ttl.map(|ttl| millis(ttl).to_string()).unwrap_or_default();
        let call = self.redis.step(&SHIFT).wait_for_replicas(self.replicas);
        let call =
            call.arg([POSITIONS, key].concat()).arg(shift.to).arg(&shift.mover.0[..]).arg(ttl);
        let call = call.arg((REMEMBERED_MOVES - 1) * size_of::<Token>()).arg(shift.from);
        match call.run().await? {
            Value::Int(1) => Ok(Move::Applied),
            Value::Nil => Ok(Move::Refused { current: None }),
            Value::BulkString(state) if state == shift.to.as_bytes() => Ok(Move::AlreadyApplied),
            Value::BulkString(state) => {
                let state = String::from_utf8(state).map_err(|_| StoreError::Unreadable)?;
                Ok(Move::Refused { current: Some(state) })
            }
            _ => Err(StoreError::Unreadable),
        }
    }

    async fn state(&self, key: &str) -> Result<Option<String>, StoreError> {
        let get = Cmd::get([POSITIONS, key].concat());
        let state = |stored: Vec<u8>| {
            let (&[FORMAT, length], rest) = stored.split_first_chunk()? else { return None };
            String::from_utf8(rest.get(..length.into())?.to_vec()).ok()
        };
        let stored: Option<Vec<u8>> = self.redis.command(&get).await?;
        stored.map(|stored| state(stored).ok_or(StoreError::Unreadable)).transpose()
    }
}

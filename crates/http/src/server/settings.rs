//! What the clones of an `Idempotency-Key` layer share.

use std::{
    any::TypeId,
    sync::{Arc, atomic::AtomicBool},
};

use futures_util::future::BoxFuture;
use http::request::Parts;
use staunch_idempotency::{Doubt, Idempotency, Recovery};
use staunch_store::background::Daemon;

use super::stored::{Answer, Answers};

#[derive(Clone)]
pub(super) struct Settings {
    pub idempotency: Idempotency,
    pub caller: Arc<Caller>,
    pub codec: Answers,
    pub hook: Option<Arc<Hook>>,
    pub hook_type: Option<TypeId>,
    pub clashes: Arc<AtomicBool>,
    pub reconciler: Arc<Daemon>,
    pub required: bool,
    pub waits: bool,
    pub all_or_nothing: bool,
    pub reruns: bool,
    pub in_steps: bool,
    pub max_request_size: usize,
    pub max_response_size: usize,
}

type Hook = dyn Fn(Doubt) -> BoxFuture<'static, Recovery<Answer>> + Send + Sync;

type Caller = dyn Fn(&Parts) -> Option<String> + Send + Sync;

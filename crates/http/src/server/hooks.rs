//! Making sure that a hook gets only the doubts of its own layer's routes.
//!
//! A record does not say which route it was made for. So layers that share their records must share
//! their hook too.

use std::sync::{Arc, Weak, atomic::Ordering::Relaxed};

use parking_lot::Mutex;

use super::settings::Settings;

pub(super) const CLASH: &str = "two idempotency layers share one `Idempotency` but not one `recover` \
                                hook; give each an `Idempotency` with a name of its own";

static LAYERS: Mutex<Vec<Weak<Settings>>> = Mutex::new(Vec::new());

/// Notes a layer that is in use, and marks it and those that it clashes with.
pub(super) fn register(layer: &Arc<Settings>) {
    let mut layers = LAYERS.lock();
    layers.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(layer));
    for other in layers.iter().filter_map(Weak::upgrade) {
        if other.hook_type != layer.hook_type && other.idempotency.is_clone_of(&layer.idempotency) {
            [&other, layer].into_iter().for_each(|it| it.clashes.store(true, Relaxed));
        }
    }
    layers.push(Arc::downgrade(layer));
}

//! Idempotency beside the obvious implementations.

mod fingerprints;
mod obvious;
mod stores;

fn main() {
    stores::run();
    fingerprints::run();
}

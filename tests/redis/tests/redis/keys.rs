use std::collections::HashMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use staunch_redis::{driver::cluster_routing::Slot, key, key_parts};

#[test]
fn different_texts_never_share_a_key_and_only_the_tag_picks_the_slot() {
    const PIECES: [&str; 9] = [":", "{", "}", "%", "%3A", "%25", "a", "é", "\0"];
    let mut dice = StdRng::seed_from_u64(1);
    let mut texts = |least: usize| -> Vec<String> {
        (0..dice.random_range(least..3))
            .map(|_| {
                (0..dice.random_range(0..3)).map(|_| PIECES[dice.random_range(0..9)]).collect()
            })
            .collect()
    };
    let mut seen = HashMap::new();
    for _ in 0..50_000 {
        let parts = (texts(1), texts(0));
        let [tag, rest] =
            [&parts.0, &parts.1].map(|p| Vec::from_iter(p.iter().map(String::as_str)));
        let built = key("kind", &tag, &rest);
        assert_eq!(key_parts(&built).unwrap(), [&["kind"], &tag[..], &rest[..]].concat());
        assert_eq!(Slot::for_key(&built), Slot::for_key(key("other", &tag, &[])), "{built}");
        assert_eq!(*seen.entry(built).or_insert(parts.clone()), parts);
    }
}

#[test]
fn the_form_of_keys_is_pinned() {
    assert_eq!(key("k", &["a", ""], &["{%}:"]), "staunch:k:{a:%}:%7B%25%7D%3A");
    assert_eq!(key("k", &[], &["a"]), "staunch:k:a");
}

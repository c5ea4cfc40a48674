//! Redis keys made of users' text.

const RESERVED: [(char, &str); 4] = [(':', "%3A"), ('{', "%7B"), ('}', "%7D"), ('%', "%25")];
/// Stands for an empty part, because Cluster ignores an empty hash tag.
const EMPTY: &str = "%";

/// Builds `staunch:KIND:{TAG:…}:REST:…` from any text.
///
/// Different arguments never give the same key. Keys with equal `tag` parts share a Cluster slot,
/// and no text can choose the slot in another way: `%`, `:`, `{` and `}` are percent-encoded.
///
/// ```
/// use staunch::redis::key;
/// assert_eq!(key("order", &["eu", "a:{b}"], &["total"]), "staunch:order:{eu:a%3A%7Bb%7D}:total");
/// ```
pub fn key(kind: &str, tag: &[&str], rest: &[&str]) -> String {
    let parts: usize = tag.iter().chain(rest).map(|part| part.len() + 2).sum();
    let mut key = String::with_capacity(kind.len() + parts + 12);
    key.push_str("staunch:");
    push_part(&mut key, kind);
    for (index, part) in tag.iter().enumerate() {
        key.push_str(if index == 0 { ":{" } else { ":" });
        push_part(&mut key, part);
    }
    if !tag.is_empty() {
        key.push('}');
    }
    for part in rest {
        key.push(':');
        push_part(&mut key, part);
    }
    key
}

/// The texts that [`key`] was given, in order: the kind, the tag's parts, then the rest.
pub fn key_parts(key: &str) -> Option<Vec<String>> {
    let decode = |part: &str| match part.trim_matches(['{', '}']) {
        EMPTY => String::new(),
        // `%25` comes last in the list, so a decoded percent sign is never read again.
        part => RESERVED.iter().fold(part.to_owned(), |text, (plain, escape)| {
            text.replace(escape, plain.encode_utf8(&mut [0; 4]))
        }),
    };
    Some(key.strip_prefix("staunch:")?.split(':').map(decode).collect())
}

fn push_part(key: &mut String, part: &str) {
    if part.is_empty() {
        return key.push_str(EMPTY);
    }
    let mut copied = 0;
    for (at, byte) in part.bytes().enumerate() {
        if let Some((_, escape)) = RESERVED.iter().find(|(plain, _)| *plain as u8 == byte) {
            key.push_str(&part[copied..at]);
            key.push_str(escape);
            copied = at + 1;
        }
    }
    key.push_str(&part[copied..]);
}

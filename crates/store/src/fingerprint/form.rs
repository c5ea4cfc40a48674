//! The canonical form, which docs/stored-formats.md specifies. Stored records hold its hashes, so
//! no byte of it may ever change.

use super::KeyError;

/// As deep as serde_json reads. It also bounds how often sorting can move a byte.
pub(crate) const MAX_DEPTH: usize = 128;

/// A tree of the field names to leave out.
#[derive(Clone, Debug, Default)]
pub(super) struct Ignored {
    whole: bool,
    /// Each name is in canonical form, as the keys that it is compared with are.
    fields: Vec<(Vec<u8>, Ignored)>,
}

impl Ignored {
    pub(super) fn add<'a>(&mut self, path: impl IntoIterator<Item = &'a str>) {
        let mut node = self;
        for name in path {
            let mut key = Form::default();
            key.string(name);
            let known = node.fields.iter().position(|(field, _)| *field == key.out);
            let index = known.unwrap_or_else(|| {
                node.fields.push((key.out, Self::default()));
                node.fields.len() - 1
            });
            node = &mut node.fields[index].1;
        }
        node.whole = true;
    }

    pub(super) fn is_whole(&self) -> bool {
        self.whole
    }
}

/// Where one member of a map or set lies. A set's element is all key.
#[derive(Clone, Copy)]
pub(super) struct Member {
    start: usize,
    key_end: usize,
    end: usize,
}

/// A map or list that has been opened and not yet closed.
#[derive(Clone, Copy)]
pub(super) struct Open {
    start: usize,
    first_member: usize,
}

#[derive(Default)]
pub(super) struct Form {
    out: Vec<u8>,
    /// The members of every open map and set, innermost last.
    members: Vec<Member>,
    unsorted: Vec<u8>,
    depth: usize,
}

impl Form {
    pub(super) fn capacity(&self) -> usize {
        self.out.capacity()
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.out
    }

    #[inline]
    pub(super) fn position(&self) -> usize {
        self.out.len()
    }

    #[inline]
    pub(super) fn truncate(&mut self, position: usize) {
        self.out.truncate(position);
    }

    #[inline]
    pub(super) fn null(&mut self) {
        self.out.push(b'n');
    }

    #[inline]
    pub(super) fn boolean(&mut self, value: bool) {
        self.out.push(if value { b't' } else { b'f' });
    }

    #[inline]
    pub(super) fn integer(&mut self, value: impl itoa::Integer) {
        self.out.push(b'#');
        self.out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        self.out.push(b';');
    }

    /// Keeps every digit; only the spelling of the exponent's mark and sign is evened out.
    pub(super) fn number(&mut self, text: &[u8]) {
        self.out.push(b'#');
        self.out.extend(text.iter().filter(|&&byte| byte != b'+').map(u8::to_ascii_lowercase));
        self.out.push(b';');
    }

    #[inline]
    pub(super) fn header(&mut self, tag: u8, length: usize) {
        if length < 10 {
            self.out.extend_from_slice(&[tag, b'0' + length as u8, b':']);
        } else {
            self.out.push(tag);
            self.out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
            self.out.push(b':');
        }
    }

    #[inline]
    pub(super) fn string(&mut self, text: &str) {
        self.header(b's', text.len());
        self.out.extend_from_slice(text.as_bytes());
    }

    pub(super) fn binary(&mut self, bytes: &[u8]) {
        self.header(b'b', bytes.len());
        self.out.extend_from_slice(bytes);
    }

    #[inline]
    pub(super) fn open_map(&mut self) -> Result<Open, KeyError> {
        self.open(b'{')
    }

    #[inline]
    pub(super) fn open_list(&mut self) -> Result<Open, KeyError> {
        self.open(b'[')
    }

    #[inline]
    fn open(&mut self, bracket: u8) -> Result<Open, KeyError> {
        if self.depth == MAX_DEPTH {
            return Err(KeyError::TooDeep);
        }
        self.depth += 1;
        self.out.push(bracket);
        Ok(Open { start: self.out.len(), first_member: self.members.len() })
    }

    /// What is left out under the key that was written from `start` on.
    #[inline]
    pub(super) fn ignored_under<'a>(
        &self,
        start: usize,
        parent: Option<&'a Ignored>,
    ) -> Option<&'a Ignored> {
        let key = &self.out[start..];
        parent?.fields.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    /// Notes that a member to be sorted ends here.
    #[inline]
    pub(super) fn member(&mut self, start: usize, key_end: usize) {
        self.members.push(Member { start, key_end, end: self.out.len() });
    }

    pub(super) fn close_map(&mut self, open: Open) -> Result<(), KeyError> {
        // Readers disagree on which of two equal keys counts, so such a map has no one meaning.
        if self.close(open, b'}') { Ok(()) } else { Err(KeyError::DuplicateField) }
    }

    /// A set's elements were noted as members, and are sorted. A list's were not.
    pub(super) fn close_list(&mut self, open: Open) {
        self.close(open, b']');
    }

    /// Sorts the members, and says whether their keys all differ.
    fn close(&mut self, open: Open, bracket: u8) -> bool {
        let Self { out, unsorted, .. } = self;
        let members = &mut self.members[open.first_member..];
        let key = |member: &Member| &out[member.start..member.key_end];
        let mut distinct = true;
        if !members.is_sorted_by(|a, b| key(a) < key(b)) {
            members.sort_unstable_by(|a, b| key(a).cmp(key(b)));
            distinct = members.windows(2).all(|pair| key(&pair[0]) != key(&pair[1]));
            unsorted.clear();
            unsorted.extend_from_slice(&out[open.start..]);
            out.truncate(open.start);
            for member in members {
                out.extend_from_slice(
                    &unsorted[member.start - open.start..member.end - open.start],
                );
            }
        }
        self.members.truncate(open.first_member);
        self.out.push(bracket);
        self.depth -= 1;
        distinct
    }
}

//! The keys that are derived from `server.secret`.

use ring::hmac;

use super::Name;

/// Each use of the secret has a key of its own, so that one key tells nothing about another.
#[derive(Clone)]
pub struct SecretKeys {
    root: hmac::Key,
    labels: hmac::Key,
}

impl SecretKeys {
    pub fn new(secret: &[u8]) -> SecretKeys {
        let root = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let labels = hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&root, b"labels").as_ref());
        SecretKeys { root, labels }
    }

    /// Twelve hex digits that can be stored and shown in place of a value that may be a credential.
    pub fn keyed_hash(&self, value: &[u8]) -> Name {
        hex(&hmac::sign(&self.labels, value).as_ref()[..6])
    }

    /// Whether `text` looks like a result of [`Self::keyed_hash`].
    pub fn is_keyed_hash(text: &str) -> bool {
        text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// A name for the secret, by which nodes can check that they have the same one without
    /// revealing it.
    pub fn id(&self) -> Name {
        self.keyed_hash(b"the secret's id")
    }

    /// Key material for one `purpose`.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&self.root, purpose.as_bytes());
        tag.as_ref().first_chunk().copied().unwrap_or_default()
    }
}

pub fn hex(bytes: &[u8]) -> Name {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    nibbles.map(|nibble| char::from(DIGITS[usize::from(nibble)])).collect()
}

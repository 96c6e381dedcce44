use ring::hmac;

use super::Name;

/// What is derived from `server.secret`. Each use has a key of its own.
#[derive(Clone)]
pub struct Keys {
    root: hmac::Key,
    labels: hmac::Key,
}

impl Keys {
    pub fn new(secret: &[u8]) -> Keys {
        let root = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let labels = hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&root, b"labels").as_ref());
        Keys { root, labels }
    }

    /// A short keyed hash that stands for a value that may be a credential.
    pub fn conceal(&self, value: &[u8]) -> Name {
        hex(&hmac::sign(&self.labels, value).as_ref()[..6])
    }

    /// Whether `text` has the form of such a hash.
    pub fn could_conceal(text: &str) -> bool {
        text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// Tells one secret from another without giving it away.
    pub fn id(&self) -> Name {
        self.conceal(b"the secret's id")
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

//! The keys that are derived from `server.secret`.
//!
//! What is encrypted can move to a new secret. A hash cannot, since the value behind it is not kept. So
//! hashes go on under the keys of the first secret that was ever used, and those keys are stored,
//! encrypted under each later secret.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use smallvec::SmallVec;

use super::Name;

/// Each use of a secret has a key of its own, so that one key tells nothing about another. Clones
/// share their hash keys.
#[derive(Clone)]
pub struct SecretKeys {
    /// The first is for new data.
    secrets: Arc<[hmac::Key]>,
    hashes: Arc<ArcSwap<HashKeys>>,
}

struct HashKeys {
    /// The bytes of both keys.
    material: Vec<u8>,
    labels: hmac::Key,
    deferred: hmac::Key,
}

impl HashKeys {
    fn new(material: Vec<u8>) -> HashKeys {
        let (labels, deferred) = material.split_at(material.len() / 2);
        HashKeys { labels: key(labels), deferred: key(deferred), material }
    }

    fn of(secret: &hmac::Key) -> HashKeys {
        HashKeys::new([derive(secret, "labels"), derive(secret, "deferred names")].concat())
    }

    fn hash(&self, value: &[u8]) -> Name {
        hex(&hmac::sign(&self.labels, value).as_ref()[..6])
    }

    fn id(&self) -> Name {
        self.hash(b"the secret's id")
    }
}

impl SecretKeys {
    pub fn new(secret: &[u8]) -> SecretKeys {
        SecretKeys::of_list(secret, &[])
    }

    /// Until [`SecretKeys::restore`], hashes are under the last secret, which is taken for the oldest.
    pub fn of_list(first: &[u8], others: &[String]) -> SecretKeys {
        let secrets: Arc<[_]> =
            [first].into_iter().chain(others.iter().map(String::as_bytes)).map(key).collect();
        let hashes = Arc::new(ArcSwap::from_pointee(HashKeys::of(&secrets[others.len()])));
        SecretKeys { secrets, hashes }
    }

    /// Takes the hash keys that `stored` has under the last of these secrets that it knows.
    pub fn restore(&self, stored: &BTreeMap<String, String>) {
        let open = |secret| {
            let mut sealed = STANDARD.decode(stored.get(&entry_name(secret))?).ok()?;
            let (nonce, text) = sealed.split_first_chunk_mut()?;
            let nonce = Nonce::assume_unique_for_key(*nonce);
            Some(wrapping_key(secret)?.open_in_place(nonce, Aad::empty(), text).ok()?.to_vec())
        };
        if let Some(material) = self.secrets.iter().rev().find_map(open) {
            self.hashes.store(Arc::new(HashKeys::new(material)));
        }
    }

    /// The hash keys under each of the secrets, as entries for [`SecretKeys::restore`].
    pub fn to_store(&self) -> impl Iterator<Item = (String, String)> {
        let material = self.hashes.load().material.clone();
        self.secrets.iter().filter_map(move |secret| {
            // The nonce depends on the content, so that every node writes the same entry.
            let tag = hmac::sign(&key(&derive(secret, "hash keys' nonce")), &material);
            let (nonce, mut text) = (*tag.as_ref().first_chunk::<NONCE_LEN>()?, material.clone());
            wrapping_key(secret)?
                .seal_in_place_append_tag(
                    Nonce::assume_unique_for_key(nonce),
                    Aad::empty(),
                    &mut text,
                )
                .ok()?;
            Some((entry_name(secret), STANDARD.encode([&nonce[..], &text].concat())))
        })
    }

    /// Twelve hex digits that can be stored and shown in place of a value that may be a credential.
    pub fn keyed_hash(&self, value: &[u8]) -> Name {
        self.hashes.load().hash(value)
    }

    /// Whether `text` looks like a result of [`Self::keyed_hash`].
    pub fn is_keyed_hash(text: &str) -> bool {
        text.len() == 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    /// A hash for the names under which deferred calls and cached replies are found.
    pub fn name_hash(&self) -> hmac::Context {
        hmac::Context::with_key(&self.hashes.load().deferred)
    }

    /// A name for the hash keys, by which nodes can check that they have the same ones without
    /// revealing them.
    pub fn id(&self) -> Name {
        self.hashes.load().id()
    }

    /// A key for one `purpose` from each secret, in their order.
    pub fn derive(&self, purpose: &str) -> impl Iterator<Item = hmac::Key> {
        self.secrets.iter().map(move |secret| key(&derive(secret, purpose)))
    }
}

fn key(bytes: &[u8]) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, bytes)
}

fn derive(secret: &hmac::Key, purpose: &str) -> [u8; 32] {
    hmac::sign(secret, purpose.as_bytes()).as_ref().first_chunk().copied().unwrap_or_default()
}

fn wrapping_key(secret: &hmac::Key) -> Option<LessSafeKey> {
    UnboundKey::new(&CHACHA20_POLY1305, &derive(secret, "hash keys")).ok().map(LessSafeKey::new)
}

fn entry_name(secret: &hmac::Key) -> String {
    format!("secret {}", HashKeys::of(secret).id())
}

pub fn hex(bytes: &[u8]) -> Name {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    let pair = |byte: &u8| [byte >> 4, byte & 15].map(|nibble| DIGITS[usize::from(nibble)]);
    let pairs: SmallVec<[[u8; 2]; 32]> = bytes.iter().map(pair).collect();
    Name::from_utf8(pairs.as_flattened()).unwrap_or_default()
}

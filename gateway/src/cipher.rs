//! Encryption of deferred calls and of cached replies. The format is a nonce, then
//! ChaCha20-Poly1305 over the pieces, each after its length. Each part of each call or reply has a
//! key of its own.

use outpace_core::model::{Name, SecretKeys, hex};
use outpace_store::{StoreError, StoreResult};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

pub struct Cipher {
    /// One for each secret. The first seals.
    contents: Vec<hmac::Key>,
    keys: SecretKeys,
}

#[derive(Clone, Copy)]
pub enum Part {
    Id,
    Request,
    Reply,
    /// Which cached replies something is about.
    Url,
}

impl Cipher {
    pub fn for_deferred_calls(keys: &SecretKeys) -> Cipher {
        Cipher { contents: keys.derive("deferred contents").collect(), keys: keys.clone() }
    }

    pub fn for_cache(keys: &SecretKeys) -> Cipher {
        Cipher { contents: keys.derive("cache contents").collect(), keys: keys.clone() }
    }

    pub fn seal(&self, part: Part, reference: &str, pieces: &[&[u8]]) -> StoreResult<Vec<u8>> {
        let nonce = random::<NONCE_LEN>()?;
        let mut sealed = nonce.to_vec();
        for piece in pieces {
            sealed.extend((piece.len() as u32).to_be_bytes());
            sealed.extend_from_slice(piece);
        }
        let (nonce, text) = (Nonce::assume_unique_for_key(nonce), &mut sealed[NONCE_LEN..]);
        let key = self.contents.first().and_then(|secret| key(secret, part, reference));
        let tag =
            key.and_then(|key| key.seal_in_place_separate_tag(nonce, Aad::empty(), text).ok());
        let tag = tag.ok_or_else(|| StoreError("the data cannot be encrypted".into()))?;
        sealed.extend_from_slice(tag.as_ref());
        Ok(sealed)
    }

    /// `None` if it was changed, or sealed under another secret or as something else.
    pub fn open<'a, const N: usize>(
        &self,
        part: Part,
        reference: &str,
        sealed: &'a mut [u8],
    ) -> Option<[&'a [u8]; N]> {
        let (nonce, text) = sealed.split_first_chunk_mut()?;
        let open = |secret, text: &mut [u8]| {
            let nonce = Nonce::assume_unique_for_key(*nonce);
            Some(key(secret, part, reference)?.open_in_place(nonce, Aad::empty(), text).ok()?.len())
        };
        // A failed try overwrites the text, so each but the last works on a copy.
        let (last, others) = self.contents.split_last()?;
        let opened = others.iter().find_map(|secret| {
            let mut copy = text.to_vec();
            open(secret, &mut copy).inspect(|_| text.copy_from_slice(&copy))
        });
        let length = opened.or_else(|| open(last, text))?;
        let mut rest = &text[..length];
        let mut pieces = [&[][..]; N];
        for piece in &mut pieces {
            let (length, after) = rest.split_first_chunk()?;
            (*piece, rest) = after.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        }
        Some(pieces)
    }

    /// See [`SecretKeys::id`].
    pub fn secret_id(&self) -> Name {
        self.keys.id()
    }

    /// A keyed hash of 96 bits, in hex.
    pub fn hash<'a>(&self, pieces: impl IntoIterator<Item = &'a [u8]>) -> Name {
        let mut hash = self.keys.name_hash();
        for piece in pieces {
            hash.update(&(piece.len() as u32).to_be_bytes());
            hash.update(piece);
        }
        hex(&hash.sign().as_ref()[..12])
    }
}

fn key(secret: &hmac::Key, part: Part, reference: &str) -> Option<LessSafeKey> {
    let part = match part {
        Part::Id => "proof",
        Part::Request => "request",
        Part::Reply => "reply",
        Part::Url => "url",
    };
    let key = hmac::sign(secret, format!("{part} {reference}").as_bytes());
    UnboundKey::new(&CHACHA20_POLY1305, key.as_ref()).ok().map(LessSafeKey::new)
}

pub fn random<const N: usize>() -> StoreResult<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| StoreError("the system gives no random numbers".into()))
}

//! A request and a reply as they are stored.

use bytes::Bytes;

use super::seal::{Part, Seal};
use outpace_store::StoreError;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    /// `https://api.example` for a call by proxy, or for a call to a base URL the gateway's own.
    pub root: String,
    pub by_base_url: bool,
    /// The path and query under `root`.
    pub target: String,
    pub message: Message,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// As on the wire in HTTP/1.1, so that names keep their letter case.
    pub headers: Vec<u8>,
    pub body: Bytes,
}

impl Request {
    pub(super) fn seal(&self, seal: &Seal, reference: &str) -> Result<Vec<u8>, StoreError> {
        let Request { root, by_base_url, target, message: Message { headers, body } } = self;
        let way = [u8::from(*by_base_url)];
        seal.close(
            Part::Request,
            reference,
            &[root.as_bytes(), &way, target.as_bytes(), headers, body],
        )
    }

    pub(super) fn open(seal: &Seal, reference: &str, mut sealed: Vec<u8>) -> Option<Request> {
        let [root, way, target, headers, body] =
            seal.open(Part::Request, reference, &mut sealed)?;
        Some(Request {
            root: str::from_utf8(root).ok()?.into(),
            by_base_url: way == [1],
            target: str::from_utf8(target).ok()?.into(),
            message: Message { headers: headers.into(), body: Bytes::copy_from_slice(body) },
        })
    }
}

impl Message {
    pub(super) fn seal(&self, seal: &Seal, reference: &str) -> Result<Vec<u8>, StoreError> {
        seal.close(Part::Reply, reference, &[&self.headers, &self.body])
    }

    pub(super) fn open(seal: &Seal, reference: &str, mut sealed: Vec<u8>) -> Option<Message> {
        let [headers, body] = seal.open(Part::Reply, reference, &mut sealed)?;
        Some(Message { headers: headers.into(), body: Bytes::copy_from_slice(body) })
    }
}

//! A request and a reply as they are stored.

use bytes::Bytes;
use http::HeaderValue;
use outpace_store::StoreResult;
use pingora::http::RequestHeader;

use crate::cipher::{Cipher, Part};
use crate::proxy::CalledUrl;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub url: CalledUrl,
    pub message: Message,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// As on the wire in HTTP/1.1, so that names keep their letter case.
    pub headers: Vec<u8>,
    pub body: Bytes,
}

impl Request {
    /// Its target is [`CalledUrl::target`].
    pub fn head(&self, method: &str) -> pingora::Result<RequestHeader> {
        let mut head = RequestHeader::build(method, self.url.target.as_bytes(), None)?;
        for (name, value) in self.message.header_lines() {
            head.append_header(name, value)?;
        }
        Ok(head)
    }
    pub(super) fn seal(&self, cipher: &Cipher, reference: &str) -> StoreResult<Vec<u8>> {
        let (CalledUrl { root, by_base_url, target }, Message { headers, body }) =
            (&self.url, &self.message);
        let way = [u8::from(*by_base_url)];
        let pieces = [root.as_bytes(), &way, target.as_bytes(), headers, body];
        cipher.seal(Part::Request, reference, &pieces)
    }

    pub(super) fn open(cipher: &Cipher, reference: &str, mut sealed: Vec<u8>) -> Option<Request> {
        let [root, way, target, headers, body] =
            cipher.open(Part::Request, reference, &mut sealed)?;
        let (root, target) =
            (str::from_utf8(root).ok()?.into(), str::from_utf8(target).ok()?.into());
        Some(Request {
            url: CalledUrl { root, by_base_url: way == [1], target },
            message: Message { headers: headers.into(), body: Bytes::copy_from_slice(body) },
        })
    }
}

impl Message {
    /// Parses the headers, which Pingora's `header_to_h1_wire` wrote.
    pub fn header_lines(&self) -> impl Iterator<Item = (String, HeaderValue)> {
        self.headers.split(|byte| *byte == b'\n').filter_map(|line| {
            let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
            let value = HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?;
            Some((str::from_utf8(name).ok()?.to_owned(), value))
        })
    }

    pub(super) fn seal(&self, cipher: &Cipher, reference: &str) -> StoreResult<Vec<u8>> {
        cipher.seal(Part::Reply, reference, &[&self.headers, &self.body])
    }

    pub(super) fn open(cipher: &Cipher, reference: &str, mut sealed: Vec<u8>) -> Option<Message> {
        let [headers, body] = cipher.open(Part::Reply, reference, &mut sealed)?;
        Some(Message { headers: headers.into(), body: Bytes::copy_from_slice(body) })
    }
}

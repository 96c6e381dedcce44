//! Signs an attempt with AWS Signature Version 4.

use std::time::SystemTime;

use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode,
};
use aws_sigv4::sign::v4::SigningParams;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue};
use outpace_core::model::{AwsKeys, Name, Reason, Refusal, hex};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use pingora::http::RequestHeader;
use ring::digest::{Context, SHA256};

const CONTENT_HASH: &str = "x-amz-content-sha256";
pub const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What a signature says of the request's body.
pub struct BodyHash(Name);

/// S3 takes a body that is not signed, so an upload of any size can stream.
pub fn needs_body(keys: &AwsKeys) -> bool {
    !is_s3(keys)
}

impl BodyHash {
    /// `pieces` are the whole body, if [`needs_body`].
    pub fn of<'a>(
        keys: &AwsKeys,
        headers: &HeaderMap,
        pieces: impl Iterator<Item = &'a Bytes>,
    ) -> Result<BodyHash, Refusal> {
        let given = headers.get(CONTENT_HASH).and_then(|it| it.to_str().ok());
        if given.is_some_and(|it| it.starts_with("STREAMING-AWS4")) {
            let detail = "the body's chunks are signed with the caller's key; turn off the SDK's payload signing";
            return Err(Refusal::new(Reason::BadRequest, detail));
        }
        if is_s3(keys) {
            return Ok(BodyHash(given.unwrap_or("UNSIGNED-PAYLOAD").into()));
        }
        let mut hash = Context::new(&SHA256);
        pieces.for_each(|piece| hash.update(piece));
        Ok(BodyHash(hex(hash.finish().as_ref())))
    }
}

/// `head` must be in origin form, with its `Host`. `None` if it cannot be signed.
pub fn sign(
    head: &mut RequestHeader,
    keys: &AwsKeys,
    body: &BodyHash,
    now: SystemTime,
) -> Option<()> {
    let mut settings = SigningSettings::default();
    if is_s3(keys) {
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        head.set_raw_path(s3_spelling(str::from_utf8(head.raw_path()).ok()?).as_bytes()).ok()?;
    }
    // S3 and OpenSearch Serverless require the header.
    if head.remove_header(CONTENT_HASH).is_some() || is_s3(keys) || keys.service == "aoss" {
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
    }
    let (id, secret) = (&keys.access_key_id, &keys.secret_access_key);
    let identity = aws_credential_types::Credentials::new(
        id,
        secret,
        keys.session_token.clone(),
        None,
        "outpace",
    )
    .into();
    let params =
        SigningParams::builder().identity(&identity).region(&keys.region).name(&keys.service);
    let params = params.time(now).settings(settings).build().ok()?.into();

    // Other headers may still be changed on their way, and AWS does not need them signed.
    let is_signed = |name: &str| {
        ["host", "content-type", "content-md5"].contains(&name) || name.starts_with("x-amz")
    };
    let headers = head.headers.iter().filter(|(name, _)| is_signed(name.as_str()));
    let headers: Vec<_> = headers
        .map(|(name, value)| Some((name.as_str(), str::from_utf8(value.as_bytes()).ok()?)))
        .collect::<Option<_>>()?;
    let (host, target) =
        (head.headers.get("host")?.to_str().ok()?, str::from_utf8(head.raw_path()).ok()?);
    let body = SignableBody::Precomputed(body.0.to_string());
    let request = SignableRequest::new(
        head.method.as_str(),
        format!("https://{host}{target}"),
        headers.into_iter(),
        body,
    );
    let (instructions, _) =
        aws_sigv4::http_request::sign(request.ok()?, &params).ok()?.into_parts();
    for header in instructions.into_parts().0 {
        let mut value = HeaderValue::from_str(header.value()).ok()?;
        value.set_sensitive(header.sensitive());
        head.insert_header(header.name(), value).ok()?;
    }
    Some(())
}

fn is_s3(keys: &AwsKeys) -> bool {
    matches!(keys.service.as_str(), "s3" | "s3-object-lambda" | "s3-outposts")
}

/// S3 checks a signature against its own spelling of the path, whichever one was sent.
fn s3_spelling(target: &str) -> String {
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let spell = |segment| {
        percent_encode(&percent_decode_str(segment).collect::<Vec<_>>(), RESERVED).to_string()
    };
    path.split('/').map(spell).collect::<Vec<_>>().join("/") + query
}

//! One HTTP/1.1 exchange, for commands that talk to a running gateway.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::endpoint::Endpoint;
use crate::entry::crypto;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BODY: usize = 64 << 20;

/// Accepts a certificate that is itself trusted, under any name, or else checks it as usual. The policy's
/// certificate is seldom for the loopback address on which commands reach the gateway.
#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    usual: Arc<WebPkiServerVerifier>,
}

/// Sends `request` unchanged to `peer`.
pub async fn fetch(
    peer: &Endpoint,
    request: Request<Full<Bytes>>,
) -> anyhow::Result<Response<Bytes>> {
    let whole = async {
        let stream = TcpStream::connect(peer.authority()).await?;
        if !peer.has_tls {
            return exchange(stream, request).await;
        }
        let stream =
            connector(peer)?.connect(peer.bare_host().to_owned().try_into()?, stream).await;
        exchange(
            stream.context("TLS failed; SSL_CERT_FILE can name the certificate to trust")?,
            request,
        )
        .await
    };
    let reply = tokio::time::timeout(TIMEOUT, whole).await;
    reply.with_context(|| format!("no answer within {TIMEOUT:?}"))?
}

/// Reads the value of a `-H` flag.
pub fn parse_header(line: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':').context("write it as `Name: value`")?;
    Ok((name.trim().parse()?, value.trim().parse()?))
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> anyhow::Result<Response<Bytes>> {
    let (mut sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _driver = AbortOnDropHandle::new(tokio::spawn(driver));
    let (head, body) = sender
        .send_request(request)
        .await
        .context("if the port has TLS, start its address with https://")?
        .into_parts();
    let body = Limited::new(body, MAX_BODY).collect().await.map_err(anyhow::Error::from_boxed)?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

fn connector(peer: &Endpoint) -> anyhow::Result<TlsConnector> {
    let trusted = [rustls_native_certs::load_native_certs().certs, peer.chain.clone()].concat();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto()).build()?;
    let config =
        ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    let config =
        config.dangerous().with_custom_certificate_verifier(Arc::new(Verifier { trusted, usual }));
    Ok(Arc::new(config.with_no_client_auth()).into())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.trusted.iter().any(|known| known == leaf) {
            true => Ok(ServerCertVerified::assertion()),
            false => self.usual.verify_server_cert(leaf, others, name, ocsp, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

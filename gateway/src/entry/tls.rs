//! The certificate of the gateway's own ports.

use std::sync::Arc;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use outpace_core::policy::KeyPairFiles;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

pub struct PortTls {
    pub files: KeyPairFiles,
    current: Arc<CurrentKey>,
    acceptor: TlsAcceptor,
}

#[derive(Debug)]
struct CurrentKey(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for CurrentKey {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

impl PortTls {
    pub fn load(files: KeyPairFiles) -> anyhow::Result<PortTls> {
        let current = Arc::new(CurrentKey(ArcSwap::from_pointee(read(&files)?)));
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(current.clone());
        // A client that agreed on h2 would send its CONNECT on h2 too, which the gateway does not serve.
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(PortTls { files, current, acceptor: Arc::new(config).into() })
    }

    /// It follows each [`PortTls::reload`].
    pub fn acceptor(&self) -> TlsAcceptor {
        self.acceptor.clone()
    }

    /// Returns whether the certificate is another.
    pub fn reload(&self) -> anyhow::Result<bool> {
        let new = Arc::new(read(&self.files)?);
        Ok(self.current.0.swap(new.clone()).cert != new.cert)
    }
}

pub fn crypto() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "rustls prefers aws-lc, which this project does not build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The certificates in `server.tls.cert`, of which there is at least one.
pub fn port_chain(files: &KeyPairFiles) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let name = files.cert.display();
    let chain = CertificateDer::pem_file_iter(&files.cert).and_then(Iterator::collect);
    let chain: Vec<_> = chain.with_context(|| format!("cannot read server.tls.cert {name}"))?;
    ensure!(!chain.is_empty(), "server.tls.cert {name} holds no PEM certificate");
    Ok(chain)
}

fn read(files: &KeyPairFiles) -> anyhow::Result<CertifiedKey> {
    let (chain, name) = (port_chain(files)?, files.key.display());
    let key = PrivateKeyDer::from_pem_file(&files.key)
        .with_context(|| format!("cannot read server.tls.key {name}"))?;
    CertifiedKey::from_der(chain, key, &crypto()).with_context(|| {
        format!("server.tls.key {name} does not belong to {}", files.cert.display())
    })
}

//! The certificate authority that callers trust, and the leaves that it signs for providers' hosts.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use lru::LruCache;
use outpace_core::model::{Name, random_id};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::ServerSessionMemoryCache;
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use super::tls::crypto;

const DAY: Duration = Duration::from_secs(86_400);
const CA_DAYS: u32 = 3650;
const LEAF_DAYS: u32 = 30;
const MAX_LEAVES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_SESSIONS: usize = 1024;

pub struct Authority {
    /// What callers are to trust.
    pub certificate_pem: String,
    chain: Vec<CertificateDer<'static>>,
    issuer: Issuer<'static, KeyPair>,
    /// One key serves every leaf, and never leaves the process.
    leaf_key: KeyPair,
    crypto: Arc<CryptoProvider>,
    /// One cache for all leaves, so that its size does not grow with theirs.
    sessions: Arc<ServerSessionMemoryCache>,
    leaves: Mutex<LruCache<Name, (SystemTime, TlsAcceptor)>>,
}

impl Authority {
    /// A new CA's certificate and key, as PEM.
    pub fn generate() -> anyhow::Result<(String, String)> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        // Two CAs of one name in a trust store confuse some clients.
        let name = format!("Outpace CA {:08x}", random_id() as u32);
        let mut params = params(Vec::new(), &name, CA_DAYS)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
    }

    pub fn load(cert: &Path, key: &Path) -> anyhow::Result<Authority> {
        let (cert_name, key_name) = (cert.display(), key.display());
        let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect);
        let chain: Vec<_> =
            chain.with_context(|| format!("cannot read the CA certificate {cert_name}"))?;
        let first = chain.first().ok_or_else(|| anyhow!("{cert_name} holds no PEM certificate"))?;
        let secret = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read the CA key {key_name}"))?;
        let pair = KeyPair::try_from(&secret).with_context(|| {
            format!("the CA key {key_name} must be in PKCS#8 form; `openssl pkcs8 -topk8 -nocrypt` converts it")
        })?;
        let crypto = crypto();
        CertifiedKey::from_der(chain.clone(), secret, &crypto)
            .with_context(|| format!("the CA key {key_name} does not belong to {cert_name}"))?;
        let issuer = Issuer::from_ca_cert_der(first, pair)
            .with_context(|| format!("cannot use {cert_name} as a CA"))?;
        // The PEM is encoded again, since the file may hold the key as well.
        let blocks: Vec<_> =
            chain.iter().map(|cert| pem::Pem::new("CERTIFICATE", &cert[..])).collect();
        let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        Ok(Authority {
            certificate_pem: pem::encode_many_config(&blocks, unix),
            chain,
            issuer,
            leaf_key: KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?,
            crypto,
            sessions: ServerSessionMemoryCache::new(MAX_SESSIONS),
            leaves: Mutex::new(LruCache::sparse(MAX_LEAVES)),
        })
    }

    pub fn acceptor(&self, host: &Name) -> anyhow::Result<TlsAcceptor> {
        if let Some((made, acceptor)) = self.leaves.lock().get(host)
            && made.elapsed().is_ok_and(|age| age < DAY * (LEAF_DAYS / 2))
        {
            return Ok(acceptor.clone());
        }
        // The host is not the common name, which may have only 64 bytes. Clients read it from the
        // alternative name.
        let mut params = params(vec![host.to_string()], "Outpace", LEAF_DAYS)?;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let leaf = params.signed_by(&self.leaf_key, &self.issuer)?;
        let chain = [leaf.der().clone()].into_iter().chain(self.chain.iter().cloned()).collect();
        let mut config = ServerConfig::builder_with_provider(self.crypto.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::Pkcs8(self.leaf_key.serialize_der().into()))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        config.session_storage = self.sessions.clone();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        self.leaves.lock().put(host.clone(), (SystemTime::now(), acceptor.clone()));
        Ok(acceptor)
    }
}

fn params(hosts: Vec<String>, common_name: &str, days: u32) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // From yesterday, for callers whose clock is behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + DAY * days).into();
    params.serial_number = Some(random_id().max(1).into());
    Ok(params)
}

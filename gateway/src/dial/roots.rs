//! The root certificates by which upstream TLS is verified.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::NamedTempFile;

/// Writes the system's roots and those in `extra` to one file. Pingora takes extra roots only from
/// a file, and then uses them in place of the system's.
pub fn bundle(extra: Option<&Path>) -> anyhow::Result<NamedTempFile> {
    // Pingora panics on a certificate that it cannot use, so those are left out.
    let usable = |root: &CertificateDer<'_>| RootCertStore::empty().add(root.clone()).is_ok();
    let mut roots = rustls_native_certs::load_native_certs().certs;
    roots.retain(usable);
    if let Some(path) = extra {
        let name = || format!("server.upstream_ca {}", path.display());
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
        let added: Vec<_> = read.with_context(|| format!("cannot read {}", name()))?;
        ensure!(!added.is_empty(), "{} holds no PEM certificate", name());
        ensure!(added.iter().all(usable), "{} holds a damaged certificate", name());
        roots.extend(added);
    }
    if roots.is_empty() {
        tracing::warn!(
            "this system has no root certificates, so no HTTPS upstream can be verified"
        );
    }
    let mut bundle = NamedTempFile::new().context("cannot make a temporary file")?;
    let blocks: Vec<_> = roots.iter().map(|root| pem::Pem::new("CERTIFICATE", &root[..])).collect();
    bundle.write_all(pem::encode_many(&blocks).as_bytes()).context("cannot write the roots")?;
    Ok(bundle)
}

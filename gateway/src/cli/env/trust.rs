//! The files that make clients trust the gateway's CA as well as the system's roots.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use http::Request;
use outpace_core::model::hex;
use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::cli::endpoint::Endpoint;
use crate::cli::fetch::fetch;
use crate::cli::files::{PUBLIC, write_atomically};

/// A trust store holds no secret, but the format wants a password. Java reads it without one.
const JAVA_PASSWORD: &[u8] = b"changeit";

pub const WGETRC: &str = "outpace.wgetrc";

/// The absolute path of each file.
pub struct TrustFiles {
    pub bundle: String,
    pub java_store: String,
    pub wgetrc: String,
}

impl TrustFiles {
    /// `port_chain` has the certificates of the gateway's own ports, if they have TLS.
    pub fn write(
        ca_pem: &[u8],
        port_chain: &[CertificateDer<'static>],
        dir: Option<&Path>,
    ) -> anyhow::Result<TrustFiles> {
        let ca = certificates(ca_pem)?;
        let dir = match dir {
            Some(dir) => std::path::absolute(dir)?,
            None => cache_dir()?.join("outpace").join(&fingerprint(&ca[0])[..16]),
        };

        let mut roots = rustls_native_certs::load_native_certs().certs;
        roots.retain(|root| !ca.contains(root));
        if roots.is_empty() {
            eprintln!("warning: found no system roots, so the bundle trusts the gateway alone");
        }
        roots.extend(ca.into_iter().chain(port_chain.iter().cloned()));

        let bundle = save(&dir, "bundle.pem", pem_bundle(&roots).as_bytes())?;
        let java_store = save(&dir, "truststore.jks", &java_store(&roots)?)?;
        let wgetrc = save(&dir, WGETRC, format!("ca_certificate = {bundle}\n").as_bytes())?;
        Ok(TrustFiles { bundle, java_store, wgetrc })
    }
}

/// Fetches the CA from an admin port. Plain HTTP proves nothing about the sender, so this prints
/// the fingerprint for the user to check.
pub fn download(admin: &Endpoint) -> anyhow::Result<Vec<u8>> {
    let url = format!("{}://{}/ca.pem", admin.scheme(), admin.authority());
    let request =
        Request::get("/ca.pem").header("host", admin.authority()).body(Default::default())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let reply = runtime.block_on(fetch(admin, request));
    let reply = reply.with_context(|| format!("cannot fetch {url} (see --admin and --ca)"))?;
    ensure!(reply.status().is_success(), "no CA at {url}: it answered {}", reply.status());
    for certificate in certificates(reply.body())? {
        eprintln!("Trusting the CA from {url}, SHA-256 {}", fingerprint(&certificate));
    }
    Ok(reply.into_body().into())
}

/// Fails unless there is at least one certificate.
fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let found = found.context("the gateway's CA is not valid PEM")?;
    ensure!(!found.is_empty(), "the gateway's CA holds no PEM certificate");
    Ok(found)
}

fn fingerprint(certificate: &[u8]) -> String {
    hex(digest(&SHA256, certificate).as_ref()).into()
}

fn cache_dir() -> anyhow::Result<PathBuf> {
    let chosen = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let dir = chosen.filter(|dir| dir.is_absolute());
    let dir = dir.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    dir.context("there is no home folder for the trust bundles: give --dir")
}

fn pem_bundle(roots: &[CertificateDer]) -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let block = |root: &CertificateDer| pem::Pem::new("CERTIFICATE", root.to_vec());
    roots.iter().map(|root| pem::encode_config(&block(root), config)).collect()
}

fn java_store(roots: &[CertificateDer]) -> anyhow::Result<Vec<u8>> {
    let mut store = jks::KeyStore::new();
    for root in roots {
        let certificate = jks::Certificate { cert_type: "X.509".into(), content: root.to_vec() };
        let entry = jks::TrustedCertificateEntry { creation_time: SystemTime::now(), certificate };
        store.set_trusted_certificate_entry(&fingerprint(root), entry)?;
    }
    let mut bytes = Vec::new();
    store.store(&mut bytes, JAVA_PASSWORD)?;
    Ok(bytes)
}

/// Writes a file that running clients may be reading, and returns its path.
fn save(dir: &Path, name: &str, content: &[u8]) -> anyhow::Result<String> {
    let path = dir.join(name);
    let written = fs::create_dir_all(dir).and_then(|()| write_atomically(&path, content, PUBLIC));
    written.with_context(|| format!("cannot write {} (see --dir)", path.display()))?;
    path.to_str().map(str::to_owned).with_context(|| format!("{} is not UTF-8", path.display()))
}

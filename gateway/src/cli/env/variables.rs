//! Which variable each client reads.

use std::env;
use std::path::Path;

use anyhow::ensure;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::trust::{TrustFiles, WGETRC};
use crate::cli::endpoint::Endpoint;

/// Both cases are needed: curl, git and wget ignore some of the upper-case names, and other clients
/// prefer them. Without the last two, aiohttp opens WebSockets directly.
const PROXY: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "ws_proxy", "wss_proxy"];
const BYPASS: [&str; 2] = ["NO_PROXY", "no_proxy"];
const BUNDLE: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "HTTPLIB2_CA_CERTS",
    "NODE_EXTRA_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct ProxySettings {
    pub gateway: Endpoint,
    /// The caller's name and password.
    pub login: Option<(String, String)>,
    pub bypass: Vec<String>,
    /// `bypass` was given with `--no-proxy`, so hosts that Java bypasses now are not kept.
    pub replaces_bypass: bool,
    /// A provider is on this machine.
    pub local_provider: bool,
}

/// A name and its value.
type Variable = (&'static str, String);

pub fn all(proxy: &ProxySettings, trust: &TrustFiles) -> anyhow::Result<Vec<Variable>> {
    let mut variables = Vec::new();
    variables.extend(PROXY.map(|name| (name, proxy.url())));
    variables.extend(BYPASS.map(|name| (name, proxy.bypass.join(","))));
    variables.extend(BUNDLE.map(|name| (name, trust.bundle.clone())));
    variables.push(("NODE_USE_ENV_PROXY", "1".into()));
    variables.push(("JAVA_TOOL_OPTIONS", java_options(proxy, trust)?));
    if proxy.gateway.has_tls {
        variables.push(("GIT_PROXY_SSL_CAINFO", trust.bundle.clone()));
        eprintln!("note: Java, wget and gRPC cannot use an https:// proxy; give them base URLs");
        eprintln!(
            "note: unless the system trusts the gateway's certificate, curl needs --proxy-cacert {}",
            trust.bundle
        );
    }
    if proxy.login.is_some() {
        // Otherwise git sends its login only after a 407. The gateway sends no 407 if the policy
        // has no callers, where the name is only a label.
        variables.push(("GIT_HTTP_PROXY_AUTHMETHOD", "basic".into()));
    }
    if has_own_wgetrc() {
        eprintln!("note: for wget, add to your own wgetrc: ca_certificate = {}", trust.bundle);
    } else {
        variables.push(("WGETRC", trust.wgetrc.clone()));
    }
    Ok(variables)
}

impl ProxySettings {
    fn url(&self) -> String {
        let encode = |text| utf8_percent_encode(text, RESERVED);
        let login = self.login.as_ref();
        let login = login.map(|(name, password)| format!("{}:{}@", encode(name), encode(password)));
        format!(
            "{}://{}{}",
            self.gateway.scheme(),
            login.unwrap_or_default(),
            self.gateway.authority()
        )
    }
}

/// Java ignores the proxy variables, and needs system properties. Options that are already set are
/// kept. Ours come after them, and so take precedence.
fn java_options(proxy: &ProxySettings, trust: &TrustFiles) -> anyhow::Result<String> {
    let (host, port) = (proxy.gateway.bare_host(), proxy.gateway.port.to_string());
    let present = env::var("JAVA_TOOL_OPTIONS").unwrap_or_default();
    let mut bypass = if proxy.replaces_bypass { Vec::new() } else { java_bypass_in(&present) };
    for pattern in proxy.bypass.iter().flat_map(|host| java_patterns(host)) {
        if !bypass.contains(&pattern) {
            bypass.push(pattern);
        }
    }
    // Java adds this machine to every list of bypassed hosts except the empty one.
    let bypass = if proxy.local_provider { String::new() } else { bypass.join("|") };
    let mut properties = vec![
        ("http.proxyHost", host),
        ("http.proxyPort", &port),
        ("https.proxyHost", host),
        ("https.proxyPort", &port),
        ("http.nonProxyHosts", &bypass),
        ("javax.net.ssl.trustStore", &trust.java_store),
    ];
    if proxy.login.is_some() {
        properties.push(("jdk.http.auth.tunneling.disabledSchemes", ""));
    }
    let options =
        properties.iter().map(|(name, value)| Ok(format!("-D{name}={}", java_quote(value)?)));
    let ours = options.collect::<anyhow::Result<Vec<_>>>()?.join(" ");
    let present = present.replace(&ours, "");
    Ok(format!("{} {ours}", present.trim()).trim_start().to_owned())
}

/// The patterns of the last `http.nonProxyHosts` in `options`, which is the one that Java uses.
fn java_bypass_in(options: &str) -> Vec<String> {
    let Some((_, rest)) = options.rsplit_once("-Dhttp.nonProxyHosts=") else { return Vec::new() };
    let value = rest.split(char::is_whitespace).next().unwrap_or_default().replace(['"', '\''], "");
    value.split('|').filter(|pattern| !pattern.is_empty()).map(String::from).collect()
}

/// Translates a `NO_PROXY` entry for Java. In `NO_PROXY` a name covers its subdomains too, and Java
/// needs a second pattern for those.
fn java_patterns(host: &str) -> Vec<String> {
    let name = host.trim_start_matches(['*', '.']);
    match name.parse() {
        Ok(std::net::IpAddr::V6(_)) => vec![format!("[{name}]")],
        Err(_) if name.contains('.') && !name.contains('/') => {
            vec![name.into(), format!("*.{name}")]
        }
        _ => vec![host.into()],
    }
}

/// The JVM accepts single and double quotes, but no escapes.
fn java_quote(value: &str) -> anyhow::Result<String> {
    if !value.contains(|c: char| c.is_whitespace() || c == '"' || c == '\'') {
        return Ok(value.to_owned());
    }
    let quote = if value.contains('"') { '\'' } else { '"' };
    ensure!(!value.contains(quote), "Java cannot be given a value with both quotes: {value}");
    Ok(format!("{quote}{value}{quote}"))
}

/// wget reads only one user's file of settings, so setting `WGETRC` would hide the user's own.
fn has_own_wgetrc() -> bool {
    match env::var_os("WGETRC") {
        Some(file) => !Path::new(&file).ends_with(WGETRC),
        None => env::home_dir().is_some_and(|home| home.join(".wgetrc").exists()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bypassed_hosts_are_respelled_for_java() {
        assert_eq!(java_patterns(".corp.example"), ["corp.example", "*.corp.example"]);
        assert_eq!(java_patterns("::1"), ["[::1]"]);
        assert_eq!(java_patterns("127.0.0.1"), ["127.0.0.1"]);
        assert_eq!(java_patterns("localhost"), ["localhost"]);
    }
}

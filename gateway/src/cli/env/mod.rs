//! `outpace env`: the variables that send a shell's HTTP clients through the gateway.

mod trust;
mod variables;

use std::env;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use http::Uri;

use super::PolicyFile;
use crate::policy::Policy;
use trust::Trust;
use variables::Proxy;

const PROXY_PORT: u16 = 8080;
const ADMIN_PORT: u16 = 8081;
const THIS_MACHINE: &str = "localhost,127.0.0.1,::1";

#[derive(clap::Args)]
#[command(after_help = "Use it as: eval \"$(outpace env)\"")]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFile,
    /// A gateway elsewhere; no policy is read then
    #[arg(long, value_name = "HOST[:PORT]")]
    gateway: Option<String>,
    /// Its admin port, from which its CA is fetched [default: port 8081 of its host]
    #[arg(long, value_name = "HOST[:PORT]", requires = "gateway", conflicts_with = "ca")]
    admin: Option<String>,
    /// The gateway's CA certificate, if you have it as a file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The name under which calls are made
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// The caller's password; the variable keeps it out of the list of processes
    #[arg(long, env = "OUTPACE_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// Hosts to call directly [default: the present NO_PROXY, this machine and the gateway, less
    /// any that are a provider's]
    #[arg(long, value_name = "HOST,...")]
    no_proxy: Option<String>,
    /// Where to write the trust bundles [default: under ~/.cache/outpace]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Print a JSON object, not shell commands
    #[arg(long)]
    json: bool,
}

/// A host, with brackets if it is an IPv6 address, and a port.
struct Endpoint {
    host: String,
    port: u16,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (gateway, policy) = match &args.gateway {
        Some(text) => (Endpoint::parse(text, PROXY_PORT)?, None),
        None => {
            let policy = args.policy.load()?;
            (Endpoint::local(policy.server.listen)?, Some(policy))
        }
    };
    let policy = policy.as_ref();
    let login = args.login(policy)?;
    let trust = Trust::write(&args.ca_pem(&gateway, policy)?, args.dir.as_deref())?;
    let bypass = args.bypass(&gateway, policy);
    let local_provider = args.no_proxy.is_none()
        && THIS_MACHINE.split(',').any(|own| !bypass.iter().any(|host| host == own));
    let variables = variables::all(&Proxy { gateway, login, bypass, local_provider }, &trust)?;

    if args.json {
        println!("{:#}", serde_json::Value::from_iter(variables));
        return Ok(());
    }
    for (name, value) in variables {
        println!("export {name}={}", shlex::try_quote(&value)?);
    }
    Ok(())
}

impl Args {
    fn login(&self, policy: Option<&Policy>) -> anyhow::Result<Option<(String, String)>> {
        // Several clients drop a name that comes without a password.
        let password = self.password.as_deref().unwrap_or("none");
        let login = self.caller.as_deref().map(|name| (name, password));
        if let Some((name, _)) = login {
            ensure!(!name.is_empty() && !name.contains(':'), "{name:?} cannot be a caller's name");
        }
        if policy.is_some_and(|policy| policy.caller(login).is_none()) {
            match (&self.caller, &self.password) {
                (Some(name), Some(_)) => {
                    bail!("the policy has no caller {name:?} with that password")
                }
                _ => bail!(
                    "the policy has callers: give --caller, and OUTPACE_PASSWORD or --password"
                ),
            }
        }
        Ok(login.map(|(name, password)| (name.to_owned(), password.to_owned())))
    }

    fn ca_pem(&self, gateway: &Endpoint, policy: Option<&Policy>) -> anyhow::Result<Vec<u8>> {
        let server = policy.map(|policy| &policy.server);
        let given = self.ca.clone().or_else(|| Some(server?.ca.as_ref()?.cert.clone()));
        let file = match (given, server) {
            (Some(file), _) => file,
            (None, Some(server)) => {
                let file = server.state_dir.join("ca.pem");
                ensure!(
                    !matches!(file.try_exists(), Ok(false)),
                    "there is no CA at {} yet: `outpace run` makes it on its first start",
                    file.display()
                );
                file
            }
            (None, None) => {
                let admin =
                    Endpoint::parse(self.admin.as_ref().unwrap_or(&gateway.host), ADMIN_PORT)?;
                return trust::download(&admin.authority());
            }
        };
        std::fs::read(&file).with_context(|| format!("cannot read the CA at {}", file.display()))
    }

    /// The gateway refuses to reach this machine's other services, so clients must go round it.
    fn bypass(&self, gateway: &Endpoint, policy: Option<&Policy>) -> Vec<String> {
        let (list, policy) = match &self.no_proxy {
            Some(list) => (list.clone(), None),
            None => {
                let present =
                    ["no_proxy", "NO_PROXY"].map(|name| env::var(name).unwrap_or_default());
                (format!("{},{THIS_MACHINE},{}", present.join(","), gateway.bare_host()), policy)
            }
        };
        let mut hosts: Vec<String> = Vec::new();
        for host in list.split(',').map(str::trim).filter(|host| !host.is_empty()) {
            let is_provider = policy.is_some_and(|policy| policy.names_host(&host.to_lowercase()));
            if !is_provider && !hosts.iter().any(|listed| listed == host) {
                hosts.push(host.to_owned());
            }
        }
        hosts
    }
}

impl Endpoint {
    fn parse(text: &str, default_port: u16) -> anyhow::Result<Endpoint> {
        let endpoint = text.parse::<Uri>().ok().and_then(|uri| {
            let (authority, host) = (uri.authority()?.as_str(), uri.host()?);
            let port = match authority.strip_prefix(host)? {
                "" => default_port,
                _ => uri.port_u16()?,
            };
            let plain = uri.scheme_str().is_none_or(|scheme| scheme == "http");
            (plain && !host.is_empty() && matches!(uri.path(), "" | "/"))
                .then(|| Endpoint { host: host.to_owned(), port })
        });
        // The text is not repeated, since it may hold a password.
        endpoint.context("--gateway and --admin take HOST, HOST:PORT or http://HOST:PORT")
    }

    fn local(listen: SocketAddr) -> anyhow::Result<Endpoint> {
        ensure!(listen.port() != 0, "server.listen leaves the port open: give it with --gateway");
        let host = match listen {
            SocketAddr::V4(v4) if v4.ip().is_unspecified() => Ipv4Addr::LOCALHOST.to_string(),
            SocketAddr::V6(v6) if v6.ip().is_unspecified() => format!("[{}]", Ipv6Addr::LOCALHOST),
            SocketAddr::V4(v4) => v4.ip().to_string(),
            SocketAddr::V6(v6) => format!("[{}]", v6.ip()),
        };
        Ok(Endpoint { host, port: listen.port() })
    }

    fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_an_endpoint_as_people_type_it() {
        let read = |text| Endpoint::parse(text, 8080).ok().map(|endpoint| endpoint.authority());
        for text in ["gateway", "gateway:8080", "http://gateway", "HTTP://gateway:8080/"] {
            assert_eq!(read(text).as_deref(), Some("gateway:8080"), "{text}");
        }
        assert_eq!(read("[::1]:9").as_deref(), Some("[::1]:9"));
        for text in
            ["", ":80", "a b", "gateway:99999", "https://gateway", "http://a:b@c", "http://a/b"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }

    #[test]
    fn a_gateway_on_every_address_is_reached_on_loopback() {
        let local = |text: &str| Endpoint::local(text.parse().unwrap()).unwrap().authority();
        assert_eq!(local("0.0.0.0:80"), "127.0.0.1:80");
        assert_eq!(local("[::]:80"), "[::1]:80");
        assert_eq!(local("10.0.0.1:80"), "10.0.0.1:80");
    }
}

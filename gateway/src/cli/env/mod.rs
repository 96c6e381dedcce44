//! `outpace env`: the variables that send a shell's HTTP clients through the gateway.

mod trust;
mod variables;

use std::env;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use outpace_core::policy::{self, Policy};

use super::endpoint::{ADMIN_PORT, Endpoint};
use super::output::{print, print_json};
use super::policy_file::PolicyFile;
use trust::TrustFiles;
use variables::ProxySettings;

const PROXY_PORT: u16 = 8080;
const THIS_MACHINE: &str = "localhost,127.0.0.1,::1";
/// Where cloud SDKs fetch their credentials. The gateway refuses these as private, and if it did
/// not, they would answer for the gateway's machine and not the caller's.
///
/// Each is one name or one address, with IPv6 written without brackets. Many clients cannot read a
/// range, and some fail on a bracket.
const CLOUD_METADATA: [&str; 11] = [
    "169.254.169.254", // AWS, Google Cloud, Azure, Oracle Cloud and most others
    "fd00:ec2::254",   // AWS
    "169.254.170.2",   // AWS ECS
    "169.254.170.23",  // AWS EKS Pod Identity
    "fd00:ec2::23",
    "metadata.google.internal", // Google Cloud
    "metadata.goog",
    "fd20:ce::254",
    "168.63.129.16",      // Azure's WireServer
    "100.100.100.200",    // Alibaba Cloud
    "fd00:c1::a9fe:a9fe", // Oracle Cloud
];
/// How long to wait for the CA's file. A script may run this command just after it has started the
/// gateway, which makes its CA on its first start.
const CA_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
#[command(after_help = "Use it as: eval \"$(outpace env)\"")]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFile,
    /// The address of a gateway on another machine. With this, no policy is read
    #[arg(long, value_name = "[https://]HOST[:PORT]")]
    gateway: Option<String>,
    /// That gateway's admin port, from which its CA is fetched [default: port 8081 of its host]
    #[arg(long, value_name = "[https://]HOST[:PORT]", requires = "gateway", conflicts_with = "ca")]
    admin: Option<String>,
    /// The gateway's CA certificate, if you have it as a file
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The name under which calls are made
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// The caller's password. Prefer the variable, since other users can see a flag
    #[arg(long, env = "OUTPACE_PASSWORD", hide_env_values = true)]
    password: Option<String>,
    /// Hosts to call directly [default: the present NO_PROXY, this machine, the gateway and cloud
    /// metadata services, less any that are a provider's]
    #[arg(long, value_name = "HOST,...")]
    no_proxy: Option<String>,
    /// Where to write the trust bundles [default: under ~/.cache/outpace]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Print a JSON object, not shell commands
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (gateway, policy, unset) = match &args.gateway {
        Some(text) => (Endpoint::parse(text, PROXY_PORT)?, None, Vec::new()),
        None => {
            let (policy, unset) = policy::load_without_secrets(args.policy.path())?;
            let gateway = Endpoint::of(&policy.server, policy.server.listen);
            let gateway = gateway.context("give server.listen's port with --gateway")?;
            (gateway.with_certified_host(&policy.server.names)?, Some(policy), unset)
        }
    };
    let policy = policy.as_ref();
    // The password cannot be checked if the policy takes it from a variable that is not set here.
    let key = args.caller.as_ref().map(|name| format!("callers.{name}.password"));
    let unchecked = args.password.is_some() && key.is_some_and(|key| unset.contains(&key));
    let login = args.login(policy.filter(|_| !unchecked))?;
    let trust =
        TrustFiles::write(&args.ca_pem(&gateway, policy)?, &gateway.chain, args.dir.as_deref())?;
    let bypass = args.bypass(&gateway, policy);
    let local_provider = args.no_proxy.is_none()
        && THIS_MACHINE.split(',').any(|own| !bypass.iter().any(|host| host == own));
    let replaces_bypass = args.no_proxy.is_some();
    let proxy = ProxySettings { gateway, login, bypass, replaces_bypass, local_provider };
    let variables = variables::all(&proxy, &trust)?;

    if args.json {
        return print_json(&serde_json::Value::from_iter(variables));
    }
    for (name, value) in variables {
        print(format!("export {name}={}\n", shlex::try_quote(&value)?))?;
    }
    Ok(())
}

impl Args {
    fn login(&self, policy: Option<&Policy>) -> anyhow::Result<Option<(String, String)>> {
        // Several clients ignore a user name that has no password, so give a dummy one.
        let password = self.password.as_deref().unwrap_or("none");
        let login = self.caller.as_deref().map(|name| (name, password));
        if let Some((name, _)) = login {
            ensure!(!name.is_empty() && !name.contains(':'), "{name:?} cannot be a caller's name");
        }
        if policy.is_some_and(|policy| policy.caller(login).is_none()) {
            if let (Some(name), Some(_)) = (&self.caller, &self.password) {
                bail!("the policy has no caller {name:?} with that password");
            }
            bail!("the policy has callers: give --caller, and OUTPACE_PASSWORD or --password");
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
                let began = Instant::now();
                while matches!(file.try_exists(), Ok(false)) {
                    ensure!(
                        began.elapsed() < CA_TIMEOUT,
                        "there is no CA at {} yet: `outpace run` makes it on its first start",
                        file.display()
                    );
                    std::thread::sleep(CA_TIMEOUT / 100);
                }
                file
            }
            (None, None) => {
                let own = format!("{}://{}", gateway.scheme(), gateway.host);
                return trust::download(&Endpoint::parse(
                    self.admin.as_ref().unwrap_or(&own),
                    ADMIN_PORT,
                )?);
            }
        };
        std::fs::read(&file).with_context(|| format!("cannot read the CA at {}", file.display()))
    }

    /// The hosts for `NO_PROXY`. They include this machine, since the gateway refuses to connect to
    /// its other services.
    fn bypass(&self, gateway: &Endpoint, policy: Option<&Policy>) -> Vec<String> {
        let (list, policy) = match &self.no_proxy {
            Some(list) => (list.clone(), None),
            None => {
                let present =
                    ["no_proxy", "NO_PROXY"].map(|name| env::var(name).unwrap_or_default());
                let (present, metadata) = (present.join(","), CLOUD_METADATA.join(","));
                (format!("{present},{THIS_MACHINE},{},{metadata}", gateway.bare_host()), policy)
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

//! Why a destination was not reached, as its caller is told.

use std::error::Error;
use std::fmt::Display;
use std::io;

use pingora::ErrorType;

use outpace_core::model::{Origin, Reason, Refusal};

pub struct Fault {
    reason: Reason,
    cause: String,
}

impl Fault {
    pub fn new(reason: Reason, cause: impl Display) -> Fault {
        Fault { reason, cause: cause.to_string() }
    }

    /// A lack of descriptors is the gateway's own, and must not read as the provider's.
    pub fn caused(reason: Reason, cause: &(dyn Error + 'static)) -> Fault {
        let code = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
        let ours = matches!(code, Some(libc::EMFILE | libc::ENFILE));
        Fault::new(if ours { Reason::Overloaded } else { reason }, cause)
    }

    /// Only its status is told: its own words can quote our password.
    pub fn of_proxy(status: u16) -> Fault {
        match status {
            403 => Fault::new(Reason::Denied, "the proxy forbids it (403)"),
            407 => Fault::new(
                Reason::UpstreamProxy,
                "the proxy wants another name or password in server.upstream_proxy (407)",
            ),
            _ => Fault::new(Reason::UpstreamProxy, format!("the proxy answered {status}")),
        }
    }

    /// Whether another address of the same name might do better.
    pub fn is_of_one_address(&self) -> bool {
        matches!(self.reason, Reason::ConnectFailed | Reason::ConnectTimeout)
    }

    pub fn refusal(self, origin: &Origin, proxied: bool) -> Refusal {
        let way = if proxied { " through the upstream proxy" } else { "" };
        let detail = format!("cannot reach {}{way}: {}", origin.host_and_port(), self.cause);
        Refusal::new(self.reason, detail)
    }
}

impl From<Box<pingora::Error>> for Fault {
    fn from(error: Box<pingora::Error>) -> Fault {
        let reason = match error.etype() {
            ErrorType::HTTPStatus(status) => return Fault::of_proxy(*status),
            ErrorType::ConnectProxyFailure => {
                return Fault::new(Reason::UpstreamProxy, "the proxy gave no valid reply");
            }
            ErrorType::ConnectTimedout | ErrorType::TLSHandshakeTimedout => Reason::ConnectTimeout,
            ErrorType::InvalidCert | ErrorType::TLSHandshakeFailure => {
                return Fault::new(Reason::UpstreamTls, tls_cause(&error));
            }
            _ => Reason::ConnectFailed,
        };
        Fault::caused(reason, error.root_cause())
    }
}

/// Pingora keeps rustls's words only as text, and gives our own address as the root cause.
fn tls_cause(error: &pingora::Error) -> String {
    let context = error.context.as_ref().map_or("", |context| context.as_str());
    let cause = context.rsplit_once("cause: ").map_or(context, |(_, cause)| cause);
    format!("TLS failed: {}", cause.split_once(", SNI: ").map_or(cause, |(cause, _)| cause))
}

//! Why a destination was not reached, as its caller is told.

use std::error::Error;
use std::fmt::Display;
use std::io;

use outpace_core::model::{Origin, Reason, Refusal};
use pingora::ErrorType;

pub struct DialError {
    reason: Reason,
    cause: String,
}

impl DialError {
    pub fn new(reason: Reason, cause: impl Display) -> DialError {
        DialError { reason, cause: cause.to_string() }
    }

    /// Running out of file descriptors is reported as the gateway's overload, whatever `reason` is,
    /// so that the provider is not blamed.
    pub fn from_cause(reason: Reason, cause: &(dyn Error + 'static)) -> DialError {
        let code = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
        let ours = matches!(code, Some(libc::EMFILE | libc::ENFILE));
        DialError::new(if ours { Reason::Overloaded } else { reason }, cause)
    }

    /// The upstream proxy refused. The caller gets only the status, since the proxy's text may
    /// quote the gateway's password.
    pub fn from_proxy_status(status: u16) -> DialError {
        let cause = match status {
            403 => return DialError::new(Reason::Denied, "the proxy forbids it (403)"),
            407 => "the proxy wants another name or password in server.upstream_proxy (407)".into(),
            _ => format!("the proxy answered {status}"),
        };
        DialError::new(Reason::UpstreamProxy, cause)
    }

    /// Whether another address of the same name might do better.
    pub fn is_specific_to_address(&self) -> bool {
        matches!(self.reason, Reason::ConnectFailed | Reason::ConnectTimeout)
    }

    pub fn refusal(self, origin: &Origin, proxied: bool) -> Refusal {
        let way = if proxied { " through the upstream proxy" } else { "" };
        let detail = format!("cannot reach {}{way}: {}", origin.host_and_port(), self.cause);
        Refusal::new(self.reason, detail)
    }
}

impl From<Box<pingora::Error>> for DialError {
    fn from(error: Box<pingora::Error>) -> DialError {
        let reason = match error.etype() {
            ErrorType::HTTPStatus(status) => return DialError::from_proxy_status(*status),
            ErrorType::ConnectProxyFailure => {
                return DialError::new(Reason::UpstreamProxy, "the proxy gave no valid reply");
            }
            ErrorType::ConnectTimedout | ErrorType::TLSHandshakeTimedout => Reason::ConnectTimeout,
            ErrorType::InvalidCert | ErrorType::TLSHandshakeFailure => {
                return DialError::new(Reason::UpstreamTls, tls_cause(&error));
            }
            _ => Reason::ConnectFailed,
        };
        DialError::from_cause(reason, error.root_cause())
    }
}

/// Cuts rustls's message out of Pingora's error. Pingora keeps it only as text, and its root cause
/// is just the gateway's own address.
fn tls_cause(error: &pingora::Error) -> String {
    let context = error.context.as_ref().map_or("", |context| context.as_str());
    let cause = context.rsplit_once("cause: ").map_or(context, |(_, cause)| cause);
    format!("TLS failed: {}", cause.split_once(", SNI: ").map_or(cause, |(cause, _)| cause))
}

use outpace_admission::{AdmitError, DetailedRefusal};
use outpace_core::model::{Reason, Refusal};

/// Why a call did not end in a whole reply.
pub enum Failure {
    Refused(Box<DetailedRefusal>),
    /// The policy changed while the call waited, or another process took over. It must be routed again.
    Replan,
    CallerLeft,
    /// The caller left when it had every event of a stream, and only the end of the body was to come.
    CallerHasAll,
    /// The reply broke off after its head was passed on.
    Truncated,
}

impl Failure {
    pub fn refused(reason: Reason, detail: impl Into<String>) -> Failure {
        Refusal::new(reason, detail).into()
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Refused(Box::new(refusal.into()))
    }
}

impl From<AdmitError> for Failure {
    fn from(error: AdmitError) -> Failure {
        match error {
            AdmitError::Refused(refused) => Failure::Refused(refused),
            AdmitError::Replan => Failure::Replan,
        }
    }
}

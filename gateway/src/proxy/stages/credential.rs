//! A call's credential, in the stages that touch it.

use std::time::{Duration, SystemTime};

use http::StatusCode;
use outpace_core::model::{CallCredential, CredentialForm, Reason, Refusal};
use pingora::http::RequestHeader;

use super::plan::Planned;
use super::settle::Settled;
use crate::proxy::credentials::{self, IssuerClient, Token, TokenRequest};

impl Planned {
    pub fn credential(&self) -> Option<&CallCredential> {
        self.call()?.credential.as_ref()
    }

    /// The token for one attempt. `None` if the call's credential, if it has one, is not a token.
    ///
    /// It waits for up to half of `timeout.connect`. The limits count on an admitted call being sent
    /// within that timeout, and the rest of it is for connecting.
    pub(super) async fn token(&self) -> Result<Option<Token>, Refusal> {
        let timeout = self.call().map(|call| call.provider.connect_timeout).unwrap_or_default();
        self.token_within(timeout / 2).await
    }

    async fn token_within(&self, max_wait: Duration) -> Result<Option<Token>, Refusal> {
        let is_token =
            |it: &&CallCredential| matches!(it.credential.form, CredentialForm::Token(_));
        let Some((call, credential)) = self.call().zip(self.credential().filter(is_token)) else {
            return Ok(None);
        };
        let (gateway, timeout) = (&self.routed.gateway, call.provider.connect_timeout);
        let fetch = || {
            let (gateway, policy, credential) =
                (gateway.clone(), self.routed.policy.clone(), credential.clone());
            async move {
                IssuerClient { dialer: &gateway.dialer, server: &policy.server, timeout }
                    .fetch(&credential)
                    .await
            }
        };
        let (provider, clock) = (&call.provider.name, &gateway.clock);
        gateway
            .tokens
            .get(TokenRequest { provider, credential, clock, max_wait, fetch })
            .await
            .map(Some)
    }

    /// `head` is one attempt's own copy, still in origin form.
    pub(super) fn add_credential(
        &self,
        head: &mut RequestHeader,
        token: Option<&Token>,
    ) -> Result<(), Refusal> {
        let Some(CallCredential { credential, .. }) = self.credential() else { return Ok(()) };
        let added = match &credential.form {
            CredentialForm::Fixed(value) => credentials::add(head, &credential.place, value).ok(),
            CredentialForm::Token(_) => {
                token.and_then(|it| credentials::add(head, &credential.place, &it.value).ok())
            }
            CredentialForm::AwsSigV4(keys) => self
                .body_hash
                .as_ref()
                .and_then(|body| credentials::sign(head, keys, body, SystemTime::now())),
        };
        added.ok_or_else(|| {
            Refusal::new(
                Reason::BadRequest,
                "the credential cannot be added to this URL or these headers",
            )
        })
    }
}

impl Settled<'_> {
    /// After a 401, has the attempt's token fetched anew. With `would_repeat`, waits for that, and
    /// returns whether there is another token to send the call with.
    pub async fn replace_rejected_token(&self, would_repeat: bool) -> bool {
        let (planned, is_rejected) =
            (self.sent.planned, self.head().status == StatusCode::UNAUTHORIZED);
        let Some((used, credential)) =
            self.sent.token.as_ref().filter(|_| is_rejected).zip(planned.credential())
        else {
            return false;
        };
        let gateway = &planned.routed.gateway;
        gateway.tokens.reject(credential, &used.value, gateway.clock.now());
        if !would_repeat || planned.call().is_some_and(|call| call.provider.is_watched()) {
            let _ = Box::pin(planned.token_within(Duration::ZERO)).await;
            return false;
        }
        Box::pin(planned.token())
            .await
            .is_ok_and(|new| new.is_some_and(|new| new.value != used.value))
    }
}

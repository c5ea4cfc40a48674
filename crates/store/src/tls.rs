//! TLS that neither needs a provider to be installed for the process, nor installs one.

use std::{fmt, io, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use staunch_core::BoxError;
use tokio::io::{AsyncRead, AsyncWrite};

/// A connection, with TLS or without.
pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for S {}

/// Whose signature on the server's certificate is trusted.
#[derive(Clone, Debug)]
pub enum Roots {
    /// The operating system's authorities.
    System,
    /// Mozilla's list, as built into the program.
    BuiltIn,
    /// The certificates in this PEM text.
    Pem(Vec<u8>),
}

/// How much of the server's certificate is checked. Postgres's `sslmode` has all three.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    /// The connection is encrypted, but may lead to anyone.
    Nothing,
    /// That a trusted authority signed it.
    Authority,
    /// Also that it names the host.
    AuthorityAndName,
}

/// A client's certificate and key, as PEM text.
#[derive(Clone)]
pub struct Identity {
    /// The certificate, and any that it depends on.
    pub certificate: Vec<u8>,
    /// Its private key.
    pub key: Vec<u8>,
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

/// Starts TLS on connections. It uses the program's provider if one is installed.
#[derive(Clone, Debug)]
pub struct Connector(Arc<ClientConfig>);

impl Connector {
    /// # Errors
    /// A certificate or a key cannot be read.
    pub fn new(roots: &Roots, check: Check, identity: Option<&Identity>) -> Result<Self, BoxError> {
        let own = || Arc::new(crypto::aws_lc_rs::default_provider());
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(own);
        let algorithms = provider.signature_verification_algorithms;
        let config =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let lenient = |roots| Arc::new(AnyName { roots, algorithms });
        let config = match check {
            Check::AuthorityAndName => config.with_root_certificates(roots.load()?),
            Check::Authority => {
                config.dangerous().with_custom_certificate_verifier(lenient(Some(roots.load()?)))
            }
            Check::Nothing => config.dangerous().with_custom_certificate_verifier(lenient(None)),
        };
        Ok(Self(Arc::new(match identity {
            Some(Identity { certificate, key }) => {
                // The parser's own message may quote a line of the key.
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| "the client's key is not PEM")?;
                config.with_client_auth_cert(certificates(certificate)?, key)?
            }
            None => config.with_no_client_auth(),
        })))
    }

    /// Makes the handshake with `host` on `stream`.
    ///
    /// # Errors
    /// The handshake failed, or the certificate was refused.
    pub async fn secure(
        &self,
        host: &str,
        stream: impl Stream + 'static,
    ) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        Ok(Box::new(tokio_rustls::TlsConnector::from(self.0.clone()).connect(name, stream).await?))
    }
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, BoxError> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    Ok(all.ok().filter(|all| !all.is_empty()).ok_or("a certificate is not PEM")?)
}

impl Roots {
    fn load(&self) -> Result<RootCertStore, BoxError> {
        let mut store = RootCertStore::empty();
        match self {
            Self::System => {
                _ = store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs)
            }
            Self::BuiltIn => store.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
            Self::Pem(pem) => certificates(pem)?.into_iter().try_for_each(|it| store.add(it))?,
        }
        Ok(store)
    }
}

/// Takes a certificate for any host, and with no roots, from any authority.
#[derive(Debug)]
struct AnyName {
    roots: Option<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            verify_server_cert_signed_by_trust_anchor(
                &own.try_into()?,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

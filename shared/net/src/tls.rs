//! The TLS configuration of lanes: libp2p's self-signed certificates, with AES-GCM. libp2p prefers
//! ChaCha20, which is several times slower on CPUs with AES instructions.

use std::io;
use std::sync::Arc;

use libp2p::identity::Keypair;
use libp2p::tls::certificate;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::{self, cipher_suite};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error,
    ServerConfig, SignatureScheme, version,
};

const ALPN: &[u8] = b"zwerm-lane";

#[derive(Clone)]
pub(crate) struct LaneTls {
    pub client: Arc<ClientConfig>,
    pub server: Arc<ServerConfig>,
}

impl LaneTls {
    pub fn new(key: &Keypair) -> io::Result<Self> {
        Self::build(key).map_err(io::Error::other)
    }

    fn build(key: &Keypair) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let mut provider = aws_lc_rs::default_provider();
        provider.cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        let (certificate, secret) = certificate::generate(key)?;
        // rustls's usual constructor would reject the critical extension that carries the key.
        let signer = provider.key_provider.load_private_key(secret)?;
        let resolver = Arc::new(SingleCertAndKey::from(CertifiedKey::new(
            vec![certificate],
            signer,
        )));
        let provider = Arc::new(provider);

        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&version::TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier))
            .with_client_cert_resolver(resolver.clone());
        client.alpn_protocols = vec![ALPN.to_vec()];
        client.resumption = rustls::client::Resumption::disabled();

        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&version::TLS13])?
            .with_client_cert_verifier(Arc::new(Verifier))
            .with_cert_resolver(resolver);
        server.alpn_protocols = vec![ALPN.to_vec()];
        server.send_tls13_tickets = 0;
        Ok(Self {
            client: Arc::new(client),
            server: Arc::new(server),
        })
    }
}

/// The peer id whose key the other side has proved that it holds.
pub(crate) fn peer_key(connection: &CommonState) -> io::Result<String> {
    let certificate = connection.peer_certificates().and_then(<[_]>::first);
    let parsed = certificate.and_then(|certificate| certificate::parse(certificate).ok());
    Ok(parsed
        .ok_or_else(|| io::Error::other("no certificate"))?
        .peer_id()
        .to_string())
}

/// Verifies only that the other side holds its certificate's key. Admission decides whether that
/// key is a member's.
#[derive(Debug)]
struct Verifier;

fn check_certificate(
    end_entity: &CertificateDer,
    intermediates: &[CertificateDer],
) -> Result<(), Error> {
    match certificate::parse(end_entity) {
        Ok(_) if intermediates.is_empty() => Ok(()),
        _ => Err(CertificateError::BadEncoding.into()),
    }
}

/// The two verifier traits ask for the same three methods.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            certificate::parse(certificate)
                .map_err(|_| CertificateError::BadEncoding)?
                .verify_signature(signed.scheme, message, signed.signature())
                .map_err(|_| CertificateError::BadSignature)?;
            Ok(HandshakeSignatureValid::assertion())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![
                SignatureScheme::ECDSA_NISTP256_SHA256,
                SignatureScheme::ED25519,
            ]
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        check_certificate(end_entity, intermediates).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer,
        intermediates: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        check_certificate(end_entity, intermediates).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}

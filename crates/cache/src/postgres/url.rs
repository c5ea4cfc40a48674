use percent_encoding::percent_decode_str;
use pgwire_replication::{ReplicationConfig, SslMode};

use crate::StoreError;

/// Reads a URL as libpq and sqlx do. No error quotes it, as it holds the password.
pub(super) fn parse(
    url: &str,
    slot: &str,
    publication: &str,
) -> Result<ReplicationConfig, StoreError> {
    let invalid =
        || StoreError::backend("the URL is not postgres://USER[:PASSWORD]@HOST[:PORT]/DATABASE");
    let url = ::url::Url::parse(url).map_err(|_| invalid())?;
    if !matches!(url.scheme(), "postgres" | "postgresql") || url.username().is_empty() {
        return Err(invalid());
    }
    let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let host = decode(url.host_str().ok_or_else(invalid)?.trim_matches(['[', ']']));
    let database = url.path().strip_prefix('/').filter(|name| !name.is_empty());
    let (user, password) = (decode(url.username()), decode(url.password().unwrap_or_default()));
    let database = database.map_or_else(|| user.clone(), decode);
    let mut config = ReplicationConfig::new(host, user, password, database, slot, publication);
    config.port = url.port().unwrap_or(5432);
    config.tls.mode = if config.is_unix_socket() { SslMode::Disable } else { SslMode::Prefer };
    for (name, value) in url.query_pairs() {
        match (&*name, &*value) {
            ("sslmode" | "ssl-mode", mode) => config.tls.mode = ssl_mode(mode)?,
            ("sslrootcert" | "ssl-root-cert" | "ssl-ca", path) => {
                config.tls.ca_pem_path = Some(path.into())
            }
            ("sslcert" | "ssl-cert", path) => config.tls.client_cert_pem_path = Some(path.into()),
            ("sslkey" | "ssl-key", path) => config.tls.client_key_pem_path = Some(path.into()),
            ("application_name", name) => config.application_name = Some(name.into()),
            (name, _) => {
                return Err(StoreError::backend(format!(
                    "the URL's parameter {name:?} is not supported"
                )));
            }
        }
    }
    Ok(config)
}

fn ssl_mode(name: &str) -> Result<SslMode, StoreError> {
    Ok(match name {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" => SslMode::Require,
        "verify-ca" => SslMode::VerifyCa,
        "verify-full" => SslMode::VerifyFull,
        _ => return Err(StoreError::backend(format!("sslmode {name:?} is unknown"))),
    })
}

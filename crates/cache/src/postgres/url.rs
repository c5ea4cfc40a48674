//! Where the server is, and how to log in.

use percent_encoding::percent_decode_str;
use staunch_core::BoxError;
use staunch_store::tls::{Check, Connector, Identity, Roots};

pub(super) struct Server {
    /// A name, an address, or the directory of a Unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: String,
    pub database: String,
    pub application_name: String,
    /// `None` with `sslmode=disable`.
    pub tls: Option<Tls>,
}

pub(super) struct Tls {
    pub is_required: bool,
    check: Check,
    /// The paths of PEM files.
    root: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl Server {
    /// Reads a URL as libpq and sqlx do. No error quotes it, as it holds the password.
    pub fn parse(url: &str) -> Result<Self, BoxError> {
        const INVALID: &str = "the URL is not postgres://USER[:PASSWORD]@HOST[:PORT]/DATABASE";
        let url = ::url::Url::parse(url).map_err(|_| INVALID)?;
        if !matches!(url.scheme(), "postgres" | "postgresql") || url.username().is_empty() {
            return Err(INVALID.into());
        }
        let (mut mode, mut application_name) = ("prefer".to_owned(), "staunch".to_owned());
        let (mut root, mut certificate, mut key) = (None, None, None);
        for (name, value) in url.query_pairs().into_owned() {
            match &*name {
                "sslmode" | "ssl-mode" => mode = value,
                "sslrootcert" | "ssl-root-cert" | "ssl-ca" => root = Some(value),
                "sslcert" | "ssl-cert" => certificate = Some(value),
                "sslkey" | "ssl-key" => key = Some(value),
                "application_name" => application_name = value,
                _ => return Err(format!("the URL's parameter {name:?} is not supported").into()),
            }
        }
        let tls = |is_required, check| Some(Tls { is_required, check, root, certificate, key });
        let tls = match &*mode {
            "disable" => None,
            "allow" | "prefer" => tls(false, Check::Nothing),
            "require" => tls(true, Check::Nothing),
            "verify-ca" => tls(true, Check::Authority),
            "verify-full" => tls(true, Check::AuthorityAndName),
            _ => return Err(format!("sslmode {mode:?} is unknown").into()),
        };
        let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let database = url.path().strip_prefix('/').filter(|name| !name.is_empty());
        Ok(Self {
            host: decode(url.host_str().ok_or(INVALID)?.trim_matches(['[', ']'])),
            port: url.port().unwrap_or(5432),
            user: decode(url.username()),
            password: decode(url.password().unwrap_or_default()),
            database: decode(database.unwrap_or(url.username())),
            application_name,
            tls,
        })
    }
}

impl Tls {
    /// It reads the files each time, since certificates are renewed in place.
    pub fn connector(&self) -> Result<Connector, BoxError> {
        let read =
            |path: &String| std::fs::read(path).map_err(|why| format!("cannot read {path}: {why}"));
        let identity = match (&self.certificate, &self.key) {
            (Some(certificate), Some(key)) => {
                Some(Identity { certificate: read(certificate)?, key: read(key)? })
            }
            (None, None) => None,
            _ => return Err("sslcert and sslkey must be given together".into()),
        };
        let roots = self.root.as_ref().map(read).transpose()?.map_or(Roots::BuiltIn, Roots::Pem);
        Connector::new(&roots, self.check, identity.as_ref())
    }
}

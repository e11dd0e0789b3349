//! Certificates and tokens for a secured cluster.

use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub const ADMIN: &str = "admin-token-0123456789";
pub const WRITER: &str = "writer-token-0123456789";
pub const READER: &str = "reader-token-0123456789";
/// An admin of the type `own` only.
pub const TENANT: &str = "tenant-token-0123456789";

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn named(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate and its key.
    pub fn issue(&self, name: &str) -> (String, String) {
        let (params, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        (params.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    /// Writes all that a secured node needs, and gives each setting with its file.
    pub fn issue_into(&self, dir: &Path) -> Vec<(&'static str, String)> {
        let ((cert, key), (cluster_cert, cluster_key)) =
            (self.issue("127.0.0.1"), self.issue("ebb-cluster"));
        let entry = |name, token, role| {
            format!("[[tokens]]\nname = {name:?}\ntoken = {token:?}\nrole = {role:?}\n")
        };
        let tokens = [
            entry("operator", ADMIN, "admin"),
            entry("app", WRITER, "writer"),
            entry("report", READER, "reader"),
            entry("tenant", TENANT, "admin") + "types = [\"own\"]\n",
        ];
        let write = |(setting, text): (&'static str, String)| {
            std::fs::write(dir.join(setting), text).unwrap();
            (setting, dir.join(setting).display().to_string())
        };
        let files = [
            ("tls.cert", cert),
            ("tls.key", key),
            ("tls.cluster_cert", cluster_cert),
            ("tls.cluster_key", cluster_key),
            ("tls.cluster_ca", self.pem()),
            ("security.tokens_file", tokens.concat()),
        ];
        files.map(write).into()
    }
}

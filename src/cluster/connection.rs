//! The connection to Redis. While there is none, everything that would use it is skipped at once.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, FromRedisValue, IntoConnectionInfo, RedisResult, Script,
    ScriptInvocation,
};

use super::ClusterError;
use crate::config;
use crate::secret::{Secret, fingerprint};

/// Past this, Redis is taken to be lost.
const TIMEOUT: Duration = Duration::from_secs(1);

macro_rules! scripts {
    ($($name:ident = $file:literal),*) => {$(
        pub static $name: LazyLock<Script> = LazyLock::new(|| Script::new(concat!(include_str!("scripts/prelude.lua"), include_str!(concat!("scripts/", $file)))));
    )*};
}

scripts!(
    MEMBER = "member.lua",
    ACCOUNT = "account.lua",
    CONSULT = "consult.lua",
    POST = "post.lua",
    SPEND = "spend.lua",
    ANNOUNCE = "announce.lua",
    HEARD = "heard.lua",
    BAR = "bar.lua"
);

pub struct RedisLink {
    /// What the keys of members, permits and ledgers start with. Replicas of every stored format
    /// share these, so that they keep to one limit during an upgrade.
    pub prefix: String,
    /// The same for entries, claims and notices, which only replicas of one format can read.
    pub data_prefix: String,
    pub member: String,
    client: Client,
    password: Option<Secret>,
    session: ArcSwapOption<RedisSession>,
}

pub struct RedisSession {
    pub id: String,
    pub connection: MultiplexedConnection,
}

impl RedisLink {
    pub fn new(
        settings: &config::ClusterSettings,
        upstream: &config::Link,
    ) -> Result<Self, ClusterError> {
        crate::upstream::install_tls();
        let unusable = |why: &dyn std::fmt::Display| ClusterError(why.to_string());
        let mut info = settings
            .url
            .expose()
            .into_connection_info()
            .map_err(|_| unusable(&"its url cannot be read"))?;
        if let Some(password) = &settings.password {
            let redis = info.redis_settings().clone().set_password(password.expose());
            info = info.set_redis_settings(redis);
        }
        let info = info.set_tcp_settings(redis::io::tcp::TcpSettings::default().set_nodelay(true));
        let password = info.redis_settings().password().and_then(Secret::new);
        let client = match &settings.ca_file {
            Some(path) => {
                let root_cert = Some(std::fs::read(path).map_err(|error| {
                    unusable(&format_args!("its ca_file cannot be read: {error}"))
                })?);
                Client::build_with_tls(info, redis::TlsCertificates { client_tls: None, root_cert })
            }
            None => Client::open(info),
        };
        let prefix = |format| {
            format!("rationd:{format}:{:.12}:", fingerprint(&[upstream.base().as_bytes()]))
        };
        Ok(Self {
            prefix: prefix(1),
            data_prefix: prefix(crate::cache::format::NUMBER),
            member: random_name(),
            client: client.map_err(|error| unusable(&error))?,
            password,
            session: ArcSwapOption::empty(),
        })
    }

    pub fn session(&self) -> Option<Arc<RedisSession>> {
        self.session.load_full()
    }

    /// The session is not in use until it is handed to [`Self::adopt`].
    pub async fn connect(&self) -> RedisResult<Arc<RedisSession>> {
        let settings = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT));
        let connection =
            self.client.get_multiplexed_async_connection_with_config(&settings).await?;
        Ok(Arc::new(RedisSession { id: random_name(), connection }))
    }

    pub fn adopt(&self, session: Option<Arc<RedisSession>>) {
        self.session.store(session);
    }

    /// `None` if Redis fails, which also ends the session for everyone.
    pub async fn run<T: FromRedisValue>(
        &self,
        session: &Arc<RedisSession>,
        script: &ScriptInvocation<'_>,
    ) -> Option<T> {
        let result = script.invoke_async(&mut session.connection.clone()).await;
        result
            .inspect_err(|_| drop(self.session.compare_and_swap(&Some(session.clone()), None)))
            .ok()
    }

    pub fn claimant(&self, session: &RedisSession) -> String {
        format!("{} {}", self.member, session.id)
    }

    pub fn describe(&self, error: &redis::RedisError) -> String {
        let text = error.to_string();
        self.password
            .as_ref()
            .map_or_else(|| text.clone(), |password| password.scrub(&text).into_owned())
    }
}

fn random_name() -> String {
    format!("{:016x}", fastrand::u64(..))
}

//! What a test sets and reads. The serde forms are those of `/_sim/`, for tests in other languages.

use std::time::Duration;

use bytes::Bytes;
use jiff::civil::Date;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Subscription {
    pub credits: i64,
    /// Resets on the minute, rather than daily at 09:30 New York.
    pub per_minute: bool,
    /// An account without entitlements silently sees nothing of this many latest trading days.
    pub lag_days: u8,
}

impl Default for Subscription {
    fn default() -> Self {
        Self { credits: 100_000, per_minute: false, lag_days: 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// `/v1` calls only, faulted and refused ones too.
    pub calls: u64,
    pub billed: i64,
    pub remaining: i64,
    pub open: usize,
    /// The most that were open at once. A call over the limit is refused and never opens.
    pub peak: usize,
    /// 429s of either kind, but not scripted ones.
    pub refused: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LoggedCall {
    pub method: String,
    pub target: String,
    pub headers: http::HeaderMap,
    pub body: Bytes,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SimReply {
    pub status: u16,
    pub content_type: &'static str,
    pub body: Bytes,
    pub cost: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// New shares for each old one.
    Split(u32),
    /// Dollars a share.
    Dividend(f64),
}

/// What the vendor now says of one symbol's day. Each replaces the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Revision {
    /// Each of its volumes is higher by this much. 0 is the original.
    Corrected(i64),
    /// It has no bars.
    Missing,
    /// Its first bar has a high below its low.
    Defective,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScriptRule {
    /// A substring of the path and query. `""` matches all, `/status/` and `/user/` included.
    #[serde(default)]
    pub matching: String,
    /// `None` is for ever.
    pub times: Option<u32>,
    pub fault: ScriptedFault,
}

/// In JSON: `"cut_body"`, `{"delay": 250}`, `{"reply": {"status": 503}}` and so on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ScriptedFault {
    /// Unbilled. JSON unless `headers` says otherwise, and with no rate-limit headers of its own.
    Reply {
        status: u16,
        #[serde(default)]
        headers: Vec<(String, String)>,
        #[serde(default)]
        body: String,
    },
    /// A wait, then the normal answer.
    Delay(#[serde(with = "milliseconds")] Duration),
    /// The answer as it is on arrival, sent only after a wait. Later calls can overtake it.
    Late(#[serde(with = "milliseconds")] Duration),
    /// The same, sent when [`super::Simulator::send_withheld`] says so.
    Withheld,
    /// Closes before any header. Unbilled.
    Disconnect,
    /// Billed, and then this other fault takes the place of its answer.
    Lost(Box<ScriptedFault>),
    /// Billed: real headers and `Content-Length`, half the body, then the connection closes.
    CutBody,
    /// Billed: real headers, half the body, then silence until the peer leaves.
    StallBody,
    /// A well-formed answer with only its first rows, billed for those.
    KeepRows(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tuning {
    /// The wait before each `/v1` answer.
    #[serde(rename = "latency_ms", with = "milliseconds")]
    pub latency: Duration,
    /// Compresses bodies over 256 bytes for callers that accept it.
    pub gzip: bool,
    /// Open calls per account, `/user/` included.
    pub max_concurrent: usize,
    /// Cuts long candle and chain answers to their first rows.
    pub row_limit: Option<usize>,
    /// An unknown symbol in a list is a row of nulls, rather than left out.
    pub unknown_as_null: bool,
    /// Otherwise `columns=` keeps the endpoint's own order.
    pub columns_in_asked_order: bool,
    /// Stock quotes also move during the overnight session.
    pub overnight: bool,
    /// Services that `/status/` reports offline, such as `/v1/stocks/quotes/`.
    pub offline: Vec<String>,
    /// Strikes per expiration, each with a call and a put.
    pub strikes: usize,
    /// Closed days that the calendar does not know.
    pub closures: Vec<Date>,
    /// Sent on 2xx, for benchmark peers that cache nothing without it.
    pub cache_control: Option<String>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            latency: Duration::ZERO,
            gzip: true,
            max_concurrent: 50,
            row_limit: None,
            unknown_as_null: false,
            columns_in_asked_order: true,
            overnight: false,
            offline: Vec::new(),
            strikes: 40,
            closures: Vec::new(),
            cache_control: None,
        }
    }
}

mod milliseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(span: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_f64(span.as_secs_f64() * 1000.0)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        Duration::try_from_secs_f64(f64::deserialize(from)? / 1000.0).map_err(Error::custom)
    }
}

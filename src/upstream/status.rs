//! The vendor's `/status/` page, remembered so that a known outage is not retried.

use std::time::Duration;

use serde::Deserialize;

use crate::clock::Moment;

pub const PATH: &str = "/status/";

const REFRESH_AT: Duration = Duration::from_secs(270);
const EXPIRES_AT: Duration = Duration::from_secs(300);
/// A status page that is down too must not be asked once for every failed call.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Each service is a metric series.
const MAX_SERVICES: usize = 64;

#[derive(Debug, Default)]
pub struct StatusPage {
    /// Each service's path with a trailing slash, and whether it is online.
    services: Vec<(String, bool)>,
    fetched: Option<Moment>,
    refreshing: bool,
    failed: Option<Moment>,
}

#[derive(Deserialize)]
struct Page {
    service: Vec<String>,
    #[serde(default)]
    status: Vec<Option<String>>,
    #[serde(default)]
    online: Vec<Option<bool>>,
}

impl StatusPage {
    /// Says whether `body` was a status page.
    pub fn record(&mut self, body: &[u8], fetched: Moment) -> bool {
        let Ok(page) = serde_json::from_slice::<Page>(body) else { return false };
        // The arrays may differ in length. A service that neither covers is unknown.
        let known = page.service.iter().enumerate().filter_map(|(n, service)| {
            let by_name = page
                .status
                .get(n)
                .cloned()
                .flatten()
                .map(|status| !status.eq_ignore_ascii_case("offline"));
            let online =
                [by_name, page.online.get(n).copied().flatten()].into_iter().flatten().min()?;
            let plain = service.len() < 100
                && service.bytes().all(|b| b.is_ascii_alphanumeric() || b"/_-".contains(&b));
            plain.then(|| (format!("{}/", service.trim_end_matches('/')), online))
        });
        self.services = known.take(MAX_SERVICES).collect();
        self.services.sort();
        self.services.dedup_by(|a, b| a.0 == b.0);
        self.fetched = Some(fetched);
        true
    }

    pub fn services(&self, now: Moment) -> &[(String, bool)] {
        if self.is_younger_than(EXPIRES_AT, now) { &self.services } else { &[] }
    }

    pub fn is_offline(&self, path: &str, now: Moment) -> bool {
        let path = format!("{}/", path.trim_end_matches('/'));
        let covering = self.services(now).iter().filter(|(service, _)| path.starts_with(service));
        covering.max_by_key(|(service, _)| service.len()).is_some_and(|(_, online)| !online)
    }

    /// Says whether the caller is to refresh the page, and then to call [`Self::end_refresh`].
    pub fn begin_refresh(&mut self, now: Moment) -> bool {
        let resting = self.failed.is_some_and(|at| at <= now && now.since(at) < REST_AFTER_FAILURE);
        let due = !self.refreshing && !resting && !self.is_younger_than(REFRESH_AT, now);
        self.refreshing |= due;
        due
    }

    pub fn end_refresh(&mut self, worked: bool, now: Moment) {
        self.refreshing = false;
        self.failed = (!worked).then_some(now);
    }

    fn is_younger_than(&self, age: Duration, now: Moment) -> bool {
        self.fetched.is_some_and(|fetched| fetched <= now && now.since(fetched) < age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &[u8] = br#"{"service":["/v1/stocks","/v1/stocks/quotes/","/v1/funds/"],"status":["offline","online"],"online":[false]}"#;

    #[test]
    fn the_longest_prefix_wins_on_whole_segments() {
        let mut status_page = StatusPage::default();
        assert!(status_page.record(PAGE, Moment(0)));
        let paths =
            ["/v1/stocks/candles/D/A/", "/v1/stocks/quotes", "/v1/stocksx/", "/v1/funds/candles/"];
        assert_eq!(
            paths.map(|path| status_page.is_offline(path, Moment(0))),
            [true, false, false, false]
        );
    }

    #[test]
    fn it_is_used_for_300_seconds_and_refreshed_once_from_270() {
        let mut status_page = StatusPage::default();
        status_page.record(PAGE, Moment(0));
        assert!(!status_page.begin_refresh(Moment(269_999)));
        assert!(status_page.begin_refresh(Moment(270_000)));
        assert!(!status_page.begin_refresh(Moment(270_001)));
        assert!(status_page.is_offline("/v1/stocks/news/", Moment(299_999)));
        assert!(!status_page.is_offline("/v1/stocks/news/", Moment(300_000)));
    }
}

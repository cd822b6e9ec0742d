//! How the Market Data API reports costs, balances and refusals.

use http::response::Parts;
use http::{HeaderMap, HeaderName, StatusCode};

use crate::budget::balance::{Reading, Style};
use crate::budget::budgets::Reported;
use crate::budget::signals::{LARGEST, Signals};
use crate::clock::Moment;
use crate::upstream::{Call, Dialect, Rejection};
use crate::wire;

pub const LIMIT: HeaderName = HeaderName::from_static("x-api-ratelimit-limit");
pub const REMAINING: HeaderName = HeaderName::from_static("x-api-ratelimit-remaining");
pub const RESET: HeaderName = HeaderName::from_static("x-api-ratelimit-reset");
pub const CONSUMED: HeaderName = HeaderName::from_static("x-api-ratelimit-consumed");

pub struct MarketDataDialect;

impl Dialect for MarketDataDialect {
    fn signals(&self, headers: &HeaderMap, now: Moment) -> Signals {
        let integer = |name| {
            wire::text(headers, name)?
                .parse::<i64>()
                .ok()
                .filter(|n| (-LARGEST..=LARGEST).contains(n))
        };
        let cost = integer(CONSUMED).filter(|cost| *cost >= 0);
        Signals::read(headers, now, |clocks| {
            // All four or nothing. Anonymous and 401 responses say `limit=0`, which is no budget.
            let (Some(limit @ 1..), Some(remaining), Some(window), Some(_)) =
                (integer(LIMIT), integer(REMAINING), integer(RESET), cost)
            else {
                return (Vec::new(), cost);
            };
            let reset = now + Moment::from_seconds(window).since(clocks.theirs);
            let reading = Reading { limit, remaining, reset, window, style: Style::Dated };
            (
                vec![Reported {
                    name: String::new(),
                    reading,
                    is_scoped: false,
                    is_secondary: false,
                }],
                cost,
            )
        })
    }

    /// The `consumed` header is the only authority. A response without one is not the API's own.
    fn is_billed(&self, _status: StatusCode, _headers: &HeaderMap, _call: &Call) -> bool {
        false
    }

    fn rejection(
        &self,
        head: &Parts,
        body: &str,
        _signals: &Signals,
        _now: Moment,
    ) -> Option<Rejection> {
        if head.status == StatusCode::TOO_MANY_REQUESTS {
            return Some(Rejection::RateLimit { implied_wait: None });
        }
        let names_a_second_address = body.contains("authorizedIP")
            || body.contains("one device")
            || body.split(|c: char| !c.is_alphanumeric()).any(|word| word == "IP");
        names_a_second_address.then_some(Rejection::SecondAddress)
    }

    fn balance_path(&self) -> Option<&'static str> {
        Some("/user/")
    }

    fn has_status_page(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &[(&'static str, &str)]) -> Signals {
        let headers = lines
            .iter()
            .map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()));
        MarketDataDialect.signals(&headers.collect(), Moment(5_000))
    }

    const DATE: (&str, &str) = ("date", "Thu, 01 Jan 1970 01:00:00 GMT");

    #[test]
    fn the_reset_is_read_against_the_answers_date_and_needs_all_four_headers() {
        let mut lines = vec![
            DATE,
            ("x-api-ratelimit-remaining", "-4"),
            ("x-api-ratelimit-reset", "3630"),
            ("x-api-ratelimit-consumed", "5"),
        ];
        assert_eq!(read(&lines).budgets, []);
        lines.push(("x-api-ratelimit-limit", "0"));
        assert_eq!(read(&lines).budgets, []);
        lines[4].1 = "100";
        let reading = Reading {
            limit: 100,
            remaining: -4,
            reset: Moment(35_000),
            window: 3630,
            style: Style::Dated,
        };
        assert_eq!(read(&lines).budgets[0].reading, reading);
    }
}

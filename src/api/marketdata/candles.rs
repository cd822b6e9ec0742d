//! Unadjusted candles by trading day: which gaps to fetch, and which days an answer settles.

use std::ops::Range;

use jiff::civil::Date;

use super::calendar::{Calendar, Day};
use super::class::{DataClass, candle_hours, is_adjusted, is_surely_final};
use super::cost::{BARS_PER_CREDIT, bars_per_day, for_bars, session};
use super::endpoint::Endpoint;
use super::freshness::{Freshness, TtlClass};
use super::hours::{FEED_DELAY, Instrument};
use super::parts::{NewPart, PartsRequest, PartsResponse, Slot};
use super::quality;
use super::query::Query;
use super::segment::{Proof, Span};
use super::window::{DayRows, ROW_CAP, Window, by_day};
use crate::clock::Moment;

#[derive(Debug)]
pub struct Series {
    pub days: Vec<Date>,
    pub open_ended: bool,
    /// The most bars that each day is known to have, which on the eve of a trading day is none.
    most_bars: Vec<usize>,
}

impl Series {
    pub fn of(query: &Query, now: Moment, calendar: &Calendar) -> Option<Self> {
        if query.endpoint != Endpoint::Candles || is_adjusted(query) {
            return None;
        }
        let window = Window::of(query, now.new_york().date())?;
        // The overnight session begins on a Sunday or a holiday, and the upstream may carry it.
        let has_nights = candle_hours(query) == Instrument::Stock;
        let is_eve = |date: &Date| {
            has_nights && date.tomorrow().is_ok_and(|next| calendar.is_trading_day(next))
        };
        let dates = std::iter::successors(Some(window.first), |date| date.tomorrow().ok())
            .take_while(|date| *date <= window.last);
        let days: Vec<Date> =
            dates.filter(|date| calendar.is_trading_day(*date) || is_eve(date)).collect();
        let [half, full] = [Day::Half, Day::Full].map(|day| bars_per_day(query, day));
        let most = |date: &Date| match calendar.day(*date) {
            Day::Closed => 0,
            Day::Half => half,
            Day::Full => full,
        };
        let most_bars = days.iter().map(most).collect();
        (!days.is_empty()).then_some(Self { days, open_ended: window.open_ended, most_bars })
    }

    pub fn requests(&self, slots: &[Slot], long_answers_are_whole: bool) -> Vec<PartsRequest> {
        let (mut gaps, mut doubts) = (runs(slots, Slot::Missing), runs(slots, Slot::Doubted));
        if slots.iter().any(|slot| *slot != Slot::Missing) {
            doubts.extend(gaps.extract_if(.., |gap| self.bars(gap) == 0));
        }
        let mut spans = self.merge(gaps, slots);
        // A gap that the cap might cut would leave a hole before the stored days that follow it.
        let may_be_cut = !long_answers_are_whole
            && spans.iter().map(|span| self.bars(span)).sum::<usize>() >= ROW_CAP;
        if may_be_cut {
            spans = std::iter::once(0..slots.len()).collect();
        }
        doubts.retain(|doubt| !spans.iter().any(|span| span.contains(&doubt.start)));
        let probes = doubts.into_iter().map(|span| self.request(span, true));
        spans.into_iter().map(|span| self.request(span, false)).chain(probes).collect()
    }

    /// Joins neighbouring gaps where one call costs no more than two.
    ///
    /// Each call's bill is rounded up, so every extra call may waste a credit however few bars the
    /// gaps turn out to hold. It is only made if a credit's worth of stored bars pays for it.
    fn merge(&self, gaps: Vec<Range<usize>>, slots: &[Slot]) -> Vec<Range<usize>> {
        let stored = |span: Range<usize>| -> usize {
            slots[span]
                .iter()
                .map(|slot| if let Slot::Have { rows } = slot { *rows } else { 0 })
                .sum()
        };
        let (Some(first), Some(last)) = (gaps.first(), gaps.last()) else { return gaps };
        let mut spared = stored(0..first.start) + stored(last.end..slots.len());
        let mut spans = Vec::<Range<usize>>::new();
        for gap in gaps {
            let Some(open) = spans.last_mut() else {
                spans.push(gap);
                continue;
            };
            let (between, left, right) =
                (stored(open.end..gap.start), self.bars(open), self.bars(&gap));
            let cheaper_apart = for_bars(left) + for_bars(right) < for_bars(left + between + right);
            if (cheaper_apart || between > BARS_PER_CREDIT) && spared + between > BARS_PER_CREDIT {
                spared = spared + between - BARS_PER_CREDIT;
                spans.push(gap);
            } else {
                open.end = gap.end;
            }
        }
        spans
    }

    fn bars(&self, span: &Range<usize>) -> usize {
        self.most_bars[span.clone()].iter().sum()
    }

    fn request(&self, span: Range<usize>, is_probe: bool) -> PartsRequest {
        let mut set = vec![
            ("from", self.days[span.start].to_string()),
            ("to", self.days[span.end - 1].to_string()),
        ];
        // An empty window is free in JSON, and a billed 200 in CSV.
        set.extend(is_probe.then(|| ("format", "json".to_owned())));
        PartsRequest { parts: span.collect(), set, is_probe }
    }

    pub fn split(
        &self,
        query: &Query,
        request: &PartsRequest,
        response: &PartsResponse<'_>,
        calendar: &Calendar,
    ) -> Option<Vec<NewPart>> {
        let found = match response.table {
            // The days were not empty, so the answer that lacked them was cut.
            Some(_) if request.is_probe => return None,
            Some(table) => by_day(query, table, calendar)?,
            None => Vec::new(),
        };
        let asked = &self.days[*request.parts.first()?..=*request.parts.last()?];
        if found.iter().any(|day| asked.binary_search(&day.date).is_err()) {
            return None;
        }
        let days = DayByDay {
            series: self,
            query,
            request,
            response,
            calendar,
            today: response.sent.new_york().date(),
            latest_bar: std::cell::OnceCell::new(),
            found: &found,
            implausible: response.table.map(quality::implausible_rows).unwrap_or_default(),
            irregular: quality::irregular_days(&found),
        };
        // To join a cut answer to the days beyond it would leave a hole.
        let leaves_a_hole = [Edge::Start, Edge::End]
            .into_iter()
            .any(|edge| days.has_neighbour(edge) && days.looks_cut(edge));
        (!leaves_a_hole).then(|| request.parts.iter().map(|part| days.part(*part)).collect())
    }

    fn latest_stored_bar(&self, response: &PartsResponse<'_>) -> Option<Date> {
        let has_bars = |part: &usize| {
            (response.before)(*part)
                .is_some_and(|day| day.rows.is_some() && day.span.freshness.sent <= response.sent)
        };
        (0..self.days.len()).rev().take(3).find(has_bars).map(|part| self.days[part])
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Start,
    End,
}

/// One answer, read day by day.
struct DayByDay<'a> {
    series: &'a Series,
    query: &'a Query,
    request: &'a PartsRequest,
    response: &'a PartsResponse<'a>,
    calendar: &'a Calendar,
    today: Date,
    /// A day is history for this account once a bar of a later day has been seen.
    latest_bar: std::cell::OnceCell<Option<Date>>,
    found: &'a [DayRows],
    /// Rows, in request.
    implausible: Vec<usize>,
    /// One for each of `found`.
    irregular: Vec<bool>,
}

impl DayByDay<'_> {
    fn part(&self, part: usize) -> NewPart {
        let (date, sent) = (self.series.days[part], self.response.sent);
        let index = self.found.binary_search_by_key(&date, |day| day.date).ok();
        let day = index.map(|index| &self.found[index]);
        let rows = day.map_or(0..0, |day| day.rows.clone());
        let latest_bar = || {
            self.found.last().map(|day| day.date).max(self.series.latest_stored_bar(self.response))
        };
        let is_final = is_surely_final(date, self.today, self.calendar)
            || Some(date) < *self.latest_bar.get_or_init(latest_bar);
        let class = if is_final {
            DataClass::History
        } else {
            DataClass::Live { instrument: candle_hours(self.query), dated: true }
        };
        let settled = |is_doubtful: bool| {
            // Fetched again by itself, a day has no neighbours left to look wrong beside.
            let was_doubtful = || {
                self.response
                    .same_as_before(part, &rows)
                    .is_some_and(|before| before.freshness.ttl == TtlClass::Unconfirmed)
            };
            let freshness = Freshness::new(class, sent, self.calendar)
                .unconfirmed_if(|| is_doubtful || was_doubtful());
            (self.response.extend_if_unchanged(freshness, part, &rows), Proof::Proven)
        };
        let unsettled = |proof| (Freshness::unproven(class, sent, self.calendar), proof);
        let unproven =
            |looks_cut| unsettled(Proof::Unproven { answer_rows: self.rows(), looks_cut });
        let is_confirmed = || {
            self.response.same_as_before(part, &rows).is_some_and(|before| self.confirms(&before))
        };

        let is_known_gap = || {
            (self.has_neighbour(Edge::Start) && self.has_neighbour(Edge::End))
                || self
                    .response
                    .same_as_before(part, &rows)
                    .is_some_and(|before| before.freshness.is_history())
        };

        let (freshness, proof) = match (day, self.found.first().zip(self.found.last())) {
            (None, _) if self.series.most_bars[part] == 0 && self.rows() != ROW_CAP => {
                settled(false)
            }
            (None, None) if is_final && is_known_gap() => settled(true),
            (None, None) => unsettled(Proof::Proven),
            // The vendor may yet fill a trading day that it has no bars for.
            (None, Some((first, last))) if first.date < date && date < last.date => settled(true),
            (None, Some((first, _)))
                if self.has_neighbour(if date < first.date { Edge::Start } else { Edge::End }) =>
            {
                unsettled(Proof::Doubted)
            }
            (None, Some(_)) => unproven(false),
            (Some(day), _) if self.is_whole(day) || is_confirmed() => {
                let first_implausible =
                    self.implausible.get(self.implausible.partition_point(|row| *row < rows.start));
                settled(
                    first_implausible.is_some_and(|row| rows.contains(row))
                        || index.is_some_and(|index| self.irregular[index]),
                )
            }
            (Some(_), _) => unproven(self.looks_cut(Edge::Start) || self.looks_cut(Edge::End)),
        };
        NewPart { freshness, proof, rows }
    }

    /// Only an answer's two edges can have been cut.
    fn is_whole(&self, day: &DayRows) -> bool {
        let starts_whole = day.opens_on_time || day.rows.start > 0;
        let ends_whole = day.closes_on_time || day.rows.end < self.rows();
        (starts_whole && ends_whole) || (self.is_under_way(day) && self.rows() != ROW_CAP)
    }

    fn is_under_way(&self, day: &DayRows) -> bool {
        self.response.sent
            < Moment::at_minute(
                day.date,
                session(self.query, self.calendar.day(day.date)).1 + FEED_DELAY,
            )
    }

    /// A thinly traded day has ragged edges, and the same bars again show that it is whole. But a
    /// cap on rows would cut the same long answer in the same place.
    fn confirms(&self, same_bars: &Span) -> bool {
        !matches!(same_bars.proof, Proof::Unproven { answer_rows, .. } if answer_rows == self.rows() && answer_rows >= BARS_PER_CREDIT)
    }

    /// A symbol with a bar in every slot but where the answer stops is not thinly traded.
    fn looks_cut(&self, edge: Edge) -> bool {
        const ENOUGH_TO_TELL: usize = 30;
        let split =
            if edge == Edge::Start { self.found.split_first() } else { self.found.split_last() };
        let Some((outer, inner)) = split else { return false };
        let is_on_time = |day: &DayRows| {
            if edge == Edge::Start {
                day.opens_on_time
            } else {
                day.closes_on_time || self.is_under_way(day)
            }
        };
        // Extended hours often start late and end early, so one such day shows nothing.
        let is_telling =
            self.rows() >= ENOUGH_TO_TELL && (inner.len() > 1 || !self.query.is_on("extended"));
        let is_dense = self.found.iter().all(|day| day.is_unbroken) && inner.iter().all(is_on_time);
        !is_on_time(outer) && (self.rows() == ROW_CAP || (is_telling && is_dense))
    }

    fn rows(&self) -> usize {
        self.found.last().map_or(0, |day| day.rows.end)
    }

    /// Whether the request goes on past this end of the request.
    fn has_neighbour(&self, edge: Edge) -> bool {
        match edge {
            Edge::Start => self.request.parts.first() != Some(&0),
            Edge::End => self.request.parts.last() != Some(&(self.series.days.len() - 1)),
        }
    }
}

fn runs(slots: &[Slot], wanted: Slot) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    for part in (0..slots.len()).filter(|part| slots[*part] == wanted) {
        match runs.last_mut() {
            Some(run) if run.end == part => run.end += 1,
            _ => runs.push(part..part + 1),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn series(days: usize) -> Series {
        let days: Vec<Date> =
            Calendar::default().days_from(jiff::civil::date(2026, 1, 5)).take(days).collect();
        Series { most_bars: vec![390; days.len()], days, open_ended: false }
    }

    #[test]
    fn gaps_are_merged_only_where_that_costs_no_more() {
        let spans = |pattern: &str| {
            let slots: Vec<_> = pattern
                .chars()
                .map(|c| if c == '#' { Slot::Have { rows: 390 } } else { Slot::Missing })
                .collect();
            series(slots.len())
                .requests(&slots, true)
                .iter()
                .map(|request| request.parts.len())
                .collect::<Vec<_>>()
        };
        assert_eq!(spans("##.#"), [1]);
        assert_eq!(spans(".#."), [3]);
        assert_eq!(spans(".####."), [1, 1]);
        assert_eq!(spans("###.....#....."), [5, 5]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_gaps_never_cost_more_than_the_whole(days in prop::collection::vec((prop_oneof![Just(0usize), Just(390), 0..390usize], any::<bool>()), 1..60)) {
            let slots: Vec<_> = days.iter().map(|(rows, stored)| if *stored { Slot::Have { rows: *rows } } else { Slot::Missing }).collect();
            let requests = series(days.len()).requests(&slots, true);
            let paid: i64 = requests.iter().map(|request| for_bars(request.parts.iter().map(|part| days[*part].0).sum())).sum();
            prop_assert!(paid <= for_bars(days.iter().map(|(rows, _)| rows).sum()));
            for part in (0..days.len()).filter(|part| !days[*part].1) {
                prop_assert!(requests.iter().any(|request| request.parts.contains(&part)));
            }
        }
    }
}

//! Writes a provider's price as the row that the primary would have sent.

use std::sync::Arc;

use super::Offer;
use crate::api::marketdata::dates::serial;
use crate::api::marketdata::endpoint::Endpoint;
use crate::api::marketdata::query::Query;
use crate::api::marketdata::table::{Layout, Syntax, Table};
use crate::clock::NEW_YORK;

const HUMAN_NAMES: [(&str, &str); 11] = [
    ("symbol", "Symbol"),
    ("ask", "Ask"),
    ("askSize", "Ask Size"),
    ("bid", "Bid"),
    ("bidSize", "Bid Size"),
    ("mid", "Mid"),
    ("last", "Last"),
    ("change", "Change $"),
    ("changepct", "Change %"),
    ("volume", "Volume"),
    ("updated", "Date"),
];

/// The layout that the vendor documents for this request.
pub fn layout(query: &Query) -> Arc<Layout> {
    let is_human = query.is_on("human");
    let rename = |name: &&'static str| {
        HUMAN_NAMES
            .iter()
            .find(|(plain, _)| is_human && plain == name)
            .map_or(*name, |(_, human)| human)
            .to_owned()
    };
    let (content_type, syntax) = match query.get("format") {
        Some("csv") => ("text/csv; charset=utf-8", Syntax::Csv { crlf: true }),
        _ => ("application/json", Syntax::Json { status_at: (!is_human).then_some(0) }),
    };
    Arc::new(Layout {
        content_type: content_type.to_owned(),
        syntax,
        names: query.endpoint.columns().iter().map(rename).collect(),
    })
}

pub fn row(query: &Query, layout: &Arc<Layout>, symbol: &str, offer: &Offer) -> Table {
    let quote = &offer.quote;
    let is_json = matches!(layout.syntax, Syntax::Json { .. });
    let text = |text: String| if is_json { format!("\"{text}\"") } else { text };
    let price =
        if query.endpoint == Endpoint::Prices { quote.mid() } else { quote.last.or(quote.mid()) };
    // After the close, the list form of a quote measures from that close, and the others from the one before.
    let is_quote_list = query.endpoint != Endpoint::Prices && query.has_any(&["symbols"]);
    let base = if is_quote_list && offer.is_after_close {
        quote.regular_price
    } else {
        quote.previous_close
    };
    let change = price.zip(base).map(|(price, base)| (price - base, (price - base) / base));
    let cell = |name: &String| {
        let name = HUMAN_NAMES
            .iter()
            .find(|(_, human)| human == name)
            .map_or(name.as_str(), |(plain, _)| plain);
        let cell = match name {
            "symbol" => Some(text(symbol.to_owned())),
            "ask" => quote.ask.map(|(price, _)| decimal(price)),
            "bid" => quote.bid.map(|(price, _)| decimal(price)),
            "askSize" => quote.ask.and_then(|(_, size)| size).map(|size| size.to_string()),
            "bidSize" => quote.bid.and_then(|(_, size)| size).map(|size| size.to_string()),
            "mid" => quote.mid().map(decimal),
            "last" => quote.last.map(decimal),
            "change" => change.map(|(change, _)| decimal(change)),
            "changepct" => change.map(|(_, fraction)| decimal(fraction)),
            "volume" => quote.volume.map(|volume| volume.to_string()),
            "updated" => Some(match query.get("dateformat") {
                Some("timestamp") => text(
                    quote
                        .updated
                        .timestamp()
                        .to_zoned_datetime(NEW_YORK.clone())
                        .strftime("%Y-%m-%d %H:%M:%S %:z")
                        .to_string(),
                ),
                Some("spreadsheet") => serial(quote.updated),
                _ => quote.updated.seconds().to_string(),
            }),
            _ => None,
        };
        cell.unwrap_or_else(|| if is_json { "null" } else { "" }.to_owned())
    };
    let cells: Vec<String> = layout.names.iter().map(cell).collect();
    Table::of_row(layout.clone(), cells.iter().map(String::as_str))
}

/// Eight places keep every digit of a price, and drop the noise of binary arithmetic.
fn decimal(number: f64) -> String {
    ((number * 1e8).round() / 1e8 + 0.0).to_string()
}

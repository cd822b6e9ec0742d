//! Makes a response out of stored rows.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header};

use super::cost;
use super::endpoint::Endpoint;
use super::freshness::FreshnessSet;
use super::query::Query;
use super::shape::Shape;
use super::table::Rows;
use super::view::View;
use crate::api::{Headers, StoredResponse, Validity};

/// `headers` are those of an upstream response that the rows came in. `None` if there are no rows,
/// or they cannot be shown as `view` asks.
pub fn assemble(
    query: &Query,
    view: &View,
    runs: &[Rows<'_>],
    status: StatusCode,
    headers: Option<&Headers>,
    freshness: FreshnessSet,
) -> Option<Arc<StoredResponse>> {
    let body = Bytes::from(view.render(runs)?.into_boxed_slice());
    let mut headers = headers.map(|headers| headers.to_map(0)).unwrap_or_default();
    headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::try_from(&runs.first()?.0.layout.content_type).ok()?,
    );
    let rows = runs.iter().map(|(_, rows)| rows.len()).sum();
    Some(Arc::new(StoredResponse {
        status,
        headers: Headers::interned(headers),
        body,
        gzip: None,
        validity: Validity::MarketData(freshness),
        cost: cost::for_rows(query, rows),
        rows: Some(rows),
    }))
}

pub fn shape_of(endpoint: Endpoint, response: &StoredResponse) -> Shape {
    let read =
        || Shape::of(endpoint, response.status.as_u16(), response.content_type(), &response.body);
    response.rows.map_or_else(read, |rows| Shape::Data { rows })
}

/// Whether any request would have got this failure. Another refusal may be about someone else's symbols.
pub fn is_common_failure(endpoint: Endpoint, response: &StoredResponse) -> bool {
    matches!(response.status.as_u16(), 401 | 403 | 429 | 500..)
        || shape_of(endpoint, response) == Shape::Garbled
}

/// An empty CSV as `view` shows it. Other empty answers are free to ask for again, but this one is billed.
pub fn empty_csv(
    view: &View,
    endpoint: Endpoint,
    response: &StoredResponse,
) -> Option<Arc<StoredResponse>> {
    let empty =
        view.empty_csv(&response.body).filter(|_| shape_of(endpoint, response) == Shape::NoData)?;
    let (status, headers, body) =
        (response.status, response.headers.clone(), response.body.slice_ref(empty));
    Some(Arc::new(StoredResponse { status, headers, body, ..StoredResponse::default() }))
}

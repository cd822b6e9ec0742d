//! Which stored response fits a request (RFC 9111, section 4.1).

use http::header::{self, HeaderMap};

use crate::secret::fingerprint;
use crate::wire::items;

/// What `request` says in the fields that `response` varies on. It is a hash, because those fields
/// may be credentials.
pub fn selector(response: &HeaderMap, request: &HeaderMap) -> String {
    let mut fields = Vec::new();
    for name in items(response, header::VARY).map(str::to_ascii_lowercase) {
        let lines = request.get_all(&name);
        let value = if matches!(name.as_str(), "accept-language" | "accept-encoding") {
            // In these, case, spaces and order mean nothing.
            let mut choices: Vec<_> = items(request, &name)
                .map(|item| item.to_ascii_lowercase().replace(' ', ""))
                .collect();
            choices.sort();
            choices.join(",").into_bytes()
        } else {
            lines.iter().map(|line| line.as_bytes()).collect::<Vec<_>>().join(&b", "[..])
        };
        fields.extend([name.into_bytes(), vec![lines.iter().next().is_some().into()], value]);
    }
    // Many servers compress an answer without saying that it varies.
    if response.contains_key(header::CONTENT_ENCODING) {
        fields.push(
            request
                .get(header::ACCEPT_ENCODING)
                .map(|value| value.as_bytes().to_vec())
                .unwrap_or_default(),
        );
    }
    if fields.is_empty() {
        String::new()
    } else {
        fingerprint(&fields.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }
}

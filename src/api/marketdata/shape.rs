//! Whether an answer is whole, valid data. A success status proves nothing: error pages and
//! `"s":"error"` come with 200 too.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::endpoint::Endpoint;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Data {
        rows: usize,
    },
    NoData,
    /// Well-formed, but not what this endpoint is known to send.
    Unfamiliar,
    /// The upstream's own refusal, or an answer with no body.
    NotData,
    /// A success that is neither JSON nor CSV.
    Garbled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Json,
    Csv,
}

impl Format {
    pub fn of(content_type: &str) -> Option<Self> {
        let essence = content_type.split(';').next()?.trim();
        [("application/json", Self::Json), ("text/csv", Self::Csv)]
            .into_iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(essence))
            .map(|(_, format)| format)
    }
}

impl Shape {
    pub fn of(endpoint: Endpoint, status: u16, content_type: &str, body: &[u8]) -> Self {
        let shape = match Format::of(content_type) {
            _ if !matches!(status, 200 | 203 | 404) => return Self::NotData,
            Some(Format::Json) => of_json(endpoint, body),
            Some(Format::Csv) => of_csv(body),
            None => Self::Garbled,
        };
        if status == 404 && shape != Self::NoData { Self::NotData } else { shape }
    }
}

fn of_json(endpoint: Endpoint, body: &[u8]) -> Shape {
    let Ok(outline) = serde_json::from_slice::<Outline>(body) else { return Shape::Garbled };
    let Outline::Object { status, has_error, columns, scalars } = outline else {
        return Shape::Unfamiliar;
    };
    let rows = columns.iter().copied().max().unwrap_or(0);
    let is_table = rows > 0 && scalars == 0 && columns.iter().all(|length| *length == rows);
    match status.as_deref() {
        Some("no_data") => Shape::NoData,
        Some("error") => Shape::NotData,
        _ if has_error => Shape::NotData,
        None | Some("ok") if is_table || (!endpoint.is_table() && rows + scalars > 0) => {
            Shape::Data { rows }
        }
        _ => Shape::Unfamiliar,
    }
}

fn of_csv(body: &[u8]) -> Shape {
    if matches!(body.trim_ascii_end(), b"0\r\n\"\"" | b"\"\"") {
        return Shape::NoData;
    }
    if body.trim_ascii_start().first().is_none_or(|first| b"<{".contains(first)) {
        return Shape::Garbled;
    }
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(body);
    let (mut record, mut records, mut first) = (csv::ByteRecord::new(), 0, Vec::new());
    loop {
        match reader.read_byte_record(&mut record) {
            Ok(true) => records += 1,
            Ok(false) => break,
            Err(_) => return Shape::Garbled,
        }
        if records <= 2 {
            first.push(record.get(0).unwrap_or_default().to_vec());
        }
    }
    let status = first.iter().find(|cell| *cell != b"s").map(Vec::as_slice);
    match status {
        Some(b"no_data") => Shape::NoData,
        Some(b"error" | b"errmsg") => Shape::NotData,
        // With no closing line break, the last number may have lost digits.
        _ if !body.ends_with(b"\n") => Shape::Unfamiliar,
        _ => Shape::Data { rows: records - usize::from(records > 1) },
    }
}

/// A JSON value's top level, with the cells skipped rather than built.
enum Outline {
    Object { status: Option<String>, has_error: bool, columns: Vec<usize>, scalars: usize },
    Array(usize),
    Scalar,
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(OutlineVisitor)
    }
}

struct OutlineVisitor;

macro_rules! scalars {
    ($($method:ident($($kind:ty)?)),*) => {$(
        fn $method<E: de::Error>(self $(, _: $kind)?) -> Result<Outline, E> {
            Ok(Outline::Scalar)
        }
    )*};
}

impl<'de> Visitor<'de> for OutlineVisitor {
    type Value = Outline;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    scalars!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut cells: A) -> Result<Outline, A::Error> {
        let mut length = 0;
        while cells.next_element::<IgnoredAny>()?.is_some() {
            length += 1;
        }
        Ok(Outline::Array(length))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Outline, A::Error> {
        #[derive(serde::Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        let (mut status, mut has_error, mut columns, mut scalars) =
            (None, false, Vec::with_capacity(16), 0);
        while let Some(Name(name)) = fields.next_key()? {
            has_error |= name == "errmsg";
            if name == "s" {
                status = Some(
                    fields
                        .next_value::<serde_json::Value>()?
                        .as_str()
                        .unwrap_or_default()
                        .to_owned(),
                );
            } else if let Outline::Array(length) = fields.next_value()? {
                columns.push(length);
            } else {
                scalars += 1;
            }
        }
        Ok(Outline::Object { status, has_error, columns, scalars })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_valid_answers_are_data() {
        let (json, csv) = ("application/json", "text/csv; charset=utf-8");
        for (status, kind, body, shape) in [
            (203, json, r#"{"s":"ok","a":[1,2],"b":[3,null]}"#, Shape::Data { rows: 2 }),
            (200, json, r#"{"Mid":[1]}"#, Shape::Data { rows: 1 }),
            (200, json, r#"{"s":"ok","a":[1,2],"b":[3]}"#, Shape::Unfamiliar),
            (200, json, r#"{"s":"ok"}"#, Shape::Unfamiliar),
            (200, json, r#"{"s":"error","errmsg":"x"}"#, Shape::NotData),
            (200, json, r#"{"s":"ok","a":[1"#, Shape::Garbled),
            (200, "text/html", "<html>", Shape::Garbled),
            (404, json, r#"{"s":"no_data","errmsg":"Symbol not found."}"#, Shape::NoData),
            (404, json, r#"{"s":"error","errmsg":"x"}"#, Shape::NotData),
            (404, csv, "s,errmsg\r\nno_data,Symbol not found.\r\n", Shape::NoData),
            (200, csv, "0\r\n\"\"\r\n", Shape::NoData),
            (200, csv, "s,errmsg\r\nerror,x\r\n", Shape::NotData),
            (200, csv, "t,c\r\n1,2\r\n", Shape::Data { rows: 1 }),
            (200, csv, "t,c\r\n1,2\r\n3", Shape::Garbled),
            (200, csv, "t,c\r\n1,2", Shape::Unfamiliar),
            (200, csv, "<html>\n", Shape::Garbled),
        ] {
            assert_eq!(Shape::of(Endpoint::Quotes, status, kind, body.as_bytes()), shape, "{body}");
        }
    }
}

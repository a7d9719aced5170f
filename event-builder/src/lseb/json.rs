//! JSON as people save it, with its objects kept in the order of the file.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// LSEB reads every value as text, so a number and a quoted number are the same here.
#[derive(Debug)]
pub(super) enum Json {
    Text(String),
    Object(Vec<(String, Json)>),
    /// A list or `null`.
    Other,
}

impl Json {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, String> {
        let text = decode(bytes)?;
        if text.trim().is_empty() {
            return Err("the file is empty".to_owned());
        }
        serde_json::from_str(&text).map_err(|error| match placeholder(&text) {
            Some((line, name)) => format!("line {line}: the placeholder {name} is not filled in"),
            None => {
                let line =
                    text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default().trim();
                let hint =
                    if line.contains("//") || line.starts_with(['#', '`']) || line.contains("/*") {
                        "; JSON has no comments or other text around it"
                    } else {
                        ""
                    };
                format!("not valid JSON: {error}{hint}")
            }
        })
    }
}

/// UTF-8 or UTF-16, with or without a byte order mark. What is neither becomes U+FFFD, which is
/// harmless in the keys that are not read and an error in the others.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| "the file is not valid UTF-16".to_owned())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Text copied from a web page has no-break spaces.
    Ok(text.trim_start_matches('\u{feff}').replace('\u{a0}', " "))
}

pub(super) fn is_placeholder(word: &str) -> bool {
    word.len() > 4 && word.starts_with("__") && word.ends_with("__")
}

/// The first word such as `__ENDPOINTS__`, and its line.
fn placeholder(text: &str) -> Option<(usize, &str)> {
    text.lines().zip(1..).find_map(|(line, number)| {
        let mut words = line.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        Some((number, words.find(|word| is_placeholder(word) && word.len() <= 64)?))
    })
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(JsonVisitor)
    }
}

struct JsonVisitor;

impl<'de> Visitor<'de> for JsonVisitor {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(Json::Text(value.to_string()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Json, E> {
        Ok(Json::Text(value.to_string()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Json, E> {
        Ok(Json::Text(value.to_string()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Json, E> {
        Ok(Json::Text(value.to_string()))
    }

    fn visit_str<E>(self, value: &str) -> Result<Json, E> {
        Ok(Json::Text(value.trim().to_owned()))
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Json, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Json::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Json, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, value)) = map.next_entry::<String, Json>()? {
            entries.push((key.trim().to_owned(), value));
        }
        Ok(Json::Object(entries))
    }
}

//! Runs across hosts, and the reports, as an administrator meets them.

mod by_hand;
#[path = "../common/mod.rs"]
mod common;
mod host_names;
mod launched;
mod other_launchers;
mod reports;

use serde_json::Value;

use crate::common::{EVFAB, Folder, Running, assert_has, assert_refused};

const ALL_REPORTS: &str = "--json-file report.json --junit report.xml --html report.html";

impl Folder {
    #[track_caller]
    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).expect(name)
    }

    #[track_caller]
    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).expect(name)
    }

    /// The names of the failed tests in `report.xml`, whose counts must be right.
    fn junit_failures(&self) -> Vec<String> {
        let text = self.text("report.xml");
        let document = roxmltree::Document::parse(&text).unwrap();
        for suite in document.descendants().filter(|node| node.has_attribute("tests")) {
            for (attribute, tag) in
                [("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")]
            {
                let count = suite.descendants().filter(|node| node.has_tag_name(tag)).count();
                assert_eq!(suite.attribute(attribute), Some(&*count.to_string()));
            }
        }
        let failures = document.descendants().filter(|node| node.has_tag_name("failure"));
        failures.map(|node| node.parent().unwrap().attribute("name").unwrap().into()).collect()
    }
}

/// One field of each item of a list.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// The items of a list for which a field has this value.
fn having(list: &Value, field: &str, value: impl Into<Value>) -> Value {
    let value = value.into();
    list.as_array().unwrap().iter().filter(|item| item[field] == value).cloned().collect()
}

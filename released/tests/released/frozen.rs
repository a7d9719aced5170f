//! Each release's folder is as its `SHA256SUMS` says.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const RELEASES: [&str; 1] = ["v0.1.0"];
const LIST: &str = "SHA256SUMS";

fn files_under(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return vec![path.into()];
    }
    fs::read_dir(path).unwrap().flat_map(|entry| files_under(&entry.unwrap().path())).collect()
}

fn sha256(file: &Path) -> String {
    let sum = hmac_sha256::Hash::hash(&fs::read(file).unwrap());
    sum.map(|byte| format!("{byte:02x}")).concat()
}

fn differences(folder: &Path) -> Vec<String> {
    let list = fs::read_to_string(folder.join(LIST)).unwrap();
    let lines = list.lines().map(|line| line.split_once("  ").unwrap());
    let mut listed: BTreeMap<_, _> = lines.map(|(sum, name)| (name, sum)).collect();
    let mut found = Vec::new();
    for file in files_under(folder) {
        let name = file.strip_prefix(folder).unwrap().to_str().unwrap();
        match listed.remove(name) {
            Some(sum) if sum != sha256(&file) => found.push(format!("{name} was changed")),
            None if name != LIST => found.push(format!("{name} is not listed")),
            _ => {}
        }
    }
    found.extend(listed.keys().map(|name| format!("{name} was removed")));
    found.sort();
    found
}

#[test]
fn no_released_file_was_changed_or_removed() {
    for release in RELEASES {
        let found = differences(&Path::new(env!("CARGO_MANIFEST_DIR")).join(release));
        assert!(found.is_empty(), "released/{release} is frozen; change evfab instead: {found:#?}");
    }
}

#[test]
fn a_changed_a_removed_and_an_unlisted_file_are_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let empty = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";
    let list = format!("{empty}  a\n{empty}  b\n{empty}  c\n");
    for (name, text) in [(LIST, &*list), ("a", ""), ("b", "edit"), ("d", "")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    assert_eq!(differences(folder.path()), ["b was changed", "c was removed", "d is not listed"]);
}

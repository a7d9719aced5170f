//! Every link in the manual leads somewhere.

use std::fs;
use std::path::Path;

/// The anchor that a heading gets on the usual hosts of repositories.
fn anchor(heading: &str) -> String {
    let kept = heading
        .trim_start_matches(['#', ' '])
        .chars()
        .filter(|c| c.is_alphanumeric() || " -".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn links_lead_to_a_file_and_a_heading() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let files =
        ["", "docs"].into_iter().flat_map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let pages = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension() == Some("md".as_ref()));
    let mut checked = 0;
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let prose: String = text.split("```").step_by(2).collect();
        let links = prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let target = fs::read_to_string(target)
                .unwrap_or_else(|error| panic!("{page:?}: {link}: {error}"));
            let mut headings = target.lines().filter(|line| line.starts_with('#')).map(anchor);
            assert!(
                heading.is_empty() || headings.any(|found| found == heading),
                "{page:?}: {link}"
            );
            checked += 1;
        }
    }
    assert!(checked > 100, "{checked}");
}

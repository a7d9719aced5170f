//! The tutorial's program.

include!("../tutorial/program.rs");

#[test]
fn the_page_shows_the_program_that_is_tested() {
    let page = include_str!("../../../docs/tutorial.md");
    let pieces = page.split("```rust\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    assert_eq!(pieces.collect::<Vec<_>>().join("\n"), include_str!("../tutorial/program.rs"));
}

#[test]
fn it_runs_in_the_simulator() {
    test_in_the_simulator();
}

#[test]
fn it_runs_on_tcp() {
    if crate::fabric::has_tcp() {
        run_on_tcp();
    }
}

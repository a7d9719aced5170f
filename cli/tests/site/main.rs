//! What goes wrong around a run at a real site: its log, its peers, its ports and its settings.

mod checks;
#[path = "../common/mod.rs"]
mod common;
mod logs;
mod silence;
mod strangers;

/// Runs `test` on each item at the same time, as most of these tests wait.
fn at_once<T: Send>(items: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for item in items {
            scope.spawn(|| test(item));
        }
    });
}

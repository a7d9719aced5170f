//! The manual's table of providers is the one that evfab uses.

use evfab::libfabric::KnownProvider;

#[test]
fn the_manual_lists_every_provider_in_the_order_of_the_default_choice() {
    let word = |yes| if yes { "Yes" } else { "No" };
    let row = |provider: &KnownProvider| {
        format!(
            "| `{}` | {} | {} | {} | {} |\n",
            provider.name(),
            provider.fabric(),
            if provider.has_connected_endpoints() { "Connected" } else { "Connectionless" },
            word(provider.is_automatic()),
            word(provider.wakes_a_sleeper()),
        )
    };
    let table: String = KnownProvider::all().iter().map(row).collect();
    let manual = include_str!("../../docs/providers.md");
    assert!(
        manual.contains(&format!("---|\n{table}\n")),
        "docs/providers.md should have:\n{table}"
    );
}

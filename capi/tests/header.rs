//! The header that is checked in is the one that cbindgen makes.

use std::path::Path;

#[test]
fn the_header_follows_the_source() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let (mut made, path) = (Vec::new(), root.join("include/evfab.h"));
    bindings.generate().unwrap().write(&mut made);
    if std::env::var_os("EVFAB_WRITE_HEADER").is_some() {
        std::fs::write(&path, &made).unwrap();
    }
    let is_current = std::fs::read(path).unwrap() == made;
    assert!(is_current, "run EVFAB_WRITE_HEADER=1 cargo test -p evfab-capi");
}

//! Gives the shared library its soname. The number changes only if the ABI ever has to break.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libevfab.so.1");
}

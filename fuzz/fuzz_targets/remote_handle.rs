//! A handle that is taken has only one form.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(handle) = evfab::RemoteHandle::from_bytes(bytes) {
        assert_eq!(handle.to_bytes(), bytes);
    }
});

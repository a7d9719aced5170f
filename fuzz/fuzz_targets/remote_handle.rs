//! A handle that is read can be passed on unchanged.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(handle) = evfab::RemoteHandle::from_bytes(bytes) {
        assert_eq!(evfab::RemoteHandle::from_bytes(&handle.to_bytes()), Ok(handle));
    }
});

//! A handle or a list of them that is read can be passed on unchanged.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(handle) = evfab::RemoteHandle::from_bytes(bytes) {
        assert_eq!(evfab::RemoteHandle::from_bytes(&handle.to_bytes()), Ok(handle));
    }
    // No fuzzer finds a checksum by itself.
    let mix = |sum: u32, byte: &u8| (sum ^ u32::from(*byte)).wrapping_mul(0x0100_0193);
    let mut list = [b"eL\x01", bytes].concat();
    list.extend(list.iter().fold(0x811c_9dc5, mix).to_le_bytes());
    if let Ok(handles) = evfab::RemoteHandle::decode_list(&list) {
        let again = evfab::RemoteHandle::encode_list(&handles).unwrap();
        assert_eq!(evfab::RemoteHandle::decode_list(&again), Ok(handles));
    }
});

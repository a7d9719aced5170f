//! The records of the node protocol. Reading ends, and what was read is written the same way.
#![no_main]

#[allow(dead_code)]
#[path = "../../event-builder/src/node/record.rs"]
mod record;

use record::Record;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut rest = input;
    while let Some(read) = Record::read(&mut rest) {
        let Ok(record) = read else { continue };
        let mut bytes = Vec::new();
        record.write(&mut bytes);
        assert_eq!(postcard::from_bytes(&bytes), Ok(record));
    }
});

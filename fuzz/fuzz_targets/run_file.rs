//! A run file, as it is and with the checksums of its records made right. Reading ends, and gives no
//! more bytes than the file has.
#![no_main]

use evfab::experiment::files::Recording;

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

fn store(bytes: &mut [u8], at: usize, checksum: u32) {
    bytes[at..at + 4].copy_from_slice(&checksum.to_le_bytes());
}

fn reseal_body(bytes: &mut [u8], at: usize) -> Option<()> {
    let shares = word(bytes, at + 72)?;
    let table = at + 80..at + 80 + 16 * shares + 8 * word(bytes, at + 76)?;
    let mut start = table.start + bytes.get(table.clone())?.len();
    for entry in table.clone().step_by(16).take(shares) {
        let end = start + word(bytes, entry + 8)?;
        store(bytes, entry + 12, bytes.get(start..end).map_or(0, crc32fast::hash));
        start = end;
    }
    store(bytes, at + 12, crc32fast::hash(&bytes[table]));
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut resealed = input.to_vec();
    for at in (0..input.len().saturating_sub(79)).filter(|at| input[*at..].starts_with(b"EV")) {
        if !input[at..].starts_with(b"EVFAB") {
            reseal_body(&mut resealed, at);
            let checksum =
                crc32fast::hash(&[&resealed[at..at + 4], &resealed[at + 8..at + 80]].concat());
            store(&mut resealed, at + 4, checksum);
        }
    }
    for bytes in [input, &resealed] {
        let file = tempfile::Builder::new().suffix(".evfab").tempfile().unwrap();
        std::fs::write(&file, bytes).unwrap();
        if let Ok(recording) = Recording::open(&file) {
            assert!(recording.inspect().totals.bytes <= bytes.len() as u64);
        }
    }
});

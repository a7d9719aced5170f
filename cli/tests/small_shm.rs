//! The shm provider where `/dev/shm` is small, as in a container.

use std::process::Command;

use evfab_test_support::connectionless;

#[test]
fn a_run_works_or_names_the_space_that_it_needs() {
    if !connectionless().contains(&"shm") {
        return;
    }
    for (size, arguments, must_work) in [
        ("8M", "bench stream --seconds 0.2", false),
        ("33M", "events --nodes 16 --events 1000", false),
        ("64M", "bench stream --seconds 0.2", true),
    ] {
        let line = format!(
            "mount -t tmpfs -o size={size} none /dev/shm; exec timeout 120 $0 {arguments} --backend shm"
        );
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-ec",
            &line,
            env!("CARGO_BIN_EXE_evfab"),
        ]);
        let output = command.output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let is_explained = matches!(output.status.code(), Some(1 | 2))
            && ["/dev/shm has no room for the", "MiB", "remount"]
                .iter()
                .all(|word| text.contains(word));
        assert!(
            output.status.success() || is_explained && !must_work,
            "{arguments} in {size}: {}\n{text}",
            output.status
        );
    }
}
